"""A list of ids for each example: without padding on the host, or padded as an (N, E) tensor."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._kernels.cpu.jit import Ints

NO_CLASS = -1
EXAMPLE_BITS = 31


@dataclass(kw_only=True, eq=False)
class Ragged:
    """Lists with no padding, on the host. That of example n is `ids[bounds[n] : bounds[n + 1]]`."""

    ids: Ints
    bounds: Ints

    @classmethod
    def of(cls, lists: "Lists", padding: int = NO_CLASS) -> "Ragged":
        if isinstance(lists, Ragged):
            return lists
        ids, bounds = lists.numpy(force=True).ravel(), np.arange(lists.shape[:-1].numel() + 1)
        return cls(ids=ids, bounds=bounds * lists.shape[-1]).where(ids != padding)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, examples: slice | Tensor | Ints) -> "Ragged":
        chosen = examples.numpy() if isinstance(examples, Tensor) else examples
        starts, ends = self.bounds[:-1][chosen], self.bounds[1:][chosen]
        bounds = np.append(0, (ends - starts).cumsum())
        places = np.arange(bounds[-1]) + (starts - bounds[:-1]).repeat(ends - starts)
        return Ragged(ids=self.ids[places], bounds=bounds)

    def spread(self, per_example: Ints) -> Ints:
        """Each example's value, once for each of its ids."""
        return per_example.repeat(self.bounds[1:] - self.bounds[:-1])

    def where(self, is_kept: NDArray[np.bool_]) -> "Ragged":
        if len(places := is_kept.nonzero()[0]) == len(is_kept):
            return self
        return Ragged(ids=self.ids[places], bounds=places.searchsorted(self.bounds))

    def sorted_keys(self) -> Ints:
        """`id << EXAMPLE_BITS | example` for each entry."""
        keys = self.ids << EXAMPLE_BITS
        if len(self) > 1:
            keys |= self.spread(np.arange(len(self)))
        keys.sort()
        return keys


Lists = Tensor | Ragged


def padded(lists: Lists, device: torch.device) -> Tensor:
    if isinstance(lists, Tensor):
        return lists
    ids = np.full((len(lists), np.diff(lists.bounds).max(initial=0)), NO_CLASS)
    shifts = np.arange(len(lists)) * ids.shape[1] - lists.bounds[:-1]
    ids.ravel()[np.arange(len(lists.ids)) + lists.spread(shifts)] = lists.ids
    return torch.from_numpy(ids).to(device)
