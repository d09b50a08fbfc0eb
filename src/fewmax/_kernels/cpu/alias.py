"""Build the samplers' strata and alias tables, in time linear in V."""

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Ints, exact

RANDOM_RANGE = 2**62


def split_into_strata(weights: NDArray[np.float64], count: int) -> Ints:
    """Cut falling `weights` into `count` runs of about equal mass, and return their bounds.

    Each run aims at an equal share of what is left, so a heavy class stands alone and does not
    starve the later runs.
    """
    # Summed from the light end, where the heavy classes cannot round the light ones away.
    mass_from, bounds = weights[::-1].cumsum()[::-1], np.zeros(count + 1, np.int64)
    _find_bounds(weights, np.ascontiguousarray(mass_from), bounds)
    return bounds


@exact
def _find_bounds(
    weights: NDArray[np.float64], mass_from: NDArray[np.float64], bounds: Ints
) -> None:
    size, count = len(weights), len(bounds) - 1
    for stratum in range(count - 1):
        start, runs_left = bounds[stratum], count - stratum
        goal = mass_from[start] / runs_left
        end, mass = start + 1, weights[start]
        while end <= size - runs_left and mass + weights[end] / 2 <= goal:
            mass += weights[end]
            end += 1
        bounds[stratum + 1] = end
    bounds[count] = size


def build_alias_tables(weights: NDArray[np.float64], bounds: Ints) -> tuple[Ints, Ints]:
    """Walker's alias table for each run of falling `weights`: thresholds, and alias positions.

    Every slot holds an equal share of its run's mass. A light class fills its own slot as far as
    it can, and a heavy class tops it up. Once that leaves the heavy class light, the next heavy
    class tops up its slot in turn.
    """
    thresholds = np.full(len(weights), RANDOM_RANGE, np.int64)
    aliases = np.arange(len(weights))
    _fill_slots(weights, bounds, thresholds, aliases)
    return thresholds, aliases


@exact
def _fill_slots(
    weights: NDArray[np.float64], bounds: Ints, thresholds: Ints, aliases: Ints
) -> None:
    for stratum in range(len(bounds) - 1):
        heavy, light = bounds[stratum], bounds[stratum + 1] - 1
        mass = 0.0
        for slot in range(heavy, light + 1):  # `sum` would make loading this import SciPy
            mass += weights[slot]
        scale = (light - heavy + 1) / mass
        spare = weights[heavy] * scale
        while heavy < light:
            if spare >= 1:
                share = min(weights[light] * scale, 1.0)
                thresholds[light], aliases[light] = share * RANDOM_RANGE, heavy
                spare -= 1 - share
                light -= 1
            else:
                thresholds[heavy], aliases[heavy] = spare * RANDOM_RANGE, heavy + 1
                heavy += 1
                spare = weights[heavy] * scale - (1 - spare)
