"""Find the columns of the words and the ratings: by their titles, or in a common layout.

Columns count from 0. They are those of two words and a rating, or of an analogy's four words.
"""

import re
from statistics import mode

from fewmax._errors import InputError, option
from fewmax.vectors.evaluation.tables import Row, as_number

FORMS = "two words and a rating, or the four words of an analogy"

# The layouts without titles. Each column is a letter: words, parts of speech, integers, fractions.
_LAYOUTS = {
    "[wp]{4}|iiii": [0, 1, 2, 3],
    "[if][wp]{2}": [1, 2, 0],
    "...|ww[if]w+": [0, 1, 2],
    "wwp[if]w*": [0, 1, 3],  # SimVerb
    "wwfi{3,}": [0, 1, 2],  # Rare Words: the mean, and then each rater's rating
}
_PART_OF_SPEECH = re.compile("[nvajr]|noun|verb|adj(ective)?|adv(erb)?|nn|vb|jj", re.IGNORECASE)

# These match a title in lower case, without its spaces and punctuation.
_WORD = "(word|wort|w|lemma|term|token|item|concept|verb|noun|)"
_ORDINALS = ("first", "second", "third", "fourth")
_ID = re.compile(r"(pair|row|question)?(id|index|idx|no|nr|num|number)|row|x|unnamed\d+|")
_RATING = re.compile(
    r"(human|gold|mean|average|avg|sim(ilarity|lex|verb)?|relatedness|(score|rating|judge?ment)s?)+"
    r"\d*"
)
_NO_RATING = re.compile("^sd|sd$|std|dev|var|err|rank|count|freq|dist|dissim|^n$|raters")
_ANSWER = re.compile("answer|target|expected|solution|gold")
SECTION = re.compile("section|category|type|relation")
_LABEL = re.compile(f"({SECTION.pattern}|pos|tag|label|lang(uage)?|notes?|comments?)[1-4]?")
_NO_TITLE = re.compile(r"\d*|na|nan|inf(inity)?|null|none")
# What R and pandas write above columns that have no names, with the titles joined by spaces.
DEFAULT_TITLES = re.compile(r" ?(v1 v2 v3|0 1 2)( v?\d+)*")


def read_titles(header: Row, body: list[Row]) -> list[str]:
    """A title for each column, or none if `header` is a question like those of `body`."""
    titles = [re.sub(r"[^\w*']|_", "", text.casefold()) for text in header.fields]
    has_fraction = any((as_number(text) or 0) % 1 for text in header.fields)
    if header.section is not None or has_fraction or header.line == "a b c d":
        return []
    count = len(titles)
    if body and mode(len(row.fields) for row in reversed(body)) == count + 1:
        ends_in_numbers = _holds_numbers(body, count) and not _holds_numbers(body, count - 1)
        if ends_in_numbers or _holds_numbers(body, 0):
            titles = ["", *titles]  # R's write.table has no title above its row names
    # Text above numbers is a title. In a row that looks like a question, it is a mistyped rating.
    above_numbers = [title for column, title in enumerate(titles) if _holds_numbers(body, column)]
    named = [title for title in above_numbers if not _NO_TITLE.fullmatch(title)]
    words = _titled_words(titles, body)
    is_familiar = len(words) > 1 or _ID.fullmatch(titles[0]) or any(map(_RATING.fullmatch, titles))
    is_plain = all(re.fullmatch(r"[^\W\d]\D*\d*", text) for text in header.fields)
    is_titled = (
        (named and (is_familiar or is_plain))
        or (above_numbers and not header.at(0))
        or DEFAULT_TITLES.fullmatch(" ".join(titles))
        or len(words) == 4
        or len({"word1", "word2", "word3"} & set(titles)) > 1
        or {"a", "a*", "b", "b*"} <= set(titles)
    )
    return titles if is_titled else []


def by_titles(titles: list[str], rows: list[Row], name: str) -> list[int]:
    def refuse(what: str, columns: list[int]) -> InputError:
        among = ", ".join(titles[column] for column in columns or range(len(titles)))
        return InputError(f"{name}: cannot tell {what} among {among!r:.200}. {_advice()}")

    useful = [column for column, title in enumerate(titles) if not _ID.fullmatch(title)]
    numbers = [column for column in useful if _holds_numbers(rows, column)]
    words = _titled_words(titles, rows)
    if len(words) != 4 and (len(words) != 2 or not numbers):
        words = [c for c in useful if c not in numbers and not _LABEL.fullmatch(titles[c])]
        if len(words) < 2 and len(useful) == 3:  # items that are numbers
            words = [column for column in useful if not _RATING.fullmatch(titles[column])]
        if len(words) != (2 if numbers else 4):
            raise refuse("the columns of the words and their rating", [])
        words.sort(key=lambda column: bool(_ANSWER.fullmatch(titles[column])))
    if len(words) == 4:
        return words
    ratings = [c for c in numbers if c not in words and not _NO_RATING.search(titles[c])]
    if any(_RATING.fullmatch(titles[column]) for column in ratings):
        # A mean goes before one rater's rating, and a plain title before a numbered one.
        for pattern in (_RATING.pattern, ".*(mean|average|avg|gold).*", r".*\D"):
            ratings = [c for c in ratings if re.fullmatch(pattern, titles[c])] or ratings
    if len(ratings) != 1:
        raise refuse("the column of ratings", ratings)
    return words + ratings


def by_layout(rows: list[Row]) -> list[int]:
    """The columns of a table without titles. The first may number the rows."""
    widest = max(rows, key=lambda row: len(row.fields))
    width, numbers = len(widest.fields), [as_number(row.at(0)) for row in rows]
    if width < 3:
        raise widest.refuse(FORMS)
    is_rated = width == 3 and _holds_numbers(rows, 2)
    if width <= 4 and rows[-1].section is not None and not is_rated:
        return [0, 1, 2, 3]
    is_counted = any(numbers == list(range(start, start + len(rows))) for start in (0, 1))
    first = int(is_counted and width > 3 and len(rows) > 1)
    kinds = "".join(_kind(rows, column) for column in range(first, width))
    for layout, columns in _LAYOUTS.items():
        if re.fullmatch(layout, kinds):
            return [first + column for column in columns]
    raise InputError(
        f"{widest.place}: there are no titles to tell which columns of {widest.line!r:.80} to "
        f"read. {_advice()}"
    )


def _advice() -> str:
    return f"Pass as {option('columns')} the numbers, from 1, of the columns of {FORMS}"


def _titled_words(titles: list[str], rows: list[Row]) -> list[int]:
    """The columns with titles such as word1, word2 or term_a, term_b, or q1 to q4, in order."""
    for column, title in enumerate(titles):
        words = _series(titles, re.escape(title[:-1])) if title.endswith("1") else []
        if len(words) == 4 and not _holds_numbers(rows, column):
            return words
    return _series(titles, _WORD)


def _series(titles: list[str], stem: str) -> list[int]:
    words: list[int] = []
    for place, ordinal in enumerate(_ORDINALS):
        pattern = f"{stem}({'abcd'[place]}|(?<=.){place + 1})|{ordinal}{stem}"
        found = [column for column, title in enumerate(titles) if re.fullmatch(pattern, title)]
        if not found and len(words) == 3:
            found = [column for column, title in enumerate(titles) if _ANSWER.fullmatch(title)]
        if len(found) != 1:
            break
        words += found
    return words


def _holds_numbers(rows: list[Row], column: int) -> bool:
    return _kind(rows, column) in "if"


def _kind(rows: list[Row], column: int) -> str:
    """The column's letter in `_LAYOUTS`. It holds numbers if most of its fields are numbers."""
    texts = [text for row in rows if (text := row.at(column))]
    numbers = [number for number in map(as_number, texts) if number is not None]
    if 2 * len(numbers) > len(texts):
        return "f" if any(number % 1 for number in numbers) else "i"
    return "p" if all(map(_PART_OF_SPEECH.fullmatch, texts)) else "w"
