"""The classes that `topk` and `rank` leave out: `exclude` and `allowed`, checked and applied."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import as_ids, check_device, check_range, is_plain_array
from fewmax._core.class_lists import NO_CLASS, flatten_lists, without_excluded
from fewmax._kernels.cpu.jit import Ints

MAX_REPEATED_LIST = 256  # a longer list that the batch shares becomes a mask
EXAMPLE_BITS = 31


class Pairs(NamedTuple):
    """Each excluded row, or NO_CLASS, and the example that excludes it, by rising example.

    On a GPU they come only from a sparse tensor, and using them synchronises.
    """

    examples: Tensor
    rows: Tensor

    @classmethod
    def of(cls, lists: Tensor, padding: int = NO_CLASS) -> "Pairs":
        """From padded lists, (N, E), on a CPU."""
        ids = lists.numpy().ravel()
        places = np.flatnonzero(ids != padding)
        return cls(*map(torch.from_numpy, (places // max(1, lists.shape[1]), ids[places])))

    def padded(self, count: int) -> Tensor:
        """(N, E), with NO_CLASS for padding."""
        examples, rows = self
        places = torch.arange(len(rows), device=rows.device) - torch.searchsorted(
            examples, examples
        )
        lists = rows.new_full((count, int(places.max()) + 1 if len(rows) else 0), NO_CLASS)
        return lists.index_put_((examples, places), rows)


class Filter(NamedTuple):
    """The rows that a call leaves out."""

    mask: Tensor | None = None  # booleans, true for what the whole batch leaves out
    lists: Tensor | Pairs | None = None  # each example's own. A tensor is padded with NO_CLASS

    def of(self, rows: Tensor) -> "Filter":
        """For a table of those rows alone, which rise."""
        mask, lists = None if self.mask is None else self.mask[rows], self.lists
        if lists is None:
            return Filter(mask)
        old = lists.rows if isinstance(lists, Pairs) else lists.contiguous()
        places = torch.searchsorted(rows, old).clamp(max=len(rows) - 1)
        new = places.where(rows[places] == old, NO_CLASS)
        return Filter(mask, lists._replace(rows=new) if isinstance(lists, Pairs) else new)

    def of_examples(self, chosen: Ints, count: int) -> "Filter":
        """For some of the `count` examples, which rise."""
        if self.lists is None:
            return self
        if not isinstance(self.lists, Pairs):
            return Filter(self.mask, self.lists[torch.from_numpy(chosen)])
        places = np.full(count, -1)
        places[chosen] = np.arange(len(chosen))
        examples = torch.from_numpy(places).to(self.lists.rows.device)[self.lists.examples]
        return Filter(self.mask, Pairs(examples[examples >= 0], self.lists.rows[examples >= 0]))

    def sorted_keys(self) -> Ints:
        """`row << EXAMPLE_BITS | example` for all that the lists hold, on the host."""
        if self.lists is None:
            return np.empty(0, np.int64)
        pairs = self.lists if isinstance(self.lists, Pairs) else Pairs.of(self.lists.cpu())
        keys = pairs.rows.numpy(force=True) << EXAMPLE_BITS | pairs.examples.numpy(force=True)
        keys.sort()
        return keys

    def dropper(self, examples: slice) -> Callable[[Tensor, int], Tensor]:
        """From these examples' scores and a block's first row to scores with −∞ for their lists."""
        lists, start = self.lists, examples.start or 0
        if lists is None:
            return lambda scores, first: scores
        if not isinstance(lists, Pairs):
            if not is_plain_array(lists):
                return lambda scores, first: without_excluded(scores, lists[examples] - first)
            lists = Pairs.of(lists[examples])
        else:
            ends = lists.examples.new_tensor([start, examples.stop])
            part = slice(*torch.searchsorted(lists.examples, ends).tolist())
            lists = Pairs(lists.examples[part] - start, lists.rows[part])
        if not is_plain_array(lists.rows):
            return lambda scores, first: _without_pairs(scores, lists, first)
        keys = Filter(None, lists).sorted_keys()

        def drop(scores: Tensor, first: int) -> Tensor:
            ends = keys.searchsorted(
                [first << EXAMPLE_BITS, first + scores.shape[1] << EXAMPLE_BITS]
            )
            own = keys[slice(*ends)]
            scores.numpy()[examples_of(own), (own >> EXAMPLE_BITS) - first] = -np.inf
            return scores

        return drop


def examples_of(keys: Ints) -> Ints:
    return keys & (1 << EXAMPLE_BITS) - 1


def _without_pairs(scores: Tensor, pairs: Pairs, first: int) -> Tensor:
    (height, width), columns = scores.shape, pairs.rows - first
    places = pairs.examples * width + columns % width
    drops = torch.where((columns >= 0) & (columns < width), -torch.inf, 0).to(scores.dtype)
    return scores.flatten().scatter_add(0, places, drops).view(height, width)


def make_filter(
    hidden: Tensor,
    exclude: Tensor | None,
    allowed: Tensor | None,
    num_classes: int,
    ignore_index: int,
) -> Filter:
    """With `exclude`, an `ignore_index` that is a class is left out too."""
    mask, lists = None, None
    if allowed is not None:
        _check_allowed(allowed, num_classes, hidden)
        mask = ~allowed
    if exclude is None:
        return Filter(mask)
    if isinstance(exclude, Tensor) and exclude.layout != torch.strided:
        lists = sparse_pairs(exclude, hidden, num_classes)
        is_shared = len(exclude) == 1 != hidden.shape[:-1].numel()
    else:
        exclude = as_ids("exclude", exclude)
        if is_shared := _is_one_long_list(exclude, hidden):
            exclude, hidden = exclude[(0,) * (exclude.dim() - 1)], hidden.new_empty(1)
        lists = _dense_lists(exclude, hidden, num_classes, ignore_index)
    if 0 <= ignore_index < num_classes:
        lists = _with_class(lists, ignore_index, hidden)
    if not is_shared:
        return Filter(mask, lists)
    ids = lists.rows if isinstance(lists, Pairs) else lists[0]
    listed = ids.new_zeros(num_classes + 1, dtype=torch.bool).scatter_(0, ids - NO_CLASS, True)[1:]
    return Filter(listed if mask is None else listed | mask)


def sparse_pairs(exclude: Tensor, hidden: Tensor, num_classes: int) -> Pairs:
    """The entries of a sparse matrix, (N, V) or (1, V), that are not zero."""
    count = hidden.shape[:-1].numel()
    if exclude.shape not in ((count, num_classes), (1, num_classes)) or exclude.dense_dim():
        raise ValueError(
            f"a sparse exclude has shape {tuple(exclude.shape)}; expected "
            f"({count}, {num_classes}): a row for each example, or one for all, and a column "
            "for each class"
        )
    check_device("exclude", exclude, hidden)
    matrix = exclude.detach().to_sparse_csr()
    classes, lengths = matrix.col_indices().long(), matrix.crow_indices().long().diff()
    check_range("excluded class", classes, num_classes)
    examples = torch.repeat_interleave(lengths, output_size=len(classes))
    return Pairs(examples, classes.where(matrix.values() != 0, NO_CLASS))


def _dense_lists(
    exclude: Tensor, hidden: Tensor, num_classes: int, ignore_index: int
) -> Tensor | Pairs:
    """A CPU drops the padding first, so that one long list costs the others little."""
    shape = hidden.shape[:-1]
    fits = exclude.dim() == hidden.dim() and exclude.shape[:-1] == shape
    if not (is_plain_array(exclude) and hidden.is_cpu and fits):
        return flatten_lists("exclude", exclude, hidden, num_classes, ignore_index)
    pairs = Pairs.of(exclude.reshape(shape.numel(), exclude.shape[-1]), ignore_index)
    check_range("excluded class", pairs.rows, num_classes)
    return pairs


def _is_one_long_list(exclude: Tensor, hidden: Tensor) -> bool:
    if exclude.dim() != hidden.dim():
        return False
    sizes = zip(exclude.shape[:-1], hidden.shape, exclude.stride(), strict=False)
    if torch.compiler.is_compiling():
        is_long = True
    else:  # a mask costs more than the list of one query
        is_long = exclude.shape[-1] > MAX_REPEATED_LIST and hidden.shape[:-1].numel() > 1
    return is_long and all(
        length == 1 or (stride == 0 and length == wanted > 0) for length, wanted, stride in sizes
    )


def _with_class(lists: Tensor | Pairs, row: int, hidden: Tensor) -> Tensor | Pairs:
    if not isinstance(lists, Pairs):
        return F.pad(lists, (0, 1), value=row)
    count = hidden.shape[:-1].numel()
    examples = np.concatenate([lists.examples.numpy(force=True), np.arange(count)])
    rows = np.concatenate([lists.rows.numpy(force=True), np.full(count, row)])
    order = examples.argsort(kind="stable")  # it merges two sorted runs in linear time
    return Pairs(*(torch.from_numpy(ids[order]).to(hidden.device) for ids in (examples, rows)))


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
