"""Keep weight decay off the rows of retired classes, in any optimizer.

Decay would pull their bias from near log p toward 0, and once restored they would crowd out all
other classes. A row that has a gradient, as an input of a tied embedding may, still trains.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fewmax._compat import never_compiled
from fewmax._peers import is_dtensor


class RetiredRows(NamedTuple):
    """Which of the rows that this process holds are retired."""

    flags: Tensor  # a boolean for each row
    numbers: Tensor  # the row numbers of those that are true


Kept = list[tuple[Tensor, Tensor, Tensor]]  # a parameter, row numbers, and the values there
Find = Callable[[Any], dict[Tensor, RetiredRows]]
_owners: weakref.WeakKeyDictionary[object, Find] = weakref.WeakKeyDictionary()
_kept_in_step: weakref.WeakKeyDictionary[Optimizer, Kept] = weakref.WeakKeyDictionary()


def watch(owner: object, find: Find) -> None:
    """While `owner` lives, every step asks `find(owner)` for the retired rows of its tables."""
    _owners[owner] = find
    _hook_other_optimizers()


def by_table() -> dict[Tensor, RetiredRows]:
    owners = list(_owners.items()) if _owners else []
    return {table: rows for owner, find in owners for table, rows in find(owner).items()}


@torch.no_grad()
def copy_rows(parameters: Iterable[Tensor], retired: dict[Tensor, RetiredRows]) -> Kept:
    """Save the retired rows before a step on dense gradients, which reads every row anyway."""
    tables = [(table, retired[table].numbers) for table in parameters if table in retired]
    return [(table, rows, _local(table).index_select(0, rows)) for table, rows in tables]


@torch.no_grad()
def put_back(kept: Kept) -> None:
    for table, rows, before in kept:
        if table.grad is not None and not table.grad.is_sparse:
            is_used = _local(table.grad).index_select(0, rows) != 0
            is_used = is_used.any(1, keepdim=True) if table.dim() > 1 else is_used
            after = _local(table).index_select(0, rows)
            _local(table).index_copy_(0, rows, after.where(is_used, before))


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor


@functools.cache
def _hook_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@never_compiled
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not getattr(optimizer, "_spares_retired_rows", False) and (retired := by_table()):
        groups = [group for group in optimizer.param_groups if group.get("weight_decay")]
        decayed = (parameter for group in groups for parameter in group["params"])
        _kept_in_step[optimizer] = copy_rows(decayed, retired)


@never_compiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    put_back(_kept_in_step.pop(optimizer, []))
