"""The `exclude` and `include` lists of each example. No host-device synchronisation."""

import dataclasses
import math

import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device, check_range
from fewmax._kernels import backends
from fewmax.candidates import Candidates

NO_CLASS = -1


def flatten_lists(
    name: str, lists: Tensor, hidden: Tensor, num_classes: int, ignore_index: int
) -> Tensor:
    """The classes of the option `name` for each example: (N, E), with NO_CLASS for padding."""
    lists, shape = as_ids(name, lists), hidden.shape[:-1]
    fits = lists.dim() == hidden.dim() and all(
        size in (1, wanted) for size, wanted in zip(lists.shape, shape, strict=False)
    )
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(lists.shape)}; expected {tuple(shape)} with one more "
            "dimension for each example's classes. A size of 1 is broadcast"
        )
    check_device(name, lists, hidden)
    is_padding, width = lists == ignore_index, lists.shape[-1]
    check_range(f"{name}d class", lists.masked_fill(is_padding, 0), num_classes)
    broadcast = lists.masked_fill(is_padding, NO_CLASS).expand(*shape, width)
    return broadcast.reshape(math.prod(shape), width)


def without_targets(excluded: Tensor, target: Tensor) -> Tensor:
    """With NO_CLASS for each example's own `target`, which is (N,) or (N, T)."""
    is_own = excluded == target[:, None] if target.dim() == 1 else find_excluded(excluded, target)
    return excluded.masked_fill(is_own, NO_CLASS)


def find_excluded(ids: Tensor, excluded: Tensor) -> Tensor:
    """Which of the candidates, (k,) or (N, k), are among an example's `excluded`: (N, k)."""
    (count, width), k = excluded.shape, ids.shape[-1]
    if width == 0 or k == 0:
        return torch.zeros(count, k, dtype=torch.bool, device=ids.device)
    if ids.dim() > 1:
        ordered = excluded.contiguous().sort().values
        places = torch.searchsorted(ordered, ids.contiguous()).clamp(max=width - 1)
        return ordered.gather(1, places) == ids
    return backends.select(ids).mark_listed(ids, excluded)


def with_removed(candidates: Candidates, removed: Tensor) -> Candidates:
    earlier = candidates.removed
    return dataclasses.replace(
        candidates, removed=removed if earlier is None else removed | earlier
    )


def without_excluded(scores: Tensor, columns: Tensor) -> Tensor:
    """`scores` with −∞ at `columns`, (N, E). A column outside them changes nothing."""
    inside = (columns >= 0) & (columns < scores.shape[1])
    drops = torch.where(inside, -torch.inf, 0).to(scores.dtype)
    return scores.scatter_add(1, torch.where(inside, columns, 0), drops)


def with_replaced(candidates: Candidates, target: Tensor) -> Candidates:
    """The target replaces one of i.i.d. draws too, so that its set is as large as the draw.

    A second stratum needs that, or the sizes would give away which one has the target. So does
    label smoothing: a mean of losses on sets of two sizes is not consistent.
    """
    if candidates.replaces is not None or not candidates.ids.shape[-1]:
        return candidates
    places = torch.zeros_like(target) + _replaced_places(candidates, target)
    return dataclasses.replace(candidates, replaces=places)


def _replaced_places(candidates: Candidates, target: Tensor) -> Tensor | int:
    """The index that the target replaces; for i.i.d. draws, the first unmasked one."""
    if candidates.replaces is not None:
        return candidates.replaces
    if candidates.removed is None or not candidates.removed.shape[1]:
        return 0
    return candidates.removed.byte().argmin(1, keepdim=target.dim() > 1)
