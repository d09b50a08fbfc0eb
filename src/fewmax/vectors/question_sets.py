"""Read rated pairs and analogy questions, and tell them apart by content."""

import csv
import math
import re
from dataclasses import dataclass

from fewmax._errors import InputError
from fewmax.text.reader import Source, name_of, read_lines

SEPARATORS = "\t;,"
FORMS = "two words and a rating, or the four words of an analogy"
_COMMENT = re.compile(r"#([\s#]|.*\D\s*$|$)")  # but not a rated pair of hashtags
_TITLE = re.compile("word|term|score|rating|sim|human|mean|gold", re.IGNORECASE)


@dataclass(frozen=True)
class Pairs:
    words: list[list[str]]
    ratings: list[float]


@dataclass(frozen=True)
class Analogies:
    """`sections` holds positions in `words`."""

    words: list[list[str]]
    sections: dict[str, list[int]]


def read_questions(source: Source, encoding: str) -> Pairs | Analogies:
    name = name_of(source)
    lines: dict[int, str] = {}
    sections: dict[str, list[int]] = {}
    section = None
    for number, line in enumerate(read_lines(source, encoding), 1):
        if line.startswith(":"):
            section = line[1:].strip()
        elif line.strip(SEPARATORS + " ") and not _COMMENT.match(line):
            if section is not None:
                sections.setdefault(section, []).append(len(lines))
            lines[number] = line
    if not lines:
        raise InputError(f"{name} has no questions; a line is {FORMS}")

    def refuse(number: int, expected: str) -> InputError:
        return InputError(f"{name}, line {number}: expected {expected}; got {lines[number]!r:.80}")

    rows = dict(zip(lines, _fields(list(lines.values())), strict=True))
    if empty := [number for number, row in rows.items() if not row]:
        raise refuse(empty[0], FORMS)
    first, last = next(iter(rows)), rows[max(rows)]
    # Past the two words, the first column of numbers is the rating.
    column = next((i for i in range(2, len(last)) if _rating(last[i]) is not None), None)
    is_titled = any(map(_TITLE.search, rows[first]))
    has_header = is_titled and all(_rating(field) is None for field in rows[first][2:])
    # Four fields are an analogy, unless the numbers among them can only be ratings.
    rated = sum(any(_rating(field) is not None for field in row[2:]) for row in rows.values())
    is_rated = has_header or (2 * rated > len(rows) and _rating(last[0]) is None)
    if sections or (len(last) == 4 and (column is None or not is_rated)):
        if bad := [number for number, row in rows.items() if len(row) != 4]:
            raise refuse(bad[0], "the four words of an analogy")
        return Analogies(list(rows.values()), sections)
    if column is None:
        raise refuse(max(rows), FORMS)
    if has_header:
        del rows[first]
    ratings = []
    for number, row in rows.items():
        if len(row) <= column or (rating := _rating(row[column])) is None:
            raise refuse(number, "two words and a rating")
        ratings.append(rating)
    return Pairs([row[:2] for row in rows.values()], ratings)


def _fields(lines: list[str]) -> list[list[str]]:
    """Split at the separator that most lines have twice, or else at spaces."""
    for separator in SEPARATORS:
        if 2 * sum(line.count(separator) >= 2 for line in lines) > len(lines):
            try:
                rows = [next(csv.reader([line], delimiter=separator)) for line in lines]
            except csv.Error:
                break
            if len(rows[0]) > 3 and not rows[0][0]:  # pandas writes row numbers under no title
                rows = [row[1:] for row in rows]
            return [[field.strip() for field in row if field.strip()] for row in rows]
    return [line.split() for line in lines]


def _rating(field: str) -> float | None:
    try:
        rating = float(field.replace(",", "."))
    except ValueError:
        return None
    return rating if math.isfinite(rating) else None
