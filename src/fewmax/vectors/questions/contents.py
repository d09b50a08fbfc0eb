"""Find the columns of a table that has no titles, by what they hold."""

import re
from itertools import pairwise

from fewmax._errors import InputError
from fewmax.vectors.questions.columns import ADVICE, FORMS, Columns, holds_numbers, usual_width
from fewmax.vectors.questions.tables import Row, Table, as_number

MAX_LABELS = 20
_PART_OF_SPEECH = re.compile("[nvajr]|noun|verb|adj(ective)?|adv(erb)?|nn|vb|jj", re.IGNORECASE)


def by_content(rows: list[Row], table: Table) -> Columns:
    width = usual_width(rows)
    columns = list(range(width))
    numbers = [column for column in columns if holds_numbers(rows, column)]
    if width > 3 and numbers[:1] == [0] and _are_ids(rows, 0):
        columns, numbers = columns[1:], numbers[1:]
    text = [column for column in columns if column not in numbers]
    are_whole = not any(re.search(r"\d[.,]\d", row.at(each)) for row in rows for each in numbers)
    if len(columns) == 4 and (len(text) == 4 or (are_whole and text in ([], [0, 2], [1, 3]))):
        return Columns(columns)
    if rows[-1].section is not None and (width == 4 or (width < 4 and not numbers)):
        return Columns([0, 1, 2, 3])
    if len(columns) < 3:
        raise table.refuse(next(row for row in rows if len(row.fields) == width), FORMS)
    if len(columns) == 3 and len(numbers) != 1:
        words, numbers = columns[:2], columns[2:]
    else:
        # Text after the rating is a remark, unless it is needed as a word.
        words = [column for column in text if not numbers or column < numbers[0]]
        words = words if len(words) >= 2 else text
        if len(words) != 2 or any(_are_labels(rows, column) for column in words):
            words = _without_labels(rows, words, text)
    if len(words) == 4 and not numbers:
        return Columns(words)
    if len(words) != 2 or not numbers:
        raise table.refuse(rows[0], f"{FORMS}, or else a first row of titles. {ADVICE}")
    rest = range(width, max(len(row.fields) for row in rows))
    numbers += [column for column in rest if holds_numbers(rows, column)]
    if len(numbers) > 1:
        numbers = [column for column in numbers if not _are_ids(rows, column, step=1)]
    if len(numbers) > 2:
        numbers = _means(rows, numbers)
    if len(numbers) != 1:
        raise InputError(
            f"{table.name} has several columns of numbers, and no titles to tell which is the "
            f"rating; line {rows[0].number} is {rows[0].line!r:.80}. {ADVICE}"
        )
    return Columns(words, numbers[0])


def _are_ids(rows: list[Row], column: int, step: int | None = None) -> bool:
    """Whole numbers that rise: by `step`, or by any amount if the words are not numbers too."""
    if len(rows) < 2 or not all(re.fullmatch(r"\d{1,18}", row.at(column)) for row in rows):
        return False
    steps = {int(after.at(column)) - int(row.at(column)) for row, after in pairwise(rows)}
    if step is not None:
        return steps == {step}
    if holds_numbers(rows, column + 1):
        return steps == {1} and int(rows[0].at(column)) < 2
    return min(steps) > 0


def _are_labels(rows: list[Row], column: int) -> bool:
    """Parts of speech, or a few names of kinds that each come many times."""
    kinds = {row.at(column) for row in rows}
    is_few = len(kinds) <= min(MAX_LABELS, len(rows) / MAX_LABELS)
    return is_few or all(map(_PART_OF_SPEECH.fullmatch, kinds))


def _without_labels(rows: list[Row], words: list[int], text: list[int]) -> list[int]:
    """Two columns stay as they are if no other could take a label's place."""
    plain = [column for column in text if not _are_labels(rows, column)]
    if len(words) == 2 and set(plain) <= set(words):
        return words
    return [column for column in words if column in plain]


def _means(rows: list[Row], columns: list[int]) -> list[int]:
    """The first or last of `columns`, if the others are the single ratings that it sums up."""
    found = []
    for column in (columns[0], columns[-1]):
        exact = between = fractions = 0
        for row in rows:
            fields = {each: as_number(row.at(each)) for each in columns}
            mean, others = fields.pop(column), [x for x in fields.values() if x is not None]
            if mean is not None and others:
                exact += abs(mean - sum(others) / len(others)) < 0.051
                # Some sets leave outliers out of the mean.
                between += min(others) <= mean <= max(others) and all(x % 1 == 0 for x in others)
                fractions += mean % 1 != 0
        if max(exact, between if fractions else 0) >= 0.9 * len(rows):
            found.append(column)
    return found
