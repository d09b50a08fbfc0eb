"""Small problems, solved by the kernels and again in float64 on the CPU. A mismatch raises.

Each builds the kernels that its settings call for. The margin allows for bfloat16 products: these
look for a broken build, and the tests check the mathematics.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._compat import row_sparse
from fewmax._kernels.gpu import autograd
from fewmax._kernels.gpu.arguments import Arguments, Wanted
from fewmax._kernels.gpu.choice import choose as choose_winners
from fewmax._kernels.gpu.draw import draw as draw_candidates
from fewmax._kernels.gpu.merge import merge_rows
from fewmax._kernels.gpu.partition import add_to_log_sums
from fewmax._kernels.gpu.scan import FEWEST_STEPS
from fewmax._kernels.gpu.scan import scan as scan_table
from fewmax._kernels.gpu.updates import update_rows
from fewmax._kernels.idle import DECAY_UNIT
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference import screening
from fewmax._kernels.reference.scores import ScoreTransform
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Pool, Strata

CLASSES, EXAMPLES, MARGIN = 11, 6, 0.03
REPEATED_ROWS = [3, 0, 3, 1, 2, 3, 0]  # of a table of four


class _Inputs:
    """Random tensors that leave the caller's random numbers alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1) -> Tensor:
        return (scale * torch.randn(shape, generator=self._generator)).to(dtype)

    def ids(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator)


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = (actual.cpu().to_dense().double() - expected).norm()
    if not error <= MARGIN * max(1, expected.double().norm()):
        raise ArithmeticError("a known problem got a wrong answer")


def loss(
    device: torch.device,
    dtypes: tuple[Any, ...],
    product_dtype: torch.dtype,
    sizes: tuple[int, int],
    switches: tuple[bool, ...],
    needs_grad: tuple[bool, ...],
    options: tuple[bool, ...] = (False,) * 4,
) -> None:
    """For the settings of `arguments.build_settings`."""
    (hidden_dtype, weight_dtype, *optional), (dim, k), new = dtypes, sizes, _Inputs()
    bias, log_z, log_q, target_log_q, target_weights, replaces, removed = optional
    softmax, blackout, removes_hits, has_penalty, shared, sparse = switches
    ids = new.ids(CLASSES, k) if shared else new.ids(CLASSES, EXAMPLES, k)
    has_shares, cosine, has_cap, has_margin = options
    transform = ScoreTransform(
        scale=2.0 if any(options[1:]) else 1.0,
        softcap=3.0 if has_cap else None,
        cosine=cosine,
        margin=0.2 * has_margin,
        angular_margin=0.5 * has_margin * cosine,
    )
    problem = Arguments(
        transform.queries(new.floats(EXAMPLES, dim)).to(hidden_dtype),
        new.floats(CLASSES, dim, dtype=weight_dtype, scale=dim**-0.5),
        new.floats(CLASSES, dtype=bias) if bias else None,
        new.floats(EXAMPLES, dtype=log_z) if log_z else None,
        new.ids(CLASSES, EXAMPLES),
        ids,
        new.floats(*ids.shape, dtype=log_q) if log_q else None,
        new.floats(EXAMPLES, dtype=target_log_q) if target_log_q else None,
        new.floats(EXAMPLES) if target_weights else None,
        new.ids(k, EXAMPLES).to(replaces) if replaces else None,
        new.ids(3, EXAMPLES, k) == 0 if removed else None,
        *(softmax, blackout, removes_hits, 0.1 * has_penalty, -100, "mean", product_dtype),
        *(new.floats(*ids.shape).abs() / k if has_shares else None, cosine, transform.curve()),
    )
    moved = Arguments._make(
        part.to(device) if isinstance(part, Tensor) else part for part in problem
    )
    value, saved = autograd.forward(moved)
    leaves = [None if part is None else part.double().requires_grad_() for part in problem[:4]]
    expected = _mean_loss(Arguments._make([*leaves, *problem[4:]]), transform)
    _compare(value, expected.detach())
    if not any(needs_grad):
        return
    expected.backward()
    wanted, upstream = Wanted(*needs_grad), torch.ones_like(value)
    grads = autograd.backward(upstream, moved.hidden, moved.weight, saved, wanted, k, sparse)
    for grad, leaf in zip(grads, leaves, strict=True):
        if grad is not None and leaf is not None and leaf.grad is not None:
            _compare(grad, leaf.grad)


def _mean_loss(problem: Arguments, transform: ScoreTransform) -> Tensor:
    target, ids = problem.target[:, None], problem.ids.expand(EXAMPLES, -1)
    products = F.linear(problem.hidden, transform.rows(problem.weight))
    products = products.scatter(1, target, transform.with_margin(products.gather(1, target)))
    scores = transform.finish(products, problem.bias)
    if problem.log_z is not None:
        scores = scores - problem.log_z[:, None]
    positive, noise = scores.gather(1, target), scores.gather(1, ids)
    target_score = positive
    if problem.log_q is not None:
        noise = noise - problem.log_q
    if problem.target_log_q is not None:
        positive = positive - problem.target_log_q[:, None]
    if problem.removed is not None:
        noise = noise.masked_fill(problem.removed, -torch.inf)
    others = noise.masked_fill(ids == target, -torch.inf)
    negatives = others if problem.removes_hits else noise
    if problem.replaces is not None:
        negatives = negatives.scatter(1, problem.replaces[:, None], -torch.inf)
    weights, smoothing = (
        1 if problem.target_weights is None else problem.target_weights,
        0 * target[:, 0],
    )
    if problem.shares is not None:
        members = noise.clamp(min=-1e30)
        as_targets = members.log_softmax(1) if problem.softmax else F.logsigmoid(members)
        smoothing = -(problem.shares * as_targets * noise.isfinite()).sum(1)
    if not problem.softmax:
        return (
            smoothing + weights * F.softplus(-positive[:, 0]) + F.softplus(negatives).sum(1)
        ).mean()
    log_p = torch.cat([positive, negatives], 1).log_softmax(1)
    if problem.blackout:
        return -(log_p[:, 0] + torch.log1p(-log_p[:, 1:].exp()).sum(1)).mean()
    penalty = problem.z_penalty * torch.cat([target_score, others], 1).logsumexp(1).square()
    return (penalty + smoothing - weights * log_p[:, 0]).mean()


def pairs(
    device: torch.device,
    dtypes: tuple[Any, ...],
    dim: int,
    sparse: bool,
    cosine: bool,
    needs_grad: tuple[bool, ...],
) -> None:
    """Lists that are longer than a tile of rows."""
    new = _Inputs()
    tensors = [
        new.floats(EXAMPLES, dim),
        new.floats(CLASSES, dim, dtype=dtypes[0], scale=dim**-0.5),
    ]
    tensors += [new.floats(CLASSES, dtype=dtypes[1])] if dtypes[1] else []
    ids, upstream = new.ids(CLASSES, EXAMPLES, 35), new.floats(EXAMPLES, 35)
    exact = [each.double().requires_grad_() for each in tensors]
    rows = ScoreTransform(cosine=cosine).rows(exact[1])
    expected = F.linear(exact[0], rows, *exact[2:]).gather(1, ids)
    expected.backward(upstream.double())
    leaves = [
        each.to(device).requires_grad_(wanted)
        for each, wanted in zip(tensors, needs_grad, strict=False)
    ]
    found = autograd.PairedScores.apply(*[*leaves, None][:3], ids.to(device), sparse, cosine)
    _compare(found.detach(), expected.detach())
    if found.requires_grad:
        found.backward(upstream.to(device))
    for leaf, truth in zip(leaves, exact, strict=True):
        if leaf.grad is not None and truth.grad is not None:
            _compare(leaf.grad, truth.grad)


def _repeated_rows(device: torch.device, dtype: torch.dtype, *row: int) -> tuple[Tensor, Tensor]:
    """A sparse gradient on `device`, and its dense form on the CPU."""
    rows, values = torch.tensor(REPEATED_ROWS), _Inputs().floats(7, *row, dtype=dtype)
    grad = row_sparse(rows.to(device), values.to(device), (4, *row), merged=False)
    return grad, torch.zeros(4, *row).double().index_add_(0, rows, values.double())


def merge(device: torch.device, dim: int) -> None:
    """A table alone, and one with a bias."""
    grads, denses = zip(
        *(_repeated_rows(device, torch.float32, *row) for row in ([dim], [dim], [])), strict=True
    )
    for (distinct, sums), dense in zip(merge_rows(list(grads)), denses, strict=True):
        rows, sums = distinct[0].cpu(), sums.cpu()
        _compare(rows.sort().values, torch.tensor([-1, -1, -1, 0, 1, 2, 3]))
        _compare(sums[rows >= 0], dense[rows[rows >= 0]])
        _compare(sums[rows < 0], torch.zeros(()))


def update(
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    rule: str,
    keys: frozenset[str],
    grad_dtype: torch.dtype | None,
    rate_dtype: torch.dtype | None,
    scaling: tuple[bool, ...],
) -> None:
    """A first step from weights of 1, at a rate of 1."""
    if grad_dtype is None:
        merge(device, dim)
    grad, dense = _repeated_rows(device, dtype, dim)
    parameter = torch.ones(4, dim, dtype=dtype, device=device)
    floats, marks = parameter.float() * 0, parameter.new_zeros(4, dtype=torch.long)
    state = {"exp_avg": floats, "exp_avg_sq": floats.clone(), "sum": marks.float()}
    state |= {"step": marks[0] + 1, "last_step": marks, "low_bits": floats.short()}
    state |= {"decay": marks[0] + round(-math.log(0.75) / DECAY_UNIT), "last_decay": marks.clone()}
    if rule == "rowadam":
        state |= {"row_avg_sq": state["sum"], "last_step": marks.int(), "last_decay": marks.int()}
    state = {name: state[name] for name in keys}
    rate = 1.0 if rate_dtype is None else parameter.new_ones((), dtype=rate_dtype)
    group = {"lr": rate, "betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.25}
    scale, skips = (floats.new_full((), each) for each in (1, 0))
    given = [each if is_set else None for each, is_set in zip((scale, skips), scaling, strict=True)]
    grad = grad if grad_dtype is None else dense.to(device, grad_dtype)
    update_rows(
        [
            Update(
                rule=rule,
                parameter=parameter,
                grad=grad,
                state=state,
                group=group,
                grad_scale=given[0],
                found_inf=given[1],
            )
        ]
    )
    squares = dense.square() if rule == "adamw" else dense.square().mean(1, keepdim=True)
    _compare(parameter, 0.75 - dense / (squares.sqrt() + 0.1))
    _compare(state.get("last_step", marks + 1), torch.ones(4))


def draw(device: torch.device, stratified: bool) -> None:
    """Two strata, of one class and of three, or a single one."""
    new, count = _Inputs(), 300
    classes, thresholds, log_q = new.ids(4, 4, 2).int(), new.ids(2**62, 4), new.floats(4)
    bounds, strata = torch.tensor([0, 1, 4] if stratified else [0, 4]), new.ids(2, 4).int()
    random, target = new.ids(2**62, 2, count, 2), new.ids(4, count)
    tables = tuple(table.to(device) for table in (classes, thresholds, bounds, log_q, strata))
    drawn = draw_candidates(random.to(device), target.to(device), tables, stratified)
    slots = bounds[:-1] + random[0] % bounds.diff()
    ids = classes[slots, (random[1] >= thresholds[slots]).long()].long()
    _compare(drawn.ids, ids)
    _compare(drawn.log_q, log_q[ids])
    _compare(drawn.target_log_q, log_q[target])
    if drawn.replaces is not None:
        _compare(drawn.replaces, strata[target])


def scan(
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    dim: int,
    width: int,
    options: tuple[bool, ...],
    lists: tuple[bool, ...],
) -> None:
    """A table that is walked in two parts. Each example skips rows that it also probes."""
    new, size, (has_cap, cosine, inner_bias) = _Inputs(), (FEWEST_STEPS + 1) * width, options
    transform = ScoreTransform(
        scale=0.5, softcap=3.0 if has_cap else None, cosine=cosine, inner_bias=inner_bias
    )
    tables = (new.floats(EXAMPLES, dim), new.floats(size, dim, scale=dim**-0.5), new.floats(size))
    tensors = [table.to(dtype) for table, dtype in zip(tables, dtypes, strict=False)]
    hidden, weight = tensors[0].double(), tensors[1].double()
    bias = tensors[2].float() if len(tensors) > 2 else None
    scores = transform.finish(transform.queries(hidden) @ transform.rows(weight).T, bias)
    (skips, probes, retires), positions = lists, scores.topk(width // 4).indices
    retired = (torch.arange(size) % 7 == 0) & retires
    weights = scores.exp() * ~retired
    kept = weights.scatter(1, positions[:, : skips * width], 0)

    listed, visits = positions.to(device), positions.new_zeros(EXAMPLES, 1).to(device)
    skipped = listed[:, : skips * width]
    mask = retired.to(device) if retires else None
    pool = Pool(
        width=width,
        visits=visits,
        skipped=skipped,
        probes=listed[:, : probes * width],
        retired=mask,
    )
    moved: list[Any] = [tensor.to(device) for tensor in tensors]
    factors = Factors(hidden=moved[0], weight=moved[1], bias=[*moved, None][2], transform=transform)
    strata, probed = scan_table(factors, pool, visits.new_ones(()))
    masses = kept.unflatten(1, (-1, width)).sum(1)
    _compare(strata.masses * strata.levels.exp(), masses)
    _compare(strata.chances, kept.gather(1, strata.winners.cpu().long()) / masses)
    _compare(probed.exp(), weights.gather(1, positions[:, : probes * width]))


def choose(device: torch.device, size: int, is_asked: bool) -> None:
    """Each stratum is one class, so a chosen one's Q follows from its own mass and scale."""
    levels, seed = _Inputs().floats(EXAMPLES, size, scale=3), torch.ones((), dtype=torch.long)
    ones, everyone = torch.ones_like(levels), torch.arange(size).repeat(EXAMPLES, 1)
    strata = Strata(levels=levels, masses=ones, winners=everyone.int(), chances=ones)
    expected = screening.choose(replace(strata, levels=levels.double()), 8, everyone, seed)
    moved, asked = (
        Strata(**{name: field.to(device) for name, field in vars(strata).items()}),
        everyone[:, : 3 * is_asked],
    )
    found = choose_winners(moved, 8, asked.to(device), seed.to(device))
    ids = found.ids.cpu()
    _compare(expected.groups.gather(1, ids), torch.arange(8))
    _compare(found.log_q, (levels - expected.log_scales).gather(1, ids))
    _compare(found.groups, expected.groups.gather(1, asked))
    _compare(found.log_scales, expected.log_scales.gather(1, asked))


def partition(device: torch.device) -> None:
    """A table's last block can have any width, and these three have a build each."""
    for width in (8192, 8191, 1):
        scores = _Inputs().floats(2, width) + (9 if width == 1 else 0)
        log_sums = torch.full((2,), 9.0, dtype=torch.float32, device=device)
        add_to_log_sums(log_sums, scores.to(device))
        _compare(log_sums - 9, F.softplus(scores.double().logsumexp(1) - 9))
