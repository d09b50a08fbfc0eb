"""A table of which each rank holds a shard. All ranks call each method together."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._core.exact.blocks import SPAN, Block
from fewmax._core.exact.blockwise import Terms, Thresholds, count_ahead, joined, sums, topk
from fewmax._core.exact.filters import Filter
from fewmax._core.tables import Table, classes_of, drawn_ids, on_rows
from fewmax._kernels.problem import Problem
from fewmax._kernels.ragged import NO_CLASS, padded
from fewmax._kernels.reference.scores import all_scores, gather_rows
from fewmax._ranks import MappedGradient
from fewmax.distributed.layout import Route, RowLayout


class ShardedTable(Table):
    """A sampled loss fetches its rows. An exact method sends its examples to every shard."""

    def __init__(self, shard: Table, layout: RowLayout) -> None:
        super().__init__(shard.weight, shard.bias, sparse=shard.sparse, transform=shard.transform)
        self.num_classes, self._layout = layout.num_classes, layout
        self._ranks, self.num_shards = layout.ranks, layout.ranks.size

    def with_rows(self, problem: Problem) -> Problem:
        # Candidates of padding are not fetched, or their rows would get an optimizer update.
        is_target = problem.target != problem.ignore_index
        has_target = is_target if is_target.dim() == 1 else is_target.any(1)
        uses = [
            (has_target[:, None] if ids.dim() > 1 else has_target.any()).expand_as(ids)
            for ids in drawn_ids(problem)
        ]
        route = Route(self._layout, classes_of(problem, uses, self.num_classes))
        return on_rows(problem, uses, route.places, route.ids, *self._fetch(route))

    def on_shards(
        self, function: Callable[..., dict[str, Tensor]], hidden: Tensor, **lists: Tensor
    ) -> dict[str, Tensor]:
        examples, counts = self._all_examples(hidden.detach())
        lists = {name: self._all_lists(ids, counts, NO_CLASS) for name, ids in lists.items()}
        results = function(hidden=examples, **lists)
        return {name: self._send_back(value, counts) for name, value in results.items()}

    def rows_of(self, ids: Tensor) -> Tensor:
        is_local = (ids != NO_CLASS) & (self._layout.owners(ids) == self._ranks.rank)
        return self._layout.rows(ids).where(is_local, NO_CLASS)

    def sum_of_shards(self, local: Tensor) -> Tensor:
        return self._ranks.sum(local)

    def gather(self, ids: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor | None]:
        route = Route(self._layout, ids[wanted])
        places = torch.zeros_like(ids).masked_scatter(wanted, route.places)
        rows, bias = gather_rows(*self._fetch(route), places, sparse=False)
        return rows.where(wanted[..., None], 0), bias

    def whole(self) -> None:
        return None

    def shard_classes(self) -> Tensor:
        return self._layout.row_classes(self.weight.device)

    def replicated(self, parameter: Tensor) -> Tensor:
        """Every rank has it, so its gradient is averaged."""
        return MappedGradient.apply(
            parameter, lambda grad: self._ranks.sum(grad) / self._ranks.size
        )

    def all_scores(self, hidden: Tensor, offsets: Tensor | None) -> Tensor:
        layout, (examples, counts) = self._layout, self._all_examples(hidden)
        offsets = None if offsets is None else self._mean(offsets)
        local = all_scores(examples, self._mean(self.weight), offsets, self.transform)
        parts = self._send_back(F.pad(local, (0, layout.most_rows - layout.num_rows)), counts)
        ids = torch.arange(self.num_classes, device=local.device)
        return parts.transpose(0, 1)[:, layout.owners(ids), layout.rows(ids)]

    def sums(
        self, hidden: Tensor, block: Block, left_out: Filter, terms: Terms | None = None
    ) -> Tensor:
        examples, counts = self._all_examples(hidden)
        bias = None if block.bias is None else self._mean(block.bias)
        block = replace(block, weight=self._mean(block.weight), bias=bias)
        local = sums(examples, block, Filter(lists=self._all_rows(left_out, counts)), terms)
        return joined(self._send_back(local, counts))

    @torch.no_grad()
    def topk(self, hidden: Tensor, block: Block, k: int, left_out: Filter) -> tuple[Tensor, ...]:
        layout, (examples, counts) = self._layout, self._all_examples(hidden)
        most = max(self._ranks.gather_numbers([k], hidden.device)[0])
        local_k = min(most, layout.num_rows)
        found = [
            topk(examples[run], block, local_k, local)
            for run, local in self._all_filters(left_out, counts)
        ]
        scores, rows, log_z = map(torch.cat, zip(*found, strict=True))
        room = (0, min(most, layout.most_rows) - local_k)
        scores, ids = (
            self._send_back(values, counts).transpose(0, 1).flatten(1)
            for values in (
                F.pad(scores, room, value=-torch.inf),
                F.pad(layout.classes(rows), room),
            )
        )
        scores, places = scores.topk(k)
        return scores, ids.gather(1, places), self._send_back(log_z, counts).logsumexp(0)

    @torch.no_grad()
    def count_ahead(
        self, hidden: Tensor, block: Block, thresholds: Thresholds, left_out: Filter
    ) -> Tensor:
        examples, counts = self._all_examples(hidden)
        every = {name: self._all_lists(lists, counts) for name, lists in vars(thresholds).items()}
        every["rows"], found = self.rows_of(every["rows"]), []
        for run, local in self._all_filters(left_out, counts):
            part = Thresholds(**{name: lists[run] for name, lists in every.items()})
            found.append(count_ahead(examples[run], block, part, local))
        return self._send_back(torch.cat(found), counts).sum(0)[:, : thresholds.rows.shape[1]]

    def _all_filters(self, local: Filter, counts: list[int]) -> Iterator[tuple[slice, Filter]]:
        """Runs of all ranks' examples, with the rows of this shard that each run leaves out."""
        lists, has_mask = self._all_rows(local, counts), int(local.mask is not None)
        if not any(self._ranks.gather_numbers([has_mask], self.weight.device)[0]):
            yield slice(None), Filter(lists=lists)
            return
        start = 0
        for count, mask in zip(counts, self._all_masks(local.mask), strict=True):
            run, start = slice(start, start + count), start + count
            yield run, Filter(mask=mask, lists=None if lists is None else lists[run])

    def _all_rows(self, local: Filter, counts: list[int]) -> Tensor | None:
        """The rows of this shard that every rank's lists leave out, if any rank has lists."""
        if (lists := local.lists) is None:
            lists = self.weight.new_empty(counts[self._ranks.rank], 0, dtype=torch.long)
        rows = self.rows_of(self._all_lists(padded(lists, self.weight.device), counts, NO_CLASS))
        return rows if rows.shape[1] else None

    def _all_masks(self, mask: Tensor | None) -> Tensor:
        """Each rank's mask of classes, for this shard's rows: (ranks, rows)."""
        layout, size = self._layout, self._ranks.size
        parts = self.weight.new_zeros(size, layout.most_rows, dtype=torch.uint8)
        for index, span in enumerate(() if mask is None else mask.split(SPAN)):
            ids = torch.arange(len(span), device=span.device) + index * SPAN
            parts[layout.owners(ids), layout.rows(ids)] = span.byte()
        return self._ranks.exchange(parts, [1] * size, [1] * size)[:, : layout.num_rows].bool()

    def _all_lists(self, lists: Tensor, counts: list[int], padding: int = 0) -> Tensor:
        """Every rank's lists, (N, any length), padded to the longest."""
        width = max(self._ranks.gather_numbers([lists.shape[1]], lists.device)[0])
        if not width:
            return lists.new_empty(sum(counts), 0)
        lists = F.pad(lists, (0, width - lists.shape[1]), value=padding)
        return self._ranks.concatenate(lists, counts)

    def _fetch(self, route: Route) -> tuple[Tensor, Tensor | None]:
        """The weights and biases of `route.ids`, or a row of zeros if there are none."""
        rows, bias = gather_rows(self.weight, self.bias, route.local_rows, self.sparse)
        device = rows.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16:
            rows = MappedGradient.apply(rows, self._share_overflow)
        rows = route.from_owners(self._mean(rows))
        bias = None if bias is None else route.from_owners(self._mean(bias))
        if len(rows):
            return rows, bias
        return F.pad(rows, (0, 0, 0, 1)), None if bias is None else F.pad(bias, (0, 1))

    def _share_overflow(self, grad: Tensor) -> Tensor:
        """NaN on all ranks if one has overflowed, so that every `GradScaler` skips the step."""
        return grad + self._ranks.sum((0 * grad).sum())

    def _all_examples(self, hidden: Tensor) -> tuple[Tensor, list[int]]:
        """Every rank's examples, and how many each has."""
        local = [len(hidden), int(hidden.requires_grad)]
        counts, need_gradient = self._ranks.gather_numbers(local, hidden.device)
        if any(need_gradient) and not hidden.requires_grad:  # all must join the backward pass
            hidden = hidden.detach().requires_grad_()
        return self._ranks.concatenate(hidden, counts), counts

    def _mean(self, shard: Tensor) -> Tensor:
        """A shard's gradient sums over the examples of all ranks, and must be their mean."""
        return MappedGradient.apply(shard, lambda grad: grad / self._ranks.size)

    def _send_back(self, per_example: Tensor, counts: list[int]) -> Tensor:
        """Every rank's results for this rank's examples: (ranks, N, ...)."""
        size, count = self._ranks.size, counts[self._ranks.rank]
        parts = self._ranks.exchange(per_example, counts, [count] * size)
        return parts.view(size, count, *per_example.shape[1:])
