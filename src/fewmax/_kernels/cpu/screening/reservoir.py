"""Draw one class from each of 16 strata, which are the lanes of a vector, as their scores go by.

For each run of scores, a stratum adds up û and draws a point below its whole mass so far. If the
point falls in this run, the class that covers it is the new winner. So every class ends as the
winner with a chance of û / Σ û.

û is 2ˣ with straight lines between whole x, which takes one shift of the bits of x. It is up to
6% too large, but Q comes from the same û, so that costs no accuracy.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fewmax._kernels.cpu.jit import helper
from fewmax._kernels.cpu.lanes import ROW_LANES, Lanes, Sum
from fewmax._kernels.cpu.screening.products import STRIP
from fewmax._kernels.cpu.vector import f32

# The rows of an example's state. û is relative to LEVEL, a whole number near the highest score.
LEVEL, MASS, WEIGHT, DEPTH, RANDOM = range(5)
LOWEST_LEVEL = -(2.0**22)  # a score below this, such as a masked class's, counts as −∞
HEADROOM = 32  # û is 2³² at the level, which keeps slow subnormal numbers rare
MEAN_EXCESS = 1 / (2 * math.log(2) ** 2)  # of û over 2ˣ
ROWS_AT_ONCE = 3 if ROW_LANES == 16 else 1  # examples at a time, to overlap their sums
_ORIGIN = 512.0 + 127  # from 512 to 1024, a float's low 23 bits are x in fixed point
_ROUNDER = 1.5 * 2**23


@helper
def log_weight(x: f32) -> f32:
    """log û, for a score in bits."""
    if x < f32(LOWEST_LEVEL):
        return f32(-np.inf)
    return np.floor(x) * f32(math.log(2)) + np.log1p(x - np.floor(x))


def _power(biased: Lanes) -> Lanes:
    """û, for x + _ORIGIN."""
    return biased.at_least(512.0).shifted_left(9)


@intrinsic  # type: ignore[untyped-decorator]
def add_run(typing_context: Any, scores: Any, depth: Any, states: Any, first: Any) -> Any:
    """Take in `scores[:ROWS_AT_ONCE, : 16·depth]`, in bits, which start at the depth `first`.

    `states` is (ROWS_AT_ONCE, 5, 16), with uniform numbers in RANDOM. `scores` is used up.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scores, states = (
            context.make_array(signature.args[i])(context, builder, args[i]) for i in (0, 2)
        )
        index, rows = args[1].type, range(ROWS_AT_ONCE)
        width = builder.extract_value(scores.shape, 1)

        def score_at(row: int, step: Any) -> Any:
            start = builder.gep(scores.data, [builder.mul(width, index(row))])
            return builder.gep(start, [builder.mul(step, index(STRIP))])

        def state_at(row: int, field: int) -> Any:
            return builder.gep(states.data, [index((5 * row + field) * STRIP)])

        def load(address: Any) -> Lanes:
            return Lanes.load(builder, address, STRIP)

        def variables(starts: list[Lanes]) -> list[Sum]:
            made = [Sum(builder, STRIP) for _ in starts]
            for variable, start in zip(made, starts, strict=True):
                variable.set(start)
            return made

        def state(field: int) -> list[Lanes]:
            return [load(state_at(row, field)) for row in rows]

        peaks = variables(old_levels := state(LEVEL))
        with cgutils.for_range(builder, args[1]) as loop:
            for row in rows:
                peaks[row].set(load(score_at(row, loop.index)).at_least(peaks[row].value))
        levels = [peak.value + _ROUNDER - _ROUNDER for peak in peaks]
        shifts = [level * -1.0 + (_ORIGIN + HEADROOM) for level in levels]
        kept = [_power(old_levels[row] - levels[row] + _ORIGIN) for row in rows]

        before = [mass * kept[row] for row, mass in enumerate(state(MASS))]
        totals = variables(before)
        with cgutils.for_range(builder, args[1]) as loop:
            for row in rows:
                weight = _power(load(score_at(row, loop.index)) + shifts[row])
                weight.store(score_at(row, loop.index))
                totals[row].add(weight)

        points = [random * totals[row].value for row, random in enumerate(state(RANDOM))]
        weights = variables([weight * kept[row] for row, weight in enumerate(state(WEIGHT))])
        sums, depths = variables(before), variables(state(DEPTH))
        (here,) = variables([Lanes.repeat(builder, args[3], STRIP)])
        with cgutils.for_range(builder, args[1]) as loop:
            for row in rows:  # the winner is the last class that starts at or below the point
                weight, start = load(score_at(row, loop.index)), sums[row].value
                weights[row].set(start.where_above(points[row], weights[row].value, weight))
                depths[row].set(start.where_above(points[row], depths[row].value, here.value))
                sums[row].add(weight)
            here.set(here.value + 1.0)

        for row in rows:
            levels[row].store(state_at(row, LEVEL))
            for field, results in ((MASS, totals), (WEIGHT, weights), (DEPTH, depths)):
                results[row].value.store(state_at(row, field))
        return context.get_dummy_value()

    return types.void(scores, types.intp, states, types.float32), generate


@intrinsic  # type: ignore[untyped-decorator]
def write_strata(
    typing_context: Any, state: Any, log_unit: Any, levels: Any, masses: Any, shares: Any
) -> Any:
    """The first 16 of each array, from a finished state. `log_unit` is added to the levels, and
    makes the masses NaN unless it is finite."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        state, levels, masses, shares = (
            context.make_array(signature.args[i])(context, builder, args[i]).data
            for i in (0, 2, 3, 4)
        )
        level, mass, weight = (
            Lanes.load(builder, cgutils.gep_inbounds(builder, state, field * STRIP), STRIP)
            for field in (LEVEL, MASS, WEIGHT)
        )
        unit = Lanes.repeat(builder, args[1], STRIP)
        (level * math.log(2) + unit).store(levels)
        (mass * 2.0**-HEADROOM + unit * 0.0).store(masses)
        (weight / mass).store(shares)
        return context.get_dummy_value()

    return types.void(state, types.float32, levels, masses, shares), generate
