"""A loss over every class."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fewmax._batch import Batch, TargetLists, flatten_hidden, flatten_target, reduce_weighted
from fewmax._exclusion import flatten_lists, without_excluded, without_targets
from fewmax._kernels import backends
from fewmax._kernels.formula import Formula
from fewmax._scores import all_scores
from fewmax.candidates import Candidates
from fewmax.losses import ExhaustiveLoss, Softmax


class Shards(NamedTuple):
    """For a weight that is only a part of the table: V, and what gives all V scores."""

    num_classes: int
    all_scores: Callable[[Tensor, Tensor | None], Tensor]


def exhaustive_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    loss: ExhaustiveLoss,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    exclude: Tensor | None = None,
    ignore_index: int,
    reduction: str,
    backend: str,
    shards: Shards | None = None,
) -> Tensor:
    """The arguments are those of `functional.sampled_loss`."""
    num_classes = shards.num_classes if shards else len(weight)
    flat, target = flatten_hidden(hidden, weight), flatten_target(target, hidden, ignore_index)
    batch = (Batch if target.dim() == 1 else TargetLists)(flat, target, num_classes, ignore_index)
    is_plain = type(loss) is Softmax and target.dim() == 1 and exclude is None and not shards
    if is_plain and backends.serves_softmax(backend, batch.hidden, weight, bias):
        losses = _softmax_as_a_draw(batch, weight, bias)
    else:
        flat = batch.hidden
        scores = shards.all_scores(flat, bias) if shards else all_scores(flat, weight, bias)
        if exclude is not None:
            exclude = flatten_lists("exclude", exclude, hidden, num_classes, ignore_index)
            scores = without_excluded(scores, batch.select(without_targets(exclude, target)))
        if isinstance(batch, TargetLists):
            losses = _for_lists(loss, scores, batch)
        else:
            losses = loss(scores, batch.target)
    return reduce_weighted(
        lambda how: batch.reduce(losses, how), hidden, target, weights, ignore_index, reduction
    )


def _softmax_as_a_draw(batch: Batch, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Sampled softmax with every class as a stratum. Its kernel holds the N·V scores only once."""
    ids, target = torch.arange(len(weight)), batch.target
    draw = Candidates(ids, weight.new_zeros(len(ids)), weight.new_zeros(len(target)), target)
    formula = Formula(softmax=True, removes_replaced=True)
    return backends.cpu_loss(batch.hidden, weight, bias, None, target, draw, formula, False)


def _for_lists(loss: ExhaustiveLoss, scores: Tensor, lists: TargetLists) -> Tensor:
    ids = lists.ids
    if type(loss) is Softmax:
        return -lists.mean(scores.log_softmax(1).gather(1, ids))
    if not loss.multi_label:
        return lists.mean(torch.stack([loss(scores, column) for column in ids.unbind(1)], 1))
    # A target's own term is its loss as the only class, and a certain target leaves the others'.
    own = loss(scores.gather(1, ids).view(-1, 1), ids.new_zeros(ids.numel())).view_as(ids)
    others = scores.scatter(1, ids, -torch.inf).scatter(1, ids[:, :1], torch.inf)
    return lists.sum(own) + loss(others, ids[:, 0])
