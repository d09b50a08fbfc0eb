"""Where a head notices FSDP2's `fully_shard`. What follows is in `distributed/fsdp.py`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from fewmax._core.table_head import TableHead
from fewmax._core.tables import Table
from fewmax._peers import is_dtensor

Subclass = TypeVar("Subclass", bound=TableHead)


class FullySharded(TableHead):
    # The mesh of a head that FSDP manages. Around a forward pass, its parameters do not show it.
    _mesh: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and is_dtensor(value):
            self._mesh = value.device_mesh
        super().__setattr__(name, value)

    def _table(self) -> Table:
        table = super()._table()
        if self._mesh is None and not is_dtensor(table.weight):  # a tied layer's may be one
            return table
        from fewmax.distributed.fsdp import gathered_table

        return gathered_table(self, table)


def on_whole_parameters(initialise: Callable[[Subclass], None]) -> Callable[[Subclass], None]:
    """For `reset_parameters`, which FSDP's users call after sharding on the meta device."""

    @functools.wraps(initialise)
    def call(head: Subclass) -> None:
        if not is_dtensor(head.weight):
            return initialise(head)
        from fewmax.distributed.fsdp import overwriting_whole

        with overwriting_whole(head):
            return initialise(head)

    return call
