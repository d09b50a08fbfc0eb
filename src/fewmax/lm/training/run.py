"""The epoch loop: validation, the best model, checkpoints and early stopping."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fewmax._app.arrays import Arrays, all_finite
from fewmax._app.signals import DeferredSignals
from fewmax._errors import InputError, option
from fewmax.lm.results import Epoch, Progress, Start
from fewmax.lm.scoring.inference import Scored, score_stream, summarize
from fewmax.lm.storage import folder as model_files
from fewmax.lm.storage.metrics import Metrics
from fewmax.lm.training.monitor import Clock, DivergenceDetector, read_losses, validation_diverged
from fewmax.lm.training.trainer import Trainer

Report = Callable[[Start | Progress | Epoch], object]

STEPS_BETWEEN_METRICS = 100


@dataclasses.dataclass
class Run:
    """Until an epoch has been validated, saves go to `first_folder`, with the latest weights.

    That is `folder` itself, unless an older model is there.
    """

    trainer: Trainer
    start: Start
    record: model_files.Record
    best_weights: Arrays | None
    folder: Path | None
    first_folder: Path | None
    seconds_between_checkpoints: float
    report: Report

    def __post_init__(self) -> None:
        self._has_saved, self._job = self.record.step > 0, self.trainer.job
        own_folder = self._place if self._job.is_first else None
        self._metrics = Metrics(own_folder, self.record if self._has_saved else None)
        self._signals = DeferredSignals(enabled=self.folder is not None)
        self._detector = DivergenceDetector(self.start.vocabulary_size)
        self._clock = Clock(self.trainer)
        self._last_save = time.monotonic()

    @property
    def _place(self) -> Path | None:
        return self.folder if self.record.best else self.first_folder

    def finish(self) -> None:
        """Train to the end, and leave the network with the weights of its best epoch."""
        if not self.record.finished:
            figures = dataclasses.asdict(self.start)
            del figures["best"]
            self._metrics.add("start", **figures)
            if self._place and (self._has_saved or self._place == self.folder):
                self._metrics.open(self._place)
        with self._signals:
            while not self.record.finished:
                self._train(self.record.epoch + 1)
                self._validate(self.record.epoch + 1)
        assert self.best_weights is not None
        self.trainer.network.load_arrays(self.best_weights)

    def _train(self, epoch: int) -> None:
        trainer, clock, recent = self.trainer, self._clock, []
        if trainer.step == epoch * trainer.steps_in_an_epoch:  # it was stopped while validating
            return
        for steps in read_losses(trainer.epoch(), self._job):
            for loss, tokens in steps:
                clock.count_step(tokens)
                if self._detector.has_diverged(loss):
                    raise self._diverged(f"the loss is {loss:.3g}")
                recent.append(loss)
                if clock.step % STEPS_BETWEEN_METRICS == 0:
                    figures = {"loss": statistics.fmean(recent), "tokens_per_second": clock.speed()}
                    self._metrics.add("steps", epoch=epoch, step=clock.step, **figures)
                    recent.clear()
                self.report(
                    Progress(
                        epoch=epoch,
                        step=clock.step,
                        done=clock.step / trainer.steps,
                        loss=loss,
                        tokens_per_second=clock.speed(),
                        seconds_left=clock.seconds_left(epoch),
                    )
                )
            self._save_or_stop()

    def _validate(self, epoch: int) -> None:
        network, record = self.trainer.network, self.record
        own = summarize(self._validation_parts(), self.trainer.corpus.vocabulary.unknown_id)
        validation = self._job.once(lambda: own)  # the first rank's, so that all decide alike
        if validation_diverged(validation, self.start):
            raise self._diverged(f"the validation perplexity is {validation.perplexity:.3g}")
        if is_best := record.best is None or validation.perplexity < record.best.perplexity:
            network.log_z_mean.fill_(validation.log_z_mean)
            self.best_weights = network.arrays()  # this frees the old copy before a new one is made
            if epoch < self.trainer.epochs:
                self.best_weights = {name: each.copy() for name, each in self.best_weights.items()}
            record = dataclasses.replace(record, best=validation, best_epoch=epoch)
        is_out_of_patience = 0 < (self.start.settings.patience or 0) <= epoch - record.best_epoch
        is_last = is_out_of_patience or epoch >= self.trainer.epochs
        self.record = dataclasses.replace(record, epoch=epoch, finished=is_last)
        event = Epoch(
            epoch=epoch,
            validation=validation,
            tokens_per_second=self._clock.speed(),
            is_best=is_best,
            is_last=is_last,
        )
        figures = dataclasses.asdict(event)
        self._metrics.add("epoch", step=self.trainer.step, **figures.pop("validation"), **figures)
        self._save(self.best_weights if is_best else None)
        self.report(event)
        self._clock.end_epoch()

    def _validation_parts(self) -> Iterator[Scored]:
        for part in score_stream(self.trainer.network.eval(), self.trainer.corpus.valid, self._job):
            yield part
            self._save_or_stop()

    def _save_or_stop(self) -> None:
        """Between steps: save if it is time, or if the run is told to stop."""
        is_due = time.monotonic() - self._last_save >= self.seconds_between_checkpoints
        reasons = self._job.concatenate(torch.tensor([[is_due, self._signals.pending or 0]]))
        is_due, stop = reasons.amax(0).tolist()
        is_wanted = self.folder and (is_due or stop)
        if is_wanted and self.trainer.step > self.record.step and not self._detector.is_suspect:
            self._save(None if self.record.best else self.trainer.network.arrays())
            self._clock.lap()
        if stop:
            self._signals.pending = stop
            self._signals.deliver()

    def _save(self, weights: Arrays | None) -> None:
        if (place := self._place) is None:
            return
        checkpoint = None if self.record.finished else self.trainer.checkpoint()
        if not all(map(all_finite, (checkpoint or weights or {}).values())):
            raise self._diverged("the weights hold NaN or infinity")
        self.record = dataclasses.replace(self.record, step=self.trainer.step)
        description = model_files.Description(
            self.start.settings, self.trainer.corpus.vocabulary, self.record
        )
        self._job.once(
            functools.partial(model_files.write, place, description, weights, checkpoint)
        )
        self._has_saved, self._last_save = True, time.monotonic()
        self._metrics.open(place)

    def _diverged(self, symptom: str) -> InputError:
        kept = (
            f" The best model so far is still in {self.folder}."
            if self.folder and self.record.best
            else ""
        )
        return InputError(
            f"training diverged at step {self._clock.step}: {symptom}. "
            f"Use a {option('learning_rate')} below {self.start.settings.learning_rate:g}.{kept}"
        )
