"""Optimizer steps on chosen rows, with one launch for each parameter.

`reference/updates.py` defines them. The step's number, and a learning rate that is a tensor, are
read on the device: a CUDA graph would replay whatever the host had worked out from them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels import update_constants
from fewmax._kernels.gpu.blocks import (
    exp_and_complement,
    load_each,
    load_rows,
    program_range,
    store_rows,
)
from fewmax._kernels.gpu.launch import ceil_div, launch, tile_shape
from fewmax._kernels.gpu.merge import merge_rows
from fewmax._kernels.reference.updates import Update

DECAY_UNIT, MIN_EPS = (
    tl.constexpr(update_constants.DECAY_UNIT),
    tl.constexpr(update_constants.MIN_EPS),
)
MIX_FIRST, MIX_SECOND = (
    tl.constexpr(update_constants.MIX_FIRST),
    tl.constexpr(update_constants.MIX_SECOND),
)
SHORT_DECAY_SHIFT = tl.constexpr(update_constants.SHORT_DECAY_SHIFT)
ENDLESS = tl.constexpr(1e12)  # steps
# Longer rows, such as those of stacked experts, are shared out among programs.
LONGEST_SPAN, MOST_SPANS = 8192, 65535
STATE = ("low_bits", "step", "last_step", "decay", "last_decay", "exp_avg", "exp_avg_sq")


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 15)


@triton.jit
def _read_weights(table: tl.tuple, columns: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    weight, low_bits, rows, active, _ = table
    weights = load_rows(weight, rows, active, columns, DIM)
    if low_bits is not None:
        low = tl.where(weights == 0, 0, load_rows(low_bits, rows, active, columns, DIM))
        weights = (weights.to(tl.int32, bitcast=True) + low.to(tl.int32)).to(
            tl.float32, bitcast=True
        )
    return weights


@triton.jit
def _write_weights(
    table: tl.tuple, columns: tl.tensor, weights: tl.tensor, DIM: tl.constexpr
) -> None:
    weight, low_bits, rows, active, now = table
    if low_bits is not None:
        bits = weights.to(tl.int32, bitcast=True)
        if weight.dtype.element_ty == tl.bfloat16:  # the interpreter's cast would truncate
            nearest = ((bits + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
            weights = tl.where(weights == weights, nearest, weights)
        else:
            weights = weights.to(tl.float16).to(tl.float32)
        lost = bits - weights.to(tl.int32, bitcast=True)
        lost = tl.minimum(tl.maximum(lost, -0x8000), 0x7FFF)
        store_rows(low_bits, rows, active, columns, lost, DIM)
    elif weight.dtype.element_ty == tl.bfloat16:  # round at random
        keys = _mix(_mix(tl.zeros(rows.shape, tl.uint32) + now.to(tl.uint32)) + rows.to(tl.uint32))
        carry = (_mix(keys[:, None] + columns.to(tl.uint32)[None, :]) >> 16).to(tl.int32)
        rounded = (weights.to(tl.int32, bitcast=True) + carry) & -0x10000
        weights = tl.where(weights == weights, rounded.to(tl.float32, bitcast=True), weights)
    store_rows(weight, rows, active, columns, weights, DIM)


@triton.jit
def _sum_of_steps(
    start: tl.tensor, count: tl.tensor, eps: tl.tensor, logs: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """The a and b that make the sum of `count` steps from step `start` a·m / (√v + b)."""
    log_beta1, log_beta2, log_ratio = logs
    ones = tl.full(count.shape, 1, tl.float32)
    ratio, one_less_ratio = exp_and_complement(ones * log_ratio)
    length = exp_and_complement(count * log_ratio)[1] / one_less_ratio
    momentum = exp_and_complement(count * log_beta1)[1] / exp_and_complement(ones * log_beta1)[1]
    middle = start + tl.minimum((count - 1) / 2, ratio / one_less_ratio)
    root = tl.sqrt(exp_and_complement(middle * log_beta2)[1])
    scale = length * root / exp_and_complement(middle * log_beta1)[1]
    return scale[:, None], (eps * root * length / momentum)[:, None]


@triton.jit(do_not_specialize=["count"])
def _update(
    weight: tl.tensor,
    grads: tl.tensor,
    distinct: tl.tensor,
    low_bits: tl.tensor,
    step: tl.tensor,
    last_step: tl.tensor,
    decay: tl.tensor,
    last_decay: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    sums: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    lr_on_device: tl.tensor,
    norms: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    one_less_beta1: tl.tensor,
    one_less_beta2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    log_ratio: tl.tensor,
    rare_gap: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """AdamW if there are moments. Otherwise `RowAdam` if there are betas, or else Adagrad.

    A program takes SPAN columns. Where that is a part of a row, `norms` has the length of each
    gradient, and a second launch with a SPAN of 0 writes the state that belongs to whole rows.
    """
    span = tl.arange(0, COLUMNS)
    if SPAN < DIM:
        span += tl.program_id(1) * SPAN
    if found_inf is not None:
        count = tl.where(tl.load(found_inf) == 0, count, 0)
    entries = program_range(ROWS)
    rows, active = entries, entries < count
    if distinct is not None:
        rows = tl.load(distinct + entries, active, other=-1)
        active = rows >= 0
    now = tl.load(step)
    table = (weight, low_bits, rows, active, now)
    rate = lr if lr_on_device is None else tl.load(lr_on_device).to(tl.float32)
    unscale = 1.0 if grad_scale is None else 1 / tl.load(grad_scale)
    if last_decay is None:
        shrink = tl.full([ROWS, 1], 1, tl.float32) - rate * weight_decay
    else:  # the rows' weight decay over their gaps
        mark, marks = tl.load(decay), tl.load(last_decay + rows, active, other=0).to(tl.int64)
        if last_decay.dtype.element_ty == tl.int32:
            mark = mark >> SHORT_DECAY_SHIFT
            passed = (mark - marks).to(tl.uint32).to(tl.int64) << SHORT_DECAY_SHIFT
        else:
            passed = mark - marks
        shrink = exp_and_complement(passed.to(tl.float32) * -DECAY_UNIT)[0][:, None]

    gaps = tl.full(rows.shape, 1, tl.float32)
    if last_step is not None and log_beta2 is not None:
        last = tl.load(last_step + rows, active, other=0)
        gaps = (now - last).to(tl.float32)

    if exp_avg is None:
        lengths = unscale * load_each(norms, entries, active)
        squares = lengths * lengths / DIM
        if norms is None:
            for column in range(0, DIM, COLUMNS):
                grad = unscale * load_rows(grads, entries, active, column + span, DIM)
                squares += tl.sum(grad * grad, 1) / DIM
        total = load_each(sums, rows, active)
        if log_beta2 is None:
            total += squares
            spread = tl.sqrt(total)
        else:
            total = exp_and_complement(gaps * log_beta2)[0] * total + one_less_beta2 * squares
            elapsed = tl.zeros(rows.shape, tl.float32) + now.to(tl.float32)
            spread = tl.sqrt(total / exp_and_complement(elapsed * log_beta2)[1])
        stride = (rate / (spread + eps))[:, None]
        for column in range(0, SPAN, COLUMNS):
            columns = column + span
            grad = unscale * load_rows(grads, entries, active, columns, DIM)
            weights = shrink * _read_weights(table, columns, DIM)
            _write_weights(table, columns, weights - stride * grad, DIM)
    else:
        logs = (log_beta1, log_beta2, log_ratio)
        if last_step is not None:
            start, idle_steps = last.to(tl.float32) + 1, tl.maximum(gaps - 1, 1)
            idle_scale, idle_eps = _sum_of_steps(start, idle_steps, tl.maximum(eps, MIN_EPS), logs)
            # The first idle step sees β₁·m and β₂·v.
            idle_scale *= tl.where(gaps > 1, rate * (1 - one_less_beta1), 0)[:, None]
            idle_beta2 = 1 - tl.minimum(one_less_beta1, one_less_beta2)
        is_rare = gaps > rare_gap
        steps = tl.where(is_rare, ENDLESS, 1.0)
        scale, step_eps = _sum_of_steps(now.to(tl.float32), steps, eps, logs)
        first_decay, _ = exp_and_complement(gaps * log_beta1)
        second_decay, _ = exp_and_complement(gaps * log_beta2)

        for column in range(0, SPAN, COLUMNS):
            columns = column + span
            grad = unscale * load_rows(grads, entries, active, columns, DIM)
            first = load_rows(exp_avg, rows, active, columns, DIM)
            second = load_rows(exp_avg_sq, rows, active, columns, DIM)
            weights = _read_weights(table, columns, DIM)
            if last_step is not None:
                weights -= idle_scale * first / (tl.sqrt(idle_beta2 * second) + idle_eps)
            first = first_decay[:, None] * first + one_less_beta1 * grad
            second = second_decay[:, None] * second + one_less_beta2 * grad * grad
            weights = shrink * weights - rate * scale * first / (tl.sqrt(second) + step_eps)
            _write_weights(table, columns, weights, DIM)
            store_rows(exp_avg, rows, active, columns, tl.where(is_rare[:, None], 0, first), DIM)
            store_rows(exp_avg_sq, rows, active, columns, second, DIM)

    if SPAN == DIM or SPAN == 0:
        tl.debug_barrier()  # every warp of a row reads these, and one writes them
        if exp_avg is None:
            tl.store(sums + rows, total, active)
        if last_step is not None:
            tl.store(last_step + rows, now, active)
        if last_decay is not None:
            tl.store(last_decay + rows, mark, active)


def update_rows(updates: list[Update]) -> None:
    """For one group. Gradients are divided by `grad_scale`, and nothing changes if `found_inf`."""
    rule, group = updates[0].rule, updates[0].group
    scaling = updates[0].grad_scale, updates[0].found_inf
    settings = (float(group["weight_decay"]), float(group["eps"]))
    betas = (
        update_constants.Betas.of(group)
        if rule != "adagrad"
        else [None] * len(update_constants.Betas._fields)
    )
    merged = iter(merge_rows([update.grad for update in updates if update.grad.is_sparse]))
    for update in updates:
        parameter, grad, state = update.parameter, update.grad, update.state
        distinct, grads = next(merged) if grad.is_sparse else (None, grad.contiguous())
        if not (size := grads.numel()):
            continue
        lr, count = group["lr"], grads.shape[0] if grads.dim() else 1
        is_on_device = isinstance(lr, Tensor) and lr.device == parameter.device
        on_device, rate = (lr, 0.0) if is_on_device else (None, float(lr))
        sums = state.get("sum" if rule == "adagrad" else "row_avg_sq")
        tensors = (parameter, grads, distinct, *map(state.get, STATE), sums, *scaling, on_device)
        dim, norms = size // count, None
        (rows, columns), spans = tile_shape(dim), [dim]
        if dim > LONGEST_SPAN:
            spans = [LONGEST_SPAN * ceil_div(dim, LONGEST_SPAN * MOST_SPANS)]
            spans += [0] * (sums is not None or "last_step" in state)
            if sums is not None:
                norms = torch.linalg.vector_norm(grads.view(count, dim), dim=1, dtype=torch.float32)
        numbers = (rate, *settings, *betas, count)
        for span in spans:
            grid = (ceil_div(count, rows), ceil_div(dim, span or dim))
            launch(_update, grid, (*tensors, norms), numbers, (dim, rows, columns, span))
        # Autograd must learn of the write, as it would of any in-place operation.
        torch.autograd.graph.increment_version(parameter)
