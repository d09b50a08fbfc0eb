"""The checkpoint beside a vector file: one safetensors file, with both tables and the words.

Random numbers follow from the seed and the epoch, so no random state is stored.
"""

import dataclasses
import json
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fewmax._app.arrays import all_finite
from fewmax._app.files import clear, saving, staging
from fewmax._app.settings import differences
from fewmax._errors import InputError, newer_format, option, other_run
from fewmax.text.user_dict import UserDict, user_dict_from_json
from fewmax.vectors.history import KEEP_ALL, History
from fewmax.vectors.model import Vectors
from fewmax.vectors.ngrams import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.sharing import Sharing, ngrams_of
from fewmax.vectors.tokenizer_file import Splitting

FORMAT, FORMAT_VERSION = "fewmax-vectors-checkpoint", 4


@dataclass(frozen=True)
class Checkpoint:
    """The state after `epoch`. Columns past `settings.dim` are padding.

    With subwords, `inputs` has the rows of `Sharing`.
    `replaces` is the `stamp` of the output when the run began. Early checkpoints have None.
    """

    settings: Settings
    text_digest: str
    epoch: int
    words: list[str]
    inputs: Floats
    outputs: Floats
    replaces: str | None = None
    marks: bool = True  # as in `Vocabulary`
    counts: NDArray[np.int64] | None = None
    user_dict: UserDict = ()
    init_digest: str = ""

    def check_continues(self, now: "Checkpoint", path: Path) -> None:
        changes = list(differences(self.settings, now.settings).values())
        if self.init_digest != now.init_digest:
            changes.append(f"{'another' if self.init_digest else 'no'} {option('init')}")
        if self.user_dict != now.user_dict:
            changes.append(f"{'another' if self.user_dict else 'no'} {option('user_dict')}")
        if not changes and now.text_digest != self.text_digest:
            changes = ["another text"]
        if changes:
            raise other_run(path, changes)

    def vectors(self, limit: int | None = None, sharing: Sharing | None = None) -> Vectors:
        """The first `limit` words. The model's outputs are a view of these."""
        settings, words = self.settings, self.words[:limit]
        inputs = np.ascontiguousarray(self.inputs[:, : settings.dim])
        counts = np.ones(len(words), np.int64) if self.counts is None else self.counts
        history = History(
            counts=counts[:limit],
            outputs=self.outputs[:limit, : settings.dim],
            tokens=int(counts.sum()),
            model=settings.model,
            window=settings.window,
            epochs=min(settings.epochs, 2**31 - 1),
            min_count=min(settings.min_count, 2**31 - 1),
            samples=settings.samples,
            subsample=settings.subsample or KEEP_ALL,
        )
        if ngrams := ngrams_of(settings):
            sharing = sharing or Sharing.of(self.words, ngrams)
            model = Vectors._of(words, sharing.subwords(words, inputs), history)
        else:
            model = Vectors._of(words, inputs[:limit], history)
        model._splitting = Splitting.of(settings.tokenizer, self.user_dict)
        return model


def beside(out: Path) -> Path:
    return out.with_name(out.name + ".checkpoint")


def stamp(out: Path) -> str:
    """The size and modification time of `out`, or "" if it is missing or empty."""
    status = out.stat() if out.exists() else None
    return f"{status.st_size} {status.st_mtime_ns}" if status and status.st_size else ""


def is_checkpoint(start: bytes) -> bool:
    return start[8:9] == b"{" and FORMAT.encode() in start


def write(checkpoint: Checkpoint, path: Path) -> Callable[[], None]:
    """Write a checkpoint, after which its tables may change. Returns a commit function.

    Committing syncs to disk, so a caller can start the next epoch first.
    """
    description = {
        "format_version": FORMAT_VERSION,
        "settings": dataclasses.asdict(checkpoint.settings),
        "text_digest": checkpoint.text_digest,
        "epoch": checkpoint.epoch,
        "marks": checkpoint.marks,
        "replaces": checkpoint.replaces,
        "init_digest": checkpoint.init_digest,
    }
    tensors: dict[str, Any] = {
        "inputs": checkpoint.inputs,
        "outputs": checkpoint.outputs,
        "words": np.frombuffer("\n".join(checkpoint.words).encode(), np.uint8),
        "counts": checkpoint.counts,
        # Not in the metadata, whose first bytes must show what the file is.
        "user_dict": np.frombuffer(json.dumps(checkpoint.user_dict).encode(), np.uint8),
    }
    with ExitStack() as stack:
        stack.enter_context(saving(f"a checkpoint in {path}"))
        folder = stack.enter_context(staging(path.parent, path.name))
        save_file(tensors, folder / path.name, {FORMAT: json.dumps(description)})
        return stack.pop_all().close


def remove(path: Path) -> None:
    """Remove a checkpoint, and any leftovers of an interrupted save."""
    path.unlink(missing_ok=True)
    clear(path.parent, path.name)


def read(path: Path) -> Checkpoint:
    """Nothing in the file is run or unpickled."""

    def damaged(cause: object) -> InputError:
        return InputError(
            f"{path} is damaged, or is no checkpoint: {cause}. Restore it from a copy, or train "
            f"afresh with {option('overwrite', True)}"
        )

    try:
        with safe_open(path, "numpy") as file:
            description = json.loads((file.metadata() or {})[FORMAT])
            is_newer = (version := description["format_version"]) > FORMAT_VERSION
            if not is_newer:
                settings = Settings(**description["settings"])
                digest, epoch = description["text_digest"], description["epoch"]
                words = file.get_tensor("words").tobytes().decode().split("\n")
                tables = [
                    file.get_tensor(name)[:, : settings.dim] for name in ("inputs", "outputs")
                ]
                counts, user_dict, init_digest = None, b"[]", description.get("init_digest", "")
                if version >= 4:
                    counts = file.get_tensor("counts")
                    user_dict = file.get_tensor("user_dict").tobytes()
                entries = user_dict_from_json(json.loads(user_dict))
    except KeyError as error:
        raise damaged(f"it has no {error}") from None
    except (OSError, SafetensorError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise damaged(error) from None
    if is_newer:
        raise newer_format(path, version, FORMAT_VERSION)
    if type(epoch) is not int or not 1 <= epoch <= settings.epochs:
        raise damaged(f"its epoch is {epoch!r:.40}")
    if len(set(words)) < len(words):
        raise damaged("it repeats a word")
    if counts is not None and not (
        counts.shape == (len(words),) and counts.dtype == np.int64 and counts.min() > 0
    ):
        raise damaged("its counts do not match its words")
    ngrams = ngrams_of(settings)
    sizes = len(Sharing.of(words, ngrams).members) if ngrams else len(words), len(words)
    for table, size in zip(tables, sizes, strict=True):
        if table.shape != (size, settings.dim) or table.dtype != np.float32:
            raise damaged("its tables do not match its words and settings")
        if not all_finite(table):
            raise damaged("it holds NaN or infinity")
    replaces, marks = description.get("replaces"), description.get("marks") is True
    rest = replaces, marks, counts, entries, init_digest
    return Checkpoint(settings, digest, epoch, words, tables[0], tables[1], *rest)
