"""The epoch loop: validation, the best model, checkpoints and early stopping."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fewmax._app.arrays import Arrays, all_finite
from fewmax._app.signals import DeferredSignals
from fewmax._errors import InputError, option
from fewmax.lm.results import Epoch, Progress, Start
from fewmax.lm.scoring.streams import ScoredPart, score_stream, summarize
from fewmax.lm.storage import folder as model_files
from fewmax.lm.storage.metrics import Metrics
from fewmax.lm.training.monitor import Diverged, Monitor, validation_diverged
from fewmax.lm.training.trainer import Trainer

Report = Callable[[Start | Progress | Epoch], object]

STEPS_BETWEEN_METRICS = 100


@dataclasses.dataclass(kw_only=True)
class Run:
    """Until an epoch has been validated, saves go to `first_folder`, with the latest weights.

    That is `folder` itself, unless an older model is there.
    """

    trainer: Trainer
    record: model_files.Record
    best_weights: Arrays | None
    folder: Path | None
    first_folder: Path | None
    checkpoint_seconds: float
    report: Report

    def __post_init__(self) -> None:
        self._job, self._start = self.trainer.job, self.trainer.describe(self.record)
        self._metrics = Metrics(self._place if self._job.is_first else None, self.record)
        self._signals = DeferredSignals(enabled=self.folder is not None)
        self._monitor, self._last_save = Monitor(self.trainer), time.monotonic()

    @property
    def _place(self) -> Path | None:
        return self.folder if self.record.best else self.first_folder

    def finish(self) -> None:
        """Train to the end, and leave the network with the weights of its best epoch."""
        self.report(self._start)
        if not self.record.finished:
            figures = dataclasses.asdict(self._start)
            del figures["best"]
            self._metrics.add("start", **figures)
            if self._place and (self.record.step or self._place == self.folder):
                self._metrics.open(self._place)
        try:
            with self._signals:
                while not self.record.finished:
                    self._train(self.record.epoch + 1)
                    self._validate(self.record.epoch + 1)
        except Diverged as symptom:
            is_kept = self.folder and self.record.best
            raise InputError(
                f"training diverged at step {self._monitor.step}: {symptom}. "
                f"Use a {option('learning_rate')} below {self.trainer.settings.learning_rate:g}."
                + (f" The best model so far is still in {self.folder}." if is_kept else "")
            ) from None
        assert self.best_weights is not None
        self.trainer.network.load_arrays(self.best_weights)

    def _train(self, epoch: int) -> None:
        trainer, recent_losses = self.trainer, []
        if trainer.step == epoch * trainer.steps_in_an_epoch:  # it was stopped while validating
            return
        for progress in self._monitor.watch(trainer.epoch()):
            recent_losses.append(progress.loss)
            if progress.step % STEPS_BETWEEN_METRICS == 0:
                loss, speed = statistics.fmean(recent_losses), progress.tokens_per_second
                self._metrics.add(
                    "steps", epoch=epoch, step=progress.step, loss=loss, tokens_per_second=speed
                )
                recent_losses.clear()
            self.report(progress)
            if progress.step == trainer.step:
                self._save_or_stop()

    def _validate(self, epoch: int) -> None:
        network, record, began = self.trainer.network, self.record, time.perf_counter()
        local = summarize(self._validation_parts(), self.trainer.corpus.vocabulary.unknown_id)
        validation = self._job.once(lambda: local)  # the first rank's, so that all decide alike
        if validation_diverged(validation, self._start):
            raise Diverged(f"the validation perplexity is {validation.perplexity:.3g}")
        if is_best := record.best is None or validation.perplexity < record.best.perplexity:
            network.log_z_mean.fill_(validation.log_z_mean)
            self.best_weights = network.arrays()  # this frees the old copy before a new one is made
            if epoch < self.trainer.epochs:
                self.best_weights = {key: array.copy() for key, array in self.best_weights.items()}
            record = dataclasses.replace(record, best=validation, best_epoch=epoch)
        is_out_of_patience = 0 < (self.trainer.settings.patience or 0) <= epoch - record.best_epoch
        is_last = is_out_of_patience or epoch >= self.trainer.epochs
        self.record = dataclasses.replace(record, epoch=epoch, finished=is_last)
        event = Epoch(
            epoch=epoch,
            validation=validation,
            tokens_per_second=self._monitor.speed(),
            is_best=is_best,
            is_last=is_last,
        )
        figures = dataclasses.asdict(event)
        self._metrics.add("epoch", step=self.trainer.step, **figures.pop("validation"), **figures)
        self._save(self.best_weights if is_best else None)
        self.report(event)
        self._monitor.validation_seconds = time.perf_counter() - began

    def _validation_parts(self) -> Iterator[ScoredPart]:
        for part in score_stream(self.trainer.network.eval(), self.trainer.corpus.valid, self._job):
            yield part
            self._save_or_stop()

    def _save_or_stop(self) -> None:
        """Between steps: save if it is time, or if any rank has had a signal to stop."""
        is_due = time.monotonic() - self._last_save >= self.checkpoint_seconds
        reasons = self._job.concatenate(torch.tensor([[is_due, self._signals.pending or 0]]))
        is_due, stop_signal = reasons.amax(0).tolist()
        is_worth_saving = self.trainer.step > self.record.step and not self._monitor.high_losses
        if self.folder and (is_due or stop_signal) and is_worth_saving:
            self._save(None if self.record.best else self.trainer.network.arrays())
        if stop_signal:
            self._signals.pending = stop_signal
            self._signals.deliver()

    def _save(self, weights: Arrays | None) -> None:
        if (place := self._place) is None:
            return
        trainer = self.trainer
        checkpoint = None if self.record.finished else trainer.checkpoint()
        if not all(map(all_finite, (checkpoint or weights or {}).values())):
            raise Diverged("the weights hold NaN or infinity")
        self.record = dataclasses.replace(self.record, step=trainer.step)
        description = model_files.Description(
            settings=trainer.settings, vocabulary=trainer.corpus.vocabulary, record=self.record
        )
        self._job.once(lambda: model_files.write(place, description, weights, checkpoint))
        self._last_save = time.monotonic()
        self._metrics.open(place)
