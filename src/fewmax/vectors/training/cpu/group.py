"""A step of SGD on the logistic loss between a few input rows and a GROUP of output rows.

For input x, output y, and sign +1 for a target or −1 for noise, with z = sign·(x·y + offset):

    loss = −log σ(z)     g = rate·sign·σ(−z)     x += g·y     y += g·x

Rows are `table[ids]`, and have `width` floats, a multiple of ROW_LANES. The innermost loops run
along rows: their length is fixed, so no branch is mispredicted, and addresses are in registers.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._kernels.cpu.lanes import ROW_LANES, Lanes, Sum

# A target and five negatives. With two inputs, their twelve accumulators fill AVX2's registers.
GROUP = 6
_INDEX = ir.IntType(64)
# log(1 + x) / x for 0 <= x <= 1, to 3e-7.
_LOG1P_FIT = (
    *(0.999999762, -0.499971747, 0.332719296, -0.244747743),
    *(0.176874772, -0.106850028, 0.0434939004, -0.00837115292),
)


class _Code:
    """Numba's builder, with the loops and addresses that the intrinsics here have in common."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.builder = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value)
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, args, strict=True)
        ]

    def length(self, array: Any) -> Any:
        return self.builder.extract_value(array.shape, 0)

    def row(self, table: Any, index: Any) -> Any:
        offset = self.builder.mul(index, self.builder.extract_value(table.shape, 1))
        return self.builder.gep(table.data, [offset])

    def row_of(self, table: Any, ids: Any, index: Any) -> Any:
        chosen = self.builder.load(self.builder.gep(ids.data, [index]))
        return self.row(table, self.builder.sext(chosen, _INDEX))

    def load(self, row: Any, column: Any) -> Lanes:
        return Lanes.load(self.builder, self.builder.gep(row, [column]), ROW_LANES)

    def store(self, row: Any, column: Any, lanes: Lanes) -> None:
        lanes.store(self.builder.gep(row, [column]))

    def columns(self, width: Any) -> Any:
        return cgutils.for_range_slice(self.builder, _INDEX(0), width, _INDEX(ROW_LANES))

    def in_pairs(self, count: Any, write: Callable[[list[Any]], None]) -> None:
        builder, last = self.builder, self.builder.sub(count, _INDEX(1))
        with cgutils.for_range_slice(builder, _INDEX(0), last, _INDEX(2)) as (index, _):
            write([index, builder.add(index, _INDEX(1))])
        with builder.if_then(builder.trunc(count, ir.IntType(1))):
            write([last])


@intrinsic  # type: ignore[untyped-decorator]
def score(
    typing_context: Any, inputs: Any, ids: Any, outputs: Any, group: Any, width: Any, scores: Any
) -> Any:
    """scores[i, j] = inputs[ids[i]] · outputs[group[j]]."""

    def generate(*arguments: Any) -> None:
        code = _Code(*arguments)
        inputs, ids, outputs, group, width, scores = code.arguments
        rights = [code.row_of(outputs, group, _INDEX(j)) for j in range(GROUP)]

        def write(indices: list[Any]) -> None:
            lefts = [code.row_of(inputs, ids, index) for index in indices]
            sums = [[Sum(code.builder, ROW_LANES) for _ in rights] for _ in lefts]
            with code.columns(width) as (column, _):
                xs = [code.load(left, column) for left in lefts]
                for j, right in enumerate(rights):
                    y = code.load(right, column)
                    for x, row_sums in zip(xs, sums, strict=True):
                        row_sums[j].add(x * y)
            for index, row_sums in zip(indices, sums, strict=True):
                Lanes.totals([dot.value for dot in row_sums]).store(code.row(scores, index))

        code.in_pairs(code.length(ids), write)

    return types.void(inputs, ids, outputs, group, types.int64, scores), generate


@intrinsic  # type: ignore[untyped-decorator]
def scores_to_gradients(
    typing_context: Any, scores: Any, signs: Any, offsets: Any, rate: Any
) -> Any:
    """Replace scores by g, and return their loss. A sign of 0 marks an unused lane."""

    def generate(*arguments: Any) -> Any:
        code = _Code(*arguments)
        builder, (scores, signs, offsets, rate) = code.builder, code.arguments
        sign, offset = Lanes.load(builder, signs.data), Lanes.load(builder, offsets.data)
        scale, loss = sign * Lanes.repeat(builder, rate), Sum(builder)
        with cgutils.for_range(builder, code.length(scores)) as loop:
            address = code.row(scores, loop.index)
            z = (Lanes.load(builder, address) + offset) * sign
            exponent = abs(z) * -math.log2(math.e)
            # exp(−|z|), with a floor that keeps gradients from turning subnormal, which is slow.
            small = exponent.where_above(-40, exponent, -40).exp2()
            (z.where_above(0, small, 1) * scale / (small + 1)).store(address)
            loss.add((abs(z) - z) * 0.5 + small * small.polynomial(_LOG1P_FIT))
        return (loss.value * abs(sign)).total()

    return types.float32(scores, signs, offsets, types.float32), generate


@intrinsic  # type: ignore[untyped-decorator]
def update(
    typing_context: Any,
    inputs: Any,
    ids: Any,
    outputs: Any,
    group: Any,
    width: Any,
    gradients: Any,
    updated: Any,
) -> Any:
    """Update the outputs, and add the inputs' changes to `updated[ids]`, two inputs at a time.

    Each change is added to the current value in memory, so a repeated row gets all of them.
    """

    def generate(*arguments: Any) -> None:
        code = _Code(*arguments)
        inputs, ids, outputs, group, width, gradients, updated = code.arguments
        rights = [code.row_of(outputs, group, _INDEX(j)) for j in range(GROUP)]

        def g(index: Any, j: int) -> Lanes:
            address = code.builder.gep(code.row(gradients, index), [_INDEX(j)])
            return Lanes.repeat(code.builder, code.builder.load(address), ROW_LANES)

        def write(indices: list[Any]) -> None:
            lefts = [code.row_of(inputs, ids, index) for index in indices]
            destinations = [code.row_of(updated, ids, index) for index in indices]
            factors = [[g(index, j) for index in indices] for j in range(GROUP)]
            with code.columns(width) as (column, _):
                xs = [code.load(left, column) for left in lefts]
                changes: dict[int, Lanes] = {}
                for right, steps in zip(rights, factors, strict=True):
                    old = new = code.load(right, column)
                    for i, (x, factor) in enumerate(zip(xs, steps, strict=True)):
                        changes[i] = changes[i] + factor * old if i in changes else factor * old
                        new = new + factor * x
                    code.store(right, column, new)
                for row, change in zip(destinations, changes.values(), strict=True):
                    code.store(row, column, code.load(row, column) + change)

        code.in_pairs(code.length(ids), write)

    return types.void(inputs, ids, outputs, group, types.int64, gradients, updated), generate


@intrinsic  # type: ignore[untyped-decorator]
def add_row(typing_context: Any, total: Any, scale: Any, row: Any, width: Any) -> Any:
    """total += scale · row."""

    def generate(*arguments: Any) -> None:
        code = _Code(*arguments)
        total, scale, row, width = code.arguments
        factor = Lanes.repeat(code.builder, scale, ROW_LANES)
        with code.columns(width) as (column, _):
            change = factor * code.load(row.data, column)
            code.store(total.data, column, code.load(total.data, column) + change)

    return types.void(total, types.float32, row, types.int64), generate
