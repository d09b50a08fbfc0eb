"""Read text from files and pipes, whatever their compression and line ends."""

import bz2
import codecs
import functools
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

from fewmax._app.activity import reading
from fewmax._errors import InputError, option

Source = str | os.PathLike[str]

STANDARD_INPUT = "-"
CHUNK_BYTES = 1 << 20
MAX_LINE_CHARACTERS = 1 << 26  # where a line is held whole
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_ZIP = (b"PK\3\4", b"PK\5\6")
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError)
_HIDDEN_MEMBER = re.compile(r"(^|/)(\.(?!\.?/)|__MACOSX/|$)")
# A binary file fails to decode. These formats would not, so they are recognised: Office and EPUB
# documents by a member of their zip archive, and PDF, RTF, ARPA and pickle files by their start.
_DOCUMENT_MEMBERS = {"[Content_Types].xml", "mimetype"}
_DOCUMENT_START = re.compile(rb"%PDF-\d|\{\\rtf1|\s*\\data\\\s+ngram +1 *=|\([dl]p[01]\n")
_EXPORT = "Unpack an archive, and export a document or a table as plain text"
_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def name_of(source: Source) -> str:
    return "standard input" if source == STANDARD_INPUT else str(source)


@contextmanager
def open_bytes(source: Source) -> Iterator[io.BufferedReader]:
    """A file, or standard input for "-", decompressed if need be. A failed read is explained."""
    with _explaining(name_of(source)), ExitStack() as files:
        stream: Any
        if source != STANDARD_INPUT:  # `peek` copies the buffer, so its size is fixed and small
            stream = files.enter_context(Path(source).open("rb", buffering=4096))
        elif not hasattr(stream := getattr(sys.stdin, "buffer", sys.stdin), "read1"):
            raise InputError("standard input is closed; name a file")
        elif not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
        files.enter_context(reading(name_of(source), stream))
        yield files.enter_context(_decompressed(stream))


def _decompressed(stream: Any) -> AbstractContextManager[Any]:
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, stream.peek(16)):
            return decompress(stream)
    return nullcontext(stream)


@contextmanager
def _explaining(name: str, *others: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (OSError, EOFError, lzma.LZMAError, zlib.error, *others)
    try:
        yield
    except InputError:
        raise
    except errors as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"cannot read {name}: {cause}") from None


def open_files(source: Source, only_one: bool = False) -> Iterator[tuple[str, io.BufferedReader]]:
    """The name and stream of a file, or of each visible file in a zip archive, sorted by path."""
    name = name_of(source)
    with open_bytes(source) as stream:
        is_file = isinstance(stream, io.BufferedReader) and stream.seekable()
        if not (is_file and stream.peek(4).startswith(_ZIP)):
            yield name, stream
            return
        subject = f"the zip archive {name}"
        with _explaining(subject, *_ZIP_ERRORS), zipfile.ZipFile(stream) as archive:
            if _DOCUMENT_MEMBERS.intersection(archive.namelist()):
                raise InputError(f"{name} is not plain text. {_EXPORT}")
            entries = [e for e in archive.infolist() if not _HIDDEN_MEMBER.search(e.filename)]
            paths = [entry.filename for entry in entries]  # appending may have repeated one
            if not paths:
                raise InputError(f"there are no files to read in {subject}")
            if only_one and len(paths) > 1:
                raise InputError(
                    f"{name} is a zip archive of {len(paths):,} files; unpack the one that you "
                    f"want: {', '.join(sorted(paths))!r:.300}"
                )
            for entry in sorted(entries, key=lambda entry: entry.filename.split("/")):
                try:
                    member = archive.open(entry)
                except RuntimeError as error:  # a password, or a rare kind of compression
                    raise InputError(f"cannot read {name}: {error}; unpack it first") from None
                with member, _decompressed(member) as content:
                    yield f"{name}/{entry.filename}", content


def read_documents(source: Source, encoding: str) -> Iterator[tuple[str, Iterator[str]]]:
    """The name and the blocks of a file, or of each in a zip. Read each before taking the next.

    Blocks are text as it arrives, cut anywhere, with "\\n" after every line.
    """
    check_encoding(encoding)
    for name, stream in open_files(source):
        yield name, _blocks(stream, name, encoding)


def _blocks(stream: io.BufferedReader, name: str, encoding: str) -> Iterator[str]:
    with _explaining(name, zipfile.BadZipFile):
        start, last = stream.peek(64), "\n"
        if _DOCUMENT_START.match(start):
            raise InputError(f"{name} is not plain text. {_EXPORT}")
        chunks = iter(functools.partial(stream.read1, CHUNK_BYTES), b"")
        for block in decode(chunks, name, marked_encoding(start) or encoding):
            # Concatenated files keep their byte-order marks. Inside a line, U+FEFF is text.
            if block := (last + block).replace("\n\ufeff", "\n")[1:]:
                last = block[-1]
                yield block
        if last != "\n":
            yield "\n"


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte-order mark at `start` names. It overrides the user's setting."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise InputError(f"{encoding!r} is not a text encoding; try utf-8 or cp1252") from None


def decode(
    chunks: Iterable[bytes], name: str, encoding: str, errors: str = "strict"
) -> Iterator[str]:
    """Blocks of text, none empty, with every kind of line end as "\\n"."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    lines_read = 0

    def refuse(text_before: str) -> InputError:
        line = lines_read + len(re.findall("\r\n?|\n", text_before)) + 1
        return InputError(
            f"{name}, line {line}: this is not plain text in {encoding}. For another encoding, "
            f"pass {option('encoding')}, such as cp1252, gb18030 or utf-16-le. {_EXPORT}"
        )

    for chunk in chain(filter(None, chunks), [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            raise refuse(error.object[: error.start].decode(encoding, "ignore")) from None
        except UnicodeError:  # UTF-16 without its byte-order mark
            raise refuse("") from None
        if "\0" in text:
            raise refuse(text[: text.index("\0")])
        lines_read += text.count("\n")
        if text:
            yield text


def split_lines(blocks: Iterable[str], name: str) -> Iterator[list[str]]:
    """For each block, the lines that it completes."""
    unfinished: list[str] = []  # in pieces, so that one huge line takes linear time
    lines_read = length = 0
    for block in blocks:
        *lines, rest = block.split("\n")
        if length + len(lines[0] if lines else rest) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {lines_read + 1:,}: it is longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters; cut it into shorter lines"
            )
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
            lines_read, length = lines_read + len(lines), 0
            yield lines
        unfinished.append(rest)
        length += len(rest)


def read_lines(source: Source, encoding: str = "utf-8") -> Iterator[str]:
    for name, blocks in read_documents(source, encoding):
        for batch in split_lines(blocks, name):
            yield from batch
