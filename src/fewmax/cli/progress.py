"""Show training as it goes: a bar on a terminal, and plain lines in a log."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from fewmax import lm, vectors
from fewmax.cli.output import describe_log_z, note

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BETWEEN_LOG_LINES = 15


def _new_bar() -> "Progress | None":
    """None for a log, which then need not wait for rich to load."""
    if not sys.stderr.isatty():
        return None
    from rich import progress
    from rich.console import Console

    if not (console := Console(stderr=True)).is_interactive:
        return None
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    )
    bar.add_task("reading the text", total=None)
    return bar


class _Display:
    def __init__(self) -> None:
        self._bar, self._last_line = _new_bar(), time.monotonic()

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()

    def _show_status(self, done: float, status: str, *, is_news: bool) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], total=1, completed=done, description=status)
        elif is_news or time.monotonic() - self._last_line > SECONDS_BETWEEN_LOG_LINES:
            self._last_line = time.monotonic()
            note(status)

    def _show_preparing(self) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], total=1, description="preparing the kernels")


def _status(epoch: int, epochs: int | None, done: float, speed: float, seconds_left: float) -> str:
    left = timedelta(seconds=round(seconds_left))
    return f"epoch {epoch}/{epochs}  {done:.0%}  {speed:,.0f} tokens/s  {left} left"


class LanguageModelDisplay(_Display):
    """The `report` of `lm.train`. It keeps the `start` and the `best` epoch."""

    start: lm.Start
    best: lm.Epoch

    def __call__(self, event: lm.Start | lm.Progress | lm.Epoch) -> None:
        match event:
            case lm.Start():
                self._show_start(event)
            case lm.Progress() if event.step > 1:  # the first step's time is compilation
                done, epochs = event.step / self.start.steps, self.start.settings.epochs
                status = _status(
                    event.epoch, epochs, done, event.tokens_per_second, event.seconds_left
                )
                self._show_status(done, status, is_news=event.step == 10)
            case lm.Epoch():
                self._show_epoch(event)

    def _show_start(self, start: lm.Start) -> None:
        self.start, settings = start, start.settings
        samples = f", k = {min(settings.samples, start.vocabulary_size):,}"
        note(
            f"{start.train_tokens:,} training and {start.valid_tokens:,} validation tokens "
            f"({start.valid_unknown / start.valid_tokens:.1%} unknown); "
            f"vocabulary {start.vocabulary_size:,} "
            f"(tokenizer {settings.tokenizer}, min-count {settings.min_count})\n"
            f"loss {settings.loss}{samples if settings.loss != 'softmax' else ''}; "
            f"{settings.epochs} epochs, {start.steps:,} steps, on {start.device}; "
            f"the unigram model's perplexity is {start.unigram_perplexity:,.1f}"
        )
        self._show_preparing()

    def _show_epoch(self, epoch: lm.Epoch) -> None:
        if epoch.is_best:
            self.best = epoch
        note(
            f"epoch {epoch.epoch}: validation perplexity {epoch.validation.perplexity:,.2f}, "
            f"log Z {describe_log_z(epoch.validation)}, {epoch.tokens_per_second:,.0f} tokens/s"
        )


class VectorsDisplay(_Display):
    """The `report` of `vectors.train`."""

    def __init__(self, resume: bool) -> None:
        super().__init__()
        self._resume, self._epochs, self._has_progress = resume, 0, False
        self._is_resumable = False

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if exception[0] is KeyboardInterrupt and self._is_resumable:
            note("stopped; the same command with --resume goes on from the last whole epoch")

    def __call__(self, event: vectors.Start | vectors.Progress | vectors.Epoch) -> None:
        match event:
            case vectors.Start():
                self._show_start(event)
            case vectors.Progress(epoch, done, speed, seconds_left):
                status = _status(epoch, self._epochs, done, speed, seconds_left)
                self._show_status(done, status, is_news=not self._has_progress)
                self._has_progress = True
            case vectors.Epoch(epoch, loss, _, speed):
                self._is_resumable = True
                outcome = "subsampling left no examples" if loss is None else f"loss {loss:.4f}"
                note(f"epoch {epoch}: {outcome}, {speed:,.0f} tokens/s")

    def _show_start(self, start: vectors.Start) -> None:
        settings, self._epochs = start.settings, start.settings.epochs
        note(
            f"{start.tokens:,} tokens; vocabulary {start.vocabulary_size:,} "
            f"(tokenizer {settings.tokenizer}); min-count {settings.min_count} leaves out "
            f"{start.rare_words:,} words, {start.rare_tokens / start.tokens:.1%} of the text\n"
            f"{settings.model}, loss {settings.loss}, k = {settings.samples:,}; "
            f"{settings.epochs} epochs, on {start.device}"
        )
        if start.first_epoch > 1:
            self._is_resumable = True
            note(f"resuming after epoch {start.first_epoch - 1}")
        elif self._resume:
            note("there is no checkpoint to resume from, so this starts at the beginning")
        self._show_preparing()
