"""Choose each utterance's best hypothesis, and tune the two numbers that decide it."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The first grid is wide, since first passes score on very different scales.
WEIGHTS = (0.0, *np.geomspace(0.01, 30, 21).tolist())
PENALTIES_FOR_A_WEIGHT_OF_1 = sorted(np.arange(-10.0, 6.5).tolist(), key=abs)
REFINEMENTS, STEPS = (0.1, 0.025), (0, -1, 1, -2, 2, -3, 3, -4, 4)
MAX_AGREEMENT = 1 / 3  # a short list can agree by chance


@dataclass(frozen=True, kw_only=True)
class Hypotheses:
    """Each hypothesis's two scores and its length. `starts` has each utterance's first index."""

    first_pass: Floats
    model: Floats
    words: Floats
    starts: NDArray[np.intp]

    def best(self, weight: float, penalty: float) -> NDArray[np.intp]:
        """The highest first pass + weight × model − penalty × words. A tie goes to the first."""
        totals = self.first_pass + weight * self.model - penalty * self.words
        highest = np.maximum.reduceat(totals, self.starts)
        winners = np.flatnonzero(totals == highest.repeat(np.diff(self.starts, append=len(totals))))
        return winners[winners.searchsorted(self.starts)]


def tune(
    hypotheses: Hypotheses, errors: Floats, weight: float | None, penalty: float | None
) -> tuple[float, float]:
    """The weight and penalty with the fewest errors, where not given. They are rounded to print."""

    def fewest(pairs: list[tuple[float, float]]) -> tuple[float, float]:
        allowed = dict.fromkeys(
            (_round(w) if weight is None else weight, _round(p) if penalty is None else penalty)
            for w, p in pairs
        )
        return min(allowed, key=lambda pair: errors[hypotheses.best(*pair)].sum())

    scales = [weight] if weight else WEIGHTS
    w, p = fewest([(w, w * p) for w, p in product(scales, PENALTIES_FOR_A_WEIGHT_OF_1)])
    for size in REFINEMENTS:
        # The model charges for each word too, so the penalty moves with the weight.
        factors = [1 + size * step * (weight is None) for step in STEPS]
        w, p = fewest([(w * f, p * f + 3 * size * w * step) for f, step in product(factors, STEPS)])
    return w, p


def cautious_weight(hypotheses: Hypotheses) -> float:
    """A weight for when there are no references: 0 for a model that tells nothing about the list.

    Each hypothesis is compared with its utterance's first. The model's differences are brought to
    the first pass's scale, and count for as much as the two agree on their signs beyond chance.
    """
    starts = hypotheses.starts
    firsts = starts.repeat(np.diff(starts, append=len(hypotheses.model)))
    gaps = np.stack([row - row[firsts] for row in (hypotheses.first_pass, hypotheses.model)])
    if not (gaps := gaps[:, gaps.all(0)]).size:
        return 0.0
    first_pass_scale, model_scale = np.median(np.abs(gaps), 1)
    agreement = np.clip(np.sign(gaps).prod(0).mean(), 0, MAX_AGREEMENT)
    return _round(agreement * first_pass_scale / model_scale)


def _round(value: float) -> float:
    return float(f"{value:.3g}") + 0.0
