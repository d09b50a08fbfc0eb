"""Write word2vec's text and binary formats, or a fastText model."""

import bz2
import gzip
import lzma
import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fewmax._app.activity import tracked
from fewmax._app.files import locked, refuse_foreign_files, saving, staging
from fewmax._errors import InputError, occupied, option
from fewmax.text.reader import STANDARD_INPUT, Source
from fewmax.vectors import fasttext, segmenter_file
from fewmax.vectors.model import Vectors
from fewmax.vectors.ngrams import Floats
from fewmax.vectors.settings import FORMATS

NUMBERS_AT_ONCE = 1 << 16
_UNWRITABLE = re.compile("[ \t\r\n\0\ud800-\udfff]")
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
    """
    with locked_output(path := Path(file), "file"):
        check_replaceable(path, overwrite, "file")
        check_words(model.words)
        write(model, path, choose_format(format, path, bool(model.ngrams)), threads=1)


def choose_format(wanted: str | None, path: Path, has_subwords: bool) -> str:
    if wanted not in (None, *FORMATS):
        raise InputError(f"{option('format')} must be one of {', '.join(FORMATS)}; got {wanted!r}")
    if wanted is None and has_subwords and not _is_named_binary(path):
        warnings.warn(
            f"{path} gets word2vec text, which has no vectors for unseen words. To keep the "
            f"subwords, end its name in .bin, or pass {option('format', 'fasttext')}",
            stacklevel=3,
        )
    return wanted or ("fasttext" if has_subwords and _is_named_binary(path) else "word2vec")


def _is_named_binary(path: Path) -> bool:
    name = path.stem if path.suffix.lower() in _COMPRESSORS else path.name
    return name.lower().endswith(".bin")


def check_segmenter_file(path: Path, argument: str = "out") -> None:
    if not segmenter_file.is_ours(beside := segmenter_file.beside(path)):
        refuse_foreign_files([beside], argument)


def locked_output(path: Path, argument: str = "out") -> AbstractContextManager[None]:
    """Lock `path`, or the file that it links to."""
    if str(path) == STANDARD_INPUT or (path.exists() and not path.is_file()):
        raise InputError(f"cannot write to {path}: {option(argument)} must name an ordinary file")
    home = Path(os.path.realpath(path))
    return locked(home.parent, home.name, argument)


def check_replaceable(path: Path, overwrite: bool, argument: str = "out") -> None:
    if not overwrite and path.exists() and path.stat().st_size:
        raise occupied(f"{path} already exists", argument)


def check_words(words: list[str]) -> None:
    if not all(words) or _UNWRITABLE.search("".join(words)):
        word = next(word for word in words if not word or _UNWRITABLE.search(word))
        raise InputError(
            f"the word {word!r:.60} cannot be saved: in a word2vec file, a word is not empty and "
            "has no space, tab, line end, NUL or lone surrogate. Replace them, for example by _"
        )


def write(model: Vectors, path: Path, format: str, threads: int) -> None:
    compress = _COMPRESSORS.get(path.suffix.lower())
    home, beside = Path(os.path.realpath(path)), segmenter_file.beside(path)
    if model._user_dict:
        check_segmenter_file(path, "file")
    with saving(f"the vectors in {path}"), ExitStack() as files:
        folder = files.enter_context(staging(home.parent, home.name))
        if model._user_dict:
            segmenter_file.write(model._user_dict, folder / beside.name)
        file = files.enter_context((folder / home.name).open("wb"))
        file = files.enter_context(compress(file)) if compress else file
        if format == "fasttext":
            file.writelines(fasttext.encode(model))
        else:
            file.write(f"{len(model)} {model.dim}\n".encode())
            file.writelines(_blocks(model, _binary if _is_named_binary(path) else _text, threads))
    if not model._user_dict and segmenter_file.is_ours(beside):  # of the vectors just replaced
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
    from fewmax._kernels.cpu.decimals import MAX_NUMBER_BYTES, write_lines

    spellings = np.frombuffer("".join(word + "\n" for word in words).encode(), np.uint8)
    text = np.empty(len(spellings) + matrix.size * MAX_NUMBER_BYTES, np.uint8)
    return text[: write_lines(spellings, matrix, text)].tobytes()
