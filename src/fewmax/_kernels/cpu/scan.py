"""Split UTF-8 bytes into tokens, and number the tokens in a hash table."""

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Ints, serial

Bytes = NDArray[np.uint8]
Slots = NDArray[np.uint64]

# What a character is to a tokenizer. An apostrophe joins two letters, and otherwise stands alone.
LETTER, SPACE, APOSTROPHE, SINGLE, LINE_END = range(5)
# What came before the next token.
AFTER_LINE_END, AFTER_TOKEN, AFTER_SPACE = range(3)

# A slot holds a token's hash above its id plus one, or 0.
_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)


@serial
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


@serial
def _end_of_word(text: Bytes, position: int, kinds: Bytes) -> int:
    while True:
        code, after = _character(text, position)
        kind = kinds[code]
        if kind != LETTER and (kind != APOSTROPHE or kinds[_character(text, after)[0]] != LETTER):
            return position
        position = after


@serial
def _same_bytes(first: Bytes, first_start: int, second: Bytes, start: int, end: int) -> bool:
    for i in range(end - start):  # noqa: SIM110 (Numba compiles no generator expression)
        if first[first_start + i] != second[start + i]:
            return False
    return True


@serial
def split(
    text: Bytes, kinds: Bytes, unbroken: Bytes, keeps_spaces: bool, state: int, spans: Ints
) -> tuple[int, int]:
    """Write each token's start and end to `spans`. Returns their number, and the new state.

    `text` has a space after its true end. That stops every loop, and spells the token that
    `keeps_spaces` puts between two others. `unbroken` is one token, whatever its characters.
    """
    position, size, count = 0, len(text) - 1, 0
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
            if keeps_spaces and state == AFTER_SPACE and kind != LINE_END:
                spans[count, 0], spans[count, 1] = size, size + 1
                count += 1
            spans[count, 0], spans[count, 1] = position, end
            count += 1
            state = AFTER_LINE_END if kind == LINE_END else AFTER_TOKEN
        position = end
    return count, state


@serial
def _hash(text: Bytes, start: int, end: int) -> np.uint64:
    """32 bits: FNV-1a, with its low bits stirred upwards."""
    value = np.uint64(0xCBF29CE484222325)
    for position in range(start, end):
        value = (value ^ text[position]) * np.uint64(0x100000001B3)
    return (value ^ value >> _HALF) * np.uint64(0x9E3779B97F4A7C15) >> _HALF


@serial
def number(
    text: Bytes,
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
    for index in range(len(spans)):
        start, end = spans[index, 0], spans[index, 1]
        hashed = _hash(text, start, end)
        place = hashed & mask
        while slots[place]:
            token = np.int64(slots[place] & _LOW_HALF) - 1
            if slots[place] >> _HALF == hashed:
                home = entries[token, 0]
                if _same_bytes(spellings, home, text, start, end) and (
                    not spellings[home + end - start]
                ):
                    break
            place = place + np.uint64(1) & mask
        else:
            if distinct + 1 == len(entries):
                return index, distinct
            token, home = np.int64(distinct), entries[distinct, 0]
            for i in range(end - start):
                spellings[home + i] = text[start + i]
            distinct += 1
            entries[distinct, 0] = home + end - start + 1
            slots[place] = hashed << _HALF | np.uint64(distinct)
        entries[token, 1] += 1
        ids[index] = token
    return len(spans), distinct


@serial
def move_slots(old: Slots, new: Slots) -> None:
    mask = np.uint64(len(new) - 1)
    for slot in old:
        if slot:
            place = slot >> _HALF & mask
            while new[place]:
                place = place + np.uint64(1) & mask
            new[place] = slot
