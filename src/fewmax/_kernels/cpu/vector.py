"""Arithmetic that LLVM vectorises for any processor: no calls into the maths library."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import CACHE_LINE_FLOATS
from fewmax._kernels.cpu.jit import Floats, inlined, serial

f32 = np.float32
i32 = np.int32
# exp is 0 below this. Smaller gradients would turn subnormal, which slows matrix products.
EXP_FLOOR = -60.0


@intrinsic  # type: ignore[untyped-decorator]
def _power_of_two(typing_context: Any, exponent: Any) -> Any:
    """2 ** exponent, for a whole float32 from -126 to 127, by writing the exponent's bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        # Adding 2²³ leaves the whole number in the low bits, and unlike a cast is safe for NaN.
        biased = builder.fadd(args[0], ir.FloatType()(2.0**23 + 127))
        return builder.bitcast(builder.shl(builder.bitcast(biased, int32), int32(23)), args[0].type)

    return types.float32(types.float32), generate


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _prefetch(typing_context: Any, address: Any, for_writing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        purpose, keep_close, is_data = int32(int(for_writing.literal_value)), int32(3), int32(1)
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [pointer, purpose, keep_close, is_data])
        return context.get_dummy_value()

    return types.void(types.uintp, for_writing), generate


@serial
def prefetch_row(table: NDArray[Any], row: int) -> None:
    """Start loading a row that is needed soon: the hardware cannot guess random rows."""
    address = table.ctypes.data + np.uintp(row * table.strides[0])
    for column in range(0, table.shape[1], CACHE_LINE_FLOATS):
        _prefetch(address + np.uintp(4 * column), False)


@inlined
def prefetch_row_to_write(table: Floats, row: int) -> None:
    """`prefetch_row`, which also takes the row away from any other core's cache."""
    address = table.ctypes.data + np.uintp(row * table.strides[0])
    for column in range(0, table.shape[1], CACHE_LINE_FLOATS):
        _prefetch(address + np.uintp(4 * column), True)


@serial
def exp_nonpositive(x: f32) -> f32:
    """exp(x) for x <= 0, as 2ⁿ·exp(r) with |r| <= ln(2) / 2."""
    n = np.rint(x * f32(1.4426950408889634))
    r = x - n * f32(0.6931471805599453)
    square = r * r
    # Taylor's series in pairs of terms, which do not wait for each other.
    high = (f32(1 / 24) + r * f32(1 / 120)) + square * f32(1 / 720)
    series = (f32(1 / 2) + r * f32(1 / 6)) + square * high
    value = (f32(1) + r + square * series) * _power_of_two(n)
    return f32(0) if x < f32(EXP_FLOOR) else value


@serial
def log1p_unit(x: f32) -> f32:
    """log(1 + x) for 0 <= x <= 1, as the series of 2·atanh(x / (2 + x))."""
    z = x / (f32(2) + x)
    square = z * z
    series = f32(2 / 9) + square * (f32(2 / 11) + square * f32(2 / 13))
    series = f32(2 / 3) + square * (f32(2 / 5) + square * (f32(2 / 7) + square * series))
    return z * (f32(2) + square * series)


@serial
def _order_bits(bits: i32) -> i32:
    """Flip a negative float's bits, or flip them back, so that integer order is float order."""
    return i32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@serial
def largest(start: f32, values: Floats) -> f32:
    """The maximum, through integers: that of floats vectorises badly, because of NaN."""
    best = _order_bits(f32(start).view(i32))
    for i in range(len(values)):
        best = max(best, _order_bits(f32(values[i]).view(i32)))
    return i32(_order_bits(best)).view(f32)


@serial
def dot(first: Floats, second: Floats) -> f32:
    total = f32(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@serial
def add_scaled(total: Floats, scale: f32, values: Floats) -> None:
    for i in range(len(total)):
        total[i] += scale * values[i]


@serial
def set_scaled(result: Floats, scale: f32, values: Floats) -> None:
    for i in range(len(result)):
        result[i] = scale * values[i]
