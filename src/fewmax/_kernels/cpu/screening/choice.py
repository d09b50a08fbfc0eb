"""Keep m of an example's winners. `reference/screening.py` has the definition."""

from typing import NamedTuple

import numpy as np

from fewmax._kernels.cpu.jit import Floats, Ints, helper, inlined
from fewmax._kernels.cpu.screening.common import hash32, u32, uniform
from fewmax._kernels.cpu.screening.rounding import Words
from fewmax._kernels.cpu.vector import (
    exp_nonpositive,
    f32,
    greater,
    i32,
    largest,
    lesser,
    use_widest_vectors,
)

TINY = 1e-30
SHARES, ENDS, MIDDLES = range(3)  # the rows of a thread's scratch


class Choice(NamedTuple):
    """The fields of `Strata`, the targets' strata, and the fields of `Chosen`."""

    levels: Floats
    masses: Floats
    winners: Words
    chances: Floats
    asked: Ints
    ids: Ints
    log_q: Floats
    groups: Ints
    log_scales: Floats


@inlined
def _threshold(masses: Floats, total: f32, count: int) -> f32:
    """τ, for which Σ min(1, mass / τ) is `count`."""
    threshold, heavy = greater(total / f32(count), f32(TINY)), i32(0)
    while True:
        found, light = i32(0), f32(0)
        for j in range(len(masses)):
            found = i32(found + i32(masses[j] >= threshold))
            light += f32(0) if masses[j] >= threshold else masses[j]
        if found == heavy or found >= count:
            return threshold
        heavy, threshold = found, lesser(threshold, greater(light / f32(count - found), f32(TINY)))


@inlined
def _count_below(values: Floats, limit: f32) -> int:
    count = i32(0)
    for j in range(len(values)):
        count = i32(count + i32(values[j] < limit))
    return int(count)


@helper
def choose_one(choice: Choice, n: int, seed: int, scratch: Floats, bounds: Ints) -> None:
    use_widest_vectors()
    levels, ids, log_q, m = choice.levels[n], choice.ids[n], choice.log_q[n], choice.ids.shape[1]
    size, total, peak = len(levels), f32(0), largest(f32(-3e38), levels)
    shares, ends, middles = (
        scratch[SHARES][:size],
        scratch[ENDS][: size + 1],
        scratch[MIDDLES][:size],
    )
    for j in range(size):
        shares[j] = choice.masses[n, j] * exp_nonpositive(levels[j] - peak)
        total += shares[j]
    for group in range(m):
        ids[group], log_q[group] = -1, 0
    if not total < np.inf:
        ids[0], log_q[0] = 0, np.nan
        choice.groups[n], choice.log_scales[n] = 0, np.nan
        return
    threshold = _threshold(shares, total, m)
    for j in range(size):
        shares[j] /= threshold

    # A heavy stratum is a group by itself. At least one group is left for the light ones.
    light, ends[0], end = m, 0, f32(0)
    for j in range(size):
        if shares[j] >= 1 and light > 1:
            light -= 1
            ids[light], log_q[light] = choice.winners[n, j], choice.chances[n, j]
            shares[j] = -light
        else:
            end += shares[j]
        ends[j + 1] = end
    for j in range(size):
        middles[j] = f32(0.5) * (ends[j] + ends[j + 1])
    bounds[0], bounds[light], stream = 0, size, hash32(hash32(seed >> 32 ^ hash32(n)) + u32(seed))
    for group in range(1, light):
        bounds[group] = _count_below(middles, f32(group))
    for group in range(light):
        low, high = ends[bounds[group]], ends[bounds[group + 1]]
        point = greater(low + uniform(stream, group) * (high - low), np.nextafter(low, high))
        if high > low:
            j = _count_below(ends[1:], lesser(point, high))
            ids[group] = choice.winners[n, j]
            log_q[group] = choice.chances[n, j] * shares[j] / (high - low)
    for group in range(m):
        log_q[group] = np.log(log_q[group]) if ids[group] >= 0 else 0

    for t in range(choice.asked.shape[1]):
        j = greater(choice.asked[n, t], 0)
        if shares[j] < 0:
            group, log_scale = int(-shares[j]), levels[j] + np.log(choice.masses[n, j])
        else:
            group = lesser(int(middles[j]), light - 1)
            width = ends[bounds[group + 1]] - ends[bounds[group]]
            log_scale = peak + np.log(threshold) + np.log(width if width > 0 else f32(1))
        choice.groups[n, t], choice.log_scales[n, t] = group, log_scale
