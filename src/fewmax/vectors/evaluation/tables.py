"""Split a file of questions into rows of fields, as people, spreadsheets, R and pandas write it."""

import csv
import math
import re
from dataclasses import dataclass, field

from fewmax._app.delimited import split_fields
from fewmax._errors import InputError
from fewmax.text.reader import Source, name_of, read_lines

SEPARATORS, MAX_COLUMNS = "\t;,|", 1000
_PADDING = SEPARATORS + ' "'
# A rated pair of hashtags is no comment, and neither is a row of titles whose first is "#".
_COMMENT = re.compile(r'(?!#[;,].*\w|#\t.*\t|"#")"?#([\s#]|.*[^\d\s]\s*+$|.*\s$|$)')
_QUOTED = re.compile('"[^"]*"')
_SPACED_DECIMALS = re.compile(r"[^\s,]+\s+[^\s,]+(\s+[^\s,]+|\s+-?\d+,\d+)+")


@dataclass(kw_only=True)
class Row:
    """`fields` has no empty ones at its end. `section` is the last `: name` line above."""

    place: str
    line: str
    section: str | None
    fields: list[str] = field(default_factory=list)

    def at(self, column: int) -> str:
        return self.fields[column] if column < len(self.fields) else ""

    def refuse(self, expected: str) -> InputError:
        return InputError(f"{self.place}: expected {expected}; got {self.line!r:.80}")


def read_table(source: Source, encoding: str) -> tuple[list[Row], str]:
    """The rows that are not empty, and the separator of their fields."""
    rows, section = [], None
    for number, line in enumerate(read_lines(source, encoding), 1):
        if line.startswith((":", '":')):
            section = line.strip(_PADDING)[1:].strip()
        elif line.strip(_PADDING) and not _COMMENT.match(line):
            place = f"{name_of(source)}, line {number}"
            rows.append(Row(place=place, line=line.strip(" "), section=section))
    _split(rows, separator := _separator([row.line for row in rows]))
    for row in rows:
        row.fields = [text.strip() for text in row.fields]
        while row.fields and not row.fields[-1]:
            row.fields.pop()
        if len(row.fields) > MAX_COLUMNS:
            raise row.refuse(f"at most {MAX_COLUMNS:,} columns")
    return [row for row in rows if row.fields], separator


def as_number(text: str) -> float | None:
    """A finite number, which may have a decimal comma, or else None."""
    try:
        number = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _separator(lines: list[str]) -> str:
    """The one that most lines have twice outside quotes, or else a space."""
    unquoted = [_QUOTED.sub("_", line) for line in lines]
    for separator in SEPARATORS:
        parted = [line for line in unquoted if line.count(separator) >= 2]
        if separator == ",":
            parted = [line for line in parted if not _SPACED_DECIMALS.fullmatch(line)]
        if 2 * len(parted) > len(lines):
            return separator
    return " "


def _split(rows: list[Row], separator: str) -> None:
    """Set the rows' fields. In CSV proper, a quoted field may run over several lines."""
    if separator.isspace():
        for row in rows:
            line = " ".join(row.line.split()) if separator == " " else row.line
            row.fields = split_fields(line, separator)
        return
    lines, start = (row.line + "\n" for row in rows), 0
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for fields in reader:
            rows[start].fields, start = fields, reader.line_num
    except csv.Error as error:
        raise rows[start].refuse(f"fields whose quotes are closed ({error})") from None
