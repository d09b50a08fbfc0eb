"""Read a binary file from start to end, whether it is on disk, mapped, compressed or a pipe."""

import io
import mmap
import os
import stat
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError, option
from fewmax.text import reader


def file_size(stream: io.BufferedReader) -> int | None:
    """None unless the stream's bytes lie on disk as they are."""
    if not isinstance(getattr(stream, "raw", None), io.FileIO):
        return None
    status = os.fstat(stream.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def map_file(stream: io.BufferedReader) -> NDArray[np.uint8]:
    """The mapping outlives the stream, for as long as any view of it does."""
    return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def cannot_map(name: str, reason: str) -> InputError:
    return InputError(
        f"cannot map {name}: {reason}. Leave out {option('mmap', True)}, or save it once under a "
        "name that ends in .bin"
    )


class Cursor:
    """`start` has been read from `stream` already. A file that ends too soon is an error."""

    def __init__(self, stream: io.BufferedReader, start: bytes, name: str, is_mapped: bool) -> None:
        self.name, self.is_mapped = name, is_mapped
        self._stream, self._buffer, self._place = stream, start, 0
        self._size = file_size(stream)

    def require(self, count: int) -> None:
        """Refuse at once a file on disk that has fewer bytes left."""
        if self._size is not None and self._tell() + count > self._size:
            needed = self._tell() + count
            raise self._cut_short(f"it needs {needed:,} bytes or more, and has {self._size:,}")

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        while len(self._buffer) - self._place < layout.size:
            self._read_more()
        self._place += layout.size
        return layout.unpack_from(self._buffer, self._place - layout.size)

    def until_nul(self, most: int) -> bytes | None:
        """The bytes before the next NUL, or None if there are over `most`."""
        searched = 0
        while (end := self._buffer.find(0, self._place + searched)) < 0:
            if (searched := len(self._buffer) - self._place) > most:
                return None
            self._read_more()
        start, self._place = self._place, end + 1
        return self._buffer[start:end] if end - start <= most else None

    def peek(self) -> bytes:
        return self._buffer[self._place : self._place + 1] or self._stream.peek(1)[:1]

    def is_at_end(self) -> bool:
        return not self.peek()

    def array(self, count: int) -> NDArray[np.uint8]:
        if self._size is None:
            grown = bytearray()
            while len(grown) < count:
                grown += self._take(count - len(grown))
            return np.frombuffer(grown, np.uint8)
        start = self._tell()
        self.skip(count)
        if self.is_mapped:
            return map_file(self._stream)[start : start + count]
        self._stream.seek(start)
        if self._stream.readinto((values := np.empty(count, np.uint8)).data) < count:
            raise self._cut_short("it has changed while it was read")
        return values

    def skip(self, count: int) -> None:
        if self._size is None:
            while count:
                count -= len(self._take(count))
            return
        self.require(count)
        self._stream.seek(self._tell() + count)
        self._buffer, self._place = b"", 0

    def _tell(self) -> int:
        return self._stream.tell() - len(self._buffer) + self._place

    def _take(self, most: int) -> bytes:
        if self._place == len(self._buffer):
            self._read_more()
        taken = self._buffer[self._place : self._place + most]
        self._place += len(taken)
        return taken

    def _read_more(self) -> None:
        if not (more := self._stream.read(reader.CHUNK_BYTES)):
            raise self._cut_short("it ends too soon")
        self._buffer, self._place = self._buffer[self._place :] + more, 0

    def _cut_short(self, cause: str) -> InputError:
        return InputError(
            f"{self.name} is a fastText model that is cut short, or whose header is wrong: {cause}"
        )
