"""Sums and searches over a sharded table: every rank takes all examples through its own rows."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax import _exact
from fewmax._exclusion import NO_CLASS
from fewmax._scores import all_scores
from fewmax.distributed.placement import Placement
from fewmax.distributed.ranks import MappedGradient


class Sweep:
    """`hidden` is one rank's (N, d), and so are the results. `weight` and `bias` are its shard."""

    def __init__(
        self, placement: Placement, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> None:
        self._placement, self._ranks = placement, placement.ranks
        self._count = len(hidden)
        own = [len(hidden), int(hidden.requires_grad)]
        self._counts, need_gradient = self._ranks.gather_numbers(own, hidden.device)
        if any(need_gradient) and not hidden.requires_grad:  # all must join the backward pass
            hidden = hidden.detach().requires_grad_()
        self._hidden = self._ranks.spread(hidden, self._counts)
        # A shard's gradient sums over the examples of all ranks, and must be their mean.
        mean = functools.partial(torch.div, other=self._ranks.size)
        self._weight = MappedGradient.apply(weight, mean)
        self._bias = None if bias is None else MappedGradient.apply(bias, mean)

    def scores(self) -> Tensor:
        """(N, V)."""
        placement = self._placement
        own = all_scores(self._hidden, self._weight, self._bias)
        parts = self._send_back(F.pad(own, (0, placement.most_rows - placement.num_rows)))
        ids = torch.arange(placement.num_classes, device=own.device)
        return parts.transpose(0, 1)[:, placement.owners(ids), placement.rows(ids)]

    def log_partition(self, link: _exact.Link, backend: str) -> Tensor:
        assert self._bias is not None
        own = _exact.log_partition(self._hidden, self._weight, self._bias, link, backend)
        return self._send_back(own).logsumexp(0)

    def best(
        self, link: _exact.Link, k: int, backend: str, excluded: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `_exact.best`."""
        assert self._bias is not None
        placement, device = self._placement, self._hidden.device
        if excluded is None:
            excluded = torch.empty(self._count, 0, dtype=torch.long, device=device)
        most, width = map(max, self._ranks.gather_numbers([k, excluded.shape[1]], device))
        rows = None
        if width:
            excluded = F.pad(excluded, (0, width - excluded.shape[1]), value=NO_CLASS)
            excluded = self._ranks.spread(excluded, self._counts)
            is_own = (excluded != NO_CLASS) & (placement.owners(excluded) == self._ranks.rank)
            rows = placement.rows(excluded).where(is_own, NO_CLASS)
        own_k, table = min(most, placement.num_rows), (self._weight, self._bias, link)
        scores, rows, log_z = _exact.best(self._hidden, *table, own_k, backend, rows)
        room = (0, min(most, placement.most_rows) - own_k)
        scores, ids = (
            self._send_back(each).transpose(0, 1).flatten(1)
            for each in (
                F.pad(scores, room, value=-torch.inf),
                F.pad(placement.classes(rows), room),
            )
        )
        scores, places = scores.topk(k)
        return scores, ids.gather(1, places), self._send_back(log_z).logsumexp(0)

    def _send_back(self, per_example: Tensor) -> Tensor:
        """Every rank's results for this rank's examples: (ranks, N, ...)."""
        size = self._ranks.size
        parts = self._ranks.exchange(per_example, self._counts, [self._count] * size)
        return parts.view(size, self._count, *per_example.shape[1:])
