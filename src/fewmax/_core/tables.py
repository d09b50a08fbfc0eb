"""Where class vectors come from. A table gives rows, and autograd takes their gradients back to it.

`Table` is local, and `ComputedTable` has an encoder. A head's placement may give another subclass.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import check_range
from fewmax._core.exact import blockwise
from fewmax._core.exact.blocks import Block
from fewmax._core.exact.filters import Filter
from fewmax._kernels.problem import Problem
from fewmax._kernels.ragged import NO_CLASS
from fewmax._kernels.reference.scores import ScoreTransform, all_scores, gather_rows


class Table:
    """Row w of `weight` and `bias` is class w. It is made anew for each call."""

    retired: Tensor | None = None  # (V,) booleans by class, which every call leaves out
    num_retired = 0
    num_shards = 1
    is_computed = False  # `weight` then has no rows

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        sparse: bool = False,
        transform: ScoreTransform | None = None,
    ) -> None:
        self.weight, self.bias, self.sparse, self.transform = weight, bias, sparse, transform
        self.num_classes = weight.shape[0]

    def with_rows(self, problem: Problem) -> Problem:
        """The same problem, on a weight that has the rows of all its classes."""
        return problem

    def gather(self, ids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor | None]:
        """The weights and biases of `ids`. Those that are not `wanted` may hold anything finite."""
        return gather_rows(self.weight, self.bias, ids, self.sparse)

    def on_shards(
        self, function: Callable[..., dict[str, Tensor]], hidden: Tensor, **lists: Tensor
    ) -> dict[str, Tensor]:
        """Call `function` wherever there are rows. Each result comes back as (shards, N, ...).

        The lists are (N, any length), padded with NO_CLASS. Nothing has a gradient.
        """
        return {name: value[None] for name, value in function(hidden=hidden, **lists).items()}

    def rows_of(self, ids: Tensor) -> Tensor:
        """The row of each class in this process's weight, or NO_CLASS."""
        return ids

    def sum_of_shards(self, local: Tensor) -> Tensor:
        return local

    def whole(self) -> "Table | None":
        """A local table of every class, if this process can have one."""
        return self

    def shard_classes(self) -> Tensor | None:
        """The class of each row, or None where row w is class w. It costs nothing for each call."""
        return None

    def row_classes(self) -> Tensor:
        """`shard_classes`, spelled out for any table. Do not write to it."""
        if (classes := self.shard_classes()) is not None:
            return classes
        return torch.arange(self.num_classes, device=self.weight.device)

    def retired_rows(self) -> Tensor | None:
        """`retired`, for the rows of this process's weight."""
        classes = None if self.retired is None else self.shard_classes()
        return self.retired if self.retired is None or classes is None else self.retired[classes]

    def replicated(self, parameter: Tensor) -> Tensor:
        """For a head's parameter that belongs to no row."""
        return parameter

    def all_scores(self, hidden: Tensor, offsets: Tensor | None) -> Tensor:
        """(N, V), with `offsets` in place of the bias."""
        return all_scores(hidden, self.weight, offsets, self.transform)

    def sums(
        self, hidden: Tensor, block: Block, left_out: Filter, terms: blockwise.Terms | None = None
    ) -> Tensor:
        """`block` has this process's rows, here and below. A sharded table asks the others too."""
        return blockwise.sums(hidden, block, left_out, terms)

    def topk(self, hidden: Tensor, block: Block, k: int, left_out: Filter) -> tuple[Tensor, ...]:
        return blockwise.topk(hidden, block, k, left_out)

    def count_ahead(
        self, hidden: Tensor, block: Block, thresholds: blockwise.Thresholds, left_out: Filter
    ) -> Tensor:
        return blockwise.count_ahead(hidden, block, thresholds, left_out)


class ComputedTable(Table):
    """`encode` makes the rows of a call's distinct classes. A GPU synchronises to count them."""

    is_computed = True

    def __init__(self, encode: Callable[[Tensor], Tensor], num_classes: int, empty: Tensor) -> None:
        """`empty` is (0, d), on the device."""
        super().__init__(empty)
        self._encode, self.num_classes = encode, num_classes

    def with_rows(self, problem: Problem) -> Problem:
        uses = [torch.ones_like(ids, dtype=torch.bool) for ids in drawn_ids(problem)]
        classes, places = classes_of(problem, uses, self.num_classes).unique(return_inverse=True)
        return on_rows(problem, uses, places, classes, self._encode(classes), None)

    def whole(self) -> Table:
        table = Table(self._encode(self.row_classes()))
        table.retired, table.num_retired = self.retired, self.num_retired
        return table


def drawn_ids(problem: Problem) -> list[Tensor]:
    return [problem.candidates.ids] + ([] if problem.own is None else [problem.own.ids])


def classes_of(problem: Problem, uses: list[Tensor], num_classes: int) -> Tensor:
    """The targets that are no padding, and then the `drawn_ids` in use, checked for range."""
    targets = problem.target[problem.target != problem.ignore_index]
    drawn = torch.cat([ids[used] for ids, used in zip(drawn_ids(problem), uses, strict=True)])
    check_range("target", targets, num_classes)
    check_range("candidate", drawn, num_classes)
    return torch.cat([targets, drawn])


def on_rows(
    problem: Problem,
    uses: list[Tensor],
    places: Tensor,
    classes: Tensor,
    weight: Tensor,
    bias: Tensor | None,
) -> Problem:
    """The problem on a small table of `classes`, with `places` for what `classes_of` gave."""
    masks = [problem.target != problem.ignore_index, *uses]
    parts = places.split([int(mask.sum()) for mask in masks])
    target, drawn, *own = (
        torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, part)
        for mask, part in zip(masks, parts, strict=True)
    )
    return replace(
        problem,
        weight=weight,
        bias=bias,
        target=target.where(masks[0], NO_CLASS),
        own=problem.own and replace(problem.own, ids=own[0]),
        candidates=replace(problem.candidates, ids=drawn),
        sparse=False,
        ignore_index=NO_CLASS,
        classes=F.pad(classes, (0, 1)),  # a table has a row even if no class was named
    )
