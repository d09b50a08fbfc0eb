"""The scan of a whole table, as `_kernels/strata.py` describes it.

A task is 16 strata. It rounds a run of their classes, which then stays in the cache while the
examples go by, a tile at a time.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import aligned_empty, aligned_zeros, padded
from fewmax._kernels.cpu.jit import Floats, Ints, helper, inlined
from fewmax._kernels.cpu.screening.common import (
    Positions,
    Results,
    Table,
    cap,
    hash32,
    is_live,
    offsets_of,
    prepare,
    u32,
)
from fewmax._kernels.cpu.screening.products import (
    HEIGHT,
    STRIP,
    TILE_STRIPS,
    score_strip,
    score_strips,
)
from fewmax._kernels.cpu.screening.reservoir import (
    DEPTH,
    MEAN_EXCESS,
    ROWS_AT_ONCE,
    add_run,
    log_weight,
    write_strata,
)
from fewmax._kernels.cpu.screening.rounding import Classes, Frame, Queries, Words, round_row
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.vector import (
    dot,
    f32,
    greater,
    lesser,
    prefetch_row,
    use_widest_vectors,
)

# A run's rounded classes stay in the second-level cache, and a tile's scores in the first.
RUN_BYTES, SHORTEST_RUN, LONGEST_RUN = 1 << 18, 128, 1024
PREFETCH_BYTES = 4096


class Scratch(NamedTuple):
    """Working memory. Each array has a row for every thread."""

    words: Words  # a run's rounded classes
    per_class: Floats  # their scales, their offsets, and what is added after a cap
    centred: Floats  # one class, before it is rounded
    octets: NDArray[np.int8]  # and after
    row_words: Words  # the same memory as `octets`
    scores: Floats  # of a tile of examples, for the run
    states: Floats  # of `reservoir.py`, for each example
    tile: Ints  # the tile's examples


def new_scratch(threads: int, d: int, examples: int) -> Scratch:
    run = min(LONGEST_RUN, max(SHORTEST_RUN, RUN_BYTES // d // 64 * 64))
    depth = -(-d // 4)
    row_words = np.zeros((threads, padded(depth)), np.int32)
    return Scratch(
        words=aligned_zeros(threads, run // STRIP, depth, STRIP).view(np.int32),
        per_class=aligned_zeros(threads, 3, run),
        centred=np.empty((threads, padded(d)), f32),
        octets=row_words.view(np.int8),
        row_words=row_words,
        # The odd width puts the rows of a tile in different cache sets.
        scores=aligned_empty(threads, HEIGHT, LONGEST_RUN + 5 * 64 + STRIP),
        states=aligned_empty(threads, examples + HEIGHT, 5, STRIP),
        tile=np.empty((threads, 8), np.int64),
    )


@helper
def _round_run(
    table: Table, frame: Frame, run: tuple[int, int, int], scratch: Scratch, thread: int
) -> f32:
    """Round `run`, which is a first row, a width and a depth. Returns NaN if a class has NaN."""
    use_widest_vectors()
    (start, width, depth), weight, nan_if_broken = run, table.weight, f32(0)
    scales, offsets, outer = _per_class(scratch, thread)
    classes = Classes(words=scratch.words[thread], scales=scales, offsets=offsets)
    row_words = scratch.row_words[thread][: classes.words.shape[1]]
    one_row = (scratch.centred[thread][: weight.shape[1]], scratch.octets[thread], row_words)
    ahead = 1 + PREFETCH_BYTES // weight.strides[0]
    for place in range(depth * STRIP):
        prefetch_row(weight, start + (place + ahead) // STRIP * width + (place + ahead) % STRIP)
        row = start + place // STRIP * width + place % STRIP
        if row >= len(weight) or not is_live(table, row):
            scales[place], offsets[place], outer[place] = 0, -np.inf, -np.inf
            continue
        length = np.sqrt(dot(weight[row], weight[row])) if table.cosine else f32(1)
        round_row(weight[row], length if length != 0 else f32(1), frame, classes, place, one_row)
        inner, outer[place] = offsets_of(table, row)
        offsets[place] += inner
        if not (scales[place] < np.inf and offsets[place] + outer[place] < np.inf):
            nan_if_broken = f32(np.nan)
    return nan_if_broken


@inlined
def _per_class(scratch: Scratch, thread: int) -> tuple[Floats, Floats, Floats]:
    return scratch.per_class[thread, 0], scratch.per_class[thread, 1], scratch.per_class[thread, 2]


@inlined
def _place_of(row: int, width: int, start: int, end: int) -> int:
    """Where a row's score is, in the run from the row `start` to `end`, or −1."""
    offset = row - start
    lane = offset & width - 1
    # One unsigned test finds both ends, and so is rarely mispredicted.
    if np.uint64(offset) >= np.uint64(greater(end - start, 0)) or lane >= STRIP:
        return -1
    return offset // width * STRIP + lane


@parallel
def scan_table(
    thread: int,
    threads: int,
    table: Table,
    frame: Frame,
    queries: Queries,
    wanted: Ints,
    positions: Positions,
    seed: int,
    out: Results,
    scratch: Scratch,
) -> None:
    """For the `wanted` examples. The results do not depend on the number of threads."""
    use_widest_vectors()
    size, width, tile = len(table.weight), out.levels.shape[1], scratch.tile[thread]
    (scales, offsets, outer), scores = _per_class(scratch, thread), scratch.scores[thread]
    classes = Classes(words=scratch.words[thread], scales=scales, offsets=offsets)
    longest, parts = len(scales) // STRIP, -(-threads // (width // STRIP))
    for task in range(thread, width // STRIP * parts, threads):
        left, part = task // parts * STRIP, task % parts
        examples = wanted[part * len(wanted) // parts : (part + 1) * len(wanted) // parts]
        whole_depth, nan_if_broken = greater(0, -(-(size - left) // width)), f32(0)
        for first in range(0, greater(1, whole_depth), longest):
            depth, start = lesser(longest, whole_depth - first), first * width + left
            end = lesser(size, (first + depth) * width)
            nan_if_broken += _round_run(table, frame, (start, width, depth), scratch, thread)
            run_seed = hash32(hash32(seed >> 32 ^ start) + u32(seed))
            for top in range(0, len(examples), HEIGHT):
                height = lesser(HEIGHT, len(examples) - top)
                for i in range(HEIGHT):
                    tile[i] = examples[top + lesser(i, height - 1)]
                for strip in range(0, depth - TILE_STRIPS + 1, TILE_STRIPS):
                    score_strips(scores, queries, tile, classes, strip)
                for strip in range(depth - depth % TILE_STRIPS, depth):
                    score_strip(scores, queries, tile, classes, strip)

                states = scratch.states[thread][top if whole_depth > longest else 0 :]
                for i in range(height):
                    n, row = tile[i], scores[i]
                    if table.softcap:
                        cap(row[: depth * STRIP], queries.constants[n], table.softcap, outer)
                    for t in range(positions.probes.shape[1]):
                        place = _place_of(positions.probes[n, t], width, start, end)
                        if place >= 0:
                            out.probed[n, t] = log_weight(row[place]) + _log_unit(table, queries, n)
                    ends = positions.bounds[(n * width + left) // STRIP :]
                    for e in range(ends[0], ends[1]):
                        gone = _place_of(positions.skipped[e], width, start, end)
                        if gone >= 0:
                            row[gone] = -np.inf
                for i in range(height + -height % ROWS_AT_ONCE):
                    prepare(states[i], hash32(run_seed ^ hash32(tile[i])), first == 0)
                for i in range(0, height, ROWS_AT_ONCE):
                    add_run(scores[i:], depth, states[i:], f32(first))
                for i in range(height if first + depth == whole_depth else 0):
                    n = tile[i]
                    unit = _log_unit(table, queries, n) + nan_if_broken + 0 * queries.scales[n]
                    _finish(states[i], f32(unit), out, n, left, size)


@inlined
def _log_unit(table: Table, queries: Queries, n: int) -> f32:
    """What the scores in bits lack: the example's constant, unless a cap has taken it in."""
    constant = f32(0) if table.softcap else queries.constants[n]
    return constant * f32(math.log(2)) - f32(math.log(MEAN_EXCESS))


@inlined
def _finish(state: Floats, log_unit: f32, out: Results, n: int, left: int, size: int) -> None:
    levels, masses = out.levels[n][left:], out.masses[n][left:]
    winners, chances = out.winners[n][left:], out.chances[n][left:]
    write_strata(state, log_unit, levels, masses, chances)
    width = np.int32(out.levels.shape[1])
    for lane in range(STRIP):
        winners[lane] = lesser(np.int32(state[DEPTH, lane]) * width + left + lane, size - 1)
