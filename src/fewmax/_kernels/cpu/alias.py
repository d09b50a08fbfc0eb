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
    mass_from, bounds = np.empty_like(weights), np.zeros(count + 1, np.int64)
    weights[::-1].cumsum(out=mass_from[::-1])
    _find_bounds(weights, mass_from, bounds)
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
    """The thresholds and the aliases' positions, from `fill_slots`."""
    thresholds = np.full(len(weights), RANDOM_RANGE, np.int64)
    positions = np.arange(len(weights), dtype=np.int32)
    aliases = np.stack([positions, positions], 1)[:, 1]  # strided, to share the samplers' build
    fill_slots(weights, bounds, thresholds, positions, aliases)
    return thresholds, aliases.astype(np.int64)


@exact
def fill_slots(
    weights: NDArray[np.float64],
    bounds: Ints,
    thresholds: Ints,
    classes: NDArray[np.int32],
    aliases: NDArray[np.int32],
) -> None:
    """Walker's alias table for each run of falling `weights`. A full slot is left as it is.

    Every slot holds an equal share of its run's mass. A light class fills its own slot as far as
    it can, and a heavy class tops it up. Once that leaves the heavy class light, the next heavy
    class tops up its slot in turn.
    """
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
                thresholds[light], aliases[light] = share * RANDOM_RANGE, classes[heavy]
                spare -= 1 - share
                light -= 1
            else:
                thresholds[heavy], aliases[heavy] = spare * RANDOM_RANGE, classes[heavy + 1]
                heavy += 1
                spare = weights[heavy] * scale - (1 - spare)
