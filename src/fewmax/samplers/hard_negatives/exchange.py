"""From a problem to a `Request`, across the shards, and from what was drawn back to the problem."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fewmax._core.class_lists import (
    as_lists,
    extended,
)
from fewmax._core.loss.own_candidates import ClassLists, with_included
from fewmax._core.tables import Table
from fewmax._kernels.problem import Problem
from fewmax._kernels.ragged import NO_CLASS, padded
from fewmax.candidates import Candidates
from fewmax.losses import ImportanceSampling
from fewmax.samplers.hard_negatives.pools import Drawn, Request

FEWEST_FROM_A_SHARD = 8


def is_estimate(problem: Problem) -> bool:
    """Whether the loss is log Ẑ − s(t). It counts its targets exactly, and needs no Q for them."""
    return type(problem.loss) is ImportanceSampling


def known_targets(problem: Problem, table: Table) -> Tensor:
    """(N, T), padded with NO_CLASS. A target out of range is left for the loss to name."""
    targets = as_lists(problem.target)
    is_padding = targets == problem.ignore_index
    return targets.clamp(0, table.num_classes - 1).masked_fill(is_padding, NO_CLASS)


def request_for(problem: Problem, table: Table, lists: ClassLists) -> Request:
    """For a scan of the whole table."""
    targets = known_targets(problem, table)
    visits = targets.amax(1, keepdim=True) if targets.shape[1] > 1 else targets
    skipped, counted = lists.excluded, [] if lists.included is None else [lists.included]
    if is_estimate(problem):
        counted, targets = [targets, *counted], targets[:, :0]
    for ids in counted:
        skipped = ids if skipped is None else extended(skipped, ids)
    skipped = targets[:, :0] if skipped is None else skipped
    return Request(
        hidden=problem.hidden.detach(), visits=visits.clamp(max=0), skipped=skipped, targets=targets
    )


def count_for_shard(count: int, table: Table) -> int:
    return min(count, max(FEWEST_FROM_A_SHARD, -(-count // table.num_shards)))


@torch.no_grad()
def on_shards(table: Table, request: Request, screen: Callable[[Request], Drawn]) -> Drawn:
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


def with_candidates(problem: Problem, table: Table, drawn: Drawn, lists: ClassLists) -> Problem:
    target, is_empty = problem.target, drawn.ids == NO_CLASS
    # An empty group borrows a target, or another row would get a spurious optimizer update.
    spare = as_lists(target)
    if spare.shape[1] > 1:
        spare = spare.masked_fill(spare == problem.ignore_index, 0).amax(1, keepdim=True)
    ids = spare.clamp(0, table.num_classes - 1).where(is_empty, drawn.ids)
    if is_estimate(problem):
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
