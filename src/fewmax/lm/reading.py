"""How every command reads a language model's text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from fewmax._errors import InputError, option
from fewmax.lm.spelling import Spelling
from fewmax.text.reader import Source, name_of
from fewmax.text.sources import read_files

LINES_TO_CHECK, CHARACTERS_TO_CHECK = 100, 1 << 16
# One short numbered list among many files is no reason to stop.
MIN_LINES, MIN_LINES_IN_A_LATER_FILE = 5, 30
_ID = re.compile(r"(?<=\n)[^\S\n]*+\S*+")
_NBEST_LINE = re.compile(
    r'[^\t]++\t *+"?[0-9]++"? *+\t *+"?[-+]?[0-9.]++(?:[eE][-+]?[0-9]++)?"? *+(\t|$)'
    r"|\s*+[0-9]++ *+\|\|\|.*\|\|\|"
)
_ID_IN_A_TABLE = re.compile(r'[^\s,;]++[,;]\S|\S++\s++".*"$')
_DIGIT = re.compile("[0-9]")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The flags that say how to read a text.

    Attributes:
        ids: each line starts with an id, which is not text.
        verbatim: the text is neither checked nor respelled.
    """

    encoding: str = "utf-8"
    field: str | None = None
    ids: bool = False
    verbatim: bool = False

    def __post_init__(self) -> None:
        if self.ids and self.field is not None:
            raise InputError(
                f"{option('ids', True)} reads an id from the start of a plain line, "
                f"so not with {option('field')}"
            )

    def blocks(self, sources: Iterable[Source], spelling: Spelling | None = None) -> Iterator[str]:
        """The text as one stream, with "\\n" after every line."""
        min_lines = MIN_LINES
        for document in read_files(sources, self.encoding, self.field, self.verbatim):
            opening, blocks = "", document.text()
            while len(opening) < CHARACTERS_TO_CHECK and (block := next(blocks, "")):
                opening += block
            lines = opening.split("\n", LINES_TO_CHECK)[:-1]
            self._check(document.name, lines, min_lines, spelling)
            if self.ids and not self.verbatim:
                _refuse_words_as_ids(document.name, lines)
            blocks, min_lines = chain([opening], blocks), MIN_LINES_IN_A_LATER_FILE
            if self.ids:
                blocks = _without_ids(_whole_lines(blocks))
            if spelling and not self.verbatim:
                blocks = ("\n".join(map(spelling, x.split("\n"))) for x in _whole_lines(blocks))
            yield from filter(None, blocks)

    def entries(self, source: Source, spelling: Spelling) -> Iterator[tuple[list[str], list[str]]]:
        """The ids, if any, and the lines or records that have arrived. They are not respelled."""
        documents = read_files([source], self.encoding, self.field, self.verbatim)
        for batch, lines in enumerate(chain.from_iterable(x.entries() for x in documents)):
            if not batch:
                self._check(name_of(source), lines, MIN_LINES, spelling)
            if self.ids:
                rows = [[*line.split(maxsplit=1), "", ""] for line in lines]
                yield [row[0] for row in rows], [row[1] for row in rows]
            else:
                yield [], lines

    def _check(
        self, name: str, lines: list[str], min_lines: int, spelling: Spelling | None
    ) -> None:
        """Refuse a file whose first lines have fields that are not words."""
        if self.verbatim or self.field is not None:
            return
        lines = [line for line in lines[:LINES_TO_CHECK] if line.strip()]
        remedy = f"To read every field as a word, pass {option('verbatim', True)}"
        listed = sum(bool(_NBEST_LINE.match(line)) for line in lines)
        if 2 * listed > len(lines) and (min_lines == MIN_LINES or listed >= min_lines):
            raise InputError(
                f"{name} has numbers in fields before its text, as an n-best list does, which "
                f"`fewmax lm rescore` reads. {remedy}"
            )
        in_tables = sum(map(bool, map(_ID_IN_A_TABLE.match, lines)))
        if self.ids and len(lines) >= MIN_LINES and in_tables > 0.9 * len(lines):
            raise InputError(
                f"{name} is a table with commas, semicolons or quotes. Save it with a space or a "
                f"tab after each id, and without quotes. {remedy}"
            )
        if not self.ids and len(lines) >= min_lines and _start_with_ids(lines, spelling):
            raise InputError(
                f"each line of {name} starts with an id, such as {lines[0].split()[0]!r:.40}; "
                f"pass {option('ids', True)} to leave the ids out of the text. {remedy}"
            )


def _start_with_ids(lines: list[str], spelling: Spelling | None) -> bool:
    """Ids have digits and never recur. In a text of item numbers, that is true of every column."""
    rows = [line.split() for line in lines]
    ids = {row[0] for row in rows if _DIGIT.search(row[0])}
    others = [word for row in rows for word in row[1:]]
    if len(ids) < 0.9 * len(lines) or 2 * len(others) < len(lines):
        return False
    if spelling and 2 * sum(map(spelling.knows, ids)) > len(ids):
        return False
    if 2 * sum(map(bool, map(_DIGIT.search, others))) < len(others):
        return True
    return 2 * len(set(others)) < len(others) and 10 * len(ids.intersection(others)) <= len(ids)


def _refuse_words_as_ids(name: str, lines: list[str]) -> None:
    """Among several files, one without ids would lose the first word of each line."""
    first = [word for line in lines for word in line.split()[:1]]
    has_digits = 2 * sum(map(bool, map(_DIGIT.search, first))) > len(first)
    if len(first) >= MIN_LINES and not has_digits and len(set(first)) < 0.9 * len(first):
        raise InputError(
            f"the lines of {name} start with words such as {first[0]!r:.40}, and not with ids. "
            f"With {option('ids', True)}, every file needs ids; to drop those words too, "
            f"pass {option('verbatim', True)}"
        )


def _whole_lines(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut at line ends. A very long line is cut at spaces."""
    rest = ""
    for block in blocks:
        rest += block
        cut = rest.rfind("\n") + 1
        if not cut and len(rest) > CHARACTERS_TO_CHECK:
            cut = rest.rfind(" ") + 1 or len(rest)
        if cut:
            yield rest[:cut]
            rest = rest[cut:]
    yield rest


def _without_ids(blocks: Iterable[str]) -> Iterator[str]:
    last = "\n"
    for block in blocks:
        yield _ID.sub("", last + block)[1:]
        last = block[-1:]
