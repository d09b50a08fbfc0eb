"""Optimizer steps on chosen rows. docs/mathematics.md derives them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import check_range
from fewmax._compat import sparse_parts
from fewmax._kernels.reference.scores import widen
from fewmax._kernels.update_constants import (
    DECAY_UNIT,
    MIN_EPS,
    MIX_FIRST,
    MIX_SECOND,
    SHORT_DECAY_SHIFT,
    Betas,
)

Rows = Tensor | Any  # distinct row numbers, a slice, or `...` for all
LOW_32_BITS = 2**32 - 1


@dataclass(kw_only=True, eq=False)
class Update:
    """One optimizer step on one parameter. "step" and "decay" in its state already count it."""

    rule: str  # "adamw", "adagrad" or "rowadam"
    parameter: Tensor
    grad: Tensor  # row-sparse or dense
    state: dict[str, Tensor]  # see `optim/state.py`. Without "last_step", no row has been idle
    group: dict[str, Any]
    grad_scale: Tensor | None = None  # from `GradScaler`, for a back end that `unscales`
    found_inf: Tensor | None = None


def update_rows(update: Update) -> None:
    parameter, grad, state, group = update.parameter, update.grad, update.state, update.group
    rows: Rows = ...
    if grad.is_sparse:
        check_range("gradient row", sparse_parts(grad)[0], len(parameter))
        grad = grad.to(widen(parameter.new_empty(0)).dtype).coalesce()
        rows, grad = grad.indices()[0], grad.values()
    weights, grad = _read_weights(parameter, state, rows), widen(grad)
    shrink = 1 - group["lr"] * group["weight_decay"]
    if "last_decay" in state:
        shrink = _take_decay(state, rows, grad)
    step = {"adamw": _adamw, "adagrad": _adagrad, "rowadam": _row_adam}[update.rule]
    _write_weights(parameter, state, rows, step(update, rows, weights, grad, shrink))
    if "last_step" in state:
        state["last_step"][rows] = state["step"].to(state["last_step"].dtype)


def decay_rows(parameter: Tensor, state: dict[str, Tensor], rows: slice) -> None:
    """Apply the weight decay that these rows have missed, and nothing else."""
    weights = _read_weights(parameter, state, rows)
    _write_weights(parameter, state, rows, _take_decay(state, rows, weights) * weights)


def decay_mark(state: dict[str, Tensor]) -> Tensor:
    """The "last_decay" of a row that is updated now."""
    is_short = state["last_decay"].dtype == torch.int32
    return (state["decay"] >> SHORT_DECAY_SHIFT).int() if is_short else state["decay"]


def _take_decay(state: dict[str, Tensor], rows: Rows, like: Tensor) -> Tensor:
    passed = (mark := decay_mark(state)) - state["last_decay"][rows]
    if mark.dtype == torch.int32:
        passed = (passed.long() & LOW_32_BITS) << SHORT_DECAY_SHIFT
    state["last_decay"][rows] = mark
    return torch.exp(-DECAY_UNIT * _per_row(passed, like))


def _adamw(update: Update, rows: Rows, weights: Tensor, grad: Tensor, shrink: Tensor) -> Tensor:
    state, group = update.state, update.group
    lr, eps, betas = group["lr"], group["eps"], Betas.of(group)
    first, second, step = state["exp_avg"][rows], state["exp_avg_sq"][rows], state["step"]
    now = step.to(grad.device, grad.real.dtype)
    gap = torch.ones_like(now)
    if "last_step" in state:
        gap = _per_row(step - state["last_step"][rows], grad)
        beta1, beta2 = math.exp(betas.log_beta1), math.exp(max(betas.log_beta1, betas.log_beta2))
        idle = (now - gap + 1, (gap - 1).clamp(min=1), max(eps, MIN_EPS), betas)
        weights = weights - lr * (gap > 1) * _sum_of_steps(beta1 * first, beta2 * second, *idle)
    first = torch.exp(gap * betas.log_beta1) * first + betas.one_less_beta1 * grad
    second = torch.exp(gap * betas.log_beta2) * second + betas.one_less_beta2 * grad.square()
    is_rare = gap > betas.rare_gap
    state["exp_avg"][rows], state["exp_avg_sq"][rows] = first * ~is_rare, second
    count = torch.where(is_rare, torch.inf, torch.ones_like(gap))
    return shrink * weights - lr * _sum_of_steps(first, second, now, count, eps, betas)


def _sum_of_steps(
    first: Tensor, second: Tensor, start: Tensor, count: Tensor, eps: float, betas: Betas
) -> Tensor:
    """The sum of `count` Adam steps from step `start`, with these moments and no later gradient."""

    def series(log_base: float) -> Tensor:
        return torch.expm1(count * log_base) / math.expm1(log_base)

    length, ratio = series(betas.log_ratio), math.exp(betas.log_ratio)
    middle = start + ((count - 1) / 2).clamp(max=ratio / (1 - ratio))
    first = first / -torch.expm1(middle * betas.log_beta1)
    second = second / -torch.expm1(middle * betas.log_beta2)
    return length * first / (second.sqrt() + eps * length / series(betas.log_beta1))


def _adagrad(update: Update, rows: Rows, weights: Tensor, grad: Tensor, shrink: Tensor) -> Tensor:
    state, group = update.state, update.group
    state["sum"][rows] = sums = state["sum"][rows] + _mean_squares(grad)
    rates = -group["lr"] / (sums.sqrt() + group["eps"])
    return (shrink * weights).addcmul_(grad, _per_row(rates, grad))


def _row_adam(update: Update, rows: Rows, weights: Tensor, grad: Tensor, shrink: Tensor) -> Tensor:
    state, group, betas = update.state, update.group, Betas.of(update.group)
    second, step = state["row_avg_sq"][rows], state["step"]
    gap = step - state["last_step"][rows] if "last_step" in state else torch.ones_like(step)
    second = torch.exp(gap.to(second) * betas.log_beta2) * second
    state["row_avg_sq"][rows] = second = second + betas.one_less_beta2 * _mean_squares(grad)
    spread = (second / -torch.expm1(step.to(second) * betas.log_beta2)).sqrt()
    rates = -group["lr"] / (spread + group["eps"])
    return (shrink * weights).addcmul_(grad, _per_row(rates, grad))


def _mean_squares(grad: Tensor) -> Tensor:
    if grad.dim() < 2:
        return grad.square()
    return grad.flatten(1).norm(dim=1).square() / math.prod(grad.shape[1:])  # it copies nothing


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast over the rows of `like`."""
    return values.to(like.dtype).view(like.shape[:1] + (1,) * (like.dim() - 1))


def _read_weights(parameter: Tensor, state: dict[str, Tensor], rows: Rows) -> Tensor:
    """A 16-bit weight and its "low_bits" together make up a float32 master weight."""
    weights = widen(parameter[rows])
    if "low_bits" not in state:
        return weights
    low_bits = state["low_bits"][rows] * (weights != 0)  # the bits of 0, less 1, would be NaN
    return (weights.view(torch.int32) + low_bits).view(torch.float32)


def _write_weights(
    parameter: Tensor, state: dict[str, Tensor], rows: Rows, weights: Tensor
) -> None:
    if parameter.dtype == torch.bfloat16 and "low_bits" not in state:
        numbers = torch.arange(len(weights), device=weights.device) if rows is ... else rows
        weights = _round_at_random(weights, state["step"], numbers)
    parameter[rows] = rounded = weights.to(parameter.dtype)
    if "low_bits" in state:
        lost = weights.view(torch.int32) - rounded.float().view(torch.int32)
        state["low_bits"][rows] = lost.clamp(-(2**15), 2**15 - 1).short()


def _round_at_random(weights: Tensor, step: Tensor, rows: Tensor) -> Tensor:
    """To one of the two bfloat16 neighbours, with the chances that make the mean exact.

    The random bits are a hash of the step, the row and the column. So replicas round alike, and
    a resumed run rounds as an unbroken one.
    """
    keys = _mix(_mix(step) + rows)[:, None]
    carry = _mix(keys + torch.arange(math.prod(weights.shape[1:]), device=rows.device)) >> 16
    bits = (weights.view(torch.int32) + carry.int().view(weights.shape)) & -0x10000
    return torch.where(weights.isnan(), weights, bits.view(torch.float32))


def _mix(bits: Tensor) -> Tensor:
    bits = bits & LOW_32_BITS
    bits = (bits ^ (bits >> 16)) * MIX_FIRST & LOW_32_BITS
    bits = (bits ^ (bits >> 15)) * MIX_SECOND & LOW_32_BITS
    return bits ^ (bits >> 15)
