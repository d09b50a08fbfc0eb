"""Write word2vec's text and binary formats, or a fastText model."""

import bz2
import gzip
import lzma
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fewmax._app.activity import tracked
from fewmax._errors import InputError, option
from fewmax._io.files import committing, locked_file, real_path, saving
from fewmax._io.policy import check_replaceable, refuse_foreign_files
from fewmax.text.reader import Source
from fewmax.text.vocabulary import refuse_long_tokens
from fewmax.vectors import fasttext, tokenizer_file
from fewmax.vectors.model import Vectors
from fewmax.vectors.ngrams import Floats
from fewmax.vectors.settings import FORMATS

NUMBERS_AT_ONCE = 1 << 16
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
        if loses_subwords(format, path, bool(model.ngrams)):
            warnings.warn(subwords_advice(path), stacklevel=2)
        write(model, path, choose_format(format, path, bool(model.ngrams)), threads=1)


def choose_format(wanted: str | None, path: Path, has_subwords: bool) -> str:
    if wanted not in (None, *FORMATS):
        raise InputError(f"{option('format')} must be one of {', '.join(FORMATS)}; got {wanted!r}")
    return wanted or ("fasttext" if has_subwords and _is_named_binary(path) else "word2vec")


def loses_subwords(wanted: str | None, path: Path, has_subwords: bool) -> bool:
    return wanted is None and has_subwords and not _is_named_binary(path)


def subwords_advice(path: Path) -> str:
    return (
        f"by its name, {path} is word2vec text, which has no vectors for unseen words. To keep the "
        f"subwords, end its name in .bin. To drop them, pass {option('format', 'word2vec')}"
    )


def _is_named_binary(path: Path) -> bool:
    name = path.stem if path.suffix.lower() in _COMPRESSORS else path.name
    return name.lower().endswith(".bin")


def check_tokenizer_file(path: Path, argument: str = "out") -> None:
    if not tokenizer_file.is_ours(beside := tokenizer_file.beside(path)):
        refuse_foreign_files([beside], argument)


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


def write(model: Vectors, path: Path, format: str, threads: int) -> None:
    """Under `locked_file`. The vectors and their tokenizer's file are replaced together."""
    compress = _COMPRESSORS.get(path.suffix.lower())
    home, beside = real_path(path), tokenizer_file.beside(path)
    if model._splitting:
        check_tokenizer_file(path, "file")
    is_stale = not model._splitting and tokenizer_file.is_ours(beside)
    with saving(f"the vectors in {path}"), ExitStack() as files:
        folder = files.enter_context(committing(home.parent, home.name))
        if model._splitting:
            tokenizer_file.write(model._splitting, folder / beside.name)
        elif is_stale:  # an empty one says nothing, should a kill come before it is removed
            (folder / beside.name).touch()
        file = files.enter_context((folder / home.name).open("wb"))
        file = files.enter_context(compress(file)) if compress else file
        if format == "fasttext":
            file.writelines(fasttext.encode(model))
        else:
            file.write(f"{len(model)} {model.dim}\n".encode())
            file.writelines(_blocks(model, _binary if _is_named_binary(path) else _text, threads))
    if is_stale:
        beside.unlink()


def _blocks(
    model: Vectors, encode: Callable[[list[str], Floats], bytes], threads: int
) -> Iterator[bytes]:
    rows = max(1, NUMBERS_AT_ONCE // model.dim)
    starts, turn = range(0, len(model), rows), 8 * threads

    def block(start: int) -> bytes:
        part = slice(start, start + rows)
        return encode(model.words[part], fasttext.checked_rows(model._rows(part)))

    with ThreadPoolExecutor(threads) as pool:
        # In batches, to bound the memory in use.
        for first in tracked("writing the rows", range(0, len(starts), turn)):
            yield from pool.map(block, starts[first : first + turn])


def _binary(words: list[str], matrix: Floats) -> bytes:
    rows = zip(words, matrix, strict=True)
    return b"".join([b"%b %b\n" % (word.encode(), row.data) for word, row in rows])


def _text(words: list[str], matrix: Floats) -> bytes:
    from fewmax.vectors.formats.decimals import MAX_NUMBER_BYTES, write_lines

    spellings = np.frombuffer("".join(word + "\n" for word in words).encode(), np.uint8)
    text = np.empty(len(spellings) + matrix.size * MAX_NUMBER_BYTES, np.uint8)
    return text[: write_lines(spellings, matrix, text)].tobytes()
