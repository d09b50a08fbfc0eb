"""Read a set of rated pairs or of analogies, and tell the two apart by content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fewmax._app.settings import check_count
from fewmax._errors import InputError, option
from fewmax.text.reader import Source, name_of
from fewmax.vectors.evaluation import columns as finding
from fewmax.vectors.evaluation.columns import FORMS
from fewmax.vectors.evaluation.tables import Row, as_number, read_table

_PAIR, _ANALOGY = "two words and a rating", "the four words of an analogy"
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


@dataclass(frozen=True, kw_only=True)
class Pairs:
    words: list[list[str]]
    ratings: list[float]


@dataclass(frozen=True, kw_only=True)
class Analogies:
    """`sections` has the positions in `words` of each section's questions."""

    words: list[list[str]]
    sections: dict[str, list[int]]


def read_questions(
    source: Source, encoding: str, numbers: Sequence[int] | None = None
) -> Pairs | Analogies:
    """`numbers` are the user's choice of columns, which count from 1."""
    columns = None if numbers is None else _chosen_columns(numbers)
    rows, separator = read_table(source, encoding)
    # A caption may stand above the titles.
    start = next((i for i, row in enumerate(rows) if sum(map(bool, row.fields)) > 2), 0)
    if titles := finding.read_titles(rows[start], rows[start + 1 :]) if rows else []:
        # The titles may be repeated, and a row that is otherwise empty may still have its number.
        rows = [row for row in rows[start:] if row.fields != rows[start].fields]
        rows = [row for row in rows if len(row.fields) > 1 or not row.at(0).isdecimal()]
    if not rows:
        raise InputError(f"{name_of(source)} has no questions; a line is {FORMS}")
    columns = columns or _find_columns(titles, rows, separator, name_of(source))
    is_analogy = len(columns) == 4
    words = [[row.at(column) for column in columns[: 4 if is_analogy else 2]] for row in rows]
    for row, question in zip(rows, words, strict=True):
        if not all(question) or any("\n" in word for word in question):
            raise row.refuse(_ANALOGY if is_analogy else _PAIR)
    if not is_analogy:
        return Pairs(words=words, ratings=_ratings(rows, columns[2], separator))
    named = [column for column, title in enumerate(titles) if finding.SECTION.fullmatch(title)]
    sections: dict[str, list[int]] = {}
    for position, row in enumerate(rows):
        if (section := row.at(named[0]) if named else row.section) is not None:
            sections.setdefault(section.lstrip(": "), []).append(position)
    return Analogies(words=words, sections=sections)


def _chosen_columns(numbers: Sequence[int]) -> list[int]:
    for number in numbers:
        check_count("columns", number)
    if len(numbers) not in (3, 4) or len(set(numbers)) < len(numbers):
        raise InputError(f"{option('columns')} takes the columns of {FORMS}; got {numbers!r:.60}")
    return [int(number) - 1 for number in numbers]


def _find_columns(titles: list[str], rows: list[Row], separator: str, name: str) -> list[int]:
    # Titles such as "Word 1" fall apart where spaces separate the fields.
    are_split = separator == " " and len(titles) > max(len(row.fields) for row in rows)
    if not titles or are_split or finding.DEFAULT_TITLES.fullmatch(" ".join(titles)):
        for row in rows:
            row.fields = list(filter(None, row.fields[titles[:1] == [""] :]))
        return finding.by_layout(rows)
    columns = finding.by_titles(titles, rows, name)
    may_trail = separator.isspace() and len(columns) == 3  # each rater's rating, without a title
    for row in rows:
        has_gap = separator == " " and "  " in row.line and len(row.fields) < len(titles)
        if has_gap or (len(row.fields) > len(titles) and not may_trail):
            raise row.refuse(
                f"{len(titles)} fields, one for each title, and quotes round a decimal comma"
            )
    return columns


def _ratings(rows: list[Row], column: int, separator: str) -> list[float]:
    # Beside 987, or beside the other decimal mark, 1,234 may well be over a thousand.
    forms = {re.sub(r"\d", "0", row.at(column)) for row in rows}
    has_both_marks, ratings = {".", ","} <= set("".join(forms)), []
    for row in rows:
        if (rating := as_number(row.at(column))) is None:
            raise row.refuse(_PAIR)
        found = _THOUSANDS.fullmatch(row.at(column))
        if found and (has_both_marks or ("000" in forms and (found[1] == "," or separator == ";"))):
            raise row.refuse("ratings with one decimal mark, and none between thousands")
        ratings.append(rating)
    return ratings
