"""Subword training at little more than the cost of whole words.

fastText reads and writes some twenty rows for each pair of words. Here word2vec's kernel trains one
vector for each word, and a few times an epoch a sweep brings the rows up to date:

1. In random order, each word that has changed adds its change to its rows, as fastText would have.
2. Every word's vector is made anew from its rows, which gives it the other words' changes.

That alone would diverge: a thousand words in "-ing" each make up for the same error, and their
row gets all thousand corrections. Had a word seen the shift e that others gave it, its own
gradients would have undone a part of that. So it adds its change less

    min(1, uses · rate · H) · e

where H is the loss's curvature for one use, which is proportional to E[y yᵀ] over output vectors y.
One eigenvalue of that is far above the rest, so H is taken as that one along its direction, and as
the second across it. For a frequent word the factor is 1, and the step is Kaczmarz's projection.
A word whose factor is far below 1 is far from converged, so its own change counts up to twice.

Sweeps run on the CPU's cores, Hogwild-style, whichever device trains the words.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import aligned_zeros
from fewmax.vectors.search import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.subwords.sharing import Sharing
from fewmax.vectors.training.corpus import Corpus
from fewmax.vectors.training.cpu import subwords

# A sweep costs about as much as training on six tokens for each word of the vocabulary.
TOKENS_PER_WORD, MIN_TOKENS, MIN_SWEEPS = 16, 1 << 19, 40
# Σ σ′ over a target and its negatives is about twice this. Half of it is enough for stability,
# and lets more of what a word has learned reach its relatives.
CURVATURE = 0.3
SAMPLED_OUTPUTS, POWER_ITERATIONS = 512, 12
WORDS_AT_ONCE = 1 << 12


class Sweeper:
    """Keeps `table`, the rows, in step with `vectors`, which has a padded row for each word.

    An epoch has `count` sweeps. Each needs the output vectors of the words `sample`.
    """

    def __init__(
        self, sharing: Sharing, corpus: Corpus, settings: Settings, vectors: Floats, threads: int
    ) -> None:
        self.table = aligned_zeros(len(sharing.members), vectors.shape[1])
        self._model = subwords.Model(
            table=self.table,
            vectors=vectors,
            before=aligned_zeros(*vectors.shape),
            starts=sharing.starts,
            rows=sharing.rows,
            shares=sharing.shares,
            steps=sharing.steps,
        )
        self._parts = list(pairwise([*range(0, len(vectors), WORDS_AT_ONCE), len(vectors)]))
        kept = corpus.kept_counts(settings)
        wanted = int(kept.sum() // max(TOKENS_PER_WORD * len(kept), MIN_TOKENS))
        self.count = max(wanted, math.ceil(MIN_SWEEPS / settings.epochs))
        overlap = sharing.largest_overlap()
        # Words that are nearly all alike, such as ids, have less room for overshooting.
        self._curvature = CURVATURE * corpus.context_size(settings.window) * max(1, 5 * overlap)
        self._uses = kept / self.count
        self._uses /= -np.expm1(-self._uses)  # the mean among periods that use the word at all
        chances = (kept / kept.sum() + 2 * corpus.noise_probabilities(settings)) / 3
        self.sample = chances.cumsum().searchsorted(
            (np.arange(SAMPLED_OUTPUTS) + 0.5) / SAMPLED_OUTPUTS
        )
        # Words that are swept at once cannot see each other's shifts, which must sum to under 1.
        self._concurrency = min(threads, max(1, int(1 / overlap)))
        self._pool = ThreadPoolExecutor(threads)  # its threads end when it is collected

    def sweep(self, outputs: Floats, rate: float, key: int, number: int) -> None:
        order = np.random.default_rng([key, number]).permutation(len(self._uses))
        self.spread(order, *self.overlaps(outputs, rate))

    def spread(self, order: NDArray[np.int64], overlaps: Floats, direction: Floats) -> None:
        """Add the words' changes to their rows, and then make the vectors anew."""
        is_changed = np.empty(len(order), bool)

        def find(part: tuple[int, int]) -> None:
            subwords.find_changed(self._model, *part, is_changed)

        def run(words: NDArray[np.int64]) -> None:
            subwords.spread(self._model, words, overlaps, direction, np.empty_like(direction))

        list(self._pool.map(find, self._parts))
        list(self._pool.map(run, np.array_split(order[is_changed[order]], self._concurrency)))
        self.compose()

    def compose(self) -> None:
        list(self._pool.map(lambda part: subwords.compose(self._model, *part), self._parts))

    def overlaps(self, outputs: Floats, rate: float) -> tuple[Floats, Floats]:
        """Each word's factors of e, along a direction and across it, and that direction."""
        with np.errstate(all="ignore"):  # divergence is reported from the loss
            first, direction = _top_eigenpair(outputs)
            along = np.einsum("ij,j->i", outputs, direction)
            second, _ = _top_eigenpair(outputs - along[:, None] * direction)
            curvatures = self._curvature * rate * np.array([first, second])
            return np.minimum(1, self._uses[:, None] * curvatures).astype(np.float32), direction


def _top_eigenpair(rows: Floats) -> tuple[float, Floats]:
    """Power iteration on the rows' second moment. BLAS's threads would spin beside ours."""
    vector: Floats = np.random.default_rng(0).standard_normal(len(rows[0]), dtype=np.float32)
    for _ in range(POWER_ITERATIONS):
        vector = np.einsum("i,ij->j", np.einsum("ij,j->i", rows, vector), rows) / len(rows)
        value = math.hypot(*vector.tolist())
        vector /= max(value, 1e-30)
    return value, vector
