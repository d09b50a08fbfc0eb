"""Matrix products for a few rows at a time, so that a kernel can use them while they are cached.

The right-hand matrix is packed once into panels: `panels[p, i]` holds columns p·WIDTH to
(p + 1)·WIDTH of its row i, with zeros past the last column.

On an AMD processor these take two thirds of the time of `torch.mm`.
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
from fewmax._kernels.cpu.vector import emit_prefetch, f32, greater, prefetch_row, set_scaled

IS_WIDE = ROW_LANES == 16
# A tile of results fills 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of Arm's 32.
HEIGHT, WIDTH = 6, 64 if IS_WIDE else 16
DEPTH = 256  # rows of a panel at a time
PREFETCH_DISTANCE = 4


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
def _transpose_square(typing_context: Any, result: Any, source: Any) -> Any:
    """result[:LANES, :LANES] = source[:LANES, :LANES].T, for contiguous rows."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, source = _matrices(context, builder, signature, args, 2)
        rows = [Lanes.load(builder, source(row, 0)) for row in range(LANES)]
        for row, column in enumerate(Lanes.transposed(rows)):
            column.store(result(row, 0))
        return context.get_dummy_value()

    return types.void(result, source), generate


@helper
def pack_panel(panel: Floats, rows: Floats, table: Rows, ids: Ints, cosine: bool) -> None:
    """`rows`, (WIDTH, d), gets the first of `table[ids]` and then zeros. `panel` gets `rows.T`."""
    d, width = panel.shape  # with a constant, LLVM would take long to unroll these loops
    for j in range(width):
        if j + PREFETCH_DISTANCE < len(ids):
            prefetch_row(table, ids[j + PREFETCH_DISTANCE])
        if j < len(ids):
            row = table[ids[j]]
            set_scaled(rows[j], inverse_length(row) if cosine else f32(1), row)
        else:
            for i in range(d):
                rows[j, i] = 0
    for j in range(0, width, LANES):
        for i in range(0, d - LANES + 1, LANES):
            _transpose_square(panel[i:, j:], rows[j:, i:])
    for i in range(d - d % LANES, d):
        for j in range(width):
            panel[i, j] = rows[j, i]


@helper
def pack_row(panels: Floats, place: int, factor: f32, row: Floats) -> None:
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
    rows = scratch[thread]
    for p in range(thread, len(transposed), threads):
        rest = ids[p * WIDTH :]
        pack_panel(transposed[p], rows, table, rest, cosine)
        for j in range(len(rest[:WIDTH])):
            pack_row(upright, p * WIDTH + j, f32(1), rows[j])


def pack_rows(threads: int, table: Rows, ids: Ints, cosine: bool = False) -> tuple[Floats, Floats]:
    """The panels of `table[ids].T` and of `table[ids]`. With `cosine`, rows have length 1."""
    k, d = len(ids), table.shape[1]
    transposed, upright = recycled(-(-k // WIDTH), d, WIDTH), recycled(-(-d // WIDTH), k, WIDTH)
    if d % WIDTH:
        upright[-1] = 0
    _pack(threads, table, ids, cosine, transposed, upright, recycled(threads, WIDTH, d))
    return transposed, upright
