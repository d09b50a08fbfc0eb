"""Which columns of a table hold the words and the ratings."""

from statistics import mode
from typing import NamedTuple

from fewmax.vectors.questions.tables import Row, as_number

FORMS = "two words and a rating, or the four words of an analogy"
ADVICE = "Title the columns word1, word2 and score, or word1 to word4 for analogies"


class Columns(NamedTuple):
    """Two `words` and a `rating`, or four `words` and perhaps a `section`."""

    words: list[int]
    rating: int | None = None
    section: int | None = None


def usual_width(rows: list[Row]) -> int:
    return mode(len(row.fields) for row in reversed(rows))


def holds_numbers(rows: list[Row], column: int) -> bool:
    fields = [field for row in rows if (field := row.at(column))]
    return 2 * sum(as_number(field) is not None for field in fields) > len(fields)
