"""word2vec's random choices: which words are kept, how far each window reaches, and the noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import helper, inlined, serial

Words = NDArray[np.int32]

LINE_END = -1
# Past a chunk's edge, the most ids to read for each word of context that is wanted.
MAX_SEARCH = 1000

_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


class Text(NamedTuple):
    """The ids in one epoch. `keep` is each word's chance to be kept, times 2³², then LINE_END's.

    Each choice is a hash of `key` and the position, so threads agree without communicating.
    """

    ids: Words
    keep: NDArray[np.uint32]
    window: int
    key: np.uint64


@inlined
def _choose(text: Text, position: int) -> tuple[bool, np.int64]:
    """Whether the id at `position` is kept, and its window's radius. The hash is SplitMix64."""
    bits = text.key + np.uint64(position) * _GOLDEN
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    reach = np.int64((bits & _LOW_HALF) * np.uint64(text.window) >> _HALF) + 1
    return bits >> _HALF <= text.keep[text.ids[position]], reach


@helper
def _search(text: Text, position: int, direction: int) -> int:
    """How many ids from `position` on hold a window's worth of kept words of one line."""
    length = kept = 0
    while kept < text.window and length < MAX_SEARCH * text.window:
        if not 0 <= position < len(text.ids) or text.ids[position] == LINE_END:
            break
        kept += _choose(text, position)[0]
        position += direction
        length += 1
    return length


@helper
def _append_kept(text: Text, start: int, end: int, words: Words, reaches: Words, size: int) -> int:
    for position in range(start, end):
        is_kept, reaches[size] = _choose(text, position)
        words[size] = text.ids[position]
        size += is_kept
    return size


@serial
def subsample(
    text: Text, start: int, end: int, words: Words, reaches: Words
) -> tuple[int, int, int]:
    """Write the words that `ids[start:end]` keeps. Returns their bounds, and the number written.

    Around them go the words that their windows need, so that a cut in a line loses no pair, and
    around those a LINE_END.
    """
    before, after = _search(text, start - 1, -1), _search(text, end, 1)
    first = _append_kept(text, start - before, start, words, reaches, 1)
    last = _append_kept(text, start, end, words, reaches, first)
    size = _append_kept(text, end, end + after, words, reaches, last)
    words[0] = words[size] = LINE_END
    return first, last, size + 1


@inlined
def draw_noise(table: NDArray[np.uint32], number: np.uint64) -> int:
    """Draw `number` from an alias table. Steps of the golden ratio cover the table evenly."""
    point, size = number * _GOLDEN, np.uint64(len(table))
    scaled = (point >> _HALF) * size + ((point & _LOW_HALF) * size >> _HALF)
    slot = np.int64(scaled >> _HALF)
    alias = np.int64(table[slot, 1])
    return alias + (slot - alias) * (scaled & _LOW_HALF < table[slot, 0])
