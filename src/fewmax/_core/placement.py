"""Which rows of a head's table this process holds, and how it agrees with other ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from fewmax._core.loss.call import Call
from fewmax._core.tables import Table


class Placement:
    """Every row is here, and no other process takes part. Each head holds one placement.

    The subclasses are in `_core/fsdp.py` and `distributed/placement.py`. A copy or a pickle of a
    head does not keep its placement.
    """

    is_sharded = False  # whether each rank has rows of its own
    is_under_fsdp = False

    def table(self, head: nn.Module, rows: Table, num_classes: int) -> Table:
        """The table of all classes for one call, given the head's own `rows`."""
        return rows

    def num_rows(self, num_classes: int) -> int:
        return num_classes

    def row_classes(self, num_classes: int, device: torch.device) -> Tensor:
        """The class of each row that is here."""
        return torch.arange(num_classes, device=device)

    def updated_rows(self, by_class: Tensor, weight: Tensor) -> Tensor:
        """The entries of `by_class` for the rows that this process's optimizer updates."""
        return by_class

    def initializing(self, head: nn.Module) -> AbstractContextManager[torch.Generator | None]:
        """A context in which the head overwrites its parameters, using the generator it gives."""
        return nullcontext()

    def to_state(self, rows: Tensor, num_classes: int) -> Tensor:
        """What a `state_dict` holds for the weight or the bias."""
        return rows

    def from_state(self, name: str, saved: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
        """This process's rows of a saved weight or bias, whose whole table has `shape`."""
        return saved

    @contextmanager
    def agreeing(self, device: torch.device) -> Iterator[list[int]]:
        """Raises unless the block succeeds on every rank, and adds the same number to the list."""
        yield []

    def holds_everywhere(self, condition: bool, device: torch.device) -> bool:
        return condition

    def observe_loss(self, head: nn.Module, call: Call, loss: Tensor) -> None:
        """Called with each loss of the head, before it is returned."""


LOCAL = Placement()
