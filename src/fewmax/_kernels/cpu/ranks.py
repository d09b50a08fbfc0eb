"""For ranks: count an example's scores above each of its targets', in one pass for all targets.

Each target has a band, from a low to a high, in which a score is too close to call. With many
bands, a score's cell in an even grid says how many of them it is above. Only in a cell that holds
a band are scores compared with the bands.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._kernels.cpu.jit import Floats, Ints, helper, inlined
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.vector import f32, greater, lesser, use_widest_vectors

CELLS, RUN = 8192, 256
TALLIES = 4  # neighbours count in different tallies, so that no addition waits for the last
FEW_BANDS = 6  # up to this many, it is quicker to compare every score with each

Int32s = NDArray[np.int32]
Scratch = tuple[NDArray[Any], Int32s, Int32s]  # the grid, each score's cell, and the tallies


@inlined
def _cell(score: f32, lowest: f32, scale: f32) -> np.int32:
    """A score's cell in the grid. It never falls as the score rises, even on overflow."""
    place = greater(f32(-1), (score - lowest) * scale)
    return np.int32(lesser(f32(CELLS - 2), place)) + np.int32(1)


@helper
def _count_few(counts: Ints, row: Floats, lows: Floats, highs: Floats, near: Int32s) -> int:
    use_widest_vectors()
    found = 0
    for start in range(0, len(row), RUN):
        run, has_near = row[start : start + RUN], False
        for band in range(len(highs)):
            low, high, sure, maybe = lows[band], highs[band], np.int32(0), np.int32(0)
            for j in range(len(run)):
                sure = np.int32(sure + np.int32(run[j] >= high))
                maybe = np.int32(maybe + np.int32(run[j] >= low))
            counts[band] += sure
            has_near |= bool(maybe > sure)
        for j in range(len(run) if has_near else 0):
            near[found], is_near = start + j, False
            for band in range(len(highs)):
                is_near |= (run[j] >= lows[band]) & (run[j] < highs[band])
            found += is_near
    return found


@helper
def _count_many(
    counts: Ints,
    row: Floats,
    lows: Floats,
    highs: Floats,
    near: Int32s,
    scratch: Scratch,
) -> int:
    use_widest_vectors()
    (grid, cells, tallies), bands = scratch, len(highs)
    lowest, unsure = lows[0], np.uint64(bands + 1)
    scale = min(f32(CELLS - 3) / (highs[-1] - lowest), f32(1e30))
    filled = 0
    for band in range(bands):
        first, last = _cell(lows[band], lowest, scale), _cell(highs[band], lowest, scale)
        grid[filled:first] = band
        grid[max(filled, first) : last + 1] = unsure
        filled = int(last) + 1
    grid[filled:], tallies[:] = bands, 0
    for j in range(len(row)):
        cells[j] = _cell(row[j], lowest, scale)
    waiting = np.uint64(0)
    for j in range(len(row)):
        reached = np.uint64(grid[np.uint32(cells[j])])
        tallies[reached * np.uint64(TALLIES) + np.uint64(j % TALLIES)] += 1
        if reached == unsure:
            near[waiting] = j
            waiting += np.uint64(1)
    found = 0
    for place in range(waiting):
        score, sure, maybe = row[near[place]], np.int32(0), np.int32(0)
        for band in range(bands):
            sure = np.int32(sure + np.int32(score >= highs[band]))
            maybe = np.int32(maybe + np.int32(score >= lows[band]))
        tallies[sure * TALLIES] += 1
        near[found] = near[place]
        found += int(maybe > sure)
    total = 0
    for band in range(bands, 0, -1):
        for tally in range(TALLIES):
            total += tallies[band * TALLIES + tally]
        counts[band - 1] += total
    return found


@helper
def _without_targets(
    counts: Ints, row: Floats, targets: Ints, lows: Floats, highs: Floats, near: Int32s
) -> int:
    """Take each target's score out of its count, and out of `near` unless another needs it."""
    for band in range(len(highs)):
        if 0 <= targets[band] < len(row):
            counts[band] -= row[targets[band]] >= highs[band]
    found = 0
    for column in near:
        score, is_near = row[column], False
        for band in range(len(highs)):
            is_near |= (score >= lows[band]) & (score < highs[band]) & (targets[band] != column)
        near[found] = column
        found += is_near
    return found


@parallel
def _count_reaching(
    thread: int,
    threads: int,
    counts: Ints,
    scores: Floats,
    limits: tuple[Ints, Floats, Floats],
    found: tuple[Int32s, Ints],
    scratch: Scratch,
) -> None:
    (targets, all_lows, all_highs), (near, sizes) = limits, found
    thread_scratch = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    for n in range(thread * len(scores) // threads, (thread + 1) * len(scores) // threads):
        used = targets.shape[1]
        while used and all_lows[n, used - 1] == np.inf:  # padding
            used -= 1
        row, lows, highs = scores[n], all_lows[n, :used], all_highs[n, :used]
        if used <= FEW_BANDS:
            size = _count_few(counts[n], row, lows, highs, near[n])
        else:
            size = _count_many(counts[n], row, lows, highs, near[n], thread_scratch)
        sizes[n] = _without_targets(counts[n], row, targets[n], lows, highs, near[n, :size])


def count_reaching(
    counts: Tensor, scores: Tensor, targets: Tensor, lows: Tensor, highs: Tensor
) -> Tensor:
    """`Backend.count_reaching`."""
    threads, (height, width) = thread_count(), scores.shape
    near, sizes = np.empty((height, width), np.int32), np.empty(height, np.int64)
    grid = np.empty((threads, CELLS), np.uint16 if highs.shape[1] < 0xFFFF else np.uint32)
    lengths = width, TALLIES * (highs.shape[1] + 2)
    cells, tallies = (np.empty((threads, length + 16), np.int32) for length in lengths)
    limits = array(targets), array(lows), array(highs)
    _count_reaching(
        threads, array(counts), array(scores), limits, (near, sizes), (grid, cells, tallies)
    )
    examples = np.repeat(np.arange(height), sizes)
    places = np.arange(len(examples)) - (sizes.cumsum() - sizes)[examples]
    return torch.from_numpy(np.stack([examples, near[examples, places]]))
