"""The `exclude` and `include` lists of each example. Padded ones never synchronise a GPU."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device, check_range
from fewmax._kernels import backends
from fewmax._kernels.cpu.jit import Ints
from fewmax.candidates import Candidates

NO_CLASS = -1
EXAMPLE_BITS = 31


@dataclasses.dataclass(kw_only=True, eq=False)
class Pairs:
    """Lists with no padding, on the host: each listed row and its example, sorted by example.

    A GPU must synchronise to make them, so it does that only for a sparse tensor or an index.
    """

    examples: Ints
    rows: Ints

    @classmethod
    def without(cls, padding: int, lists: Ints) -> "Pairs":
        ids = lists.ravel()
        places = (ids != padding).nonzero()[0]
        return cls(examples=places // max(1, lists.shape[-1]), rows=ids[places])

    @classmethod
    def of(cls, lists: "Tensor | Pairs") -> "Pairs":
        return lists if isinstance(lists, Pairs) else cls.without(NO_CLASS, lists.numpy(force=True))

    @classmethod
    def of_sparse(cls, name: str, matrix: Tensor, hidden: Tensor, num_classes: int) -> "Pairs":
        """The entries of a sparse matrix, (N, V) or (1, V), that are not zero."""
        count = hidden.shape[:-1].numel()
        if matrix.shape not in ((count, num_classes), (1, num_classes)) or matrix.dense_dim():
            raise ValueError(
                f"a sparse {name} has shape {tuple(matrix.shape)}; expected "
                f"({count}, {num_classes}): a row for each example, or one for all, and a column "
                "for each class"
            )
        matrix = matrix.detach().to_sparse_csr().cpu()
        check_range(f"{name}d class", classes := matrix.col_indices().long(), num_classes)
        examples = np.arange(len(matrix)).repeat(np.diff(matrix.crow_indices().numpy()))
        is_listed = (matrix.values() != 0).numpy()
        return cls(examples=examples[is_listed], rows=classes.numpy()[is_listed])

    def sorted_keys(self) -> Ints:
        """`row << EXAMPLE_BITS | example` for each pair."""
        keys = self.rows << EXAMPLE_BITS | self.examples
        keys.sort()
        return keys

    def padded(self, count: int, device: torch.device) -> Tensor:
        """(N, E), with NO_CLASS for padding."""
        places = np.arange(len(self.rows)) - self.examples.searchsorted(self.examples)
        lists = np.full((count, places.max(initial=-1) + 1), NO_CLASS)
        lists[self.examples, places] = self.rows
        return torch.from_numpy(lists).to(device)


def as_lists(target: Tensor) -> Tensor:
    """Flat targets as (N, T)."""
    return target[:, None] if target.dim() == 1 else target


def flatten_lists(
    name: str, lists: Tensor, hidden: Tensor, num_classes: int, ignore_index: int
) -> Tensor:
    """The classes of the option `name` for each example: (N, E), with NO_CLASS for padding."""
    shape = hidden.shape[:-1]
    if isinstance(lists, Tensor) and lists.layout != torch.strided:
        pairs = Pairs.of_sparse(name, lists, hidden, num_classes)
        return pairs.padded(len(lists), hidden.device).expand(math.prod(shape), -1)
    lists = as_ids(name, lists)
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
