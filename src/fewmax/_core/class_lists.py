"""The `exclude` and `include` lists of each example. No host-device synchronisation."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import as_ids, check_device, check_range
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
    return broadcast.reshape(shape.numel(), width)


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
    # Looking each exclusion up in the draw costs N·E searches, where the reverse costs N·k.
    ordered = ids.sort().values
    places = torch.searchsorted(ordered, excluded.contiguous())
    places = torch.where(ordered[places.clamp(max=k - 1)] == excluded, places, k)
    marks = torch.zeros(count, k + 1, dtype=torch.bool, device=ids.device).scatter_(1, places, True)
    return marks.gather(1, torch.searchsorted(ordered, ids.contiguous()).expand(count, k))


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


def with_included(candidates: Candidates, included: Tensor, target: Tensor) -> Candidates:
    """Each of `included`, (N, M) with NO_CLASS for padding, becomes a stratum of its own.

    It has Q = 1, and its copies in the draw are removed. A target among them replaces itself,
    and any other replaces one of the draw, which keeps sampled softmax consistent.
    """
    (count, width), k = included.shape, candidates.ids.shape[-1]
    if not width:
        return candidates
    included = included.sort().values
    is_spare = (included == NO_CLASS) | F.pad(included[:, 1:] == included[:, :-1], (1, 0))
    removed = find_excluded(candidates.ids, included)
    removed = removed if candidates.removed is None else removed | candidates.removed

    targets = target[:, None] if target.dim() == 1 else target
    places = torch.searchsorted(included, targets.contiguous()).clamp(max=included.shape[1] - 1)
    is_listed = (included.gather(1, places) == targets).view(target.shape)
    usual = _replaced_places(candidates, target)
    ids, log_q = candidates.ids.expand(count, k), candidates.log_q.expand(count, k)
    # Padding borrows a candidate, or another row would get a spurious optimizer update.
    listed = included.where(included != NO_CLASS, ids[:, :1] if k else 0)
    return Candidates(
        torch.cat([ids, listed], 1),
        F.pad(log_q, (0, included.shape[1])),
        candidates.target_log_q.masked_fill(is_listed, 0),
        torch.where(is_listed, k + places.view(target.shape), usual),
        torch.cat([removed, is_spare], 1),
    )


def with_replaced(candidates: Candidates, target: Tensor) -> Candidates:
    """The target replaces one of i.i.d. draws too, so that its set is as large as the draw.

    Label smoothing needs that: a mean of losses on sets of two sizes is not consistent.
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
