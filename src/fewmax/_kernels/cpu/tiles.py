"""Matrix products for a few rows at a time, so that a kernel can use them while they are cached.

The right-hand matrix is packed once into panels: `panels[p, i]` holds columns p·WIDTH to
(p + 1)·WIDTH of its row i, with zeros past the last column.

Against `torch.mm`, this takes 13% off a step at d = 64 on two threads, and nothing at d = 256.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._kernels.cpu.aligned import aligned_empty
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper
from fewmax._kernels.cpu.lanes import ROW_LANES, Lanes, Sum
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.transform import inverse_length
from fewmax._kernels.cpu.vector import emit_prefetch, f32, prefetch_row, set_scaled, widened

IS_WIDE = ROW_LANES == 16
# A tile of results fills 24 of AVX-512's 32 registers, 12 of AVX2's 16, or 24 of Arm's 32.
HEIGHT, WIDTH = 6, 64 if IS_WIDE else 16
DEPTH = 256  # rows of a panel at a time


@intrinsic  # type: ignore[untyped-decorator]
def _add_tile_product(
    typing_context: Any, result: Any, left: Any, panel: Any, keep: Any, ahead: Any, pace: Any
) -> Any:
    """result = left @ panel, plus its old value if `keep`, with `result` held in registers.

    The shapes are (HEIGHT, WIDTH), (HEIGHT, depth) and (depth, WIDTH); rows are contiguous.
    Meanwhile it fetches memory from the address `ahead` on, `pace` bytes for each row of `panel`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, left, panel = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], args[:3], strict=True)
        )
        index, (keep, ahead, pace) = context.get_value_type(types.intp), args[3:]

        def address(matrix: Any, row: Any, column: Any) -> Any:
            offset = builder.mul(row, builder.extract_value(matrix.strides, 0))
            start = builder.gep(builder.bitcast(matrix.data, cgutils.voidptr_t), [offset])
            return builder.gep(builder.bitcast(start, matrix.data.type), [column])

        columns = range(0, WIDTH, ROW_LANES)
        homes = {
            (row, column): address(result, index(row), index(column))
            for row in range(HEIGHT)
            for column in columns
        }
        sums = {place: Sum(builder, ROW_LANES) for place in homes}
        with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
            if IS_WIDE:  # a narrow tile has no time for one more instruction
                emit_prefetch(builder, builder.add(ahead, builder.mul(pace, loop.index)), level=2)
            rights = {
                column: Lanes.load(builder, address(panel, loop.index, index(column)), ROW_LANES)
                for column in columns
            }
            for row in range(HEIGHT):
                number = builder.load(address(left, index(row), loop.index))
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
    pace = -(-4 * WIDTH * HEIGHT // max(1, len(left)))
    for start in range(0, max(1, depth), DEPTH):  # an empty product still writes zeros
        for p in range(count):
            panel = panels[p, start : start + DEPTH]
            following = (p + 1) * depth + start if p + 1 < count else start + DEPTH
            for row in range(0, len(left), HEIGHT):
                ahead = first + 4 * WIDTH * following + row // HEIGHT * len(panel) * pace
                _add_tile_product(
                    result[row:, p * WIDTH :], left[row:, start:], panel, start > 0, ahead, pace
                )


@parallel
def _pack(
    thread: int,
    threads: int,
    table: Rows,
    ids: Ints,
    cosine: bool,
    transposed: Floats,
    upright: Floats,
) -> None:
    d = table.shape[1]
    for p in range(thread, len(transposed), threads):
        for j in range(p * WIDTH, min((p + 1) * WIDTH, len(ids))):
            prefetch_row(table, ids[min(j + 4, len(ids) - 1)])
            row = table[ids[j]]
            factor = inverse_length(row) if cosine else f32(1)
            for i in range(d):
                transposed[p, i, j % WIDTH] = factor * widened(row[i])
            for panel in range(len(upright)):
                set_scaled(upright[panel, j][: d - panel * WIDTH], factor, row[panel * WIDTH :])


def pack_rows(threads: int, table: Rows, ids: Ints, cosine: bool = False) -> tuple[Floats, Floats]:
    """The panels of `table[ids].T` and of `table[ids]`. With `cosine`, rows have length 1."""
    k, d = len(ids), table.shape[1]
    transposed = aligned_empty(-(-k // WIDTH), d, WIDTH)
    upright = aligned_empty(-(-d // WIDTH), k, WIDTH)
    transposed[-1:] = 0
    if d % WIDTH:
        upright[-1] = 0
    _pack(threads, table, ids, cosine, transposed, upright)
    return transposed, upright
