"""Whether a head still has the scores that an index was built from."""

import zlib
from typing import Any

import torch
from torch import Tensor

from fewmax._compat import write_count
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.reference.scores import PLAIN
from fewmax.index.shortlist import take

SAMPLED_ROWS, SPAN = 16, 1 << 16
ROUNDING = 1e-5  # `retire_` may move a part of each offset between log Q and the bias


def describe(table: Table, offsets: Tensor) -> dict[str, Any]:
    """All but `offsets` that the scores depend on. Rows count where their offset is not −∞."""
    transform, checksum = table.transform or PLAIN, 0
    for rows, part in zip(table.weight.split(SPAN), offsets.split(SPAN), strict=False):
        rows = rows.detach().to("cpu", torch.float32)[: len(part)]
        is_live = part[: len(rows)] > -torch.inf
        rows = rows.contiguous() if is_live.all() else rows[is_live]
        checksum = zlib.crc32(array(rows).ravel().data, checksum)
    options = [transform.scale, transform.softcap, transform.cosine, transform.inner_bias]
    return {"size": list(table.weight.shape), "score options": options, "weight": checksum}


class Watch:
    """A check costs little until a tensor is replaced or written to. Then all values are read.

    A write through `.data` or NumPy is not counted, so a few rows are compared at each check.
    """

    def __init__(self, description: dict[str, Any], offsets: Tensor) -> None:
        self._description, self._offsets = description, offsets
        indexed = (offsets > -torch.inf).nonzero()[:, 0]
        self._rows = indexed[:: max(1, len(indexed) // SAMPLED_ROWS)].numpy().copy()
        self._stamp: list[object] = []
        self._samples: list[bytes] = []

    def change(self, scores: Scores) -> str | None:
        """What differs, if anything. Retiring more classes is no change."""
        table = scores.table
        tables = [table.weight] if table.bias is None else [table.weight, table.bias]
        tensors = tables if table.retired is None else [*tables, table.retired]
        if scores.noise is not None:
            tensors = [*tensors, *scores.noise.buffers(), *scores.noise.parameters()]
        stamp: list[object] = [(t.data_ptr(), t.shape, write_count(t)) for t in tensors]
        stamp += [table.transform, scores.loss]
        if stamp == self._stamp and self._sample(tables) == self._samples:
            return None
        if change := self._compare(scores):
            return change
        self._stamp, self._samples = stamp, self._sample(tables)
        # While this memory is held, no new tensor can have its address.
        self._held = [tensor.data for tensor in tensors if tensor is not table.weight]
        return None

    @torch.no_grad()
    def _compare(self, scores: Scores) -> str | None:
        for name, value in describe(scores.table, self._offsets).items():
            if value != self._description[name]:
                return f"its {name} changed"
        offsets, retired = scores.offsets().to("cpu", self._offsets.dtype), scores.table.retired
        is_same = offsets.isclose(self._offsets, ROUNDING, ROUNDING)
        if not (is_same if retired is None else is_same | retired.cpu()).all():
            return "its bias or its sampler changed, or a retired class came back"
        return None

    def _sample(self, tables: list[Tensor]) -> list[bytes]:
        return [take(table, self._rows).tobytes() for table in tables]
