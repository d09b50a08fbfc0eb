"""Matrix products for a few rows at a time, so that a kernel can use them while they are cached.

The right-hand matrix is packed once into panels: `panels[p, i]` holds columns p·WIDTH to
(p + 1)·WIDTH of its row i. Past the last column it has padding.

They are as fast as `torch.mm` with AVX2, and faster on an AMD processor with AVX-512.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._kernels.cpu.aligned import recycled
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper
from fewmax._kernels.cpu.lanes import LANES, ROW_LANES, Lanes, Sum
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.transform import inverse_length
from fewmax._kernels.cpu.vector import (
    emit_prefetch,
    f32,
    greater,
    lesser,
    prefetch_row,
    set_scaled,
    widened,
)

IS_WIDE = ROW_LANES == 16
# A tile of results fills 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of Arm's 32.
HEIGHT, WIDTH = 6, 64 if IS_WIDE else 16
DEPTH = 256  # rows of a panel at a time
PREFETCH_DISTANCE = 2 * LANES
_ROW_ZERO = np.zeros(WIDTH, np.int64)


class _Matrix:
    """An intrinsic's argument. Call it with a row and a column, for that number's address."""

    def __init__(self, builder: Any, array: Any) -> None:
        self._builder, self._data = builder, array.data
        self._strides = cgutils.unpack_tuple(builder, array.strides)
        self.rows = builder.extract_value(array.shape, 0)

    def __call__(self, row: Any, column: int) -> Any:
        """For contiguous rows."""
        return self._builder.gep(self.strided(row, 0), [self.rows.type(column)])

    def strided(self, *place: Any) -> Any:
        builder = self._builder
        address = builder.bitcast(self._data, cgutils.voidptr_t)
        for index, stride in zip(place, self._strides, strict=True):
            index = stride.type(index) if isinstance(index, int) else index
            address = builder.gep(address, [builder.mul(index, stride)])
        return builder.bitcast(address, self._data.type)


def _matrices(context: Any, builder: Any, signature: Any, args: Any, count: int) -> list[_Matrix]:
    pairs = zip(signature.args[:count], args[:count], strict=True)
    return [_Matrix(builder, context.make_array(kind)(context, builder, at)) for kind, at in pairs]


@intrinsic  # type: ignore[untyped-decorator]
def add_tile_product(
    typing_context: Any, result: Any, left: Any, panel: Any, keep: Any, ahead: Any, pace: Any
) -> Any:
    """result = left @ panel, plus its old value if `keep`, with `result` held in registers.

    The shapes are (HEIGHT, WIDTH), (HEIGHT, depth) and (depth, WIDTH); `left` may be strided.
    Meanwhile it fetches memory from the address `ahead` on, `pace` bytes for each row of `panel`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, left, panel = _matrices(context, builder, signature, args, 3)
        depth, (keep, ahead, pace) = panel.rows, args[3:]
        columns = range(0, WIDTH, ROW_LANES)
        homes = {(row, column): result(row, column) for row in range(HEIGHT) for column in columns}
        sums = {place: Sum(builder, ROW_LANES) for place in homes}
        with cgutils.for_range(builder, depth) as loop:
            if IS_WIDE:  # a narrow tile has no time for one more instruction
                emit_prefetch(builder, builder.add(ahead, builder.mul(pace, loop.index)), level=2)
            rights = {
                column: Lanes.load(builder, panel(loop.index, column), ROW_LANES)
                for column in columns
            }
            for row in range(HEIGHT):
                number = builder.load(left.strided(row, loop.index))
                factor = Lanes.repeat(builder, number, ROW_LANES)
                for column, right in rights.items():
                    sums[row, column].add(factor * right)
        with builder.if_then(keep):
            for place, home in homes.items():
                sums[place].add(Lanes.load(builder, home, ROW_LANES))
        for place, home in homes.items():
            sums[place].value.store(home)
        return context.get_dummy_value()

    return types.void(result, left, panel, types.boolean, types.intp, types.intp), generate


@helper
def multiply(result: Floats, left: Floats, panels: Floats) -> None:
    """result = left @ the packed matrix. Both have a multiple of HEIGHT rows."""
    (count, depth, _), first = panels.shape, np.intp(panels.ctypes.data)
    # The panels outgrow the second-level cache, so the tiles of each share out fetching the next.
    pace = -(-4 * WIDTH * HEIGHT // greater(1, len(left)))
    for start in range(0, greater(1, depth), DEPTH):  # an empty product still writes zeros
        for p in range(count):
            panel = panels[p, start : start + DEPTH]
            following = (p + 1) * depth + start if p + 1 < count else start + DEPTH
            for row in range(0, len(left), HEIGHT):
                ahead = first + 4 * WIDTH * following + row // HEIGHT * len(panel) * pace
                add_tile_product(
                    result[row:, p * WIDTH :], left[row:, start:], panel, start > 0, ahead, pace
                )


@intrinsic  # type: ignore[untyped-decorator]
def _transpose(typing_context: Any, result: Any, table: Any, ids: Any, factors: Any) -> Any:
    """result[:, :LANES] = table[ids[:LANES]].T * factors[:LANES], in whole squares of LANES."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, source = _matrices(context, builder, signature, args, 2)
        ids, factors = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (2, 3)
        )
        index, scale = result.rows.type, Lanes.load(builder, factors.data)
        load = Lanes.load_bfloat16 if table.dtype == types.uint16 else Lanes.load
        rows = [source(builder.load(builder.gep(ids.data, [index(j)])), 0) for j in range(LANES)]
        whole = builder.and_(result.rows, index(-LANES))
        with cgutils.for_range_slice(builder, index(0), whole, index(LANES)) as (first, _):
            square = [load(builder, builder.gep(row, [first])) for row in rows]
            for i, column in enumerate(Lanes.transposed(square)):
                (column * scale).store(result(builder.add(first, index(i)), 0))
        return context.get_dummy_value()

    return types.void(result, table, ids, factors), generate


def _whole_panels(ids: Ints) -> Ints:
    """`ids`, and then row 0 up to a multiple of WIDTH. What that adds to a product is not read."""
    return np.concatenate([ids, _ROW_ZERO[: -len(ids) % WIDTH]]) if len(ids) % WIDTH else ids


@helper
def pack_panel(panel: Floats, table: Rows, ids: Ints, cosine: bool, factors: Floats) -> None:
    """panel = table[ids[:WIDTH]].T * factors, which become 1, or with `cosine` inverse lengths."""
    d, width = panel.shape  # with a constant, LLVM would take long to unroll these loops
    for first in range(0, width, LANES):
        for j in range(first, lesser(first + LANES, width)):
            prefetch_row(table, ids[lesser(j + PREFETCH_DISTANCE, len(ids) - 1)])
            factors[j] = inverse_length(table[ids[j]]) if cosine else f32(1)
            for i in range(d - d % LANES, d):
                panel[i, j] = factors[j] * widened(table[ids[j], i])
        _transpose(panel[:, first:], table, ids[first:], factors[first:])


@helper
def pack_row(panels: Floats, place: int, factor: f32, row: Rows) -> None:
    """Row `place` of the packed matrix becomes `factor * row`."""
    for p in range(len(panels)):
        set_scaled(panels[p, place][: len(row) - p * WIDTH], factor, row[p * WIDTH :])


@parallel
def _pack(
    thread: int,
    threads: int,
    table: Rows,
    ids: Ints,
    cosine: bool,
    transposed: Floats,
    upright: Floats,
    scratch: Floats,
) -> None:
    factors = scratch[thread]
    for p in range(thread, len(transposed), threads):
        pack_panel(transposed[p], table, ids[p * WIDTH :], cosine, factors)
        for j in range(p * WIDTH, lesser((p + 1) * WIDTH, upright.shape[1])):
            pack_row(upright, j, factors[j - p * WIDTH], table[ids[j]])


def pack_rows(threads: int, table: Rows, ids: Ints, cosine: bool) -> tuple[Floats, Floats]:
    """The panels of `table[ids].T` and of `table[ids]`. With `cosine`, rows get length 1."""
    k, d = len(ids), table.shape[1]
    transposed = recycled(-(-k // WIDTH), d, WIDTH)
    upright = recycled(-(-d // WIDTH), k, WIDTH)
    if d % WIDTH:
        upright[-1] = 0
    _pack(threads, table, _whole_panels(ids), cosine, transposed, upright, recycled(threads, WIDTH))
    return transposed, upright
