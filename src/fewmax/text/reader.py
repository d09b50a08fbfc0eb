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
from fewmax.text import signatures

Source = str | os.PathLike[str]
NamedStream = tuple[str, io.BufferedReader]
Refusal = Callable[[str, signatures.Kind], InputError]  # from a file's name and its format

STANDARD_INPUT = "-"
CHUNK_BYTES = 1 << 20
MAX_LINE_CHARACTERS = 1 << 26  # where a line is held whole
_COMPRESSIONS: dict[re.Pattern[bytes], Callable[..., Any]] = {
    re.compile(rb"\x1f\x8b"): gzip.open,
    re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"): bz2.open,
    re.compile(rb"\xfd7zXZ\0"): lzma.open,
}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError)
_SKIPPED = re.compile(r"(^|/)(\.(?!\.?/)|__MACOSX/|$)")
_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def name_of(source: Source) -> str:
    return "standard input" if source == STANDARD_INPUT else str(source)


@contextmanager
def open_bytes(source: Source) -> Iterator[io.BufferedReader]:
    """A file, or standard input for "-", decompressed if need be. A failed read is explained."""
    with _explaining(name_of(source)), ExitStack() as files:
        stream: Any
        if source != STANDARD_INPUT:
            stream = files.enter_context(Path(source).open("rb"))
        elif not hasattr(stream := getattr(sys.stdin, "buffer", sys.stdin), "read1"):
            raise InputError("standard input is closed; name a file")
        elif not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
        files.enter_context(reading(name_of(source), stream))
        yield files.enter_context(_decompressed(stream))


def _decompressed(stream: Any) -> AbstractContextManager[Any]:
    start = stream.peek(16)
    found = (decompress for magic, decompress in _COMPRESSIONS.items() if magic.match(start))
    opener: Callable[..., AbstractContextManager[Any]] = next(found, nullcontext)
    return opener(stream)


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


def marked_encoding(start: bytes) -> str | None:
    """The encoding that a byte-order mark at `start` names."""
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, UnicodeError):
        raise InputError(f"{encoding!r} is not a text encoding; try utf-8 or cp1252") from None


def read_documents(source: Source, encoding: str) -> Iterator[tuple[str, Iterator[str]]]:
    """The name and the blocks of a file, or of each in a zip. Read each before taking the next.

    Blocks are text as it arrives, cut anywhere, with "\\n" after every line. A byte-order mark
    overrides `encoding`.
    """
    check_encoding(encoding)
    for name, stream in _files_in(source, _not_text):
        yield name, _blocks(stream, name, encoding)


def open_only_file(source: Source, refuse: Refusal) -> AbstractContextManager[NamedStream]:
    """A file, or the one inside a zip archive."""
    return contextmanager(_files_in)(source, refuse, only_one=True)


def _files_in(source: Source, refuse: Refusal, only_one: bool = False) -> Iterator[NamedStream]:
    """The file itself, or a zip's, sorted by path, without hidden ones or macOS's metadata."""
    name = name_of(source)
    with open_bytes(source) as stream:
        is_file = isinstance(stream, io.BufferedReader) and stream.seekable()
        if not (is_file and signatures.ZIP.match(stream.peek(4))):
            yield name, stream
            return
        subject = f"the zip archive {name}"
        with _explaining(subject, *_ZIP_ERRORS), zipfile.ZipFile(stream) as archive:
            if kind := signatures.identify_zip(archive.namelist()):
                raise refuse(name, kind)
            members = [each for each in archive.infolist() if not _SKIPPED.search(each.filename)]
            members.sort(key=lambda each: each.filename.split("/"))
            if not members:
                raise InputError(f"there are no files to read in {subject}")
            if only_one and len(members) > 1:
                raise InputError(
                    f"{name} is a zip archive of {len(members):,} files; unpack the one that you "
                    f"want: {', '.join(each.filename for each in members)!r:.300}"
                )
            for member in members:
                if member.flag_bits & 1 or member.compress_type not in _ZIP_METHODS:
                    problem = "a password" if member.flag_bits & 1 else "a rare kind of compression"
                    raise InputError(f"{name} is a zip archive with {problem}; unpack it first")
                with archive.open(member) as packed, _decompressed(packed) as content:
                    yield f"{name}/{member.filename}", content


def _not_text(name: str, kind: signatures.Kind) -> InputError:
    return InputError(f"{name} is {kind.name}, and not text; {kind.remedy}")


def _blocks(stream: io.BufferedReader, name: str, encoding: str) -> Iterator[str]:
    with _explaining(name, zipfile.BadZipFile):
        start, last = stream.peek(signatures.START_BYTES)[: signatures.START_BYTES], "\n"
        if kind := signatures.identify(start):
            raise _not_text(name, kind)
        encoding = marked_encoding(start) or encoding
        chunks = iter(functools.partial(stream.read1, CHUNK_BYTES), b"")
        try:
            for block in decode(_refusing_utf8(chunks, name, encoding), name, encoding):
                # Concatenated files keep their byte-order marks. Inside a line, U+FEFF is text.
                if block := (last + block).replace("\n\ufeff", "\n")[1:]:
                    last = block[-1]
                    yield block
        except InputError:
            if signatures.is_binary(start):
                raise InputError(f"{name} is a binary file, and not text") from None
            raise
        if last != "\n":
            yield "\n"


def _refusing_utf8(chunks: Iterator[bytes], name: str, encoding: str) -> Iterator[bytes]:
    """Most encodings would garble UTF-8 without an error, as in a folder that has both."""
    if not codecs.lookup(encoding).name.startswith("utf"):
        # A few Chinese or Japanese characters in another encoding can be valid UTF-8 by chance.
        bytes_needed = 32 if "中".encode(encoding, "ignore") else 6
        decoder = codecs.getincrementaldecoder("utf-8")()
        for chunk in chunks:
            try:
                decoder.decode(chunk)
            except UnicodeError:
                yield chunk
                break
            if (bytes_needed := bytes_needed - len(chunk.translate(None, bytes(range(128))))) <= 0:
                raise InputError(
                    f"{name} is UTF-8, and not {encoding}; leave out {option('encoding')}, "
                    "and convert any other files to UTF-8"
                )
            yield chunk
    yield from chunks


def decode(
    chunks: Iterable[bytes], name: str, encoding: str, errors: str = "strict"
) -> Iterator[str]:
    """Blocks of text, none empty, with every kind of line end as "\\n"."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    lines_read = 0

    def refuse(text_before: str, problem: str) -> InputError:
        line = lines_read + len(re.findall("\r\n?|\n", text_before)) + 1
        return InputError(
            f"{name}, line {line}: {problem}. If it is text in another encoding, "
            f"pass {option('encoding')}, for example cp1252, gb18030 or utf-16-le"
        )

    for chunk in chain(filter(None, chunks), [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError as error:
            before = ""
            if isinstance(error, UnicodeDecodeError):
                before = error.object[: error.start].decode(encoding, "ignore")
            raise refuse(before, f"this is not valid {encoding}") from None
        if "\0" in text:
            raise refuse(text[: text.index("\0")], "there is a NUL byte, as in a binary file")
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
