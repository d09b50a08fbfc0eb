"""The sampled estimates that stand in for a model's cross-entropy and its z-loss."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewmax._checks import check_range
from fewmax._core.loss.adaptive import PendingDraw
from fewmax._core.loss.call import make_call
from fewmax._core.loss.sampled import sampled_loss
from fewmax._core.scores import Scores
from fewmax._core.tables import Table, classes_of, drawn_ids, on_rows
from fewmax._kernels.problem import Problem
from fewmax._kernels.reference.scores import (
    ScoreTransform,
    all_scores,
    gather_rows,
    paired_scores,
    without_autocast,
)
from fewmax._ranks import MappedGradient
from fewmax.candidates import Candidates
from fewmax.hf import noise
from fewmax.hf.logits import Logits
from fewmax.losses import ImportanceSampling, SampledSoftmax
from fewmax.samplers import Sampler
from fewmax.samplers.base import device_of
from fewmax.samplers.hard_negatives import default_sampler

MASKED = 30.0  # a class whose bias is this far below the largest may be masked


class OutputTable(Table):
    """The logits as one product, in which an adapter's term is more columns."""

    drawn: Candidates  # by the last loss on this table

    def __init__(self, logits: Logits, sparse: bool, is_scanned: bool) -> None:
        weight, *self.adapters = logits.weights
        self.base, bias, cap = weight, logits.bias, logits.softcap
        if self.adapters:  # only a scan reads the joined rows, and it needs no gradient
            rows = slice(None if is_scanned else 0)
            weight = torch.cat([part.detach()[rows].to(weight) for part in logits.weights], 1)
        # The bias may be a sum or a view, whose backward passes take no sparse gradient.
        bias = None if bias is None else MappedGradient.apply(bias, Tensor.to_dense)
        transform = (
            None
            if cap is None
            else ScoreTransform(scale=cap, softcap=cap, inner_bias=bias is not None)
        )
        super().__init__(weight, bias, sparse=sparse, transform=transform)
        self.num_classes = logits.num_classes

    def with_rows(self, problem: Problem) -> Problem:
        self.drawn = problem.candidates
        if not self.adapters:
            return problem
        uses = [torch.ones_like(ids, dtype=torch.bool) for ids in drawn_ids(problem)]
        classes, places = classes_of(problem, uses, self.num_classes).unique(return_inverse=True)
        return on_rows(problem, uses, places, classes, *self.gather(classes))

    def gather(self, ids: Tensor, wanted: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """An adapter's gradient stays dense."""
        rows, bias = gather_rows(self.base, self.bias, ids, self.sparse)
        parts = [rows, *(F.embedding(ids, adapter) for adapter in self.adapters)]
        return torch.cat(parts, -1) if self.adapters else rows, bias

    def scores(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """(N, k), for `ids` that are (k,) or (N, k)."""
        score = all_scores if ids.dim() == 1 else paired_scores
        with without_autocast(hidden.device):
            return score(hidden, *self.gather(ids), self.transform)


@dataclass
class Objective:
    """Its losses take the arguments of torch's functions, and return None for any they cannot.

    With neither `num_samples` nor a `sampler`, the negatives are screened.
    """

    num_samples: int | None = None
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
        losses, _ = self.loss_and_table(
            logits, labels, reduction=reduction, label_smoothing=label_smoothing
        )
        if reduction == "none":
            return losses.new_zeros(target.shape).index_put(rows, losses)
        return losses

    def logsumexp(self, logits: Logits, dim: int, keepdim: bool = False) -> Tensor | None:
        """log Z, from a draw of its own. No sampler sees it, since it has no labels."""
        if not logits.is_class_dim(dim):
            return None
        flat = logits.on_hidden(lambda hidden: hidden.reshape(-1, hidden.shape[-1]))
        hidden = torch.cat(flat.hidden, 1)
        if self.num_samples is None:  # log Z = the cross-entropy of any class + its logit
            labels = _stand_in_labels(flat)
            losses, table = self.loss_and_table(flat, labels, reduction="none")
            log_z = losses + table.scores(hidden, labels[:, None])[:, 0]
        else:
            drawn = noise.draw(flat, hidden.new_zeros(0, dtype=torch.long), self.num_samples)
            log_z = (self._table(flat, drawn).scores(hidden, drawn.ids) - drawn.log_q).logsumexp(1)
        log_z = log_z.view(logits.shape[:-1])
        return log_z[..., None] if keepdim else log_z

    def loss_and_table(
        self, logits: Logits, labels: Tensor, **options: Any
    ) -> tuple[Tensor, OutputTable]:
        """For (N, V) `logits` and labels without padding."""
        check_range("label", labels, logits.num_classes)
        drawn = self._draw(logits, labels)
        table = self._table(logits, drawn)
        loss = ImportanceSampling() if isinstance(drawn, PendingDraw) else SampledSoftmax()
        scores = Scores(table=table, loss=loss)
        call = make_call(scores, torch.cat(logits.hidden, 1), labels, **options)
        return sampled_loss(scores, call, drawn, loss), table

    def _table(self, logits: Logits, drawn: Candidates) -> OutputTable:
        weight = logits.weights[0]
        sparse = self.sparse or any(weight is table for table in self.looked_up)
        return OutputTable(logits, sparse and weight.is_leaf, isinstance(drawn, PendingDraw))

    def _draw(self, logits: Logits, labels: Tensor) -> Candidates:
        scores = Scores(table=Table(logits.weights[0], logits.bias), loss=SampledSoftmax())
        if self.num_samples is None:
            sampler = default_sampler(logits.num_classes, None)
            return sampler.draw_from_scores(scores, logits.hidden[0], labels)
        if self.sampler is None:
            return noise.draw(logits, labels, self.num_samples)
        # The sampler is no submodule, so it has not followed the model's moves or a resize.
        if self.sampler.num_classes != logits.num_classes:
            self.sampler = _resized(self.sampler, logits.num_classes)
        if device_of(self.sampler) not in (None, labels.device):
            self.sampler.to(labels.device)
        return self.sampler.draw_from_scores(scores, logits.hidden[0], labels)


def _resized(sampler: Sampler, num_classes: int) -> Sampler:
    try:
        return sampler.with_num_classes(num_classes)
    except (ValueError, NotImplementedError) as error:
        raise ValueError(
            f"the model was patched with counts or a sampler for {sampler.num_classes} tokens, and "
            f"now has {num_classes}; call fewmax.hf.patch again, after resize_token_embeddings"
        ) from error


def _stand_in_labels(logits: Logits) -> Tensor:
    """Their gradients cancel. They differ and are not masked, so that rounding loses little."""
    labels = torch.arange(logits.shape[0], device=logits.weights[0].device) % logits.num_classes
    if logits.bias is None:
        return labels
    largest, index = logits.bias.max(0)
    return labels.where(logits.bias[labels] > largest - MASKED, index)
