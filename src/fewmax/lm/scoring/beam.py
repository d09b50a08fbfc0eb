"""Give up the hypotheses that have fallen too far behind to win."""

import numpy as np
from numpy.typing import NDArray

from fewmax.lm.scoring.lines import Rows
from fewmax.text.vocabulary import Ids

# Hypotheses of other lengths reach the same ending at other times, so a line looks back too.
LAGS = np.arange(3)[:, None]


class Beam:
    """Lines race within their utterance, and only against those with the same tokens left.

    A line is dropped if, after the first of those tokens, it is more than `width` behind. It could
    have won only if the rest were that much likelier after it than after its rival.

    Attributes:
        is_dropped: for each line.
    """

    def __init__(
        self, ids: Ids, bounds: Rows, utterances: Rows, leads: NDArray[np.float64], width: float
    ) -> None:
        """`utterances` numbers each line's. `leads` is the rest of its total, in the same unit."""
        self.is_dropped = np.zeros(len(leads), bool)
        self._bounds, self._utterances, self._width = bounds, utterances, width
        self._totals, self._left = leads.copy(), np.bincount(utterances)
        self._endings = _number_endings(ids, bounds, utterances)
        self._so_far, self._best = np.empty(len(ids)), np.full(len(ids), -np.inf)

    def undecided(
        self, lines: Rows, places: Rows, scores: NDArray[np.float32]
    ) -> NDArray[np.bool_]:
        """Take the `scores` of the ids after `places`, and say which lines are worth going on."""
        self._totals[lines] += scores
        self._so_far[places] = self._totals[lines]
        np.maximum.at(self._best, self._endings[places], self._totals[lines])
        recent = np.maximum(places - LAGS, self._bounds[lines])
        is_behind = (self._best[self._endings[recent]] - self._so_far[recent]).max(0) > self._width
        is_behind &= places + 1 < self._bounds[lines + 1]  # a whole line keeps its score
        utterances = self._utterances[lines]
        losses = np.bincount(utterances[is_behind], minlength=len(self._left))
        losses[losses == self._left] = 0  # each is behind another, at different tokens
        is_behind &= losses[utterances] > 0
        self._left -= losses
        self.is_dropped[lines[is_behind]] = True
        return ~is_behind & (self._left[utterances] > 1)


def _number_endings(ids: Ids, bounds: Rows, utterances: Rows) -> Rows:
    """For each place, a number that is equal where an utterance's lines go on alike to the end."""
    endings, size, used = np.empty(len(ids) - 1, np.intp), int(ids.max()) + 1, 0
    places, starts, numbers = bounds[1:] - 1, bounds[:-1], utterances
    while len(places):
        distinct, numbers = np.unique(numbers * size + ids[places + 1], return_inverse=True)
        endings[places], used = used + numbers, used + len(distinct)
        goes_on = places > starts
        places, starts, numbers = places[goes_on] - 1, starts[goes_on], numbers[goes_on]
    return endings
