"""The model folder's files, read and written without torch."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewmax._app.arrays import Arrays
from fewmax._app.files import committing, discard, first_bytes, refuse_foreign_files, saving
from fewmax._errors import InputError, newer_format, occupied, option
from fewmax.lm.results import Evaluation
from fewmax.lm.settings import STORED_TOKENIZERS, Settings
from fewmax.lm.storage.interrupted import committed, finish_commit
from fewmax.lm.storage.tensors import damaged, read_arrays, write_arrays
from fewmax.text.subwords import SUBWORDS, Subwords
from fewmax.text.tokenizers import UNKNOWN
from fewmax.text.user_dict import user_dict_from_json
from fewmax.text.vocabulary import END_OF_LINE, Vocabulary

FORMAT, FORMAT_VERSION = "fewmax-lm", 5
WEIGHTS, VOCABULARY, SETTINGS = "model.safetensors", "vocabulary.json", "settings.json"
FILES = (WEIGHTS, VOCABULARY, SETTINGS)
CHECKPOINT, METRICS = "checkpoint.safetensors", "metrics.jsonl"
SUBWORD_FILES = tuple(sorted({kind.file_name for kind in SUBWORDS.values()}))
EVERY_FILE = (*FILES, CHECKPOINT, METRICS, *SUBWORD_FILES)
# A subfolder for the checkpoints of a run that replaces a model, until its first validation.
NEXT = ".fewmax-next"
_SETTINGS_SINCE = {
    2: ("model", "context", "tied", "patience", "max_vocab"),
    5: ("hard_negatives", "bfloat16"),
}
_RENAMED_IN_VERSION_3 = {"window": "sequence_length"}


@dataclass(frozen=True)
class Record:
    """The progress of training. `best` is the validation of `best_epoch`, the saved model."""

    training_text: str
    validation_text: str
    step: int = 0
    epoch: int = 0
    best_epoch: int = 0
    best: Evaluation | None = None
    finished: bool = False


@dataclass(frozen=True)
class Description:
    """The contents of a model folder, but for its tensors. Only `train` leaves a `record`."""

    settings: Settings
    vocabulary: Vocabulary
    record: Record | None = None


def holds_model(folder: Path) -> bool:
    return any(committed(folder, name).exists() for name in (*FILES, CHECKPOINT))


def check_replaceable(
    folder: Path, overwrite: bool, argument: str = "out", *, can_resume: bool = False
) -> None:
    """Raise before training if a save would replace files that it may not."""
    if f'"{FORMAT}"'.encode() not in first_bytes(committed(folder, SETTINGS)):
        refuse_foreign_files((folder / name for name in (SETTINGS, *FILES, CHECKPOINT)), argument)
    if overwrite:
        return
    if can_resume and committed(folder, CHECKPOINT).exists():
        raise InputError(
            f"{folder} holds an unfinished run; pass {option('resume', True)} to go on with it, "
            f"choose another {option('out')}, or pass {option('overwrite', True)} to start afresh"
        )
    if present := [name for name in (*FILES, CHECKPOINT) if committed(folder, name).exists()]:
        raise occupied(f"{folder} already holds {present[0]}", argument)


def check_subwords_replaceable(folder: Path, vocabulary: Vocabulary, argument: str = "out") -> None:
    if vocabulary.subwords and vocabulary.subwords.file_name != _own_subwords(folder):
        refuse_foreign_files([folder / vocabulary.subwords.file_name], argument)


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
    documents: dict[str, Any] = {
        SETTINGS: {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "settings": dataclasses.asdict(description.settings),
            "training": None if record is None else dataclasses.asdict(record),
        }
    }
    if weights is not None:
        documents[VOCABULARY] = {
            "tokens": vocabulary.tokens,
            "counts": vocabulary.counts,
            "marks": vocabulary.marks,
            "user_dict": vocabulary.user_dict,
            "subwords_sha256": subwords and hashlib.sha256(subwords.content).hexdigest(),
        }
    with saving(f"the model in {folder}"):
        finish_commit(folder)
        old_subwords = _own_subwords(folder)
        with committing(folder) as place:
            if subwords and weights is not None:
                (place / subwords.file_name).write_bytes(subwords.content)
            for name, document in documents.items():
                text = json.dumps(document, indent=1, ensure_ascii=False)
                (place / name).write_text(text + "\n", "utf-8", "backslashreplace")
            for name, arrays in ((WEIGHTS, weights), (CHECKPOINT, checkpoint)):
                if arrays is not None:
                    write_arrays(arrays, place / name)
        if checkpoint is None:
            (folder / CHECKPOINT).unlink(missing_ok=True)
        if old_subwords and old_subwords != (subwords and subwords.file_name):
            (folder / old_subwords).unlink(missing_ok=True)
        discard(folder / NEXT)


def read_description(folder: Path) -> Description:
    if not committed(folder, SETTINGS).is_file():
        problem = f"it has no {SETTINGS}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a model from `fewmax lm train`: {problem}")
    path = committed(folder, SETTINGS)
    document = _read_json(path)
    if document.get("format") != FORMAT:
        raise InputError(f"{folder} is not a model from `fewmax lm train`: see its {SETTINGS}")
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise damaged(path, f"its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise newer_format(folder, version, FORMAT_VERSION)
    settings = _read_settings(document.get("settings"), version, path)
    vocabulary = _read_vocabulary(folder, settings.tokenizer)
    return Description(settings, vocabulary, _read_record(document.get("training"), path))


def read_tensors(folder: Path, name: str) -> Arrays:
    return read_arrays(committed(folder, name))


def mismatch(folder: Path, name: str = WEIGHTS) -> InputError:
    return damaged(folder / name, f"it does not match {SETTINGS} and {VOCABULARY}")


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise damaged(path, "there is no such file")
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not isinstance(document, dict):
        raise damaged(path, "it is not a JSON object")
    return document


def _field_names(kind: type) -> set[str]:
    return {field.name for field in dataclasses.fields(kind)}


def _read_settings(fields: object, version: int, path: Path) -> Settings:
    later = (names for since, names in _SETTINGS_SINCE.items() if since > version)
    expected = _field_names(Settings).difference(*later)
    if version < 3 and isinstance(fields, dict):
        fields = {_RENAMED_IN_VERSION_3.get(name, name): each for name, each in fields.items()}
    if not isinstance(fields, dict) or set(fields) != expected:
        raise damaged(path, f"its settings must be {', '.join(sorted(expected))}")
    try:
        settings = Settings(**fields)
    except InputError as error:
        raise damaged(path, error) from None
    if settings.tokenizer not in STORED_TOKENIZERS:
        raise damaged(path, "it names no tokenizer")
    return settings


def _read_record(fields: object, path: Path) -> Record | None:
    if fields is None:
        return None
    if isinstance(fields, dict) and set(fields) == _field_names(Record):
        record, best = Record(**fields), fields["best"]
        is_evaluation = (
            isinstance(best, dict)
            and set(best) == _field_names(Evaluation)
            and all(type(value) in (int, float) and abs(value) < 1e300 for value in best.values())
        )
        counts = (record.step, record.epoch, record.best_epoch)
        if (
            all(type(count) is int and 0 <= count < 2**63 for count in counts)
            and type(record.finished) is bool
            and type(record.training_text) is type(record.validation_text) is str
            and (is_evaluation or (best is None and not record.finished))
        ):
            return dataclasses.replace(record, best=Evaluation(**best) if best else None)
    raise damaged(path, "its record of the training cannot be read")


def _read_vocabulary(folder: Path, tokenizer: str) -> Vocabulary:
    document = _read_json(path := committed(folder, VOCABULARY))
    tokens, counts = document.get("tokens"), document.get("counts")
    if not (isinstance(tokens, list) and isinstance(counts, list) and len(tokens) == len(counts)):
        raise damaged(path, "it needs lists of tokens and counts, of one length")
    if set(map(type, tokens)) - {str} or len(set(tokens)) != len(tokens):
        raise damaged(path, "its tokens must be distinct strings")
    if set(map(type, counts)) != {int} or min(counts) < 0 or not 0 < max(counts) < 2**63:
        raise damaged(path, "its counts must be whole numbers, and not all 0")
    if END_OF_LINE not in tokens or UNKNOWN not in tokens or len(tokens) < 3:
        raise damaged(path, f"it needs the end token, {UNKNOWN} and at least one word")
    vocabulary = Vocabulary(tokens, counts, marks=document.get("marks") is True)
    try:
        vocabulary.user_dict = user_dict_from_json(document.get("user_dict", []))
    except ValueError as error:
        raise damaged(path, error) from None
    digest = document.get("subwords_sha256")
    if bool(digest) != (tokenizer in SUBWORDS) or (vocabulary.user_dict and tokenizer != "jieba"):
        raise damaged(path, f"it is not for the tokenizer that {SETTINGS} names")
    if digest:
        vocabulary.subwords = _read_subwords(folder, SUBWORDS[tokenizer], digest)
    return vocabulary


def _read_subwords(folder: Path, kind: type[Subwords], digest: object) -> Subwords:
    if not (path := committed(folder, kind.file_name)).is_file():
        raise damaged(path, "there is no such file")
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
        raise damaged(path, "its checksum is wrong")
    return kind(content=content)
