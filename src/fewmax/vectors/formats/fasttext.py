"""fastText's model file, versions 11 and 12. All numbers are little-endian.

header    `_Header`
entries   for each word and label: its bytes, a NUL, an int64 count and a byte for its type
inputs    a byte for "quantised", int64 rows and columns, and float32s: words, then buckets
outputs   the same, with a row for each word
"""

import re
import struct
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._app.activity import tracked
from fewmax._app.arrays import all_finite
from fewmax._app.system import usable_memory
from fewmax._errors import InputError, option
from fewmax.text.tokenizers import MAX_TOKEN_BYTES
from fewmax.vectors import search
from fewmax.vectors.formats.binary_file import BinaryFile, ScatteredRows, storable
from fewmax.vectors.search import Floats
from fewmax.vectors.settings import MAX_NGRAM
from fewmax.vectors.store import History, Store
from fewmax.vectors.subwords.ngrams import Ngrams, SubwordTable

MAGIC, VERSIONS = b"\xba\x16\x4f\x2f", (11, 12)
MAX_DIM, MAX_INT = 1 << 16, 2**31 - 1
_MODELS = {1: "cbow", 2: "skipgram", 3: "supervised"}
_LOSSES = {1: "hs", 2: "ns", 3: "softmax", 4: "ova"}
_COPIED = ("tokens", "window", "epochs", "min_count", "samples", "subsample")  # in `History` too
_HEADER, _ENTRY, _TABLE = map(struct.Struct, ("<4s13id3i2q", "<qb", "<?2q"))
_ENTRIES = re.compile(rb"([^\0]*+)\0(.{%d})|.+" % _ENTRY.size, re.DOTALL)  # or an unfinished one


class _Header(NamedTuple):
    magic: bytes
    version: int
    dim: int
    window: int
    epochs: int
    min_count: int
    samples: int
    word_ngrams: int
    loss: int
    model: int
    buckets: int
    shortest: int
    longest: int
    rate_updates: int
    subsample: float
    entries: int
    words: int
    labels: int
    tokens: int
    pruned: int  # the size of a quantised model's index of buckets, or −1


def read(file: BinaryFile, limit: int | None, encoding: str) -> Store:
    header = _Header._make(file.unpack(_HEADER))
    _check_header(header, file.name)
    kept, row_bytes = min(header.words, limit or header.words), 4 * header.dim
    # The entries may be many, so check the size first. A quantised model's tables are smaller.
    file.require(header.entries * (1 + _ENTRY.size) + 2 * _TABLE.size)
    spellings, counts = _read_entries(file, header, kept)
    _check_table(file, header.words + header.buckets, header.dim)
    file.require((2 * header.words + header.buckets) * row_bytes + _TABLE.size)
    has_ngrams = header.buckets > 0 and header.longest >= max(1, header.shortest)
    needed = (2 * kept + header.buckets * has_ngrams) * row_bytes
    if not file.is_mapped and needed > usable_memory():
        raise InputError(
            f"{file.name} needs {needed >> 30:,} GiB by its header, and the machine has "
            f"{usable_memory() >> 30:,}; pass {option('mmap', True)}, with an uncompressed file"
        )
    word_rows = file.table(header.words, kept, header.dim)
    shared = file.table(header.buckets, header.buckets * has_ngrams, header.dim)
    _check_table(file, header.words, header.dim, may_be_flagged=True)
    outputs = file.table(header.words, kept, header.dim)
    if file.stream.peek(1):
        raise _damaged(file.name, "it goes on after its last table")
    # Buckets are checked as they are used: fastText can leave junk in one that no word has.
    if not file.is_mapped and not (all_finite(word_rows) and all_finite(outputs)):
        raise _damaged(file.name, "it holds NaN or infinity")

    words, misspelt = _decode(spellings, file.name, encoding)
    history = History(
        counts=counts,
        outputs=outputs,
        model=_MODELS[header.model],
        loss=_LOSSES[header.loss],
        **{name: getattr(header, name) for name in _COPIED},
    )
    table: search.Table = word_rows
    if has_ngrams:
        ngrams = Ngrams(
            shortest=max(1, header.shortest),
            longest=header.longest,
            buckets=header.buckets,
            encoding=encoding,
            misspelt=misspelt,
        )
        table = SubwordTable(ngrams=ngrams, words=words, word_rows=word_rows, shared=shared)
    elif file.is_mapped:  # the rows may lie at an offset where BLAS would not take them
        offsets = np.arange(kept) * row_bytes
        table = ScatteredRows(word_rows.view(np.uint8).ravel(), offsets, header.dim)
    store = Store(words=words, table=table, history=history)
    if len(store.ids) < kept:
        repeat = next(word for row, word in enumerate(words) if store.ids[word] != row)
        raise _damaged(file.name, f"it has the word {repeat!r:.60} twice")
    return store


def _damaged(name: str, cause: str) -> InputError:
    return InputError(f"{name} is a damaged fastText model: {cause}")


def _quantised(name: str) -> InputError:
    return InputError(
        f"{name} is a quantised fastText model (.ftz), which fewmax does not open; "
        "give the .bin or .vec file of an unsupervised model"
    )


def _check_header(header: _Header, name: str) -> None:
    if header.version not in VERSIONS:
        raise InputError(
            f"{name} is a fastText model of version {header.version}, and fewmax reads 11 and 12; "
            "give the .vec file that fastText wrote beside it"
        )
    if header.pruned >= 0:
        raise _quantised(name)
    for what, value, least, most in [
        ("kind of model", header.model, 1, len(_MODELS)),
        ("kind of loss", header.loss, 1, len(_LOSSES)),
        ("dim", header.dim, 1, MAX_DIM),
        ("minn", header.shortest, 0, MAX_INT),
        ("maxn", header.longest, 0, MAX_NGRAM),
        ("number of words", header.words, 1, MAX_INT),
        ("number of buckets", header.buckets, 0, MAX_INT - header.words),
        ("number of entries", header.entries, header.words, MAX_INT),
    ]:
        if not least <= value <= most:
            raise InputError(
                f"{name} is a fastText model that is damaged or past a limit: its {what} is "
                f"{value:,}, and must be from {least:,} to {most:,}"
            )


def _read_entries(
    file: BinaryFile, header: _Header, kept: int
) -> tuple[list[bytes], NDArray[np.int64]]:
    """Labels come last. An unsupervised model has them if its text had `__label__` in it."""
    spellings: list[bytes] = []
    numbers, unfinished, left = bytearray(), b"", header.entries
    while left:
        block = unfinished + file.ahead()
        found = [entry for entry in _ENTRIES.findall(block) if entry[1]][:left]
        used = sum(len(spelling) for spelling, _ in found) + len(found) * (1 + _ENTRY.size)
        spellings += [spelling for spelling, _ in found[: kept - len(spellings)]]
        numbers += b"".join([packed for _, packed in found])
        if len(block.partition(b"\0")[0]) > MAX_TOKEN_BYTES:
            cause = f"word {header.entries - left + 1:,} is longer than {MAX_TOKEN_BYTES:,} bytes"
            raise _damaged(file.name, cause)
        left -= len(found)
        file.stream.read((len(block) if left else used) - len(unfinished))
        unfinished = block[used:]
    entries = np.frombuffer(numbers, [("count", "<i8"), ("is_label", "i1")])
    is_label = np.arange(header.entries) >= header.words
    if len(wrong := np.flatnonzero((entries["count"] < 0) | (entries["is_label"] != is_label))):
        raise _damaged(file.name, f"entry {wrong[0] + 1:,} does not fit its header's counts")
    if file.stream.peek(1)[:1] == b"\1":
        raise _quantised(file.name)
    if _MODELS[header.model] == "supervised":
        raise InputError(
            f"{file.name} is a supervised fastText model, a classifier, which fewmax does not "
            "open; for its words' vectors, give the .vec file that fastText wrote beside it"
        )
    return spellings, entries["count"][:kept].astype(np.int64)


def _check_table(file: BinaryFile, rows: int, dim: int, may_be_flagged: bool = False) -> None:
    """fastText sets the outputs' flag after `-qout`, even where it has quantised nothing."""
    is_quantised, *shape = file.unpack(_TABLE)
    if shape != [rows, dim] or is_quantised > may_be_flagged:
        found = f"{shape[0]:,} × {shape[1]:,}"
        raise _damaged(file.name, f"a table is {found}, and its header says {rows:,} × {dim:,}")


def _decode(spellings: list[bytes], name: str, encoding: str) -> tuple[list[str], dict[str, bytes]]:
    """fastText's words are bytes. Escapes keep the invalid ones distinct."""
    words, misspelt = [], {}
    for spelling in spellings:
        try:
            words.append(spelling.decode(encoding))
        except UnicodeError:
            words.append(spelling.decode("utf-8", "backslashreplace"))
            misspelt[words[-1]] = spelling
    if misspelt:
        warnings.warn(
            f"{name} has {len(misspelt):,} words that are not valid {encoding}, such as "
            f"{next(iter(misspelt)):.60}, which are read with escapes. If its words are in "
            f"another encoding, pass {option('encoding')}",
            stacklevel=5,
        )
    return words, misspelt


def check_writable(words: int, dim: int, buckets: int) -> None:
    if dim > MAX_DIM or words + buckets > MAX_INT:
        raise InputError(
            f"a fastText model has at most {MAX_INT:,} words and buckets, of {MAX_DIM:,} numbers; "
            f"this one has {words + buckets:,}, of {dim:,}"
        )


def encode(store: Store) -> Iterator[bytes | memoryview]:
    """Plain vectors get counts that fall with their rank, and outputs of zero."""
    subwords, size, dim = store.subwords, len(store.words), store.dim
    history = store.history or History(
        counts=np.arange(size, 0, -1),
        outputs=np.broadcast_to(np.float32(0), (size, dim)),
        tokens=size * (size + 1) // 2,
    )
    ngrams = subwords.ngrams if subwords else Ngrams(shortest=0, longest=0, buckets=0)
    check_writable(size, dim, ngrams.buckets)
    header = _Header(
        magic=MAGIC,
        version=VERSIONS[-1],
        dim=dim,
        word_ngrams=1,
        loss=next(code for code, name in _LOSSES.items() if name == history.loss),
        model=next(code for code, name in _MODELS.items() if name == history.model),
        buckets=ngrams.buckets,
        shortest=ngrams.shortest,
        longest=ngrams.longest,
        rate_updates=100,
        entries=size,
        words=size,
        labels=0,
        pruned=-1,
        **{name: getattr(history, name) for name in _COPIED},
    )
    yield _HEADER.pack(*header)
    for word, count in zip(store.words, history.counts.tolist(), strict=True):
        yield ngrams.spell(word) + b"\0" + _ENTRY.pack(count, 0)
    yield _TABLE.pack(False, size + ngrams.buckets, dim)
    for block in search.blocks(size):
        yield _row_bytes(subwords.word_rows[block] if subwords else store.rows(block))
    if subwords:
        for block in tracked("writing the buckets", search.blocks(ngrams.buckets)):
            yield _row_bytes(subwords.bucket_rows(block))
    yield _TABLE.pack(False, size, dim)
    yield from (_row_bytes(history.outputs[block]) for block in search.blocks(size))


def _row_bytes(rows: Floats) -> memoryview:
    return storable(rows).data.cast("B")
