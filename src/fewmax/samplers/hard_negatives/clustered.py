"""Screen an example's nearest clusters, with the base sampler's draws for all other classes."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._compat import backward_pass_id, never_compiled
from fewmax._core.class_lists import (
    as_lists,
    find_excluded,
    with_removed,
    with_replaced,
)
from fewmax._core.loss.own_candidates import ClassLists, with_lists, with_stratum
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.problem import KeptDraw, Problem
from fewmax._kernels.ragged import NO_CLASS
from fewmax._kernels.reference.scores import without_autocast
from fewmax._peers import peers_of
from fewmax.candidates import Candidates
from fewmax.samplers.base import LOCK
from fewmax.samplers.hard_negatives import pools, upkeep
from fewmax.samplers.hard_negatives.cluster_tree import ClusterTree, Level
from fewmax.samplers.hard_negatives.exchange import (
    is_estimate,
    known_targets,
    on_shards,
    request_for,
    with_candidates,
)
from fewmax.samplers.hard_negatives.pools import Drawn
from fewmax.samplers.hard_negatives.wide_draw import WideDraw

PROBES = 6  # clusters that an example scans
WIDE_SIZE, MOST_REPEATS = 4096, 4  # of the base draws that are screened together
# The draws whose loss still has its autograd graph, by their `id`.
_kept_draws: "weakref.WeakValueDictionary[int, KeptDraw]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class Clusters:
    """What a sampler that has clusters lends to one call."""

    tree_for: Callable[[Tensor], ClusterTree]  # from a weight
    redraw: Callable[[], Candidates]  # another draw of the base sampler
    sampler: Any


@never_compiled
@torch.no_grad()
def with_clusters(
    problem: Problem, lent: Clusters, scores: Scores, lists: ClassLists, count: int, seed: Tensor
) -> Problem:
    table, hidden = scores.table, problem.hidden
    backend, is_repeat = backends.select(hidden, scores.backend), backward_pass_id() != -1
    with LOCK, without_autocast(hidden.device):
        tree, request = lent.tree_for(table.weight), request_for(problem, table, lists)
        upkeep.fit_if_new(tree, table, backend)
        visits = tree.search(backend, hidden.float(), request.visits[:, 0] == 0, PROBES)
        level, wide, repeats = tree.levels[0], None, _repeats(problem)
        if repeats:
            draws = [problem.candidates, *(lent.redraw() for _ in range(repeats - 1))]
            wide = WideDraw.of(draws, table.num_classes)
        drawn = on_shards(
            table,
            replace(request, visits=visits),
            lambda part: pools.from_clusters(scores, part, level, wide, count, seed),
        )
        targets, visits = known_targets(problem, table), visits.where(visits >= 0, -2)
        is_found = (level.node_of(targets)[..., None] == visits[:, None]).any(2)
        if is_estimate(problem):
            problem = _with_chances(problem, is_found, max(1, repeats))
        if wide is None:
            problem = _beside_base(problem, table, drawn, lists, level, visits)
        else:
            problem = with_candidates(problem, table, drawn, lists)
        if lent.sampler.training and not is_repeat:  # last, so that no pool depends on the targets
            missed = targets.masked_fill(is_found, NO_CLASS).flatten()
            if peers := peers_of(lent.sampler):  # ranks keep one tree
                missed = peers.concatenate(missed)
            upkeep.take_step(tree, table, backend, missed)
    kept = _earlier_draw(seed, problem.target) if is_repeat else None
    kept = kept or KeptDraw(
        seed=seed, target=problem.target, candidates=problem.candidates, own=problem.own
    )
    _kept_draws[id(kept)] = kept
    return replace(problem, candidates=kept.candidates, own=kept.own, kept=kept)


def _repeats(problem: Problem) -> int:
    """How many base draws are screened, or 0 if one is taken whole.

    A consistent loss takes it whole, since a target must be able to replace one of its classes.
    """
    drawn, k = problem.candidates, problem.candidates.ids.shape[-1]
    if not (is_estimate(problem) and k and drawn.ids.dim() == 1 and drawn.removed is None):
        return 0
    return min(MOST_REPEATS, math.ceil(WIDE_SIZE / k))


def _with_chances(problem: Problem, is_found: Tensor, repeats: int) -> Problem:
    """`target_log_q` becomes the log of the chance that the pool holds the target."""
    drawn, counts = problem.candidates, problem.candidates.target_log_q.exp()
    # Independent draws may have a Q above 1, and stratified ones hold a class at most once.
    log_misses = -counts if drawn.replaces is None else (-counts.clamp(max=1)).log1p()
    chances = (-(repeats * log_misses).expm1()).masked_fill(is_found.view_as(counts), 1)
    drawn = replace(drawn, target_log_q=chances.log())
    return replace(problem, candidates=drawn, damps_missed=True)


def _earlier_draw(seed: Tensor, target: Tensor) -> KeptDraw | None:
    """A checkpointed function must get the same draw again, though the clusters have moved.

    Checkpointing restores the random state, so the seed identifies the draw. A reentrant
    checkpoint finds none: its first pass has no graph, and needs no match.
    """
    for kept in reversed(list(_kept_draws.values())):
        if kept.seed.device == seed.device and kept.seed.equal(seed) and kept.target.equal(target):
            return kept
    return None


def _beside_base(
    problem: Problem, table: Table, drawn: Drawn, lists: ClassLists, clusters: Level, visits: Tensor
) -> Problem:
    """The clusters are a stratum of their own, and the base draw stands for all other classes."""
    target, base = problem.target, problem.candidates
    is_covered = find_excluded(clusters.node_of(base.ids.clamp(0, table.num_classes - 1)), visits)
    problem = with_lists(
        replace(problem, candidates=with_replaced(base, target)), table.retired, lists
    )
    problem = replace(problem, candidates=with_removed(problem.candidates, is_covered))
    missing = (0, as_lists(target).shape[1] - drawn.groups.shape[1])  # an estimate asks for none
    groups = F.pad(drawn.groups, missing, value=NO_CLASS).view(target.shape)
    if problem.own is not None:  # an included target has Q = 1, wherever it lies
        groups = groups.masked_fill(problem.own.replaces >= 0, NO_CLASS)
    target_log_q = F.pad(drawn.target_log_q, missing).view(target.shape)
    return with_stratum(problem, drawn.ids, drawn.log_q, groups, target_log_q)
