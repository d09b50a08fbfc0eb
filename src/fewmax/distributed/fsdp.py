"""A `Head` under FSDP2, which gathers parameters only around the forward pass of their module."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from fewmax._compat import never_compiled, own_parameters
from fewmax._core.fully_sharded import FullySharded
from fewmax._core.tables import Table
from fewmax._peers import link
from fewmax._ranks import MappedGradient, Ranks
from fewmax.samplers import Sampler

_ranks_of_heads = WeakIdKeyDictionary()


class GatheredTable(Table):
    """Every row, on every rank. Its gradient is dense, since FSDP reduces no other."""

    def __init__(self, table: Table, mesh: DeviceMesh) -> None:
        vars(self).update(vars(table))
        self.weight, self.sparse, self._mesh = _gathered(table.weight), False, mesh
        self.bias = None if table.bias is None else _gathered(table.bias)

    def replicated(self, parameter: Tensor) -> Tensor:
        """FSDP takes no scalar, and leaves the gradient of an ignored parameter as it is."""
        if isinstance(parameter, DTensor):
            return _gathered(parameter)
        return MappedGradient.apply(parameter, self._mean)

    def _mean(self, grad: Tensor) -> Tensor:
        for group in self._mesh.get_all_groups():
            grad = Ranks(group).sum(grad)
        return grad / self._mesh.size()


@never_compiled
def gathered_table(head: FullySharded, table: Table) -> Table:
    """Also has the head's samplers learn from all ranks, so that a checkpoint holds for each."""
    weight: Any = table.weight
    mesh = weight.device_mesh if head._mesh is None else head._mesh
    if head not in _ranks_of_heads:
        is_world = mesh.size() == dist.get_world_size()
        _ranks_of_heads[head] = Ranks(None if is_world else mesh.get_all_groups()[-1])
    for part in head.modules():
        if isinstance(part, Sampler):
            link(part, _ranks_of_heads[head])
    return GatheredTable(table, mesh)


@contextmanager
def overwriting_whole(head: nn.Module) -> Iterator[None]:
    """Uninitialised whole parameters stand in for the sharded ones, which get the first rank's."""
    own = own_parameters(head)
    sharded = {name: each for name, each in own.items() if isinstance(each, DTensor)}
    whole = {name: each.to_local().detach().new_empty(each.shape) for name, each in sharded.items()}
    own.update(whole)
    try:
        yield
    finally:
        own.update(sharded)
    with torch.no_grad():
        for name, each in sharded.items():
            part = distribute_tensor(whole[name], each.device_mesh, each.placements)
            each.to_local().copy_(part.to_local())


def local_rows(by_row: Tensor, table: DTensor) -> Tensor:
    """The entries for this rank's rows of a sharded table, without communication."""
    mesh, column = table.device_mesh, by_row[:, None].expand(table.shape)
    part = distribute_tensor(column, mesh, table.placements, src_data_rank=None).to_local()
    return part[:, 0].to(by_row.device, copy=True)


def _gathered(tensor: Tensor) -> Tensor:
    """All of a `DTensor`. As under FSDP, its gradient is the mean of the ranks'."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    on_device: Any = tensor.to(mesh.device_type)  # it may be offloaded
    whole = on_device.full_tensor(grad_placements=[Partial()] * mesh.ndim)
    return MappedGradient.apply(whole, functools.partial(torch.div, other=mesh.size()))
