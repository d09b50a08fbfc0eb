"""Several draws of the base sampler, screened beside the clusters for all the other classes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import check_range
from fewmax._core.class_lists import mapped
from fewmax._core.tables import Table
from fewmax._kernels.problem import Factors
from fewmax._kernels.ragged import Lists
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import PLAIN, widen
from fewmax._kernels.strata import NONE, Chosen, Pool, Strata
from fewmax.candidates import Candidates
from fewmax.samplers.base import lookup
from fewmax.samplers.hard_negatives.cluster_tree import Level

WIDTH = 64  # strata


@dataclass(kw_only=True, eq=False)
class WideDraw:
    """In `Strata`, its class number i is called the table's number of rows plus i.

    Attributes:
        ids: sorted.
        log_q: a class's first copy stands for all of them, and the others have +∞.
    """

    ids: Tensor
    log_q: Tensor

    @classmethod
    def of(cls, draws: list[Candidates], num_classes: int) -> "WideDraw":
        """The mean of the draws' estimates."""
        ids, order = torch.cat([draw.ids for draw in draws]).long().sort(stable=True)
        check_range("candidate", ids, num_classes)
        terms = torch.cat([draw.log_q for draw in draws]).float().neg().exp()[order] / len(draws)
        is_first = F.pad(ids[1:] != ids[:-1], (1, 0), value=True)
        firsts = (torch.arange(len(ids), device=ids.device) * is_first).cummax(0).values
        return cls(ids=ids, log_q=-torch.zeros_like(terms).index_add_(0, firsts, terms).log())

    def scan(
        self,
        backend: Backend,
        table: Table,
        hidden: Tensor,
        skipped: Lists,
        clusters: Level,
        visits: Tensor,
        seed: Tensor,
    ) -> Strata:
        """A stratum is dropped if one of the example's clusters has its winner.

        That leaves every other class its chance, and is far cheaper than to skip them in the scan.
        """
        pool = Pool(
            width=WIDTH,
            visits=visits[:, :1].clamp(max=0),
            skipped=mapped(skipped, self._places),
            probes=visits[:, :0],
        )
        strata, _ = backend.scan(self._factors(table, hidden), pool, seed)
        # Above 0, so that no class is in a padding visit and the differences are not negative.
        nodes, visited = clusters.node_of(self.ids).int() + 2, (visits + 2).where(visits >= 0, 0)
        nodes = nodes.index_select(0, strata.winners.flatten().clamp(0, len(nodes) - 1))
        is_kept, nodes = torch.ones_like(strata.winners), nodes.view_as(strata.winners)
        for visit in visited.int().T:  # comparisons, which give booleans, are several times slower
            torch.minimum(is_kept, nodes ^ visit[:, None], out=is_kept)
        strata.masses.mul_(is_kept)
        strata.winners.add_(len(table.weight))
        return strata

    def as_rows(self, table: Table, chosen: Chosen) -> Chosen:
        """With the rows of this draw's classes, and the Q of both steps."""
        places = (chosen.ids - (len(table.weight) - 1)).clamp(min=0)
        rows, log_q = (
            lookup(F.pad(values, (1, 0)), places)
            for values in (table.rows_of(self.ids), self.log_q)
        )
        return replace(chosen, ids=rows.where(places > 0, chosen.ids), log_q=chosen.log_q + log_q)

    def _places(self, ids: Tensor) -> Tensor:
        places = torch.searchsorted(self.ids, ids.contiguous()).clamp(max=len(self.ids) - 1)
        return places.where(lookup(self.ids, places) == ids, NONE)

    def _factors(self, table: Table, hidden: Tensor) -> Factors:
        """A table of the drawn rows, whose scores are less log Q."""
        rows, transform = table.rows_of(self.ids), table.transform or PLAIN
        is_gone = (
            rows == NONE
            if table.retired is None
            else (rows == NONE) | lookup(table.retired, self.ids)
        )
        rows = rows.clamp(min=0)
        weight = table.weight.index_select(0, rows)
        offsets = -self.log_q.to(widen(weight[:0]).dtype)
        if table.bias is not None:  # outside any cap, which only makes the scores rougher
            offsets += widen(lookup(table.bias, rows)) * (
                transform.scale if transform.inner_bias else 1
            )
        return Factors(
            hidden=hidden,
            weight=weight,
            bias=offsets.masked_fill(is_gone, -torch.inf),
            transform=replace(transform, inner_bias=False),
        )
