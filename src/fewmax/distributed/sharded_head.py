"""A head whose rows are split across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fewmax import _torch_hooks
from fewmax._checks import as_ids, as_size, check_device, check_range
from fewmax._compat import active_ddp
from fewmax._core.growth import is_smaller
from fewmax._core.tables import Table
from fewmax._peers import is_dtensor, link
from fewmax._ranks import Ranks
from fewmax._torch_hooks.model_tables import HeadTables, head_tables
from fewmax.candidates import Candidates
from fewmax.distributed.means import weigh_if_linked
from fewmax.distributed.placement import Placement
from fewmax.distributed.sharded_table import ShardedTable
from fewmax.head import Head

FAILED = -1


class ShardedHead(Head):
    """A `Head` whose rows, and their optimizer state, are sharded across ranks.

    Every rank passes a batch of its own, fetches the rows that it touches, and gets the results
    for that batch. Gradients follow the rules of `DataParallel`, with or without it. All ranks
    must call each method together, `state_dict` included: with an empty batch, if they have none.

    `weight`, `bias` and `export()` are the rank's own rows, those of `class_ids()`. In the
    `state_dict` they are `DTensor`s in the order of the classes, under a `Head`'s names.

    Args:
        sparse: as for `Head`, but on by default.
        process_group: the ranks that share the table. The default is all.
        options: the other arguments of `Head`.

    Example:
        >>> head = ShardedHead(256, 100_000_000, sampler=sampler, device="cuda")
        >>> optimizer = fewmax.optim.AdamW(head.parameters())
        >>> head(hidden, target).backward()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sparse: bool = True,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        self._ranks = Ranks(process_group)
        _torch_hooks.install(has_shards=True)
        self._placement = Placement(as_size("num_classes", num_classes), self._ranks)
        super().__init__(in_features, num_classes, sparse=sparse, **options)

    def forward(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        candidates: Candidates | None = None,
        weights: Tensor | None = None,
        include: Tensor | None = None,
        exclude: Tensor | None = None,
        target_weights: Tensor | None = None,
    ) -> Tensor:
        """The training loss of this rank's batch, as for `Head`."""
        if type(active_ddp()) is DistributedDataParallel:
            raise RuntimeError(
                "DistributedDataParallel takes a ShardedHead's shards for replicas; "
                "use fewmax.distributed.DataParallel"
            )
        options = {"weights": weights, "include": include, "exclude": exclude}
        options["target_weights"] = target_weights
        loss = super().forward(hidden, target, candidates=candidates, **options)
        weigh_if_linked(self, (hidden, target), options, loss)
        return loss

    def embed(self, ids: Tensor) -> Tensor:
        """The rows of any classes, (*ids.shape, d), for a model whose input is tied to the head.

        `ignore_index` gives zeros.
        """
        table = self._table()
        table.bias, ids = None, as_ids("ids", ids)
        check_device("ids", ids, self.weight)
        check_range("class", ids[ids != self.ignore_index], self.num_classes)
        return table.gather(ids, ids != self.ignore_index)[0]

    def class_ids(self) -> Tensor:
        """The class of each of this rank's rows, rising."""
        return self._table().row_classes().clone()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank {self._ranks.rank} of {self._ranks.size}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and is_dtensor(value):
            raise RuntimeError(
                "a ShardedHead is already split across ranks, and fully_shard would take its "
                "shards for replicas; leave it out with ignored_params=set(head.parameters())"
            )
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _torch_hooks.install(has_shards=True)

    @classmethod
    def _sharing(cls, *arguments: Any) -> NoReturn:
        raise TypeError(
            "a ShardedHead shares no weight with a whole table; copy one in with "
            "load_state_dict, and take input vectors from embed()"
        )

    def _shards(self) -> list[nn.Parameter]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _num_rows(self) -> int:
        return self._placement.num_rows

    def _table(self) -> Table:
        # At each call again, since a copy or `to_empty` makes new parameters.
        for member in (*self._shards(), *self.modules()):
            link(member, self._ranks)
        return ShardedTable(super()._table(), self._placement)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        from fewmax.distributed.blocks import to_blocks  # DTensor is slow to import

        super()._save_to_state_dict(state, prefix, keep_vars)
        for name, shard in zip(("weight", "bias"), self._shards(), strict=False):
            state[prefix + name] = to_blocks(self._placement, shard)

    def _own_rows(self, saved: Tensor, name: str) -> Tensor:
        from fewmax.distributed.blocks import to_shard

        shape = (self.num_classes, self.in_features)[: 1 + name.endswith("weight")]
        if saved.shape != shape and not is_smaller(saved, shape):
            raise RuntimeError(f"{name} has shape {tuple(saved.shape)}; expected {shape}")
        return to_shard(Placement(len(saved), self._ranks), saved, self.weight.device)

    def _rows_of(self, num_classes: int) -> int:
        return Placement(num_classes, self._ranks).num_rows

    def _classes_of(self, num_classes: int) -> Tensor:
        """A class keeps its rank and row at any size, so no row ever has to move."""
        return Placement(num_classes, self._ranks).row_classes(self.weight.device)

    def _set_size(self, num_classes: int) -> None:
        super()._set_size(num_classes)
        self._placement = Placement(num_classes, self._ranks)

    @contextmanager
    def _on_all_ranks(self) -> Iterator[list[int]]:
        agreed: list[int] = []
        try:
            yield agreed
        except Exception:
            self._ranks.gather_numbers([FAILED], self.weight.device)
            raise
        (numbers,) = self._ranks.gather_numbers(agreed, self.weight.device)
        if FAILED in numbers:
            raise RuntimeError(f"this failed on rank {numbers.index(FAILED)}; nothing has changed")
        if len(set(numbers)) > 1:
            raise ValueError("all ranks must pass the same size or ids; nothing has changed")

    def _holds_on_all_ranks(self, condition: bool) -> bool:
        return all(self._ranks.gather_numbers([int(condition)], self.weight.device)[0])


@head_tables.register
def _tables_for_ddp(head: ShardedHead) -> HeadTables:
    return HeadTables(shards=[head.weight] if head.bias is None else [head.weight, head.bias])


def check_shared_by(model: nn.Module, ranks: Ranks) -> None:
    """Refuse a head on other ranks than the model's: replicas of a shard would diverge."""
    for name, part in model.named_modules():
        if isinstance(part, ShardedHead) and part._ranks.members() != ranks.members():
            raise ValueError(
                f"the ShardedHead {name!r} is split across ranks {part._ranks.members()}, and the "
                f"model across {ranks.members()}; give both the same process_group"
            )
