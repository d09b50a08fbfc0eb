"""Sampled gradients of one batch, beside the exact one."""

import math
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fewmax._core.class_lists import flatten_lists, without_excluded, without_targets
from fewmax._core.loss.full import full_loss
from fewmax._core.screening.plan import obstacle
from fewmax._core.shapes import flatten_target
from fewmax._core.tables import Table
from fewmax._kernels.reference.scores import widen, without_autocast
from fewmax.diagnosis.results import Trial
from fewmax.functional import sampled_loss
from fewmax.head import Head
from fewmax.losses import FullLogistic, SampledLogistic, SampledLoss, SampledSoftmax, Softmax
from fewmax.samplers import HardNegatives, InBatch, Sampler

MAX_SCORES, MIN_EXAMPLES = 1 << 24, 16  # of a block of the exact loss


class Batch:
    """The examples that have a target, on detached views of the head's parameters."""

    def __init__(self, head: Head, hidden: Tensor, target: Tensor, exclude: Tensor | None) -> None:
        flat, table = head._exact_inputs(hidden.detach())
        target = flatten_target(target, hidden, head.ignore_index)
        kept = (target if target.dim() > 1 else target[:, None]).ne(head.ignore_index).any(1)
        self.head, self.hidden, self.target = head, flat[kept].requires_grad_(), target[kept]
        if not len(self.target):
            raise ValueError("the batch has no targets")
        excluded = target.new_empty(len(target), 0)
        if exclude is not None:
            excluded = flatten_lists(
                "exclude", exclude, hidden, head.num_classes, head.ignore_index
            )
        self.excluded = without_targets(excluded, target)[kept]
        is_multi_label = head.loss.multi_label
        self.exact_loss = FullLogistic() if is_multi_label else Softmax()
        self.loss: SampledLoss = SampledLogistic() if is_multi_label else SampledSoftmax()
        if isinstance(head.loss, SampledLoss):
            self.loss = head.loss
        self.weight, self.offsets = head.weight.detach(), head._class_offsets(table).detach()
        self.retired = head._retired
        self.exact = self._exact_gradient()
        if not 0 < self.exact.norm() < math.inf:
            raise ValueError(
                "the exact gradient is zero or not finite, so nothing can be compared with it; "
                "check hidden, and train a head whose weights are all zero for a few steps"
            )

    def _as_option(self, excluded: Tensor) -> Tensor | None:
        return excluded.where(excluded >= 0, self.head.ignore_index) if excluded.shape[1] else None

    def _blocks(self) -> Iterator[tuple[Tensor, ...]]:
        size = max(MIN_EXAMPLES, MAX_SCORES // len(self.weight))
        parts = (each.split(size) for each in (self.hidden, self.target, self.excluded))
        return zip(*parts, strict=True)

    def _exhaustive(
        self, hidden: Tensor, target: Tensor, weight: Tensor, exclude: Tensor | None = None
    ) -> Tensor:
        table = Table(weight, self.offsets[: len(weight)], transform=self.head._transform)
        table.retired = None if self.retired is None else self.retired[: len(weight)]
        return full_loss(
            hidden,
            table,
            target,
            loss=self.exact_loss,
            exclude=exclude,
            ignore_index=self.head.ignore_index,
            reduction="sum",
            backend=self.head.backend,
        )

    def _exact_gradient(self) -> Tensor:
        grads: list[Tensor] = []
        for hidden, target, excluded in self._blocks():
            with without_autocast(hidden.device):
                loss = self._exhaustive(hidden, target, self.weight, self._as_option(excluded))
                grads += torch.autograd.grad(loss, hidden)
        return widen(torch.cat(grads))

    @torch.no_grad()
    def missed(self, sampler: Sampler) -> float:
        """Once such a class is drawn it outweighs all else, and so counts for too little."""
        table = Table(self.weight, transform=self.head._transform)
        log_q, missed, total = sampler.log_q(table.row_classes()), 0.0, 0.0
        for hidden, target, excluded in self._blocks():
            with without_autocast(hidden.device):
                scores = self.head.loss.link(table.all_scores(hidden, self.offsets))
            if self.retired is not None:
                scores = scores.masked_fill(self.retired, -torch.inf)
            log_p = without_excluded(scores, excluded).log_softmax(1)
            log_p = without_excluded(log_p, target.view(len(target), -1))
            chances = log_p.exp()
            missed += float(chances.where(log_p > log_q, 0).sum())
            total += float(chances.sum())
        return missed / total if total else 0.0

    def hard_trial(self, base: Sampler, draws: int, generator: torch.Generator) -> Trial | None:
        """None if the loss cannot be screened."""
        return None if obstacle(self.loss) else self.trial(HardNegatives(base), draws, generator)

    def _table(self, weight: Tensor, bias: Tensor | None) -> Table:
        table = Table(weight, bias, self.head.sparse, self.head._transform)
        table.retired = self.retired
        return table

    def exact_seconds(self) -> float:
        width = max(1, min(len(self.weight), 4 * MAX_SCORES // len(self.hidden)))
        weight = self.weight[:width].detach().requires_grad_()
        is_padding = self.target == self.head.ignore_index
        target = torch.where(is_padding, self.target, self.target % width)

        def step() -> Tensor:
            loss = self._exhaustive(self.hidden, target, weight)
            return torch.autograd.grad(loss, (self.hidden, weight))[0]

        return min(_timed(step, weight.device)[1] for _ in range(3)) * len(self.weight) / width

    def trial(self, sampler: Sampler, draws: int, generator: torch.Generator) -> Trial:
        head, bias = self.head, None
        sampler.eval().training = isinstance(sampler, HardNegatives)  # its refresh is in the time
        if self.loss.omits_log_q:  # the same model has other raw scores under another Q
            classes = torch.arange(head.num_classes, device=self.weight.device)
            bias = self.offsets - self.loss.correction(sampler.log_q(classes))
        elif head.bias is not None:
            bias = head.bias
        weight = self.weight.detach().requires_grad_()
        bias = None if bias is None else bias.detach().requires_grad_()
        leaves = [leaf for leaf in (self.hidden, weight, bias) if leaf is not None]
        table = self._table(weight, bias)
        for_sampler = head._targets_for_sampler(self.target, sampler)

        def step() -> Tensor:
            drawn = sampler(for_sampler, hidden=self.hidden, generator=generator)
            loss = sampled_loss(
                self.hidden,
                table,
                self.target,
                drawn,
                loss=head._loss_on(drawn) if self.loss is head.loss else self.loss,
                exclude=self._as_option(self.excluded),
                log_z=head._learned_log_z(self.hidden, table),
                ignore_index=head.ignore_index,
                reduction="sum",
                backend=head.backend,
            )
            return torch.autograd.grad(loss, leaves)[0]

        mean, spread, seconds = torch.zeros_like(self.exact), 0.0, math.inf
        for count in range(1, draws + 1):  # Welford's running variance
            grad, elapsed = _timed(step, weight.device)
            change = grad - mean
            mean += change / count
            spread += float((change * (grad - mean)).sum())
            seconds = min(seconds, elapsed)
        error, noise = _errors(mean, spread, draws, self.exact)
        is_in_batch = isinstance(sampler, InBatch)  # whose own number is only a placeholder
        size = max(1, len(self.target) - 1) if is_in_batch else sampler.num_samples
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
