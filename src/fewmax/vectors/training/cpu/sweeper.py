"""Run the sweeps of subword training on the CPU's cores, Hogwild-style."""

from concurrent.futures import Executor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import aligned_zeros
from fewmax.vectors.search import Floats
from fewmax.vectors.subwords.sharing import Sharing
from fewmax.vectors.training.cpu import subwords

WORDS_AT_ONCE = 1 << 12


class CpuSweeper:
    """Keeps `table`, the rows, in step with `vectors`, which has a padded row for each word."""

    def __init__(self, sharing: Sharing, vectors: Floats) -> None:
        self.table = aligned_zeros(len(sharing.members), vectors.shape[1])
        self._model = subwords.Model(
            table=self.table, vectors=vectors, before=aligned_zeros(*vectors.shape), **sharing.csr()
        )
        self._parts = list(pairwise([*range(0, len(vectors), WORDS_AT_ONCE), len(vectors)]))

    def compose(self, pool: Executor) -> None:
        list(pool.map(lambda part: subwords.compose(self._model, *part), self._parts))

    def spread(
        self,
        pool: Executor,
        order: NDArray[np.int64],
        overlaps: Floats,
        direction: Floats,
        threads: int,
    ) -> None:
        """Add the words' changes to their rows. The vectors are invalid until `compose`."""
        is_changed = np.empty(len(order), bool)

        def find(part: tuple[int, int]) -> None:
            subwords.find_changed(self._model, *part, is_changed)

        def run(words: NDArray[np.int64]) -> None:
            subwords.spread(self._model, words, overlaps, direction, np.empty_like(direction))

        list(pool.map(find, self._parts))
        list(pool.map(run, np.array_split(order[is_changed[order]], threads)))
