"""Split UTF-8 bytes into tokens, and number the tokens in a hash table."""

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Ints, inlined, serial
from fewmax._kernels.cpu.vector import prefetch_row

Bytes = NDArray[np.uint8]
# Overlapping 8-byte words: element i is the bytes `text[i : i + 8]`, read as little-endian.
Chunks = NDArray[np.uint64]
# A slot of the hash table is two words: the token's first 8 bytes, and hash << 32 | (id + 1).
Slots = NDArray[np.uint64]

# Character classes. An apostrophe joins two letters, and otherwise stands alone.
LETTER, SPACE, APOSTROPHE, SINGLE, LINE_END = range(5)
# What came before the next token.
AFTER_LINE_END, AFTER_TOKEN, AFTER_SPACE = range(3)

# A text has this many spaces after its true end. They stop every loop, and allow 8-byte reads.
PADDING = 8
LOOKAHEAD = 16

_OPENERS, _IN_MARKS = tuple(b"<[{"), tuple(b"/|-")
_HYPHEN, _ZERO = b"-0"
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


@inlined
def _character(text: Bytes, position: int) -> tuple[int, int]:
    """The code point at `position`, and the position after it."""
    first = int(text[position])
    if first < 0x80:
        return first, position + 1
    length = 2 + (first >= 0xE0) + (first >= 0xF0)
    code = first & (0x7F >> length)
    for later in range(position + 1, position + length):
        code = code << 6 | text[later] & 0x3F
    return code, position + length


@inlined
def _end_of_word(text: Bytes, position: int, kinds: Bytes) -> int:
    while True:
        code, after = _character(text, position)
        kind = kinds[code]
        if kind != LETTER and (kind != APOSTROPHE or kinds[_character(text, after)[0]] != LETTER):
            return position
        position = after


@inlined
def _end_of_mark(text: Bytes, position: int, kinds: Bytes, longest: int) -> int:
    """The end of a mark such as `[noise]` that opens at `position`, or 0 if none does."""
    closer = np.int64(text[position]) + 2  # in ASCII, this holds for <>, [] and {}
    first = np.int64(text[position + 1])
    if first in (closer, _HYPHEN) or _ZERO <= first < _ZERO + 10:
        return 0
    after = position + 1
    for _ in range(longest + 1):
        code, after = _character(text, after)
        if code == closer:
            return after
        if kinds[code] != LETTER and code not in _IN_MARKS:
            break
    return 0


@inlined
def _same_bytes(first: Bytes, first_start: int, second: Bytes, start: int, end: int) -> bool:
    for i in range(end - start):  # noqa: SIM110 (Numba compiles no generator expression)
        if first[first_start + i] != second[start + i]:
            return False
    return True


@serial
def split(
    text: Bytes,
    kinds: Bytes,
    unbroken: Bytes,
    longest_mark: int,
    keeps_spaces: bool,
    state: int,
    spans: Ints,
) -> tuple[int, int]:
    """Write each token's start and end to `spans`. Returns their number, and the new state.

    With `keeps_spaces`, the whitespace between two tokens becomes a token of one space. The
    string `unbroken` is always one token, and so is a name in brackets of up to `longest_mark`.
    """
    position, size, count = 0, len(text) - PADDING, 0
    while position < size:
        code, end = _character(text, position)
        kind = kinds[code]
        if kind == SPACE:
            state = AFTER_SPACE if state == AFTER_TOKEN else state
        else:
            if kind == LETTER:
                end = _end_of_word(text, end, kinds)
            elif _same_bytes(text, position, unbroken, 0, len(unbroken)):
                end = position + len(unbroken)
            elif code in _OPENERS:
                end = max(end, _end_of_mark(text, position, kinds, longest_mark))
            if keeps_spaces and state == AFTER_SPACE and kind != LINE_END:
                spans[count, 0], spans[count, 1] = size, size + 1
                count += 1
            spans[count, 0], spans[count, 1] = position, end
            count += 1
            state = AFTER_LINE_END if kind == LINE_END else AFTER_TOKEN
        position = end
    return count, state


@inlined
def _chunk(chunks: Chunks, start: int, end: int) -> np.uint64:
    """The 8 bytes at `start`, with zeros from `end` on. No token holds a NUL."""
    return chunks[start] & ~np.uint64(0) >> np.uint64(8 * max(0, 8 - (end - start)))


@inlined
def _hash(chunks: Chunks, start: int, end: int) -> np.uint64:
    """A 32-bit hash of the bytes from `start` to `end`."""
    value = np.uint64(0)
    for position in range(start, end, 8):
        value = (value ^ _chunk(chunks, position, end)) * np.uint64(0x9E3779B97F4A7C15)
        value ^= value >> _HALF
    return value * np.uint64(0xBF58476D1CE4E5B9) >> _HALF


@serial
def number(
    text: Bytes,
    chunks: Chunks,
    spans: Ints,
    slots: Slots,
    spellings: Bytes,
    entries: Ints,
    distinct: int,
    ids: NDArray[np.int32],
) -> tuple[int, int]:
    """Count tokens and write their ids, until `entries` is full. Returns how many, and `distinct`.

    Entry i is the start of token i in `spellings`, where a NUL ends it, and its count.
    """
    mask = np.uint64(len(slots) - 1)
    for index in range(len(spans)):  # until its id is known, a token's place holds its hash
        ids[index] = _hash(chunks, spans[index, 0], spans[index, 1])
    for index in range(len(spans)):
        prefetch_row(slots, ids[min(index + LOOKAHEAD, len(spans) - 1)] & len(slots) - 1)
        start, end = spans[index, 0], spans[index, 1]
        first, hashed = _chunk(chunks, start, end), np.uint64(np.uint32(ids[index]))
        place = hashed & mask
        while slots[place, 1]:
            token = np.int64(slots[place, 1] & _LOW_HALF) - 1
            if slots[place, 0] == first and slots[place, 1] >> _HALF == hashed:
                if end - start < 8:
                    break
                stored = entries[token, 0]
                is_as_long = entries[token + 1, 0] - stored == end - start + 1
                if is_as_long and _same_bytes(spellings, stored + 8, text, start + 8, end):
                    break
            place = place + np.uint64(1) & mask
        else:
            if distinct + 1 == len(entries):
                return index, distinct
            token, stored = np.int64(distinct), entries[distinct, 0]
            for i in range(end - start):
                spellings[stored + i] = text[start + i]
            distinct += 1
            entries[distinct, 0] = stored + end - start + 1
            slots[place, 0], slots[place, 1] = first, hashed << _HALF | np.uint64(distinct)
        entries[token, 1] += 1
        ids[index] = token
    return len(spans), distinct


@serial
def move_slots(old: Slots, new: Slots) -> None:
    mask = np.uint64(len(new) - 1)
    for index in range(len(old)):
        if old[index, 1]:
            place = old[index, 1] >> _HALF & mask
            while new[place, 1]:
                place = place + np.uint64(1) & mask
            new[place, 0], new[place, 1] = old[index, 0], old[index, 1]
