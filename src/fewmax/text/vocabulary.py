"""Tokens and their ids."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewmax.text.tokenizers import UNKNOWN

Ids = NDArray[np.int32]

# No tokenizer can produce this, so no word of a text is ever taken for it.
END_OF_LINE = "\n"


def by_falling_count(
    tokens: Sequence[str], counts: ArrayLike, chosen: ArrayLike
) -> NDArray[np.intp]:
    """Sort `chosen` positions. Ties go by spelling, so ids never depend on the order of reading."""
    spelled = np.array(sorted(np.asarray(chosen).tolist(), key=tokens.__getitem__), np.intp)
    return spelled[np.argsort(-np.asarray(counts)[spelled], kind="stable")]


class Vocabulary:
    """Tokens in the order of their ids, with their counts in the training text.

    It always has END_OF_LINE and UNKNOWN.
    """

    def __init__(self, tokens: Sequence[str], counts: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.counts = list(counts)
        self._ids = {token: index for index, token in enumerate(self.tokens)}
        self.end_id = self._ids[END_OF_LINE]
        self.unknown_id = self._ids[UNKNOWN]

    @classmethod
    def from_counts(cls, counts: dict[str, int], min_count: int) -> "Vocabulary":
        """Ids by falling count, then by spelling. Rarer tokens count towards UNKNOWN."""
        kept = {END_OF_LINE: 0, UNKNOWN: 0}
        for token, count in counts.items():
            key = token if count >= min_count or token == END_OF_LINE else UNKNOWN
            kept[key] = kept.get(key, 0) + count
        found = list(kept)
        tokens = [found[i] for i in by_falling_count(found, [*kept.values()], range(len(found)))]
        return cls(tokens, [kept[token] for token in tokens])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Iterable[str]) -> Ids:
        find, unknown = self._ids.get, self.unknown_id
        return np.array([find(token, unknown) for token in tokens], np.int32)
