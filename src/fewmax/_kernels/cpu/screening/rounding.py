"""Round queries and a table's rows to 8 bits.

Trained vectors share a large mean, and have a few very large columns. Either would use up the
bits. So with h̄ and w̄ for the means, and f for factors that give both sides' columns equal spreads:

    h·w = ((h − h̄) / f)·((w − w̄)·f)  +  h̄·(w − w̄)  +  h·w̄

Only the first term is rounded. The second belongs to the class, and the third to the example.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Floats, Ints, Rows, inlined, serial
from fewmax._kernels.cpu.screening.products import BEST, CHUNK, STRIP
from fewmax._kernels.cpu.vector import dot, f32, greater, i32, use_widest_vectors, widened

Words = NDArray[np.int32]
LOG2_E = math.log2(math.e)
FRAME_SAMPLE = 64  # vectors of each side
MAX_WIDTH = 2**31 // 127**2  # a wider product could overflow
_LIMIT, _ZERO_POINT, _HAS_CHUNKS = BEST.limit, BEST.zero_point, bool(BEST.widen)
# The most that a query's |numbers| in one 16-bit sum may add up to. Rounding adds ½ to each.
_MOST_IN_SUM = (2**15 - 1) // _LIMIT - CHUNK
_ROUNDER = 1.5 * 2**23  # added to a small number, it leaves the nearest integer in the low bits


class Frame(NamedTuple):
    """The w̄, f and h̄ / f of the formula above."""

    mean_row: Floats
    factors: Floats
    mean_query: Floats


class Queries(NamedTuple):
    """Scores come out in bits: they are logarithms to base 2."""

    words: Words  # (N, ⌈d / 4⌉)
    scales: Floats
    starts: Words  # (N, chunks): where the sums start, which cancels the classes' zero point
    constants: Floats  # h·w̄


class Classes(NamedTuple):
    words: Words  # (strips, ⌈d / 4⌉, STRIP)
    scales: Floats
    offsets: Floats  # in bits


def sample_of(count: int) -> Ints:
    """The indices of the few vectors that a frame is fitted to."""
    return np.arange(0, count, max(1, -(-count // FRAME_SAMPLE)))


def fit_frame(queries: Floats, rows: Floats) -> Frame:
    """From a sample of each side. Any frame gives valid draws, and a good one better draws."""
    (mean_query, query_spread), (mean_row, row_spread) = _moments(queries), _moments(rows)
    factors = np.sqrt(query_spread / row_spread)
    return Frame(mean_row=mean_row, factors=factors, mean_query=mean_query / factors)


def _moments(vectors: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and relative spread, without the vectors that are far larger than most."""
    sizes = np.abs(vectors).max(1, initial=0)
    limit = 8 * np.sort(sizes)[len(sizes) // 2] if len(sizes) else 0
    if not len(usual := vectors[(sizes <= limit) & (sizes < 1e15)]):
        return np.zeros(vectors.shape[1], f32), np.ones(vectors.shape[1], f32)
    spread = np.abs(usual - (mean := usual.mean(0))).mean(0)
    return mean, spread / max(spread.mean(), f32(1e-30)) + f32(0.1)


def round_queries(queries: Floats, frame: Frame) -> Queries:
    count, depth = len(queries), -(-queries.shape[1] // 4)
    rounded = Queries(
        words=np.empty((count, depth), i32),
        scales=np.empty(count, f32),
        starts=np.empty((count, -(-depth // CHUNK) if _HAS_CHUNKS else 1), i32),
        constants=np.empty(count, f32),
    )
    _round_queries(queries, frame, rounded, rounded.words.view(np.int8), np.zeros(4 * depth, f32))
    return rounded


@serial
def _round_queries(
    queries: Floats, frame: Frame, out: Queries, octets: NDArray[np.int8], centred: Floats
) -> None:
    use_widest_vectors()
    span = 4 * CHUNK if _HAS_CHUNKS else len(centred)
    for n in range(len(queries)):
        for i in range(queries.shape[1]):
            centred[i] = queries[n, i] / frame.factors[i] - frame.mean_query[i]
        largest_sum = f32(0)
        for start in range(0, len(centred) if _HAS_CHUNKS else 0, span):
            part, low, high = centred[start : start + span], f32(0), f32(0)
            for i in range(len(part)):  # a word's last two columns go to its high 16 bits
                low += f32(0) if i & 2 else abs(part[i])
                high += abs(part[i]) if i & 2 else f32(0)
            largest_sum = greater(largest_sum, greater(low, high))
        least_peak = largest_sum * f32(127 / _MOST_IN_SUM)
        out.scales[n] = f32(LOG2_E) * _round(centred, least_peak, f32(127), i32(0), octets[n])
        out.constants[n] = f32(LOG2_E) * dot(queries[n], frame.mean_row)
        for chunk in range(out.starts.shape[1]):
            out.starts[n, chunk] = _start_of_sum(octets[n][chunk * span : (chunk + 1) * span])


@inlined
def _start_of_sum(octets: NDArray[np.int8]) -> i32:
    """Two 16-bit sums wrap around on their way, but end in range."""
    total, high = i32(0), i32(0)
    for i in range(len(octets)):
        total = i32(total + octets[i])
        high = i32(high + (i32(octets[i]) if i & 2 else i32(0)))
    if _HAS_CHUNKS:
        return (-_ZERO_POINT * high << 16) | (-_ZERO_POINT * (total - high) & 0xFFFF)
    return -_ZERO_POINT * total


@inlined
def _round(
    values: Floats, least_peak: f32, limit: f32, zero_point: i32, octets: NDArray[np.int8]
) -> f32:
    """Scale the peak to `limit`. Returns the size of a step, which is finite if the values are."""
    bits = f32(least_peak).view(i32)
    for i in range(len(values)):
        bits = greater(bits, i32(f32(values[i]).view(i32) & 0x7FFFFFFF))
    peak = i32(bits).view(f32)
    factor = limit / peak if peak > f32(1e-30) else f32(0)
    for i in range(len(values)):
        octets[i] = np.int8(f32(values[i] * factor + f32(_ROUNDER)).view(i32) + zero_point)
    return peak * (f32(1) / limit)


@inlined
def round_row(
    row: Rows,
    length: f32,
    frame: Frame,
    out: Classes,
    place: int,
    scratch: tuple[Floats, NDArray[np.int8], Words],
) -> None:
    """Put `row / length` at `place`. `scratch` holds d floats, and d bytes that are also words."""
    (centred, octets, words), inverse, shared = scratch, f32(1) / length, f32(0)
    for i in range(len(centred)):
        centred[i] = (widened(row[i]) * inverse - frame.mean_row[i]) * frame.factors[i]
        shared += centred[i] * frame.mean_query[i]
    out.scales[place] = _round(centred, f32(0), f32(_LIMIT), i32(_ZERO_POINT), octets)
    out.offsets[place] = f32(LOG2_E) * shared
    strip, lane = np.uint64(place) // np.uint64(STRIP), np.uint64(place) % np.uint64(STRIP)
    for i in range(len(words)):
        out.words[strip, i, lane] = words[i]
