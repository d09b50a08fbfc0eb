"""The epoch loop of word vectors, with checkpoints and a check for divergence."""

import dataclasses
import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Protocol

import numpy as np

from fewmax._app.arrays import all_finite
from fewmax._errors import InputError, option
from fewmax.vectors.formats.checkpoint import Checkpoint
from fewmax.vectors.results import Epoch, Progress, Start
from fewmax.vectors.search import Floats
from fewmax.vectors.training.output import Output
from fewmax.vectors.training.schedule import Schedule, Totals
from fewmax.vectors.training.warm_start import WarmStart

Report = Callable[[Start | Progress | Epoch], object]

# The norm of an initial input vector, and of a subword model's row. Outputs start at zero.
INITIAL_NORM, INITIAL_SUBWORD_NORM = 0.45, 0.1
INITIAL_ROWS_AT_ONCE = 1024
# Even a rate that is far too high to be useful stays below this multiple of the untrained loss.
DIVERGED_LOSS_RATIO = 10


class Trainer(Protocol):
    """What the loop needs of a device."""

    device: str
    threads: int

    def tables(self) -> tuple[Floats, Floats]:
        """The input and output tables on the host, with padded rows. An epoch updates them."""

    def prepare(self) -> None:
        """Take up the values that the caller has put in the tables."""

    def epoch(self, schedule: Schedule) -> Generator[Totals, None, None]:
        """Train for an epoch, and yield the running totals often."""


class EpochLoop:
    """`state` describes the run as it starts, and its tables are those of the trainer."""

    def __init__(
        self, trainer: Trainer, state: Checkpoint, tokens: int, out: Output | None, report: Report
    ) -> None:
        self._trainer, self._state, self._settings, self._out = trainer, state, state.settings, out
        self._tokens, self._report, self._saved_epoch = tokens, report, state.epoch
        self._ended: tuple[Epoch, Callable[[], None] | None] | None = None

    def restore(self, saved: Checkpoint) -> None:
        (inputs, outputs), dim = self._trainer.tables(), self._settings.dim
        inputs[:, :dim], outputs[:, :dim] = saved.inputs, saved.outputs
        self._trainer.prepare()

    def initialise(self, warm_start: WarmStart | None) -> None:
        (inputs, outputs), settings = self._trainer.tables(), self._settings
        random = np.random.default_rng(settings.seed)
        norm = INITIAL_SUBWORD_NORM if settings.ngrams else INITIAL_NORM
        width = norm * math.sqrt(12 / settings.dim)
        for start in range(0, len(inputs), INITIAL_ROWS_AT_ONCE):
            rows = inputs[start : start + INITIAL_ROWS_AT_ONCE, : settings.dim]
            rows[:] = (random.random(rows.shape, np.float32) - 0.5) * width
        if warm_start:
            warm_start.fill(inputs, outputs)
        self._trainer.prepare()
        if warm_start and warm_start.lacks_outputs:
            # Untrained outputs would pull the old vectors apart. So a first pass learns them, and
            # then the old vectors are put back.
            self._epoch(0, time.perf_counter())
            warm_start.fill(inputs, outputs)
            self._trainer.prepare()

    def run(self) -> Checkpoint:
        """Run the remaining epochs."""
        settings, began, examples = self._settings, time.perf_counter(), 0
        try:
            for epoch in range(self._state.epoch + 1, settings.epochs + 1):
                totals, speed = self._epoch(epoch, began)
                examples += totals.examples
                if not all(map(all_finite, self._trainer.tables())):
                    raise self._diverged(epoch, "the vectors hold NaN or infinity")
                loss = totals.loss / totals.examples if totals.examples else None
                commit = None
                if self._out and epoch < settings.epochs and (examples or self._saved_epoch):
                    commit = self._out.write_checkpoint(self._after(epoch))
                event = Epoch(
                    epoch=epoch, loss=loss, examples=totals.examples, tokens_per_second=speed
                )
                self._ended = event, commit
        finally:
            self._close_last_epoch()
        if not examples and not self._state.epoch:
            raise InputError(
                "subsampling left no two words of a line, so nothing was learned; "
                f"give more text, or pass {option('subsample', 0)}"
            )
        return self._after(settings.epochs)

    def _after(self, epoch: int) -> Checkpoint:
        return dataclasses.replace(self._state, epoch=epoch)

    def _epoch(self, epoch: int, run_began: float) -> tuple[Totals, float]:
        settings, began = self._settings, time.perf_counter()
        limit = DIVERGED_LOSS_RATIO * (1 + settings.samples) * math.log(2)
        with closing(self._trainer.epoch(Schedule.of_epoch(epoch, settings))) as running_totals:
            for totals in running_totals:
                self._close_last_epoch()
                if not totals.loss <= limit * totals.examples:
                    loss = totals.loss / max(1, totals.examples)
                    raise self._diverged(epoch, f"the loss is {loss:.3g}")
                now, done = time.perf_counter(), epoch - 1 + min(1, totals.done)
                speed = totals.done * self._tokens / (now - began)
                if totals.done:
                    pace = (now - run_began) / (done - min(epoch - 1, self._state.epoch))
                    progress = Progress(
                        epoch=epoch,
                        done=max(0, done) / settings.epochs,
                        tokens_per_second=speed,
                        seconds_left=pace * (settings.epochs - done),
                    )
                    self._report(progress)
        return totals, speed

    def _close_last_epoch(self) -> None:
        """Commit the last epoch's checkpoint and report it, while the next epoch runs."""
        if self._ended:
            (event, commit), self._ended = self._ended, None
            if commit:
                commit()
                self._saved_epoch = event.epoch
            self._report(event)

    def _diverged(self, epoch: int, symptom: str) -> InputError:
        kept = ""
        if self._out and self._saved_epoch:
            kept = f" Epoch {self._saved_epoch} is still in {self._out.checkpoint}."
        return InputError(
            f"training diverged in epoch {epoch}: {symptom}. "
            f"Use a {option('learning_rate')} below {self._settings.learning_rate:g}.{kept}"
        )
