"""Split a file of questions into rows of fields, as people, spreadsheets, R and pandas write it."""

import csv
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from fewmax._app.delimited import split_fields
from fewmax._errors import InputError
from fewmax.text.reader import Source, name_of, read_lines

SEPARATORS = "\t;,|"
_PADDING = SEPARATORS + ' "'
_COMMENT = re.compile(r'"?#([\s#]|.*[^\d\s]\s*+$|.*\s$|$)')  # but not a rated pair of hashtags
_QUOTED = re.compile('"[^"]*"')
_SPACED_DECIMALS = re.compile(r"[^\s,]+\s+[^\s,]+(\s+[^\s,]+|\s+-?\d+,\d+)+")


class Row(NamedTuple):
    """`fields` has no empty ones at its end. `section` is the last `: name` line above."""

    number: int
    line: str
    fields: list[str]
    section: str | None

    def at(self, column: int) -> str:
        return self.fields[column] if column < len(self.fields) else ""


class Table(NamedTuple):
    """`comment` has the fields of the last comment above the rows, which may be their titles."""

    name: str
    separator: str
    comment: list[str]
    rows: list[Row]

    def refuse(self, row: Row, expected: str) -> InputError:
        return InputError(
            f"{self.name}, line {row.number}: expected {expected}; got {row.line!r:.80}"
        )


def read_table(source: Source, encoding: str) -> Table:
    lines: list[Row] = []
    section, comment = None, ""
    for number, line in enumerate(read_lines(source, encoding), 1):
        if line.startswith((":", '":')):
            section = line.strip(_PADDING)[1:].strip()
        elif _COMMENT.match(line) and not re.match(r'#[;,].*\w|#\t.*\t|"#"', line):
            comment = comment if lines else line.lstrip("# ")
        elif line.strip(_PADDING):
            lines.append(Row(number, line.strip(" "), [], section))
    separator = _separator([row.line for row in lines])
    table = Table(name_of(source), separator, _split(comment, separator), [])
    for row, fields in _records(lines, table):
        fields = [field.strip() for field in fields]
        while fields and not fields[-1]:
            fields.pop()
        if fields:
            table.rows.append(row._replace(fields=fields))
    return table


def as_number(field: str) -> float | None:
    """A decimal comma is a point."""
    try:
        number = float(field.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _separator(lines: list[str]) -> str:
    """The one that most lines have twice outside quotes, or else a space."""
    bare = [_QUOTED.sub("_", line) for line in lines]
    for separator in SEPARATORS:
        parted = [line for line in bare if line.count(separator) >= 2]
        if separator == ",":
            parted = [line for line in parted if not _SPACED_DECIMALS.fullmatch(line)]
        if 2 * len(parted) > len(lines):
            return separator
    return " "


def _split(line: str, separator: str) -> list[str]:
    return split_fields(" ".join(line.split()) if separator == " " else line, separator)


def _records(lines: list[Row], table: Table) -> Iterator[tuple[Row, list[str]]]:
    if table.separator.isspace():
        yield from ((row, _split(row.line, table.separator)) for row in lines)
        return
    # In CSV proper, a quoted field may run over several lines.
    text, start = (row.line + "\n" for row in lines), 0
    reader = csv.reader(text, delimiter=table.separator, skipinitialspace=True, strict=True)
    try:
        for fields in reader:
            yield lines[start], fields
            start = reader.line_num
    except csv.Error as error:
        raise table.refuse(lines[start], f"fields whose quotes are closed ({error})") from None
