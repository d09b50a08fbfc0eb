"""Read rated pairs and analogy questions, and tell them apart by content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fewmax._errors import InputError
from fewmax.text.reader import Source
from fewmax.vectors.questions.columns import (
    FORMS,
    Columns,
    bare_columns,
    chosen_columns,
    usual_width,
)
from fewmax.vectors.questions.tables import Row, Table, as_number, read_table
from fewmax.vectors.questions.titles import AUTOMATIC, ID, by_titles, read_titles

MAX_COLUMNS = 1000
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


@dataclass(frozen=True)
class Pairs:
    words: list[list[str]]
    ratings: list[float]


@dataclass(frozen=True)
class Analogies:
    """`sections` holds positions in `words`."""

    words: list[list[str]]
    sections: dict[str, list[int]]


def read_questions(
    source: Source, encoding: str, numbers: Sequence[int] | None = None
) -> Pairs | Analogies:
    """`numbers` are the user's choice of columns."""
    chosen = None if numbers is None else chosen_columns(numbers)
    table = read_table(source, encoding)
    if not table.rows:
        raise InputError(f"{table.name} has no questions; a line is {FORMS}")
    columns, rows = _find_columns(table, chosen)
    words = [[row.at(column) for column in columns.words] for row in rows]
    form = "the four words of an analogy" if columns.rating is None else "two words and a rating"
    for row, question in zip(rows, words, strict=True):
        if not all(question) or any("\n" in word for word in question):
            raise table.refuse(row, form)
    if columns.rating is not None:
        return Pairs(words, _ratings(rows, columns.rating, table))
    sections: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        section = row.section if columns.section is None else row.at(columns.section)
        if section is not None:
            sections.setdefault(section.lstrip(": "), []).append(position)
    return Analogies(words, sections)


def _find_columns(table: Table, chosen: Columns | None) -> tuple[Columns, list[Row]]:
    """The columns, and the rows that hold questions."""
    rows = table.rows
    if wide := [row for row in rows if len(row.fields) > MAX_COLUMNS]:
        raise table.refuse(wide[0], f"at most {MAX_COLUMNS:,} columns")
    # A caption may stand above the titles.
    start = next((i for i, row in enumerate(rows) if sum(map(bool, row.fields)) > 2), 0)
    header, body = rows[start], rows[start + 1 :]
    if header.section is None and (titles := read_titles(header.fields, body, table)):
        rows = [row for row in body if row.fields != header.fields]
    elif len(table.comment) == usual_width(rows):
        titles = read_titles(table.comment, rows, table)
    else:
        titles = []
    if titles and ID.fullmatch(titles[0]):  # an empty row has its number too
        rows = [row for row in rows if len(row.fields) > 1 or as_number(row.at(0)) is None]
    if not rows:
        raise InputError(f"{table.name} has titles, and no questions")
    if chosen:
        return chosen, rows
    is_split_title = table.separator == " " and len(titles) > max(len(row.fields) for row in rows)
    if is_split_title or all(map(AUTOMATIC.fullmatch, titles)):
        skipped = int(titles[:1] == [""])
        rows = [row._replace(fields=list(filter(None, row.fields[skipped:]))) for row in rows]
        columns, width = bare_columns(rows, table), usual_width(rows)
        wide = [row for row in rows if len(row.fields) > max(width, 4)]
        if columns.rating is None and wide:
            raise table.refuse(wide[0], "the four words of an analogy")
        return columns, rows
    gaps = [row for row in rows if len(row.fields) < len(titles) and "  " in row.line]
    if gaps and table.separator == " ":  # an empty field would shift those after it
        raise table.refuse(gaps[0], f"{len(titles)} fields, one for each title")
    columns = by_titles(titles, rows, table)
    may_trail = table.separator.isspace() and columns.rating is not None  # each rater's rating
    if not may_trail and (wide := [row for row in rows if len(row.fields) > len(titles)]):
        raise table.refuse(
            wide[0], f"{len(titles)} fields, one for each title, and quotes round a decimal comma"
        )
    return columns, rows


def _ratings(rows: list[Row], column: int, table: Table) -> list[float]:
    ratings = []
    # Beside 987, or beside the other decimal mark, 1,234 may well be over a thousand.
    forms = {re.sub(r"\d", "0", row.at(column)) for row in rows}
    marks = {mark for mark in ".," if any(mark in form for form in forms)}
    for row in rows:
        if (rating := as_number(row.at(column))) is None:
            raise table.refuse(row, "two words and a rating")
        found = _THOUSANDS.fullmatch(row.at(column))
        if found and (
            len(marks) > 1 or ("000" in forms and (found[1] == "," or table.separator == ";"))
        ):
            raise table.refuse(row, "ratings with one decimal mark, and none between thousands")
        ratings.append(rating)
    return ratings
