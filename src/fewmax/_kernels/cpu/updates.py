"""Optimizer steps on chosen rows, in one pass over each. `fewmax.optim` has the definitions."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fewmax._kernels.cpu.jit import Floats, Ints, helper
from fewmax._kernels.cpu.threads import RUN, array, parallel, thread_count
from fewmax._kernels.cpu.vector import dot, f32, prefetch_row

PREFETCH_DISTANCE = 2
# Moments below this become 0: arithmetic on subnormal numbers is slow.
NEGLIGIBLE = 1e-35


def renew_rows(last_step: Ints, rows: Ints, step: int) -> Ints:
    gaps = step - last_step[rows]
    last_step[rows] = step
    return gaps


@helper
def _adamw_row(
    weight: Floats,
    exp_avg: Floats,
    exp_avg_sq: Floats,
    grads: Floats,
    gap: int,
    settings: tuple[float, ...],
) -> None:
    step_size, variance_scale, beta1, beta2, eps, shrink = settings
    momentum_left = beta1 ** (gap - 1)
    stride = f32(step_size * (1 - beta1 * momentum_left) / (1 - beta1))
    first_decay = f32(momentum_left if momentum_left > 1e-15 else 0.0)
    second_decay, weight_decay = f32(beta2**gap), f32(shrink**gap)
    for j in range(len(grads)):
        second = second_decay * exp_avg_sq[j] + f32(1 - beta2) * grads[j] * grads[j]
        first = f32(beta1) * exp_avg[j] + f32(1 - beta1) * grads[j]
        spread = np.sqrt(f32(variance_scale) * second) + f32(eps)
        weight[j] = weight_decay * weight[j] - stride * first / spread
        exp_avg[j] = f32(0) if abs(first) < f32(NEGLIGIBLE) else first_decay * first
        exp_avg_sq[j] = f32(0) if second < f32(NEGLIGIBLE) else second


@parallel
def _adamw(
    thread: int,
    threads: int,
    weight: Floats,
    exp_avg: Floats,
    exp_avg_sq: Floats,
    rows: Ints,
    grads: Floats,
    gaps: Ints,
    settings: tuple[float, ...],
) -> None:
    for start in range(thread * RUN, len(rows), threads * RUN):
        for i in range(start, min(start + RUN, len(rows))):
            ahead = rows[min(i + PREFETCH_DISTANCE, len(rows) - 1)]
            prefetch_row(weight, ahead)
            prefetch_row(exp_avg, ahead)
            prefetch_row(exp_avg_sq, ahead)
            row = rows[i]
            _adamw_row(weight[row], exp_avg[row], exp_avg_sq[row], grads[i], gaps[i], settings)


@parallel
def _adagrad(
    thread: int,
    threads: int,
    weight: Floats,
    sums: Floats,
    rows: Ints,
    grads: Floats,
    gaps: Ints,
    settings: tuple[float, ...],
) -> None:
    lr, eps, shrink = settings
    for i in range(thread * len(rows) // threads, (thread + 1) * len(rows) // threads):
        ahead = rows[min(i + PREFETCH_DISTANCE, len(rows) - 1)]
        prefetch_row(weight, ahead)
        prefetch_row(sums, ahead)
        row = rows[i]
        sums[row, 0] += dot(grads[i], grads[i]) / f32(grads.shape[1])
        stride = f32(lr / (np.sqrt(sums[row, 0]) + eps))
        weight_decay = f32(shrink ** gaps[i])
        for j in range(grads.shape[1]):
            weight[row, j] = weight_decay * weight[row, j] - stride * grads[i, j]


def _as_matrix(tensor: Tensor) -> Floats:
    return array(tensor).reshape(len(tensor), math.prod(tensor.shape[1:]))


def _update(
    kernel: Callable[..., None],
    tables: tuple[Tensor, ...],
    rows: Tensor,
    grads: Tensor,
    gaps: Tensor,
    settings: tuple[float, ...],
) -> None:
    """Run `kernel` in place on `tables`: the parameter, then its state. `rows` are in range."""
    arrays = (*map(_as_matrix, tables), array(rows), _as_matrix(grads), array(gaps))
    kernel(thread_count(), *arrays, tuple(map(float, settings)))
    # Autograd must learn of the write, as it would of any in-place operation.
    torch.autograd.graph.increment_version(tables[0])


adamw_rows = partial(_update, _adamw)
adagrad_rows = partial(_update, _adagrad)
