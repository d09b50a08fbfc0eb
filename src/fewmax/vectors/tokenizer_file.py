"""The file beside word vectors that says how their text was split.

Neither word2vec's format nor fastText's has room for that, and new text must be split alike.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

from fewmax._app.files import committed, first_bytes
from fewmax._errors import InputError, newer_format
from fewmax.text.reader import Source
from fewmax.text.tokenizers import TOKENIZERS
from fewmax.text.user_dict import UserDict, user_dict_from_json

FORMAT, FORMAT_VERSION, SUFFIX = "fewmax-vectors-tokenizer", 2, ".tokenizer.json"


class Splitting(NamedTuple):
    """A tokenizer's name and its user dictionary."""

    tokenizer: str
    user_dict: UserDict = ()

    @classmethod
    def of(cls, tokenizer: str, user_dict: UserDict) -> "Splitting | None":
        """None for tokens that were split at whitespace, or by the caller: they need no file."""
        return None if tokenizer in ("auto", "whitespace") else cls(tokenizer, user_dict)


def beside(vectors: Source) -> Path:
    return Path(os.path.realpath(vectors) + SUFFIX)


def is_ours(path: Path) -> bool:
    return os.path.isfile(path) and f'"{FORMAT}"'.encode() in first_bytes(path)  # noqa: PTH113 (a long name raises in Path's)


def write(splitting: Splitting, path: Path) -> None:
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, **splitting._asdict()}
    path.write_text(json.dumps(description, ensure_ascii=False), "utf-8")


def read(vectors: Source) -> Splitting | None:
    if not is_ours(path := committed(vectors, SUFFIX)):
        return None
    try:
        description = json.loads(path.read_bytes())
        if (version := description["format_version"]) <= FORMAT_VERSION:
            name = "jieba" if version == 1 else description["tokenizer"]
            if name not in TOKENIZERS:
                raise ValueError(f"there is no tokenizer {name!r}")
            return Splitting(name, user_dict_from_json(description["user_dict"]))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged ({error!s:.100}); restore it from a copy, or remove it"
        ) from None
    raise newer_format(path, version, FORMAT_VERSION)
