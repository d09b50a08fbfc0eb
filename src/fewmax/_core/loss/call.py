"""The arguments of one call of a loss, checked and flattened to a batch of N examples."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewmax._checks import as_number, check_choice, check_device, check_holds, is_plain_array
from fewmax._core.class_lists import as_lists, flatten_lists
from fewmax._core.scores import Scores
from fewmax._core.shapes import REDUCTIONS, flatten_hidden, flatten_target
from fewmax._kernels.ragged import Lists, padded
from fewmax.losses import NCE, ImportanceSampling, NegativeSampling, SampledSoftmax, Softmax
from fewmax.losses.base import Loss

SMOOTHED_LOSSES = (SampledSoftmax, Softmax, NCE, NegativeSampling)


@dataclass(kw_only=True, eq=False)
class Call:
    batch_shape: tuple[int, ...]  # as the caller gave them
    target_shape: tuple[int, ...]
    hidden: Tensor  # (N, d)
    target: Tensor  # (N,), or (N, T) for lists
    weights: Tensor | None = None  # (N,), zero for padding
    target_weights: Tensor | None = None  # (N, T), zero for padding
    included: Tensor | None = None  # (N, any length), padded with NO_CLASS
    excluded: Lists | None = None
    label_smoothing: float
    ignore_index: int
    reduction: str

    @property
    def unweighted_reduction(self) -> str:
        """The reduction of the losses that `finish` takes."""
        return self.reduction if self.weights is None else "none"

    def finish(self, losses: Tensor) -> Tensor:
        """The caller's result. A mean divides by the weights' sum, and is zero if that is zero."""
        if self.weights is None:
            return losses.view(self.batch_shape) if self.reduction == "none" else losses
        weights = self.weights.to(losses.dtype)
        if self.reduction == "none":
            return (losses * weights).view(self.batch_shape)
        total, divisor = (losses * weights).sum(), weights.sum()
        return total if self.reduction == "sum" else total / torch.where(divisor == 0, 1, divisor)

    def part(self, examples: slice | Tensor) -> "Call":
        """A call for some of the examples, which gives each one's unweighted loss."""
        hidden, target = self.hidden[examples], self.target[examples]
        return replace(
            self,
            batch_shape=hidden.shape[:1],
            target_shape=target.shape,
            hidden=hidden,
            target=target,
            weights=None,
            target_weights=None if self.target_weights is None else self.target_weights[examples],
            included=None if self.included is None else self.included[examples],
            excluded=None if self.excluded is None else self.excluded[examples],
            reduction="none",
        )

    def has_target(self) -> Tensor:
        """Whether each example is more than padding."""
        return (as_lists(self.target) != self.ignore_index).any(1)


def make_call(
    scores: Scores,
    hidden: Tensor,
    target: Tensor,
    *,
    weights: Tensor | None = None,
    include: Tensor | None = None,
    exclude: Tensor | None = None,
    target_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Call:
    """The arguments are those of `functional.sampled_loss`."""
    table, loss, ignore_index = scores.table, scores.loss, scores.ignore_index
    check_choice("reduction", reduction, REDUCTIONS)
    call = Call(
        hidden=flatten_hidden(hidden, table.weight),
        target=flatten_target(target, hidden, ignore_index),
        batch_shape=hidden.shape[:-1],
        target_shape=target.shape,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
        reduction=reduction,
    )
    if include is not None:
        lists = flatten_lists("include", include, hidden, table.num_classes, ignore_index)
        call.included = padded(lists, hidden.device)
    if exclude is not None:
        lists = flatten_lists("exclude", exclude, hidden, table.num_classes, ignore_index)
        call.excluded = lists if is_plain_array(call.target) else padded(lists, hidden.device)
    has_margin = table.transform is not None and table.transform.has_margin
    if has_margin and call.target.dim() > 1 and loss.multi_label:
        raise ValueError(
            f"a margin sets one target apart from all other classes, but under {loss!r} all of "
            "a list's targets are true at once; use a softmax loss, or one target"
        )
    if target_weights is not None:
        call.target = as_lists(call.target)
        call.target_weights = _flat_target_weights(target_weights, call, loss)
    if weights is not None:
        _check_shape("weights", weights, call.batch_shape, "one for each example", hidden)
        call.weights = weights.reshape(-1).masked_fill(~call.has_target(), 0)
    return call


def check_smoothing(label_smoothing: float, loss: Loss, is_adaptive: bool = False) -> None:
    if label_smoothing == 0:
        return
    if not 0 <= as_number("label_smoothing", label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing!r}")
    if type(loss) not in SMOOTHED_LOSSES and not (is_adaptive and type(loss) is ImportanceSampling):
        reason = "it has no form in which the candidates also count as targets"
        if loss.multi_label:
            reason = "its labels are independent, and form no distribution to smooth"
        names = ", ".join(kind.__name__ for kind in SMOOTHED_LOSSES)
        raise ValueError(f"{loss!r} takes no label_smoothing: {reason}. Use one of {names}")


def _flat_target_weights(weights: Tensor, call: Call, loss: Loss) -> Tensor:
    if loss.multi_label:
        raise ValueError(
            f"target_weights describe one distribution, but under {loss!r} every target is true; "
            "use a softmax loss or NCE"
        )
    if len(call.target_shape) == len(call.batch_shape):
        raise ValueError(
            "target_weights need a list of targets for each example, (..., T); "
            "to weigh whole examples, pass weights="
        )
    _check_shape("target_weights", weights, call.target_shape, "one for each target", call.hidden)
    shape = call.target.shape
    weights = weights.reshape(shape) if weights.numel() else weights.new_zeros(shape)
    weights = weights.masked_fill(call.target == call.ignore_index, 0)
    message = "target_weights must be finite and 0 or more: probabilities, not their logs"
    check_holds(((weights >= 0) & (weights < math.inf)).all(), message)
    return weights


def _check_shape(
    name: str, values: Tensor, shape: tuple[int, ...], meaning: str, hidden: Tensor
) -> None:
    if not isinstance(values, Tensor) or values.shape != shape:
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}, {meaning}; got {got}")
    check_device(name, values, hidden)
