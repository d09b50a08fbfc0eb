"""Parse the rows of word2vec text and GloVe files: a word and its numbers on each line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from fewmax._errors import InputError
from fewmax.text.reader import split_lines
from fewmax.vectors.search import Floats

MIN_NUMBERS_TO_COMPARE, MAX_NUMBERS_TO_COMPARE = 16, 2000
ODDS_OF_A_CUT = 1000  # against a whole number being so short, at which a file is refused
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
    recent: list[str] = []
    for lines in split_lines(chain(blocks, [end + "\n"]), name):
        if is_last := lines[-1].endswith(end):
            lines[-1] = lines[-1].removesuffix(end)
        rows = {n: line for n, line in enumerate(lines, lines_read + 1) if line.strip(" \t")}
        lines_read += len(lines)
        if not rows:
            continue
        dim = dim or _count_numbers(*next(iter(rows.items())), name)
        recent = [*recent, *rows.values()][-1 - MAX_NUMBERS_TO_COMPARE // dim :]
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
    *others, last = (field for line in last_lines for field in _fields(line)[-dim:])
    if last_lines[-1][-1] not in " \t" and _is_cut(last, others):
        raise InputError(
            f"{name} is cut short: its last number, {last:.60}, is shorter than those before it, "
            "and no line end follows. If that number is whole, add a line end after it"
        )


def _is_cut(last: str, others: list[str]) -> bool:
    """Whether the program that wrote `others` would hardly have written a number as short."""
    if last.strip("-0."):  # programs shorten a zero that they would write in full otherwise
        others = [number for number in others if number.strip("-0.")]
    is_padded = any(re.search(r"\.\d+0$", number) for number in others)
    decimals = [len(number.partition(".")[2]) for number in (last, *others)]
    digits = [len(number.replace(".", "").lstrip("-0")) for number in (last, *others)]
    for length, *lengths in (decimals, digits):
        if (missing := min(lengths, default=0) - length) > 0:
            is_fixed = len(set(lengths)) == 1 and (
                is_padded or len(lengths) >= MIN_NUMBERS_TO_COMPARE
            )
            # Where final zeros are dropped, each digit fewer is ten times as rare.
            if is_fixed or len(lengths) * 10 ** (missing - 1) >= ODDS_OF_A_CUT:
                return True
    return last.lower().endswith("e-0")
