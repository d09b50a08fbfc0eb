"""The classes that `topk` and `rank` leave out: `exclude` and `allowed`, checked and applied."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import as_ids, check_device, is_plain_array
from fewmax._core.class_lists import EXAMPLE_BITS, NO_CLASS, Pairs, flatten_lists, without_excluded
from fewmax._kernels.cpu.jit import Ints

MAX_REPEATED_LIST = 256  # a longer list that the batch shares becomes a mask


@dataclass(kw_only=True, eq=False)
class Filter:
    """The rows that a call leaves out."""

    mask: Tensor | None = None  # booleans, true for what the whole batch leaves out
    lists: Tensor | Pairs | None = None  # each example's own. A tensor is padded with NO_CLASS

    def of(self, rows: Tensor) -> "Filter":
        """For a table of those rows alone. They are sorted, and on a CPU."""
        mask = None if self.mask is None else self.mask[rows]
        if self.lists is None:
            return Filter(mask=mask)
        pairs, known = Pairs.of(self.lists), rows.numpy()
        places = known.searchsorted(pairs.rows).clip(max=len(known) - 1)
        is_known = known[places] == pairs.rows
        kept = Pairs(examples=pairs.examples[is_known], rows=places[is_known])
        return Filter(mask=mask, lists=kept)

    def of_examples(self, chosen: Ints) -> "Filter":
        """For some of the examples, given in order."""
        if self.lists is None:
            return self
        pairs = Pairs.of(self.lists)
        is_chosen = np.isin(pairs.examples, chosen)
        examples = chosen.searchsorted(pairs.examples[is_chosen])
        return Filter(mask=self.mask, lists=Pairs(examples=examples, rows=pairs.rows[is_chosen]))

    def sorted_keys(self) -> Ints:
        return np.empty(0, np.int64) if self.lists is None else Pairs.of(self.lists).sorted_keys()

    def dropper(self, run: slice) -> Callable[[Tensor, int], Tensor]:
        """A function of a block's scores and first row, which sets what the run excludes to −∞."""
        lists = self.lists
        if lists is None:
            return lambda scores, first: scores
        if isinstance(lists, Pairs):
            part = slice(*lists.examples.searchsorted([run.start, run.stop]))
            keys = Pairs(
                examples=lists.examples[part] - run.start, rows=lists.rows[part]
            ).sorted_keys()
        elif is_plain_array(lists):
            keys = Pairs.of(lists[run]).sorted_keys()
        else:
            return lambda scores, first: without_excluded(scores, lists[run] - first)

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
    lists: Tensor | Pairs
    if allowed is not None:
        _check_allowed(allowed, num_classes, hidden)
        mask = ~allowed
    if exclude is None:
        return Filter(mask=mask)
    if isinstance(exclude, Tensor) and exclude.layout != torch.strided:
        lists = Pairs.of_sparse("exclude", exclude, hidden, num_classes)
        if is_shared := len(exclude) == 1 != hidden.shape[:-1].numel():
            hidden = hidden.new_empty(1)
    else:
        exclude = as_ids("exclude", exclude)
        if is_shared := _is_one_long_list(exclude, hidden):
            exclude, hidden = exclude[(0,) * (exclude.dim() - 1)], hidden.new_empty(1)
        lists = _dense_lists(exclude, hidden, num_classes, ignore_index)
    if 0 <= ignore_index < num_classes:
        lists = _with_class(lists, ignore_index, hidden)
    if not is_shared:
        return Filter(mask=mask, lists=lists)
    ids = (lists.padded(1, hidden.device) if isinstance(lists, Pairs) else lists)[0]
    listed = ids.new_zeros(num_classes + 1, dtype=torch.bool).scatter_(0, ids - NO_CLASS, True)[1:]
    return Filter(mask=listed if mask is None else listed | mask)


def _dense_lists(
    exclude: Tensor, hidden: Tensor, num_classes: int, ignore_index: int
) -> Tensor | Pairs:
    """A CPU drops the padding first, so that one long list costs the others little."""
    is_plain = is_plain_array(exclude) and hidden.is_cpu and exclude.dim() == hidden.dim()
    if is_plain and exclude.shape[:-1] == hidden.shape[:-1]:
        pairs = Pairs.without(ignore_index, exclude.numpy())
        # As unsigned numbers, negative ids are out of range too.
        if pairs.rows.view(np.uint64).max(initial=0) < num_classes:
            return pairs
    return flatten_lists("exclude", exclude, hidden, num_classes, ignore_index)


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


def _with_class(lists: Tensor | Pairs, row: int, hidden: Tensor) -> Tensor | Pairs:
    if not isinstance(lists, Pairs):
        return F.pad(lists, (0, 1), value=row)
    count = hidden.shape[:-1].numel()
    examples = np.concatenate([lists.examples, np.arange(count)])
    order = examples.argsort(kind="stable")  # it merges two sorted runs in linear time
    rows = np.concatenate([lists.rows, np.full(count, row)])
    return Pairs(examples=examples[order], rows=rows[order])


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
