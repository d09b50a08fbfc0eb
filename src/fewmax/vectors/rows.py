"""Parse the rows of a vector file, a batch at a time. Bad bytes in a word become surrogates."""

import codecs
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError, option
from fewmax.text.reader import split_lines
from fewmax.text.tokenizers import MAX_TOKEN_BYTES
from fewmax.vectors.ngrams import Floats

MIN_NUMBERS_TO_COMPARE = 16
MAX_PHRASE_BYTES = 100  # of a binary file's word, after its first space
ORDINARY_SIZES = 1e-12, 1e6
_PHRASE_END = re.compile(rb"[^\0-\x1f]{0,%d} " % (MAX_PHRASE_BYTES - 1))
# Only these separate fields. Any other space, such as a no-break one, belongs to a word.
_GAP = re.compile("[ \t]+")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)


class Batch(NamedTuple):
    """`offsets` are where a binary file's floats start, counted from its first row."""

    words: list[str]
    matrix: Floats
    offsets: NDArray[np.int64] | None = None


class ScatteredRows:
    """The rows of floats that start at any `offsets` of `content`."""

    def __init__(self, content: NDArray[np.uint8], offsets: NDArray[np.int64], dim: int) -> None:
        self._content, self._offsets, self.shape = content, offsets, (len(offsets), dim)

    def __getitem__(self, ids: slice | NDArray[np.intp]) -> Floats:
        windows = np.lib.stride_tricks.sliding_window_view(self._content, 4 * self.shape[1])
        return windows[self._offsets[ids]].view("<f4")


class Rows(NamedTuple):
    """`declared` is the header's number of rows, each of `least_bytes` or more."""

    batches: Iterator[Batch]
    declared: int | None
    least_bytes: int
    binary_start: int | None = None


def binary_rows(chunks: Iterable[bytes], name: str, encoding: str, dim: int) -> Iterator[Batch]:
    """A word, a space and little-endian floats. Some writers put a newline after each row."""
    unread, rows_read, searched = bytearray(), 0, 0
    has_newlines, passed = False, 0
    for chunk in chain(filter(None, chunks), [b""]):
        unread += chunk
        if rows_read > 1 and (regular := _regular_rows(unread, encoding, dim, has_newlines)):
            end = int(regular[2][-1]) + 4 * dim
            yield Batch(regular[0], regular[1], regular[2] + passed)
            del unread[:end]
            rows_read, passed, searched = rows_read + len(regular[0]), passed + end, 0
        words: list[str] = []
        values, start, offsets = bytearray(), 0, []
        needed = 4 * dim + (MAX_PHRASE_BYTES + 1 if chunk else 0)
        while 0 <= (space := unread.find(b" ", max(start, searched))) < len(unread) - needed:
            if rows_read + len(words) == 1:
                has_newlines = unread[start] == ord("\n")
            if _PHRASE_END.match(unread, space + 1):
                space = _end_of_word(unread, start, space, dim, has_newlines)
            word = unread[start:space]
            word = word.lstrip(b"\r\n") or word[has_newlines:]
            try:
                words.append(word.decode(encoding, "surrogateescape"))
            except UnicodeError:
                raise InputError(
                    f"the words of {name} are not {encoding}; see {option('encoding')}"
                ) from None
            start = space + 1 + 4 * dim
            values += unread[space + 1 : start]
            offsets.append(passed + space + 1)
        searched = (space if space >= 0 else len(unread)) - start
        del unread[:start]
        passed += start
        if searched > MAX_TOKEN_BYTES + 2:  # a line end may come before the word
            raise InputError(
                f"{name}, row {rows_read + len(words) + 1:,}: the word is longer than "
                f"{MAX_TOKEN_BYTES:,} bytes, so the file is damaged or of another kind"
            )
        if words:
            rows_read += len(words)
            yield Batch(words, np.frombuffer(values, "<f4").reshape(-1, dim), np.array(offsets))
    if unread.strip():
        raise InputError(
            f"{name} is cut short, or its header is wrong: it ends inside row {rows_read + 1:,}"
        )


def _regular_rows(
    unread: bytearray, encoding: str, dim: int, has_newlines: bool
) -> tuple[list[str], Floats, NDArray[np.int64]] | None:
    """The rows of a chunk all at once, or None if a word may hold a space. Some bytes stay over."""
    end = len(unread) - MAX_PHRASE_BYTES - 1
    if end <= 4 * dim or codecs.lookup(encoding).name != "utf-8":
        return None
    # The last match is what is left after the whole rows.
    spellings = re.compile(rb"([^ ]*+) .{%d}(?=.)|.+" % (4 * dim), re.S).findall(unread, 0, end)[
        :-1
    ]
    lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))
    if not len(lengths) or lengths.min() <= has_newlines or lengths.max() > MAX_TOKEN_BYTES:
        return None
    offsets = (lengths + 1 + 4 * dim).cumsum() - 4 * dim
    content = np.frombuffer(unread, np.uint8)
    matrix = ScatteredRows(content, offsets, dim)[:]
    text = b" ".join(spellings).decode("utf-8", "surrogateescape")
    if has_newlines:
        is_regular = (content[offsets + 4 * dim] == ord("\n")).all() and text[0] == "\n"
        text = text[1:].replace(" \n", " ")
    else:  # the rest of a word would have been read as a row's first floats
        is_regular = _is_ordinary(matrix[:, : MAX_PHRASE_BYTES // 4 + 1])
    if not is_regular or "\n" in text or "\r" in text:
        return None
    return text.split(" "), matrix, offsets


def _is_ordinary(floats: Floats) -> bool:
    sizes = np.abs(floats)
    return bool((((sizes == 0) | (sizes > ORDINARY_SIZES[0])) & (sizes < ORDINARY_SIZES[1])).all())


def _end_of_word(unread: bytearray, start: int, first: int, dim: int, has_newlines: bool) -> int:
    """The space before a row's floats, where the word may hold spaces, as gensim allows.

    Misaligned floats have implausible exponents, and no newline follows them.
    """
    phrase = _PHRASE_END.match(unread, first + 1)
    last = min(phrase.end() if phrase else 0, len(unread) - 4 * dim)
    spaces = [place for place in range(first, last) if unread[place] == ord(" ")]
    if not unread[start:first].strip(b"\r\n"):  # a space is a likelier word than nothing is
        spaces = [*spaces[1:], first]
    for space in spaces:
        end = space + 1 + 4 * dim
        is_ordinary = _is_ordinary(np.frombuffer(unread[space + 1 : end], "<f4"))
        if unread[end : end + 1] == b"\n":
            if space == first or has_newlines or is_ordinary:
                return space
        elif is_ordinary and (not has_newlines or end == len(unread)):
            return space
    return first


def text_rows(blocks: Iterable[str], name: str, dim: int | None) -> Iterator[Batch]:
    """A word and its numbers on each line. Without `dim`, the first row sets it."""
    lines_read, end = 0, "\0"  # no text holds a NUL, so it can mark the end of the last line
    recent: deque[str] = deque(maxlen=20)
    for lines in split_lines(chain(blocks, [end + "\n"]), name):
        if is_last := lines[-1].endswith(end):
            lines[-1] = lines[-1].removesuffix(end)
        rows = {
            number: line for number, line in enumerate(lines, lines_read + 1) if line.strip(" \t")
        }
        lines_read += len(lines)
        if not rows:
            continue
        dim = dim or _count_numbers(*next(iter(rows.items())), name)
        recent.extend(rows.values())
        if is_last and lines_read in rows:
            _check_last_line(recent, dim, name, lines_read)
        yield _parse_regular(rows.values(), dim) or _parse_each(rows, name, dim)


def _fields(line: str) -> list[str]:
    return _GAP.split(line.strip(" \t"))


def _count_numbers(number: int, line: str, name: str) -> int:
    fields = _fields(line)[:0:-1]
    dim = next((i for i, field in enumerate(fields) if not _NUMBER.fullmatch(field)), len(fields))
    if not dim:
        raise InputError(
            f"{name} is not a vector file: line {number} is neither a header nor a word with "
            f"numbers; it starts {line[:60]!r}"
        )
    return dim


def _check_last_line(last_lines: Sequence[str], dim: int, name: str, number: int) -> None:
    """A last line without a line end may have been cut."""
    fields = _fields(last_lines[-1])
    if len(fields) + last_lines[-1].startswith("  ") <= dim or not _NUMBER.fullmatch(fields[-1]):
        raise InputError(f"{name} is cut short: it ends inside line {number:,}")
    numbers = [field for line in last_lines for field in _fields(line)[-dim:]]
    if len(numbers) <= MIN_NUMBERS_TO_COMPARE or last_lines[-1][-1] in " \t":
        return
    # A short number is evidence only if the writer used a fixed count of decimals or digits.
    decimals = [len(field.partition(".")[2]) for field in numbers]
    digits = [len(field.replace(".", "").lstrip("-0")) for field in numbers]
    if any(last < min(others) == max(others) for *others, last in (decimals, digits)):
        warnings.warn(
            f"{name} may be cut short: its last number, {fields[-1]:.60}, is shorter than those "
            "before it, and no line end follows",
            stacklevel=2,
        )


def _parse_regular(lines: Iterable[str], dim: int) -> Batch | None:
    """Parse with NumPy, or return None if a line is irregular."""
    parts = [_GAP.split(line, maxsplit=1) for line in lines]
    if not all(len(each) == 2 and each[0] and each[1].strip() for each in parts):
        return None
    try:
        matrix = np.loadtxt([numbers for _, numbers in parts], "<f4", comments=None, ndmin=2)
    except ValueError:
        return None
    return Batch([word for word, _ in parts], matrix) if matrix.shape == (len(parts), dim) else None


def _parse_each(rows: dict[int, str], name: str, dim: int) -> Batch:
    words, values = [], []
    for number, line in rows.items():
        fields = _fields(line)
        if len(fields) == dim and line[0] in " \t":  # the word is itself a space, or empty
            fields.insert(0, line[: len(line) - len(line.lstrip(" \t")) - 1])
        # Some of GloVe's words hold spaces, so the numbers are counted from the end.
        word, numbers = fields[:-dim], fields[-dim:]
        if not word or (len(word) > 1 and _NUMBER.fullmatch(word[-1])):
            raise InputError(
                f"{name}, line {number:,}: {fields[0]!r:.60} has {len(fields) - 1:,} numbers, "
                f"not {dim:,}; the file is cut short or damaged"
            )
        if len(word) > 1 and word[-1][-1] in ",;" and _NUMBER.fullmatch(word[-1][:-1]):
            raise InputError(f"{name}, line {number:,}: only spaces or tabs may separate numbers")
        if sum(bool(_NUMBER.fullmatch(field)) for field in word[1:]) >= max(1, dim - 1):
            raise InputError(
                f"{name}, line {number:,}: two rows have lost the line end between them"
            )
        if bad := [field for field in numbers if not _NUMBER.fullmatch(field)]:
            raise InputError(f"{name}, line {number:,}: {bad[0]!r:.60} is not a number")
        words.append(" ".join(word))
        values.append(list(map(float, numbers)))
    with np.errstate(over="ignore"):
        return Batch(words, np.array(values, "<f4"))
