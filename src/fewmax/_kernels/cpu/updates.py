"""Optimizer steps on chosen rows, in one pass over each. `reference/updates.py` defines them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fewmax._kernels.cpu.bfloat16 import LowBits, read, rounding_key, write
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper, inlined
from fewmax._kernels.cpu.rows import distinct_rows
from fewmax._kernels.cpu.threads import RUN, array, parallel, thread_count
from fewmax._kernels.cpu.vector import dot, f32, greater, lesser, prefetch_row, use_widest_vectors
from fewmax._kernels.reference.updates import Update, decay_mark
from fewmax._kernels.update_constants import DECAY_UNIT, MIN_EPS, SHORT_DECAY_SHIFT, Betas

WEIGHT_TYPES = (torch.float32, torch.bfloat16)
STATE_TYPES = (torch.float32, torch.long, torch.int32, torch.int16)
PREFETCH_DISTANCE = 4
CACHED_GAPS = 1024  # a gap's exponentials cost more than a short row's update, so they are kept
# Moments below this become 0: arithmetic on subnormal numbers is slow.
NEGLIGIBLE = 1e-35
NEGLIGIBLE_LOG = -69.0


class Step(NamedTuple):
    """The inputs that every update rule takes. A gap is the steps since a row's last update."""

    weight: Rows
    low_bits: LowBits
    rows: Ints
    grads: Floats
    last_step: NDArray[Any]  # of 64 or 32 bits
    last_decay: NDArray[Any]  # empty without weight decay
    number: int
    decay: int  # in the unit of `last_decay`
    lr: float
    eps: float


@inlined
def _mark_updated(step: Step, row: int) -> tuple[float, f32]:
    """Mark the row as updated, and return its gap and its weight decay over that gap."""
    gap, step.last_step[row] = step.number - step.last_step[row], step.number
    if not len(step.last_decay):
        return float(gap), f32(1)
    passed, step.last_decay[row] = step.decay - step.last_decay[row], step.decay
    if step.last_decay.itemsize == 4:
        passed = (passed & 0xFFFFFFFF) << SHORT_DECAY_SHIFT
    return float(gap), f32(math.exp(-DECAY_UNIT * passed))


@inlined
def _prefetch(step: Step, i: int, first: Floats, second: Floats) -> None:
    ahead = step.rows[lesser(i + PREFETCH_DISTANCE, len(step.rows) - 1)]
    prefetch_row(step.weight, ahead)
    prefetch_row(first, ahead)
    prefetch_row(second, ahead)
    prefetch_row(step.last_step, ahead)
    prefetch_row(step.last_decay, ahead)


@helper
def _power(log_base: float, exponent: float) -> float:
    return math.exp(log_base * exponent) if log_base * exponent > NEGLIGIBLE_LOG else 0.0


@helper
def _sum_of_steps(start: float, count: float, eps: float, betas: Betas) -> tuple[float, float]:
    """The a and b that make the sum of `count` steps from step `start` a·m / (√v + b)."""
    ratio = math.exp(betas.log_ratio)
    length = (1 - _power(betas.log_ratio, count)) / (1 - ratio)
    momentum = (1 - _power(betas.log_beta1, count)) / betas.one_less_beta1
    middle = start + lesser((count - 1) / 2, ratio / (1 - ratio))
    root = math.sqrt(1 - _power(betas.log_beta2, middle))
    return length * root / (1 - _power(betas.log_beta1, middle)), eps * root * length / momentum


@helper
def _fill_gap_factors(factors: Floats, gap: float, step: Step, betas: Betas) -> None:
    """The factors that depend only on a row's gap. The first idle step sees β₁·m and β₂·v."""
    a, b = _sum_of_steps(
        step.number - gap + 1, greater(gap - 1, 1), greater(step.eps, MIN_EPS), betas
    )
    factors[0] = step.lr * math.exp(betas.log_ratio) * a if gap > 1 else 0
    factors[1] = b * math.exp(lesser(betas.log_ratio - betas.log_beta1, -NEGLIGIBLE_LOG))
    factors[2], factors[3] = _power(betas.log_beta1, gap), _power(betas.log_beta2, gap)


@parallel
def _adamw(
    thread: int,
    threads: int,
    step: Step,
    exp_avg: Floats,
    exp_avg_sq: Floats,
    betas: Betas,
    gap_factors: Floats,
) -> None:
    use_widest_vectors()
    weight, low_bits, rows, grads = step.weight, step.low_bits, step.rows, step.grads
    single = _sum_of_steps(float(step.number), 1.0, step.eps, betas)
    endless = _sum_of_steps(float(step.number), math.inf, step.eps, betas)
    for start in range(thread * RUN, len(rows), threads * RUN):
        for i in range(start, lesser(start + RUN, len(rows))):
            _prefetch(step, i, exp_avg, exp_avg_sq)
            row = rows[i]
            gap, shrink = _mark_updated(step, row)
            factors = gap_factors[thread, np.intp(gap) if 0 < gap < CACHED_GAPS else 0]
            if factors[1] == 0 or not 0 < gap < CACHED_GAPS:
                _fill_gap_factors(factors, gap, step, betas)
            idle_scale, idle_eps = factors[0], factors[1]
            a, b = endless if gap > betas.rare_gap else single
            scale, eps, first_decay, second_decay = f32(step.lr * a), f32(b), factors[2], factors[3]
            least = f32(math.inf if gap > betas.rare_gap else NEGLIGIBLE)
            key = rounding_key(step.number, row)
            for j in range(grads.shape[1]):
                grad, spread = grads[i, j], np.sqrt(exp_avg_sq[row, j]) + idle_eps
                moved = read(weight, low_bits, row, j) - idle_scale * exp_avg[row, j] / spread
                first = first_decay * exp_avg[row, j] + f32(betas.one_less_beta1) * grad
                second = second_decay * exp_avg_sq[row, j] + f32(betas.one_less_beta2) * grad * grad
                moved = shrink * moved - scale * first / (np.sqrt(second) + eps)
                write(weight, low_bits, row, j, moved, key)
                exp_avg[row, j] = f32(0) if abs(first) < least else first
                exp_avg_sq[row, j] = f32(0) if second < f32(NEGLIGIBLE) else second


@parallel
def _by_row(thread: int, threads: int, step: Step, sums: Floats, log_beta: float) -> None:
    """`RowAdam`, or at a `log_beta` of 0 Adagrad, which neither forgets nor averages."""
    weight, low_bits, rows, grads = step.weight, step.low_bits, step.rows, step.grads
    share = -math.expm1(log_beta) if log_beta else 1.0
    correction = 1 / (1 - _power(log_beta, float(step.number))) if log_beta else 1.0
    for i in range(thread * len(rows) // threads, (thread + 1) * len(rows) // threads):
        _prefetch(step, i, sums, sums)
        row = rows[i]
        gap, shrink = _mark_updated(step, row)
        kept = f32(_power(log_beta, gap) if log_beta else 1.0) * sums[row, 0]
        sums[row, 0] = kept + f32(share) * dot(grads[i], grads[i]) / f32(grads.shape[1])
        stride = f32(step.lr / (np.sqrt(correction * sums[row, 0]) + step.eps))
        key = rounding_key(step.number, row)
        for j in range(grads.shape[1]):
            moved = shrink * read(weight, low_bits, row, j) - stride * grads[i, j]
            write(weight, low_bits, row, j, moved, key)


def supports(update: Update) -> bool:
    parameter, grad = update.parameter, update.grad
    return (
        grad.is_sparse
        and grad.dtype in WEIGHT_TYPES
        and parameter.dtype in WEIGHT_TYPES
        and parameter.is_cpu
        and parameter.is_contiguous()
        and all(x.is_contiguous() and x.dtype in STATE_TYPES for x in update.state.values())
    )


def update_rows(update: Update) -> None:
    parameter, grad, state, group = update.parameter, update.grad, update.state, update.group
    rows, grads = distinct_rows(grad if grad.dtype == torch.float32 else grad.float())
    if not grads.size:
        return
    shape, last_step = (grad.shape[0], grads.shape[1]), state["last_step"].numpy()
    last_decay, decay = last_step[:0], 0
    if "last_decay" in state:
        last_decay, decay = state["last_decay"].numpy(), int(decay_mark(state))
    low_bits = state["low_bits"].numpy().reshape(shape) if "low_bits" in state else None
    step = Step(
        weight=array(parameter).reshape(shape),
        low_bits=low_bits,
        rows=rows,
        grads=grads,
        last_step=last_step,
        last_decay=last_decay,
        number=int(state["step"]),
        decay=decay,
        lr=float(group["lr"]),
        eps=float(group["eps"]),
    )
    if update.rule == "adamw":
        moments = [state[name].numpy().reshape(shape) for name in ("exp_avg", "exp_avg_sq")]
        gap_factors = np.zeros((threads := thread_count(), CACHED_GAPS, 4), np.float32)
        _adamw(threads, step, moments[0], moments[1], Betas.of(group), gap_factors)
    elif update.rule == "rowadam":
        second = state["row_avg_sq"].numpy().reshape(-1, 1)
        _by_row(thread_count(), step, second, Betas.of(group).log_beta2)
    else:
        _by_row(thread_count(), step, state["sum"].numpy().reshape(-1, 1), 0.0)
    # Autograd must learn of the write, as it would of any in-place operation.
    torch.autograd.graph.increment_version(parameter)
