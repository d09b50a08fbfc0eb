"""Turn an encoder's vectors into a small table, and class ids into its row numbers."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import PADDING_HINT, as_ids, can_read, check_holds
from fewmax._core.transform import as_positive
from fewmax._kernels.ragged import NO_CLASS
from fewmax._kernels.reference.scores import unit_length, widen

MIN_LEARNED_TEMPERATURE = 0.01


def check_temperature(temperature: Tensor | float) -> None:
    if not isinstance(temperature, Tensor):
        as_positive("temperature", temperature)
    elif temperature.numel() != 1:
        raise ValueError(f"temperature has shape {tuple(temperature.shape)}; expected ()")
    elif can_read(temperature):
        as_positive("temperature", temperature.item())


def as_queries(hidden: Tensor, cosine: bool) -> Tensor:
    return unit_length(hidden) if cosine and hidden.is_floating_point() else hidden


def as_table(vectors: Tensor, cosine: bool, temperature: Tensor | float) -> Tensor:
    """(M, d), whose products with `as_queries` are the scores. It has at least one row."""
    if isinstance(temperature, Tensor):
        temperature = temperature.clamp(min=MIN_LEARNED_TEMPERATURE)
    check_temperature(temperature)
    table = widen(as_queries(vectors, cosine)).reshape(-1, vectors.shape[-1]) / temperature
    return table if len(table) else F.pad(table, (0, 0, 0, 1))


class RowFinder:
    """Where each class first stands among `ids`."""

    def __init__(self, ids: Tensor) -> None:
        self._ids, self._rows = ids.reshape(-1).sort(stable=True)

    def find(self, classes: Tensor) -> Tensor:
        """The row of each of `classes`, or NO_CLASS."""
        if not len(self._ids):
            return torch.full_like(classes, NO_CLASS)
        places = torch.searchsorted(self._ids, classes.contiguous()).clamp(max=len(self._ids) - 1)
        ids, rows = self._ids[places.reshape(-1)], self._rows[places.reshape(-1)]
        return torch.where(ids.view_as(places) == classes, rows.view_as(places), NO_CLASS)

    def require(self, name: str, classes: Tensor, needed: Tensor) -> Tensor:
        """`find`, with row 0 for a missing class that is not `needed`."""
        rows = self.find(as_ids(name, classes))
        missing = (rows == NO_CLASS) & needed

        def detailed() -> str:
            first = int(classes[missing][0])
            remedy = "Encode it too, and pass the classes of all vectors as ids="
            return f"{name} {first} has no vector. {PADDING_HINT if first == -100 else remedy}"

        check_holds(~missing.any(), f"a {name} has no vector", detailed)
        return rows.clamp(min=0)
