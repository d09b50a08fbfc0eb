"""The file beside word vectors that says how their text was split.

Neither word2vec's format nor fastText's has room for that, and new text must be split alike.
"""

import os
from pathlib import Path
from typing import NamedTuple

from fewmax._io.archive import Format
from fewmax._io.files import committed_beside
from fewmax.text.reader import Source
from fewmax.text.tokenizers import TOKENIZERS
from fewmax.text.user_dict import UserDict, user_dict_from_json

FORMAT = Format(
    name="fewmax-vectors-tokenizer",
    version=2,
    content="tokenizer file",
    remedy="Restore it from a copy, or remove it",
)
SUFFIX = ".tokenizer.json"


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
    return FORMAT.recognises(path)


def write(splitting: Splitting, path: Path) -> None:
    FORMAT.write_json(path, splitting._asdict())


def read(vectors: Source) -> Splitting | None:
    if not is_ours(path := committed_beside(vectors, SUFFIX)):
        return None
    with FORMAT.reading(path):
        document = FORMAT.read_json(path)
        name = "jieba" if document["format_version"] == 1 else document["tokenizer"]
        if name not in TOKENIZERS:
            raise ValueError(f"there is no tokenizer {name!r}")
        return Splitting(name, user_dict_from_json(document["user_dict"]))
