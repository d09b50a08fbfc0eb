"""One pass over all scores: correction, hits, each example's loss, and its gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Arguments, Saved, curve_numbers
from fewmax._kernels.gpu.blocks import exp, load_each, log1p_unit, program_range, within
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
MAX_BLOCK_WITH_OPTIONS = 1024  # a curve or smoothing holds several numbers for each candidate
SMALLEST_TILE = 512


@triton.jit
def _load_members(source: tl.tuple, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """x for the whole draw, its derivative by the product, and where the target is among it."""
    (
        row_starts,
        offsets,
        offset_starts,
        id_starts,
        removed_starts,
        target,
        _,
        level,
        width,
        k,
        curve,
    ) = source
    softcap, own, own_derivative = curve
    counts, inside = (target >= 0)[:, None], (columns < width)[None, :]
    drawn = counts & (columns < k)[None, :]
    x = tl.load(row_starts[:, None] + columns[None, :], counts & inside, other=float("-inf"))
    x = x.to(tl.float32)
    derivatives, hits = tl.full(x.shape, 1.0, tl.float32), tl.zeros(x.shape, tl.int1)
    if id_starts is not None:
        hits = tl.load(id_starts[:, None] + columns[None, :], drawn, -1) == target[:, None]
    if softcap is not None:
        x, derivatives = capped(x, softcap)
    if own is not None:  # the target's copies have its margin too
        x = tl.where(hits, own[:, None], x)
        derivatives = tl.where(hits, own_derivative[:, None], derivatives)
    if softcap is not None or own is not None:
        x = remove(x, ~drawn)
    if offsets is not None:
        x += load_each(offsets, columns[None, :], inside)
    if offset_starts is not None:
        x += tl.load(offset_starts[:, None] + columns[None, :], drawn, 0)
    if level is not None:
        x -= level[:, None]
    if removed_starts is not None:
        x = remove(x, tl.load(removed_starts[:, None] + columns[None, :], drawn, 0) != 0)
    return x, derivatives, hits


@triton.jit
def _load_block(
    source: tl.tuple, columns: tl.tensor, REMOVES_HITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """x for the target's negatives, and for the whole draw less the target."""
    x, _, hits = _load_members(source, columns)
    others, replaced = remove(x, hits), source[6]
    negatives = others if REMOVES_HITS else x
    if replaced is not None:
        negatives = remove(negatives, columns[None, :] == replaced[:, None])
    return negatives, others


@triton.jit
def _load_shares(starts: tl.tensor, columns: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The candidates' weights as targets. All that lie past the draw count as removed."""
    return tl.load(starts[:, None] + columns[None, :], x > float("-inf"), 0)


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
    smoothing: tl.tensor,
    target_bias_grads: tl.tensor,
    bias_grads: tl.tensor,
    softcap: tl.tensor,
    query_scale: tl.tensor,
    margin: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    z_penalty: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    blocks: tl.tensor,
    SHARED: tl.constexpr,
    SOFTMAX: tl.constexpr,
    BLACKOUT: tl.constexpr,
    REMOVES_HITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    examples = program_range(ROWS)
    present = examples < count
    target = tl.load(classes + examples, present, other=IGNORED)
    target_score = load_each(target_grads, examples, present)
    level, replaced, id_starts, removed_starts = None, None, None, None
    own, own_derivative, shared_offsets, offset_starts = None, None, None, None
    if target_bias_grads is not None:
        product = load_each(target_bias_grads, examples, present)
        derivative = tl.full([ROWS], 1.0, tl.float32)
        if margin is not None:
            product, derivative = with_margin(product, query_scale, margin, cos, sin)
        if softcap is not None:
            product, of_cap = capped(product, softcap)
            derivative *= of_cap
        if margin is not None:
            own, own_derivative = product, derivative
        target_score += product
    if SHARED:
        shared_offsets = offsets
    elif offsets is not None:
        offset_starts = offsets + examples * k
    if smoothing is not None:
        share_starts = smoothing + examples * (0 if SHARED else k)
    if removed is not None:
        removed_starts = removed + examples * k
    if log_z is not None:
        level = load_each(log_z, examples, target >= 0)
        target_score -= level
    if replaces is not None:
        replaced = tl.load(replaces + examples, present, other=0)
        target = tl.where((target >= 0) & ~within(replaced, k), BAD, target)
        replaced = replaced.to(tl.int32)
    if ids is not None:
        id_starts = ids + examples * (0 if SHARED else k)
    counts, row_starts = target >= 0, scores + examples * width
    positive = target_score - load_each(target_log_q, examples, counts)
    source = (
        row_starts,
        shared_offsets,
        offset_starts,
        id_starts,
        removed_starts,
        target,
        replaced,
        level,
        width,
        k,
        (softcap, own, own_derivative),
    )

    if BLACKOUT:
        top, best = tl.full([ROWS], float("-inf"), tl.float32), tl.full([ROWS], -1, tl.int32)
        for block in range(blocks):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            negatives, others = _load_block(source, columns, REMOVES_HITS)
            highest = tl.max(negatives, 1)
            place = tl.max(tl.where(negatives == highest[:, None], columns[None, :], -1), 1)
            best, top = tl.where(highest > top, place, best), tl.maximum(highest, top)
    if SOFTMAX:
        peak, total = positive, tl.zeros([ROWS], tl.float32)
        z_peak, z_total = target_score, tl.zeros([ROWS], tl.float32)
        for block in range(blocks):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            negatives, others = _load_block(source, columns, REMOVES_HITS)
            if BLACKOUT:
                negatives = remove(negatives, columns[None, :] == best[:, None])
            peak, total = add_exponentials(peak, total, negatives)
            if z_penalty is not None:
                z_peak, z_total = add_exponentials(z_peak, z_total, others)
        loss, scale = softmax_loss(positive, peak, total)
        if target_weights is not None:
            beta = load_each(target_weights, examples, counts)
            loss, scale = beta * loss, beta * scale
        target_grad = -total * scale
        if smoothing is not None:
            draw_peak, draw_total = tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)
            # Triton before 3.9 fails on a loop that sums what it loads, if the sum has two uses.
            masses = tl.zeros([ROWS, BLOCK], tl.float32)
            for block in range(blocks):
                columns = block * BLOCK + tl.arange(0, BLOCK)
                members = _load_members(source, columns)[0]
                weights = _load_shares(share_starts, columns, members)
                draw_peak, draw_total = add_exponentials(draw_peak, draw_total, members)
                masses += weights
                loss -= tl.sum(weights * tl.where(weights == 0, 0.0, members), 1)
            mass = tl.sum(masses, 1)
            draw_total = tl.maximum(draw_total, 1.0)  # less only if every candidate is removed
            loss += mass * (draw_peak + tl.log(draw_total))
        if z_penalty is not None:
            excess, z_scale = softmax_loss(target_score, z_peak, z_total)
            pull = 2 * z_penalty * (target_score + excess)
            loss += 0.5 * pull * (target_score + excess)
            z_scale *= pull
            target_grad += z_scale * exp(target_score - z_peak)
    else:
        loss, miss = softplus_and_sigmoid(-positive)
        target_grad = -miss
        if target_weights is not None:
            beta = load_each(target_weights, examples, counts)
            loss, target_grad = beta * loss, beta * target_grad
    if BLACKOUT:
        gap = (top - positive) - loss
        softplus, top_share = softplus_and_sigmoid(gap)
        _, rest_share = softplus_and_sigmoid(-gap)
        loss, factor = loss + 2 * softplus, tl.full([ROWS], 2.0, tl.float32)
        for block in range(blocks):
            columns = block * BLOCK + tl.arange(0, BLOCK)
            negatives, others = _load_block(source, columns, REMOVES_HITS)
            negatives = remove(negatives, columns[None, :] == best[:, None])
            shares = exp(negatives - peak[:, None]) * (scale * rest_share)[:, None]
            loss += tl.sum(log1p_unit(shares / (1 - shares)), 1)
            factor -= tl.sum(shares / (1 - shares), 1)
        target_grad = tl.zeros([ROWS], tl.float32)

    grad_total = target_grad
    for block in range(blocks):
        columns = block * BLOCK + tl.arange(0, BLOCK)
        negatives, others = _load_block(source, columns, REMOVES_HITS)
        if BLACKOUT:
            is_best = columns[None, :] == best[:, None]
            grads = exp(remove(negatives, is_best) - peak[:, None]) * scale[:, None]
            shares = grads * rest_share[:, None]
            grads = factor[:, None] * shares + shares / (1 - shares) - grads
            grads = tl.where(is_best, (factor * top_share)[:, None], grads)
            target_grad -= tl.sum(grads, 1)
        elif SOFTMAX:
            grads = exp(negatives - peak[:, None]) * scale[:, None]
            if z_penalty is not None:
                grads += exp(others - z_peak[:, None]) * z_scale[:, None]
        else:
            terms, grads = softplus_and_sigmoid(negatives)
            loss += tl.sum(terms, 1)
        members, derivatives, _hits = _load_members(source, columns)  # the compiler loads them once
        if smoothing is not None:
            weights = _load_shares(share_starts, columns, members)
            if SOFTMAX:
                grads += exp(members - draw_peak[:, None]) * (mass / draw_total)[:, None] - weights
            else:
                terms, misses = softplus_and_sigmoid(tl.where(weights == 0, 0.0, -members))
                loss, grads = loss + tl.sum(weights * terms, 1), grads - weights * misses
        if log_z is not None:
            grad_total += tl.sum(grads, 1)
        tl.debug_barrier()  # several warps read a target's score, and in a small tile any score
        inside = present[:, None] & (columns < width)[None, :]
        if bias_grads is not None:
            tl.store(bias_grads + examples[:, None] * width + columns[None, :], grads, inside)
        tl.store(row_starts[:, None] + columns[None, :], grads * derivatives, inside)

    loss = tl.where(counts, loss, tl.where(target == BAD, float("nan"), 0.0))
    tl.store(losses + examples, loss, present)
    target_grad = tl.where(counts, target_grad, 0.0)
    if target_bias_grads is not None:
        tl.store(target_bias_grads + examples, target_grad, present)
        target_grad *= derivative
    tl.store(target_grads + examples, target_grad, present)
    if log_z is not None:
        tl.store(grad_totals + examples, tl.where(counts, grad_total, 0.0), present)


def scores_to_grads(problem: Arguments, saved: Saved, offsets: Tensor | None = None) -> Tensor:
    """Each example's loss. The gradients in `saved` come in as scores, still without `offsets`."""
    (count, width), losses = saved.score_grads.shape, torch.empty_like(saved.target_grads)
    has_options = problem.curve is not None or problem.shares is not None
    # A loop over blocks needs registers of its own, so its blocks are smaller.
    block = next_power_of_two(width) if width <= MAX_BLOCK else MAX_BLOCK // 2
    block = min(block, MAX_BLOCK_WITH_OPTIONS) if has_options else block
    rows = max(1, min(SMALLEST_TILE // block, MAX_TILE_ROWS))
    curve = curve_numbers(problem)
    needs_ids = problem.removes_hits or problem.z_penalty or curve[2] is not None
    has_extras = needs_ids or problem.blackout or problem.removed is not None or has_options
    inputs = (saved.score_grads, offsets, problem.ids if needs_ids else None, saved.classes)
    optional = (problem.target_log_q, problem.target_weights, problem.log_z, problem.replaces)
    outputs = (losses, saved.target_grads, saved.grad_totals)
    options = (problem.shares, saved.target_bias_grads, saved.bias_grads)
    # Triton makes a count of 1 block a constant. All other counts share a build.
    sizes = (count, width, problem.ids.shape[-1], ceil_div(width, block))
    switches = (problem.ids.dim() == 1, problem.softmax, problem.blackout, problem.removes_hits)
    launch(
        _scores_to_grads,
        (ceil_div(count, rows),),
        (*inputs, *optional, problem.removed, *outputs, *options),
        (*curve, problem.z_penalty or None, *sizes),
        (*switches, rows, block),
        warps=4 if width <= MAX_BLOCK // 2 else 8,
        # 80 fits three programs on a multiprocessor, but only the plain softmax does not spill.
        registers=80 if problem.softmax and not has_extras else 128,
    )
    return losses
