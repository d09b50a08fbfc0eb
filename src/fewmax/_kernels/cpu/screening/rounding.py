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
from fewmax._kernels.cpu.screening.products import BEST, STRIP
from fewmax._kernels.cpu.vector import dot, f32, greater, i32, use_widest_vectors, widened

Words = NDArray[np.int32]
LOG2_E = math.log2(math.e)
FRAME_SAMPLE = 64  # vectors of each side
MAX_WIDTH = 2**31 // 127**2  # a wider product could overflow
_LIMIT, _ZERO_POINT = BEST.limit, BEST.zero_point
_ROUNDER = 1.5 * 2**23  # added to a small number, it leaves the nearest integer in the low bits


class Frame(NamedTuple):
    mean_row: Floats
    factors: Floats
    mean_query: Floats  # over `factors`


class Queries(NamedTuple):
    """Scores come out in bits: they are logarithms to base 2."""

    words: Words  # (N, ⌈d / 4⌉)
    scales: Floats
    starts: Words  # of the integer sums, which cancels the classes' zero point
    constants: Floats  # h·w̄


class Classes(NamedTuple):
    words: Words  # (strips, ⌈d / 4⌉, STRIP)
    scales: Floats
    offsets: Floats  # in bits


def sample_of(count: int) -> Ints:
    """The few vectors that a frame is fitted to."""
    return np.arange(0, count, max(1, -(-count // FRAME_SAMPLE)))


def fit_frame(queries: Floats, rows: Floats) -> Frame:
    """From a sample of each side. Any frame gives valid draws, and a good one better draws."""
    (mean_query, query_spread), (mean_row, row_spread) = _moments(queries), _moments(rows)
    factors = np.sqrt(query_spread / row_spread)
    return Frame(mean_row, factors, mean_query / factors)


def _moments(vectors: Floats) -> tuple[Floats, Floats]:
    """Each column's mean and relative spread, without the vectors that are far larger than most."""
    sizes = np.abs(vectors).max(1, initial=0)
    bar = 8 * np.sort(sizes)[len(sizes) // 2] if len(sizes) else 0
    if not len(usual := vectors[(sizes <= bar) & (sizes < 1e15)]):
        return np.zeros(vectors.shape[1], f32), np.ones(vectors.shape[1], f32)
    spread = np.abs(usual - (mean := usual.mean(0))).mean(0)
    return mean, spread / max(spread.mean(), f32(1e-30)) + f32(0.1)


def round_queries(queries: Floats, frame: Frame) -> Queries:
    count, d = queries.shape
    words, (scales, constants) = np.zeros((count, -(-d // 4)), i32), np.empty((2, count), f32)
    rounded = Queries(words, scales, np.empty(count, i32), constants)
    _round_queries(queries, frame, rounded, words.view(np.int8), np.empty(d, f32))
    return rounded


@serial
def _round_queries(
    queries: Floats, frame: Frame, out: Queries, octets: NDArray[np.int8], centred: Floats
) -> None:
    use_widest_vectors()
    for n in range(len(queries)):
        for i in range(len(centred)):
            centred[i] = queries[n, i] / frame.factors[i] - frame.mean_query[i]
        out.scales[n] = f32(LOG2_E) * _round(centred, f32(127), i32(0), octets[n])
        out.constants[n] = f32(LOG2_E) * dot(queries[n], frame.mean_row)
        total = i32(0)
        for i in range(len(centred)):
            total += i32(octets[n, i])
        out.starts[n] = -_ZERO_POINT * total


@inlined
def _round(values: Floats, limit: f32, zero_point: i32, octets: NDArray[np.int8]) -> f32:
    """Returns the size of one step, which is not finite if a value is not."""
    bits = i32(0)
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
    room: tuple[Floats, NDArray[np.int8], Words],
) -> None:
    """Put `row / length` at `place`. `room` holds d floats, and d bytes that are also words."""
    (centred, octets, words), inverse, shared = room, f32(1) / length, f32(0)
    for i in range(len(centred)):
        centred[i] = (widened(row[i]) * inverse - frame.mean_row[i]) * frame.factors[i]
        shared += centred[i] * frame.mean_query[i]
    out.scales[place] = _round(centred, f32(_LIMIT), i32(_ZERO_POINT), octets)
    out.offsets[place] = f32(LOG2_E) * shared
    strip, lane = np.uint64(place) // np.uint64(STRIP), np.uint64(place) % np.uint64(STRIP)
    for i in range(len(words)):
        out.words[strip, i, lane] = words[i]
