"""Which rank owns each row of a sharded table, and the all-to-all exchange of rows."""

from typing import Any

import torch
from torch import Tensor

from fewmax._ranks import Ranks

GOLDEN = 0x9E3779B1  # 2³² / φ


class RowLayout:
    """Each run of `ranks.size` ids is assigned round-robin, starting at a hashed rank.

    Frequent classes are then spread evenly, whether they lie together or at a fixed stride. Class
    w is row w // size of its rank, so a rank's classes are sorted, and no lookup table is needed.
    """

    _row_classes: Tensor | None = None

    def __init__(self, num_classes: int, ranks: Ranks) -> None:
        if num_classes < ranks.size:
            raise ValueError(f"{num_classes} classes cannot be split across {ranks.size} ranks")
        self.num_classes, self.ranks = num_classes, ranks
        whole_runs = num_classes // ranks.size
        self.num_rows = whole_runs + int(self.classes(whole_runs) < num_classes)
        self.most_rows = -(-num_classes // ranks.size)

    def owners(self, ids: Tensor) -> Tensor:
        return (ids + _first_rank(self.rows(ids))) % self.ranks.size

    def rows(self, ids: Tensor) -> Tensor:
        return ids // self.ranks.size

    def classes(self, rows: Any) -> Any:
        """The classes of this rank's `rows`."""
        return rows * self.ranks.size + (self.ranks.rank - _first_rank(rows)) % self.ranks.size

    @torch.inference_mode(False)
    def row_classes(self, device: torch.device) -> Tensor:
        """`classes` of all this rank's rows. They are kept, so do not write to them."""
        if self._row_classes is None or self._row_classes.device != device:
            self._row_classes = self.classes(torch.arange(self.num_rows, device=device))
        return self._row_classes


def _first_rank(rows: Any) -> Any:
    return (rows * GOLDEN) >> 16


class Route:
    """Tells each owner which of its rows the ranks request. A GPU synchronises.

    Attributes:
        ids: the distinct classes, in the order in which their rows arrive.
        places: where each of the requested classes is in `ids`.
        local_rows: the rows of this rank that are requested, by one rank after the other.
    """

    def __init__(self, layout: RowLayout, wanted: Tensor) -> None:
        self._ranks = ranks = layout.ranks
        keys = layout.owners(wanted) * layout.num_classes + wanted
        keys, self.places = keys.unique(return_inverse=True)
        self.ids = keys % layout.num_classes
        asked = (keys // layout.num_classes).bincount(minlength=ranks.size)
        ones = [1] * ranks.size
        self._asked, self._sent = asked.tolist(), ranks.exchange(asked, ones, ones).tolist()
        self.local_rows = self.to_owners(layout.rows(self.ids))

    def to_owners(self, per_id: Tensor) -> Tensor:
        """From a value for each of `ids` to one for each of `local_rows`."""
        return self._ranks.exchange(per_id, self._asked, self._sent)

    def from_owners(self, per_row: Tensor) -> Tensor:
        return self._ranks.exchange(per_row, self._sent, self._asked)
