"""Small problems that the kernels solve on the card, to compare with float64 on the CPU.

Each function launches the builds that its settings call for, and raises at a mismatch. The
tolerance allows for bfloat16 products: these checks look for a broken build, and the tests check
the formulas.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._compat import row_sparse
from fewmax._kernels.gpu import choice
from fewmax._kernels.gpu import scan as scanning
from fewmax._kernels.gpu.arguments import Arguments, Described
from fewmax._kernels.gpu.autograd import PairedScores, TritonLoss
from fewmax._kernels.gpu.draw import draw as draw_candidates
from fewmax._kernels.gpu.merge import merge_rows
from fewmax._kernels.gpu.updates import update_rows
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference import screening
from fewmax._kernels.reference.backend import AliasTables
from fewmax._kernels.reference.scores import ScoreTransform, all_scores
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Pool, Strata
from fewmax._kernels.update_constants import DECAY_UNIT

CLASSES, EXAMPLES, TOLERANCE = 11, 6, 0.03
REPEATED_ROWS = [3, 0, 3, 1, 2, 3, 0]  # of a table of four
DECAY_OF_A_QUARTER = round(-math.log(0.75) / DECAY_UNIT)


class Inputs:
    """Random tensors that leave the caller's random numbers alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, scale: float = 1) -> Tensor:
        return scale * torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def ids(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator)

    def factors(self, size: int, dim: int) -> dict[str, Tensor]:
        weight = self.floats(size, dim, scale=dim**-0.5)
        return {"hidden": self.floats(EXAMPLES, dim), "weight": weight, "bias": self.floats(size)}


def compare(actual: Tensor, expected: Tensor) -> None:
    error = (actual.detach().cpu().to_dense().double() - expected).norm()
    if not error <= TOLERANCE * max(1, expected.double().norm()):
        raise ArithmeticError("a known problem got a wrong answer")


def _compare_with_gradients(
    kernels: Callable[..., Tensor],
    definition: Callable[..., Tensor],
    values: dict[str, Tensor],
    tensors: Described,
    device: torch.device,
) -> None:
    """Both functions take those of `values` that `tensors` names."""
    given, exact = {}, {}
    for name, dtype, needs_grad in tensors:
        value = values[name].to(dtype)
        exact[name] = value.double().requires_grad_() if value.is_floating_point() else value
        given[name] = value.to(device, copy=True).requires_grad_(needs_grad)
    found, expected = kernels(**given), definition(**exact)
    compare(found, expected.detach())
    if found.requires_grad:
        upstream = Inputs().floats(*found.shape)
        found.backward(upstream.to(device))
        expected.backward(upstream.double())
    for name, leaf in given.items():
        if leaf.grad is not None and (truth := exact[name].grad) is not None:
            compare(leaf.grad, truth)


def loss(
    device: torch.device,
    tensors: Described,
    dim: int,
    k: int,
    is_shared: bool,
    sparse: bool,
    has_cap: bool,
    has_margin: bool,
    **switches: Any,
) -> None:
    """For the settings of `arguments.build_settings`."""
    new, draw, cosine = Inputs(), (k,) if is_shared else (EXAMPLES, k), switches["cosine"]
    angle = 0.5 * has_margin * cosine
    transform = ScoreTransform(
        softcap=3.0 if has_cap else None,
        cosine=cosine,
        margin=0.2 * has_margin,
        angular_margin=angle,
    )
    margins = [1.0, transform.margin, math.cos(angle), math.sin(angle)] if has_margin else None
    switches.update(ignore_index=-100, reduction="mean", softcap=transform.softcap, margins=margins)
    values = new.factors(CLASSES, dim)
    values |= {name: new.floats(EXAMPLES) for name in ("log_z", "target_log_q", "target_weights")}
    values.update(hidden=transform.queries(values["hidden"]), target=new.ids(CLASSES, EXAMPLES))
    values.update(ids=new.ids(CLASSES, *draw), log_q=new.floats(*draw))
    values.update(replaces=new.ids(k, EXAMPLES), removed=new.ids(3, EXAMPLES, k) == 0)

    def kernels(**given: Any) -> Tensor:
        leaves = map(given.get, ("hidden", "weight", "bias", "log_z"))
        return TritonLoss.apply(*leaves, Arguments(**given, **switches), sparse)

    def definition(**given: Any) -> Tensor:
        return _mean_loss(Arguments(**given, **switches), transform)

    _compare_with_gradients(kernels, definition, values, tensors, device)


def _mean_loss(problem: Arguments, transform: ScoreTransform) -> Tensor:
    target, ids = problem.target[:, None], problem.ids.expand(EXAMPLES, -1)
    products = F.linear(problem.hidden, transform.rows(problem.weight))
    products = products.scatter(1, target, transform.with_margin(products.gather(1, target)))
    scores = transform.finish(products, problem.bias)
    if problem.log_z is not None:
        scores = scores - problem.log_z[:, None]
    positive, noise = scores.gather(1, target)[:, 0], scores.gather(1, ids)
    if problem.log_q is not None:
        noise = noise - problem.log_q
    if problem.target_log_q is not None:
        positive = positive - problem.target_log_q
    if problem.removed is not None:
        noise = noise.masked_fill(problem.removed, -torch.inf)
    if problem.removes_hits:
        noise = noise.masked_fill(ids == target, -torch.inf)
    if problem.replaces is not None:
        noise = noise.scatter(1, problem.replaces[:, None], -torch.inf)
    if problem.softmax:
        return (torch.cat([positive[:, None], noise], 1).logsumexp(1) - positive).mean()
    weights = 1 if problem.target_weights is None else problem.target_weights
    return (weights * F.softplus(-positive) + F.softplus(noise).sum(1)).mean()


def pairs(device: torch.device, tensors: Described, dim: int, sparse: bool, cosine: bool) -> None:
    """Lists that are longer than a tile of rows."""
    ids, transform = Inputs().ids(CLASSES, EXAMPLES, 35), ScoreTransform(cosine=cosine)

    def kernels(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return PairedScores.apply(hidden.float(), weight, bias, ids.to(device), sparse, cosine)

    def definition(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(hidden, transform.rows(weight), bias).gather(1, ids)

    _compare_with_gradients(kernels, definition, Inputs().factors(CLASSES, dim), tensors, device)


def _repeated_rows(device: torch.device, dtype: torch.dtype, *row: int) -> tuple[Tensor, Tensor]:
    """A sparse gradient on `device`, and its dense form on the CPU."""
    rows, values = torch.tensor(REPEATED_ROWS), Inputs().floats(7, *row).to(dtype)
    grad = row_sparse(rows.to(device), values.to(device), (4, *row), merged=False)
    return grad, torch.zeros(4, *row).double().index_add_(0, rows, values.double())


def merge(device: torch.device, dim: int) -> None:
    """A table alone, and one with a bias."""
    grads, denses = zip(
        *(_repeated_rows(device, torch.float32, *row) for row in ([dim], [dim], [])), strict=True
    )
    for (distinct, sums), dense in zip(merge_rows(list(grads)), denses, strict=True):
        rows, sums = distinct[0].cpu(), sums.cpu()
        compare(rows.sort().values, torch.tensor([-1, -1, -1, 0, 1, 2, 3]))
        compare(sums[rows >= 0], dense[rows[rows >= 0]])
        compare(sums[rows < 0], torch.zeros(()))


def update(
    device: torch.device,
    rule: str,
    dim: int,
    dtype: torch.dtype,
    state: tuple[tuple[str, torch.dtype], ...],
    dense_grad_dtype: torch.dtype | None,
    rate_dtype: torch.dtype | None,
    is_scaled: bool,
    may_skip: bool,
) -> None:
    """A first step from weights of 1, at a rate of 1."""
    if dense_grad_dtype is None:
        merge(device, dim)
    grad, dense = _repeated_rows(device, dtype, dim)
    parameter = torch.ones(4, dim, dtype=dtype, device=device)
    shapes: dict[str, tuple[int, ...]] = {"step": (), "decay": ()}
    shapes |= dict.fromkeys(("exp_avg", "exp_avg_sq", "low_bits"), (4, dim))
    starts = {"step": 1, "decay": DECAY_OF_A_QUARTER}
    tensors = {
        name: parameter.new_full(shapes.get(name, (4,)), starts.get(name, 0), dtype=kind)
        for name, kind in state
    }
    rate = 1.0 if rate_dtype is None else parameter.new_ones((), dtype=rate_dtype)
    step = Update(
        rule=rule,
        parameter=parameter,
        grad=grad if dense_grad_dtype is None else dense.to(device, dense_grad_dtype),
        state=tensors,
        group={"lr": rate, "betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.25},
        grad_scale=parameter.new_ones((), dtype=torch.float32) if is_scaled else None,
        found_inf=parameter.new_zeros((), dtype=torch.float32) if may_skip else None,
    )
    update_rows([step])
    squares = dense.square() if rule == "adamw" else dense.square().mean(1, keepdim=True)
    compare(parameter, 0.75 - dense / (squares.sqrt() + 0.1))
    compare(tensors.get("last_step", torch.ones(4)), torch.ones(4))


def draw(device: torch.device, stratified: bool) -> None:
    """Two strata, of one class and of three, or a single one."""
    new, count = Inputs(), 300
    classes, thresholds, log_q = new.ids(4, 4, 2).int(), new.ids(2**62, 4), new.floats(4)
    bounds, strata = torch.tensor([0, 1, 4] if stratified else [0, 4]), new.ids(2, 4).int()
    random, target = new.ids(2**62, 2, count, 2), new.ids(4, count)
    tables = AliasTables(
        slot_classes=classes.to(device),
        slot_thresholds=thresholds.to(device),
        stratum_bounds=bounds.to(device),
        class_log_q=log_q.to(device),
        class_strata=strata.to(device),
    )
    drawn = draw_candidates(random.to(device), target.to(device), tables, stratified)
    slots = bounds[:-1] + random[0] % bounds.diff()
    ids = classes[slots, (random[1] >= thresholds[slots]).long()].long()
    compare(drawn.ids, ids)
    compare(drawn.log_q, log_q[ids])
    compare(drawn.target_log_q, log_q[target])
    if drawn.replaces is not None:
        compare(drawn.replaces, strata[target])


def scan(
    device: torch.device,
    tensors: Described,
    dim: int,
    width: int,
    skips: bool,
    probes: bool,
    **options: Any,
) -> None:
    """A table that is walked in two parts. Each example skips rows that it also probes."""
    size, transform = (scanning.FEWEST_STEPS + 1) * width, ScoreTransform(scale=0.5, **options)
    values = Inputs().factors(size, dim) | {"retired": torch.arange(size) % 7 == 0}
    given: dict[str, Any] = {name: values[name].to(device, dtype) for name, dtype, _ in tensors}
    retired = given.pop("retired", None)
    exact = {name: tensor.cpu().double() for name, tensor in given.items()}
    scores = all_scores(exact["hidden"], exact["weight"], exact.get("bias"), transform)
    best, weights = scores.topk(width // 4).indices, scores.exp()
    weights = weights if retired is None else weights * ~values["retired"]
    skipped, probed = best[:, : skips * width], best[:, : probes * width]
    kept = weights.scatter(1, skipped, 0)
    masses = kept.unflatten(1, (-1, width)).sum(1)

    visits = torch.zeros(EXAMPLES, 1, dtype=torch.long, device=device)
    lists = {"skipped": skipped.to(device), "probes": probed.to(device)}
    pool = Pool(width=width, visits=visits, retired=retired, **lists)
    strata, found = scanning.scan(Factors(**given, transform=transform), pool, visits.new_ones(()))
    compare(strata.masses * strata.levels.exp(), masses)
    compare(strata.chances, kept.gather(1, strata.winners.cpu().long()) / masses)
    compare(found.exp(), weights.gather(1, probed))


def choose(device: torch.device, size: int, is_asked: bool) -> None:
    """Each stratum is one class, so a chosen one's Q follows from its own mass and scale."""
    levels, seed = Inputs().floats(EXAMPLES, size, scale=3), torch.ones((), dtype=torch.long)
    ones, everyone = torch.ones_like(levels), torch.arange(size).repeat(EXAMPLES, 1)
    strata = Strata(levels=levels, masses=ones, winners=everyone.int(), chances=ones)
    expected = screening.choose(replace(strata, levels=levels.double()), 8, everyone, seed)
    moved, asked = (
        Strata(**{name: field.to(device) for name, field in vars(strata).items()}),
        everyone[:, : 3 * is_asked],
    )
    found = choice.choose(moved, 8, asked.to(device), seed.to(device))
    ids = found.ids.cpu()
    compare(expected.groups.gather(1, ids), torch.arange(8))
    compare(found.log_q, (levels - expected.log_scales).gather(1, ids))
    compare(found.groups, expected.groups.gather(1, asked))
    compare(found.log_scales, expected.log_scales.gather(1, asked))
