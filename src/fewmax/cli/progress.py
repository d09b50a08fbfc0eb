"""Turn the events of training into notes, and into the status that `status.py` shows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Self

from fewmax import lm, vectors
from fewmax._app.activity import doing
from fewmax.cli import status
from fewmax.cli.output import describe_log_z, figure, note, paragraph, printable

NO_CHECKPOINT = "there is no checkpoint to resume from, so this starts at the beginning"
REASONS = {
    "jieba": "there is a --user-dict",
    "whitespace": "the text already has spaces around its words and punctuation",
    "words": "punctuation is attached to the words",
    "chars": "the text has no spaces between words. For Chinese words, pass --tokenizer jieba",
    "mixed": "only some lines have spaces between words. For Chinese words, pass --tokenizer jieba",
}


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """Prints one line, for the first kernel that is compiled."""
    import logging  # here, to keep `--help` fast

    log = logging.getLogger("fewmax")

    def announce(_record: object) -> bool:
        log.setLevel(logging.NOTSET)
        note("compiling the kernels, which later runs find on disk")
        return False

    log.setLevel(logging.INFO)
    log.addFilter(announce)
    try:
        yield
    finally:
        log.setLevel(logging.NOTSET)
        log.removeFilter(announce)


def _wrap_on_a_terminal(message: str) -> None:
    """A terminal would break a long line inside a word. A log keeps it whole."""
    for line in message.splitlines():
        (paragraph if status.is_on_a_terminal() else note)(line)


class _Display:
    """What the displays of training share. Use one as a context manager, around the run."""

    _note = staticmethod(_wrap_on_a_terminal)

    def __init__(self, tokenizer: str, resume: bool = False) -> None:
        self._is_automatic, self._resume = tokenizer == "auto", resume
        self._resumes_from = ""  # once there is something to resume

    def __enter__(self) -> Self:
        self._contexts = ExitStack()
        self._activity = self._contexts.enter_context(doing(""))
        return self

    def __exit__(self, *exception: object) -> None:
        self._contexts.close()
        if exception[0] in (KeyboardInterrupt, SystemExit) and self._resumes_from:
            note(f"stopped; the same command with --resume goes on from {self._resumes_from}")

    def _show_status(
        self, place: str, progress: lm.Progress | vectors.Progress, *, force: bool
    ) -> None:
        left = timedelta(seconds=round(min(progress.seconds_left, 1e12)))
        self._activity.what, self._activity.fraction = place, lambda: progress.done
        self._activity.detail = f"{progress.tokens_per_second:,.0f} tokens/s  {left} left"
        if force:
            status.show_now()

    def _show_stage(self, what: str) -> None:
        self._activity.what, self._activity.fraction, self._activity.detail = what, lambda: None, ""

    def _show_starting(self) -> None:
        self._show_stage("starting to train")
        if not status.is_on_a_terminal():  # there, every command announces it
            self._contexts.enter_context(announcing_compilation())

    def _show_tokenizer(self, chosen: str) -> None:
        if self._is_automatic:
            self._note(f"chose the tokenizer {chosen}, because {REASONS[chosen]}")

    def _show_text(self, start: lm.Start) -> None:
        settings = start.settings
        self._show_tokenizer(settings.tokenizer)
        self._note(
            f"{start.train_tokens:,} training and {start.valid_tokens:,} validation tokens "
            f"({start.valid_unknown / start.valid_tokens:.1%} unknown); "
            f"vocabulary {start.vocabulary_size:,} "
            f"(tokenizer {settings.tokenizer}, min-count {settings.min_count})"
        )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _describe_loss(start: lm.Start) -> str:
    loss, k = start.settings.loss, min(start.settings.samples, start.vocabulary_size)
    return f"loss {loss}" + ("" if loss == "softmax" else f", k = {k:,}")


class LanguageModelDisplay(_Display):
    """The `report` of `lm.train`. It keeps the `start` and the `best` epoch."""

    start: lm.Start
    best: lm.Epoch

    def __init__(self, tokenizer: str, resume: bool = False, out: Path | None = None) -> None:
        super().__init__(tokenizer, resume)
        self._out, self._has_trained = out, False

    def __call__(self, event: lm.Start | lm.Progress | lm.Epoch) -> None:
        match event:
            case lm.Start():
                self._show_start(event)
            case lm.Progress():
                if self._has_trained:  # the first step's time is compilation
                    place = f"epoch {event.epoch}/{self.start.settings.epochs}"
                    self._show_status(place, event, force=event.step == self.start.step + 10)
                elif self._out:
                    self._resumes_from = f"the checkpoint in {printable(str(self._out))}"
                self._has_trained = True
            case lm.Epoch():
                self._show_epoch(event)

    def _show_start(self, start: lm.Start) -> None:
        self.start, ranks = start, f" in {start.ranks} ranks" if start.ranks > 1 else ""
        self._show_text(start)
        self._note(
            f"{start.settings.model}, {_describe_loss(start)}; "
            f"{_count(start.settings.epochs or 0, 'epoch')}, {_count(start.steps, 'step')}, "
            f"on {start.device}{ranks}; "
            f"the unigram model's perplexity is {start.unigram_perplexity:,.1f}"
        )
        if start.best:
            self.best = start.best
        if start.best and start.best.is_last:
            note("this run has already finished")
        elif start.step:
            note(f"resuming after step {start.step:,}")
        elif self._resume:
            note(NO_CHECKPOINT)
        self._show_starting()

    def _show_epoch(self, epoch: lm.Epoch) -> None:
        if epoch.is_best:
            self.best = epoch
        speed = f", {epoch.tokens_per_second:,.0f} tokens/s" if epoch.tokens_per_second else ""
        note(
            f"epoch {epoch.epoch}: validation perplexity {epoch.validation.perplexity:,.2f}, "
            f"log Z {describe_log_z(epoch.validation)}{speed}"
        )
        if epoch.is_last and epoch.epoch != self.start.settings.epochs:
            note(f"stopping early: no epoch since {self.best.epoch} has been better")


class ComparisonDisplay(_Display):
    """The `report` of `lm.compare`."""

    _note = staticmethod(paragraph)

    def __init__(
        self, settings: lm.Settings, losses: list[str], samples: list[int], seconds: float | None
    ) -> None:
        super().__init__(settings.tokenizer)
        self._losses, self._samples, self._seconds = losses, samples, seconds
        self._epochs, self._run, self._begun, self._runs = settings.epochs, "", 0, 0

    def __call__(self, event: lm.Start | lm.Progress | lm.Outcome) -> None:
        match event:
            case lm.Start():
                if not self._begun:
                    self._show_plan(event)
                self._begun += 1
                loss = _describe_loss(event).removeprefix("loss ")
                self._run = f"{self._begun}/{self._runs} {loss}"
                self._show_stage(self._run)
            case lm.Progress():
                self._show_status(self._run, event, force=False)
            case lm.Outcome(corrected=True, validation=result):
                outcome = f"perplexity {figure(result.perplexity, 1, 10)}" if result else "diverged"
                note(f"{self._run}: {outcome}")
                self._show_stage("")

    def _show_plan(self, start: lm.Start) -> None:
        from fewmax.lm.training.comparison import DEFAULT_SECONDS, plan_runs

        self._show_text(start)
        runs = plan_runs(start.settings, self._losses, self._samples, start.vocabulary_size)
        self._runs, seconds = len(runs), self._seconds or DEFAULT_SECONDS
        budget = _count(self._epochs, "epoch") if self._epochs else f"{seconds:g} s"
        note(f"{_count(self._runs, 'run')} of {budget}, and the time to evaluate them")


class VectorsDisplay(_Display):
    """The `report` of `vectors.train`."""

    _epochs, _has_progress, had_finished = 0, False, False

    def __call__(self, event: vectors.Start | vectors.Progress | vectors.Epoch) -> None:
        match event:
            case vectors.Start():
                self._show_start(event)
            case vectors.Progress():
                place = f"epoch {event.epoch}/{self._epochs}"
                self._show_status(place, event, force=not self._has_progress)
                self._has_progress = True
            case vectors.Epoch(epoch=epoch, loss=loss, tokens_per_second=speed):
                self._resumes_from = "the last whole epoch"
                outcome = "subsampling left no examples" if loss is None else f"loss {loss:.4f}"
                note(f"epoch {epoch}: {outcome}, {speed:,.0f} tokens/s")

    def _show_start(self, start: vectors.Start) -> None:
        settings, self._epochs = start.settings, start.settings.epochs
        if start.threads == 0:
            self.had_finished = True
            note("this run has already finished; to train its vectors further, pass them to --init")
            return
        self._show_tokenizer(settings.tokenizer)
        subwords = f" with ngrams {settings.ngrams}" if settings.ngrams else ""
        where = _count(start.threads, "thread") if start.device == "cpu" else start.device
        rare = start.rare_tokens / start.train_tokens
        cap = "" if settings.max_vocab is None else f" with max-vocab {settings.max_vocab:,}"
        self._note(
            f"{start.train_tokens:,} tokens; vocabulary {start.vocabulary_size:,} "
            f"(tokenizer {settings.tokenizer}); min-count {settings.min_count}{cap} leaves out "
            f"{start.rare_words:,} words, {rare:.1%} of the text\n"
            f"{settings.model}{subwords}, loss {settings.loss}, k = {settings.samples:,}; "
            f"{_count(settings.epochs, 'epoch')}, on {where}"
        )
        if start.old_words:
            note(
                f"starting from {start.old_words:,} vectors of {settings.dim} numbers, "
                f"and adding {_count(start.new_words, 'word')}"
            )
        if start.epoch:
            self._resumes_from = "the last whole epoch"
            note(f"resuming after epoch {start.epoch}")
        elif self._resume:
            note(NO_CHECKPOINT)
        self._show_starting()
