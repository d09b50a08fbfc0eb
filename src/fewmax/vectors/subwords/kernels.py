"""fastText's character n-grams: their buckets, and the sums of their rows."""

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Floats, Ints, serial
from fewmax._kernels.cpu.vector import add_scaled, f32, prefetch_row

_FNV_BASIS, _FNV_PRIME, _LOW_HALF = 2166136261, 16777619, 2**32 - 1
_ROWS_AHEAD = 8


@serial
def hash_ngrams(
    text: NDArray[np.int8],
    bounds: Ints,
    lengths: tuple[int, int],
    buckets: int,
    starts: Ints,
    found: NDArray[np.int32],
) -> None:
    """Word i is `text[bounds[i]:bounds[i + 1]]`, with its < and >.

    The buckets of its n-grams go to `found[starts[i]:starts[i + 1]]`. `lengths` are the least and
    the most characters of UTF-8. The hash is 32-bit FNV-1a but for one thing, which fastText's
    published models depend on: a byte past ASCII is sign-extended.
    """
    size = 0
    for word in range(len(bounds) - 1):
        first, last = bounds[word], bounds[word + 1]
        for start in range(first, last):
            if text[start] & 0xC0 == 0x80:
                continue
            code, length = _FNV_BASIS, 0
            for place in range(start, last):
                code = (code ^ text[place]) * _FNV_PRIME & _LOW_HALF
                if place + 1 < last and text[place + 1] & 0xC0 == 0x80:
                    continue
                length += 1
                is_bracket = length == 1 and (start == first or place + 1 == last)
                if length >= lengths[0] and not is_bracket:
                    found[size] = np.uint32(code) % np.uint32(buckets)
                    size += 1
                if length == lengths[1]:
                    break
        starts[word + 1] = size


@serial
def add_rows(table: Floats, starts: Ints, rows: NDArray[np.int32], totals: Floats) -> None:
    """Add `table[rows[starts[i]:starts[i + 1]]]` to `totals[i]`. Row −1 is zeros."""
    for word in range(len(totals)):
        for entry in range(starts[word], starts[word + 1]):
            prefetch_row(table, rows[min(entry + _ROWS_AHEAD, len(rows) - 1)])
            if rows[entry] >= 0:
                add_scaled(totals[word], f32(1), table[rows[entry]])
