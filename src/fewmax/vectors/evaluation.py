"""Score vectors on rated pairs and on analogies. Case is ignored, as in published figures."""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from fewmax.vectors import search
from fewmax.vectors.questions.reading import Analogies, Pairs
from fewmax.vectors.results import AnalogyEvaluation, PairEvaluation
from fewmax.vectors.spellings import fold

if TYPE_CHECKING:
    from fewmax.vectors.model import Vectors


def evaluate(
    model: "Vectors", questions: Pairs | Analogies, count: int, subwords: bool
) -> PairEvaluation | AnalogyEvaluation:
    """The known words are the first `count`."""
    asked = [[fold(word) for word in row] for row in questions.words]
    # Of words that differ only in case, the first in the file stands for all.
    cases: dict[str, list[int]] = {word: [] for row in asked for word in row}
    for index, word in enumerate(map(fold, model.words[:count])):
        if word in cases:
            cases[word].append(index)
    is_covered = np.array([all(cases[word] for word in row) for row in asked])
    if isinstance(questions, Pairs):
        is_covered |= subwords and bool(model.ngrams)
        # Not `fold` for an unseen word: it respells ß and ς, which would change its n-grams.
        words = [
            model.words[rows[0]] if (rows := cases[fold(word)]) else normalize("NFC", word).lower()
            for row in compress(questions.words, is_covered)
            for word in row
        ]
        units = search.unit(model[words])
        cosines = (units[::2] * units[1::2]).sum(axis=1)
        spearman = _spearman(cosines, np.array(questions.ratings)[is_covered])
        return PairEvaluation(spearman=spearman, covered=int(is_covered.sum()), total=len(asked))
    is_right = np.zeros(len(asked), bool)
    covered = [[cases[word] for word in row] for row in compress(asked, is_covered)]
    is_right[is_covered] = _are_right(model, covered, count)
    return _accuracies(questions, is_right, is_covered)


def _spearman(*samples: NDArray[np.floating]) -> float | None:
    ranks = []
    for sample in samples:
        _, places, ties = np.unique(sample, return_inverse=True, return_counts=True)
        if len(ties) < 2:
            return None
        ranks.append((ties.cumsum() - ties / 2)[places])
    return float(np.corrcoef(ranks)[0, 1])


def _are_right(model: "Vectors", questions: list[list[list[int]]], count: int) -> list[bool]:
    """Each of a question's four words is given as its rows, in every case."""
    given = np.array([[rows[0] for rows in each[:3]] for each in questions], np.intp)
    ids, places = np.unique(given, return_inverse=True)
    units, (a, b, c) = search.unit(model._rows(ids)), places.reshape(-1, 3).T
    left_out = [[row for rows in each[:3] for row in rows] for each in questions]
    found = model._nearest(units[b] - units[a] + units[c], left_out, 1, count)
    return [
        bool(best) and best[0][0] in each[3] for best, each in zip(found, questions, strict=True)
    ]


def _accuracies(
    analogies: Analogies, is_right: NDArray[np.bool_], is_covered: NDArray[np.bool_]
) -> AnalogyEvaluation:
    def score(rows: Sequence[int], sections: dict[str, AnalogyEvaluation]) -> AnalogyEvaluation:
        right, covered = int(is_right.take(rows).sum()), int(is_covered.take(rows).sum())
        accuracy = right / covered if covered else None
        return AnalogyEvaluation(
            accuracy=accuracy, covered=covered, total=len(rows), sections=sections
        )

    sections = {name: score(rows, {}) for name, rows in analogies.sections.items()}
    return score(range(len(is_right)), sections)
