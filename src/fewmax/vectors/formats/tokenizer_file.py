"""The file beside word vectors that says how their text was split.

Neither word2vec's format nor fastText's has room for that, and new text must be split alike.
"""

import os
from pathlib import Path

from fewmax._io.archive import Format
from fewmax._io.files import committed_beside
from fewmax._io.policy import refuse_foreign_files
from fewmax._legacy.vectors import upgrade_tokenizer_file
from fewmax.text.reader import Source
from fewmax.text.tokenizers import TOKENIZERS
from fewmax.text.user_dict import user_dict_from_json
from fewmax.vectors.store import Splitting

FORMAT = Format(
    name="fewmax-vectors-tokenizer",
    version=2,
    content="tokenizer file",
    remedy="Restore it from a copy, or remove it",
)
SUFFIX = ".tokenizer.json"


def beside(vectors: Source) -> Path:
    return Path(os.path.realpath(vectors) + SUFFIX)


def check_replaceable(vectors: Source, argument: str = "out") -> None:
    """A user's own file of this name is never replaced."""
    if not FORMAT.recognises(path := beside(vectors)):
        refuse_foreign_files([path], argument)


def read(vectors: Source) -> Splitting:
    if not FORMAT.recognises(path := committed_beside(vectors, SUFFIX)):
        return Splitting()
    with FORMAT.reading(path):
        document = upgrade_tokenizer_file(FORMAT.read_json(path))
        if (name := document["tokenizer"]) not in TOKENIZERS:
            raise ValueError(f"there is no tokenizer {name!r}")
        return Splitting(tokenizer=name, user_dict=user_dict_from_json(document["user_dict"]))
