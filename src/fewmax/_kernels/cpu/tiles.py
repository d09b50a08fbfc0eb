"""Matrix products for a few rows at a time, so that a kernel can use them while they are cached.

The right-hand matrix is packed once into panels: `panels[p, i]` holds columns p·WIDTH to
(p + 1)·WIDTH of its row i, with zeros past the last column.
"""

from typing import Any

from llvmlite import ir
from numba import config, prange, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from fewmax._kernels.cpu import memory
from fewmax._kernels.cpu.jit import Floats, Ints, serial
from fewmax._kernels.cpu.threads import parallel, signed
from fewmax._kernels.cpu.vector import prefetch_row

# Numba keys its disk cache by these features, so a cached kernel always has the right WIDTH.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8
# A tile of results fills 12 of AVX2's 16 registers, or 24 of Arm's 32.
HEIGHT, WIDTH = 6, 2 * LANES
DEPTH = 4096 // WIDTH  # 16 KiB of a panel: it stays in the first-level cache


@intrinsic  # type: ignore[untyped-decorator]
def _add_tile_product(typing_context: Any, result: Any, left: Any, panel: Any, keep: Any) -> Any:
    """result = left @ panel, plus its old value if `keep`, with `result` held in registers.

    The shapes are (HEIGHT, WIDTH), (HEIGHT, depth) and (depth, WIDTH); rows are contiguous.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, left, panel = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args[:3], args[:3], strict=True)
        )
        scalar, index = ir.FloatType(), context.get_value_type(types.intp)
        vector, int32 = ir.VectorType(scalar, LANES), ir.IntType(32)
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{LANES}f32"
        )

        def pointer(matrix: Any, row: Any, column: Any, kind: Any) -> Any:
            stride = builder.extract_value(matrix.strides, 0)
            offset = builder.add(builder.mul(row, stride), builder.mul(column, index(4)))
            start = builder.gep(builder.bitcast(matrix.data, cgutils.voidptr_t), [offset])
            return builder.bitcast(start, kind.as_pointer())

        def broadcast(value: Any) -> Any:
            first = builder.insert_element(vector(None), value, int32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(int32, LANES)(None))

        columns = range(0, WIDTH, LANES)
        homes = {
            (row, column): pointer(result, index(row), index(column), vector)
            for row in range(HEIGHT)
            for column in columns
        }
        sums = {place: cgutils.alloca_once_value(builder, vector(None)) for place in homes}
        with cgutils.for_range(builder, builder.extract_value(panel.shape, 0)) as loop:
            rights = {
                column: builder.load(pointer(panel, loop.index, index(column), vector), align=4)
                for column in columns
            }
            for row in range(HEIGHT):
                factor = broadcast(builder.load(pointer(left, index(row), loop.index, scalar)))
                for column, right in rights.items():
                    total = sums[row, column]
                    product = builder.call(multiply_add, [factor, right, builder.load(total)])
                    builder.store(product, total)
        with builder.if_then(args[3]):
            for place, home in homes.items():
                old = builder.load(home, align=4)
                builder.store(builder.fadd(builder.load(sums[place]), old), sums[place])
        for place, home in homes.items():
            builder.store(builder.load(sums[place]), home, align=4)
        return context.get_dummy_value()

    return types.void(result, left, panel, types.boolean), generate


@serial
def multiply(result: Floats, left: Floats, panels: Floats) -> None:
    """result = left @ the packed matrix. Both have a multiple of HEIGHT rows."""
    for start in range(0, max(1, panels.shape[1]), DEPTH):  # an empty product still writes zeros
        for p in range(len(panels)):
            panel = panels[p, start : start + DEPTH]
            for row in range(0, len(left), HEIGHT):
                _add_tile_product(result[row:, p * WIDTH :], left[row:, start:], panel, start > 0)


@serial
def _pack_row(row: Floats, j: int, transposed: Floats, upright: Floats) -> None:
    panel = transposed[j // WIDTH]
    for i in range(len(row)):
        panel[i, j % WIDTH] = row[i]
    for p in range(len(row) // WIDTH):
        for lane in range(WIDTH):
            upright[p, j, lane] = row[p * WIDTH + lane]
    if len(row) % WIDTH:
        for lane in range(WIDTH):
            column = len(row) // WIDTH * WIDTH + lane
            upright[-1, j, lane] = row[column] if column < len(row) else 0


@parallel
def _pack(table: Floats, ids: Ints, transposed: Floats, upright: Floats) -> None:
    for p in prange(len(transposed)):
        first = signed(p) * WIDTH
        for j in range(first, min(first + WIDTH, len(ids))):
            prefetch_row(table, ids[min(j + 4, len(ids) - 1)])
            _pack_row(table[ids[j]], j, transposed, upright)


def pack_rows(table: Floats, ids: Ints) -> tuple[Floats, Floats]:
    """The panels of `table[ids].T`, and those of `table[ids]`."""
    k, d = len(ids), table.shape[1]
    transposed = memory.empty(-(-k // WIDTH), d, WIDTH).numpy()
    upright = memory.empty(-(-d // WIDTH), k, WIDTH).numpy()
    transposed[-1:] = 0
    _pack(table, ids, transposed, upright)
    return transposed, upright
