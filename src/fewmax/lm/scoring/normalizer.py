"""log Z of a language model on a CPU, without torch."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from fewmax.lm.scoring.lines import Floats

if TYPE_CHECKING:
    from fewmax.lm.scoring.log_sums import LogSums

# After these, a word's score is its row times the hidden vector, plus its bias.
LINEAR_LOSSES = ("nce", "sampled-softmax", "softmax")
MAX_EXACT_WORDS = 2048  # up to here, the float32 sum costs little beside the network
ROWS_AT_ONCE, MIN_ROWS_FOR_A_THREAD = 256, 48


class Normalizer:
    """It sums a large vocabulary in 8-bit integers, with the likeliest words in float32."""

    def __init__(self, weight: Floats, bias: Floats) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, hidden: Floats, threads: int) -> Floats:
        """log Z for each row of `hidden`."""
        if len(self._bias) <= MAX_EXACT_WORDS:
            parts = np.array_split(hidden, 1 + len(hidden) // ROWS_AT_ONCE)
            return np.concatenate(list(map(self._exact, parts)))
        if (threads := min(threads, len(hidden) // MIN_ROWS_FOR_A_THREAD)) <= 1:
            return self._log_sums(hidden)
        with ThreadPoolExecutor(threads) as pool:
            sums = pool.map(self._log_sums, np.array_split(hidden, threads))
            return np.concatenate(list(sums))

    def _exact(self, hidden: Floats) -> Floats:
        scores = hidden @ self._weight.T + self._bias
        highest = scores.max(1)
        scores -= highest[:, None]
        return highest + np.log(np.exp(scores, out=scores).sum(1))

    @functools.cached_property
    def _log_sums(self) -> "LogSums":
        from fewmax.lm.scoring.log_sums import LogSums  # it imports Numba

        return LogSums(self._weight, self._bias)
