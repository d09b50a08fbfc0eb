"""`save`: choose the format, check that it can hold the words, and replace the file."""

import bz2
import gzip
import lzma
import re
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fewmax._errors import InputError, option
from fewmax._io.files import committing, locked_file, real_path, saving
from fewmax._io.policy import check_replaceable
from fewmax.text.reader import Source
from fewmax.text.vocabulary import refuse_long_tokens
from fewmax.vectors.formats import fasttext, tokenizer_file, word2vec
from fewmax.vectors.model import Vectors
from fewmax.vectors.settings import FORMATS
from fewmax.vectors.store import Store

_UNWRITABLE = {
    "word2vec": re.compile("[ \t\r\n\0\ud800-\udfff]"),
    "fasttext": re.compile("[\0\ud800-\udfff]"),
}
_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115 (the caller closes it)
}


def save(
    model: Vectors, file: Source, *, overwrite: bool = False, format: str | None = None
) -> None:
    """Write word2vec binary to a name that ends in `.bin`, and word2vec text to any other.

    A further `.gz`, `.bz2` or `.xz` compresses the file. Both formats keep every bit of a vector.

    `format="fasttext"` writes a fastText model, which alone keeps subwords, counts and output
    vectors. It is the default for a model with subwords and a name that ends in `.bin`.

    Unless the text of training was split at whitespace, `FILE.tokenizer.json` says how it was.
    """
    with locked_file(path := Path(file), "file"):
        check_replaceable(path, overwrite, "file")
        check_words(model.words)
        write(model.store, path, choose_format(format, path, bool(model.ngrams)), threads=1)


def choose_format(wanted: str | None, path: Path, has_subwords: bool, strict: bool = False) -> str:
    """A file name that would lose the subwords gets a warning, or with `strict` an error."""
    if wanted not in (None, *FORMATS):
        raise InputError(f"{option('format')} must be one of {', '.join(FORMATS)}; got {wanted!r}")
    if wanted or not has_subwords:
        return wanted or "word2vec"
    if _is_named_binary(path):
        return "fasttext"
    advice = (
        f"by its name, {path} is word2vec text, which has no vectors for unseen words. To keep the "
        f"subwords, end its name in .bin. To drop them, pass {option('format', 'word2vec')}"
    )
    if strict:
        raise InputError(advice)
    warnings.warn(advice, stacklevel=3)
    return "word2vec"


def _is_named_binary(path: Path) -> bool:
    name = path.stem if path.suffix.lower() in _COMPRESSORS else path.name
    return name.lower().endswith(".bin")


def check_words(words: list[str]) -> None:
    refuse_long_tokens(words, "the vocabulary")
    if (spelt := escaped(words, "word2vec")) is not words:
        word = next(old for old, new in zip(words, spelt, strict=True) if old != new)
        raise InputError(
            f"the word {word!r:.60} cannot be saved: in a word2vec file, a word is not empty and "
            "has no space, tab, line end, NUL or lone surrogate. Replace them, for example by _"
        )


def escaped(words: list[str], format: str) -> list[str]:
    """`words` itself, or a copy with escapes such as `\\x09` for what the format cannot hold."""
    unwritable = _UNWRITABLE[format]
    if all(words) and not unwritable.search("".join(words)):
        return words
    spelt, taken = list(words), set(words)
    for row, word in enumerate(words):
        if (new := unwritable.sub(lambda found: f"\\x{ord(found[0]):02x}", word or "\0")) != word:
            while new in taken:
                new += "_"
            taken.add(new)
            spelt[row] = new
    return spelt


def write(store: Store, path: Path, format: str, threads: int) -> None:
    """Call it under `locked_file`. The vectors and their tokenizer's file are replaced together."""
    compress = _COMPRESSORS.get(path.suffix.lower())
    home, beside = real_path(path), tokenizer_file.beside(path)
    is_stale = store.splitting.is_default and tokenizer_file.FORMAT.recognises(beside)
    with saving(f"the vectors in {path}"), ExitStack() as files:
        folder = files.enter_context(committing(home.parent, home.name))
        if not store.splitting.is_default:
            tokenizer_file.check_replaceable(path, "file")
            tokenizer_file.FORMAT.write_json(folder / beside.name, asdict(store.splitting))
        elif is_stale:  # an empty file is ignored, should a kill come before it is removed
            (folder / beside.name).touch()
        file = files.enter_context((folder / home.name).open("wb"))
        file = files.enter_context(compress(file)) if compress else file
        if format == "fasttext":
            file.writelines(fasttext.encode(store))
        else:
            file.writelines(word2vec.encode(store, _is_named_binary(path), threads))
    if is_stale:
        beside.unlink()
