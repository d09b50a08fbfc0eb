"""Build a fixed sampler's strata and alias tables. At 100M classes each copy of them counts."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fewmax._kernels.cpu.alias import RANDOM_RANGE, fill_slots, split_into_strata
from fewmax._kernels.reference.backend import AliasTables
from fewmax.samplers.base import NEVER_DRAWN

PIECE = 1 << 20  # classes, for what needs a temporary

Doubles = NDArray[np.float64]
Classes = NDArray[np.int32]
Bounds = NDArray[np.int64]
Flags = NDArray[np.bool_]


def stratify(
    weights: Doubles, ranking: NDArray[np.floating], count: int, retired: Flags | None = None
) -> tuple[Classes, Bounds, Doubles]:
    """The live classes by falling `ranking`, and each stratum's start among them and its mass."""
    order = _by_falling(ranking, retired)
    ranked = weights[order]
    bounds = split_into_strata(ranked, min(count, len(order)))
    return order, bounds, np.add.reduceat(ranked, bounds[:-1])


def _by_falling(ranking: NDArray[np.floating], retired: Flags | None) -> Classes:
    # Sampled softmax never contrasts two classes of one stratum. Neighbouring ids are often
    # each other's hard negatives, so ties are broken by a fixed shuffle and not by id.
    shuffled = np.arange(len(ranking), dtype=np.int32)
    np.random.RandomState(0).shuffle(shuffled)
    if retired is not None:
        shuffled = shuffled[~retired[shuffled]]
    if ranking.min() == ranking.max():
        return shuffled
    keys = ranking[shuffled]
    places = np.argsort(np.negative(keys, out=keys), kind="stable")
    del keys
    return shuffled[places]


def alias_tables(weights: Doubles, order: Classes, bounds: Bounds, k: int) -> AliasTables:
    """For k draws, in equal numbers from each stratum. `weights` and `order` are overwritten."""
    size, ranked = len(weights), weights[: len(order)]
    ranked[:] = weights[order]
    _sort_within(ranked, order, bounds)
    masses = np.add.reduceat(ranked, bounds[:-1])
    strata, log_q = np.zeros(size, np.int32), np.full(size, NEVER_DRAWN, np.float32)
    for start in range(0, len(order), PIECE):
        ids, piece = order[start : start + PIECE], ranked[start : start + PIECE]
        strata[ids] = places = bounds.searchsorted(start + np.arange(len(ids)), "right") - 1
        log_q[ids] = np.log(piece / masses[places]) + math.log(k / len(masses))
    if (ranked[bounds[:-1]] == ranked[bounds[1:] - 1]).all():  # no slot needs an alias
        classes, thresholds = order[:, None], np.array([RANDOM_RANGE])
    else:
        classes, thresholds = np.stack([order, order], 1), np.full(len(order), RANDOM_RANGE)
        fill_slots(ranked, bounds, thresholds, order, classes[:, 1])
    return AliasTables(
        slot_classes=torch.from_numpy(classes),
        slot_thresholds=torch.from_numpy(thresholds),
        stratum_bounds=torch.from_numpy(bounds),
        class_log_q=torch.from_numpy(log_q),
        class_strata=torch.from_numpy(strata),
    )


def _sort_within(ranked: Doubles, order: Classes, bounds: Bounds) -> None:
    """Make the weights fall within each stratum."""
    rises = ranked[:-1] < ranked[1:]
    rises[bounds[1:-1] - 1] = False
    for stratum in np.flatnonzero(np.logical_or.reduceat(np.append(rises, False), bounds[:-1])):
        span = slice(bounds[stratum], bounds[stratum + 1])
        places = np.argsort(-ranked[span], kind="stable")
        ranked[span], order[span] = ranked[span][places], order[span][places]
