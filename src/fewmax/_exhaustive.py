"""A loss over every class, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fewmax._batch import Batch, TargetLists, flatten_hidden, flatten_target, reduce_weighted
from fewmax._exclusion import flatten_exclude, without_excluded
from fewmax._scores import all_scores
from fewmax.losses import ExhaustiveLoss, Softmax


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
    whole: tuple[int, Callable[[Tensor, Tensor | None], Tensor]] | None = None,
) -> Tensor:
    """The arguments are those of `functional.sampled_loss`.

    `whole` is for a `weight` that is a part of the table: V, and what gives all V scores.
    """
    num_classes, score = whole or (len(weight), lambda flat, bias: all_scores(flat, weight, bias))
    flat, target = flatten_hidden(hidden, weight), flatten_target(target, hidden, ignore_index)
    batch = (Batch if target.dim() == 1 else TargetLists)(flat, target, num_classes, ignore_index)
    scores = score(batch.hidden, bias)
    if exclude is not None:
        exclude = flatten_exclude(exclude, hidden, num_classes, ignore_index, target)
        scores = without_excluded(scores, batch.select(exclude))
    if isinstance(batch, TargetLists):
        losses = _for_lists(loss, scores, batch)
    else:
        losses = loss(scores, batch.target)
    return reduce_weighted(
        lambda how: batch.reduce(losses, how), hidden, target, weights, ignore_index, reduction
    )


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
