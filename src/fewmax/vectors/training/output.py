"""A run's output file and its checkpoint: what they may replace, and what may be resumed."""

import dataclasses
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fewmax._errors import InputError, option
from fewmax._io import policy
from fewmax._io.files import clear
from fewmax.text.reader import Source, open_bytes
from fewmax.text.sources import list_files
from fewmax.text.user_dict import UserDict
from fewmax.vectors.formats import checkpoint, fasttext, loading, saving
from fewmax.vectors.formats.checkpoint import Checkpoint
from fewmax.vectors.settings import Settings
from fewmax.vectors.store import KEEP_ALL, Store


class Output:
    """Use it under `locked_file`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self._overwrite, self._stamp = path, overwrite, _stamp(path)
        self.checkpoint = checkpoint.beside(path)
        self._is_unfinished = checkpoint.FORMAT.recognises(self.checkpoint)
        if not self._is_unfinished:
            policy.refuse_foreign_files([self.checkpoint])

    def inputs_among(self, sources: list[Source], not_text: list[Path]) -> list[Source]:
        """The input files, without an earlier run's outputs. Raises if the output is text."""
        files = list_files(sources, without=[self.checkpoint, *not_text])
        try:
            policy.refuse_inputs([self.path], files)
        except InputError:
            if self._stamp and not _holds_vectors(self.path):
                raise
            files = list_files(files, without=[self.path])
        policy.refuse_inputs([self.path, self.checkpoint], files)
        return files

    def earlier_run(self, resume: bool) -> Checkpoint | Store | None:
        """A checkpoint or finished vectors to resume. Raises if the output may not be replaced."""
        if self._is_unfinished and resume:
            saved = checkpoint.read(self.checkpoint)
            policy.check_replaceable(self.path, self._overwrite or saved.replaces == self._stamp)
            return saved
        if self._is_unfinished:
            policy.check_unfinished(self.checkpoint, resume=resume, overwrite=self._overwrite)
        elif resume and self._stamp and not self._overwrite:
            with suppress(InputError):
                return loading.read(self.path, mmap=False)
        policy.check_replaceable(self.path, self._overwrite)
        return None

    def check_unfinished(self, saved: Checkpoint, now: Checkpoint) -> None:
        """Raise unless the run that `now` describes is the one that wrote `saved`."""
        changes = list(policy.changed_settings(saved.settings, now.settings).values())
        changes += _changed("init", saved.init_digest, now.init_digest)
        changes += _changed("user_dict", saved.user_dict, now.user_dict)
        if changes or now.text_digest != saved.text_digest:
            raise policy.other_run(self.checkpoint, changes or ["another text"])

    def check_finished(
        self,
        saved: Store,
        words: list[str],
        settings: Settings,
        old: Store | None,
        user_dict: UserDict,
    ) -> None:
        """The same, as far as a file tells how it was trained. A fastText model tells the most."""
        found: dict[str, object] = {"dim": saved.dim}
        if history := saved.history:
            names = ("model", "window", "samples", "epochs", "min_count")
            found |= {name: getattr(history, name) for name in names} | {"ngrams": None}
            if settings.subsample is not None:
                found["subsample"] = 0 if history.subsample == KEEP_ALL else history.subsample
        if saved.subwords:
            found |= saved.subwords.ngrams.as_settings()
        changes = [
            f"{option(name)} {value or 'off'}, not {getattr(settings, name) or 'off'}"
            for name, value in found.items()
            if value != getattr(settings, name)
        ] + _changed("user_dict", saved.splitting.user_dict, user_dict)
        wanted = old.words + [word for word in words if old.find(word) is None] if old else words
        if changes or saved.words not in (wanted, saving.escaped(wanted, "word2vec")):
            raise policy.other_run(self.path, changes or ["another text or vocabulary"])
        if old and wanted == old.words and (old.look_up(words) == saved.look_up(words)).all():
            raise InputError(
                f"cannot tell whether this run has finished, since {self.path} holds the vectors "
                f"of {option('init')}. To train them on this text, pass {option('overwrite', True)}"
            )

    def write_checkpoint(self, state: Checkpoint) -> Callable[[], None]:
        return checkpoint.write(dataclasses.replace(state, replaces=self._stamp), self.checkpoint)

    def save(self, store: Store, format: str, threads: int, last_state: Checkpoint) -> None:
        if not self._overwrite and _stamp(self.path) not in ("", self._stamp):
            self.write_checkpoint(last_state)()
            raise InputError(
                f"something else wrote {self.path} during the run, so the vectors are in "
                f"{self.checkpoint}. Move the former away, and pass {option('resume', True)}"
            )
        if (words := saving.escaped(store.words, format)) is not store.words:
            changed = [pair for pair in zip(store.words, words, strict=True) if pair[0] != pair[1]]
            warnings.warn(
                f"{self.path} cannot hold {len(changed):,} words of {option('init')} as they are "
                f"spelt, so they get escapes: {changed[0][0]!r:.60} as {changed[0][1]:.60}",
                stacklevel=3,
            )
            store = dataclasses.replace(store, words=words)
        saving.write(store, self.path, format, threads)
        self.checkpoint.unlink(missing_ok=True)
        clear(self.checkpoint.parent, self.checkpoint.name)  # what a killed save left


def _stamp(path: Path) -> str:
    """The size and modification time of a file, or "" if it is missing or empty."""
    status = path.stat() if path.exists() else None
    return f"{status.st_size} {status.st_mtime_ns}" if status and status.st_size else ""


def _changed(argument: str, before: object, now: object) -> list[str]:
    return [] if before == now else [f"{'another' if before else 'no'} {option(argument)}"]


def _holds_vectors(path: Path) -> bool:
    """All of the file is read, since a text of numbers can begin as a vector file does."""
    with suppress(InputError), open_bytes(path) as stream, warnings.catch_warnings(action="ignore"):
        if (start := stream.read(64)).startswith(fasttext.MAGIC):
            return True
        if header := re.match(rb"(\d+) (\d+)\n", start):
            return loading.read(path).table.shape == tuple(map(int, header.groups()))
    return False
