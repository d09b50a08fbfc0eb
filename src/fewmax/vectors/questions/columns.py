"""Which columns of a table hold the words and the ratings."""

import re
from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from fewmax._app.settings import check_count
from fewmax._errors import InputError, option
from fewmax.vectors.questions.tables import Row, Table, as_number

FORMS = "two words and a rating, or the four words of an analogy"
_PART_OF_SPEECH = re.compile("[nvajr]|noun|verb|adj(ective)?|adv(erb)?|nn|vb|jj", re.IGNORECASE)


class Columns(NamedTuple):
    """Two `words` and a `rating`, or four `words` and perhaps a `section`."""

    words: list[int]
    rating: int | None = None
    section: int | None = None


def advice() -> str:
    return f"Pass as {option('columns')} the numbers, from 1, of the columns of {FORMS}"


def usual_width(rows: list[Row]) -> int:
    return mode(len(row.fields) for row in reversed(rows))


def holds_numbers(rows: list[Row], column: int) -> bool:
    fields = [field for row in rows if (field := row.at(column))]
    return 2 * sum(as_number(field) is not None for field in fields) > len(fields)


def chosen_columns(numbers: Sequence[int]) -> Columns:
    """From the user's numbers, which count from 1."""
    for number in numbers:
        check_count("columns", number)
    columns = [int(number) - 1 for number in numbers]
    if len(columns) not in (3, 4) or len(set(columns)) < len(columns):
        raise InputError(f"{option('columns')} takes the columns of {FORMS}; got {numbers!r:.60}")
    return Columns(columns) if len(columns) == 4 else Columns(columns[:2], columns[2])


def bare_columns(rows: list[Row], table: Table) -> Columns:
    """Those of a table without titles, if it has one of the common layouts."""
    width = usual_width(rows)
    first = int(width > 3 and len(rows) > 1 and _counts_rows(rows))
    columns = list(range(first, width))
    kinds = "".join(_kind(rows, column) for column in columns)
    if rows[-1].section is not None and width <= 4 and (width == 4 or "n" not in kinds):
        return Columns([0, 1, 2, 3])
    if len(kinds) < 3:
        raise table.refuse(next(row for row in rows if len(row.fields) == width), FORMS)
    are_ids = all(field.isdecimal() for row in rows for field in row.fields)
    if len(kinds) == 4 and ("n" not in kinds or are_ids):
        return Columns(columns)
    rating = columns[kinds.index("n")] if kinds.count("n") == 1 else columns[2]
    rest = range(columns[3] if len(kinds) > 3 else width, max(len(row.fields) for row in rows))
    others = [column for column in rest if column != rating and holds_numbers(rows, column)]
    is_common = len(kinds) == 3 or re.match("wwp?n", kinds)
    if not is_common or (others and not _is_their_mean(rows, rating, others)):
        raise InputError(
            f"{table.name} has no titles to tell which columns to read; line {rows[0].number} is "
            f"{rows[0].line!r:.80}. {advice()}"
        )
    return Columns([column for column in columns if column != rating][:2], rating)


def _kind(rows: list[Row], column: int) -> str:
    """A letter for numbers, parts of speech or words."""
    if holds_numbers(rows, column):
        return "n"
    return "p" if all(_PART_OF_SPEECH.fullmatch(row.at(column)) for row in rows) else "w"


def _counts_rows(rows: list[Row]) -> bool:
    """Whether the first column has rising whole numbers, and is no word that is a number."""
    numbers = [int(row.at(0)) for row in rows if re.fullmatch(r"\d{1,18}", row.at(0))]
    if holds_numbers(rows, 1):
        return numbers in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    return len(numbers) == len(rows) and numbers == sorted(set(numbers))


def _is_their_mean(rows: list[Row], rating: int, others: list[int]) -> bool:
    """As in the Rare Words set, whose mean leaves out some of the ratings that follow it."""
    between = 0
    for row in rows:
        ratings = [number for column in others if (number := as_number(row.at(column))) is not None]
        if (mean := as_number(row.at(rating))) is not None and len(ratings) > 2:
            between += min(ratings) <= mean <= max(ratings) and not any(x % 1 for x in ratings)
    return between >= 0.9 * len(rows) and any((as_number(row.at(rating)) or 0) % 1 for row in rows)
