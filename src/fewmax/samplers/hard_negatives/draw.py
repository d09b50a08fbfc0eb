"""Give a problem its screened candidates, in place of or beside the base sampler's draw."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from fewmax._checks import check_range
from fewmax._core.catalogue.retired import is_retired
from fewmax._core.class_lists import (
    as_lists,
    extended,
    find_excluded,
    without_targets,
)
from fewmax._core.loss.adaptive import PendingDraw, check_adaptive
from fewmax._core.loss.own_candidates import ClassLists, with_lists
from fewmax._core.loss.sampled import every_class
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels.problem import Problem
from fewmax._kernels.ragged import NO_CLASS, Lists
from fewmax.losses import SampledSoftmax
from fewmax.losses.base import fused_formula
from fewmax.samplers.base import random_integers
from fewmax.samplers.hard_negatives import pools
from fewmax.samplers.hard_negatives.clustered import Clusters, with_clusters
from fewmax.samplers.hard_negatives.exchange import (
    count_for_shard,
    is_estimate,
    on_shards,
    request_for,
    with_candidates,
)
from fewmax.samplers.hard_negatives.routes import scans_clusters, takes_exact_loss

NUM_HARD = 32
NUM_UNIFORM = 4  # targets that stand for the uniform part of a smoothed label


@dataclass(frozen=True, eq=False, kw_only=True)
class ScreenedDraw(PendingDraw):
    """The base sampler's draw, with what screening needs of the `HardNegatives` that made it."""

    sampler: Any
    clusters: Clusters | None  # None scans every class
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
    clusters = draw.clusters if draw.clusters and scans_clusters(table, hidden) else None
    if not clusters and takes_exact_loss(table, hidden, sampler.num_hard):
        lists = ClassLists(included=None, excluded=lists.excluded)
        return with_lists(_every_class(problem, table), table.retired, lists)
    problem = replace(problem, is_screened=True)
    if scores.ignores_padding:
        # One draw would give this row a whole step of Adam, and every padded input would change.
        row = problem.target.new_full((len(hidden), 1), problem.ignore_index)
        lists = replace(
            lists, excluded=row if lists.excluded is None else extended(lists.excluded, row)
        )
    if lists.excluded is not None and not is_estimate(problem):
        lists = replace(lists, excluded=without_targets(lists.excluded, problem.target))
    if problem.label_smoothing > 0:
        problem = _with_uniform_targets(problem, draw, table, lists.excluded)
    seed = random_integers((), hidden.device, draw.generator)
    count = count_for_shard(sampler.num_hard or NUM_HARD, table)
    if clusters:
        return with_clusters(problem, clusters, scores, lists, count, seed)
    request = request_for(problem, table, lists)
    drawn = on_shards(table, request, lambda part: pools.from_table(scores, part, count, seed))
    return with_candidates(problem, table, drawn, lists)


def _every_class(problem: Problem, table: Table) -> Problem:
    drawn = every_class(problem.target, table.num_classes)
    loss = SampledSoftmax() if is_estimate(problem) else problem.loss
    return replace(problem, candidates=drawn, loss=loss, formula=fused_formula(loss))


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
    if drawn.ids.shape[-1] and not is_estimate(problem):  # the base draw may be taken whole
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
