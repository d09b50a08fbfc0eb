"""Keep the clusters up with the table, a few rows at each step."""

import math

import torch
from torch import Tensor

from fewmax._checks import can_read
from fewmax._core.tables import Table
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import without_autocast
from fewmax._kernels.strata import NONE
from fewmax._peers import is_running
from fewmax.samplers import HardNegatives
from fewmax.samplers.base import lookup
from fewmax.samplers.cluster_tree import Vectors, in_turn, row_sums

REFRESHED = 2048  # classes a step
CPU_PERIOD = 2  # steps share a refresh's fixed cost, where reading their count stalls nothing
FITTING_TURNS, MOST_A_TURN = 16, 16_384  # of a sweep, at least, and the classes of each
MOST_FIRST_FITTED = 1 << 22  # classes. The rest of a larger table joins during training
CENTRE_ROWS = 256


@torch.no_grad()
def fit_clusters(sampler: HardNegatives, table: Table, backend: Backend, classes: int) -> None:
    """Refresh that many classes at once, which may be several sweeps."""
    count = min(MOST_A_TURN, math.ceil(table.num_classes / FITTING_TURNS))
    with without_autocast(table.weight.device):
        for turn in torch.arange(math.ceil(classes / count), device=table.weight.device):
            _refresh(sampler, table, backend, turn, count)
    sampler._tree_for(table.weight).mark_fitted(classes)


def fit_if_new(sampler: HardNegatives, table: Table, backend: Backend) -> None:
    if sampler._tree_for(table.weight).is_new():
        fit_clusters(sampler, table, backend, min(2 * table.num_classes, MOST_FIRST_FITTED))


def take_step(sampler: HardNegatives, table: Table, backend: Backend, examples: int) -> None:
    progress = sampler._tree_for(table.weight).progress
    if not can_read(progress):
        _refresh(sampler, table, backend, progress // REFRESHED, REFRESHED)
        progress += REFRESHED
        return
    # A small batch changes few rows. Ranks must agree, though, whatever their batches are.
    block, before = CPU_PERIOD * REFRESHED, int(progress)
    progress += REFRESHED if is_running() else min(REFRESHED, examples)
    if math.ceil(before / block) * block < progress:
        _refresh(sampler, table, backend, progress // block, block)


def _refresh(
    sampler: HardNegatives, table: Table, backend: Backend, turn: Tensor, count: int
) -> None:
    tree, size = sampler._tree_for(table.weight), table.num_classes

    def sums(ids: Tensor) -> Tensor:
        if table.retired is not None:
            ids = ids.masked_fill(lookup(table.retired, ids.clamp(min=0)), NONE)
        own = row_sums(table.weight, table.rows_of(ids)).nan_to_num_(0, 0, 0)
        return table.sum_of_shards(own).sub_((ids != NONE).sum(1, keepdim=True) * centre)

    # What all rows share changes no ranking, and would make their directions alike.
    centre = tree.progress.new_zeros((), dtype=torch.float32)
    sample = in_turn(torch.zeros_like(tree.progress), CENTRE_ROWS, size)
    centre = sums(sample[None]) / len(sample)
    tree.refresh(backend, Vectors(lambda ids: sums(ids[:, None]), sums), turn, count)
