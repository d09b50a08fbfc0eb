"""Watch a trainer's steps: their losses, their speed, and whether they diverge."""

import math
import time
from collections.abc import Iterator
from itertools import islice

import torch

from fewmax.lm.job import Job
from fewmax.lm.results import Evaluation, Progress, Start
from fewmax.lm.training.trainer import Trainer

STEPS_BETWEEN_DEVICE_READS = 16
# Every loss starts near log V, and a healthy run is never this many times above that for long.
DIVERGED_LOSS_RATIO, DIVERGED_STEPS = 30, 10
# Even a badly overfitted model is not this much worse than both uniform and unigram guesses.
DIVERGED_PERPLEXITY_RATIO = 100


class Diverged(Exception):
    """Training has diverged. The message gives the symptom."""


def validation_diverged(validation: Evaluation, start: Start) -> bool:
    guess = max(start.vocabulary_size, start.unigram_perplexity)
    return not validation.perplexity < DIVERGED_PERPLEXITY_RATIO * guess


def read_losses(
    steps: Iterator[tuple[torch.Tensor, int]], job: Job
) -> Iterator[list[tuple[float, int]]]:
    """Each step's loss and tokens. A GPU's come in groups, since each read synchronises."""
    size = 1
    while group := list(islice(steps, size)):
        losses, tokens = zip(*group, strict=True)
        counts = torch.tensor(tokens, dtype=torch.float64)
        totals, counts = job.sum(torch.stack([torch.stack(losses).cpu() * counts, counts]))
        yield list(zip((totals / counts).tolist(), counts.long().tolist(), strict=True))
        size = 1 if job.device.type == "cpu" else STEPS_BETWEEN_DEVICE_READS


class Monitor:
    """Times training steps alone. Unless `is_warm`, the first compiles kernels, and is left out.

    Attributes:
        step: the last step whose loss has been read. On a GPU the trainer may be ahead.
        high_losses: how many steps in a row have had a suspiciously high loss.
        validation_seconds: the time of one validation, which the caller sets for the forecast.
    """

    def __init__(self, trainer: Trainer, *, is_warm: bool = False) -> None:
        self.step, self.high_losses = trainer.step, 0
        self.seconds = self.validation_seconds = 0.0
        self._trainer, self._tokens = trainer, 0
        self._untimed_step = -1 if is_warm else trainer.step + 1
        self._untimed_share = trainer.step / trainer.steps
        self._loss_limit = DIVERGED_LOSS_RATIO * (1 + math.log(len(trainer.corpus.vocabulary)))

    def speed(self) -> float:
        return self._tokens / self.seconds if self._tokens else 0.0

    def watch(self, steps: Iterator[tuple[torch.Tensor, int]]) -> Iterator[Progress]:
        """Take the `steps`, and yield the event after each. Raises `Diverged`."""
        began = time.perf_counter()
        for group in read_losses(steps, self._trainer.job):
            if self.step == self._untimed_step:
                self.seconds, self._tokens = 0.0, 0
                self._untimed_share = self.step / self._trainer.steps
            self.seconds += time.perf_counter() - began
            self._tokens += sum(tokens for _, tokens in group)
            for loss, _ in group:
                self.step += 1
                self.high_losses = self.high_losses + 1 if loss > self._loss_limit else 0
                if not math.isfinite(loss) or self.high_losses >= DIVERGED_STEPS:
                    raise Diverged(f"the loss is {loss:.3g}")
                yield self._progress(loss)
            began = time.perf_counter()

    def _progress(self, loss: float) -> Progress:
        trainer = self._trainer
        done = min(1.0, trainer.fraction_done())
        epochs_done = (self.step - 1) // trainer.steps_in_an_epoch
        training = self.seconds * (1 - done) / (done - self._untimed_share)
        return Progress(
            epoch=epochs_done + 1,
            step=self.step,
            done=done,
            loss=loss,
            tokens_per_second=self.speed(),
            seconds_left=training + (trainer.epochs - epochs_done) * self.validation_seconds,
        )
