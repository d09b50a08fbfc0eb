"""Optimizer steps on chosen rows, in one kernel each. `fewmax.optim` has the definitions.

The step's number, and a learning rate that is a tensor, are read on the device. A CUDA graph
would replay whatever the host had worked out from them.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import (
    exp_and_complement,
    load_each,
    load_rows,
    log1p_unit,
    program_range,
    store_rows,
)
from fewmax._kernels.gpu.launch import launch_rows
from fewmax._kernels.gpu.merge import merge_rows

LOG_OF_ZERO = -1e4  # finite, so that its zeroth power is 1


@triton.jit
def _find_rows(
    distinct: tl.tensor, found_inf: tl.tensor, entries: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The entries' rows, and which of them to update."""
    if found_inf is not None:
        count = tl.where(tl.load(found_inf) == 0, count, 0)
    rows, active = entries, entries < count
    if distinct is not None:
        rows = tl.load(distinct + entries, active, other=-1)
        active = rows >= 0
    return rows, active


@triton.jit
def _gaps(last_step: tl.tensor, step: tl.tensor, rows: tl.tensor, active: tl.tensor) -> tl.tensor:
    if last_step is None:
        gaps = tl.full(rows.shape, 1, tl.int64)
    else:
        gaps = tl.load(step) - tl.load(last_step + rows, active, other=0)
    return gaps


@triton.jit
def _shrinkage(decay: tl.tensor, gaps: tl.tensor) -> tl.tensor:
    """(1 − decay)ⁿ. Rounding 1 − decay first would change a small decay by percents."""
    far = tl.log(tl.maximum(tl.abs(1 - decay), 1e-37))
    log_base = tl.where(decay <= 0.5, -log1p_unit(decay / (1 - decay)), far)
    power, _ = exp_and_complement(gaps.to(tl.float32) * log_base)
    return tl.where(gaps & 1 == 1, tl.where(decay > 1, -power, power), power)


@triton.jit(do_not_specialize=["count"])
def _adamw(
    weight: tl.tensor,
    grads: tl.tensor,
    distinct: tl.tensor,
    step: tl.tensor,
    last_step: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    lr_on_device: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    one_less_beta1: tl.tensor,
    one_less_beta2: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = program_range(ROWS)
    rows, active = _find_rows(distinct, found_inf, entries, count)
    gaps, now = _gaps(last_step, step, rows, active), tl.load(step)
    rate = lr if lr_on_device is None else tl.load(lr_on_device).to(tl.float32)
    unscale = 1.0 if grad_scale is None else 1 / tl.load(grad_scale)

    _, first_correction = exp_and_complement(now.to(tl.float32) * log_beta1)
    _, second_correction = exp_and_complement(now.to(tl.float32) * log_beta2)
    _, spent = exp_and_complement(gaps.to(tl.float32) * log_beta1)
    momentum_left, _ = exp_and_complement((gaps - 1).to(tl.float32) * log_beta1)
    second_decay, _ = exp_and_complement(gaps.to(tl.float32) * log_beta2)
    stride = rate * spent / (first_correction * one_less_beta1)
    variance_scale, shrinkage = 1 / second_correction, _shrinkage(rate * weight_decay, gaps)

    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        grad = unscale * load_rows(grads, entries, active, columns, DIM)
        first = load_rows(exp_avg, rows, active, columns, DIM)
        second = load_rows(exp_avg_sq, rows, active, columns, DIM)
        weights = load_rows(weight, rows, active, columns, DIM)
        first = (1 - one_less_beta1) * first + one_less_beta1 * grad
        second = second_decay[:, None] * second + one_less_beta2 * grad * grad
        change = stride[:, None] * first / (tl.sqrt(variance_scale * second) + eps)
        store_rows(weight, rows, active, columns, shrinkage[:, None] * weights - change, DIM)
        store_rows(exp_avg, rows, active, columns, momentum_left[:, None] * first, DIM)
        store_rows(exp_avg_sq, rows, active, columns, second, DIM)
    if last_step is not None:
        tl.debug_barrier()  # every warp of a row reads this, and one writes it
        tl.store(last_step + rows, now, active)


@triton.jit(do_not_specialize=["count"])
def _adagrad(
    weight: tl.tensor,
    grads: tl.tensor,
    distinct: tl.tensor,
    step: tl.tensor,
    last_step: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    lr_on_device: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    eps: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = program_range(ROWS)
    rows, active = _find_rows(distinct, found_inf, entries, count)
    rate = lr if lr_on_device is None else tl.load(lr_on_device).to(tl.float32)
    unscale = 1.0 if grad_scale is None else 1 / tl.load(grad_scale)
    shrinkage = _shrinkage(rate * weight_decay, _gaps(last_step, step, rows, active))
    total = load_each(sums, rows, active)
    for start in range(0, DIM, COLUMNS):
        grad = unscale * load_rows(grads, entries, active, start + tl.arange(0, COLUMNS), DIM)
        total += tl.sum(grad * grad, 1) / DIM
    stride = rate / (tl.sqrt(total) + eps)
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        grad = unscale * load_rows(grads, entries, active, columns, DIM)
        weights = shrinkage[:, None] * load_rows(weight, rows, active, columns, DIM)
        store_rows(weight, rows, active, columns, weights - stride[:, None] * grad, DIM)
    tl.debug_barrier()  # every warp of a row reads these, and one writes them
    tl.store(sums + rows, total, active)
    if last_step is not None:
        tl.store(last_step + rows, tl.load(step), active)


def _log(beta: float) -> float:
    return math.log(beta) if beta else LOG_OF_ZERO


@torch.compiler.disable
def update_rows(
    rule: str,
    parameter: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    group: dict[str, Any],
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """One step of `rule`, "adamw" or "adagrad", for a row-sparse or dense `grad`.

    `state["step"]` already counts it. `grad` is divided by `grad_scale`, and nothing changes if
    `found_inf` is set.
    """
    distinct, grads = merge_rows(grad) if grad.is_sparse else (None, grad.contiguous())
    if not grads.numel():
        return
    lr, lr_on_device = group["lr"], None
    if isinstance(lr, Tensor) and lr.device == parameter.device:
        lr, lr_on_device = 0.0, lr
    if rule == "adamw":
        beta1, beta2 = map(float, group["betas"])
        moments = (state["exp_avg"], state["exp_avg_sq"])
        kernel, own = _adamw, [*moments, _log(beta1), _log(beta2), 1 - beta1, 1 - beta2]
    else:
        kernel, own = _adagrad, [state["sum"]]
    tensors = (parameter, grads, distinct, state["step"], state.get("last_step"))
    settings = map(float, (lr, group["weight_decay"], group["eps"]))
    sizes = (math.prod(grads.shape[:1]), math.prod(grads.shape[1:]))
    launch_rows(kernel, *sizes, *tensors, grad_scale, found_inf, lr_on_device, *settings, *own)
    # Autograd must learn of the write, as it would of any in-place operation.
    torch.autograd.graph.increment_version(parameter)
