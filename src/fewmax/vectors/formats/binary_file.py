"""Read a binary file, whether it is on disk, mapped, compressed or a pipe."""

import io
import mmap
import os
import stat
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewmax._app.arrays import all_finite
from fewmax._errors import InputError
from fewmax.text import reader
from fewmax.vectors.search import Floats


def storable(rows: Floats) -> Floats:
    """A copy of the rows as files hold them."""
    if not all_finite(rows):
        raise InputError("the vectors hold NaN or infinity, so they are not saved")
    return np.array(rows, "<f4", order="C")


class ScatteredRows:
    """Rows of floats that start at any `offsets` of `content`. Indexing gives an aligned copy."""

    def __init__(self, content: NDArray[np.uint8], offsets: NDArray[np.int64], dim: int) -> None:
        self._content, self._offsets, self.shape = content, offsets, (len(offsets), dim)

    def __getitem__(self, ids: slice | NDArray[np.intp]) -> Floats:
        windows = np.lib.stride_tricks.sliding_window_view(self._content, 4 * self.shape[1])
        return windows[self._offsets[ids]].view("<f4")

    def select(self, ids: NDArray[np.intp]) -> "ScatteredRows":
        return ScatteredRows(self._content, self._offsets[ids], self.shape[1])


class BinaryFile:
    """Reads a file from start to end. `size` is None unless its bytes lie on disk as they are."""

    def __init__(self, stream: io.BufferedReader, name: str, may_map: bool) -> None:
        self.stream, self.name, self.size = stream, name, None
        if isinstance(getattr(stream, "raw", None), io.FileIO):
            status = os.fstat(stream.fileno())
            self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.is_mapped = may_map and self.size is not None

    def map(self) -> NDArray[np.uint8]:
        """The mapping outlives the stream, for as long as any view of it does."""
        return np.frombuffer(mmap.mmap(self.stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def require(self, count: int) -> None:
        """Refuse at once a file on disk that has fewer bytes left."""
        if self.size is not None and (needed := self.stream.tell() + count) > self.size:
            raise self._cut_short(f"it needs {needed:,} bytes or more, and has {self.size:,}")

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self._read(layout.size))

    def ahead(self) -> bytes:
        """Some of the bytes that come next, which stay unread."""
        return self.stream.peek(io.DEFAULT_BUFFER_SIZE) or self._read(1)

    def table(self, rows: int, kept: int, dim: int) -> Floats:
        """The first `kept` rows of a table of floats. The others are skipped."""
        size, wanted = 4 * rows * dim, 4 * kept * dim
        content: Any = bytearray()
        if self.size is None:  # nothing bears the header out, so memory grows as the rows arrive
            for done in range(0, size, reader.CHUNK_BYTES):
                chunk = self._read(min(reader.CHUNK_BYTES, size - done))
                content += chunk[: wanted - len(content)]
        else:
            self.require(size)
            start = self.stream.tell()
            if self.is_mapped:
                content = self.map()[start : start + wanted]
            elif self.stream.readinto(content := np.empty(wanted, np.uint8).data) < wanted:
                raise self._cut_short("it has changed while it was read")
            self.stream.seek(start + size)
        return np.frombuffer(content, "<f4").reshape(kept, dim)

    def _read(self, count: int) -> bytes:
        if len(content := self.stream.read(count)) < count:
            raise self._cut_short("it ends too soon")
        return content

    def _cut_short(self, cause: str) -> InputError:
        return InputError(f"{self.name} is cut short, or its header is wrong: {cause}")
