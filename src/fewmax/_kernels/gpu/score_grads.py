"""One pass over all scores: correction, hits, each example's loss, and its gradient in place.

`cpu/example_loss.py` derives the gradients. x is a score less its log Q, and is −∞ for a candidate
that is removed or lies past the draw.
"""

import operator

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import exp, load_each, log1p_unit, program_range, within
from fewmax._kernels.gpu.launch import (
    MAX_TILE_ROWS,
    ceil_div,
    contiguous,
    launch,
    next_power_of_two,
)
from fewmax._kernels.problem import Problem

# Up to this many candidates stay in registers: the compiler joins the two sweeps of a softmax.
MAX_BLOCK = 8192
SMALLEST_TILE = 512


@triton.jit
def _softplus_and_sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    small = exp(-tl.abs(x))
    inverse = tl.rsqrt((1 + small) * (1 + small))  # a third of a division's instructions
    return tl.maximum(x, 0.0) + log1p_unit(small), tl.where(x > 0, 1.0, small) * inverse


@triton.jit
def _load_negatives(source: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """x for some of each example's candidates."""
    starts, offsets, target, is_valid, replaced, log_zs, width, k = source
    row_starts, id_starts, removed_starts = starts
    inside, drawn = (columns < width)[None, :], is_valid[:, None] & (columns < k)[None, :]
    x = tl.load(row_starts[:, None] + columns[None, :], is_valid[:, None] & inside, float("-inf"))
    x = x.to(tl.float32)
    if offsets is not None:
        x += load_each(offsets, columns[None, :], inside)
    if log_zs is not None:
        x -= log_zs[:, None]
    if removed_starts is not None:
        is_removed = tl.load(removed_starts[:, None] + columns[None, :], drawn, 0) != 0
        x = tl.where(is_removed, float("-inf"), x)
    if id_starts is not None:
        hits = tl.load(id_starts[:, None] + columns[None, :], drawn, -1) == target[:, None]
        x = tl.where(hits, float("-inf"), x)
    if replaced is not None:
        x = tl.where(columns[None, :] == replaced[:, None], float("-inf"), x)
    return x


@triton.jit(
    do_not_specialize=["num_classes", "ignore_index", "count"],
    do_not_specialize_on_alignment=["blocks"],
)
def _scores_to_grads(
    scores: tl.tensor,
    target_scores: tl.tensor,
    offsets: tl.tensor,
    targets: tl.tensor,
    ids: tl.tensor,
    target_log_q: tl.tensor,
    target_weights: tl.tensor,
    log_z: tl.tensor,
    replaces: tl.tensor,
    removed: tl.tensor,
    losses: tl.tensor,
    num_classes: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    blocks: tl.tensor,
    SHARED: tl.constexpr,
    SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    examples = program_range(ROWS)
    present = examples < count
    target = tl.load(targets + examples, present, other=-1)
    is_valid = (target != ignore_index) & within(target, num_classes)
    log_zs, replaced, id_starts, removed_starts = None, None, None, None
    if replaces is not None:
        replaced = tl.load(replaces + examples, present, other=0)
        is_valid &= within(replaced, k)
        replaced = replaced.to(tl.int32)
    positive = load_each(target_scores, examples, is_valid)
    positive -= load_each(target_log_q, examples, is_valid)
    if log_z is not None:
        log_zs = load_each(log_z, examples, is_valid)
        positive -= log_zs
    if removed is not None:
        removed_starts = removed + examples * k
    if ids is not None:
        id_starts = ids + examples * (0 if SHARED else k)
    row_starts = scores + examples * width
    starts = (row_starts, id_starts, removed_starts)
    source = (starts, offsets, target, is_valid, replaced, log_zs, width, k)

    if SOFTMAX:  # the negatives' Σ eˣ is held as total · exp(peak)
        peak, total = positive, tl.zeros([ROWS], tl.float32)
        for block in range(blocks):
            negatives = _load_negatives(source, block * BLOCK + tl.arange(0, BLOCK))
            new_peak = tl.maximum(peak, tl.max(negatives, 1))
            total = total * exp(peak - new_peak) + tl.sum(exp(negatives - new_peak[:, None]), 1)
            peak = new_peak
        margin = peak - positive
        whole = total + exp(-margin)
        loss = tl.where((margin == 0) & (total <= 1), log1p_unit(total), margin + tl.log(whole))
        scale = 1 / whole
        target_grad = -total * scale
    else:
        loss, miss = _softplus_and_sigmoid(-positive)
        target_grad = -miss
        if target_weights is not None:
            beta = load_each(target_weights, examples, is_valid)
            loss, target_grad = beta * loss, beta * target_grad

    for block in range(blocks):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        negatives = _load_negatives(source, columns)
        if SOFTMAX:
            grads = exp(negatives - peak[:, None]) * scale[:, None]
        else:
            terms, grads = _softplus_and_sigmoid(negatives)
            loss += tl.sum(terms, 1)
        tl.debug_barrier()  # several warps read a target's score, and in a small tile any score
        inside = present[:, None] & (columns < width)[None, :]
        tl.store(row_starts[:, None] + columns[None, :], grads, inside)

    # Padding has a loss of 0, and a bad target NaN. Neither gets a gradient.
    loss = tl.where(is_valid, loss, tl.where(target == ignore_index, 0.0, float("nan")))
    tl.store(losses + examples, loss, present)
    tl.store(target_scores + examples, tl.where(is_valid, target_grad, 0.0), present)


# The reduction is an ordinary argument, so that one checked build does them all.
@triton.jit(do_not_specialize=["ignore_index", "count", "is_mean"])
def _reduce(
    losses: tl.tensor,
    targets: tl.tensor,
    value: tl.tensor,
    divisor: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.tensor,
    is_mean: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    totals, kept = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        examples = start + tl.arange(0, BLOCK)
        present = examples < count
        totals += load_each(losses, examples, present)
        kept += (present & (tl.load(targets + examples, present) != ignore_index)).to(tl.int32)
    share = tl.maximum(tl.sum(kept) * is_mean, 1).to(tl.float32)
    tl.store(divisor, share)
    tl.store(value, tl.sum(totals) / share)


def scores_to_grads(
    problem: Problem, target_scores: Tensor, scores: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The reduced loss and its divisor. Both scores become the gradients of each example's loss.

    `scores` are (N, width), and the candidates' x once `offsets`, (width,), are added.
    """
    (count, width), drawn, formula = scores.shape, problem.candidates, problem.formula
    assert formula is not None
    # A loop over blocks needs registers of its own, so its blocks are smaller.
    block = next_power_of_two(width) if width <= MAX_BLOCK else MAX_BLOCK // 2
    rows = max(1, min(SMALLEST_TILE // block, MAX_TILE_ROWS))
    target, losses = problem.target.contiguous(), torch.empty_like(target_scores)
    ignore_index = operator.index(problem.ignore_index)  # Triton takes none of NumPy's scalars
    optional = (
        drawn.ids if formula.removes_hits else None,
        formula.target_log_q(drawn.target_log_q),
        formula.target_weights(drawn.target_log_q),
        problem.log_z,
        drawn.replaces if formula.removes_replaced else None,
        drawn.removed,
    )
    is_plain_softmax = formula.softmax and not formula.removes_hits and drawn.removed is None
    # Triton makes a count of 1 block a constant. All other counts share a build.
    sizes = (count, width, drawn.ids.shape[-1], ceil_div(width, block))
    launch(
        _scores_to_grads,
        (ceil_div(count, rows),),
        (scores, target_scores, offsets, target, *map(contiguous, optional), losses),
        (problem.weight.shape[0], ignore_index, *sizes),
        (drawn.ids.dim() == 1, formula.softmax, rows, block),
        warps=4 if width <= MAX_BLOCK // 2 else 8,
        # 80 fits three programs on a multiprocessor, but only the plain softmax does not spill.
        registers=80 if is_plain_softmax else 128,
    )
    if problem.reduction == "none":
        return losses, losses.new_ones(())
    value, divisor = losses.new_empty(()), losses.new_empty(())
    numbers = (ignore_index, count, int(problem.reduction == "mean"))
    launch(_reduce, (1,), (losses, target, value, divisor), numbers, (4096,), warps=16)
    return value, divisor
