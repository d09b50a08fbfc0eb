"""A loss over every class."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fewmax._core.class_lists import (
    NO_CLASS,
    find_excluded,
    flatten_lists,
    with_removed,
    without_excluded,
    without_targets,
)
from fewmax._core.loss.target_lists import TargetLists
from fewmax._core.options import check_margin, check_smoothing, with_target_weights
from fewmax._core.shapes import finish_loss, flatten_hidden, flatten_target
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Problem
from fewmax.candidates import Candidates
from fewmax.losses import ExhaustiveLoss, SampledSoftmax, Softmax
from fewmax.losses.base import fused_formula


def full_loss(
    hidden: Tensor,
    table: Table,
    target: Tensor,
    *,
    loss: ExhaustiveLoss,
    weights: Tensor | None = None,
    exclude: Tensor | None = None,
    target_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int,
    reduction: str,
    backend: str,
) -> Tensor:
    """The arguments are those of `functional.sampled_loss`."""
    flat, given, size = flatten_hidden(hidden, table.weight), target, table.num_classes
    target = flatten_target(given, hidden, ignore_index)
    check_smoothing(label_smoothing, loss)
    check_margin(table.transform, target, loss)
    if target_weights is not None:
        soft = (target_weights, given, target, hidden, loss, ignore_index)
        target, target_weights = with_target_weights(*soft)
    batch = (
        Batch(target, size, ignore_index)
        if target.dim() == 1
        else TargetLists(target, size, ignore_index, target_weights)
    )
    flat, whole, kernels = batch.select(flat), table.whole(), backends.select(hidden, backend)
    if exclude is not None:
        exclude = flatten_lists("exclude", exclude, hidden, size, ignore_index)
        exclude = batch.select(without_targets(exclude, target))
    is_plain = type(loss) is Softmax and target.dim() == 1 and table.retired is None
    if is_plain and whole and kernels.fuses_softmax(flat, whole.weight, whole.bias):
        problem = _every_class_drawn(flat, whole, batch.target, exclude)
        losses = kernels.sampled_loss(
            replace(problem, label_smoothing=label_smoothing, num_classes=size)
        )
    else:
        scores = (whole or table).all_scores(flat, table.bias)
        if table.retired is not None:
            scores = scores.masked_fill(table.retired, -torch.inf)
        if exclude is not None:
            scores = without_excluded(scores, exclude)
        each = partial(_target_losses, loss, label_smoothing, size - table.num_retired)
        lists = batch if isinstance(batch, TargetLists) else None
        ids = batch.target[:, None] if lists is None else lists.ids
        if lists is not None and loss.multi_label:
            losses = _multi_label(loss, scores, lists)
        else:
            losses = _with_margins(each, scores, ids, flat, whole or table)
            losses = losses[:, 0] if lists is None else lists.mean(losses)
    losses = batch.reduce(losses, reduction if weights is None else "none")
    return finish_loss(losses, hidden, target, weights, ignore_index, reduction)


def _every_class_drawn(
    hidden: Tensor, table: Table, target: Tensor, excluded: Tensor | None
) -> Problem:
    """With each class as a stratum, sampled softmax is the full one. Its kernel holds N·V once."""
    ids, loss = table.row_classes(), SampledSoftmax()
    drawn = Candidates(
        ids, table.weight.new_zeros(len(ids)), table.weight.new_zeros(len(target)), target
    )
    if excluded is not None:
        drawn = with_removed(drawn, find_excluded(ids, excluded))
    return Problem(
        hidden=hidden,
        weight=table.weight,
        bias=table.bias,
        transform=table.transform,
        target=target,
        candidates=drawn,
        loss=loss,
        formula=fused_formula(loss),
        ignore_index=NO_CLASS,
        reduction="none",
    )


def _target_losses(
    loss: ExhaustiveLoss, smoothing: float, num_live: int, scores: Tensor, ids: Tensor
) -> Tensor:
    """The loss of each of `ids`, (N, T). An excluded class gets no share of the smoothing."""
    if type(loss) is not Softmax or (smoothing == 0 and ids.shape[1] == 1):
        return torch.stack([loss(scores, column) for column in ids.unbind(1)], 1)
    log_p = scores.log_softmax(1)
    own = -log_p.gather(1, ids)
    if smoothing == 0:
        return own
    uniform = -log_p.masked_fill(log_p == -torch.inf, 0).sum(1, keepdim=True) / num_live
    return (1 - smoothing) * own + smoothing * uniform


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
    own = transform.finish(transform.with_margin(products), bias).to(scores.dtype)
    columns = zip(ids.split(1, 1), own.split(1, 1), strict=True)
    return torch.cat([losses_of(scores.scatter(1, at, score), at) for at, score in columns], 1)


def _multi_label(loss: ExhaustiveLoss, scores: Tensor, lists: TargetLists) -> Tensor:
    ids = lists.ids
    # A target's own term is its loss as the only class, and a certain target leaves the others'.
    own = loss(scores.gather(1, ids).view(-1, 1), ids.new_zeros(ids.numel())).view_as(ids)
    others = scores.scatter(1, ids, -torch.inf).scatter(1, ids[:, :1], torch.inf)
    return lists.sum(own) + loss(others, ids[:, 0])
