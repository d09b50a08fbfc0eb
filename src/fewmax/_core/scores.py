"""A view of a head's scores, which all code that reads them takes in place of the head."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from fewmax._checks import check_device
from fewmax._core.exact.blocks import Block
from fewmax._core.shapes import flatten_hidden
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.reference.scores import unit_length, widen, without_autocast
from fewmax.losses.base import Loss


@dataclass(kw_only=True, eq=False)
class Scores:
    """score(w) = link(transform(query · row(w)) + offset(w)) − log Z(query).

    It copies nothing, and is made anew for each call.

    Attributes:
        table: the rows and the bias, with the transform and the retired classes.
        loss: gives the link, the correction and a fixed log Z.
        noise: the sampler whose log Q the loss leaves out of the scores, or None.
        ignores_padding: the row of `ignore_index` is the padding of a tied embedding.
        learned_scale: multiplies the query, so that autograd gives it its gradient.
        unit_queries: `hidden` is scaled to length 1 here, and not by the transform.
    """

    table: Table
    loss: Loss
    backend: str = "auto"
    ignore_index: int = -100
    ignores_padding: bool = False
    noise: Any = None
    log_z_weight: Tensor | None = None
    log_z_bias: Tensor | None = None
    learned_scale: Tensor | None = None
    unit_queries: bool = False

    def queries(self, hidden: Tensor) -> Tensor:
        """The vectors that the table's rows are multiplied with."""
        if self.unit_queries and hidden.is_floating_point():
            hidden = unit_length(hidden)
        if self.learned_scale is None or not hidden.is_floating_point():
            return hidden
        check_device("hidden", hidden, self.table.weight)
        check_device("scale", self.learned_scale, self.table.weight)
        return widen(hidden) * self.table.replicated(self.learned_scale)

    def flat_queries(self, hidden: Tensor) -> Tensor:
        """`queries`, checked and flattened to (N, d)."""
        return flatten_hidden(self.queries(hidden), self.table.weight)

    def for_queries(self) -> "Scores":
        """The same scores, for `hidden` that has been through `queries` already."""
        if self.learned_scale is None and not self.unit_queries:
            return self
        return replace(self, learned_scale=None, unit_queries=False)

    def correction(self, ids: Tensor) -> Tensor:
        """What the loss left out of the scores of `ids`. It needs `noise`."""
        return self.loss.correction(self.noise.log_q(ids))

    def corrected(self, values: Tensor, ids: Tensor | None = None) -> Tensor:
        """`values` plus the correction, if any, of `ids` or else of every row."""
        if self.noise is None:
            return values
        return values + self.correction(self.table.row_classes() if ids is None else ids)

    def offsets(self) -> Tensor:
        """The bias plus the correction, for every row."""
        weight, bias = self.table.weight, self.table.bias
        return self.corrected(widen(weight.new_zeros(len(weight)) if bias is None else bias))

    def log_z(self, queries: Tensor) -> Tensor:
        """What the loss takes log Z to be, for each of the flat `queries`."""
        queries = widen(queries)
        if self.log_z_bias is None:
            return queries.new_full(queries.shape[:1], fixed_log_z(self.loss))
        if self.log_z_weight is None:
            return self.table.replicated(self.log_z_bias).expand(queries.shape[0])
        weight, bias = map(self.table.replicated, (self.log_z_weight, self.log_z_bias))
        return (queries * weight).sum(1) + bias

    def log_prob(self, hidden: Tensor) -> Tensor:
        """The exact log p of every class, (..., V)."""
        table, queries = self.table, self.flat_queries(hidden)
        with without_autocast(queries.device):
            scores = self.loss.link(table.all_scores(queries, self.offsets()))
        if table.retired is not None:
            scores = scores.masked_fill(table.retired, -torch.inf)
        return scores.log_softmax(1).view(*hidden.shape[:-1], table.num_classes)

    def whole_block(self) -> Block:
        """For sums and searches that visit the table a block at a time."""
        table = self.table
        # With gradients, the offsets are made now: the sampler may learn before the backward pass.
        is_eager = self.noise is not None and torch.is_grad_enabled()
        return Block(
            weight=table.weight,
            bias=self.offsets() if is_eager else table.bias,
            correction=None if is_eager or self.noise is None else self.correction,
            dropped=table.retired_rows(),
            classes=table.shard_classes(),
            transform=table.transform,
            link=self.loss.link,
            backend=backends.select(table.weight, self.backend),
        )


@runtime_checkable
class HasScores(Protocol):
    """A `Head`, for code that follows its scores over time."""

    def scores_view(self) -> Scores: ...


def fixed_log_z(loss: Loss) -> float:
    return 0.0 if isinstance(loss.log_z, str | None) else loss.log_z
