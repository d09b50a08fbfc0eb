"""Noise from class counts."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fewmax._checks import check_non_negative
from fewmax.samplers.stored import MAX_CLASSES
from fewmax.samplers.strata import Doubles
from fewmax.samplers.table import TableSampler


class Unigram(TableSampler):
    """Unigram sampler: q(w) is proportional to `counts[w] ** power`.

    Args:
        counts: how often each class is a target, by class id and on any scale. A pandas `Series`
            is read by its index, in which a missing class counts as zero. A zero is taken as half
            of the smallest count above zero, or as 0.5 if that is less: for drawing, for Q, and
            for a head's initial bias.
        num_samples: k, the size of a draw.
        power: 1 follows the counts, and 0 is uniform.
        draw: "stratified" splits the classes into k strata of about equal noise mass and draws
            one from each: no repeats, and frequent classes are always there. With k ≥ V it gives
            each class once. "independent" makes k draws with replacement.
        per_example: give each example a draw of its own, not one for the whole batch.
    """

    def __init__(
        self,
        counts: Tensor | ArrayLike,
        num_samples: int,
        *,
        power: float = 0.75,
        draw: str = "stratified",
        per_example: bool = False,
    ) -> None:
        check_non_negative("power", power)
        frequencies = _with_pseudo_counts(counts)
        super().__init__(len(frequencies), num_samples, draw, per_example)
        self._set_state(frequencies, power)
        del frequencies  # 8 bytes a class, which the tables need
        self._build_tables()
        self._write_buffers()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, power={self._power}"


def _with_pseudo_counts(counts: Tensor | ArrayLike) -> Doubles:
    if isinstance(counts, Mapping):
        raise TypeError(
            "counts must hold a number for each class in the order of the ids, such as "
            f"torch.bincount(targets, minlength=num_classes); got a {type(counts).__name__}"
        )
    if isinstance(counts, Tensor):
        values = counts.detach().to("cpu", torch.float64, copy=True).numpy()
    else:
        values = np.array(counts, dtype=np.float64)
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(f"counts has shape {values.shape}; expected one count for each class")
    values = by_label("counts", counts, values)
    invalid = np.flatnonzero(~np.isfinite(values) | (values < 0))
    if len(invalid):
        first = invalid[0]
        raise ValueError(f"counts[{first}] is {values[first]}; counts must be finite, 0 or more")
    seen = values > 0
    if not seen.any():
        raise ValueError("every count is 0; use samplers.Uniform when no counts are known")
    values[~seen] = values.min(where=seen, initial=1.0) / 2
    return values


def by_label(name: str, given: object, values: Doubles) -> Doubles:
    """The `values` of `given` by class, if it has an index: `value_counts` sorts them by count."""
    index = getattr(given, "index", None)
    if index is None or callable(index):  # a list's is a method
        return values
    labels = np.asarray(index)
    is_numeric = labels.ndim == 1 and labels.dtype.kind in "iuf"
    are_ids = is_numeric and ((labels >= 0) & (labels < MAX_CLASSES) & (labels % 1 == 0)).all()
    if not are_ids or len(np.unique(labels)) < len(labels):
        raise ValueError(
            f"the index of {name} must hold each class id once, but starts with "
            f"{labels[:3].tolist()!r:.80}; count the ids, or pass {name}.to_numpy() if the order "
            "is that of the ids"
        )
    return np.bincount(labels.astype(np.int64), values).astype(np.float64, copy=False)
