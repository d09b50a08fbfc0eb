"""Score vectors on rated pairs and on analogies. Case is ignored, as in published figures."""

from collections.abc import Sequence
from itertools import compress
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from fewmax.vectors.evaluation.questions import Analogies, Pairs
from fewmax.vectors.results import AnalogyEvaluation, PairEvaluation
from fewmax.vectors.search import unit
from fewmax.vectors.spellings import fold
from fewmax.vectors.store import Store


def score_pairs(store: Store, pairs: Pairs, count: int, subwords: bool) -> PairEvaluation:
    """The first `count` words are known. With `subwords`, a model that has them covers the rest."""
    rows = _rows_in_any_case(store, pairs.words, count)
    has_vectors = subwords and bool(store.subwords)
    is_covered = np.array([has_vectors or all(map(rows.get, pair)) for pair in pairs.words])
    # An unseen word is not folded: that respells ß and ς, which would change its n-grams.
    words = [
        store.words[rows[word][0]] if rows[word] else normalize("NFC", word).lower()
        for pair in compress(pairs.words, is_covered)
        for word in pair
    ]
    units = unit(store.look_up(words))
    cosines = (units[::2] * units[1::2]).sum(axis=1)
    spearman = _spearman(cosines, np.array(pairs.ratings)[is_covered])
    return PairEvaluation(spearman=spearman, covered=int(is_covered.sum()), total=len(is_covered))


def score_analogies(store: Store, analogies: Analogies, count: int) -> AnalogyEvaluation:
    """The first `count` words are known, and the answers are sought among them."""
    rows = _rows_in_any_case(store, analogies.words, count)
    is_covered = np.array([all(map(rows.get, question)) for question in analogies.words])
    covered = list(compress(analogies.words, is_covered))
    given = np.array([[rows[word][0] for word in question[:3]] for question in covered], np.intp)
    ids, places = np.unique(given, return_inverse=True)
    units, (a, b, c) = unit(store.rows(ids)), places.reshape(-1, 3).T
    left_out = [[row for word in question[:3] for row in rows[word]] for question in covered]
    answers = store.nearest(units[b] - units[a] + units[c], left_out, 1, count)
    is_right = np.zeros(len(is_covered), bool)
    is_right[is_covered] = [
        any(row in rows[question[3]] for row, _ in answer)
        for answer, question in zip(answers, covered, strict=True)
    ]

    def score(part: Sequence[int], sections: dict[str, AnalogyEvaluation]) -> AnalogyEvaluation:
        right, covered = int(is_right.take(part).sum()), int(is_covered.take(part).sum())
        accuracy = right / covered if covered else None
        return AnalogyEvaluation(
            accuracy=accuracy, covered=covered, total=len(part), sections=sections
        )

    sections = {name: score(part, {}) for name, part in analogies.sections.items()}
    return score(range(len(is_right)), sections)


def _rows_in_any_case(store: Store, questions: list[list[str]], count: int) -> dict[str, list[int]]:
    """For each word of the questions, the rows of its spellings. The first stands for them all."""
    folded = {word: fold(word) for question in questions for word in question}
    rows: dict[str, list[int]] = {word: [] for word in folded.values()}
    for row, word in enumerate(map(fold, store.words[:count])):
        if word in rows:
            rows[word].append(row)
    return {word: rows[key] for word, key in folded.items()}


def _spearman(*samples: NDArray[np.floating]) -> float | None:
    ranks = []
    for sample in samples:
        _, places, ties = np.unique(sample, return_inverse=True, return_counts=True)
        if len(ties) < 2:
            return None
        ranks.append((ties.cumsum() - ties / 2)[places])
    return float(np.corrcoef(ranks)[0, 1])
