"""Whether a head still has the scores that an index was built from."""

import zlib
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fewmax._compat import write_count
from fewmax._core.tables import Table
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.reference.scores import PLAIN
from fewmax.index.shortlist import take

if TYPE_CHECKING:
    from fewmax._core.exact.methods import ExactMethods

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

    def __init__(self, head: "ExactMethods", description: dict[str, Any], offsets: Tensor) -> None:
        self._head, self._description, self._offsets = head, description, offsets
        indexed = (offsets > -torch.inf).nonzero()[:, 0]
        self._rows = indexed[:: max(1, len(indexed) // SAMPLED_ROWS)].numpy().copy()
        self._seen: tuple[list[object], list[bytes], list[Tensor]] = ([], [], [])

    def change(self, table: Table) -> str | None:
        """What differs, if anything. To retire more classes is no change."""
        head, (old_stamp, old_samples, _) = self._head, self._seen
        own = [table.weight] if table.bias is None else [table.weight, table.bias]
        tensors = own if head._retired is None else [*own, head._retired]
        if head.sampler is not None and head.loss.omits_log_q:
            tensors = [*tensors, *head.sampler.buffers(), *head.sampler.parameters()]
        stamp: list[object] = [(each.data_ptr(), each.shape, write_count(each)) for each in tensors]
        stamp += [table.transform, head.loss]
        if stamp == old_stamp and self._samples(own) == old_samples:
            return None
        return self._compare(table, stamp, own, tensors)

    @torch.no_grad()
    def _compare(
        self, table: Table, stamp: list[object], own: list[Tensor], tensors: list[Tensor]
    ) -> str | None:
        head = self._head
        for name, value in describe(table, self._offsets).items():
            if value != self._description[name]:
                return f"its {name} changed"
        offsets = head._class_offsets(table).to("cpu", self._offsets.dtype)
        is_same = offsets.isclose(self._offsets, ROUNDING, ROUNDING)
        if not (is_same if head._retired is None else is_same | head._retired.cpu()).all():
            return "its bias or its sampler changed, or a retired class came back"
        # While this memory is held, no new tensor can have its address.
        self._seen = stamp, self._samples(own), [each.data for each in tensors[1:]]
        return None

    def _samples(self, tables: list[Tensor]) -> list[bytes]:
        return [take(each, self._rows).tobytes() for each in tables]
