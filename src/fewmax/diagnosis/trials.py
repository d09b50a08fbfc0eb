"""Sampled gradients of one batch, beside the exact one."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fewmax._core.class_lists import as_lists, without_excluded, without_targets
from fewmax._core.loss.adaptive import PendingDraw
from fewmax._core.loss.call import make_call
from fewmax._core.loss.full import full_loss
from fewmax._core.loss.sampled import sampled_loss
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._heads.base import CROSS_ENTROPY_ESTIMATE, targets_for
from fewmax._kernels.reference.scores import widen, without_autocast
from fewmax.diagnosis.results import Trial
from fewmax.losses import FullLogistic, SampledLogistic, SampledLoss, SampledSoftmax, Softmax
from fewmax.samplers import InBatch, Sampler

SCORES_AT_ONCE, FEWEST_AT_ONCE = 1 << 24, 16


class Batch:
    """The examples that have a target, on detached views of the table.

    Args:
        estimates: the loss is the default, which changes its formula on a screened draw.
    """

    def __init__(
        self,
        scores: Scores,
        hidden: Tensor,
        target: Tensor,
        exclude: Tensor | None,
        estimates: bool,
    ) -> None:
        call = make_call(scores, scores.queries(hidden).detach(), target, exclude=exclude)
        self.call = call = replace(call.part(call.has_target()), reduction="sum")
        if not len(call.target):
            raise ValueError("the batch has no targets")
        self.scores, self.hidden = scores.for_queries(), call.hidden.requires_grad_()
        self.weight, self.offsets = scores.table.weight.detach(), scores.offsets().detach()
        is_multi_label, self.estimates = scores.loss.multi_label, estimates
        self.exact_loss = FullLogistic() if is_multi_label else Softmax()
        self.loss: SampledLoss = SampledLogistic() if is_multi_label else SampledSoftmax()
        if isinstance(scores.loss, SampledLoss):
            self.loss = scores.loss
        self.exact = self._exact_gradient()
        if not 0 < self.exact.norm() < math.inf:
            raise ValueError(
                "the exact gradient is zero or not finite, so nothing can be compared with it; "
                "check hidden, and train a head whose weights are all zero for a few steps"
            )

    def _scores_of(self, weight: Tensor, bias: Tensor | None) -> Scores:
        """The same scores on other tensors, which may hold only the first classes."""
        original = self.scores.table
        table = Table(weight, bias, sparse=original.sparse, transform=original.transform)
        table.retired = None if original.retired is None else original.retired[: len(weight)]
        return replace(self.scores, table=table)

    def _runs(self) -> list[slice]:
        """Slices of the batch whose scores of every class fit in memory."""
        step = max(FEWEST_AT_ONCE, SCORES_AT_ONCE // len(self.weight))
        return [slice(start, start + step) for start in range(0, len(self.hidden), step)]

    def _exact_gradient(self) -> Tensor:
        scores, grads = self._scores_of(self.weight, self.offsets), []
        for run in self._runs():
            part = self.call.part(run)
            with without_autocast(self.hidden.device):
                loss = full_loss(scores, part, self.exact_loss).sum()
                grads.append(torch.autograd.grad(loss, part.hidden)[0])
        return widen(torch.cat(grads))

    @torch.no_grad()
    def missed(self, sampler: Sampler) -> float:
        """The share of the competitors' probability on classes that are drawn too rarely.

        Once such a class is drawn it outweighs all else, and so counts for too little on average.
        """
        log_q, missed, total = sampler.log_q(self.scores.table.row_classes()), 0.0, 0.0
        for run in self._runs():
            part = self.call.part(run)
            log_p = self.scores.log_prob(part.hidden)
            if part.excluded is not None:
                excluded = without_targets(part.excluded, part.target)
                log_p = without_excluded(log_p, excluded).log_softmax(1)
            log_p = without_excluded(log_p, as_lists(part.target))
            chances = log_p.exp()
            missed += float(chances.where(log_p > log_q, 0).sum())
            total += float(chances.sum())
        return missed / total if total else 0.0

    def exact_seconds(self) -> float:
        """For a large table, it is scaled up from the time of the first classes."""
        width = max(1, min(len(self.weight), 4 * SCORES_AT_ONCE // len(self.hidden)))
        weight, target = self.weight[:width].detach().requires_grad_(), self.call.target
        target = torch.where(target == self.call.ignore_index, target, target % width)
        scores = self._scores_of(weight, self.offsets[:width])
        scores.table.sparse, call = False, replace(self.call, target=target, excluded=None)

        def step() -> Tensor:
            loss = full_loss(scores, call, self.exact_loss)
            return torch.autograd.grad(loss, (self.hidden, weight))[0]

        return min(_timed(step, weight.device)[1] for _ in range(3)) * len(self.weight) / width

    def trial(self, sampler: Sampler, draws: int, generator: torch.Generator) -> Trial:
        sampler.eval().training = sampler.is_adaptive  # so that its upkeep counts in the time
        bias = self.scores.table.bias
        if self.loss.omits_log_q:  # the same model has other raw scores under another Q
            log_q = sampler.log_q(self.scores.table.row_classes())
            bias = self.offsets - self.loss.correction(log_q)
        weight = self.weight.detach().requires_grad_()
        bias = None if bias is None else bias.detach().requires_grad_()
        leaves = [leaf for leaf in (self.hidden, weight, bias) if leaf is not None]
        scores = self._scores_of(weight, bias)
        target = targets_for(sampler, scores, self.call.target)

        def step() -> Tensor:
            drawn = sampler.draw_from_scores(scores, self.hidden, target, generator)
            is_estimate = self.estimates and isinstance(drawn, PendingDraw)
            loss = CROSS_ENTROPY_ESTIMATE if is_estimate else self.loss
            return torch.autograd.grad(sampled_loss(scores, self.call, drawn, loss), leaves)[0]

        mean, spread, seconds = torch.zeros_like(self.exact), 0.0, math.inf
        for count in range(1, draws + 1):  # Welford's running variance
            grad, elapsed = _timed(step, weight.device)
            change = grad - mean
            mean += change / count
            spread += float((change * (grad - mean)).sum())
            seconds = min(seconds, elapsed)
        error, noise = _errors(mean, spread, draws, self.exact)
        is_in_batch = isinstance(sampler, InBatch)  # whose own number is only a placeholder
        size = max(1, len(target) - 1) if is_in_batch else sampler.num_samples
        return Trial(num_samples=size, bias=error, noise=noise, seconds=seconds)


def _errors(mean: Tensor, spread: float, draws: int, exact: Tensor) -> tuple[float, float]:
    """Bias and noise. The noise that is left in a mean of few draws is taken off the bias."""
    variance, direction = max(0.0, spread / (draws - 1)), exact / exact.norm()
    along = float((mean * direction).sum())
    away = max(0.0, float((mean - along * direction).square().sum()) - variance / draws)
    length = math.hypot(along, math.sqrt(away))
    if along <= 0:
        return 1.0, math.sqrt(variance) / length if length else 0.0
    return math.sqrt(away) / length, math.sqrt(variance) / length


def _timed(step: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    return step(), now() - start
