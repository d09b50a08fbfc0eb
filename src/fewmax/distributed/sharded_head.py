"""A head whose rows are split across ranks."""

from typing import Any, NoReturn

from torch import Tensor, nn
from torch import distributed as dist

from fewmax import _torch_hooks
from fewmax._checks import as_ids, check_device, check_range
from fewmax._ranks import Ranks
from fewmax.distributed.placement import Sharded
from fewmax.head import Head

_NEEDS_WHOLE_TABLE = (
    "a ShardedHead has no {}, which needs the whole table in one process. Copy a table in with "
    "load_state_dict, take input vectors from embed(), and serve a Head that loaded its checkpoint"
)


class _Absent:
    """Takes an inherited method away."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, head: object, owner: type) -> NoReturn:
        raise AttributeError(_NEEDS_WHOLE_TABLE.format(self._name))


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

    placement: Sharded
    from_linear, from_embedding, load, save, index = (_Absent() for _ in range(5))

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sparse: bool = True,
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        self.placement = Sharded(Ranks(process_group))
        _torch_hooks.install(has_shards=True)
        super().__init__(in_features, num_classes, sparse=sparse, **options)

    def embed(self, ids: Tensor) -> Tensor:
        """The rows of any classes, (*ids.shape, d), for a model whose input is tied to the head.

        `ignore_index` gives zeros.
        """
        table = self.scores_view().table
        table.bias, ids = None, as_ids("ids", ids)
        check_device("ids", ids, self.weight)
        check_range("class", ids[ids != self.ignore_index], self.num_classes)
        return table.gather(ids, ids != self.ignore_index)[0]

    def class_ids(self) -> Tensor:
        """The class of each of this rank's rows, rising."""
        return self.scores_view().table.row_classes().clone()

    def extra_repr(self) -> str:
        ranks = self.placement.ranks
        return f"{super().extra_repr()}, rank {ranks.rank} of {ranks.size}"

    def __getattr__(self, name: str) -> Any:
        """`nn.Module` would replace the message of an absent method by its own."""
        if isinstance(vars(ShardedHead).get(name), _Absent):
            raise AttributeError(_NEEDS_WHOLE_TABLE.format(name))
        return super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        ranks = self.placement.ranks
        return super().__getstate__() | {"_ranks": None if ranks.group is None else ranks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ranks = state.pop("_ranks")
        super().__setstate__(state)
        self.placement = Sharded(ranks or Ranks())
        _torch_hooks.install(has_shards=True)


def check_shared_by(model: nn.Module, ranks: Ranks) -> None:
    """Refuse a head on other ranks than the model's: replicas of a shard would diverge."""
    for name, part in model.named_modules():
        members = part.placement.ranks.members() if isinstance(part, ShardedHead) else None
        if members not in (None, ranks.members()):
            raise ValueError(
                f"the ShardedHead {name!r} is split across ranks {members}, and the model across "
                f"{ranks.members()}; give both the same process_group"
            )
