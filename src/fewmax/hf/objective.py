"""The sampled estimates that stand in for a model's cross-entropy and its z-loss."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewmax._checks import check_range
from fewmax._core.tables import ComputedTable, Table
from fewmax._kernels.reference.scores import ScoreTransform, widen
from fewmax.candidates import Candidates
from fewmax.distributed.ranks import MappedGradient
from fewmax.functional import sampled_loss
from fewmax.hf import noise
from fewmax.hf.logits import Logits
from fewmax.losses import SampledSoftmax
from fewmax.samplers import Sampler
from fewmax.samplers.hard_negatives import BaseDraw


@dataclass
class Objective:
    """Its methods take the arguments of torch's functions, and return None for any they cannot."""

    num_samples: int
    sampler: Sampler | None = None
    sparse: bool = False
    looked_up: list[Tensor] = field(default_factory=list)

    @contextmanager
    def noting_lookups(self, tables: list[nn.Embedding]) -> Iterator[None]:
        """A tied table gets a dense gradient from its lookup, and autograd adds a sparse one to
        that in place. On a CPU, a second dense one would cost more than the loss itself.
        """

        def note(table: nn.Embedding, _: object, rows: Tensor) -> None:
            if rows.requires_grad and rows.is_cpu and not table.sparse:
                self.looked_up.append(table.weight)

        with ExitStack() as stack:
            stack.callback(self.looked_up.clear)
            for table in tables:
                stack.enter_context(table.register_forward_hook(note))
            yield

    def cross_entropy(
        self,
        logits: Logits,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        is_plain = weight is None and size_average is None and reduce is None
        if not is_plain or target.shape != logits.shape[:-1]:
            return None
        # Most positions of a masked model have no label.
        target = target.to(logits.weights[0].device)
        rows = (target != ignore_index).nonzero(as_tuple=True)
        logits, labels = logits.on_hidden(lambda hidden: hidden[rows]), target[rows]
        check_range("label", labels, logits.num_classes)
        drawn = self._draw(logits, labels)
        hidden, table = self._as_table(logits, drawn)
        options: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing}
        losses = sampled_loss(hidden, table, labels, drawn, loss=SampledSoftmax(), **options)
        if reduction == "none":
            return losses.new_zeros(target.shape).index_put(rows, losses)
        return losses

    def logsumexp(self, logits: Logits, dim: int, keepdim: bool = False) -> Tensor | None:
        """log Σ exp(s) / Q over a draw of its own."""
        if not logits.is_class_dim(dim):
            return None
        flat = logits.on_hidden(lambda hidden: hidden.reshape(-1, hidden.shape[-1]))
        no_target = flat.weights[0].new_zeros(0, dtype=torch.long)
        drawn = noise.draw(flat, no_target, self.num_samples)
        bias = None if logits.bias is None else logits.bias[drawn.ids]
        scores = replace(logits, weights=self._rows(logits, drawn.ids), bias=bias).compute()
        return (widen(scores) - drawn.log_q).logsumexp(-1, keepdim)

    def _as_table(self, logits: Logits, drawn: Candidates) -> tuple[Tensor, Table]:
        """One product, in which an adapter's term is more columns."""
        hidden, weight, bias, cap = logits.hidden, logits.weights[0], logits.bias, logits.softcap
        if len(hidden) == 1:
            # The bias may be a sum or a view, whose backward passes take no sparse gradient.
            bias = None if bias is None else MappedGradient.apply(bias, Tensor.to_dense)
            table = Table(weight, bias, self._is_sparse(weight))
        else:
            hidden += () if bias is None else (hidden[0].new_ones(len(hidden[0]), 1),)

            def encode(ids: Tensor) -> Tensor:
                column = () if bias is None else (bias[ids, None],)
                return torch.cat(self._rows(logits, ids) + column, 1)

            width = sum(each.shape[1] for each in hidden)
            table = ComputedTable(encode, logits.num_classes, weight.new_empty(0, width))
            if isinstance(drawn, BaseDraw):  # hard negatives are searched for among all rows
                table = table.whole()
        if cap is not None:
            table.transform = ScoreTransform(cap, cap, inner_bias=table.bias is not None)
        return torch.cat(hidden, 1), table

    def _rows(self, logits: Logits, ids: Tensor) -> tuple[Tensor, ...]:
        """Of the terms, only the first is the table. An adapter's gradient stays dense."""
        first, *others = logits.weights
        return F.embedding(ids, first, sparse=self._is_sparse(first)), *(w[ids] for w in others)

    def _is_sparse(self, weight: Tensor) -> bool:
        return weight.is_leaf and (self.sparse or any(weight is each for each in self.looked_up))

    def _draw(self, logits: Logits, labels: Tensor) -> Candidates:
        if self.sampler is None:
            return noise.draw(logits, labels, self.num_samples)
        # The sampler is no submodule, so it has not followed the model's moves or a resize.
        if self.sampler.num_classes != logits.num_classes:
            self.sampler = self.sampler.with_num_classes(logits.num_classes)
        if self.sampler._device() not in (None, labels.device):
            self.sampler.to(labels.device)
        Table(logits.weights[0], logits.bias).show_to(self.sampler)
        return self.sampler(labels, hidden=logits.hidden[0])
