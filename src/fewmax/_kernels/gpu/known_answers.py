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

from fewmax._compat import row_sparse
from fewmax._kernels.gpu import choice
from fewmax._kernels.gpu import scan as scanning
from fewmax._kernels.gpu.backend import kernel_loss
from fewmax._kernels.gpu.draw import draw as draw_candidates
from fewmax._kernels.gpu.merge import merge_rows
from fewmax._kernels.gpu.pairs import paired_scores
from fewmax._kernels.gpu.updates import update_rows
from fewmax._kernels.problem import Factors, Problem
from fewmax._kernels.reference import screening
from fewmax._kernels.reference.backend import AliasTables, Backend
from fewmax._kernels.reference.scores import ScoreTransform, all_scores
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Pool, Strata
from fewmax._kernels.update_constants import DECAY_UNIT
from fewmax.candidates import Candidates

Described = tuple[tuple[str, torch.dtype, bool], ...]  # see `_settings` in `backend.py`
REFERENCE = Backend()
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
            compare(leaf.grad, truth.to_dense())


def loss(
    device: torch.device,
    loss: Any,
    tensors: Described,
    dim: int,
    k: int,
    is_shared: bool,
    product_dtype: torch.dtype,
    **options: Any,
) -> None:
    new, draw = Inputs(), (k,) if is_shared else (EXAMPLES, k)
    values = new.factors(CLASSES, dim) | {"target": new.ids(CLASSES, EXAMPLES)}
    values.update(log_z=new.floats(EXAMPLES), target_log_q=new.floats(EXAMPLES))
    values.update(ids=new.ids(CLASSES, *draw), log_q=new.floats(*draw))
    values.update(replaces=new.ids(k, EXAMPLES), removed=new.ids(3, EXAMPLES, k) == 0)

    def posed(given: dict[str, Any]) -> Problem:
        drawn = {name: given.pop(name, None) for name in Candidates.__dataclass_fields__}
        fixed: dict[str, Any] = {"loss": loss, "ignore_index": -100, "reduction": "mean"}
        return Problem(candidates=Candidates(**drawn), **given, **fixed, **options)

    _compare_with_gradients(
        lambda **given: kernel_loss(posed(given), product_dtype),
        lambda **given: REFERENCE.sampled_loss(posed(given)),
        values,
        (*tensors, ("target", torch.long, False)),
        device,
    )


def pairs(device: torch.device, tensors: Described, dim: int, **options: Any) -> None:
    """Lists that are longer than a tile of rows."""
    ids = Inputs().ids(CLASSES, EXAMPLES, 35)
    _compare_with_gradients(
        lambda **given: paired_scores(Factors(**given, **options), ids.to(device)),
        lambda **given: REFERENCE.paired_scores(Factors(**given, **options), ids),
        Inputs().factors(CLASSES, dim),
        tensors,
        device,
    )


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
    transform: ScoreTransform | None,
) -> None:
    """A table that is walked in two parts. Each example skips rows that it also probes."""
    size = (scanning.FEWEST_STEPS + 1) * width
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
