"""The model folder's files, read and written without torch."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewmax._app.arrays import Arrays, all_finite
from fewmax._errors import InputError
from fewmax._io import policy
from fewmax._io.archive import Format, read_arrays, write_arrays, write_json
from fewmax._io.files import committed, committing, discard, first_bytes, ordinary_file, saving
from fewmax._legacy.lm import upgrade_settings
from fewmax.lm.results import Evaluation
from fewmax.lm.settings import STORED_TOKENIZERS, Settings
from fewmax.text.subwords import SUBWORDS
from fewmax.text.tokenizers import UNKNOWN
from fewmax.text.user_dict import user_dict_from_json
from fewmax.text.vocabulary import END_OF_LINE, Vocabulary

FORMAT = Format(
    name="fewmax-lm",
    version=6,
    content="language model",
    remedy="Restore it from a copy, or train again",
)
WEIGHTS, VOCABULARY, SETTINGS = "model.safetensors", "vocabulary.json", "settings.json"
FILES = (SETTINGS, WEIGHTS, VOCABULARY)
CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
SUBWORD_FILES = tuple(sorted({kind.file_name for kind in SUBWORDS.values()}))
EVERY_FILE = (*FILES, CHECKPOINT, METRICS, *SUBWORD_FILES)
# A subfolder for the checkpoints of a run that replaces a model, until its first validation.
NEXT = ".fewmax-next"


@dataclass(frozen=True, kw_only=True)
class Record:
    """The progress of training. `best` is the validation of `best_epoch`, the saved model."""

    training_text: str
    validation_text: str
    step: int = 0
    epoch: int = 0
    best_epoch: int = 0
    best: Evaluation | None = None
    finished: bool = False


@dataclass(frozen=True, kw_only=True)
class Description:
    """The contents of a model folder, but for its tensors. Only `train` leaves a `record`."""

    settings: Settings
    vocabulary: Vocabulary
    record: Record | None = None


def holds_model(folder: Path) -> bool:
    return any(committed(folder, name).exists() for name in (*FILES, CHECKPOINT))


def check_replaceable(folder: Path, overwrite: bool, argument: str = "out") -> None:
    """Raise before training if a save would replace files that it may not."""
    names = (*FILES, CHECKPOINT)
    if not FORMAT.recognises(committed(folder, SETTINGS)):
        policy.refuse_foreign_files((folder / name for name in names), argument)
    for name in names:
        policy.check_replaceable(committed(folder, name), overwrite, argument)


def check_subwords_replaceable(folder: Path, vocabulary: Vocabulary, argument: str = "out") -> None:
    if vocabulary.subwords and vocabulary.subwords.file_name != _own_subwords(folder):
        policy.refuse_foreign_files([folder / vocabulary.subwords.file_name], argument)


def _own_subwords(folder: Path) -> str | None:
    """The name of the tokenizer's file, if the folder's model has one."""
    opening = first_bytes(committed(folder, SETTINGS))
    kinds = (
        kind for name, kind in SUBWORDS.items() if f'"tokenizer": "{name}"'.encode() in opening
    )
    return next((kind.file_name for kind in kinds), None)


def write(
    folder: Path, description: Description, weights: Arrays | None, checkpoint: Arrays | None
) -> None:
    """Save atomically. Without `weights`, the old ones stay. An old checkpoint is removed."""
    vocabulary, record = description.vocabulary, description.record
    subwords = vocabulary.subwords
    fields = {
        "settings": dataclasses.asdict(description.settings),
        "training": None if record is None else dataclasses.asdict(record),
    }
    with saving(f"the model in {folder}"):
        old_subwords = _own_subwords(folder)
        with committing(folder) as place:
            FORMAT.write_json(place / SETTINGS, fields)
            if weights is not None:
                _write_vocabulary(place, vocabulary)
                write_arrays(place / WEIGHTS, weights)
            if checkpoint is not None:
                write_arrays(place / CHECKPOINT, checkpoint)
        if checkpoint is None:
            (folder / CHECKPOINT).unlink(missing_ok=True)
        if old_subwords and old_subwords != (subwords and subwords.file_name):
            (folder / old_subwords).unlink(missing_ok=True)
        discard(folder / NEXT)


def _write_vocabulary(place: Path, vocabulary: Vocabulary) -> None:
    if subwords := vocabulary.subwords:
        (place / subwords.file_name).write_bytes(subwords.content)
    document = {
        "tokens": vocabulary.tokens,
        "counts": vocabulary.counts,
        "marks": vocabulary.marks,
        "user_dict": vocabulary.user_dict,
        "subwords_sha256": subwords and hashlib.sha256(subwords.content).hexdigest(),
    }
    write_json(place / VOCABULARY, document)


def read_description(folder: Path) -> Description:
    if not (path := committed(folder, SETTINGS)).is_file():
        problem = f"it has no {SETTINGS}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a model from `fewmax lm train`: {problem}")
    document = FORMAT.read_json(path)
    with FORMAT.reading(path):
        settings = _read_settings(document["settings"], document["format_version"])
        record = _read_record(document.get("training"))
    vocabulary = _read_vocabulary(folder, settings.tokenizer)
    return Description(settings=settings, vocabulary=vocabulary, record=record)


def read_tensors(folder: Path, name: str) -> Arrays:
    with FORMAT.reading(path := committed(folder, name)):
        arrays = read_arrays(path)
        if any(array.dtype.kind not in "fiu" for array in arrays.values()):
            raise ValueError("it holds tensors that are not real numbers")
        if not all(map(all_finite, arrays.values())):
            raise ValueError("it holds NaN or infinity")
    return arrays


def mismatch(folder: Path, name: str = WEIGHTS) -> InputError:
    return FORMAT.damaged(folder / name, f"it does not match {SETTINGS} and {VOCABULARY}")


def _read_settings(fields: dict[str, Any], version: int) -> Settings:
    if set(fields := upgrade_settings(fields, version)) != set(vars(Settings())):
        raise ValueError(f"its settings must be {', '.join(vars(Settings()))}")
    try:
        settings = Settings(**fields)
    except InputError as error:  # the file is at fault, and not the user's flag
        raise ValueError(error) from None
    if settings.tokenizer not in STORED_TOKENIZERS:
        raise ValueError("it names no tokenizer")
    return settings


def _read_record(fields: Any) -> Record | None:
    if fields is None:
        return None
    best = None if fields["best"] is None else Evaluation(**fields["best"])
    record = Record(**fields | {"best": best})
    counts, figures = (record.step, record.epoch, record.best_epoch), fields["best"] or {}
    if (
        all(type(count) is int and 0 <= count < 2**63 for count in counts)
        and all(abs(figure) < 1e300 for figure in figures.values())
        and type(record.training_text) is str
        and (best or not record.finished)
    ):
        return record
    raise ValueError("its record of the training cannot be read")


def _read_vocabulary(folder: Path, tokenizer: str) -> Vocabulary:
    with FORMAT.reading(path := committed(folder, VOCABULARY)):
        document = json.loads(ordinary_file(path).read_bytes())
        tokens, counts = document["tokens"], document["counts"]
        if not (type(tokens) is type(counts) is list and len(tokens) == len(counts)):
            raise ValueError("it needs lists of tokens and counts, of one length")
        if set(map(type, tokens)) - {str} or len(set(tokens)) != len(tokens):
            raise ValueError("its tokens must be distinct strings")
        if set(map(type, counts)) != {int} or min(counts) < 0 or not 0 < max(counts) < 2**63:
            raise ValueError("its counts must be whole numbers, and not all 0")
        if END_OF_LINE not in tokens or UNKNOWN not in tokens or len(tokens) < 3:
            raise ValueError(f"it needs the end token, {UNKNOWN} and at least one word")
        vocabulary = Vocabulary(tokens, counts, marks=document.get("marks") is True)
        vocabulary.user_dict = user_dict_from_json(document.get("user_dict", []))
        digest = document.get("subwords_sha256")
        has_stray_words = vocabulary.user_dict and tokenizer != "jieba"
        if bool(digest) != (tokenizer in SUBWORDS) or has_stray_words:
            raise ValueError(f"it is not for the tokenizer that {SETTINGS} names")
    if digest:
        with FORMAT.reading(path := committed(folder, SUBWORDS[tokenizer].file_name)):
            if hashlib.sha256(content := ordinary_file(path).read_bytes()).hexdigest() != digest:
                raise ValueError("its checksum is wrong")
        vocabulary.subwords = SUBWORDS[tokenizer](content=content)
    return vocabulary
