"""Which parameters, heads and samplers work together with those of other ranks.

The links live outside the objects, so a copy or a pickle of a model is an ordinary model.
"""

import weakref
from typing import Protocol

from torch import Tensor
from torch import distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

_links = WeakIdKeyDictionary()


class Peers(Protocol):
    size: int

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's `values`, stacked."""

    def concatenate(self, values: Tensor) -> Tensor:
        """Every rank's `values`, which may differ in length."""


def is_running() -> bool:
    """Whether this process is in a process group."""
    return dist.is_available() and dist.is_initialized()


def is_dtensor(value: object) -> bool:
    """Without importing `DTensor`, which is slow."""
    return hasattr(value, "device_mesh")


def link(member: object, peers: Peers) -> None:
    """A linked parameter is a shard. The link ends when nothing else holds `peers`."""
    _links[member] = weakref.ref(peers)


def peers_of(member: object) -> Peers | None:
    found = _links.get(member) if len(_links) else None
    return None if found is None else found()


def linked_shards() -> list[tuple[Tensor, Peers]]:
    shards = [member for member in _links if isinstance(member, Tensor)]
    return [(shard, peers) for shard in shards if (peers := peers_of(shard))]
