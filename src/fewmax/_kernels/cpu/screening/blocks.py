"""The scan of a pool of blocks, each of 16 strata, as `_kernels/strata.py` describes it.

Few examples visit any one block, so rounding its rows would cost more than it saves. They are
scored in float32 where they lie, while the next block's rows arrive from memory.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._kernels.cpu.aligned import aligned_zeros
from fewmax._kernels.cpu.ids import RowGroups
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper, inlined
from fewmax._kernels.cpu.lanes import LANES, ROW_LANES, Lanes, Sum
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
from fewmax._kernels.cpu.screening.products import STRIP
from fewmax._kernels.cpu.screening.reservoir import (
    DEPTH,
    MEAN_EXCESS,
    ROWS_AT_ONCE,
    add_run,
    log_weight,
    write_strata,
)
from fewmax._kernels.cpu.screening.rounding import LOG2_E, Words
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.transform import inverse_length
from fewmax._kernels.cpu.vector import (
    dot,
    f32,
    lesser,
    prefetch_row,
    prefetch_row_to_write,
    use_widest_vectors,
)

LOG_UNIT = -math.log(MEAN_EXCESS)
SCALES, OFFSETS, OUTER = range(3)  # the rows of `Scratch.per_class`


class Scratch(NamedTuple):
    """Working memory. Each array has a row for every thread."""

    rows: Words  # of a block. An empty slot has row 0, with an offset of −∞
    coming: Words  # the rows of the next block
    per_class: Floats
    scores: Floats  # in bits, of a few examples
    states: Floats  # of `reservoir.py`, for those
    spoilt: Floats  # NaN for one of those whose products are not finite


def new_scratch(threads: int, size: int) -> Scratch:
    return Scratch(
        rows=np.zeros((threads, size), np.int32),
        coming=np.zeros((threads, size), np.int32),
        per_class=aligned_zeros(threads, 3, size),
        scores=aligned_zeros(threads, ROWS_AT_ONCE, size),
        states=aligned_zeros(threads, ROWS_AT_ONCE, 5, STRIP),
        spoilt=aligned_zeros(threads, STRIP),
    )


@inlined
def _close_gaps(members: Words, rows: Words) -> int:
    count = 0
    for row in members:
        rows[u32(count)] = row
        count += row >= 0
    return count


@helper
def _open_block(table: Table, members: Words, rows: Words, per_class: Floats) -> tuple[int, f32]:
    """Returns the number of slots up to the last class, and NaN if a bias is NaN or +∞."""
    used, nan_if_broken = 0, f32(0)
    for slot in range(len(members)):
        row, scale, inner, outer = 0, f32(0), f32(-np.inf), f32(-np.inf)
        if is_live(table, members[slot]):
            row, used = members[slot], slot + 1
            scale = f32(LOG2_E) * (inverse_length(table.weight[row]) if table.cosine else f32(1))
            inner, outer = offsets_of(table, row)
            nan_if_broken += f32(0) if inner + outer < np.inf else f32(np.nan)
        rows[slot], per_class[SCALES, slot] = row, scale
        per_class[OFFSETS, slot], per_class[OUTER, slot] = inner, outer
    return used, nan_if_broken


@intrinsic  # type: ignore[untyped-decorator]
def _eight_products(typing_context: Any, query: Any, weight: Any, rows: Any, out: Any) -> Any:
    """`out[:8] = weight[rows[:8]] @ query`, but for the columns past the last whole vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        query, table, rows, out = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, args, strict=True)
        )
        d, load = builder.extract_value(table.shape, 1), Lanes.load
        if weight.dtype == types.uint16:
            load = Lanes.load_bfloat16
        starts = []
        for i in range(LANES):
            row = builder.zext(builder.load(builder.gep(rows.data, [d.type(i)])), d.type)
            starts.append(builder.gep(table.data, [builder.mul(row, d)]))
        sums = [Sum(builder, ROW_LANES) for _ in starts]
        with cgutils.for_range(builder, builder.udiv(d, d.type(ROW_LANES))) as loop:
            column = [builder.mul(loop.index, d.type(ROW_LANES))]
            part = Lanes.load(builder, builder.gep(query.data, column), ROW_LANES)
            for total, start in zip(sums, starts, strict=True):
                total.add(part * load(builder, builder.gep(start, column), ROW_LANES))
        Lanes.totals([total.value for total in sums]).store(out.data)
        return context.get_dummy_value()

    return types.void(query, weight, rows, out), generate


@inlined
def _score(
    query: Floats, weight: Rows, rows: Words, per_class: Floats, scores: Floats, coming: Words
) -> f32:
    """Prefetches the rows of `coming` on its way. Returns NaN unless every product is finite."""
    nan_if_broken, whole = f32(0), len(query) - len(query) % ROW_LANES
    for slot in range(0, len(rows), LANES):
        for ahead in range(slot, lesser(slot + LANES, len(coming))):
            prefetch_row(weight, np.int64(coming[u32(ahead)]))
        _eight_products(query, weight, rows[slot:], scores[slot:])
    for ahead in range(len(rows), len(coming)):
        prefetch_row(weight, np.int64(coming[u32(ahead)]))
    for slot in range(len(rows) if whole < len(query) else 0):
        scores[slot] += dot(query[whole:], weight[rows[slot]][whole:])
    for slot in range(len(scores)):
        product = scores[slot] if per_class[SCALES, slot] != 0 else f32(0)
        nan_if_broken += f32(0) * product
        scores[slot] = product * per_class[SCALES, slot] + per_class[OFFSETS, slot]
    return nan_if_broken


@parallel
def scan_blocks(
    thread: int,
    threads: int,
    table: Table,
    queries: Floats,
    members: Words,
    visited: RowGroups,
    positions: Positions,
    seed: int,
    out: Results,
    scratch: Scratch,
) -> None:
    """`visited` has each block's visits, as n · P + visit. No result depends on `threads`."""
    use_widest_vectors()
    rows, per_class = scratch.rows[thread], scratch.per_class[thread]
    scores, states, spoilt = scratch.scores[thread], scratch.states[thread], scratch.spoilt[thread]
    size, per_example, last = (
        members.shape[1],
        u32(len(out.levels) // max(1, len(queries))),
        len(visited.rows) - 1,
    )
    for task in range(thread, last + 1, threads):
        block, coming = visited.rows[task], members[visited.rows[lesser(task + threads, last)]]
        visits = visited.positions[visited.bounds[task] : visited.bounds[task + 1]]
        prefetch_row(members, visited.rows[lesser(task + 2 * threads, last)])
        coming = scratch.coming[thread][: _close_gaps(coming, scratch.coming[thread])]
        for row in coming:
            prefetch_row(table.bias, np.int64(row))
        used, nan_if_broken = _open_block(table, members[block], rows, per_class)
        depth, origin, share = -(-used // STRIP), block * size, -(-len(coming) // len(visits))
        in_use = rows[: used + -used % LANES]
        for top in range(0, len(visits), ROWS_AT_ONCE):
            height = lesser(ROWS_AT_ONCE, len(visits) - top)
            for i in range(height):
                n, own = u32(visits[top + i]) // per_example, scores[i][: depth * STRIP]
                _fetch_visit(
                    queries,
                    positions,
                    out,
                    visited.positions,
                    visited.bounds[task] + top + i,
                    per_example,
                )
                part = coming[(top + i) * share : (top + i + 1) * share]
                spoilt[i] = _score(queries[n], table.weight, in_use, per_class, own, part)
                if table.softcap:
                    cap(own, f32(0), table.softcap, per_class[OUTER])
                for t in range(positions.probes.shape[1]):
                    slot = positions.probes[n, t] - origin
                    if np.uint64(slot) < np.uint64(len(own)):
                        out.probed[n, t] = log_weight(own[slot]) + f32(LOG_UNIT)
                for e in range(positions.bounds[n], positions.bounds[n + 1]):
                    slot = positions.skipped[e] - origin
                    if np.uint64(slot) < np.uint64(len(own)):
                        own[slot] = -np.inf
                prepare(states[i], hash32(hash32(seed >> 32 ^ ~visits[top + i]) + u32(seed)), True)
            add_run(scores, depth, states, f32(0))
            for i in range(height):
                unit = f32(LOG_UNIT) + nan_if_broken + spoilt[i]
                _finish(states[i], members[block], unit, out, visits[top + i])


@inlined
def _fetch_visit(
    queries: Floats, positions: Positions, out: Results, visits: Ints, at: int, per_example: u32
) -> None:
    """Prefetch what the next visit reads, and what this one writes."""
    n = np.int64(u32(visits[lesser(at + 1, len(visits) - 1)]) // per_example)
    prefetch_row(queries, n)
    prefetch_row(positions.skipped, positions.bounds[n])
    for field in (out.levels, out.masses, out.chances):
        prefetch_row_to_write(field, visits[at])
    prefetch_row_to_write(out.winners, visits[at])


@inlined
def _finish(state: Floats, members: Words, log_unit: f32, out: Results, at: int) -> None:
    write_strata(state, log_unit, out.levels[at], out.masses[at], out.chances[at])
    for lane in range(STRIP):
        out.winners[at, lane] = members[u32(state[DEPTH, lane]) * STRIP + lane]
