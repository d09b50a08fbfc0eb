"""Parse the rows of a word2vec binary file: a word, a space, and little-endian floats.

Some writers put a newline after each row. A word may hold spaces, as gensim allows.
"""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError, option
from fewmax.text.tokenizers import MAX_TOKEN_BYTES
from fewmax.vectors.formats.binary_file import ScatteredRows
from fewmax.vectors.search import Floats

MAX_PHRASE_BYTES = 100  # of a word, after its first space
ORDINARY_SIZES = 1e-12, 1e6
_PHRASE_END = re.compile(rb"[^\0-\x1f]{0,%d} " % (MAX_PHRASE_BYTES - 1))


class BinaryRows:
    """Iterating gives batches of words and their rows. Bad bytes in a word become surrogates."""

    def __init__(self, chunks: Iterable[bytes], name: str, encoding: str, dim: int) -> None:
        self._chunks, self._name, self._encoding, self._dim = chunks, name, encoding, dim
        self._count, self._has_newlines = 0, False
        self.offsets: list[NDArray[np.int64]] = []  # of each batch's floats, from the first row

    def __iter__(self) -> Iterator[tuple[list[str], Floats]]:
        unread, position = bytearray(), 0
        for chunk in chain(filter(None, self._chunks), [b""]):
            unread += chunk
            # Until the file ends, a row is read only once any rest of its word has arrived too.
            end = len(unread) - (MAX_PHRASE_BYTES + 1 if chunk else 0)
            words, offsets = (chunk and self._at_once(unread, end)) or self._one_by_one(unread, end)
            if words:
                self._count += len(words)
                self.offsets.append(offsets + position)
                yield words, ScatteredRows(np.frombuffer(unread, np.uint8), offsets, self._dim)[:]
                used = int(offsets[-1]) + 4 * self._dim
                unread, position = unread[used:], position + used
            limit = MAX_TOKEN_BYTES + 3  # a line end may come before the word
            if len(unread) >= limit and unread.find(b" ", 0, limit) < 0:
                raise InputError(
                    f"{self._name}, row {self._count + 1:,}: the word is longer than "
                    f"{MAX_TOKEN_BYTES:,} bytes, so the file is damaged or of another kind"
                )
        if unread.strip():
            raise InputError(
                f"{self._name} is cut short, or its header is wrong: it ends inside row "
                f"{self._count + 1:,}"
            )

    def _at_once(self, unread: bytearray, end: int) -> tuple[list[str], NDArray[np.int64]] | None:
        """Several times as fast as `_one_by_one`. Returns None if a word may hold a space."""
        size, has_newlines = 4 * self._dim, self._has_newlines
        if self._count < 2 or end <= size or codecs.lookup(self._encoding).name != "utf-8":
            return None
        row = re.compile(rb"([^ ]*+) .{%d}(?=.)|.+" % size, re.DOTALL)
        spellings = row.findall(unread, 0, end)[:-1]  # the last match is the unfinished row
        lengths = np.fromiter(map(len, spellings), np.int64, len(spellings))
        if not len(lengths) or lengths.min() <= has_newlines:
            return None
        content, offsets = np.frombuffer(unread, np.uint8), (lengths + 1 + size).cumsum() - size
        text = b" ".join(spellings).decode("utf-8", "surrogateescape")
        if has_newlines:
            is_regular = (content[offsets + size] == ord("\n")).all() and text[0] == "\n"
            text = text[1:].replace(" \n", " ")
        else:  # the rest of a word would have been read as a row's first floats
            columns = min(self._dim, MAX_PHRASE_BYTES // 4 + 1)
            is_regular = _is_ordinary(ScatteredRows(content, offsets, columns)[:])
        if not is_regular or "\n" in text or "\r" in text:
            return None
        return text.split(" "), offsets

    def _one_by_one(self, unread: bytearray, end: int) -> tuple[list[str], NDArray[np.int64]]:
        words: list[str] = []
        start, offsets = 0, []
        while 0 <= (space := unread.find(b" ", start)) < end - 4 * self._dim:
            if self._count + len(words) == 1:
                self._has_newlines = unread[start] == ord("\n")
            if phrase := _PHRASE_END.match(unread, space + 1):
                space = self._end_of_word(unread, start, space, phrase.end())
            word = unread[start:space].lstrip(b"\r\n") or unread[start + self._has_newlines : space]
            try:
                words.append(word.decode(self._encoding, "surrogateescape"))
            except UnicodeError:
                raise InputError(
                    f"the words of {self._name} are not {self._encoding}; see {option('encoding')}"
                ) from None
            offsets.append(space + 1)
            start = space + 1 + 4 * self._dim
        return words, np.array(offsets, np.int64)

    def _end_of_word(self, unread: bytearray, start: int, first: int, stop: int) -> int:
        """Which of the spaces from `first` to `stop` comes before the row's floats.

        Misaligned floats have implausible exponents, and no newline follows them.
        """
        size = 4 * self._dim
        spaces = [i for i in range(first, min(stop, len(unread) - size)) if unread[i] == ord(" ")]
        if not unread[start:first].strip(b"\r\n"):  # a space is a likelier word than nothing is
            spaces = [*spaces[1:], first]
        for space in spaces:
            end = space + 1 + size
            is_ordinary = _is_ordinary(np.frombuffer(unread[space + 1 : end], "<f4"))
            if unread[end : end + 1] == b"\n":
                if space == first or self._has_newlines or is_ordinary:
                    return space
            elif is_ordinary and (not self._has_newlines or end == len(unread)):
                return space
        return first


def _is_ordinary(floats: Floats) -> bool:
    sizes = np.abs(floats)
    return bool((((sizes == 0) | (sizes > ORDINARY_SIZES[0])) & (sizes < ORDINARY_SIZES[1])).all())
