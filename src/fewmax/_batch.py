"""Flatten a batch, set its padding aside, and reduce its losses."""

import torch
from torch import Tensor

from fewmax._checks import as_ids, can_read, check_device, check_range

REDUCTIONS = ("mean", "sum", "none")


def flatten_hidden(hidden: Tensor, weight: Tensor) -> Tensor:
    if not hidden.is_floating_point():
        raise TypeError(f"hidden must hold floating-point numbers, not {hidden.dtype}")
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)}; expected (..., {weight.shape[1]})"
        )
    check_device("hidden", hidden, weight)
    return hidden if hidden.dim() == 2 else hidden.reshape(-1, weight.shape[1])


def flatten_target(target: Tensor, hidden: Tensor) -> Tensor:
    target = as_ids("target", target)
    if target.shape != hidden.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}; expected {tuple(hidden.shape[:-1])}, "
            "one class for each row of hidden"
        )
    check_device("target", target, hidden)
    return target if target.dim() == 1 else target.reshape(-1)


def flatten_weights(weights: Tensor, hidden: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """(N,), with zero for padding."""
    if not isinstance(weights, Tensor) or weights.shape != hidden.shape[:-1]:
        raise ValueError(
            f"weights must be a tensor of shape {tuple(hidden.shape[:-1])}, one for each example; "
            f"got {tuple(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__}"
        )
    check_device("weights", weights, hidden)
    return weights.reshape(-1).masked_fill(target == ignore_index, 0)


def weigh(losses: Tensor, weights: Tensor, reduction: str) -> Tensor:
    """The mean is over the weights, as in `cross_entropy`, and is zero if they sum to zero."""
    weights = weights.to(losses.dtype)
    if reduction == "none":
        return losses * weights
    total, divisor = (losses * weights).sum(), weights.sum()
    return total if reduction == "sum" else total / torch.where(divisor == 0, 1, divisor)


def unflatten(losses: Tensor, hidden: Tensor, reduction: str) -> Tensor:
    return losses.view(hidden.shape[:-1]) if reduction == "none" else losses


class Batch:
    """Of `hidden` (N, d) and `target` (N,), the examples that count, every target in range.

    On a CPU, ignored examples are dropped, so padding costs nothing. Elsewhere dropping would
    wait for the device, so they stay, with `hidden` at zero, and `reduce` masks them.
    """

    def __init__(self, hidden: Tensor, target: Tensor, num_classes: int, ignore_index: int) -> None:
        is_whole = can_read(target) and ignore_index not in target.numpy()
        self._kept = None if is_whole else target != ignore_index
        self.hidden = self.select(hidden)
        self.target = self.select(target)
        check_range("target", self.target, num_classes)

    def select(self, per_example: Tensor) -> Tensor:
        """The rows of an (N, ...) tensor that go with `hidden` and `target`."""
        if self._kept is None:
            return per_example
        if can_read(self._kept):
            return per_example[self._kept]
        kept = self._kept.view(-1, *[1] * (per_example.dim() - 1))
        zeroed = torch.where(kept, per_example, per_example.new_zeros(()))
        if zeroed.is_floating_point() or not len(zeroed):
            return zeroed
        # Padding borrows a real example's ids, or it would wake row 0 of a sparse table.
        first = self._kept.int().argmax(0, keepdim=True)
        return torch.where(kept, zeroed, zeroed.index_select(0, first))

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        """To one number, or to (N,). Ignored examples give zero, and so does the mean of none."""
        count: Tensor | int = max(1, len(losses))
        if self._kept is not None and not can_read(self._kept):
            losses, count = torch.where(self._kept, losses, 0), self._kept.sum().clamp(min=1)
        elif self._kept is not None and reduction == "none":
            losses = losses.new_zeros(self._kept.shape).masked_scatter(self._kept, losses)
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.sum() / count
