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

from fewmax._app.arrays import all_finite
from fewmax._errors import InputError
from fewmax._io.archive import Format
from fewmax._io.files import saving, staging
from fewmax._legacy.archives import upgrade_notice
from fewmax._legacy.vectors import upgrade_checkpoint
from fewmax.text.user_dict import UserDict, user_dict_from_json
from fewmax.vectors.search import Floats, Table
from fewmax.vectors.settings import Settings
from fewmax.vectors.store import KEEP_ALL, History, Splitting, Store
from fewmax.vectors.subwords.sharing import Sharing, ngrams_of

FORMAT = Format(
    name="fewmax-vectors-checkpoint",
    version=5,
    content="checkpoint of word vectors",
    remedy="Restore it from a copy, or remove it and train afresh",
)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The state after `epoch`. Columns past `settings.dim` are padding.

    With subwords, `inputs` has the rows of `Sharing`.
    `replaces` is the size and modification time of the output file when the run began.
    """

    settings: Settings
    text_digest: str
    epoch: int
    words: list[str]
    inputs: Floats
    outputs: Floats
    counts: NDArray[np.int64]
    marks: bool  # as in `Vocabulary`
    user_dict: UserDict
    init_digest: str
    replaces: str = ""

    def to_store(self, limit: int | None = None, sharing: Sharing | None = None) -> Store:
        """The first `limit` words. The result's output vectors are a view of these."""
        settings, words = self.settings, self.words[:limit]
        inputs = np.ascontiguousarray(self.inputs[:, : settings.dim])
        table: Table = inputs[:limit]
        if ngrams := ngrams_of(settings):
            table = (sharing or Sharing.of(self.words, ngrams)).subwords(words, inputs)
        history = History(
            counts=self.counts[:limit],
            outputs=self.outputs[:limit, : settings.dim],
            tokens=int(self.counts.sum()),
            model=settings.model,
            window=settings.window,
            epochs=min(settings.epochs, 2**31 - 1),
            min_count=min(settings.min_count, 2**31 - 1),
            samples=settings.samples,
            subsample=settings.subsample or KEEP_ALL,
        )
        splitting = Splitting(tokenizer=settings.tokenizer, user_dict=self.user_dict)
        return Store(words=words, table=table, history=history, splitting=splitting)


def beside(out: Path) -> Path:
    return out.with_name(out.name + ".checkpoint")


def is_checkpoint(start: bytes) -> bool:
    return start[8:9] == b"{" and FORMAT.name.encode() in start


def write(checkpoint: Checkpoint, path: Path) -> Callable[[], None]:
    """Write a checkpoint, after which its tables may change. Returns a commit function.

    Committing syncs to disk, so a caller can start the next epoch first.
    """
    description = {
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
        FORMAT.write(folder / path.name, description, tensors, **upgrade_notice(FORMAT.version))
        return stack.pop_all().close


def read(path: Path) -> Checkpoint:
    fields, arrays = FORMAT.read(path)
    with FORMAT.reading(path):
        try:
            settings = Settings(**fields["settings"])
        except InputError as error:
            raise FORMAT.damaged(path, error) from None
        arrays = upgrade_checkpoint(arrays)
        saved = Checkpoint(
            settings=settings,
            text_digest=fields["text_digest"],
            epoch=fields["epoch"],
            words=arrays["words"].tobytes().decode().split("\n"),
            inputs=arrays["inputs"][:, : settings.dim],
            outputs=arrays["outputs"][:, : settings.dim],
            replaces=fields["replaces"],
            marks=fields["marks"] is True,
            counts=arrays["counts"],
            user_dict=user_dict_from_json(json.loads(arrays["user_dict"].tobytes())),
            init_digest=fields["init_digest"],
        )
        _check(saved)
    return saved


def _check(saved: Checkpoint) -> None:
    settings, words, counts = saved.settings, saved.words, saved.counts
    if type(saved.epoch) is not int or not 1 <= saved.epoch <= settings.epochs:
        raise ValueError(f"its epoch is {saved.epoch!r:.40}")
    if len(set(words)) < len(words):
        raise ValueError("it repeats a word")
    ngrams = ngrams_of(settings)
    input_rows = len(Sharing.of(words, ngrams).members) if ngrams else len(words)
    for table, rows in ((saved.inputs, input_rows), (saved.outputs, len(words))):
        if table.shape != (rows, settings.dim) or table.dtype != np.float32:
            raise ValueError("its tables do not match its words and settings")
        if not all_finite(table):
            raise ValueError("it holds NaN or infinity")
    if counts.shape != (len(words),) or counts.dtype != np.int64 or counts.min() < 1:
        raise ValueError("its counts do not match its words")
