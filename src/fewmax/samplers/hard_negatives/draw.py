"""Give a problem its screened candidates, in place of or beside the base sampler's draw."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import check_range
from fewmax._compat import backward_pass_id, never_compiled
from fewmax._core.catalogue.retired import is_retired
from fewmax._core.class_lists import (
    as_lists,
    extended,
    find_excluded,
    with_removed,
    with_replaced,
    without_targets,
)
from fewmax._core.loss.adaptive import PendingDraw, check_adaptive
from fewmax._core.loss.own_candidates import ClassLists, with_included, with_lists, with_stratum
from fewmax._core.loss.sampled import every_class
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.problem import KeptDraw, Problem
from fewmax._kernels.ragged import NO_CLASS, Lists, padded
from fewmax._kernels.reference.scores import without_autocast
from fewmax._peers import peers_of
from fewmax.candidates import Candidates
from fewmax.losses import ImportanceSampling, SampledSoftmax
from fewmax.losses.base import fused_formula
from fewmax.samplers.base import LOCK, random_integers
from fewmax.samplers.hard_negatives import pools, upkeep
from fewmax.samplers.hard_negatives.cluster_tree import ClusterTree, Level
from fewmax.samplers.hard_negatives.pools import Drawn, Request
from fewmax.samplers.hard_negatives.routes import scans_clusters, takes_exact_loss

NUM_HARD, NUM_HARD_WITH_CLUSTERS = 32, 16
FEWEST_FROM_A_SHARD = 8
PROBES = 8  # clusters that an example scans
NUM_UNIFORM = 4  # targets that stand for the uniform part of a smoothed label
# The draws from clusters whose loss still has its autograd graph, by their `id`.
_kept_draws: "weakref.WeakValueDictionary[int, KeptDraw]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, kw_only=True)
class ScreenedDraw(PendingDraw):
    """The base sampler's draw, with what screening needs of the `HardNegatives` that made it."""

    sampler: Any
    tree_for: Callable[[Tensor], ClusterTree] | None  # from a weight. None scans every class
    generator: torch.Generator | None

    def complete(self, problem: Problem, scores: Scores, lists: ClassLists) -> Problem:
        return _screened(problem, self, scores, lists)


def _screened(problem: Problem, draw: ScreenedDraw, scores: Scores, lists: ClassLists) -> Problem:
    sampler, table, hidden = draw.sampler, scores.table, problem.hidden
    check_adaptive(problem.loss)
    if sampler.num_classes != table.num_classes:
        raise ValueError(
            f"the sampler has {sampler.num_classes} classes, but the weight has {table.num_classes}"
        )
    has_clusters = draw.tree_for is not None and scans_clusters(table, hidden)
    if not has_clusters and takes_exact_loss(table, hidden, sampler.num_hard):
        lists = ClassLists(included=None, excluded=lists.excluded)
        return with_lists(_every_class(problem, table), table.retired, lists)
    problem = replace(problem, is_screened=True)
    if lists.excluded is not None and not _is_estimate(problem):
        lists = replace(lists, excluded=without_targets(lists.excluded, problem.target))
    if has_clusters and _is_estimate(problem):
        problem = _with_chances_of_targets(problem)
    if problem.label_smoothing > 0:
        problem = _with_uniform_targets(problem, draw, table, lists.excluded)
    seed = random_integers((), hidden.device, draw.generator)
    if has_clusters:
        return _with_clusters(problem, draw, scores, lists, seed)
    count = _count_for_shard(sampler.num_hard or NUM_HARD, table)
    request = _request(problem, table, lists)
    drawn = _on_shards(table, request, lambda part: pools.from_table(scores, part, count, seed))
    return _with_candidates(problem, table, drawn, lists)


def _is_estimate(problem: Problem) -> bool:
    """Whether the loss is log Ẑ − s(t). It counts its targets exactly, and needs no Q for them."""
    return type(problem.loss) is ImportanceSampling


def _every_class(problem: Problem, table: Table) -> Problem:
    drawn = every_class(problem.target, table.num_classes)
    loss = SampledSoftmax() if _is_estimate(problem) else problem.loss
    return replace(problem, candidates=drawn, loss=loss, formula=fused_formula(loss))


def _with_chances_of_targets(problem: Problem) -> Problem:
    """`target_log_q` becomes the log of the chance that the base draw holds the target."""
    drawn = problem.candidates
    if drawn.replaces is None:  # independent draws, whose Q may be above 1
        drawn = replace(drawn, target_log_q=(-(-drawn.target_log_q.exp()).expm1()).log())
    return replace(problem, candidates=drawn, damps_missed=True)


def _with_uniform_targets(
    problem: Problem, draw: ScreenedDraw, table: Table, excluded: Lists | None
) -> Problem:
    """Label smoothing as extra, uniform targets. Screened candidates would miss rare classes."""
    target, size, smoothing = as_lists(problem.target), table.num_classes, problem.label_smoothing
    is_real = target != problem.ignore_index
    check_range("target", target.masked_fill(~is_real, 0), size)
    target = target.masked_fill(~is_real, NO_CLASS)
    weights = is_real.float() if problem.target_weights is None else problem.target_weights
    total = weights.sum(1, keepdim=True)
    uniform = random_integers((len(target), NUM_UNIFORM), target.device, draw.generator) % size
    is_kept = (total > 0).expand_as(uniform)
    if excluded is not None:
        is_kept = is_kept & ~find_excluded(uniform, without_targets(excluded, target))
    if table.retired is not None:
        is_kept = is_kept & ~is_retired(uniform, table.retired)
    # A floor keeps the real targets' proportions, which a margin needs, at a smoothing of 1.
    weights = max(1 - smoothing, 1e-12) * weights / total.where(total > 0, 1)
    share = smoothing * size / (problem.num_classes * NUM_UNIFORM)
    target = torch.cat([target, uniform.where(is_kept, NO_CLASS)], 1)
    drawn = problem.candidates
    log_q, places = torch.zeros_like(uniform, dtype=drawn.target_log_q.dtype), None
    if drawn.ids.shape[-1] and not _is_estimate(problem):  # the base draw may be taken whole
        log_q = draw.sampler.log_q(uniform)
        if drawn.replaces is not None:
            strata = draw.sampler.base.draw_before_update(uniform, None, draw.generator).replaces
            assert strata is not None
            places = torch.cat([as_lists(drawn.replaces), strata], 1)
    log_q = torch.cat([as_lists(drawn.target_log_q), log_q], 1)
    return replace(
        problem,
        target=target,
        target_weights=torch.cat([weights, share * is_kept.to(weights.dtype)], 1),
        candidates=replace(drawn, target_log_q=log_q, replaces=places),
        ignore_index=NO_CLASS,
        label_smoothing=0.0,
        num_uniform=NUM_UNIFORM,
    )


def _known_targets(problem: Problem, table: Table) -> Tensor:
    """(N, T), padded with NO_CLASS. A target out of range is left for the loss to name."""
    targets = as_lists(problem.target)
    is_padding = targets == problem.ignore_index
    return targets.clamp(0, table.num_classes - 1).masked_fill(is_padding, NO_CLASS)


def _request(problem: Problem, table: Table, lists: ClassLists) -> Request:
    """For a scan of the whole table."""
    targets = _known_targets(problem, table)
    visits = targets.amax(1, keepdim=True) if targets.shape[1] > 1 else targets
    skipped, counted = lists.excluded, [] if lists.included is None else [lists.included]
    if _is_estimate(problem):
        counted, targets = [targets, *counted], targets[:, :0]
    for ids in counted:
        skipped = ids if skipped is None else extended(skipped, ids)
    skipped = targets[:, :0] if skipped is None else skipped
    return Request(
        hidden=problem.hidden.detach(), visits=visits.clamp(max=0), skipped=skipped, targets=targets
    )


def _count_for_shard(count: int, table: Table) -> int:
    return min(count, max(FEWEST_FROM_A_SHARD, -(-count // table.num_shards)))


@torch.no_grad()
def _on_shards(table: Table, request: Request, screen: Callable[[Request], Drawn]) -> Drawn:
    """Each shard draws from its own rows. Together they make one stratified draw."""
    if table.num_shards == 1:
        return screen(request)
    fields = vars(request) | {"skipped": padded(request.skipped, request.hidden.device)}
    parts = Drawn(**table.on_shards(lambda **part: vars(screen(Request(**part))), **fields))
    shards, _, count = parts.ids.shape
    firsts = count * torch.arange(shards, device=parts.ids.device)[:, None, None]
    groups, width = (
        (parts.groups + firsts).where(parts.groups >= 0, parts.groups),
        request.targets.shape[1],
    )
    return Drawn(
        ids=parts.ids.transpose(0, 1).flatten(1),
        log_q=parts.log_q.transpose(0, 1).flatten(1),
        groups=groups.amax(0)[:, :width],
        target_log_q=parts.target_log_q.sum(0)[:, :width],
    )


def _with_candidates(problem: Problem, table: Table, drawn: Drawn, lists: ClassLists) -> Problem:
    target, is_empty = problem.target, drawn.ids == NO_CLASS
    # An empty group borrows a target, or another row would get a spurious optimizer update.
    spare = as_lists(target)
    if spare.shape[1] > 1:
        spare = spare.masked_fill(spare == problem.ignore_index, 0).amax(1, keepdim=True)
    ids = spare.clamp(0, table.num_classes - 1).where(is_empty, drawn.ids)
    if _is_estimate(problem):
        target_log_q, groups = problem.candidates.target_log_q, None
    else:
        target_log_q = drawn.target_log_q.view(target.shape)
        groups = drawn.groups.clamp(min=0).view(target.shape)
    problem = replace(
        problem,
        candidates=Candidates(
            ids=ids, log_q=drawn.log_q, target_log_q=target_log_q, replaces=groups, removed=is_empty
        ),
    )
    return problem if lists.included is None else with_included(problem, lists.included)


@never_compiled
@torch.no_grad()
def _with_clusters(
    problem: Problem, draw: ScreenedDraw, scores: Scores, lists: ClassLists, seed: Tensor
) -> Problem:
    assert draw.tree_for is not None
    sampler, table, hidden = draw.sampler, scores.table, problem.hidden
    backend, is_repeat = backends.select(hidden, scores.backend), backward_pass_id() != -1
    count = _count_for_shard(sampler.num_hard or NUM_HARD_WITH_CLUSTERS, table)
    with LOCK, without_autocast(hidden.device):
        tree, request = draw.tree_for(table.weight), _request(problem, table, lists)
        upkeep.fit_if_new(tree, table, backend)
        visits = tree.search(backend, hidden.float(), request.visits[:, 0] == 0, PROBES)
        drawn = _on_shards(
            table,
            replace(request, visits=visits),
            lambda part: pools.from_clusters(scores, part, tree.levels[0], count, seed),
        )
        problem = _beside_base(problem, table, drawn, lists, tree.levels[0], visits)
        if sampler.training and not is_repeat:  # last, so that no pool depends on these targets
            targets, peers = _known_targets(problem, table).flatten(), peers_of(sampler)
            targets = peers.concatenate(targets) if peers else targets  # ranks keep one tree
            upkeep.take_step(tree, table, backend, targets)
    kept = _earlier_draw(seed, problem.target) if is_repeat else None
    kept = kept or KeptDraw(
        seed=seed, target=problem.target, candidates=problem.candidates, own=problem.own
    )
    _kept_draws[id(kept)] = kept
    return replace(problem, candidates=kept.candidates, own=kept.own, kept=kept)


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
    target, base, visits = problem.target, problem.candidates, visits.where(visits >= 0, -2)
    if problem.damps_missed:
        nodes = clusters.node_of(_known_targets(problem, table))
        is_found = (nodes[..., None] == visits[:, None]).any(2).view_as(target)
        base = replace(base, target_log_q=base.target_log_q.masked_fill(is_found, 0))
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
