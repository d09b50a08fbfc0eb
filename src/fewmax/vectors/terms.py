"""The terms of a query, in any of the forms that gensim takes: words, vectors and weights."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fewmax._app.arrays import all_finite
from fewmax._errors import InputError
from fewmax.vectors.search import Floats

Word = str | int
Terms = Word | ArrayLike | Iterable[Word | ArrayLike]


def weighted(positive: Terms | None, negative: Terms | None) -> list[tuple[Any, float]]:
    """Each word or vector, with its signed weight."""
    terms = []
    for sign, side in ((1, positive), (-1, negative)):
        for term in _listed(side):
            key, weight = term if _is_weighted(term) else (term, 1)
            terms.append((key, sign * float(weight)))
    if not terms:
        raise InputError("give at least one word or vector")
    return terms


def as_vector(given: Any, dim: int) -> Floats:
    vector = np.asarray(given)
    if vector.shape == (dim,) and vector.dtype.kind in "iuf":
        with np.errstate(over="ignore"):
            if all_finite(vector := vector.astype(np.float32)):
                return vector
    raise InputError(
        f"give one word, or a vector of {dim} finite numbers, such as "
        f"`model[words].mean(0)`; got {given!r:.60}"
    )


def _is_weighted(term: Any) -> bool:
    is_pair = isinstance(term, tuple) and len(term) == 2
    return is_pair and isinstance(term[0], str | np.ndarray) and isinstance(term[1], Real)


def _listed(terms: Any) -> list[Any]:
    """Whole numbers are words, so only fractions make a flat list one vector."""
    if terms is None:
        return []
    if isinstance(terms, str) or not isinstance(terms, Iterable):
        return [terms]
    if isinstance(terms, np.ndarray) and terms.ndim == 1 and terms.dtype.kind == "f":
        return [terms]
    items = list(terms)
    return [terms] if any(isinstance(item, float | np.floating) for item in items) else items
