"""Keep the clusters up with the table, a few rows at each step."""

import math

import torch
from torch import Tensor

from fewmax._checks import can_read
from fewmax._core.tables import Table
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import PLAIN, without_autocast
from fewmax._kernels.strata import NONE
from fewmax._peers import is_running
from fewmax.samplers import HardNegatives
from fewmax.samplers.base import lookup
from fewmax.samplers.cluster_tree import in_turn

FREQUENT = math.log(0.5)  # the base draws a class above this log Q often enough
RAREST = -20.0  # a lower log Q counts as this, so that no weighted row underflows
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
    transform = table.transform or PLAIN

    def rows(ids: Tensor) -> Tensor:
        found = table.gather(ids, torch.ones_like(ids, dtype=torch.bool))[0]
        return transform.rows(found).float().nan_to_num_(0, 0, 0)

    # What all rows share changes no ranking, and would make their directions alike.
    centre = rows(in_turn(torch.zeros_like(tree.progress), CENTRE_ROWS, size)).mean(0)

    def weighted_rows(ids: Tensor) -> Tensor:
        known = ids.clamp(min=0)
        log_q = sampler.log_q(known).float()
        belongs = (ids != NONE) & (log_q < FREQUENT)
        belongs = belongs if table.retired is None else belongs & ~lookup(table.retired, known)
        # A centroid follows its long and frequent rows, which are the ones that compete.
        return rows(known).sub_(centre).mul_((belongs * log_q.clamp(min=RAREST).exp())[..., None])

    tree.refresh(backend, weighted_rows, turn, count)
