"""A shortlist's exact scores, and its best classes.

faiss leaves the caches cold, so a dozen calls of NumPy or torch would take as long as its search.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._core.tables import Table
from fewmax._kernels.cpu.ids import count_below
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, serial
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.cpu.vector import dot, prefetch_row
from fewmax._kernels.ragged import EXAMPLE_BITS
from fewmax._kernels.reference.scores import paired_scores, without_autocast

Values = NDArray[Any]  # scores: float32, or float64 for such a head
Flags = NDArray[np.bool_]
KERNEL_TYPES = (torch.float32, torch.bfloat16)
NO_FLAGS = np.empty((0, 0), np.bool_)


def take(table: Tensor, ids: Ints) -> NDArray[Any]:
    """`table[ids]` on the host, with bfloat16 as its bits."""
    if table.is_cpu and table.is_contiguous():
        return array(table).take(ids, 0)
    return array(table.detach()[torch.from_numpy(ids).to(table.device)])


def scored(flat: Tensor, augmented: Floats, table: Table, offsets: Values, ids: Ints) -> Values:
    """The scores of `ids`, (N, M), before the link. `augmented` starts with `flat`, on the host."""
    weight = table.weight
    is_plain = table.transform is None and weight.is_cpu and weight.is_contiguous()
    if is_plain and weight.dtype in KERNEL_TYPES and flat.dtype != torch.float64:
        scores = np.empty(ids.shape, np.float32)
        _score_rows(augmented, array(weight), offsets, ids, scores)
        return scores
    places, bias = (torch.from_numpy(part).to(flat.device) for part in (ids, offsets.take(ids)))
    with torch.no_grad(), without_autocast(flat.device):
        return array(paired_scores(flat, weight[places], bias, table.transform))


def best_of(
    scores: Values, ids: Ints, depth: int, k: int, dropped: Flags, keys: Ints
) -> tuple[Values, Ints, bool]:
    """Of the best `depth` distinct classes, the first k that are neither `dropped` nor listed.

    Args:
        dropped: for each of `ids`, or NO_FLAGS.
        keys: those of `Filter.sorted_keys`.

    Returns:
        Their scores and ids, and whether any example has fewer, and so ends in −∞.
    """
    best, classes = np.empty((len(ids), k), scores.dtype), np.empty((len(ids), k), np.int64)
    is_short = _keep_best(scores, ids, dropped, keys, np.empty(depth, np.int64), best, classes)
    return best, classes, is_short


@serial
def _score_rows(queries: Floats, weight: Rows, offsets: Values, ids: Ints, scores: Floats) -> None:
    for n in range(len(ids)):
        for row in ids[n]:
            prefetch_row(weight, row)
            prefetch_row(offsets, row)
        for j in range(ids.shape[1]):
            row = max(ids[n, j], 0)
            scores[n, j] = dot(weight[row], queries[n]) + offsets[row]


@serial
def _keep_best(
    scores: Values,
    ids: Ints,
    dropped: Flags,
    keys: Ints,
    places: Ints,
    best: Values,
    classes: Ints,
) -> bool:
    """An insertion sort, since faiss gives nearly the right order. NaN is never among the best."""
    is_short, depth, k = False, len(places), best.shape[1]
    for n in range(len(ids)):
        values, found, count = scores[n], ids[n], 0
        for j in range(len(values)):
            is_new = found[j] >= 0 and values[j] > (
                values[places[-1]] if count == depth else -np.inf
            )
            for rank in range(count if is_new else 0):
                is_new &= found[places[rank]] != found[j]
            if is_new:
                count = min(count + 1, depth)
                rank = count - 1
                while rank and values[places[rank - 1]] < values[j]:
                    places[rank] = places[rank - 1]
                    rank -= 1
                places[rank] = j
        kept = 0
        for j in places[:count]:
            is_dropped = len(dropped) and dropped[n, j]
            key = found[j] << EXAMPLE_BITS | n
            is_listed = len(keys) and keys[count_below(keys, key + 1) - 1] == key
            if kept < k and not is_dropped and not is_listed:
                best[n, kept], classes[n, kept] = values[j], found[j]
                kept += 1
        for rank in range(kept, k):
            best[n, rank], classes[n, rank], is_short = -np.inf, -1, True
    return is_short
