"""A `Head` under FSDP2, which gathers parameters only around the forward pass of their module.

`DTensor` is slow to import, so the functions that need it import it themselves.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from fewmax._compat import never_compiled, own_parameters
from fewmax._core.placement import Placement
from fewmax._core.tables import Table
from fewmax._peers import is_dtensor, link
from fewmax._ranks import MappedGradient, Ranks


def under_fsdp(placement: Placement, parameter: Any) -> Placement:
    """The placement of a head whose weight or bias `fully_shard` has just made a `DTensor`."""
    if placement.is_sharded:
        raise RuntimeError(
            "a ShardedHead is already split across ranks, and fully_shard would take its "
            "shards for replicas; leave it out with ignored_params=set(head.parameters())"
        )
    return placement if placement.is_under_fsdp else FullySharded(parameter.device_mesh)


class FullySharded(Placement):
    """It remembers the mesh, since the parameters are plain tensors during a forward pass."""

    is_under_fsdp = True

    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh

    @functools.cached_property
    def _ranks(self) -> Ranks:
        is_world = self._mesh.size() == dist.get_world_size()
        return Ranks(None if is_world else self._mesh.get_all_groups()[-1])

    @never_compiled
    def table(self, head: nn.Module, rows: Table, num_classes: int) -> Table:
        # Samplers learn from all ranks, so that one checkpoint suits every rank.
        for sampler in head.children():
            for part in sampler.modules():
                link(part, self._ranks)
        return GatheredTable(rows, self._mesh)

    def updated_rows(self, by_class: Tensor, weight: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if not is_dtensor(weight):
            return by_class
        column = by_class[:, None].expand(weight.shape)
        part = distribute_tensor(column, self._mesh, weight.placements, src_data_rank=None)
        return part.to_local()[:, 0].to(by_class.device, copy=True)

    @contextmanager
    def initializing(self, head: nn.Module) -> Iterator[None]:
        """Whole parameters stand in for the sharded ones, which then get the first rank's."""
        from torch.distributed.tensor import distribute_tensor

        parameters = own_parameters(head)
        sharded = {name: value for name, value in parameters.items() if is_dtensor(value)}
        whole = {name: value.to_local().new_empty(value.shape) for name, value in sharded.items()}
        parameters.update(whole)
        try:
            yield
        finally:
            parameters.update(sharded)
        for name, value in sharded.items():
            part = distribute_tensor(whole[name], value.device_mesh, value.placements)
            value.to_local().copy_(part.to_local())


class GatheredTable(Table):
    """Every row, on every rank. Its gradient is dense, since FSDP reduces no other kind."""

    def __init__(self, rows: Table, mesh: Any) -> None:
        bias = None if rows.bias is None else _gathered(rows.bias)
        super().__init__(_gathered(rows.weight), bias, transform=rows.transform)
        self._mesh = mesh

    def replicated(self, parameter: Tensor) -> Tensor:
        """FSDP takes no scalar, and leaves the gradient of an ignored parameter as it is."""
        if is_dtensor(parameter):
            return _gathered(parameter)
        return MappedGradient.apply(parameter, self._mean)

    def _mean(self, grad: Tensor) -> Tensor:
        for group in self._mesh.get_all_groups():
            grad = Ranks(group).sum(grad)
        return grad / self._mesh.size()


def _gathered(tensor: Any) -> Tensor:
    """All of a `DTensor`. As under FSDP, its gradient is the mean over the ranks."""
    from torch.distributed.tensor import Partial

    if not is_dtensor(tensor):
        return tensor
    mesh = tensor.device_mesh
    on_device = tensor.to(mesh.device_type)  # it may be offloaded
    whole = on_device.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    return MappedGradient.apply(whole, functools.partial(torch.div, other=mesh.size()))
