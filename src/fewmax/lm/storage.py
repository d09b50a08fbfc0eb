"""The model folder: safetensors weights, JSON settings and a JSON vocabulary."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fewmax._devices import resolve_device
from fewmax._errors import InputError
from fewmax._system import check_can_write_in, staging
from fewmax.lm.model import LanguageModel
from fewmax.lm.network import Network
from fewmax.lm.settings import Settings
from fewmax.text.reader import Source
from fewmax.text.tokenizers import TOKENIZERS, UNKNOWN
from fewmax.text.vocabulary import END_OF_LINE, Vocabulary

FORMAT, FORMAT_VERSION = "fewmax-lm", 1
WEIGHTS, VOCABULARY, SETTINGS = "model.safetensors", "vocabulary.json", "settings.json"
FILES = (WEIGHTS, VOCABULARY, SETTINGS)


def check_writable(folder: Path, overwrite: bool) -> None:
    """Raise now if a save would fail or replace something, not after an epoch's work."""
    if not overwrite and (present := [name for name in FILES if (folder / name).exists()]):
        raise InputError(
            f"{folder} already holds {present[0]}; choose another --out, or pass --overwrite"
        )
    check_can_write_in(folder)


def save(model: LanguageModel, folder: Source, *, overwrite: bool = False) -> None:
    """Write a model where `load` can open it."""
    check_writable(Path(folder), overwrite)
    write(Path(folder), model._network.snapshot(), model._vocabulary, model.settings)


def write(
    folder: Path, tensors: dict[str, Tensor], vocabulary: Vocabulary, settings: Settings
) -> None:
    """Write every file in full before any takes its place, so that a failure loses nothing."""
    documents = {
        VOCABULARY: {"tokens": vocabulary.tokens, "counts": vocabulary.counts},
        SETTINGS: {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "settings": dataclasses.asdict(settings),
        },
    }
    try:
        with staging(folder) as place:
            for name, document in documents.items():
                text = json.dumps(document, indent=1, ensure_ascii=False)
                (place / name).write_text(text + "\n", encoding="utf-8")
            save_file(tensors, place / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot save the model in {folder}: {error}") from None


def load(folder: Source, *, device: str = "auto") -> LanguageModel:
    """Open a folder that `train` wrote. Nothing in it is run or unpickled."""
    folder, where = Path(folder), resolve_device(device)
    if not (folder / SETTINGS).is_file():
        problem = f"it has no {SETTINGS}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a model from `fewmax lm train`: {problem}")
    settings, vocabulary = _read_settings(folder / SETTINGS), _read_vocabulary(folder / VOCABULARY)
    try:
        tensors = load_file(folder / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise _damaged(folder / WEIGHTS, error) from None

    # Check the sizes before building anything from them.
    dim, mismatch = settings.dim, f"it does not match {SETTINGS} and {VOCABULARY}"
    shapes = {"embedding.weight": (len(vocabulary), dim)}
    for layer in range(min(settings.layers, len(tensors))):
        shapes[f"lstm.weight_hh_l{layer}"] = (4 * dim, dim)
    if any(name not in tensors or tensors[name].shape != shape for name, shape in shapes.items()):
        raise _damaged(folder / WEIGHTS, mismatch)
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        network = Network(vocabulary, settings)
    try:
        network.load_state_dict(tensors)
    except RuntimeError:
        raise _damaged(folder / WEIGHTS, mismatch) from None
    if not all(value.sum().isfinite() for value in network.state_dict().values()):
        raise _damaged(folder / WEIGHTS, "it holds NaN or infinity")
    return LanguageModel(network.to(where), vocabulary, settings)


def _damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Restore it from a copy, or train again")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(path, error) from None
    if not isinstance(document, dict):
        raise _damaged(path, "it is not a JSON object")
    return document


def _read_settings(path: Path) -> Settings:
    document = _read_json(path)
    if document.get("format") != FORMAT:
        raise InputError(f"{path.parent} is not a model from `fewmax lm train`: see its {SETTINGS}")
    version = document.get("format_version")
    if type(version) is not int or version < 1:
        raise _damaged(path, f"its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path.parent} has format version {version}, and this fewmax reads up to "
            f"{FORMAT_VERSION}; upgrade fewmax"
        )
    fields = document.get("settings")
    expected = {field.name for field in dataclasses.fields(Settings)}
    if not isinstance(fields, dict) or set(fields) != expected:
        raise _damaged(path, f"its settings must be {', '.join(sorted(expected))}")
    try:
        settings = Settings(**fields)
    except InputError as error:
        raise _damaged(path, error) from None
    if settings.tokenizer not in TOKENIZERS:
        raise _damaged(path, "it names no tokenizer")
    return settings


def _read_vocabulary(path: Path) -> Vocabulary:
    document = _read_json(path)
    tokens, counts = document.get("tokens"), document.get("counts")
    if not (isinstance(tokens, list) and isinstance(counts, list) and len(tokens) == len(counts)):
        raise _damaged(path, "it needs lists of tokens and counts, of one length")
    if not all(type(token) is str for token in tokens) or len(set(tokens)) != len(tokens):
        raise _damaged(path, "its tokens must be distinct strings")
    if not all(type(count) is int and 0 <= count < 2**63 for count in counts) or not any(counts):
        raise _damaged(path, "its counts must be whole numbers, and not all 0")
    if END_OF_LINE not in tokens or UNKNOWN not in tokens or len(tokens) < 3:
        raise _damaged(path, f"it needs the end token, {UNKNOWN} and at least one word")
    return Vocabulary(tokens, counts)
