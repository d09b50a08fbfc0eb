"""Read and write word2vec's text and binary formats. GloVe's is the text without its header.

Memory is never allocated from a header's counts, unless the file's size bears them out.
"""

import functools
import re
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

from fewmax._app.activity import tracked
from fewmax._app.arrays import all_finite
from fewmax._errors import InputError, option
from fewmax.text import reader
from fewmax.text.vocabulary import refuse_long_tokens
from fewmax.vectors.formats.binary_file import BinaryFile, ScatteredRows, storable
from fewmax.vectors.formats.binary_rows import BinaryRows
from fewmax.vectors.formats.text_rows import not_vectors, text_rows
from fewmax.vectors.search import Floats
from fewmax.vectors.store import Store

NUMBERS_AT_ONCE = 1 << 16
_HEADER = r"\s*([0-9]{1,19})[ \t]+([0-9]{1,19})[ \t]*"
_ENDS_IN_A_NUMBER = re.compile(rb"[ \t][-+.,]*(\d|nan|inf)([-+.,\de \t]|nan|inf)*$", re.IGNORECASE)
_PLAIN_ASCII = re.compile(rb"[ -~\t\r\n]{64,}")
_BAD_BYTES = re.compile("[\udc80-\udcff]+")
_CUT_WORD = re.compile("[^\udc80-\udcff]{5,}[\udc80-\udcff]{1,3}")
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)

Batches = Iterable[tuple[list[str], Floats]]


def read(file: BinaryFile, sample: bytes, limit: int | None, encoding: str) -> Store:
    """`sample` has been read from the file already. Only a binary file is ever mapped."""
    name, encoding = file.name, reader.marked_encoding(sample) or encoding
    rest = iter(functools.partial(file.stream.read, reader.CHUNK_BYTES), b"")
    batches: Batches
    if is_binary(sample):
        line, _, body = sample.lstrip().partition(b"\n")
        declared, dim = _shape(line.decode(), name)
        first_row = file.stream.tell() - len(body) if file.is_mapped else 0
        batches, row_bytes = BinaryRows(chain([body], rest), name, encoding, dim), 4 * dim + 1
    else:
        blocks = reader.decode(chain([sample], rest), name, encoding, errors="surrogateescape")
        declared, dim, blocks = _text_header(blocks, name)
        batches, row_bytes = text_rows(blocks, name, dim), 2 * dim
    expected = 0 if file.size is None else min(declared, limit or declared)
    if file.size is not None and file.size < expected * row_bytes:
        raise _cut_short(name, declared, f"only {file.size:,} bytes")

    checked = _checked(batches, declared, limit, name)
    if file.is_mapped and isinstance(batches, BinaryRows):
        words = [word for batch, _ in checked for word in batch]
        offsets = np.concatenate(batches.offsets)[: len(words)] + first_row
        table: Floats | ScatteredRows = ScatteredRows(file.map(), offsets, dim)
    else:
        words, table = _gather(checked, expected, dim)
    words = _repair_spellings(words if declared else _without_header(words, name), name, encoding)
    store = Store(words=words, table=table)
    return store if len(store.ids) == len(words) else _without_repeats(words, table, name)


def is_binary(sample: bytes) -> bool:
    """Whether the start of a file is a header, and then something other than lines of numbers."""
    if not (header := re.match(_HEADER.encode() + rb"\r?\n", sample)):
        return False
    body = sample[header.end() :]
    lines = [line for line in body.splitlines()[:100] if line.strip()]
    numeric = sum(bool(_ENDS_IN_A_NUMBER.search(line[-64:])) for line in lines)
    return 2 * numeric < len(lines) and not _PLAIN_ASCII.fullmatch(body)


def _text_header(blocks: Iterator[str], name: str) -> tuple[int, int, Iterator[str]]:
    """The header's two counts, or zeros if there is none, and the text with the header blanked."""
    opening = ""
    while "\n" not in opening.lstrip() and len(opening) < 100 and (block := next(blocks, "")):
        opening += block
    if not (header := re.match(_HEADER + r"(?=\n|\Z)", opening)):
        return 0, 0, chain([opening], blocks)
    blanked = "\n" * header[0].count("\n") + opening[header.end() :]
    return *_shape(header[0], name), chain([blanked], blocks)


def _shape(header: str, name: str) -> tuple[int, int]:
    count, dim = map(int, header.split())
    if not count or not dim:
        raise InputError(f"{name} has no vectors: its header says {count} × {dim}")
    return count, dim


def _cut_short(name: str, declared: int, found: str) -> InputError:
    return InputError(
        f"{name} is cut short, or its header is wrong: it promises {declared:,} words, "
        f"and has {found}"
    )


def _checked(batches: Batches, declared: int, limit: int | None, name: str) -> Batches:
    """The first `limit` rows. `declared` is the header's count, or 0 if there is no header."""
    count = 0
    for words, matrix in batches:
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
        if count > declared > 0:
            raise InputError(
                f"{name} has more rows than the {declared:,} of its header; correct the header"
            )
        yield words, matrix
        if count == limit:
            return
    if count < declared:
        raise _cut_short(name, declared, f"{count:,}")
    if not count:
        raise InputError(f"{name} is empty")


def _gather(batches: Batches, expected: int, dim: int) -> tuple[list[str], Floats]:
    """Filling a matrix of `expected` rows is several times as fast as growing one."""
    words: list[str] = []
    matrix, grown = np.empty((expected, dim), "<f4") if expected else None, bytearray()
    for more, rows in batches:
        if matrix is None:
            grown += rows.tobytes()
        else:
            matrix[len(words) : len(words) + len(more)] = rows
        words += more
    return words, np.frombuffer(grown, "<f4").reshape(len(words), -1) if matrix is None else matrix


def _without_header(words: list[str], name: str) -> list[str]:
    """A file without a header may be a bare matrix, or R's `write.table`, which quotes words."""
    if len(words) > 1 and all(map(_DECIMAL.fullmatch, words)):
        raise not_vectors(name, "its lines have numbers, and no words")
    if len(words) > 1 and all(len(word) > 2 and word[0] == word[-1] == '"' for word in words):
        return [re.sub(r'["\\]"', '"', word[1:-1]) for word in words]
    return words


def _without_repeats(words: list[str], table: Floats | ScatteredRows, name: str) -> Store:
    first_rows: dict[str, int] = {}
    repeats = [word for row, word in enumerate(words) if first_rows.setdefault(word, row) != row]
    warnings.warn(
        f"{name} has {len(repeats):,} rows that repeat a word, such as {repeats[0]!r}; "
        "each word keeps its first",
        stacklevel=5,
    )
    kept = np.array(list(first_rows.values()))
    table = table[kept] if isinstance(table, np.ndarray) else table.select(kept)
    return Store(words=list(first_rows), table=table)


def _repair_spellings(words: list[str], name: str, encoding: str) -> list[str]:
    """word2vec cuts a long word at a count of bytes, which can be inside a character."""
    if not _BAD_BYTES.search("".join(words)):
        return words
    broken = [row for row, word in enumerate(words) if _BAD_BYTES.search(word)]
    problem = f"{name}, row {broken[0] + 1:,}: the word is not valid {encoding}"
    remedy = f"For another encoding, pass {option('encoding')}, such as cp1252 or gb18030"
    # In another encoding, most words beyond ASCII are broken, and not just at a long one's end.
    intact = sum(not word.isascii() for word in words) - len(broken)
    if sum(not _CUT_WORD.fullmatch(words[row]) for row in broken) > intact:
        raise InputError(f"{problem}. {remedy}")
    count = f"{len(broken):,} words"
    warnings.warn(f"{problem}. Bad bytes are read as \ufffd, in {count}. {remedy}", stacklevel=5)
    return [_BAD_BYTES.sub("\ufffd", word) for word in words]


def encode(store: Store, as_binary: bool, threads: int) -> Iterator[bytes]:
    rows = max(1, NUMBERS_AT_ONCE // store.dim)
    starts, at_once = range(0, len(store.words), rows), 8 * threads  # bounds the memory in use

    def encode_block(start: int) -> bytes:
        block = slice(start, start + rows)
        return (_binary if as_binary else _text)(store.words[block], storable(store.rows(block)))

    yield f"{len(store.words)} {store.dim}\n".encode()
    with ThreadPoolExecutor(threads) as pool:
        for first in tracked("writing the rows", range(0, len(starts), at_once)):
            yield from pool.map(encode_block, starts[first : first + at_once])


def _binary(words: list[str], matrix: Floats) -> bytes:
    rows = zip(words, matrix, strict=True)
    return b"".join([b"%b %b\n" % (word.encode(), row.data) for word, row in rows])


def _text(words: list[str], matrix: Floats) -> bytes:
    from fewmax.vectors.formats.decimals import MAX_NUMBER_BYTES, write_lines  # imports Numba

    spellings = np.frombuffer("".join(word + "\n" for word in words).encode(), np.uint8)
    text = np.empty(len(spellings) + matrix.size * MAX_NUMBER_BYTES, np.uint8)
    return text[: write_lines(spellings, matrix, text)].tobytes()
