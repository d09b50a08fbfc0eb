"""The file that a run writes and its checkpoint, and what they may replace."""

import copy
import dataclasses
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path

from fewmax._errors import InputError, option
from fewmax._io.policy import (
    check_replaceable,
    check_unfinished,
    other_run,
    refuse_foreign_files,
    refuse_inputs,
)
from fewmax.text.reader import Source, open_bytes
from fewmax.text.sources import list_files
from fewmax.text.user_dict import UserDict
from fewmax.vectors import checkpoint, fasttext, reading, tokenizer_file, writing
from fewmax.vectors.checkpoint import Checkpoint
from fewmax.vectors.corpus import Corpus
from fewmax.vectors.history import KEEP_ALL
from fewmax.vectors.model import Vectors
from fewmax.vectors.settings import Settings


class Output:
    """A run's output file and checkpoint. Use it under `locked_file`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._overwrite, self._stamp = path, overwrite, checkpoint.stamp(path)
        self.checkpoint = checkpoint.beside(path)
        self._is_unfinished = checkpoint.FORMAT.recognises(self.checkpoint)
        if not self._is_unfinished:
            refuse_foreign_files([self.checkpoint])

    def inputs_among(self, sources: list[Source], not_text: list[Path]) -> list[Source]:
        """The input files, without an earlier run's outputs. Raises if the output is text."""
        beside = [
            path for path in [tokenizer_file.beside(self._path)] if tokenizer_file.is_ours(path)
        ]
        files = list_files(sources, without=[self.checkpoint, *beside, *not_text])
        try:
            refuse_inputs([self._path], files)
        except InputError:
            if self._stamp and not _holds_vectors(self._path):
                raise
            files = list_files(files, without=[self._path])
        refuse_inputs([self._path, self.checkpoint], files)
        return files

    def finished_vectors(self) -> Vectors | None:
        """For `resume`: what a run left that has finished, unless it is to be trained again."""
        if self._is_unfinished or self._overwrite or not self._stamp:
            return None
        try:
            return reading.load(self._path)
        except InputError:
            return None

    def open_checkpoint(self, resume: bool) -> Checkpoint | None:
        """The checkpoint to resume from. Raises if the output may not be replaced."""
        if self._is_unfinished and resume:
            saved = checkpoint.read(self.checkpoint)
            check_replaceable(self._path, self._overwrite or self._was_replacing(saved))
            return saved
        if self._is_unfinished:
            check_unfinished(self.checkpoint, resume=resume, overwrite=self._overwrite)
        check_replaceable(self._path, self._overwrite)
        return None

    def write_checkpoint(self, state: Checkpoint) -> Callable[[], None]:
        return checkpoint.write(dataclasses.replace(state, replaces=self._stamp), self.checkpoint)

    def save(self, model: Vectors, format: str, threads: int, last_state: Checkpoint) -> None:
        if not self._overwrite and checkpoint.stamp(self._path) not in ("", self._stamp):
            self.write_checkpoint(last_state)()
            raise InputError(
                f"something else wrote {self._path} during the run, so the vectors are in "
                f"{self.checkpoint}. Move the former away, and pass {option('resume', True)}"
            )
        if (words := writing.escaped(model.words, format)) is not model.words:
            changed = [pair for pair in zip(model.words, words, strict=True) if pair[0] != pair[1]]
            warnings.warn(
                f"{self._path} cannot hold {len(changed):,} words of {option('init')} as they are "
                f"spelt, so they get escapes: {changed[0][0]!r:.60} as {changed[0][1]:.60}",
                stacklevel=3,
            )
            model = copy.copy(model)
            model.words = words
        writing.write(model, self._path, format, threads)
        checkpoint.remove(self.checkpoint)

    def _was_replacing(self, saved: Checkpoint) -> bool:
        if saved.replaces is None and self._stamp:
            return self._path.stat().st_mtime_ns <= self.checkpoint.stat().st_mtime_ns
        return saved.replaces == self._stamp


def check_finished(
    model: Vectors,
    corpus: Corpus,
    settings: Settings,
    old: Vectors | None,
    user_dict: UserDict,
    out: Source | None,
) -> None:
    """As far as the file tells how it was trained. A fastText model tells the most."""
    found: dict[str, object] = {"dim": model.dim}
    if history := model._history:
        names = ("model", "window", "samples", "epochs", "min_count")
        found |= {name: getattr(history, name) for name in names}
        found["subsample"] = 0 if history.subsample == KEEP_ALL else history.subsample
        found["ngrams"] = model.ngrams and "{}-{}".format(*model.ngrams)
    if subwords := model._subwords:
        found["buckets"] = subwords.ngrams.buckets
    changes = [
        f"{option(name)} {value or 'off'}, not {getattr(settings, name) or 'off'}"
        for name, value in found.items()
        if value != getattr(settings, name)
        and (name != "subsample" or settings.subsample is not None)
    ]
    words = old.words + [word for word in corpus.words if word not in old] if old else corpus.words
    if (stored := model._splitting.user_dict if model._splitting else ()) != user_dict:
        changes.append(f"{'another' if stored else 'no'} {option('user_dict')}")
    if not changes and model.words not in (words, writing.escaped(words, "word2vec")):
        changes = ["another text or vocabulary"]
    if changes:
        raise other_run(os.fspath(out or ""), changes)
    if old and len(old) == len(model) and (old[corpus.words] == model[corpus.words]).all():
        raise InputError(
            f"cannot tell whether this run has finished, since {out} holds the vectors of "
            f"{option('init')}. To train them on this text, pass {option('overwrite', True)}"
        )


def _holds_vectors(path: Path) -> bool:
    """All of it is read, since a text of numbers can begin as a vector file does."""
    try:
        with open_bytes(path) as stream, warnings.catch_warnings(action="ignore"):
            if (start := stream.read(64)).startswith(fasttext.MAGIC):
                return True
            header = re.match(rb"(\d+) (\d+)\n", start)
            shape = header and tuple(map(int, header.groups()))
            return bool(shape) and reading.load(path).matrix.shape == shape
    except InputError:
        return False
