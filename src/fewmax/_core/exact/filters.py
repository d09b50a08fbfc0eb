"""The classes that `topk` and `rank` leave out: `exclude` and `allowed`, checked and applied."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device, is_plain_array
from fewmax._core.class_lists import extended, flatten_lists, without_excluded
from fewmax._kernels.cpu.jit import Ints
from fewmax._kernels.ragged import EXAMPLE_BITS, NO_CLASS, Lists, Ragged, padded

MAX_REPEATED_LIST = 256  # a longer list that the batch shares becomes a mask


@dataclass(kw_only=True, eq=False)
class Filter:
    """The rows that a call leaves out."""

    mask: Tensor | None = None  # booleans, true for what the whole batch leaves out
    lists: Lists | None = None  # each example's own

    def of(self, rows: Tensor) -> "Filter":
        """For a table of those rows alone. They are sorted, and on a CPU."""
        mask = None if self.mask is None else self.mask[rows]
        if self.lists is None:
            return Filter(mask=mask)
        lists, known = Ragged.of(self.lists), rows.numpy()
        places = known.searchsorted(lists.ids).clip(max=len(known) - 1)
        renumbered = Ragged(ids=places, bounds=lists.bounds)
        return Filter(mask=mask, lists=renumbered.where(known[places] == lists.ids))

    def of_examples(self, chosen: Ints) -> "Filter":
        return self if self.lists is None else Filter(mask=self.mask, lists=self.lists[chosen])

    def sorted_keys(self) -> Ints:
        return np.empty(0, np.int64) if self.lists is None else Ragged.of(self.lists).sorted_keys()

    def dropper(self, run: slice) -> Callable[[Tensor, int], Tensor]:
        """A function of a block's scores and first row, which sets what the run excludes to −∞."""
        if self.lists is None:
            return lambda scores, first: scores
        if isinstance(lists := self.lists[run], Tensor) and not is_plain_array(lists):
            return lambda scores, first: without_excluded(scores, lists - first)
        keys = Ragged.of(lists).sorted_keys()

        def drop(scores: Tensor, first: int) -> Tensor:
            ends = [first << EXAMPLE_BITS, (first + scores.shape[1]) << EXAMPLE_BITS]
            inside = keys[slice(*keys.searchsorted(ends))]
            writable = scores.numpy() if is_plain_array(scores) else scores
            writable[examples_of(inside), (inside >> EXAMPLE_BITS) - first] = -np.inf
            return scores

        return drop


def examples_of(keys: Ints) -> Ints:
    return keys & (1 << EXAMPLE_BITS) - 1


def make_filter(
    hidden: Tensor,
    exclude: Tensor | None,
    allowed: Tensor | None,
    num_classes: int,
    ignore_index: int,
) -> Filter:
    """With `exclude`, an `ignore_index` that is a class is left out too."""
    mask = None
    if allowed is not None:
        _check_allowed(allowed, num_classes, hidden)
        mask = ~allowed
    if exclude is None:
        return Filter(mask=mask)
    if isinstance(exclude, Tensor) and exclude.layout != torch.strided:
        is_shared = len(exclude) == 1 != hidden.shape[:-1].numel()
    elif is_shared := _is_one_long_list(as_ids("exclude", exclude), hidden):
        exclude = exclude[(0,) * (exclude.dim() - 1)]
    hidden = hidden.new_empty(1) if is_shared else hidden
    lists = flatten_lists("exclude", exclude, hidden, num_classes, ignore_index)
    if 0 <= ignore_index < num_classes:
        shape = (math.prod(hidden.shape[:-1]), 1)
        lists = extended(lists, hidden.new_full(shape, ignore_index, dtype=torch.long))
    if not is_shared:
        return Filter(mask=mask, lists=lists)
    ids = padded(lists, hidden.device)[0]
    listed = ids.new_zeros(num_classes + 1, dtype=torch.bool).scatter_(0, ids - NO_CLASS, True)[1:]
    return Filter(mask=listed if mask is None else listed | mask)


def _is_one_long_list(exclude: Tensor, hidden: Tensor) -> bool:
    if exclude.dim() != hidden.dim():
        return False
    if not torch.compiler.is_compiling() and (
        exclude.shape[-1] <= MAX_REPEATED_LIST or hidden.shape[:-1].numel() == 1
    ):
        return False
    sizes = zip(exclude.shape[:-1], hidden.shape, exclude.stride(), strict=False)
    return all(
        length == 1 or (stride == 0 and length == wanted > 0) for length, wanted, stride in sizes
    )


def _check_allowed(allowed: Tensor, num_classes: int, hidden: Tensor) -> None:
    if not isinstance(allowed, Tensor) or allowed.dtype != torch.bool:
        got = allowed.dtype if isinstance(allowed, Tensor) else type(allowed).__name__
        raise TypeError(f"allowed must be a tensor of booleans, one for each class; got {got}")
    if allowed.shape != (num_classes,):
        raise ValueError(
            f"allowed has shape {tuple(allowed.shape)}; expected ({num_classes},), for the whole "
            "batch. Give each example's own classes as exclude"
        )
    check_device("allowed", allowed, hidden)
