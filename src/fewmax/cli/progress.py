"""Turn the events of training into notes, and into the status that `status.py` shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from fewmax import lm, vectors
from fewmax._app.activity import Activity, doing
from fewmax.cli.output import describe_log_z, note

REASONS = {
    "jieba": "there is a --user-dict",
    "whitespace": "the text already has spaces around its words and punctuation",
    "words": "punctuation is attached to the words",
    "chars": "the text has no spaces between words. For Chinese words, pass --tokenizer jieba",
    "mixed": "only some lines have spaces between words. For Chinese words, pass --tokenizer jieba",
}


@contextmanager
def resumable() -> Iterator[Activity]:
    """The activity of a run that the user can stop and resume."""
    try:
        with doing("") as activity:
            yield activity
    except (KeyboardInterrupt, SystemExit):
        note("stopped; the same command with --resume goes on from the last checkpoint, if any")
        raise


@dataclass
class _Display:
    """A `report`. It updates `activity`, and explains the choice where `tokenizer` is auto."""

    activity: Activity
    tokenizer: str
    resume: bool = False

    def _show_progress(self, place: str, progress: lm.Progress | vectors.Progress) -> None:
        left = timedelta(seconds=round(min(progress.seconds_left, 1e12)))
        self.activity.what = f"{place}  {progress.tokens_per_second:,.0f} tokens/s  {left} left"
        self.activity.fraction = lambda: progress.done

    def _show_tokenizer(self, chosen: str) -> None:
        if self.tokenizer == "auto":
            note(f"chose the tokenizer {chosen}, because {REASONS[chosen]}")

    def _show_resumption(self, unit: str, done: int) -> None:
        self.activity.what = "starting to train"
        if done:
            note(f"resuming after {unit} {done:,}")
        elif self.resume:
            note("there is no checkpoint to resume from, so this starts at the beginning")

    def _show_text(self, start: lm.Start) -> None:
        self._show_tokenizer(start.settings.tokenizer)
        note(
            f"{start.train_tokens:,} training and {start.valid_tokens:,} validation tokens "
            f"({start.valid_unknown / start.valid_tokens:.1%} unknown); "
            f"vocabulary {start.vocabulary_size:,} "
            f"(tokenizer {start.settings.tokenizer}, min-count {start.settings.min_count})"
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

    def __call__(self, event: lm.Start | lm.Progress | lm.Epoch) -> None:
        match event:
            case lm.Start():
                self._show_start(event)
            case lm.Progress() if event.step > self.start.step + 1:  # the first one compiles
                self._show_progress(f"epoch {event.epoch}/{self.start.settings.epochs}", event)
            case lm.Epoch():
                self._show_epoch(event)

    def _show_start(self, start: lm.Start) -> None:
        self.start, ranks = start, f" in {start.ranks} ranks" if start.ranks > 1 else ""
        self._show_text(start)
        note(
            f"{start.settings.model}, {_describe_loss(start)}; "
            f"{_count(start.settings.epochs or 0, 'epoch')}, {_count(start.steps, 'step')}, "
            f"on {start.device}{ranks}; "
            f"the unigram model's perplexity is {start.unigram_perplexity:,.1f}"
        )
        if start.best:
            self.best = start.best
        if start.best and start.best.is_last:
            note("this run has already finished")
        else:
            self._show_resumption("step", start.step)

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

    _run = ""

    def __call__(self, event: lm.Start | lm.Progress | lm.Outcome) -> None:
        match event:
            case lm.Start():
                if not self._run:
                    self._show_text(event)
                self._run = _describe_loss(event)
            case lm.Progress():
                self._show_progress(self._run, event)
            case lm.Outcome(corrected=True, validation=result):
                outcome = f"perplexity {result.perplexity:,.1f}" if result else "diverged"
                note(f"{self._run}: {outcome}")


class VectorsDisplay(_Display):
    """The `report` of `vectors.train`."""

    _epochs, had_finished = 0, False

    def __call__(self, event: vectors.Start | vectors.Progress | vectors.Epoch) -> None:
        match event:
            case vectors.Start(threads=0):
                self.had_finished = True
                note("this run has already finished; to train on, pass its vectors to --init")
            case vectors.Start():
                self._show_start(event)
            case vectors.Progress():
                self._show_progress(f"epoch {event.epoch}/{self._epochs}", event)
            case vectors.Epoch(epoch=epoch, loss=loss, tokens_per_second=speed):
                outcome = "subsampling left no examples" if loss is None else f"loss {loss:.4f}"
                note(f"epoch {epoch}: {outcome}, {speed:,.0f} tokens/s")

    def _show_start(self, start: vectors.Start) -> None:
        settings, self._epochs = start.settings, start.settings.epochs
        self._show_tokenizer(settings.tokenizer)
        subwords = f" with ngrams {settings.ngrams}" if settings.ngrams else ""
        where = _count(start.threads, "thread") if start.device == "cpu" else start.device
        rare = start.rare_tokens / start.train_tokens
        cap = "" if settings.max_vocab is None else f" with max-vocab {settings.max_vocab:,}"
        note(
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
        self._show_resumption("epoch", start.epoch)
