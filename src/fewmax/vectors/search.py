"""Exact nearest neighbours by cosine, a block of rows at a time."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fewmax._app.activity import tracked

Floats = NDArray[np.float32]

QUERIES_AT_ONCE, ROWS_AT_ONCE = 512, 1 << 13


class Table(Protocol):
    """An array of vectors, or an object that makes its rows as they are asked for."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, ids: slice | NDArray[np.intp], /) -> Floats: ...


def blocks(count: int) -> list[slice]:
    starts = range(0, count, ROWS_AT_ONCE)
    return [slice(start, min(start + ROWS_AT_ONCE, count)) for start in starts]


def inverse_lengths(rows: Floats) -> Floats:
    """0 for a row of zeros, so that its cosines are 0."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return (1 / np.where(lengths > 1e-30, lengths, np.inf)).astype(np.float32)


def unit(rows: Floats) -> Floats:
    return rows * inverse_lengths(rows)[:, None]


def nearest(
    table: Table, scales: Floats, queries: Floats, left_out: Sequence[Sequence[int]], top: int
) -> list[list[tuple[int, float]]]:
    """Each query's best rows and cosines, among the rows whose `inverse_lengths` are `scales`."""
    found = []
    for start in tracked("searching", range(0, len(queries), QUERIES_AT_ONCE)):
        part = slice(start, start + QUERIES_AT_ONCE)
        enough = min(top + max(map(len, left_out[part])), len(scales))
        ids, cosines = _best(table, scales, unit(queries[part]), enough)
        for excluded, *best in zip(left_out[part], ids.tolist(), cosines.tolist(), strict=True):
            found.append(
                [pair for pair in zip(*best, strict=True) if pair[0] not in excluded][:top]
            )
    return found


def _best(
    table: Table, scales: Floats, queries: Floats, top: int
) -> tuple[NDArray[np.intp], Floats]:
    """The best rows and their cosines, each (queries, top). Ties go to the earlier row."""
    numbers = np.arange(len(queries))
    ids, best = np.empty((len(queries), 0), np.intp), np.empty((len(queries), 0), np.float32)
    for block in blocks(len(scales)):
        cosines = queries @ table[block].T
        cosines *= scales[block]
        if best.shape[1] == top:
            is_candidate = cosines > best[:, -1:]
        else:
            place = -min(top, cosines.shape[1])
            floors = np.partition(cosines, place)[:, place, None]
            is_candidate = ~(cosines < floors)  # true of NaN, which an overflow can give
        # Merge the candidates with the best so far: sort by query, then by falling cosine.
        owners, columns = np.divmod(np.flatnonzero(is_candidate), cosines.shape[1])
        values = np.append(best, cosines[owners, columns])
        owners = np.append(numbers.repeat(best.shape[1]), owners)
        order = np.lexsort((-values, owners))
        kept = order[owners[order].searchsorted(numbers)[:, None] + np.arange(min(top, block.stop))]
        ids, best = np.append(ids, columns + block.start)[kept], values[kept]
    return ids, best
