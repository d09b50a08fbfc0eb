"""Check the options that reshape scores or targets."""

import math
from dataclasses import replace
from numbers import Real

from torch import Tensor

from fewmax._checks import can_read, check_device, check_non_negative, is_checked_on_device
from fewmax._compat import assert_on_device
from fewmax._kernels.reference.scores import ScoreTransform
from fewmax.losses import NCE, ImportanceSampling, NegativeSampling, SampledSoftmax, Softmax
from fewmax.losses.base import Loss

SMOOTHED_LOSSES = (SampledSoftmax, Softmax, NCE, NegativeSampling)
COSINE_SCALE = 10.0  # at 1, no class could be more than e² times as likely as another


def checked_transform(
    scale: float | None,
    softcap: float | None,
    cosine: bool,
    margin: float,
    angular_margin: float,
    inner_bias: bool = False,
) -> ScoreTransform | None:
    """None where a score is h·w + b."""
    if scale is None:
        scale = COSINE_SCALE if cosine else 1.0
    if type(scale) is float and (scale, softcap, cosine, margin, angular_margin) == (
        1,
        None,
        False,
        0,
        0,
    ):
        return None
    scale = _as_positive("scale", scale)
    softcap = None if softcap is None else _as_positive("softcap", softcap)
    check_non_negative("margin", margin := _as_number("margin", margin))
    if not 0 <= (angle := _as_number("angular_margin", angular_margin)) <= math.pi / 2:
        raise ValueError(f"angular_margin is in radians, from 0 to π/2; got {angular_margin!r}")
    if angle > 0 and not cosine:
        raise ValueError("angular_margin adds to the angle of a cosine score; pass cosine=True")
    transform = ScoreTransform(
        scale=scale,
        softcap=softcap,
        cosine=bool(cosine),
        margin=margin,
        angular_margin=angle,
        inner_bias=inner_bias,
    )
    return None if transform == ScoreTransform(inner_bias=inner_bias) else transform


def first_scale(scale: Tensor) -> float | None:
    """The value of a learned scale, unless it is on the meta device."""
    _check_one_number(scale)
    return None if scale.is_meta else scale.item()


def with_learned_scale(transform: ScoreTransform | None, scale: Tensor) -> ScoreTransform | None:
    """`transform` has a scale of 1. The result is for queries that `scale` has multiplied."""
    _check_one_number(scale)
    if transform is not None and (transform.has_margin or transform.inner_bias):
        cause = "a margin" if transform.has_margin else "a model that scales its bias"
        raise ValueError(f"{cause} needs a fixed scale; pass a number, and no nn.Parameter")
    return transform and replace(transform, scaled_queries=True)


def _check_one_number(scale: Tensor) -> None:
    if scale.shape not in ((), (1,)):
        raise ValueError(f"scale has shape {tuple(scale.shape)}; expected () or (1,)")


def _as_number(name: str, value: float) -> float:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    return float(value)


def _as_positive(name: str, value: float) -> float:
    if not 0 < (number := _as_number(name, value)) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0; got {value!r}")
    return number


def check_smoothing(label_smoothing: float, loss: Loss, is_screened: bool = False) -> None:
    if label_smoothing == 0:
        return
    if not 0 <= _as_number("label_smoothing", label_smoothing) <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1; got {label_smoothing!r}")
    if type(loss) not in SMOOTHED_LOSSES and not (is_screened and type(loss) is ImportanceSampling):
        reason = "it has no form in which the candidates also count as targets"
        if loss.multi_label:
            reason = "its labels are independent, and form no distribution to smooth"
        names = ", ".join(each.__name__ for each in SMOOTHED_LOSSES)
        raise ValueError(f"{loss!r} takes no label_smoothing: {reason}. Use one of {names}")


def check_margin(transform: ScoreTransform | None, target: Tensor, loss: Loss) -> None:
    if transform is not None and transform.has_margin and target.dim() > 1 and loss.multi_label:
        raise ValueError(
            f"a margin sets one target apart from all other classes, but under {loss!r} all of "
            "a list's targets are true at once; use a softmax loss, or one target"
        )


def with_target_weights(
    weights: Tensor, given: Tensor, target: Tensor, hidden: Tensor, loss: Loss, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The flat `target` and its weights, both (N, T), for the `given` targets."""
    if loss.multi_label:
        raise ValueError(
            f"target_weights describe one distribution, but under {loss!r} every target is true; "
            "use a softmax loss or NCE"
        )
    if given.dim() != hidden.dim():
        raise ValueError(
            "target_weights need a list of targets for each example, (..., T); "
            "to weigh whole examples, pass weights="
        )
    if not isinstance(weights, Tensor) or weights.shape != given.shape:
        got = tuple(weights.shape) if isinstance(weights, Tensor) else type(weights).__name__
        raise ValueError(
            f"target_weights must be a tensor of target's shape, {tuple(given.shape)}; got {got}"
        )
    check_device("target_weights", weights, hidden)
    target = target[:, None] if target.dim() == 1 else target
    weights = weights.reshape(target.shape) if given.numel() else weights.new_zeros(target.shape)
    weights = weights.masked_fill(target == ignore_index, 0)
    is_valid = ((weights >= 0) & (weights < math.inf)).all()
    message = "target_weights must be finite and 0 or more: probabilities, not their logs"
    if is_checked_on_device(is_valid):
        assert_on_device(is_valid, f"fewmax: {message}")
    elif can_read(is_valid) and not is_valid:
        raise ValueError(message)
    return target, weights
