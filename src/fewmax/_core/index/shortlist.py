"""A shortlist's exact scores, in NumPy. Each call of torch would cost a tenth of one search."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._core.class_lists import NO_CLASS, find_excluded
from fewmax._core.tables import Table
from fewmax._kernels.cpu.memory import is_float32_array
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.reference.scores import paired_scores, without_autocast

Ids = NDArray[np.int64]
Scores = NDArray[Any]  # float32, or float64 for such a head
MAX_COMPARED = 1 << 16


def take(table: Tensor, ids: Ids) -> NDArray[Any]:
    """`table[ids]` on the host, with bfloat16 as its bits."""
    if table.is_cpu and table.is_contiguous():
        return array(table).take(ids, 0)
    return array(table[torch.from_numpy(ids).to(table.device)])


def scored(flat: Tensor, table: Table, offsets: Scores, ids: Ids) -> Scores:
    """The scores of `ids`, (N, M), before the link. It sorts them, and a repeat or gap gets −∞."""
    ids.sort()
    if table.transform is None and is_float32_array(table.weight) and flat.dtype == torch.float32:
        scores = (take(table.weight, ids) @ array(flat)[:, :, None])[:, :, 0] + offsets.take(ids)
    else:
        places, own = (torch.from_numpy(each).to(flat.device) for each in (ids, offsets.take(ids)))
        with without_autocast(flat.device):
            scores = array(paired_scores(flat, table.weight[places], own, table.transform))
    scores[ids == NO_CLASS] = scores[:, 1:][ids[:, 1:] == ids[:, :-1]] = -np.inf
    return scores


def best_of(scores: Scores, ids: Ids, count: int) -> tuple[Scores, Ids]:
    places = (-scores).argsort()[:, :count] + np.arange(0, ids.size, ids.shape[1])[:, None]
    return scores.take(places), ids.take(places)


def is_listed(ids: Ids, lists: Tensor) -> NDArray[np.bool_]:
    """Which of `ids`, (N, M), are in their example's list, (N, E)."""
    if ids.size * lists.shape[1] > MAX_COMPARED:
        return array(find_excluded(torch.from_numpy(ids), lists.cpu()))
    return (ids[:, :, None] == array(lists)[:, None]).any(2)
