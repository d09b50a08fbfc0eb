"""A temporary copy of a text that must be read twice, since a pipe can be read only once."""

import codecs
from collections.abc import Iterable, Iterator

import numpy as np

from fewmax._app.activity import tracked
from fewmax._app.arrays import concatenate_on_disk
from fewmax.text.reader import CHUNK_BYTES

PASSAGES, PASSAGE_BYTES = 512, 1024


class Spool:
    def __init__(self, blocks: Iterable[str]) -> None:
        encoded = (np.frombuffer(block.encode("utf-8", "surrogatepass"), "u1") for block in blocks)
        self._bytes = concatenate_on_disk(encoded, np.uint8).data

    def sample(self) -> str:
        """Passages from all over the text, or all of a short one."""
        step = max(PASSAGE_BYTES, len(self._bytes) // PASSAGES)
        passages = [self._bytes[i : i + PASSAGE_BYTES] for i in range(0, len(self._bytes), step)]
        return (b"" if step == PASSAGE_BYTES else b"\n").join(passages).decode("utf-8", "ignore")

    def blocks(self) -> Iterator[str]:
        starts = tracked("splitting the text", range(0, len(self._bytes), CHUNK_BYTES))
        chunks = (self._bytes[start : start + CHUNK_BYTES].tobytes() for start in starts)
        return codecs.iterdecode(chunks, "utf-8", "surrogatepass")
