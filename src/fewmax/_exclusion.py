"""Classes that an example leaves out, such as a user's history. Nothing here waits for a device."""

import dataclasses

import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device, check_range
from fewmax.candidates import Candidates

NO_CLASS = -1


def flatten_exclude(
    exclude: Tensor,
    hidden: Tensor,
    num_classes: int,
    ignore_index: int,
    target: Tensor | None = None,
    name: str = "exclude",
) -> Tensor:
    """(N, E), with NO_CLASS for padding and for each example's own `target`, (N,) or (N, T)."""
    exclude, shape = as_ids(name, exclude), hidden.shape[:-1]
    fits = exclude.dim() == hidden.dim() and all(
        size in (1, wanted) for size, wanted in zip(exclude.shape, shape, strict=False)
    )
    if not fits:
        raise ValueError(
            f"{name} has shape {tuple(exclude.shape)}; expected {tuple(shape)} with one more "
            "dimension for each example's classes. A size of 1 is broadcast"
        )
    check_device(name, exclude, hidden)
    is_padding = exclude == ignore_index
    check_range(f"{name}d class", exclude.masked_fill(is_padding, 0), num_classes)
    width = exclude.shape[-1]
    flat = (
        exclude.masked_fill(is_padding, NO_CLASS)
        .expand(*shape, width)
        .reshape(shape.numel(), width)
    )
    if target is None:
        return flat
    is_own = flat == target[:, None] if target.dim() == 1 else find_excluded(flat, target)
    return flat.masked_fill(is_own, NO_CLASS)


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
    places = torch.where(ordered.take(places.clamp(max=k - 1)) == excluded, places, k)
    marks = torch.zeros(count, k + 1, dtype=torch.bool, device=ids.device).scatter_(1, places, True)
    return marks.gather(1, torch.searchsorted(ordered, ids.contiguous()).expand(count, k))


def with_removed(candidates: Candidates, removed: Tensor) -> Candidates:
    if candidates.removed is not None:
        removed = removed | candidates.removed
    return dataclasses.replace(candidates, removed=removed)


def without_excluded(scores: Tensor, columns: Tensor) -> Tensor:
    """`scores` with −∞ at `columns`, (N, E). A column outside them changes nothing."""
    inside = (columns >= 0) & (columns < scores.shape[1])
    drops = torch.where(inside, -torch.inf, 0).to(scores.dtype)
    return scores.scatter_add(1, torch.where(inside, columns, 0), drops)
