"""A checkpoint's folder: `torch.distributed.checkpoint` on safetensors files, and a JSON index.

Its default storage is not used, because opening that unpickles a file.
"""

import json
import math
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from fewmax._errors import InputError
from fewmax._io.archive import Format
from fewmax._io.files import locked, staging
from fewmax._ranks import Ranks

FORMAT = Format(name="fewmax-checkpoint", version=1, content="checkpoint")
INDEX = "checkpoint.json"
PAIRS = "fewmax-pairs"
TENSOR_FOLDER = re.compile(r"tensors-[0-9a-f]{32}")


def write(
    folder: Path, parts: Iterable[dict[str, Tensor]], index: dict[str, Any], ranks: Ranks | None
) -> None:
    """The tensors go to a new folder. Replacing the index then makes the save count."""
    index = json.loads(json.dumps(_with_pairs(index)))  # raises before anything is written
    failure = f"cannot save the checkpoint in {folder}: {{}}. What was saved is still there"

    def on_first_rank(work: Callable[[], Any]) -> Any:
        guarded = _explaining(failure)(work)
        return ranks.from_first(guarded) if ranks else guarded()

    def begin() -> str:
        stack.enter_context(locked(folder, argument="folder"))
        kept = _read_index(folder).get("tensors") if (folder / INDEX).exists() else None
        _remove_tensors_but(folder, kept)
        (folder / (name := f"tensors-{uuid.uuid4().hex}")).mkdir(parents=True)
        return name

    def commit() -> None:
        sizes = {path.name: path.stat().st_size for path in sorted(place.iterdir())}
        found = _describe(place)
        for name, count in counts.items():
            chunks = found[name].chunks if name in found else []
            if sum(math.prod(chunk.sizes) for chunk in chunks) != count:
                raise OSError(f"parts of {name} went to another disk; the ranks must share one")
        _keep_modes(place)
        with staging(folder) as new:
            FORMAT.write_json(new / INDEX, {"tensors": place.name, "sizes": sizes} | index)
        _remove_tensors_but(folder, place.name)

    with ExitStack() as stack:
        place = folder / on_first_rank(begin)
        counts: dict[str, int] = {}
        for number, tensors in enumerate(parts, 1):
            counts |= {name: tensor.numel() for name, tensor in tensors.items()}
            files = dict.fromkeys(tensors, number)
            with _explaining(failure):
                writer = dcp.HuggingFaceStorageWriter(str(place), files, save_distributed=True)
                planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
                dcp.save(tensors, storage_writer=writer, planner=planner, **_among(ranks))
        on_first_rank(commit)


class Stored:
    """An open checkpoint. `tensors` describes each by one on the meta device."""

    def __init__(self, folder: Path, ranks: Ranks | None) -> None:
        self.index, self._ranks = _read_index(folder), ranks
        self._failure = f"the checkpoint in {folder} is damaged: {{}}. Restore it from a copy"
        with self.reading():
            if not TENSOR_FOLDER.fullmatch(self.index["tensors"]):
                raise ValueError("it names no folder of tensors")
            self._place = folder / self.index["tensors"]
            sizes = {path.name: path.stat().st_size for path in self._place.glob("*.safetensors")}
            if wrong := sizes.items() ^ self.index["sizes"].items():
                raise ValueError(f"{min(wrong)[0]} is missing, cut short or no part of it")
            self.tensors = {
                name: torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")
                for name, stored in _describe(self._place).items()
            }

    def reading(self) -> Any:
        """For code that trusts the index."""
        return _explaining(self._failure, KeyError, TypeError, ValueError, AttributeError)

    def fill(self, tensors: dict[str, Tensor]) -> None:
        with self.reading():
            reader = dcp.HuggingFaceStorageReader(str(self._place))
            dcp.load(tensors, storage_reader=reader, **_among(self._ranks))


def _describe(place: Path) -> dict[str, Any]:
    return dcp.HuggingFaceStorageReader(str(place)).read_metadata().state_dict_metadata


def _with_pairs(value: Any) -> Any:
    """JSON would turn a key such as a scheduler's milestone into a string."""
    if isinstance(value, list | tuple):
        return [_with_pairs(item) for item in value]
    if not isinstance(value, dict):
        return value
    if all(isinstance(key, str) and key != PAIRS for key in value):
        return {key: _with_pairs(item) for key, item in value.items()}
    if any(isinstance(key, tuple) for key in value):
        raise TypeError("a checkpoint cannot hold a dict with tuples as its keys")
    return {PAIRS: [[key, _with_pairs(item)] for key, item in value.items()]}


def _from_pairs(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_pairs(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: _from_pairs(item) for key, item in value.get(PAIRS, value.items())}


def _among(ranks: Ranks | None) -> dict[str, Any]:
    return {"process_group": ranks.group} if ranks else {"no_dist": True}


@contextmanager
def _explaining(message: str, *others: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = (OSError, SafetensorError, *others)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except InputError:
        raise
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise InputError(message.format(f"{cause!s:.300} (on rank {rank})")) from None
    except expected as error:
        raise InputError(message.format(f"{error!r:.300}")) from None


def _read_index(folder: Path) -> dict[str, Any]:
    if not (path := folder / INDEX).is_file():
        raise InputError(f"{folder} holds no checkpoint: it has no {INDEX}")
    with FORMAT.reading(path):
        return _from_pairs(FORMAT.read_json(path))


def _keep_modes(place: Path) -> None:
    """The new tensors are as private as those that they replace."""
    for old in place.parent.glob("tensors-*/*.safetensors"):
        if old.parent != place and TENSOR_FOLDER.fullmatch(old.parent.name):
            for path in place.iterdir():
                shutil.copymode(old, path)
            shutil.copymode(old.parent, place)
            return


def _remove_tensors_but(folder: Path, kept: str | None) -> None:
    for path in folder.glob("tensors-*"):
        if TENSOR_FOLDER.fullmatch(path.name) and path.name != kept:
            shutil.rmtree(path, ignore_errors=True)
