"""Count the scores that reach each of an example's bars, in a time that hardly grows with the bars.

A score's cell in an even grid says how many bars it reaches. Only in a cell that holds a bar are
scores compared with the bars.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._kernels.cpu.jit import Floats, Ints, helper
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.vector import f32, use_widest_vectors

CELLS, RUN = 2048, 256
TALLIES = 4  # neighbours count in different tallies, so that no addition waits for the last
FEW_BARS = 6  # so many are quicker to compare with every score

Int32s = NDArray[np.int32]


@helper
def _cell(score: f32, lowest: f32, scale: f32) -> np.int32:
    """It never falls as the score rises, whatever overflows."""
    place = (score - lowest) * scale
    place = place if place > f32(-1) else f32(-1)
    return np.int32(place if place < f32(CELLS - 2) else f32(CELLS - 2)) + np.int32(1)


@helper
def _count_few(counts: Ints, row: Floats, lows: Floats, highs: Floats, near: Int32s) -> int:
    use_widest_vectors()
    found = 0
    for start in range(0, len(row), RUN):
        run, has_near = row[start : start + RUN], False
        for bar in range(len(highs)):
            low, high, sure, maybe = lows[bar], highs[bar], np.int32(0), np.int32(0)
            for j in range(len(run)):
                sure = np.int32(sure + np.int32(run[j] >= high))
                maybe = np.int32(maybe + np.int32(run[j] >= low))
            counts[bar] += sure
            has_near |= bool(maybe > sure)
        for j in range(len(run) if has_near else 0):
            near[found], is_near = start + j, False
            for bar in range(len(highs)):
                is_near |= (run[j] >= lows[bar]) & (run[j] < highs[bar])
            found += is_near
    return found


@helper
def _count_many(
    counts: Ints,
    row: Floats,
    lows: Floats,
    highs: Floats,
    near: Int32s,
    scratch: tuple[Int32s, Int32s, Int32s],
) -> int:
    use_widest_vectors()
    (grid, cells, tallies), bars = scratch, len(highs)
    lowest, unsure = lows[0], np.uint32((bars + 1) * TALLIES)
    scale = min(f32(CELLS - 3) / (highs[-1] - lowest), f32(1e30))
    filled = 0
    for bar in range(bars):
        first, last = _cell(lows[bar], lowest, scale), _cell(highs[bar], lowest, scale)
        grid[filled:first] = bar * TALLIES
        grid[max(filled, first) : last + 1] = unsure
        filled = int(last) + 1
    grid[filled:], tallies[:] = bars * TALLIES, 0
    for j in range(len(row)):
        cells[j] = _cell(row[j], lowest, scale)
    waiting = np.uint64(0)
    for j in range(len(row)):
        reached = np.uint32(grid[np.uint32(cells[j])])
        tallies[reached + np.uint32(j % TALLIES)] += 1
        near[waiting] = j
        waiting += np.uint64(reached == unsure)
    found = 0
    for place in range(waiting):
        score, sure, maybe = row[near[place]], np.int32(0), np.int32(0)
        for bar in range(bars):
            sure = np.int32(sure + np.int32(score >= highs[bar]))
            maybe = np.int32(maybe + np.int32(score >= lows[bar]))
        tallies[sure * TALLIES] += 1
        near[found] = near[place]
        found += int(maybe > sure)
    total = 0
    for bar in range(bars, 0, -1):
        for tally in range(TALLIES):
            total += tallies[bar * TALLIES + tally]
        counts[bar - 1] += total
    return found


@helper
def _without_own(
    counts: Ints, row: Floats, own: Ints, lows: Floats, highs: Floats, near: Int32s
) -> int:
    """Take each target's own score out of its count, and out of `near` unless another needs it."""
    for bar in range(len(highs)):
        if 0 <= own[bar] < len(row):
            counts[bar] -= row[own[bar]] >= highs[bar]
    found = 0
    for column in near:
        score, is_near = row[column], False
        for bar in range(len(highs)):
            is_near |= (score >= lows[bar]) & (score < highs[bar]) & (own[bar] != column)
        near[found] = column
        found += is_near
    return found


@parallel
def _count_reaching(
    thread: int,
    threads: int,
    counts: Ints,
    scores: Floats,
    bars: tuple[Ints, Floats, Floats],
    found: tuple[Int32s, Ints],
    scratch: tuple[Int32s, Int32s, Int32s],
) -> None:
    (own, all_lows, all_highs), (near, sizes) = bars, found
    room = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    for n in range(thread * len(scores) // threads, (thread + 1) * len(scores) // threads):
        used = own.shape[1]
        while used and all_lows[n, used - 1] == np.inf:  # padding
            used -= 1
        row, lows, highs = scores[n], all_lows[n, :used], all_highs[n, :used]
        if used <= FEW_BARS:
            size = _count_few(counts[n], row, lows, highs, near[n])
        else:
            size = _count_many(counts[n], row, lows, highs, near[n], room)
        sizes[n] = _without_own(counts[n], row, own[n], lows, highs, near[n, :size])


def count_reaching(
    counts: Tensor, scores: Tensor, own: Tensor, lows: Tensor, highs: Tensor
) -> Tensor:
    """`Backend.count_reaching`."""
    threads, (height, width) = thread_count(), scores.shape
    near, sizes = np.empty((height, width), np.int32), np.empty(height, np.int64)
    lengths = CELLS, width, TALLIES * (highs.shape[1] + 2)
    grid, cells, tallies = (np.empty((threads, length + 16), np.int32) for length in lengths)
    bars = array(own), array(lows), array(highs)
    _count_reaching(
        threads, array(counts), array(scores), bars, (near, sizes), (grid, cells, tallies)
    )
    examples = np.repeat(np.arange(height), sizes)
    places = np.arange(len(examples)) - (sizes.cumsum() - sizes)[examples]
    return torch.from_numpy(np.stack([examples, near[examples, places]]))
