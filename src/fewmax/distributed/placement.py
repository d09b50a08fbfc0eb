"""The placements of a head whose batch is split across ranks."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fewmax._compat import active_ddp, own_parameters
from fewmax._core.catalogue.growth import is_smaller
from fewmax._core.loss.call import Call
from fewmax._core.placement import Placement
from fewmax._core.tables import Table
from fewmax._peers import link, peers_of
from fewmax._ranks import Ranks
from fewmax.distributed.layout import RowLayout
from fewmax.distributed.sharded_table import ShardedTable

FAILED = -1


class Replicated(Placement):
    """Every rank has every row, as under `DataParallel`."""

    def observe_loss(self, head: nn.Module, call: Call, loss: Tensor) -> None:
        """Scale the gradient of a rank's mean loss, so that the ranks' average is the batch's.

        The counts are exchanged in the backward pass, so one rank can still take the loss alone.
        """
        if not (peers := peers_of(head)) or call.reduction != "mean" or not loss.requires_grad:
            return
        weights = call.has_target() if call.weights is None else call.weights.detach()
        local = weights.sum(dtype=loss.dtype)

        def scale(grad: Tensor) -> Tensor:
            mean = peers.gather(local).mean()
            return grad * (local.where(local != 0, 1) / torch.where(mean == 0, 1, mean))

        loss.register_hook(scale)


class Sharded(Replicated):
    """Each rank has a share of the rows. A class keeps its rank and row at any size."""

    is_sharded = True

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # A layout keeps the classes of its rows, which every call needs.
        self.layout = functools.lru_cache(1)(functools.partial(RowLayout, ranks=ranks))

    def table(self, head: nn.Module, rows: Table, num_classes: int) -> Table:
        # This is repeated at each call, since a copy or `to_empty` makes new parameters.
        for member in (rows.weight, rows.bias, *head.modules()):
            if member is not None:
                link(member, self.ranks)
        return ShardedTable(rows, self.layout(num_classes))

    def num_rows(self, num_classes: int) -> int:
        return self.layout(num_classes).num_rows

    def row_classes(self, num_classes: int, device: torch.device) -> Tensor:
        return self.layout(num_classes).row_classes(device)

    def updated_rows(self, by_class: Tensor, weight: Tensor) -> Tensor:
        return by_class[self.row_classes(len(by_class), by_class.device)]

    def initializing(self, head: nn.Module) -> AbstractContextManager[torch.Generator | None]:
        """Ranks with one seed must not start with the same rows."""
        if (weight := own_parameters(head)["weight"]).is_meta:
            return nullcontext()
        seed = int(torch.randint(2**62, (), device="cpu")) + self.ranks.rank
        return nullcontext(torch.Generator(weight.device).manual_seed(seed))

    def to_state(self, rows: Tensor, num_classes: int) -> Tensor:
        from fewmax.distributed.blocks import to_blocks  # DTensor is slow to import

        return to_blocks(self.layout(num_classes), rows)

    def from_state(self, name: str, saved: Tensor, shape: tuple[int, ...], like: Tensor) -> Tensor:
        from fewmax.distributed.blocks import to_shard

        if saved.shape != shape and not is_smaller(saved, shape):
            raise RuntimeError(f"{name} has shape {tuple(saved.shape)}; expected {shape}")
        return to_shard(self.layout(len(saved)), saved, like.device)

    @contextmanager
    def agreeing(self, device: torch.device) -> Iterator[list[int]]:
        agreed: list[int] = []
        try:
            yield agreed
        except Exception:
            self.ranks.gather_numbers([FAILED], device)
            raise
        (numbers,) = self.ranks.gather_numbers(agreed, device)
        if FAILED in numbers:
            raise RuntimeError(f"this failed on rank {numbers.index(FAILED)}; nothing has changed")
        if len(set(numbers)) > 1:
            raise ValueError("all ranks must pass the same size or ids; nothing has changed")

    def holds_everywhere(self, condition: bool, device: torch.device) -> bool:
        return all(self.ranks.gather_numbers([int(condition)], device)[0])

    def observe_loss(self, head: nn.Module, call: Call, loss: Tensor) -> None:
        if type(active_ddp()) is DistributedDataParallel:
            raise RuntimeError(
                "DistributedDataParallel takes a ShardedHead's shards for replicas; "
                "use fewmax.distributed.DataParallel"
            )
        super().observe_loss(head, call, loss)
