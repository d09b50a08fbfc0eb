"""Keep the clusters up with the table, a few rows at each step."""

import math

import torch
from torch import Tensor

from fewmax._core.tables import Table
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import without_autocast
from fewmax._kernels.strata import NONE
from fewmax.samplers.base import lookup
from fewmax.samplers.hard_negatives.cluster_tree import (
    RECENT,
    ClusterTree,
    Vectors,
    in_turn,
    row_sums,
)

MIN_TURNS, MAX_CLASSES_A_TURN = 16, 16_384  # a sweep over all classes is taken in turns
MOST_FIRST_FITTED = 1 << 22  # the rest of a larger table joins during training
CENTRE_ROWS = 256


@torch.no_grad()
def fit_clusters(tree: ClusterTree, table: Table, backend: Backend, classes: int) -> None:
    """Refresh that many classes at once, which may be several sweeps."""
    count = min(MAX_CLASSES_A_TURN, math.ceil(table.num_classes / MIN_TURNS))
    with without_autocast(table.weight.device):
        rows = _centred_rows(table)
        for _ in range(math.ceil(classes / count)):
            tree.refresh(backend, rows, count, tree.recent[:0])


def fit_if_new(tree: ClusterTree, table: Table, backend: Backend) -> None:
    if tree.is_new():
        fit_clusters(tree, table, backend, min(table.num_classes, MOST_FIRST_FITTED))


def take_step(tree: ClusterTree, table: Table, backend: Backend, targets: Tensor) -> None:
    """Refresh the targets that the last batch's pools missed, and some classes in turn.

    `targets` has NONE for those that were found. The work follows the batch, as the table's change
    does, and does not grow with V.
    """
    if count := min(len(targets), RECENT):
        tree.refresh(backend, _centred_rows(table), math.ceil(count / 4), tree.recent[-count:])
        tree.recent.copy_(torch.cat([tree.recent, targets])[-RECENT:])


def _centred_rows(table: Table) -> Vectors:
    """The rows less their mean, which changes no ranking and would make all directions alike."""

    def sums(ids: Tensor) -> Tensor:
        if table.retired is not None:
            ids = ids.masked_fill(lookup(table.retired, ids.clamp(min=0)), NONE)
        local = row_sums(table.weight, table.rows_of(ids)).nan_to_num_(0, 0, 0)
        return table.sum_of_shards(local).sub_((ids != NONE).sum(1, keepdim=True) * centre)

    centre = table.weight.new_zeros((), dtype=torch.float32)
    sample = in_turn(centre.long(), CENTRE_ROWS, table.num_classes)
    centre = sums(sample[None]) / len(sample)
    return Vectors(of=lambda ids: sums(ids[:, None]), sums=sums)
