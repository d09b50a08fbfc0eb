"""Tell a row of titles from a question, and find the columns by their titles."""

import re
from collections import defaultdict

from fewmax._errors import InputError
from fewmax.vectors.questions.columns import Columns, advice, holds_numbers, usual_width
from fewmax.vectors.questions.tables import Row, Table, as_number

# These match a title in lower case, without its spaces and punctuation.
_ORDINALS = ("first", "second", "third", "fourth")
_WORD = re.compile("word|w|term|token|item|concept|verb|noun|")
AUTOMATIC = re.compile(r"(v|x|col|column|field|unnamed)?\d*")
ID = re.compile(r"(pair|row|question)?(id|index|idx|no|nr|num|number)|row|x|unnamed\d+|")
_RATING = re.compile(
    r"(human|gold|mean|average|avg|sim(ilarity|lex|verb)?|relatedness|(score|rating|judge?ment)s?)+"
    r"\d*"
)
_NO_RATING = re.compile("^sd|sd$|std|dev|var|err|rank|count|freq|dist|dissim|^n$|raters")
_ANSWER = re.compile("answer|target|expected|solution|gold")
_SECTION = re.compile("section|category|type|relation")
_LABEL = re.compile(f"{_SECTION.pattern}|pos|tag|label|lang(uage)?|notes?|comments?")
_TITLE = re.compile("word|term|score|rating|sim|human|mean|gold")
_MISSING = re.compile("na|nan|inf(inity)?|null|none|")


def read_titles(fields: list[str], body: list[Row], table: Table) -> list[str]:
    """A title for each column, or none if `fields` is a question like those of `body`."""
    titles = [re.sub(r"[^\w*']|_", "", field.casefold()) for field in fields]
    if table.separator == " " and fields == list("abcd"):  # as likely a question
        return []
    count, named_words = len(titles), set(titles) & {"word1", "word2", "word3", "word4"}
    numbers = [number for field in fields if (number := as_number(field)) is not None]
    if any(number % 1 for number in numbers):  # only a whole number can title a rater
        return []
    is_plain = len(named_words) > 1 and not numbers
    if not body:
        return titles if is_plain else []
    # R's write.table has no title above its row names.
    if usual_width(body) == count + 1 and (
        holds_numbers(body, 0) or (holds_numbers(body, count) > holds_numbers(body, count - 1))
    ):
        titles, fields = ["", *titles], ["", *fields]
    named = titles[not titles[0] :]
    for first in (0, 1):  # pandas counts from 0, and R from V1
        stem = named[0].removesuffix(str(first)) if named else ""
        is_counted = named == [f"{stem}{first + i}" for i in range(len(named))]
        if is_counted and AUTOMATIC.fullmatch(stem) and (stem or not first or named != titles):
            return titles
    series = _series(titles)
    over_numbers = [
        title
        for column, title in enumerate(titles)
        if as_number(fields[column]) is None and holds_numbers(body, column)
    ]
    if any(not _MISSING.fullmatch(title) for title in over_numbers):
        is_known = any(_TITLE.search(title) or _RATING.fullmatch(title) for title in titles)
        is_known = is_known or bool(series or ID.fullmatch(titles[0]))
        return titles if is_known or (not numbers and all(map(str.isalpha, over_numbers))) else []
    if is_plain or (not fields[0] and over_numbers):
        return titles
    is_analogy = len(_titled_words(titles, body)) == 4 or {"a", "a*", "b", "b*"} <= set(titles)
    return titles if is_analogy else []


def _series(titles: list[str]) -> dict[str, list[int]]:
    """The columns of titles such as word1, word2 or term_a, term_b, in order, by their stem."""
    places: dict[str, dict[int, int]] = defaultdict(dict)
    for column, title in enumerate(titles):
        for place, ordinal in enumerate(_ORDINALS):
            marks = f"{ordinal}(.*)|(.*)[{'abcd'[place]}]|(.*\\D){place + 1}"
            if found := re.fullmatch(marks, title):
                places["".join(found.groups(""))].setdefault(place, column)
    return {
        stem: [columns[place] for place in range(len(columns))]
        for stem, columns in places.items()
        if len(columns) > 1 and max(columns) < len(columns)
    }


def _titled_words(titles: list[str], rows: list[Row]) -> list[int]:
    series = _series(titles)
    text = {stem: each for stem, each in series.items() if not holds_numbers(rows, each[0])}
    options = [each for stem, each in text.items() if _WORD.fullmatch(stem)]
    options = options or [each for stem, each in series.items() if _WORD.fullmatch(stem)]
    options = options or [each for stem, each in text.items() if not _LABEL.fullmatch(stem)]
    if len(options) != 1:
        return []
    answers = [column for column, title in enumerate(titles) if _ANSWER.fullmatch(title)]
    return options[0] + (answers if len(options[0]) == 3 else [])


def by_titles(titles: list[str], rows: list[Row], table: Table) -> Columns:
    def refuse(what: str, columns: list[int]) -> InputError:
        among = ", ".join(titles[column] for column in columns or range(len(titles)))
        return InputError(f"{table.name}: cannot tell {what} among {among!r:.200}. {advice()}")

    useful = [column for column, title in enumerate(titles) if not ID.fullmatch(title)]
    numbers = [column for column in useful if holds_numbers(rows, column)]
    words = _titled_words(titles, rows)
    if len(words) != 4 and (len(words) != 2 or not numbers):
        words = [
            column
            for column in useful
            if column not in numbers and not _LABEL.fullmatch(titles[column])
        ]
        if len(words) < 2 and len(useful) == 3:  # items that are numbers
            words = [column for column in useful if not _RATING.fullmatch(titles[column])]
        if len(words) == 4:
            words.sort(key=lambda column: bool(_ANSWER.fullmatch(titles[column])))
        if len(words) != (2 if numbers else 4):
            raise refuse("the columns of the words and their rating", [])
    if len(words) == 4:
        sections = (column for column in useful if _SECTION.fullmatch(titles[column]))
        return Columns(words, section=next(sections, None))
    ratings = [c for c in numbers if c not in words and not _NO_RATING.search(titles[c])]
    # A mean goes before one rater's rating, and a plain title before a numbered one.
    for pattern in (_RATING.pattern, ".*(mean|average|avg|gold).*", r".*\D"):
        preferred = [column for column in ratings if re.fullmatch(pattern, titles[column])]
        if not preferred and pattern == _RATING.pattern:
            break
        ratings = preferred or ratings
    if len(ratings) != 1:
        raise refuse("the column of ratings", ratings)
    return Columns(words, ratings[0])
