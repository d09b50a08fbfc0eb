"""Each example's hard negatives: find its nearest clusters, score them, and draw by the scores.

The classes of those clusters are the example's pool. It is a stratum of its own, with `num_hard`
independent draws, and the base draw stands for every other class.
"""

import math

import torch
from torch import Tensor

from fewmax._checks import can_read
from fewmax._compat import backward_pass_id, never_compiled
from fewmax._core.class_lists import NO_CLASS, find_excluded, with_removed
from fewmax._core.own_candidates import with_stratum
from fewmax._core.tables import Table
from fewmax._kernels.cpu.alias import RANDOM_RANGE
from fewmax._kernels.problem import Problem
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import PLAIN, without_autocast
from fewmax._peers import is_running
from fewmax.losses import SampledLoss
from fewmax.losses.sampled_softmax import CandidateSoftmax
from fewmax.samplers.base import LOCK, lookup, random_integers
from fewmax.samplers.cluster_tree import NONE, Level, in_turn
from fewmax.samplers.hard_negatives import BaseDraw, HardNegatives

POOL = 64  # classes, about
UNIFORM_SHARE = 1 / 8  # of the draws, so that no class of the pool has a tiny Q
FREQUENT = math.log(0.5)  # the base draws a class above this log Q often enough
RAREST = -20.0  # a lower log Q counts as this, so that no weighted row underflows
MOST_REFRESHED, FEWEST_STEPS_A_SWEEP = 2048, 64
CPU_PERIOD = 4  # steps share a refresh's fixed cost, where reading their count stalls nothing
FITTING_SWEEPS, FITTING_STEPS, MOST_FITTED = 3, 16, 16_384
CENTRE_ROWS = 256

NEEDS_TABLE = (
    "HardNegatives scores dozens of rows of a table for each example, and a tower would have to "
    "encode them; use its base sampler, and pass known hard negatives as include="
)


def check_loss(loss: SampledLoss) -> None:
    if loss.omits_log_q:
        raise ValueError(
            f"{loss!r} is corrected by a Q that all examples share, and under HardNegatives each "
            "has its own; use losses.NCE() or losses.SampledSoftmax()"
        )
    if isinstance(loss, CandidateSoftmax) and loss.remove_hits is not None:
        raise ValueError(
            f"{loss!r} is biased under HardNegatives, which often draws the target itself; "
            "leave remove_hits at None"
        )


@never_compiled
@torch.no_grad()
def with_hard_negatives(
    problem: Problem, draw: BaseDraw, table: Table, left_out: Tensor, backend: Backend
) -> Problem:
    """`left_out` is (N, E): the classes that are excluded or included, and NO_CLASS."""
    sampler, hidden, target, drawn = (
        draw.sampler,
        problem.hidden,
        problem.target,
        problem.candidates,
    )
    check_loss(problem.loss)
    if sampler.num_classes != table.num_classes:
        raise ValueError(
            f"the sampler has {sampler.num_classes} classes, but the weight has {table.num_classes}"
        )
    targets = target[:, None] if target.dim() == 1 else target
    has_target = (targets != problem.ignore_index).any(1)
    named = torch.cat([targets.clamp(NONE, table.num_classes), left_out], 1)
    with LOCK, without_autocast(hidden.device):
        tree = sampler._tree_for(table.weight)
        if sampler.training and not sampler.reads_targets:
            _take_step(sampler, table, backend, len(hidden))
        level = tree.levels[0]
        clusters = tree.search(
            backend, hidden.float(), has_target, max(1, round(POOL / level.size))
        )
        places = _places_in_pool(level, clusters, named)
        places, unwanted = places.split([targets.shape[1], left_out.shape[1]], 1)
        scores = table.member_scores(backend, problem, level.members, clusters).float()
        scores.scatter_add_(
            1, unwanted.clamp(min=0), torch.where(unwanted < 0, 0, -torch.inf).to(scores)
        )
        if table.retired is not None:  # until their turn comes, they are still in their clusters
            scores.masked_fill_(table.retired[level.members[clusters].flatten(1)], -torch.inf)

        random = random_integers((len(hidden), sampler.num_hard), hidden.device, draw.generator)
        shares, picks = backend.draw_by_scores(scores, random.float() / RANDOM_RANGE, UNIFORM_SHARE)
        hard = level.member_at(clusters, picks)
        is_covered = find_excluded(level.node_of(drawn.ids), clusters.where(clusters >= 0, -2))
        # A base that learns has counted these targets, so its Q would turn centroids toward them.
        if sampler.training and sampler.reads_targets:
            _take_step(sampler, table, backend, len(hidden))
    counts = sampler.num_hard * shares.gather(1, picks)
    target_counts = sampler.num_hard * shares.gather(1, places.clamp(min=0)) * (places >= 0)
    return with_stratum(
        problem._replace(candidates=with_removed(drawn, is_covered)),
        hard.where(counts > 0, NO_CLASS),
        counts.log(),
        torch.where(target_counts > 0, 0, -1).view(target.shape),
        target_counts.log().view(target.shape),
    )


def _places_in_pool(level: Level, clusters: Tensor, ids: Tensor) -> Tensor:
    """Of each example's `ids`, (N, E), or NONE."""
    slots = level.slots[ids].long()
    is_there = (slots // level.capacity)[:, :, None] == clusters[:, None]
    starts = level.capacity * torch.arange(clusters.shape[1], device=ids.device)
    places = (is_there * starts).sum(2) + slots % level.capacity
    return places.where(is_there.any(2) & (slots != NONE), NONE)


@torch.no_grad()
def fit_clusters(sampler: HardNegatives, table: Table, backend: Backend) -> None:
    """What a few sweeps of training steps would do, at once."""
    count = min(MOST_FITTED, math.ceil(table.num_classes / FITTING_STEPS))
    with without_autocast(table.weight.device):
        turns = FITTING_SWEEPS * math.ceil(table.num_classes / count)
        for turn in torch.arange(turns, device=table.weight.device):
            _refresh(sampler, table, backend, turn, count)


def _take_step(sampler: HardNegatives, table: Table, backend: Backend, examples: int) -> None:
    if backward_pass_id() != -1:
        raise RuntimeError(
            "HardNegatives moves its clusters as it draws, so a checkpointed function cannot "
            "repeat its draw; call the head outside of the function"
        )
    tree = sampler._tree_for(table.weight)
    progress = tree.progress
    count = min(MOST_REFRESHED // tree.thrift, math.ceil(table.num_classes / FEWEST_STEPS_A_SWEEP))
    if not can_read(progress):
        _refresh(sampler, table, backend, progress // count, count)
        progress += count
        return
    # A small batch changes few rows. Ranks must agree, though, whatever their batches are.
    block, before = CPU_PERIOD * count, int(progress)
    progress += count if is_running() else min(count, examples)
    if math.ceil(before / block) * block < progress:
        _refresh(sampler, table, backend, progress // block, block)


def _refresh(
    sampler: HardNegatives, table: Table, backend: Backend, turn: Tensor, count: int
) -> None:
    tree, size = sampler._tree_for(table.weight), table.num_classes
    transform = table.transform or PLAIN

    def rows(ids: Tensor) -> Tensor:
        return transform.rows(table.gather(ids, torch.ones_like(ids, dtype=torch.bool))[0]).float()

    # What all rows share changes no ranking, and would make their directions alike.
    centre = rows(in_turn(torch.zeros_like(tree.progress), CENTRE_ROWS, size)).mean(0)

    def weighted_rows(ids: Tensor) -> Tensor:
        known = ids.clamp(min=0)
        log_q = sampler.log_q(known).float()
        belongs = (ids != NONE) & (log_q < FREQUENT)
        belongs = belongs if table.retired is None else belongs & ~lookup(table.retired, known)
        # A centroid follows its long and frequent rows, which are the ones that compete.
        return (rows(known) - centre) * (belongs * log_q.clamp(min=RAREST).exp())[..., None]

    tree.refresh(backend, weighted_rows, turn, count)
