"""Beam pruning: drop the hypotheses that have fallen too far behind to win."""

import numpy as np
from numpy.typing import NDArray

from fewmax.lm.scoring.lines import Floats, Rows
from fewmax.text.vocabulary import Ids

# Lines of different lengths reach a shared ending at different steps, so each line is also
# compared at its two previous tokens.
LAGS = np.arange(3)[:, None]


class Beam:
    """Compares the lines of an utterance that have the same tokens left.

    A line is dropped if, after the first of those tokens, it is more than `width` behind. It could
    have won only if the rest were that much likelier after it than after its rival.

    Attributes:
        is_dropped: for each line.
    """

    def __init__(
        self, ids: Ids, bounds: Rows, utterances: Rows, offsets: NDArray[np.float64], width: float
    ) -> None:
        """Each line has an utterance's index, and an offset: the rest of its total, in nats."""
        self.is_dropped = np.zeros(len(offsets), bool)
        self._bounds, self._utterances, self._width = bounds, utterances, width
        self._totals, self._left = offsets.copy(), np.bincount(utterances)
        self._endings = _number_endings(ids, bounds, utterances)
        self._so_far, self._best = np.empty(len(ids)), np.full(len(ids), -np.inf)
        self._leaders = np.zeros(len(ids), np.intp)  # the line with each ending's best total

    def undecided(self, lines: Rows, places: Rows, scores: Floats) -> NDArray[np.bool_]:
        """Take the `scores` of the ids after `places`, and say which lines are worth going on."""
        self._totals[lines] += scores
        totals, endings = self._totals[lines], self._endings[places]
        self._so_far[places] = totals
        np.maximum.at(self._best, endings, totals)
        is_best = totals == self._best[endings]
        self._leaders[endings[is_best]] = lines[is_best]
        recent = np.maximum(places - LAGS, self._bounds[lines])
        endings = self._endings[recent]
        trails = self._best[endings] - self._so_far[recent] > self._width
        trails &= places + 1 < self._bounds[lines + 1]  # a whole line keeps its score
        # Only a leader that stays counts. Two lines can trail each other, at different tokens,
        # and dropping both would leave the utterance to a third, however poor.
        self.is_dropped[lines] = trails.any(0)
        is_behind = (trails & ~self.is_dropped[self._leaders[endings]]).any(0)
        self.is_dropped[lines] = is_behind
        utterances = self._utterances[lines]
        self._left -= np.bincount(utterances[is_behind], minlength=len(self._left))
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
