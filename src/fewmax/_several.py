"""The sampled loss of examples with several targets.

It is the mean of the targets' own losses. A multi-label loss instead has a term for each target,
and one for the candidates that are no target. Where the formula allows, the candidates are scored
once for each example, by a single-target call, and the other targets are added to its result.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._batch import TargetLists
from fewmax._exclusion import NO_CLASS, find_excluded, with_removed
from fewmax._kernels import backends
from fewmax._sampled import Layer, select_candidates, single_target_loss
from fewmax._scores import gather_rows, paired_scores, without_autocast
from fewmax.candidates import Candidates
from fewmax.losses.base import fused_formula


def several_target_loss(
    layer: Layer,
    hidden: Tensor,
    log_z: Tensor | None,
    target: Tensor,
    candidates: Candidates,
    reduction: str,
) -> Tensor:
    """For `target` (N, T), and `candidates` whose per-target fields are (N, T)."""
    lists = TargetLists(hidden, target, len(layer.weight), layer.ignore_index)
    replaces = None if candidates.replaces is None else lists.fill(candidates.replaces)
    filled = replace(
        candidates, target_log_q=lists.fill(candidates.target_log_q), replaces=replaces
    )
    candidates = select_candidates(filled, lists, len(layer.weight))
    log_z = None if log_z is None else lists.select(log_z)
    layer, formula = layer._replace(ignore_index=NO_CLASS), fused_formula(layer.loss)
    if layer.loss.multi_label or (formula and not formula.softmax):
        losses = _logistic(layer, lists, log_z, candidates)
    elif formula and not (formula.removes_hits or formula.z_penalty or formula.blackout):
        replaces = candidates.replaces if formula.removes_replaced else None
        losses = _softmax(layer, lists, replace(candidates, replaces=replaces))
    else:
        losses = _pair_by_pair(layer, lists, log_z, candidates)
    return lists.reduce(losses, reduction)


def _scores(layer: Layer, hidden: Tensor, ids: Tensor) -> Tensor:
    if backends.serves_cpu_pairs(layer.backend, hidden, layer.weight, layer.bias):
        tables = (layer.weight, layer.bias)
        return backends.PairedScores.apply(hidden.float(), *tables, ids, layer.sparse)
    with without_autocast(hidden.device):  # as the kernels score a target
        return paired_scores(hidden, *gather_rows(layer.weight, layer.bias, ids, layer.sparse))


def _logistic(
    layer: Layer, lists: TargetLists, log_z: Tensor | None, candidates: Candidates
) -> Tensor:
    """The candidates' term is the same for every target, so one call has it."""
    if layer.loss.multi_label:
        candidates = with_removed(candidates, find_excluded(candidates.ids, lists.ids))
    ids, log_q = lists.ids, candidates.target_log_q
    for_first = replace(candidates, target_log_q=log_q[:, 0], replaces=None)
    first = single_target_loss(layer, lists.hidden, log_z, ids[:, 0], for_first)

    scores = _scores(layer, lists.hidden, ids)
    scores = (scores if log_z is None else scores - log_z[:, None]).flatten()
    no_draw = Candidates(ids.new_empty(0), scores.new_empty(0), log_q.flatten().to(scores.dtype))
    own = layer.loss(scores, scores.new_empty(len(scores), 0), ids.flatten(), no_draw).view_as(ids)
    return first - own[:, 0] + (lists.sum(own) if layer.loss.multi_label else lists.mean(own))


def _softmax(layer: Layer, lists: TargetLists, candidates: Candidates) -> Tensor:
    """A target's loss is softplus(A − Δ), for the logsumexp A of its rivals.

    One call gives A over the candidates that no target replaces. It is made for the lowest
    target, whose loss keeps the most digits of A.
    """
    positives = _scores(layer, lists.hidden, lists.ids) - candidates.target_log_q
    lowest, places = positives.argmin(1, keepdim=True), candidates.replaces
    shape = (len(positives), candidates.ids.shape[-1])
    common = replace(
        candidates, target_log_q=candidates.target_log_q.gather(1, lowest)[:, 0], replaces=None
    )
    if places is not None:
        common = with_removed(common, lists.present.new_zeros(shape).scatter(1, places, True))
    loss = single_target_loss(layer, lists.hidden, None, lists.ids.gather(1, lowest)[:, 0], common)
    loss = loss.clamp(min=torch.finfo(loss.dtype).tiny)[:, None]
    rivals = positives.gather(1, lowest) + (loss + (-torch.expm1(-loss)).log())

    if places is not None:  # each target meets the candidates that the others replace
        replaced = _scores(layer, lists.hidden, candidates.ids.expand(shape).gather(1, places))
        replaced = replaced - candidates.log_q.expand(shape).gather(1, places)
        same = places[:, :, None] == places[:, None]
        unwanted = same.tril(-1).any(2)
        if candidates.removed is not None:
            unwanted = unwanted | candidates.removed.gather(1, places)
        met = torch.where(same | unwanted[:, None], -torch.inf, replaced[:, None])
        rivals = torch.cat([rivals.expand_as(places)[..., None], met], 2).logsumexp(2)
    return lists.mean(-F.logsigmoid(positives - rivals))


def _pair_by_pair(
    layer: Layer, lists: TargetLists, log_z: Tensor | None, candidates: Candidates
) -> Tensor:
    """Each target as an example of its own."""

    def repeat(values: Tensor) -> Tensor:
        return values[:, None].expand(-1, lists.ids.shape[1], *values.shape[1:]).flatten(0, 1)

    ids, log_q = candidates.ids, candidates.log_q
    pairs = Candidates(
        repeat(ids) if ids.dim() > 1 else ids,
        repeat(log_q) if ids.dim() > 1 else log_q,
        candidates.target_log_q.flatten(),
        None if candidates.replaces is None else candidates.replaces.flatten(),
        None if candidates.removed is None else repeat(candidates.removed),
    )
    target = lists.ids.masked_fill(~lists.present, NO_CLASS).flatten()
    log_z = None if log_z is None else repeat(log_z)
    losses = single_target_loss(layer, repeat(lists.hidden), log_z, target, pairs)
    return lists.mean(losses.view_as(lists.ids))
