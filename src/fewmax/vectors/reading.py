"""Read word2vec text and binary, GloVe and fastText's files, telling them apart by content.

Memory is never allocated from a header's counts, unless the file's size bears them out.
"""

import functools
import io
import os
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewmax._app.arrays import all_finite
from fewmax._app.settings import check_count
from fewmax._errors import InputError, option
from fewmax.text import reader, signatures
from fewmax.text.reader import Source
from fewmax.text.vocabulary import refuse_long_tokens
from fewmax.vectors import checkpoint, fasttext, search, tokenizer_file
from fewmax.vectors.cursor import Cursor, cannot_map, file_size, map_file
from fewmax.vectors.model import Vectors, ids_of
from fewmax.vectors.ngrams import Floats
from fewmax.vectors.rows import Batch, Rows, ScatteredRows, binary_rows, text_rows

SAMPLE_BYTES = 1 << 16
_HEADER = r"\s*([0-9]{1,19})[ \t]+([0-9]{1,19})[ \t]*"
_ENDS_IN_A_NUMBER = re.compile(rb"[ \t][-+.,]*(\d|nan|inf)([-+.,\de \t]|nan|inf)*$", re.IGNORECASE)
_PLAIN_ASCII = re.compile(rb"[ -~\t\r\n]{64,}")
_BAD_BYTES = re.compile("[\udc80-\udcff]+")
_CUT_WORD = re.compile("[^\udc80-\udcff]{5,}[\udc80-\udcff]{1,3}")
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_JSON = re.compile(rb'\s*(\{\s*"[^"\n]*"\s*:|\[\s*(\{\s*"|\[\s*["\d-][^\n]*,))')
_EXPORT = "load any vectors in it with its own library, and `vectors.save` them as `Vectors`"
_REMEDIES = {
    "a fastText model": "it is of the format that fastText itself gave up in 2017, so give the "
    ".vec file that was written beside it",
    "a pickle": "if gensim's `save` wrote it, export it with `save_word2vec_format`",
    "a NumPy array": "it has no words",
}


def load(
    file: Source, *, limit: int | None = None, encoding: str = "utf-8", mmap: bool = False
) -> Vectors:
    """Read a vector file or a fastText model, which may be compressed, or a checkpoint of `train`.

    Args:
        file: word2vec text or binary, GloVe, or fastText's `.vec` or `.bin`.
        limit: read only this many words. Files put frequent words first.
        encoding: that of the words.
        mmap: leave the vectors on disk, where processes share them. It needs an uncompressed
            binary file, which must not be changed in place while the model is in use.

    Raises:
        InputError: the file is cut short, damaged or of another kind.
    """
    return _read(file, limit, encoding, mmap, must_map=mmap)


def read_mapped(file: Source) -> Vectors:
    """Mapped if it can be. Not on Windows, where the file could then not be replaced."""
    return _read(file, None, "utf-8", os.name != "nt", must_map=False)


def _read(file: Source, limit: int | None, encoding: str, maps: bool, must_map: bool) -> Vectors:
    name = reader.name_of(file)
    reader.check_encoding(encoding)
    if limit is not None:
        check_count("limit", limit)
    with reader.open_only_file(file, _not_vectors) as (_, stream):
        if file_size(stream) is None:
            if must_map:
                raise cannot_map(name, "it is compressed, or a pipe")
            maps = False
        sample = stream.read(SAMPLE_BYTES)
        if checkpoint.is_checkpoint(sample):
            return checkpoint.read(Path(file)).vectors(limit)
        if sample.startswith(fasttext.MAGIC):
            model = fasttext.read(Cursor(stream, sample, name, maps), limit, encoding)
        else:
            if kind := signatures.identify(sample):
                raise _not_vectors(name, kind)
            if _JSON.match(sample):
                raise InputError(f"{name} is not a vector file: it is JSON; {_EXPORT}")
            encoding = reader.marked_encoding(sample) or encoding
            rest = iter(functools.partial(stream.read, reader.CHUNK_BYTES), b"")
            rows = _open_rows(sample, rest, name, encoding)
            if must_map and sample and rows.binary_start is None:
                raise cannot_map(name, "it is text")
            content = None
            if maps and rows.binary_start is not None:
                content = map_file(stream)[stream.tell() - len(sample) + rows.binary_start :]
            model = _read_rows(rows, stream, content, limit, name, encoding)
    if file != reader.STANDARD_INPUT:
        model._splitting = tokenizer_file.read(file)
    return model


def _read_rows(
    rows: Rows,
    stream: io.BufferedReader,
    content: NDArray[np.uint8] | None,
    limit: int | None,
    name: str,
    encoding: str,
) -> Vectors:
    """`content` is the file's rows, if it is to be mapped."""
    words: list[str] = []
    expected, values, offsets = _checked_count(rows, limit, stream, name), bytearray(), []
    matrix: Floats | None = None
    for more, part, places in _batches(rows, limit, name):
        if content is not None and places is not None:
            offsets.append(places)
        elif expected:  # several times as fast as growing
            matrix = np.empty((expected, part.shape[1]), "<f4") if matrix is None else matrix
            matrix[len(words) : len(words) + len(more)] = part
        else:
            values += part.tobytes()
        words += more
    if rows.declared is None and len(words) > 1:
        if all(map(_DECIMAL.fullmatch, words)):
            raise InputError(f"{name} is not a vector file: its lines have numbers, and no words")
        if all(len(word) > 2 and word[0] == word[-1] == '"' for word in words):  # as R writes
            words = [re.sub(r'["\\]"', '"', word[1:-1]) for word in words]
    count, words = len(words), _repair_spellings(words, name, encoding)
    kept: slice | list[int] = slice(None)
    if len(ids := ids_of(words)) < count:
        first_rows: dict[str, int] = {}
        repeats = [word for i, word in enumerate(words) if first_rows.setdefault(word, i) != i]
        warnings.warn(
            f"{name} has {len(repeats):,} rows that repeat a word, such as {repeats[0]!r}; "
            "each word keeps its first",
            stacklevel=4,
        )
        words, kept = list(first_rows), list(first_rows.values())
        ids = ids_of(words)
    table: search.Table
    if content is not None:
        table = ScatteredRows(content, np.concatenate(offsets)[kept], part.shape[1])
    else:
        matrix = np.frombuffer(values, "<f4").reshape(count, -1) if matrix is None else matrix
        table = matrix[kept]
    return Vectors._of(words, table, ids=ids)


def _not_vectors(name: str, kind: signatures.Kind) -> InputError:
    remedy = kind.remedy if kind.is_archive else _REMEDIES.get(kind.name, _EXPORT)
    return InputError(f"{name} is not a vector file: it is {kind.name}; {remedy}")


def _open_rows(sample: bytes, rest: Iterator[bytes], name: str, encoding: str) -> Rows:
    header = re.match(_HEADER.encode() + rb"\r?\n", sample)
    if header and not _looks_like_text(body := sample[header.end() :]):
        count, dim = _header_shape(header[1], header[2], name)
        batches = binary_rows(chain([body], rest), name, encoding, dim)
        return Rows(batches, count, 4 * dim + 1, header.end())
    blocks = reader.decode(chain([sample], rest), name, encoding, errors="surrogateescape")
    opening = ""
    while "\n" not in opening.lstrip() and len(opening) < 100 and (block := next(blocks, "")):
        opening += block
    if not (line := re.match(_HEADER + r"(?=\n|\Z)", opening)):
        return Rows(text_rows(chain([opening], blocks), name, None), None, 0)
    count, dim = _header_shape(line[1], line[2], name)
    body_text = "\n" * line[0].count("\n") + opening[line.end() :]
    return Rows(text_rows(chain([body_text], blocks), name, dim), count, 2 * dim)


def _looks_like_text(body: bytes) -> bool:
    lines = [line for line in body.splitlines()[:100] if line.strip()]
    numeric = sum(bool(_ENDS_IN_A_NUMBER.search(line[-64:])) for line in lines)
    return 2 * numeric >= len(lines) or bool(_PLAIN_ASCII.fullmatch(body))


def _header_shape(count: str | bytes, dim: str | bytes, name: str) -> tuple[int, int]:
    if not int(count) or not int(dim):
        raise InputError(f"{name} has no vectors: its header says {int(count)} × {int(dim)}")
    return int(count), int(dim)


def _checked_count(rows: Rows, limit: int | None, stream: io.BufferedReader, name: str) -> int:
    """The rows to expect, or 0 if nothing bears a header out. A file too small is refused."""
    if rows.declared is None or (size := file_size(stream)) is None:
        return 0
    count = min(rows.declared, limit or rows.declared)
    if size < count * rows.least_bytes:
        raise InputError(
            f"{name} is cut short, or its header is wrong: it promises {rows.declared:,} words, "
            f"which take at least {count * rows.least_bytes:,} bytes, and the file has {size:,}"
        )
    return count


def _batches(rows: Rows, limit: int | None, name: str) -> Iterator[Batch]:
    count = 0
    for words, matrix, offsets in rows.batches:
        wanted = slice(None if limit is None else limit - count)
        words, matrix = words[wanted], matrix[wanted]
        if not all_finite(matrix):
            row = int(np.isfinite(matrix).all(axis=1).argmin())
            raise InputError(
                f"{name}, row {count + row + 1:,}: the vector of {words[row]!r:.60} holds NaN "
                "or infinity, so the file is damaged, or its training diverged"
            )
        refuse_long_tokens(words, name)
        count += len(words)
        if rows.declared is not None and count > rows.declared:
            raise InputError(
                f"{name} has more rows than the {rows.declared:,} of its header; correct the header"
            )
        yield Batch(words, matrix, None if offsets is None else offsets[wanted])
        if count == limit:
            return
    if rows.declared is not None and count < rows.declared:
        raise InputError(
            f"{name} is cut short, or its header is wrong: it promises {rows.declared:,} words, "
            f"and has {count:,}"
        )
    if not count:
        raise InputError(f"{name} is empty")


def _repair_spellings(words: list[str], name: str, encoding: str) -> list[str]:
    """word2vec cuts a long word at a count of bytes, which can be inside a character."""
    if not _BAD_BYTES.search("".join(words)):
        return words
    foreign = {row: word for row, word in enumerate(words) if not word.isascii()}
    broken = [row for row, word in foreign.items() if _BAD_BYTES.search(word)]
    place = f"{name}, row {broken[0] + 1:,}: the word is not valid {encoding}"
    remedy = (
        f"If the words are in another encoding, pass {option('encoding')}, "
        "for example cp1252 or gb18030"
    )
    # In another encoding, most words beyond ASCII are broken, and not just at a long one's end.
    only_cut = sum(bool(_CUT_WORD.fullmatch(foreign[row])) for row in broken)
    if len(broken) - only_cut > len(foreign) - len(broken):
        raise InputError(f"{place}. {remedy}")
    count = f"{len(broken):,} words"
    warnings.warn(f"{place}. Bad bytes are read as \ufffd, in {count}. {remedy}", stacklevel=5)
    for row in broken:
        words[row] = _BAD_BYTES.sub("\ufffd", words[row])
    return words
