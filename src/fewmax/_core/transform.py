"""Check the options that reshape a score: the scale, the soft cap, the cosine and the margins."""

import math

from torch import Tensor

from fewmax._checks import as_number, check_non_negative
from fewmax._kernels.reference.scores import ScoreTransform

COSINE_SCALE = 10.0  # at 1, no class could be more than e² times as likely as another


def checked_transform(
    *,
    scale: Tensor | float | None,
    softcap: float | None,
    cosine: bool,
    margin: float,
    angular_margin: float,
    is_learned: bool = False,
) -> ScoreTransform | None:
    """None where a score is h·w + b. A scale that `is_learned` multiplies the queries instead."""
    if is_learned:
        if isinstance(scale, Tensor) and scale.shape not in ((), (1,)):
            raise ValueError(f"scale has shape {tuple(scale.shape)}; expected () or (1,)")
        if margin or angular_margin:
            raise ValueError("a margin needs a fixed scale; pass a number, and no nn.Parameter")
        scale = 1.0
    elif scale is None:
        scale = COSINE_SCALE if cosine else 1.0
    is_plain = softcap is None and not cosine and margin == angular_margin == 0
    if is_plain and type(scale) in (float, int) and scale == 1:
        return None
    check_non_negative("margin", margin := as_number("margin", margin))
    if not 0 <= (angle := as_number("angular_margin", angular_margin)) <= math.pi / 2:
        raise ValueError(f"angular_margin is in radians, from 0 to π/2; got {angular_margin!r}")
    if angle > 0 and not cosine:
        raise ValueError("angular_margin adds to the angle of a cosine score; pass cosine=True")
    return ScoreTransform(
        scale=as_positive("scale", scale),
        softcap=None if softcap is None else as_positive("softcap", softcap),
        cosine=bool(cosine),
        margin=margin,
        angular_margin=angle,
        scaled_queries=is_learned,
    )


def as_positive(name: str, value: object) -> float:
    if not 0 < (number := as_number(name, value)) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0; got {value!r}")
    return number
