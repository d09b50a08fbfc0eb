"""Which parameters, heads and samplers work together with those of other ranks.

The links live outside the objects, so a copy or a pickle of a model is an ordinary model.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from fewmax._compat import (
    check_module_hooks,
    is_in_stock_clipping,
    never_compiled,
    norms_of,
    without_torch_function,
)

# A module's attribute, for a head outside the module tree: a function that gives its sparse tables.
SPARSE_TABLES = "_fewmax_sparse_tables"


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


def _notice_ddp(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Frameworks build DDP themselves, and a module is told nothing when it is wrapped."""
    if name == "module" and isinstance(parent, DistributedDataParallel) and module is not None:
        from fewmax.distributed.plain_ddp import take_over_tables

        take_over_tables(parent, module)


check_module_hooks()
register_module_module_registration_hook(_notice_ddp)
_links, _hooked = WeakIdKeyDictionary(), WeakIdKeyDictionary()


def link(member: object, peers: Peers) -> None:
    """A linked parameter is a shard. The link ends when nothing else holds `peers`."""
    _links[member] = weakref.ref(peers)
    if isinstance(member, Tensor) and member.requires_grad and member not in _hooked:
        _hooked[member] = member.register_post_accumulate_grad_hook(_mark_gradient)


def peers_of(member: object) -> Peers | None:
    found = _links.get(member) if len(_links) else None
    return None if found is None else found()


def norm_across_shards(grad: Tensor, norm: Tensor, order: float) -> Tensor:
    """`norm`, which is that of `grad`, or the whole table's if torch is clipping a shard.

    Any other caller gets the rank's own norm, so that one rank can log it alone.
    """
    owners = (each for each in _hooked if each.grad is grad)
    peers = next(filter(None, map(peers_of, owners)), None)
    if peers is None or not is_in_stock_clipping():
        return norm
    norms = peers.gather(norm)
    return norms.sum(0) if order == 0 else torch.linalg.vector_norm(norms, order, dim=0)


class ShardGradient(Tensor):
    """A shard's dense gradient, whose norm spans the ranks in clipping. Results are plain."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with without_torch_function():
            result = func(*args, **(kwargs or {}))
            if func is torch.linalg.vector_norm and len(args) == 2:
                return norm_across_shards(args[0], result, args[1])
            if func is norms_of and len(args) == 2:
                pairs = zip(args[0], result, strict=True)
                return [  # a sparse gradient's norm spans the ranks already
                    norm_across_shards(grad, norm, args[1]) if type(grad) is cls else norm
                    for grad, norm in pairs
                ]
        return result


class UnclippableGradient(Tensor):
    """A shard's gradient, on a torch whose clipping would take each rank's own norm."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_in_stock_clipping():
            raise RuntimeError(
                f"the clipping of torch {torch.__version__} would miss the other ranks' shards of "
                "a ShardedHead; use fewmax.optim.clip_grad_norm_"
            )
        with without_torch_function():
            return func(*args, **(kwargs or {}))


def _mark_gradient(shard: Tensor) -> None:
    if type(grad := shard.grad) is not Tensor:
        return
    if not _stock_norm_spans_ranks(grad.device, grad.is_sparse):
        shard.grad = grad.detach()
        shard.grad.__class__ = UnclippableGradient  # `as_subclass` takes no sparse tensor
    elif not grad.is_sparse:
        shard.grad = grad.as_subclass(ShardGradient)


class _Twins:
    """Two ranks with the same values."""

    size = 2

    def gather(self, values: Tensor) -> Tensor:
        return torch.stack([values, values])

    def concatenate(self, values: Tensor) -> Tensor:
        return torch.cat([values, values])


@functools.cache
def _stock_norm_spans_ranks(device: torch.device, is_sparse: bool) -> bool:
    """Whether torch's clipping reaches `norm_across_shards`, which a new release may not."""
    shard, twins = torch.ones(1, device=device, requires_grad=True), _Twins()
    link(shard, twins)
    ones = torch.ones_like(shard)
    shard.grad = ones.to_sparse() if is_sparse else ones.as_subclass(ShardGradient)
    ways = (False, device.type in ("cpu", "cuda") or None)
    norms = (nn.utils.get_total_norm([shard.grad], 1, foreach=way) for way in ways)
    return all(norm == twins.size for norm in norms)
