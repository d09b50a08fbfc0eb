"""log Z of a language model on a CPU, without torch."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# After these, a word's score is its row times the hidden vector, plus its bias.
PLAIN_LOSSES = ("nce", "sampled-softmax", "softmax")
SCORES_AT_ONCE = 1 << 22


class Normalizer:
    def __init__(self, weight: Floats, bias: Floats) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, hidden: Floats) -> Floats:
        """log Z for each row of `hidden`."""
        log_z, rows = np.empty(len(hidden), np.float32), max(1, SCORES_AT_ONCE // len(self._bias))
        for first in range(0, len(hidden), rows):
            scores = hidden[first : first + rows] @ self._weight.T + self._bias
            log_z[first : first + rows] = _log_sum_exp(scores)
        return log_z


def _log_sum_exp(scores: Floats) -> Floats:
    highest = scores.max(1)
    scores -= highest[:, None]
    return highest + np.log(np.exp(scores, out=scores).sum(1))
