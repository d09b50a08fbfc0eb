"""The scan of a pool, as `_kernels/strata.py` describes it.

A task is 16 strata of one block, for the examples that visit it. It rounds a run of their classes,
which then stays in the cache while the examples go by, a tile at a time.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import aligned_empty, aligned_zeros, padded
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper, inlined
from fewmax._kernels.cpu.screening.products import (
    HEIGHT,
    STRIP,
    TILE_STRIPS,
    score_strip,
    score_strips,
)
from fewmax._kernels.cpu.screening.reservoir import (
    DEPTH,
    LEVEL,
    LOWEST_LEVEL,
    MASS,
    MEAN_EXCESS,
    RANDOM,
    ROWS_AT_ONCE,
    WEIGHT,
    add_run,
    log_weight,
    write_strata,
)
from fewmax._kernels.cpu.screening.rounding import (
    LOG2_E,
    Classes,
    Frame,
    Queries,
    Words,
    round_row,
)
from fewmax._kernels.cpu.vector import (
    dot,
    f32,
    greater,
    lesser,
    prefetch_row,
    tanh,
    use_widest_vectors,
    widened,
)

# A run's rounded classes stay in the second-level cache, and a tile's scores in the first.
RUN_BYTES, SHORTEST_RUN, LONGEST_RUN = 1 << 18, 128, 1024
PREFETCH_BYTES = 4096
u32 = np.uint32


class Table(NamedTuple):
    """`bias` and `retired` may be empty."""

    weight: Rows
    bias: Rows
    retired: NDArray[np.bool_]
    cosine: bool = False
    softcap: float = 0.0  # 0 for none
    inner_scale: float = 0.0  # unless 0, the bias is scaled by this and added before the cap


class Blocks(NamedTuple):
    """A `Pool`, with its visits grouped by block. `members` may have no rows."""

    width: int
    size: int  # S
    members: Words
    visited: Ints  # the blocks. One past the last stands for padding
    visits: Ints  # those of visited[i] are visits[bounds[i] : bounds[i + 1]], as n · P + visit
    bounds: Ints
    skipped: Ints  # as the `ids` and `bounds` of a `Ragged`, with a list for each example and strip
    skipped_bounds: Ints
    probes: Ints


class Results(NamedTuple):
    """The fields of `Strata`, as (N, P, width), and the probes' log û."""

    levels: Floats
    masses: Floats
    winners: Words
    chances: Floats
    probed: Floats


class Scratch(NamedTuple):
    """Working memory. Each array has a row for every thread."""

    words: Words  # a run's rounded classes
    per_class: Floats  # their scales, their offsets, and what is added after a cap
    rows: Words  # their rows of the table, or −1
    centred: Floats  # one class, before it is rounded
    octets: NDArray[np.int8]  # and after
    row_words: Words  # the same memory as `octets`
    scores: Floats  # of a tile of examples, for the run
    states: Floats  # of `reservoir.py`, for each visit
    tile: Ints  # the tile's examples, and which of its visits each is making


def new_scratch(threads: int, d: int, most_visits: int) -> Scratch:
    run = min(LONGEST_RUN, max(SHORTEST_RUN, RUN_BYTES // d // 64 * 64))
    depth = -(-d // 4)
    row_words = np.zeros((threads, padded(depth)), np.int32)
    return Scratch(
        words=aligned_zeros(threads, run // STRIP, depth, STRIP).view(np.int32),
        per_class=aligned_zeros(threads, 3, run),
        rows=np.empty((threads, run), np.int32),
        centred=np.empty((threads, padded(d)), f32),
        octets=row_words.view(np.int8),
        row_words=row_words,
        # The odd width puts the rows of a tile in different cache sets.
        scores=aligned_empty(threads, HEIGHT, LONGEST_RUN + 5 * 64 + STRIP),
        states=aligned_empty(threads, most_visits + HEIGHT, 5, STRIP),
        tile=np.empty((threads, 2, 8), np.int64),
    )


@inlined
def hash32(value: Any) -> u32:
    """A hash of 32 bits."""
    bits = u32(u32(value) ^ u32(value) >> u32(16))
    bits = u32(bits * u32(0x7FEB352D))
    bits = u32(u32(bits ^ bits >> u32(15)) * u32(0x846CA68B))
    return u32(bits ^ bits >> u32(16))


@inlined
def uniform(stream: u32, index: int) -> f32:
    """Number `index` of a random stream, above 0 and below 1."""
    bits = hash32(u32(stream + u32(u32(index) * u32(0x9E3779B9))))
    return (f32(np.int32(bits >> u32(9))) + f32(0.5)) * f32(2.0**-23)


@inlined
def _row_at(blocks: Blocks, block: int, slot: int) -> int:
    """The row of the table in a block's slot, or −1."""
    if slot >= blocks.size or block >= greater(1, len(blocks.members)):
        return -1
    return blocks.members[block, slot] if len(blocks.members) else slot


@inlined
def _fetch(table: Table, rows: Words) -> None:
    for i in range(len(rows)):
        if rows[i] >= 0:
            prefetch_row(table.weight, np.int64(rows[i]))
            prefetch_row(table.bias, np.int64(rows[i]))


@inlined
def _fetch_part(table: Table, blocks: Blocks, group: int, part: int, parts: int) -> None:
    """Prefetch one part of the rows of a later task's block, if they all fit the cache."""
    size = blocks.size
    fits = size * table.weight.strides[0] <= RUN_BYTES
    if fits and group < len(blocks.visited) and blocks.visited[group] < len(blocks.members):
        members = blocks.members[blocks.visited[group]]
        _fetch(table, members[part * size // parts : (part + 1) * size // parts])


@helper
def _depth_in_use(blocks: Blocks, block: int, left: int) -> int:
    """How many classes the fullest of 16 strata has, from the stratum `left` on."""
    if block >= greater(1, len(blocks.members)):
        return 0
    for depth in range(-(-blocks.size // blocks.width), 0, -1):
        for lane in range(STRIP):
            if _row_at(blocks, block, (depth - 1) * blocks.width + left + lane) >= 0:
                return depth
    return 0


@helper
def _round_run(
    table: Table,
    frame: Frame,
    blocks: Blocks,
    run: tuple[int, int, int],
    scratch: Scratch,
    thread: int,
) -> f32:
    """Round `run`, which is a block, a first slot and a depth. Returns NaN if a class has NaN."""
    use_widest_vectors()
    (block, start, depth), weight, nan_if_broken = run, table.weight, f32(0)
    rows, (scales, offsets, outer) = scratch.rows[thread], _per_class(scratch, thread)
    classes, count, d = (
        Classes(words=scratch.words[thread], scales=scales, offsets=offsets),
        depth * STRIP,
        weight.shape[1],
    )
    row_words = scratch.row_words[thread][: classes.words.shape[1]]
    one_row = (scratch.centred[thread][:d], scratch.octets[thread], row_words)
    for step in range(depth):
        for lane in range(STRIP):
            member = _row_at(blocks, block, start + step * blocks.width + lane)
            is_retired = member >= 0 and len(table.retired) > 0 and table.retired[member]
            rows[step * STRIP + lane] = -1 if is_retired else member
    ahead = 1 + PREFETCH_BYTES // weight.strides[0]
    _fetch(table, rows[: lesser(ahead, count)])
    for place in range(count):
        _fetch(table, rows[place + ahead : lesser(place + ahead + 1, count)])
        row = rows[place]
        if row < 0:
            scales[place], offsets[place], outer[place] = 0, -np.inf, -np.inf
            continue
        length = np.sqrt(dot(weight[row], weight[row])) if table.cosine else f32(1)
        round_row(weight[row], length if length != 0 else f32(1), frame, classes, place, one_row)
        bias = widened(table.bias[row]) if len(table.bias) else f32(0)
        if table.inner_scale:
            offsets[place] += f32(LOG2_E * table.inner_scale) * bias
            bias = f32(0)
        outer[place] = f32(LOG2_E) * bias
        if not (scales[place] < np.inf and offsets[place] + outer[place] < np.inf):
            nan_if_broken = f32(np.nan)
        if not table.softcap:
            offsets[place] += outer[place]
    return nan_if_broken


@inlined
def _per_class(scratch: Scratch, thread: int) -> tuple[Floats, Floats, Floats]:
    return scratch.per_class[thread, 0], scratch.per_class[thread, 1], scratch.per_class[thread, 2]


@helper
def _cap(scores: Floats, constant: f32, softcap: f32, outer: Floats) -> None:
    use_widest_vectors()
    inverse = f32(1) / softcap
    for j in range(len(scores)):
        scores[j] = softcap * tanh((scores[j] + constant) * inverse) + outer[j]


@inlined
def _place_of(slot: int, width: int, start: int, end: int) -> int:
    """Where a slot's score is, in the run from the slot `start` to `end`, or −1."""
    offset = slot - start
    lane = offset & width - 1
    # One unsigned test finds both ends, and so is rarely mispredicted.
    if np.uint64(offset) >= np.uint64(greater(end - start, 0)) or lane >= STRIP:
        return -1
    return offset // width * STRIP + lane


@helper
def scan_tasks(
    thread: int,
    threads: int,
    table: Table,
    frame: Frame,
    queries: Queries,
    blocks: Blocks,
    seed: int,
    out: Results,
    scratch: Scratch,
) -> None:
    """One thread's share. The results do not depend on the number of threads."""
    use_widest_vectors()
    width, strips, per_example = blocks.width, blocks.width // STRIP, u32(out.levels.shape[1])
    (scales, offsets, outer), scores = _per_class(scratch, thread), scratch.scores[thread]
    classes, longest = (
        Classes(words=scratch.words[thread], scales=scales, offsets=offsets),
        len(scales) // STRIP,
    )
    examples, visit_numbers = scratch.tile[thread, 0], scratch.tile[thread, 1]
    parts = -(-threads // greater(1, len(blocks.visited) * strips))
    for task in range(thread, len(blocks.visited) * strips * parts, threads):
        group, left, part = task // parts // strips, task // parts % strips * STRIP, task % parts
        block, visits = blocks.visited[group], blocks.visits[blocks.bounds[group] :]
        count = blocks.bounds[group + 1] - blocks.bounds[group]
        visits = visits[part * count // parts : (part + 1) * count // parts]
        whole_depth, nan_if_broken = _depth_in_use(blocks, block, left), f32(0)
        for first in range(0, greater(1, whole_depth), longest):
            depth, start = lesser(longest, whole_depth - first), first * width + left
            end = lesser(blocks.size, (first + depth) * width)
            nan_if_broken += _round_run(
                table, frame, blocks, (block, start, depth), scratch, thread
            )
            run_seed = hash32(hash32(seed >> 32 ^ start) + u32(seed))
            for top in range(0, len(visits), HEIGHT):
                height = lesser(HEIGHT, len(visits) - top)
                for i in range(HEIGHT):
                    visit = u32(visits[top + lesser(i, height - 1)])
                    examples[i], visit_numbers[i] = visit // per_example, visit % per_example
                if strips == 1:  # the next cluster's rows arrive while this one is scored
                    tiles = -(-len(visits) // HEIGHT)
                    _fetch_part(table, blocks, (task + threads) // parts, top // HEIGHT, tiles)
                for strip in range(0, depth - TILE_STRIPS + 1, TILE_STRIPS):
                    score_strips(scores, queries, examples, classes, strip)
                for strip in range(depth - depth % TILE_STRIPS, depth):
                    score_strip(scores, queries, examples, classes, strip)

                states = scratch.states[thread][top if whole_depth > longest else 0 :]
                for i in range(height):
                    n, origin, row = examples[i], block * blocks.size, scores[i]
                    if table.softcap:
                        cap = f32(LOG2_E * table.softcap)
                        _cap(row[: depth * STRIP], queries.constants[n], cap, outer)
                    for t in range(blocks.probes.shape[1]):
                        place = _place_of(blocks.probes[n, t] - origin, width, start, end)
                        if place >= 0:
                            out.probed[n, t] = log_weight(row[place]) + _log_unit(table, queries, n)
                    ends = blocks.skipped_bounds[n * strips + left // STRIP :]
                    for e in range(ends[0], ends[1]):
                        gone = _place_of(blocks.skipped[e] - origin, width, start, end)
                        if gone >= 0:
                            row[gone] = -np.inf
                for i in range(height + -height % ROWS_AT_ONCE):
                    stream = hash32(run_seed ^ hash32(examples[i] * per_example + visit_numbers[i]))
                    _prepare(states[i], stream, first == 0)
                for i in range(0, height, ROWS_AT_ONCE):
                    add_run(scores[i:], depth, states[i:], f32(first))
                for i in range(height if first + depth == whole_depth else 0):
                    n = examples[i]
                    unit = _log_unit(table, queries, n) + nan_if_broken + 0 * queries.scales[n]
                    _finish(states[i], blocks, block, f32(unit), out, (n, visit_numbers[i], left))


@inlined
def _log_unit(table: Table, queries: Queries, n: int) -> f32:
    """What the scores in bits lack: the example's constant, unless a cap has taken it in."""
    constant = f32(0) if table.softcap else queries.constants[n]
    return constant * f32(math.log(2)) - f32(math.log(MEAN_EXCESS))


@inlined
def _prepare(state: Floats, stream: u32, is_first: bool) -> None:
    for lane in range(state.shape[1]):
        state[RANDOM, lane] = uniform(stream, lane)
    if is_first:
        for lane in range(STRIP):
            state[LEVEL, lane], state[MASS, lane] = LOWEST_LEVEL, 0
            state[WEIGHT, lane], state[DEPTH, lane] = 0, 0


@inlined
def _finish(
    state: Floats, blocks: Blocks, block: int, log_unit: f32, out: Results, at: tuple[int, int, int]
) -> None:
    n, visit, left = at
    levels, masses = out.levels[n, visit][left:], out.masses[n, visit][left:]
    winners, chances = out.winners[n, visit][left:], out.chances[n, visit][left:]
    write_strata(state, log_unit, levels, masses, chances)
    for lane in range(STRIP):
        slot = int(state[DEPTH, lane]) * blocks.width + left + lane
        winners[lane] = _row_at(blocks, block, slot)
