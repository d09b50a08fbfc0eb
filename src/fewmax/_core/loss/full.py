"""A loss over every class."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fewmax._core.class_lists import find_excluded, with_removed, without_excluded, without_targets
from fewmax._core.loss.call import Call, check_smoothing
from fewmax._core.loss.target_lists import TargetLists
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Problem
from fewmax._kernels.ragged import NO_CLASS, Lists
from fewmax.candidates import Candidates
from fewmax.losses import ExhaustiveLoss, SampledSoftmax, Softmax
from fewmax.losses.base import fused_formula


def full_loss(scores: Scores, call: Call, loss: ExhaustiveLoss) -> Tensor:
    table, target, smoothing = scores.table, call.target, call.label_smoothing
    check_smoothing(smoothing, loss)
    size, lists = table.num_classes, None
    if target.dim() > 1:
        lists = TargetLists(target, size, call.ignore_index, call.target_weights)
    batch = lists or Batch(target, size, call.ignore_index)
    hidden, whole, excluded = batch.select(call.hidden), table.whole(), call.excluded
    if excluded is not None:
        excluded = batch.select(without_targets(excluded, target))
    backend = backends.select(hidden, scores.backend)
    is_plain = type(loss) is Softmax and lists is None and table.retired is None
    if is_plain and whole and backend.fuses_softmax(hidden, whole.weight, whole.bias):
        problem = _every_class_drawn(hidden, whole, batch.target, excluded, smoothing)
        return call.finish(batch.reduce(backend.sampled_loss(problem), call.unweighted_reduction))

    values = (whole or table).all_scores(hidden, table.bias)
    if table.retired is not None:
        values = values.masked_fill(table.retired, -torch.inf)
    if excluded is not None:
        values = without_excluded(values, excluded)
    losses_of = partial(_target_losses, loss, smoothing, size - table.num_retired)
    if lists is None:
        losses = _with_margins(losses_of, values, batch.target[:, None], hidden, whole or table)[
            :, 0
        ]
    elif loss.multi_label:
        losses = _multi_label(loss, values, lists)
    else:
        losses = lists.mean(_with_margins(losses_of, values, lists.ids, hidden, whole or table))
    return call.finish(batch.reduce(losses, call.unweighted_reduction))


def _every_class_drawn(
    hidden: Tensor, table: Table, target: Tensor, excluded: Lists | None, smoothing: float
) -> Problem:
    """With each class as a stratum, sampled softmax is the full one. Its kernel holds N·V once."""
    ids, loss, zeros = table.row_classes(), SampledSoftmax(), table.weight.new_zeros
    drawn = Candidates(
        ids=ids, log_q=zeros(len(ids)), target_log_q=zeros(len(target)), replaces=target
    )
    return Problem(
        hidden=hidden,
        weight=table.weight,
        bias=table.bias,
        transform=table.transform,
        target=target,
        candidates=drawn if excluded is None else with_removed(drawn, find_excluded(ids, excluded)),
        loss=loss,
        formula=fused_formula(loss),
        ignore_index=NO_CLASS,
        reduction="none",
        label_smoothing=smoothing,
        num_classes=table.num_classes,
    )


def _target_losses(
    loss: ExhaustiveLoss, smoothing: float, num_live: int, scores: Tensor, ids: Tensor
) -> Tensor:
    """The loss of each of `ids`, (N, T). An excluded class gets no share of the smoothing."""
    if type(loss) is not Softmax or (smoothing == 0 and ids.shape[1] == 1):
        return torch.stack([loss(scores, column) for column in ids.unbind(1)], 1)
    log_p = scores.log_softmax(1)
    nll = -log_p.gather(1, ids)
    if smoothing == 0:
        return nll
    uniform = -log_p.masked_fill(log_p == -torch.inf, 0).sum(1, keepdim=True) / num_live
    return (1 - smoothing) * nll + smoothing * uniform


def _with_margins(
    losses_of: Callable[[Tensor, Tensor], Tensor],
    scores: Tensor,
    ids: Tensor,
    hidden: Tensor,
    table: Table,
) -> Tensor:
    """`losses_of(scores, ids)`, where each target in turn has the table's margin, if any."""
    if (transform := table.transform) is None or not transform.has_margin:
        return losses_of(scores, ids)
    rows, bias = table.gather(ids, torch.ones_like(ids, dtype=torch.bool))
    products = (transform.queries(hidden)[:, None] * transform.rows(rows)).sum(2)
    with_margin = transform.finish(transform.with_margin(products), bias).to(scores.dtype)
    columns = zip(ids.split(1, 1), with_margin.split(1, 1), strict=True)
    return torch.cat([losses_of(scores.scatter(1, at, score), at) for at, score in columns], 1)


def _multi_label(loss: ExhaustiveLoss, scores: Tensor, lists: TargetLists) -> Tensor:
    ids = lists.ids
    # A target's own term is its loss as the only class, and a certain target leaves the others'.
    positive = loss(scores.gather(1, ids).view(-1, 1), ids.new_zeros(ids.numel())).view_as(ids)
    others = scores.scatter(1, ids, -torch.inf).scatter(1, ids[:, :1], torch.inf)
    return lists.sum(positive) + loss(others, ids[:, 0])
