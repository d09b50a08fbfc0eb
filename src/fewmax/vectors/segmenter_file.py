"""The file beside word vectors that holds their user dictionary.

Neither word2vec's format nor fastText's has room for it, and text must later be segmented alike.
"""

import json
import os
from pathlib import Path

from fewmax._app.files import first_bytes
from fewmax._errors import InputError, newer_format
from fewmax.text.reader import Source
from fewmax.text.user_dict import UserDict, user_dict_from_json

FORMAT, FORMAT_VERSION = "fewmax-vectors-tokenizer", 1


def beside(vectors: Source) -> Path:
    return Path(os.path.realpath(vectors) + ".tokenizer.json")


def is_ours(path: Path) -> bool:
    return os.path.isfile(path) and f'"{FORMAT}"'.encode() in first_bytes(path)  # noqa: PTH113 (a long name raises in Path's)


def write(user_dict: UserDict, path: Path) -> None:
    description = {"format": FORMAT, "format_version": FORMAT_VERSION, "user_dict": user_dict}
    path.write_text(json.dumps(description, ensure_ascii=False), "utf-8")


def read(path: Path) -> UserDict:
    if not is_ours(path):
        return ()
    try:
        description = json.loads(path.read_bytes())
        if (version := description["format_version"]) <= FORMAT_VERSION:
            return user_dict_from_json(description["user_dict"])
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged ({error!s:.100}); restore it from a copy, or remove it"
        ) from None
    raise newer_format(path, version, FORMAT_VERSION)
