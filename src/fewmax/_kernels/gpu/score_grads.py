"""One pass over all scores: correction, hits, each example's loss, and its gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Arguments, Saved
from fewmax._kernels.gpu.blocks import exp, load_each, program_range, within
from fewmax._kernels.gpu.formulas import (
    add_exponentials,
    remove,
    softmax_loss,
    softplus_and_sigmoid,
)
from fewmax._kernels.gpu.gather import BAD, IGNORED
from fewmax._kernels.gpu.launch import MAX_TILE_ROWS, ceil_div, launch, next_power_of_two
from fewmax._kernels.gpu.transform import capped, with_margin

# Up to this many candidates stay in registers: the compiler joins the two sweeps of a softmax.
MAX_BLOCK = 8192
MAX_CURVED_BLOCK = 1024  # a cap or a margin keeps a derivative for each candidate
SMALLEST_TILE = 512


@triton.jit
def _load_negatives(
    source: tl.tuple, columns: tl.tensor, REMOVES_HITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x for some of each example's candidates, and its derivative by the product."""
    starts, offsets, target, replaced, log_zs, width, k, curve = source
    row_starts, offset_starts, id_starts, removed_starts = starts
    softcap, margin_product, margin_derivative = curve
    is_valid, inside = (target >= 0)[:, None], (columns < width)[None, :]
    drawn = is_valid & (columns < k)[None, :]
    x = tl.load(row_starts[:, None] + columns[None, :], is_valid & inside, other=float("-inf"))
    x = x.to(tl.float32)
    derivatives, hits = tl.full(x.shape, 1.0, tl.float32), tl.zeros(x.shape, tl.int1)
    if id_starts is not None:
        hits = tl.load(id_starts[:, None] + columns[None, :], drawn, -1) == target[:, None]
    if softcap is not None:
        x, derivatives = capped(x, softcap)
    if margin_product is not None:  # the target's copies have its margin too
        x = tl.where(hits, margin_product[:, None], x)
        derivatives = tl.where(hits, margin_derivative[:, None], derivatives)
    if softcap is not None or margin_product is not None:
        x = remove(x, ~drawn)
    if offsets is not None:
        x += load_each(offsets, columns[None, :], inside)
    if offset_starts is not None:
        x += tl.load(offset_starts[:, None] + columns[None, :], drawn, 0)
    if log_zs is not None:
        x -= log_zs[:, None]
    if removed_starts is not None:
        x = remove(x, tl.load(removed_starts[:, None] + columns[None, :], drawn, 0) != 0)
    if REMOVES_HITS:
        x = remove(x, hits)
    if replaced is not None:
        x = remove(x, columns[None, :] == replaced[:, None])
    return x, derivatives


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["blocks"])
def _scores_to_grads(
    scores: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    classes: tl.tensor,
    target_log_q: tl.tensor,
    target_weights: tl.tensor,
    log_z: tl.tensor,
    replaces: tl.tensor,
    removed: tl.tensor,
    losses: tl.tensor,
    target_grads: tl.tensor,
    grad_totals: tl.tensor,
    target_bias_grads: tl.tensor,
    bias_grads: tl.tensor,
    softcap: tl.tensor,
    query_scale: tl.tensor,
    margin: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    blocks: tl.tensor,
    SHARED: tl.constexpr,
    SOFTMAX: tl.constexpr,
    REMOVES_HITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    examples = program_range(ROWS)
    present = examples < count
    target = tl.load(classes + examples, present, other=IGNORED)
    target_score = load_each(target_grads, examples, present)
    log_zs, replaced, id_starts, removed_starts = None, None, None, None
    margin_product, margin_derivative, shared_offsets, offset_starts = None, None, None, None
    if target_bias_grads is not None:
        product = load_each(target_bias_grads, examples, present)
        derivative = tl.full([ROWS], 1.0, tl.float32)
        if margin is not None:
            product, derivative = with_margin(product, query_scale, margin, cos, sin)
        if softcap is not None:
            product, of_cap = capped(product, softcap)
            derivative *= of_cap
        if margin is not None:
            margin_product, margin_derivative = product, derivative
        target_score += product
    if SHARED:
        shared_offsets = offsets
    elif offsets is not None:
        offset_starts = offsets + examples * k
    if removed is not None:
        removed_starts = removed + examples * k
    if log_z is not None:
        log_zs = load_each(log_z, examples, target >= 0)
        target_score -= log_zs
    if replaces is not None:
        replaced = tl.load(replaces + examples, present, other=0)
        target = tl.where((target >= 0) & ~within(replaced, k), BAD, target)
        replaced = replaced.to(tl.int32)
    if ids is not None:
        id_starts = ids + examples * (0 if SHARED else k)
    is_valid, row_starts = target >= 0, scores + examples * width
    positive = target_score - load_each(target_log_q, examples, is_valid)
    starts = (row_starts, offset_starts, id_starts, removed_starts)
    curve = (softcap, margin_product, margin_derivative)
    source = (starts, shared_offsets, target, replaced, log_zs, width, k, curve)

    if SOFTMAX:
        peak, total = positive, tl.zeros([ROWS], tl.float32)
        for block in range(blocks):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            negatives, _derivatives = _load_negatives(source, columns, REMOVES_HITS)
            peak, total = add_exponentials(peak, total, negatives)
        loss, scale = softmax_loss(positive, peak, total)
        target_grad = -total * scale
    else:
        loss, miss = softplus_and_sigmoid(-positive)
        target_grad = -miss
        if target_weights is not None:
            beta = load_each(target_weights, examples, is_valid)
            loss, target_grad = beta * loss, beta * target_grad

    grad_total = target_grad
    for block in range(blocks):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        negatives, derivatives = _load_negatives(source, columns, REMOVES_HITS)
        if SOFTMAX:
            grads = exp(negatives - peak[:, None]) * scale[:, None]
        else:
            terms, grads = softplus_and_sigmoid(negatives)
            loss += tl.sum(terms, 1)
        if log_z is not None:
            grad_total += tl.sum(grads, 1)
        tl.debug_barrier()  # several warps read a target's score, and in a small tile any score
        inside = present[:, None] & (columns < width)[None, :]
        if bias_grads is not None:
            tl.store(bias_grads + examples[:, None] * width + columns[None, :], grads, inside)
        tl.store(row_starts[:, None] + columns[None, :], grads * derivatives, inside)

    loss = tl.where(is_valid, loss, tl.where(target == BAD, float("nan"), 0.0))
    tl.store(losses + examples, loss, present)
    target_grad = tl.where(is_valid, target_grad, 0.0)
    if target_bias_grads is not None:
        tl.store(target_bias_grads + examples, target_grad, present)
        target_grad *= derivative
    tl.store(target_grads + examples, target_grad, present)
    if log_z is not None:
        tl.store(grad_totals + examples, tl.where(is_valid, grad_total, 0.0), present)


def scores_to_grads(problem: Arguments, saved: Saved, offsets: Tensor | None = None) -> Tensor:
    """Each example's loss. It turns the scores in `saved`, which lack `offsets`, into gradients."""
    (count, width), losses = saved.score_grads.shape, torch.empty_like(saved.target_grads)
    # A loop over blocks needs registers of its own, so its blocks are smaller.
    block = next_power_of_two(width) if width <= MAX_BLOCK else MAX_BLOCK // 2
    block = min(block, MAX_CURVED_BLOCK) if problem.is_curved else block
    rows = max(1, min(SMALLEST_TILE // block, MAX_TILE_ROWS))
    needs_ids = problem.removes_hits or problem.margins is not None
    has_extras = needs_ids or problem.removed is not None or problem.is_curved
    inputs = (saved.score_grads, offsets, problem.ids if needs_ids else None, saved.classes)
    optional = (problem.target_log_q, problem.target_weights, problem.log_z, problem.replaces)
    outputs = (losses, saved.target_grads, saved.grad_totals)
    # Triton makes a count of 1 block a constant. All other counts share a build.
    sizes = (count, width, problem.ids.shape[-1], ceil_div(width, block))
    switches = (problem.ids.dim() == 1, problem.softmax, problem.removes_hits)
    launch(
        _scores_to_grads,
        (ceil_div(count, rows),),
        (*inputs, *optional, problem.removed, *outputs, saved.target_bias_grads, saved.bias_grads),
        (problem.softcap, *(problem.margins or (None,) * 4), *sizes),
        (*switches, rows, block),
        warps=4 if width <= MAX_BLOCK // 2 else 8,
        # 80 fits three programs on a multiprocessor, but only the plain softmax does not spill.
        registers=80 if problem.softmax and not has_extras else 128,
    )
    return losses
