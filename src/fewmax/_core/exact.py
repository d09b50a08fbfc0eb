"""The methods of a head that visit every class, or stand for a sum over them."""

import torch
from torch import Tensor, nn

from fewmax._checks import as_ids, as_size, check_choice, check_range
from fewmax._core.blockwise import Scorer
from fewmax._core.class_lists import flatten_lists
from fewmax._core.shapes import REDUCTIONS, flatten_hidden, without_padding
from fewmax._core.table_head import TableHead
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.reference.scores import paired_scores, widen, without_autocast


class ExactMethods(TableHead):
    def score(self, hidden: Tensor, target: Tensor) -> Tensor:
        """The corrected score of each target, at the cost of one row.

        It is about log p where `self_normalized`. `target` is (...) or, to score a list for each
        example, (..., T). The result has its shape, with zero for padding.
        """
        target = as_ids("target", target)
        is_list = target.dim() == hidden.dim()
        if (target.shape[:-1] if is_list else target.shape) != hidden.shape[:-1]:
            raise ValueError(
                f"target has shape {tuple(target.shape)}; expected {tuple(hidden.shape[:-1])}, "
                "or that with one more dimension for a list of classes"
            )
        flat, table = self._exact_inputs(without_padding(hidden, target, self.ignore_index))
        ids = target.reshape(len(flat), target.shape[-1] if is_list else 1)
        padding = ids == self.ignore_index
        ids = ids.masked_fill(padding, 0)
        if ids.numel():  # padding takes a real target, or row 0 would get an optimizer update
            ids = torch.where(padding, ids.max(), ids)
        check_range("target", ids, self.num_classes)
        with without_autocast(flat.device):
            scores = paired_scores(flat, *table.gather(ids, ~padding), table.transform)
            scores = self.loss.link(scores + self._missing_log_q(table, ids))
            scores = scores - self._log_z(flat, table)[:, None]
        return scores.masked_fill(padding, 0).view(target.shape)

    def log_partition(self, hidden: Tensor) -> Tensor:
        """log Σ_w exp(score(w)), (...): zero when self-normalised. Memory is bounded."""
        flat, table = self._exact_inputs(hidden)
        with without_autocast(flat.device):
            log_sums = table.log_partition(flat, self._scorer(table))
            return (log_sums - self._log_z(flat, table)).view(hidden.shape[:-1])

    def nll(self, hidden: Tensor, target: Tensor, *, reduction: str = "none") -> Tensor:
        """The exact −log p(target), in `target`'s shape and zero for padding. Memory is bounded.

        Args:
            reduction: "sum", or "mean" over the targets that are no padding, as in
                `cross_entropy`. The exponential of that mean is the perplexity.
        """
        check_choice("reduction", reduction, REDUCTIONS)
        scores = self.score(hidden, target)
        log_z = self.log_partition(without_padding(hidden, target, self.ignore_index))
        if scores.dim() > log_z.dim():
            log_z = log_z.unsqueeze(-1)
        padding = target.long() == self.ignore_index
        losses = (log_z - scores).masked_fill(padding, 0)
        if reduction == "mean":
            return losses.sum() / (~padding).sum().clamp(min=1)
        return losses.sum() if reduction == "sum" else losses

    def log_prob(self, hidden: Tensor) -> Tensor:
        """The exact log p of every class, (..., V)."""
        flat, table = self._exact_inputs(hidden)
        with without_autocast(flat.device):
            scores = self.loss.link(table.all_scores(flat, self._class_offsets(table)))
        return scores.log_softmax(1).view(*hidden.shape[:-1], self.num_classes)

    def topk(
        self, hidden: Tensor, k: int, *, exclude: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The exact `(log_probs, indices)` of the k likeliest classes, each (..., k), best first.

        Memory is bounded, and the result carries no gradient. With `exclude`, (..., E) and padded
        with `ignore_index`, the distribution is that over the other classes, of which
        `ignore_index` is never one. If fewer than k are left, the rest are −∞ and `ignore_index`.
        """
        if as_size("k", k) > self.num_classes:
            raise ValueError(f"k is {k}, but there are only {self.num_classes} classes")
        flat, table = self._exact_inputs(hidden)
        if exclude is not None:
            exclude = flatten_lists("exclude", exclude, hidden, self.num_classes, self.ignore_index)
            if 0 <= self.ignore_index < self.num_classes:
                exclude = nn.functional.pad(exclude, (0, 1), value=self.ignore_index)
        with without_autocast(flat.device):
            best, indices, log_z = table.topk(flat, self._scorer(table), k, exclude)
        best = torch.where(best == -torch.inf, best, best - log_z[:, None])
        if exclude is not None:
            indices = indices.masked_fill(best == -torch.inf, self.ignore_index)
        shape = (*hidden.shape[:-1], k)
        return best.view(shape), indices.view(shape)

    @torch.no_grad()
    def export(self) -> tuple[Tensor, Tensor]:
        """A copy of the weight, (V, d), and the effective bias, (V,), for a search index.

        `hidden @ weight.T + bias` is `score`. After a `multi_label` loss it is the log-odds,
        whose `logsigmoid` is `score`, and which ranks the classes alike.
        """
        offsets, weight = self._class_offsets(self._table()), self.weight.clone()
        if self.log_z_weight is not None:
            weight -= self.log_z_weight
        log_z = self._fixed_log_z() if self.log_z_bias is None else self.log_z_bias
        return weight, offsets - log_z

    def _exact_inputs(self, hidden: Tensor) -> tuple[Tensor, Table]:
        table = self._table()
        return flatten_hidden(self._queries(hidden), table.weight), table

    def _class_offsets(self, table: Table) -> Tensor:
        """All that is added to h·W[w] before the link, for every row."""
        bias = self.weight.new_zeros(len(self.weight)) if self.bias is None else self.bias
        return widen(bias) + self._missing_log_q(table)

    def _scorer(self, table: Table) -> Scorer:
        backend = backends.select(table.weight, self.backend)
        return Scorer(self._class_offsets(table), table.transform, self.loss.link, backend)
