"""Read text from files, folders and standard input, plain or as JSON records."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from fewmax._errors import InputError, option
from fewmax._io.files import real_path
from fewmax.text.reader import (
    MAX_LINE_CHARACTERS,
    STANDARD_INPUT,
    Source,
    name_of,
    read_documents,
    split_lines,
)

_COMPRESSED = r"(\.(gz|bz2|xz))?$"
_PLAIN_NAME = re.compile(rf"\.txt{_COMPRESSED}", re.IGNORECASE)
_RECORDS_NAME = re.compile(rf"\.(jsonl|ndjson){_COMPRESSED}", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
# Only the opening is seen, so JSON is known by its punctuation.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_OBJECT = re.compile(rf"\s*\{{\s*{_STRING}\s*:")
_INDENTED_OBJECT = re.compile(rf"\s*\{{[ \t]*\n\s*{_STRING}\s*:")
_JSON_ARRAY = re.compile(
    rf"\s*(?:\[\s*)++(?:\{{\s*{_STRING}\s*:"  # of objects
    rf'|{_STRING}\s*(?:,\s*["\[{{\d]|\][ \t]*[,\]\n]|\]\Z)'  # of strings
    r"|(?:-?[\d.]+\s*,\s*){8})"  # of numbers, and more than a citation has
)
MAX_NAMES = 3
RECORDS_AT_ONCE = 4096


def names_of(sources: Sequence[Source]) -> str:
    names = ", ".join(map(name_of, sources[:MAX_NAMES]))
    return names if len(sources) <= MAX_NAMES else f"{names} and {len(sources) - MAX_NAMES:,} more"


def list_files(sources: Iterable[Source], without: Iterable[Source] = ()) -> list[Source]:
    """`sources`, with each folder's files at any depth in its place, sorted by their paths.

    A folder's hidden entries are left out, and so is `without`, unless that leaves nothing.
    """
    files: list[Source] = []
    unwanted = {Path(path).resolve() for path in without}
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"text must come from a file or a folder; got {source!r:.60}")
        if source == STANDARD_INPUT or not Path(source).is_dir():
            files.append(source)
        elif found := list(_walk(Path(source), unwanted | {Path(source).resolve()})):
            files += found
        else:
            raise InputError(f"there are no files to read in the folder {source}")
    return [file for file in files if Path(file).resolve() not in unwanted] or files


def _walk(folder: Path, unwanted: set[Path]) -> Iterator[Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith(".") or (real := real_path(entry)) in unwanted:
            continue
        if entry.is_dir():
            yield from _walk(entry, unwanted | {real})  # a link may lead back up
        elif entry.is_file() or not entry.exists():  # a broken link is reported, a pipe is not read
            yield entry


@dataclass(frozen=True, kw_only=True)
class Document:
    """A file's plain text in `blocks`, or for JSON the texts of its `records`. Read it once."""

    name: str
    blocks: Iterator[str]
    records: Iterator[list[str]] | None = None

    def text(self) -> Iterator[str]:
        """Blocks, with "\\n" after every line and record."""
        if self.records is None:
            return self.blocks
        return ("".join(x.removesuffix("\n") + "\n" for x in texts) for texts in self.records)

    def entries(self) -> Iterator[list[str]]:
        """The lines or records that have arrived. No list is empty."""
        return self.records or split_lines(self.blocks, self.name)


def read_text(sources: Iterable[Source], encoding: str, field: str | None) -> Iterator[str]:
    """The text of all `sources` in blocks, with "\\n" after every line and record."""
    return chain.from_iterable(map(Document.text, read_files(sources, encoding, field)))


def read_files(
    sources: Iterable[Source], encoding: str, field: str | None, verbatim: bool = False
) -> Iterator[Document]:
    """With `verbatim`, JSON without a `field` is plain text."""
    for source in list_files(sources):
        for name, blocks in read_documents(source, encoding):
            if field is None and (verbatim or _PLAIN_NAME.search(name)):
                yield Document(name=name, blocks=blocks)
            else:
                yield _plain_or_json(blocks, name, field)


def _plain_or_json(blocks: Iterator[str], name: str, field: str | None) -> Document:
    opening = next(blocks, "")  # no more, since a program may wait for the answer to one line
    blocks = chain(filter(None, [opening]), blocks)
    is_one_value = bool(_JSON_ARRAY.match(opening) or _INDENTED_OBJECT.match(opening))
    is_lines = bool(_RECORDS_NAME.search(name) or _JSON_OBJECT.match(opening))
    if field is None and (is_one_value or is_lines):
        raise InputError(
            f"{name} is {'JSON' if is_one_value else 'JSON Lines'}; name the field that holds its "
            f"text, as in {option('field', 'text')}. A file named *.txt is read as plain text"
        )
    if field is None or (_PLAIN_NAME.search(name) and not (is_one_value or is_lines)):
        return Document(name=name, blocks=blocks)
    records = (_array_fields if is_one_value else _line_fields)(blocks, field, name)
    return Document(name=name, blocks=blocks, records=records)


def parse_json(blocks: Iterable[str], name: str, remedy: str) -> Any:
    """One value, which is held whole."""
    parts, length = [], 0
    for block in blocks:
        parts.append(block)
        if (length := length + len(block)) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name} is JSON of more than {MAX_LINE_CHARACTERS:,} characters, the limit; "
                + remedy
            )
    try:
        return json.loads("".join(parts), strict=False)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not one JSON value ({error!s:.100}); {remedy}") from None


def _array_fields(blocks: Iterator[str], field: str, name: str) -> Iterator[list[str]]:
    """An object on several lines is one record."""
    value = parse_json(blocks, name, "convert it to JSON Lines, as `jq -c '.[]'` does")
    records = value if isinstance(value, list) else [value]
    for first in range(0, len(records), RECORDS_AT_ONCE):
        numbered = enumerate(records[first : first + RECORDS_AT_ONCE], first + 1)
        yield [_field_of(record, field, f"{name}, record {n:,}") for n, record in numbered]


def _line_fields(blocks: Iterator[str], field: str, name: str) -> Iterator[list[str]]:
    count = 0
    for lines in split_lines(blocks, name):
        numbered = enumerate(lines, count + 1)
        placed = [(line, f"{name}, line {n:,}") for n, line in numbered if line.strip()]
        count += len(lines)
        if placed:
            yield [_field_of(_parse(line, place), field, place) for line, place in placed]


def _parse(line: str, place: str) -> object:
    try:
        return json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too large or too deep")
        raise InputError(
            f"{place}: this is not JSON ({cause}). With {option('field')}, each line must be a "
            "JSON object, unless the file's name ends in .txt"
        ) from None


def _field_of(value: object, field: str, place: str) -> str:
    for key in [field] if isinstance(value, dict) and field in value else field.split("."):
        if not isinstance(value, dict) or key not in value:
            others = f" in {value!r:.60}, which is not an object"
            if isinstance(value, dict):
                others = f"; there are {list(value)!s:.200}"
            raise InputError(f"{place}: there is no field {field!r}{others}")
        value = value[key]
    if not isinstance(value, str):
        raise InputError(f"{place}: the field {field!r} is not a string, but {value!r:.60}")
    if "\0" in value:
        raise InputError(f"{place}: the field {field!r} holds a NUL character")
    return _SURROGATE.sub("\ufffd", value.replace("\r\n", "\n").replace("\r", "\n"))
