"""A loss over every class."""

from dataclasses import replace

import torch
from torch import Tensor

from fewmax._core.class_lists import without_excluded, without_targets
from fewmax._core.loss.call import Call, check_smoothing
from fewmax._core.loss.sampled import every_class, sampled_loss
from fewmax._core.loss.target_lists import TargetLists
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.padding import Batch
from fewmax.losses import ExhaustiveLoss, SampledSoftmax, Softmax


def full_loss(scores: Scores, call: Call, loss: ExhaustiveLoss) -> Tensor:
    table, target, smoothing = (
        scores.table.whole() or scores.table,
        call.target,
        call.label_smoothing,
    )
    check_smoothing(smoothing, loss)
    size, lists, backend = table.num_classes, None, backends.select(call.hidden, scores.backend)
    is_plain = type(loss) is Softmax and target.dim() == 1 and table.retired is None
    if is_plain and table.whole() and backend.fuses_softmax(call.hidden, table.weight, table.bias):
        dense = replace(scores, table=Table(table.weight, table.bias, transform=table.transform))
        return sampled_loss(
            dense, replace(call, included=None), every_class(target, size), SampledSoftmax()
        )

    if target.dim() > 1:
        lists = TargetLists(target, size, call.ignore_index, call.target_weights)
    batch = lists or Batch(target, size, call.ignore_index)
    values = table.all_scores(hidden := batch.select(call.hidden), table.bias)
    if table.retired is not None:
        values = values.masked_fill(table.retired, -torch.inf)
    if call.excluded is not None:
        values = without_excluded(values, batch.select(without_targets(call.excluded, target)))

    def losses_of(values: Tensor, ids: Tensor) -> Tensor:
        """For each of `ids`, (N, T). An excluded class gets no share of the smoothing."""
        if type(loss) is not Softmax or (smoothing == 0 and ids.shape[1] == 1):
            return torch.stack([loss(values, column) for column in ids.unbind(1)], 1)
        log_p = values.log_softmax(1)
        if smoothing == 0:
            return -log_p.gather(1, ids)
        total = log_p.masked_fill(log_p == -torch.inf, 0).sum(1, keepdim=True)
        return (smoothing - 1) * log_p.gather(1, ids) - smoothing * total / (
            size - table.num_retired
        )

    ids = batch.target[:, None] if lists is None else lists.ids
    if lists is not None and loss.multi_label:
        losses = _multi_label(loss, values, lists)[:, None]
    elif (transform := table.transform) is None or not transform.has_margin:
        losses = losses_of(values, ids)
    else:  # each target in turn has the margin
        rows, bias = table.gather(ids, torch.ones_like(ids, dtype=torch.bool))
        products = (transform.queries(hidden)[:, None] * transform.rows(rows)).sum(2)
        marked = transform.finish(transform.with_margin(products), bias).to(values.dtype)
        columns = zip(ids.split(1, 1), marked.split(1, 1), strict=True)
        losses = torch.cat([losses_of(values.scatter(1, at, own), at) for at, own in columns], 1)
    losses = losses[:, 0] if lists is None or loss.multi_label else lists.mean(losses)
    return call.finish(batch.reduce(losses, call.unweighted_reduction))


def _multi_label(loss: ExhaustiveLoss, scores: Tensor, lists: TargetLists) -> Tensor:
    ids = lists.ids
    # A target's own term is its loss as the only class, and a certain target leaves the others'.
    positive = loss(scores.gather(1, ids).view(-1, 1), ids.new_zeros(ids.numel())).view_as(ids)
    others = scores.scatter(1, ids, -torch.inf).scatter(1, ids[:, :1], torch.inf)
    return lists.sum(positive) + loss(others, ids[:, 0])
