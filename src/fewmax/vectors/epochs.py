"""The epoch loop of word vectors, with checkpoints and a check for divergence."""

import dataclasses
import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from fewmax._app.arrays import all_finite
from fewmax._errors import InputError, option
from fewmax.vectors.checkpoint import Checkpoint
from fewmax.vectors.further import Further
from fewmax.vectors.output import Output
from fewmax.vectors.results import Epoch, Progress, Start
from fewmax.vectors.schedule import Schedule, Totals
from fewmax.vectors.training.cpu.trainer import CpuTrainer

if TYPE_CHECKING:
    from fewmax.vectors.training.gpu.trainer import GpuTrainer

Report = Callable[[Start | Progress | Epoch], object]

# The norm of an initial input vector, and of a subword model's row. Outputs start at zero.
INITIAL_NORM, INITIAL_SUBWORD_NORM = 0.45, 0.1
INITIAL_ROWS_AT_ONCE = 1024
# Even a rate that is far too high to be useful stays below this multiple of the untrained loss.
DIVERGED_LOSS_RATIO = 10


class Run:
    """`state` describes the run, and its tables are the trainer's own."""

    def __init__(
        self,
        trainer: "CpuTrainer | GpuTrainer",
        state: Checkpoint,
        tokens: int,
        out: Output | None,
        report: Report,
    ) -> None:
        self._trainer, self._state, self._settings, self._out = trainer, state, state.settings, out
        self._tokens, self._report = tokens, report
        self._first_epoch, self._saved_epoch = 1, 0
        self._ended: tuple[Epoch, Callable[[], None] | None] | None = None

    def resume(self, saved: Checkpoint) -> None:
        (inputs, outputs), dim = self._trainer.tables(), self._settings.dim
        inputs[:, :dim], outputs[:, :dim] = saved.inputs, saved.outputs
        self._first_epoch, self._saved_epoch = saved.epoch + 1, saved.epoch
        self._trainer.prepare()

    def begin(self, further: Further | None) -> None:
        (inputs, outputs), settings = self._trainer.tables(), self._settings
        random = np.random.default_rng(settings.seed)
        norm = INITIAL_SUBWORD_NORM if settings.ngrams else INITIAL_NORM
        for start in range(0, len(inputs), INITIAL_ROWS_AT_ONCE):
            rows = inputs[start : start + INITIAL_ROWS_AT_ONCE, : settings.dim]
            rows[:] = (random.random(rows.shape, np.float32) - 0.5) * (
                norm * math.sqrt(12 / settings.dim)
            )
        if further:
            further.fill(inputs, outputs)
        self._trainer.prepare()
        if further and further.lacks_outputs:
            # Untrained outputs would pull the old vectors apart. So a first pass learns them, and
            # then the old vectors are put back.
            self._epoch(0, time.perf_counter())
            further.fill(inputs, outputs)
            self._trainer.prepare()

    def finish(self) -> Checkpoint:
        """Run the remaining epochs."""
        settings, began, examples = self._settings, time.perf_counter(), 0
        try:
            for epoch in range(self._first_epoch, settings.epochs + 1):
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
        if not examples and self._first_epoch == 1:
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
                    raise self._diverged(
                        epoch, f"the loss is {totals.loss / max(1, totals.examples):.3g}"
                    )
                now, done = time.perf_counter(), epoch - 1 + min(1, totals.done)
                speed = totals.done * self._tokens / (now - began)
                if totals.done and not epoch:
                    left = (now - began) * ((settings.epochs + 1) / totals.done - 1)
                    self._report(
                        Progress(epoch=0, done=0, tokens_per_second=speed, seconds_left=left)
                    )
                elif totals.done:
                    pace = (now - run_began) / (done + 1 - self._first_epoch)
                    self._report(
                        Progress(
                            epoch=epoch,
                            done=done / settings.epochs,
                            tokens_per_second=speed,
                            seconds_left=pace * (settings.epochs - done),
                        )
                    )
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
