"""The kernels of hard negatives: scores of clusters' members, the best few, a draw, and a mask."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Floats, Ints, helper, serial
from fewmax._kernels.cpu.lanes import LANES, ROW_LANES, Lanes, Sum
from fewmax._kernels.cpu.rows import RowGroups
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.tiles import HEIGHT, multiply
from fewmax._kernels.cpu.vector import (
    exp_nonpositive,
    f32,
    i32,
    largest,
    order_bits,
    prefetch_row,
    prefetch_row_to_write,
    set_scaled,
    use_widest_vectors,
)

LOWEST, HIGHEST = -(2**31), 2**31 - 1
KEYS_AT_ONCE = 64
Keys = NDArray[np.int32]


@intrinsic  # type: ignore[untyped-decorator]
def _products(typing_context: Any, query: Any, table: Any, ids: Any, offsets: Any, out: Any) -> Any:
    """out = table[ids] @ query + offsets, for whole vectors of `ids` and of columns.

    LANES rows at a time share the query's loads and the sums across lanes.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        query, table, ids, offsets, out = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, args, strict=True)
        )
        index, d = context.get_value_type(types.intp), builder.extract_value(table.shape, 1)
        whole, count = builder.and_(d, index(-ROW_LANES)), builder.extract_value(ids.shape, 0)

        def load(start: Any, offset: Any, size: int = ROW_LANES) -> Lanes:
            return Lanes.load(builder, builder.gep(start, [offset]), size)

        with cgutils.for_range_slice(builder, index(0), count, index(LANES)) as (first, _):
            places = (builder.gep(ids.data, [builder.add(first, index(j))]) for j in range(LANES))
            rows = [builder.gep(table.data, [builder.mul(builder.load(at), d)]) for at in places]
            sums = [Sum(builder, ROW_LANES) for _ in rows]
            with cgutils.for_range_slice(builder, index(0), whole, index(ROW_LANES)) as (i, _):
                for total, row in zip(sums, rows, strict=True):
                    total.add(load(query.data, i) * load(row, i))
            totals = Lanes.totals([total.value for total in sums])
            (totals + load(offsets.data, first, LANES)).store(builder.gep(out.data, [first]))
        return context.get_dummy_value()

    return types.void(query, table, ids, offsets, out), generate


@parallel
def member_scores(
    thread: int,
    threads: int,
    queries: Floats,
    weight: Floats,
    bias: Floats,
    members: NDArray[np.int32],
    nodes: RowGroups,
    scores: Floats,
    scratch: tuple[Ints, Floats],
) -> None:
    """Node by node, so that its rows are read once for all the queries that want them.

    `scores` has a row for each position of `nodes`, whose width is a multiple of LANES.
    """
    ids, offsets, d = scratch[0][thread], scratch[1][thread], weight.shape[1]
    nodes_each = np.uint32(len(scores) // max(1, len(queries)))
    for group in range(thread, len(nodes.rows), threads):
        prefetch_row(members, nodes.rows[min(group + 2 * threads, len(nodes.rows) - 1)])
        for member in members[nodes.rows[min(group + threads, len(nodes.rows) - 1)]]:
            if member >= 0:
                prefetch_row(weight, np.int64(member))
                prefetch_row(bias, np.int64(member))
        used, own = 0, members[nodes.rows[group]]
        for j in range(len(own)):
            ids[j], offsets[j] = max(own[j], 0), -np.inf
            if own[j] >= 0:
                used, offsets[j] = j + 1, bias[own[j]] if len(bias) else 0
        used += -used % LANES
        for rank in range(nodes.bounds[group], nodes.bounds[group + 1]):
            position, ahead = nodes.positions[rank], nodes.positions[min(rank + 3, len(scores) - 1)]
            prefetch_row(queries, np.int64(np.uint32(ahead) // nodes_each))
            prefetch_row_to_write(scores, ahead)
            query, out = queries[np.uint32(position) // nodes_each], scores[position]
            _products(query, weight, ids[:used], offsets, out)
            for i in range(d - d % ROW_LANES, d):
                for j in range(used):
                    out[j] += query[i] * weight[ids[j], i]
            for j in range(used, len(own)):
                out[j] = -np.inf


def new_keys(threads: int, width: int) -> Keys:
    """Padded to whole vectors, with keys that never win."""
    return np.full((threads, width + -width % KEYS_AT_ONCE), LOWEST, np.int32)


@helper
def _find_best(scores: Floats, keys: Keys, best: Ints) -> None:
    """A score's place goes into its low bits, so that a maximum finds both."""
    use_widest_vectors()
    low = i32(1)
    while low < len(scores):
        low = i32(2 * low + 1)
    for j in range(len(scores)):
        keys[j] = i32(order_bits(f32(scores[j]).view(i32)) & ~low | j)
    bar = i32(HIGHEST)
    for rank in range(len(best)):
        top = i32(LOWEST)
        for j in range(len(keys)):
            top = max(top, keys[j] if keys[j] < bar else i32(LOWEST))
        bar, best[rank] = i32(top), top & low


@parallel
def best_places(thread: int, threads: int, scores: Floats, best: Ints, keys: Keys) -> None:
    for n in range(thread * len(scores) // threads, (thread + 1) * len(scores) // threads):
        _find_best(scores[n], keys[thread], best[n])


@parallel
def best_rows(
    thread: int,
    threads: int,
    queries: Floats,
    panels: Floats,
    num_rows: int,
    best: Ints,
    scratch: tuple[Floats, Floats, Keys],
) -> None:
    """A tile of products at a time, which never leaves the cache."""
    tile, scores, keys = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    for first in range(thread * HEIGHT, len(queries), threads * HEIGHT):
        height = min(HEIGHT, len(queries) - first)
        for n in range(height):
            set_scaled(tile[n], f32(1), queries[first + n])
        multiply(scores, tile, panels)
        for n in range(height):
            _find_best(scores[n, :num_rows], keys, best[first + n])


@parallel
def draw_by_scores(
    thread: int,
    threads: int,
    scores: Floats,
    random: Floats,
    uniform: float,
    picks: Ints,
    ends: Floats,
) -> None:
    """`scores` become each place's share of the draws."""
    use_widest_vectors()
    (count, width), running = scores.shape, ends[thread]
    for n in range(thread * count // threads, (thread + 1) * count // threads):
        row, total, present = scores[n], f32(0), f32(0)
        peak = largest(f32(-3e38), row)
        for j in range(width):
            running[j] = exp_nonpositive(row[j] - peak)
            total += running[j]
            present += f32(row[j] > f32(-np.inf))
        scale, floor = f32(1 - uniform) / total, f32(uniform) / present
        for j in range(width):
            row[j] = running[j] * scale + floor if row[j] > f32(-np.inf) else f32(0)
        total = f32(0)
        for j in range(width):
            total += row[j]
            running[j] = total
        for i in range(picks.shape[1]):
            bar, place = random[n, i] * total, np.int32(0)
            for j in range(width - 1):
                place += np.int32(running[j] <= bar)
            picks[n, i] = place


@serial
def mark_listed(ordered: Ints, order: Ints, lists: Ints, marks: NDArray[np.bool_]) -> None:
    """marks[n, j] is set where ids[j] is in lists[n], for `ordered` = ids[order], rising."""
    for n in range(len(lists)):
        for wanted in lists[n]:
            low, size = 0, len(ordered)
            while size > 1:
                half = size // 2
                low, size = low + half * (ordered[low + half - 1] < wanted), size - half
            while low < len(ordered) and ordered[low] == wanted:
                marks[n, order[low]] = True
                low += 1
