"""The exact loss of a head that trains on a sampled one: what it gives in eval mode."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewmax._core.class_lists import NO_CLASS, flatten_lists
from fewmax._core.loss.full import full_loss
from fewmax._core.loss.target_lists import TargetLists
from fewmax._core.options import with_target_weights
from fewmax._core.shapes import finish_loss, flatten_hidden, flatten_target
from fewmax._core.tables import Table
from fewmax.losses import ExhaustiveLoss

SCORES_AT_ONCE, FEWEST_AT_ONCE = 1 << 24, 16


def exact_loss(
    hidden: Tensor,
    table: Table,
    target: Tensor,
    *,
    loss: ExhaustiveLoss,
    nll: Callable[[Tensor, Tensor], Tensor] | None,
    weights: Tensor | None,
    exclude: Tensor | None,
    target_weights: Tensor | None,
    ignore_index: int,
    reduction: str,
    **options: Any,
) -> Tensor:
    """`full_loss` in bounded memory. `nll` is the head's own, where that is the same loss."""
    flat, given = flatten_hidden(hidden, table.weight), target
    target = flatten_target(given, hidden, ignore_index)
    if target_weights is not None:
        soft = (target_weights, given, target, hidden, loss, ignore_index)
        target, target_weights = with_target_weights(*soft)
    target = target[:, None] if target.dim() == 1 else target
    lists = TargetLists(target, table.num_classes, ignore_index, target_weights)
    if nll is not None:
        losses = lists.mean(lists.select(nll(flat, target)))
    else:
        if exclude is not None:
            exclude = flatten_lists("exclude", exclude, hidden, table.num_classes, ignore_index)
            exclude = exclude.masked_fill(exclude == NO_CLASS, ignore_index)
        parts = [
            full_loss(
                flat[run],
                table,
                target[run],
                loss=loss,
                exclude=None if exclude is None else exclude[run],
                target_weights=None if target_weights is None else target_weights[run],
                ignore_index=ignore_index,
                reduction="none",
                **options,
            )
            for run in _runs(len(flat), table)
        ]
        losses = lists.select(torch.cat(parts))
    losses = lists.reduce(losses, reduction if weights is None else "none")
    return finish_loss(losses, hidden, target, weights, ignore_index, reduction)


def _runs(count: int, table: Table) -> list[slice]:
    if torch.compiler.is_compiling():
        return [slice(None)]
    step = max(FEWEST_AT_ONCE, SCORES_AT_ONCE // table.num_classes)
    return [slice(at, at + step) for at in range(0, max(1, table.most_examples(count)), step)]
