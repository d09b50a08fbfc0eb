"""A list of classes for each example, such as those of `exclude` and `include`.

A CPU drops the padding, so that one long list costs the other examples nothing. Elsewhere the lists
stay padded with NO_CLASS, as an (N, E) tensor, since dropping would synchronise or break a graph.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device, check_range, is_plain_array
from fewmax._kernels.cpu.ids import mark_listed
from fewmax._kernels.ragged import NO_CLASS, Lists, Ragged, padded
from fewmax.candidates import Candidates

HASH_SIZE = 1 << 16


def as_lists(target: Tensor) -> Tensor:
    """Flat targets as (N, T)."""
    return target[:, None] if target.dim() == 1 else target


def flatten_lists(
    name: str, lists: Tensor, hidden: Tensor, num_classes: int, ignore_index: int
) -> Lists:
    """The classes of the option `name`, checked, for each of the N examples."""
    shape, count = hidden.shape[:-1], math.prod(hidden.shape[:-1])  # `numel` fixes a dynamic size
    if isinstance(lists, Tensor) and lists.layout != torch.strided:
        ragged = _sparse_lists(name, lists, count, num_classes)
    else:
        lists = as_ids(name, lists)
        # Under torch.compile, `in` does not find a number that equals a dynamic size.
        fits = lists.dim() == hidden.dim() and all(
            size == wanted for size, wanted in zip(lists.shape, shape, strict=False) if size != 1
        )
        if not fits:
            raise ValueError(
                f"{name} has shape {tuple(lists.shape)}; expected {tuple(shape)} with one more "
                "dimension for each example's classes. A size of 1 is broadcast"
            )
        check_device(name, lists, hidden)
        if not is_plain_array(lists):
            is_padding, width = lists == ignore_index, lists.shape[-1]
            check_range(f"{name}d class", lists.masked_fill(is_padding, 0), num_classes)
            broadcast = lists.masked_fill(is_padding, NO_CLASS).expand(*shape, width)
            return broadcast.reshape(count, width)
        ragged = Ragged.of(lists, ignore_index)
    if ragged.ids.view(np.uint64).max(initial=0) >= num_classes:  # or below 0
        check_range(f"{name}d class", torch.from_numpy(ragged.ids), num_classes)
    if len(ragged) == count:
        return ragged
    numbers = np.arange(len(ragged)).reshape(lists.shape[:-1])
    return ragged[np.broadcast_to(numbers, shape).ravel()]


def _sparse_lists(name: str, matrix: Tensor, count: int, num_classes: int) -> Ragged:
    """The entries that are not zero. A GPU synchronises to read them."""
    if matrix.shape not in ((count, num_classes), (1, num_classes)) or matrix.dense_dim():
        raise ValueError(
            f"a sparse {name} has shape {tuple(matrix.shape)}; expected ({count}, {num_classes}): "
            "a row for each example, or one for all, and a column for each class"
        )
    matrix = matrix.detach().to_sparse_csr().cpu()
    ids, bounds = (part.long().numpy() for part in (matrix.col_indices(), matrix.crow_indices()))
    return Ragged(ids=ids, bounds=bounds).where((matrix.values() != 0).numpy())


def mapped(lists: Lists, function: Callable[[Tensor], Tensor]) -> Lists:
    """`function` of the ids. It takes NO_CLASS to itself, and may take others there too."""
    if isinstance(lists, Tensor):
        return function(lists)
    ids = function(torch.from_numpy(lists.ids)).numpy()
    return Ragged(ids=ids, bounds=lists.bounds).where(ids != NO_CLASS)


def extended(lists: Lists, more: Tensor) -> Lists:
    """With `more`, (N, T), in front of each list."""
    if isinstance(lists, Tensor):
        return torch.cat([more, lists], 1)
    numbers, width = np.arange(len(lists) + 1), more.shape[1]
    ids = np.concatenate([more.numpy(force=True).ravel(), lists.ids])
    if len(lists) > 1:
        examples = np.concatenate([numbers[:-1].repeat(width), lists.spread(numbers[:-1])])
        ids = ids[examples.argsort(kind="stable")]  # it merges two sorted runs in linear time
    bounds = lists.bounds + width * numbers
    return Ragged(ids=ids, bounds=bounds).where(ids != NO_CLASS)


def without_targets(excluded: Lists, target: Tensor) -> Lists:
    """Without each example's own `target`, which is (N,) or (N, T)."""
    if isinstance(excluded, Ragged):
        columns = as_lists(target).numpy().T
        return excluded.where(np.all([excluded.ids != excluded.spread(c) for c in columns], 0))
    is_own = excluded == target[:, None] if target.dim() == 1 else find_excluded(excluded, target)
    return excluded.masked_fill(is_own, NO_CLASS)


def find_excluded(ids: Tensor, excluded: Lists) -> Tensor:
    """Which of the candidates, (k,) or (N, k), are among an example's `excluded`: (N, k)."""
    k = ids.shape[-1]
    if k and is_plain_array(ids) and (ids.dim() == 1 or isinstance(excluded, Ragged)):
        lists, drawn = Ragged.of(excluded), ids.numpy().reshape(-1, k)
        if len(drawn) == 1:  # a hash table passes over most entries, far sooner than a search
            may_be_drawn = np.zeros(HASH_SIZE, bool)
            may_be_drawn[drawn & HASH_SIZE - 1] = True
            lists = lists.where(may_be_drawn[lists.ids & HASH_SIZE - 1])
        marks = np.zeros((len(lists), k), bool)
        mark_listed(np.sort(drawn), drawn.argsort(), lists.ids, lists.bounds, marks)
        return torch.from_numpy(marks)
    count, width = (excluded := padded(excluded, ids.device).contiguous()).shape
    if width == 0 or k == 0:
        return torch.zeros(count, k, dtype=torch.bool, device=ids.device)
    if ids.dim() > 1:
        ordered = excluded.sort().values
        places = torch.searchsorted(ordered, ids.contiguous()).clamp(max=width - 1)
        return ordered.gather(1, places) == ids
    # Looking each entry up in the draw costs N·E searches, where the reverse costs N·k.
    ordered = ids.sort().values
    places = torch.searchsorted(ordered, excluded)
    places = torch.where(ordered[places.clamp(max=k - 1)] == excluded, places, k)
    is_listed = excluded.new_zeros(count, k + 1, dtype=torch.bool).scatter_(1, places, True)
    return is_listed.gather(1, torch.searchsorted(ordered, ids.contiguous()).expand(count, k))


def without_excluded(scores: Tensor, columns: Lists) -> Tensor:
    """`scores` with −∞ at each example's `columns`. Padded ones may lie outside the scores."""
    if isinstance(columns, Ragged):
        places = map(torch.from_numpy, (columns.spread(np.arange(len(columns))), columns.ids))
        return scores.index_put(tuple(places), scores.new_full((), -torch.inf))
    inside = (columns >= 0) & (columns < scores.shape[1])
    drops = torch.where(inside, -torch.inf, 0).to(scores.dtype)
    return scores.scatter_add(1, torch.where(inside, columns, 0), drops)


def with_removed(candidates: Candidates, removed: Tensor) -> Candidates:
    earlier = candidates.removed
    return dataclasses.replace(
        candidates, removed=removed if earlier is None else removed | earlier
    )


def with_replaced(candidates: Candidates, target: Tensor) -> Candidates:
    """The target replaces the first of i.i.d. draws too, so that its set is as large as the draw.

    A second stratum needs that, or the sizes would give away which one has the target. So does
    label smoothing: a mean of losses on sets of two sizes is not consistent.
    """
    if candidates.replaces is not None or not candidates.ids.shape[-1]:
        return candidates
    places = torch.zeros_like(target)
    if candidates.removed is not None:
        places = places + candidates.removed.byte().argmin(1, keepdim=target.dim() > 1)
    return dataclasses.replace(candidates, replaces=places)
