"""The methods of a head that visit every class, or stand for a sum over them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from fewmax._checks import (
    as_ids,
    as_size,
    can_read,
    check_choice,
    check_range,
)
from fewmax._compat import constant_for_compiler
from fewmax._core.catalogue.retired import check_live
from fewmax._core.exact.blocks import Scorer, score_type
from fewmax._core.exact.blockwise import Bars, with_padding
from fewmax._core.exact.filters import Filter, make_filter
from fewmax._core.shapes import REDUCTIONS, flatten_hidden, without_padding
from fewmax._core.table_head import TableHead
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.reference.scores import PLAIN, paired_scores, widen, without_autocast
from fewmax.index.index import Index, build

TANH_ROUNDINGS = 16  # the error of the kernels' soft cap, at most


class ExactMethods(TableHead):
    def score(self, hidden: Tensor, target: Tensor) -> Tensor:
        """The corrected score of each target, at the cost of one row.

        It is about log p where `self_normalized`. `target` is (...) or, to score a list for each
        example, (..., T). The result has its shape, with zero for padding.
        """
        flat, table, ids, padding = self._target_inputs(hidden, target)
        if torch.compiler.is_compiling():  # a compiled graph cannot hold a sparse gradient
            table.sparse = False
        with without_autocast(flat.device):
            scores = paired_scores(flat, *table.gather(ids, ~padding), table.transform)
            scores = self.loss.link(scores + self._missing_log_q(table, ids))
            scores = scores - self._log_z(flat, table)[:, None]
        if self._retired is not None and torch.compiler.is_exporting():  # ONNX drops assertions
            scores = scores.masked_fill(self._retired[ids], -torch.inf)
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
        if self._retired is not None:
            scores = scores.masked_fill(self._retired, -torch.inf)
        return scores.log_softmax(1).view(*hidden.shape[:-1], self.num_classes)

    @torch.no_grad()
    def topk(
        self,
        hidden: Tensor,
        k: int,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The exact `(log_probs, indices)` of the k likeliest classes, each (..., k), best first.

        Memory is bounded, and the result carries no gradient. The distribution is that over the
        classes that are left. If they are fewer than k, the rest are −∞ and `ignore_index`.

        Args:
            exclude: (..., E), the classes that each example leaves out, padded with
                `ignore_index`, which is then left out too. A size of 1 is broadcast, and one list
                for the whole batch may be of any length. Or a sparse CSR tensor, (N, V), whose
                entries other than zero are left out, and which needs no padding.
            allowed: (V,) booleans, the classes that the whole batch may get.
        """
        k, (flat, table) = self._checked_k(k), self._exact_inputs(hidden)
        left_out = self._filter(hidden, exclude, allowed)
        with without_autocast(flat.device):
            best, indices, log_z = table.topk(flat, self._scorer(table), k, left_out)
        if exclude is not None or allowed is not None or self._retired is not None:
            best, indices = with_padding(best, indices, log_z, self.ignore_index)
        best = torch.where(best == -torch.inf, best, best - log_z[:, None])
        shape = (*hidden.shape[:-1], k)
        return best.view(shape), indices.view(shape)

    @torch.no_grad()
    def rank(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> Tensor:
        """Each target's exact rank, 1 for the best, in `target`'s shape and 0 for padding.

        It is 1 plus the number of other classes that score as high or higher. So ties count
        against the target, and a constant model ranks it last, as does a score that is not
        finite. Memory is bounded.

        Args:
            target: (...), or (..., T) for lists, whose targets are ranked against each other too.
            exclude, allowed: as for `topk`. A target is ranked even where they leave it out, and
                then is not ahead of the other targets of its list.
        """
        flat, table, ids, padding = self._target_inputs(hidden, target)
        left_out = self._filter(hidden, exclude, allowed)
        if _rounds_products(flat.device.type):  # that would hide ties
            flat = flat.double()
        with without_autocast(flat.device):
            bars = self._bars(flat, table, ids, padding)
            ahead = table.count_ahead(flat, self._scorer(table), bars, left_out)
        return (ahead + 1).masked_fill(padding, 0).view(target.shape)

    @torch.no_grad()
    def export(self) -> tuple[Tensor, Tensor]:
        """A copy of the weight, (V, d), and the effective bias, (V,), for a search index.

        `hidden @ weight.T + bias` is `score`, where a `cosine` head's `hidden` is first scaled to
        length 1. After a `multi_label` loss it is the log-odds, whose `logsigmoid` is `score`, and
        which ranks the classes alike. A retired class has a row of zeros and a bias of −∞.

        A head with a `softcap` is refused, since its scores are no dot products.
        """
        table = self._table()
        transform = table.transform or PLAIN
        if transform.softcap is not None or (transform.cosine and self.log_z_weight is not None):
            cause = "a softcap" if transform.softcap else "cosine=True and log_z='context'"
            raise ValueError(
                f"with {cause} the scores are no dot products, so no vectors give them; "
                "serve this head with index() or topk()"
            )
        if transform.cosine or transform.scale != 1:
            weight = widen(transform.rows(table.weight)) * transform.scale
        else:
            weight = table.weight.clone()
        if self.log_z_weight is not None:
            weight -= table.replicated(self.log_z_weight)
        if (scale := self._learned_scale) is not None:
            weight = widen(weight) * table.replicated(scale)
        offsets = self._class_offsets(table)
        offsets = transform.finish(torch.zeros_like(offsets), offsets)
        offsets -= self._log_z(weight.new_zeros(1, self.in_features), table)
        if self._retired is not None:
            classes = table.shard_classes()
            retired = self._retired if classes is None else self._retired[classes]
            weight.masked_fill_(retired[:, None], 0)
            offsets.masked_fill_(retired, -torch.inf)
        return weight, offsets

    def index(self, queries: Tensor | None = None, *, recall: float = 0.95) -> Index:
        """An `Index` of the live classes, for approximate `topk`. It needs the `index` extra.

        Args:
            queries: 100 or more real `hidden` vectors, (..., d), on which the index is tuned and
                its recall measured. The default is stand-ins, made from the table's rows.
            recall: the share of the exact best classes that a search should find.
        """
        return build(self, queries, recall)

    def _exact_inputs(self, hidden: Tensor) -> tuple[Tensor, Table]:
        table = self._table()
        return flatten_hidden(self._queries(hidden, table), table.weight), table

    def _target_inputs(
        self, hidden: Tensor, target: Tensor
    ) -> tuple[Tensor, Table, Tensor, Tensor]:
        """`_exact_inputs`, and the targets' classes and padding, each (N, T)."""
        target = as_ids("target", target)
        is_list = target.dim() == hidden.dim()
        if (target.shape[:-1] if is_list else target.shape) != hidden.shape[:-1]:
            raise ValueError(
                f"target has shape {tuple(target.shape)}; expected {tuple(hidden.shape[:-1])}, "
                "or that with one more dimension for a list of classes"
            )
        flat, table = self._exact_inputs(without_padding(hidden, target, self.ignore_index))
        ids = target.reshape(flat.shape[0], target.shape[-1] if is_list else 1)
        padding = ids == self.ignore_index
        ids = ids.masked_fill(padding, 0)
        if ids.numel():  # padding takes a real target, or row 0 would get an optimizer update
            ids = torch.where(padding, ids.max(), ids)
        check_range("target", ids, self.num_classes)
        if self._retired is not None:
            check_live(target, self._retired, self.ignore_index)
        return flat, table, ids, padding

    def _checked_k(self, k: int) -> int:
        if (k := as_size("k", k)) > self.num_classes:
            raise ValueError(f"k is {k}, but there are only {self.num_classes} classes")
        return k

    def _filter(self, hidden: Tensor, exclude: Tensor | None, allowed: Tensor | None) -> Filter:
        return make_filter(hidden, exclude, allowed, self.num_classes, self.ignore_index)

    def _bars(self, flat: Tensor, table: Table, ids: Tensor, padding: Tensor) -> Bars:
        """A product of matrices rounds a score otherwise than this one does, so equal rows would
        not tie. What is within rounding of the target's score is therefore a tie."""
        dtype, transform = score_type(flat, table.weight), table.transform
        precise = torch.float64 if can_read(flat) else dtype
        rows, bias = table.gather(ids, ~padding)
        offsets = torch.zeros_like(ids, dtype=dtype) if bias is None else widen(bias)
        offsets = (offsets + self._missing_log_q(table, ids)).to(dtype)
        own = paired_scores(flat.to(precise), rows.to(precise), offsets, transform)
        uncapped = None if transform is None else replace(transform, softcap=None)
        sizes = paired_scores(flat.abs(), rows.abs(), None, uncapped).abs() + offsets.abs()
        roundings = 4 + math.sqrt(flat.shape[1]) + TANH_ROUNDINGS * (uncapped != transform)
        errors, lowest = sizes * roundings, torch.finfo(dtype).min
        levels = own - torch.finfo(precise).eps * errors.to(precise)
        is_finite = levels.isfinite() & ~padding
        margins = (torch.finfo(dtype).eps * errors).where(is_finite, 0)
        return Bars(ids, levels.where(is_finite, lowest).masked_fill(padding, torch.inf), margins)

    def _class_offsets(self, table: Table) -> Tensor:
        """All that is added to h·W[w] before the link, for every row."""
        bias = table.weight.new_zeros(len(table.weight)) if table.bias is None else table.bias
        return widen(bias) + self._missing_log_q(table)

    def _scorer(self, table: Table) -> Scorer:
        bias, correction = table.bias, None
        if self.sampler is not None and self.loss.omits_log_q:
            if torch.is_grad_enabled():  # the sampler may learn before the backward pass
                bias = self._class_offsets(table)
            else:
                correction = cast(Callable[[Tensor], Tensor], partial(self._missing_log_q, table))
        backend = backends.select(table.weight, self.backend)
        by_class = (correction, self._retired, table.shard_classes())
        return Scorer(bias, *by_class, table.transform, self.loss.link, backend)


@constant_for_compiler
def _rounds_products(device_type: str) -> bool:
    """Whether torch is set to multiply float32 matrices in TF32 or bfloat16."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device_type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")
