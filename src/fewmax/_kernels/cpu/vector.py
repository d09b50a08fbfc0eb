"""Arithmetic that LLVM vectorises for any processor: no calls into the maths library."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._kernels.cpu.aligned import CACHE_LINE_FLOATS
from fewmax._kernels.cpu.jit import Floats, Rows, helper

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


@intrinsic  # type: ignore[untyped-decorator]
def widened(typing_context: Any, number: Any) -> Any:
    """A table's number. A uint16 holds a bfloat16, which is the top half of a float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if number != types.uint16:
            return args[0]
        int32 = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(args[0], int32), int32(16)), ir.FloatType())

    return (types.float32 if number == types.uint16 else number)(number), generate


def _choice(comparison: str) -> Any:
    def choose(typing_context: Any, first: Any, second: Any) -> Any:
        kind = typing_context.unify_types(types.unliteral(first), types.unliteral(second))

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            compare = builder.fcmp_ordered if isinstance(kind, types.Float) else builder.icmp_signed
            return builder.select(compare(comparison, args[1], args[0]), args[1], args[0])

        return kind(kind, kind), generate

    return intrinsic(choose)


# `min` and `max` of two signed numbers. Numba compiles its own anew for each type and caller.
lesser, greater = _choice("<"), _choice(">")


def emit_prefetch(builder: Any, address: Any, *, level: int = 1, to_write: bool = False) -> None:
    """The instruction that brings an address, valid or not, into the cache of that `level`."""
    int32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    pointer, is_data = builder.inttoptr(address, cgutils.voidptr_t), int32(1)
    builder.call(function, [pointer, int32(int(to_write)), int32(4 - level), is_data])


def _row_prefetch(level: int, to_write: bool = False) -> Any:
    def prefetch(typing_context: Any, table: Any, row: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            table = context.make_array(signature.args[0])(context, builder, args[0])
            word = args[1].type
            size = builder.extract_value(table.strides, 0)
            start = builder.add(builder.ptrtoint(table.data, word), builder.mul(args[1], size))
            line = word(4 * CACHE_LINE_FLOATS)
            with cgutils.for_range_slice(builder, word(0), size, line) as (offset, _):
                emit_prefetch(builder, builder.add(start, offset), level=level, to_write=to_write)
            return context.get_dummy_value()

        return types.void(table, types.intp), generate

    return intrinsic(prefetch)


# (table, row): start loading a row that is needed soon, since the hardware cannot guess random
# rows. The first asks the second-level cache, which can wait for many more lines at once. The
# second also takes the row away from any other core's cache.
prefetch_row, prefetch_row_to_write = _row_prefetch(2), _row_prefetch(1, to_write=True)


@helper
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


@helper
def sigmoid(x: f32) -> f32:
    small = exp_nonpositive(-abs(x))
    return (f32(1) if x > f32(0) else small) / (f32(1) + small)


@helper
def tanh(x: f32) -> f32:
    """A minimax fit up to 9, where tanh rounds to 1. Its relative error is under 4e-7."""
    x = greater(lesser(x, f32(9)), f32(-9))
    s = x * x
    above = f32(3.49899615e-3) + s * (f32(2.0661264e-5) + s * f32(1.34198242e-8))
    below = f32(2.58902067e-2) + s * (f32(3.2910385e-4) + s * f32(7.80473025e-7))
    above, below = f32(0.133839803) + s * above, f32(0.467173018) + s * below
    return x * (f32(1) + s * above) / (f32(1) + s * below)


@helper
def log1p_unit(x: f32) -> f32:
    """log(1 + x) for 0 <= x <= 1, as the series of 2·atanh(x / (2 + x))."""
    z = x / (f32(2) + x)
    square = z * z
    series = f32(2 / 9) + square * (f32(2 / 11) + square * f32(2 / 13))
    series = f32(2 / 3) + square * (f32(2 / 5) + square * (f32(2 / 7) + square * series))
    return z * (f32(2) + square * series)


@helper
def order_bits(bits: i32) -> i32:
    """Flip a negative float's bits, or flip them back, so that integer order is float order."""
    return i32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@helper
def largest(start: f32, values: Floats) -> f32:
    """The maximum, through integers: that of floats vectorises badly, because of NaN."""
    use_widest_vectors()
    best = order_bits(f32(start).view(i32))
    for i in range(len(values)):
        best = greater(best, order_bits(f32(values[i]).view(i32)))
    return i32(order_bits(best)).view(f32)


@helper
def dot(first: Rows, second: Rows) -> f32:
    total = f32(0)
    for i in range(len(first)):
        total += widened(first[i]) * widened(second[i])
    return total


@helper
def add_scaled(total: Floats, scale: f32, values: Rows) -> None:
    for i in range(len(total)):
        total[i] += scale * widened(values[i])


@helper
def set_scaled(result: Floats, scale: f32, values: Rows) -> None:
    for i in range(len(result)):
        result[i] = scale * widened(values[i])


@intrinsic  # type: ignore[untyped-decorator]
def use_widest_vectors(typing_context: Any) -> Any:
    """For the loops of the calling function. LLVM leaves half of AVX-512's lanes idle otherwise."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # llvmlite's own `add` knows only attributes without a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
        builder.function.attributes.add("noinline")  # or it would take its caller's width
        return context.get_dummy_value()

    return types.void(), generate
