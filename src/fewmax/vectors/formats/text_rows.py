"""Parse the rows of word2vec text and GloVe files: a word and its numbers on each line."""

import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from fewmax._errors import InputError
from fewmax.text.reader import split_lines
from fewmax.vectors.search import Floats

MIN_NUMBERS_TO_COMPARE = 16
# Only these separate fields. Any other space, such as a no-break one, belongs to a word.
_GAP = re.compile("[ \t]+")
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)


def not_vectors(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} is not a vector file: {cause}. fewmax reads the files of word2vec, GloVe, and "
        "fastText since 2017. Export a gensim pickle with `save_word2vec_format`. Load any other "
        "format with its own library, and `vectors.save` it as `Vectors`"
    )


def text_rows(blocks: Iterable[str], name: str, dim: int) -> Iterator[tuple[list[str], Floats]]:
    """Batches of words and their rows. If `dim` is 0, the first row sets it."""
    lines_read, end = 0, "\0"  # no text holds a NUL, so it can mark the end of the last line
    recent: deque[str] = deque(maxlen=20)
    for lines in split_lines(chain(blocks, [end + "\n"]), name):
        if is_last := lines[-1].endswith(end):
            lines[-1] = lines[-1].removesuffix(end)
        rows = {n: line for n, line in enumerate(lines, lines_read + 1) if line.strip(" \t")}
        lines_read += len(lines)
        if not rows:
            continue
        dim = dim or _count_numbers(*next(iter(rows.items())), name)
        recent.extend(rows.values())
        if is_last and lines_read in rows:
            _check_last_line(recent, dim, name, lines_read)
        with suppress(ValueError):  # nearly always, the word is what precedes the first space
            words, matrix = _parse([_GAP.split(line, maxsplit=1) for line in rows.values()])
            if all(words) and matrix.shape == (len(rows), dim):
                yield words, matrix
                continue
        yield _parse([_split_row(line, dim, f"{name}, line {n:,}") for n, line in rows.items()])


def _parse(rows: list[list[str]]) -> tuple[list[str], Floats]:
    """Each row is a word and the text of its numbers."""
    words, numbers = zip(*rows, strict=True)
    if not numbers[0].strip():  # NumPy would warn of an empty input
        raise ValueError("a row has no numbers")
    return list(words), np.loadtxt(numbers, "<f4", comments=None, ndmin=2)


def _split_row(line: str, dim: int, place: str) -> list[str]:
    """Some of GloVe's words hold spaces, so the numbers are counted from the end of the line."""
    fields = _fields(line)
    if len(fields) == dim and line[0] in " \t":  # the word is itself a space, or empty
        fields.insert(0, line[: len(line) - len(line.lstrip(" \t")) - 1])
    word, numbers = fields[:-dim], fields[-dim:]
    if not word or (len(word) > 1 and _NUMBER.fullmatch(word[-1])):
        raise InputError(
            f"{place}: {fields[0]!r:.60} has {len(fields) - 1:,} numbers, not {dim:,}; "
            "the file is cut short or damaged"
        )
    if len(word) > 1 and _NUMBER.fullmatch(word[-1].rstrip(",;")):
        raise InputError(f"{place}: only spaces or tabs may separate numbers")
    if sum(bool(_NUMBER.fullmatch(field)) for field in word[1:]) >= max(1, dim - 1):
        raise InputError(f"{place}: two rows have lost the line end between them")
    if bad := [field for field in numbers if not _NUMBER.fullmatch(field)]:
        raise InputError(f"{place}: {bad[0]!r:.60} is not a number")
    return [" ".join(word), " ".join(numbers)]


def _fields(line: str) -> list[str]:
    return _GAP.split(line.strip(" \t"))


def _count_numbers(number: int, line: str, name: str) -> int:
    fields = _fields(line)[:0:-1]
    dim = next((i for i, field in enumerate(fields) if not _NUMBER.fullmatch(field)), len(fields))
    if not dim:
        cause = f"line {number} is neither a header nor a word with numbers, but {line[:60]!r}"
        raise not_vectors(name, cause)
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
