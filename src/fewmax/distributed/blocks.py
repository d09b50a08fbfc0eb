"""A sharded table as a `DTensor` in class order, whatever the number of ranks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fewmax._kernels.cpu import memory
from fewmax.distributed.placement import Placement, Route

NUMBERS_AT_ONCE = 1 << 22


def empty_blocks(placement: Placement, like: Tensor) -> DTensor:
    """An uninitialised `DTensor` of V rows like those of `like`."""
    group, shape = placement.ranks.group, (placement.num_classes, *like.shape[1:])
    assert dist.group.WORLD is not None
    return DTensor.from_local(
        like.new_empty(len(_own_block(placement)), *like.shape[1:]),
        DeviceMesh.from_group(group or dist.group.WORLD, like.device.type),
        [Shard(0)],
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )


@torch.no_grad()
def to_blocks(placement: Placement, shard: Tensor) -> DTensor:
    blocks = empty_blocks(placement, shard)
    for piece, route in _pieces(placement, blocks.to_local()):
        piece.copy_(route.from_owners(shard[route.own_rows])[route.places])
    return blocks


@torch.no_grad()
def to_shard(placement: Placement, table: Tensor, device: torch.device) -> Tensor:
    """This rank's rows, of a `DTensor` or of a whole table."""
    if not isinstance(table, DTensor):
        return table[placement.row_classes(table.device)]
    block = table.redistribute(placements=[Shard(0)]).to_local().to(device)
    if len(block) != len(_own_block(placement)):
        raise ValueError("the DTensor is split across other ranks than the ShardedHead")
    shard = memory.empty_like(block.new_empty(placement.num_rows, *block.shape[1:]))
    for piece, route in _pieces(placement, block):
        shard[route.own_rows] = route.to_owners(piece[route.places.argsort()])
    return shard


def _own_block(placement: Placement) -> range:
    start = placement.ranks.rank * placement.most_rows
    return range(placement.num_classes)[start : start + placement.most_rows]


def _pieces(placement: Placement, block: Tensor) -> Iterator[tuple[Tensor, Route]]:
    """The block in pieces, to bound memory. Every rank has the same number."""
    first, rows = _own_block(placement).start, NUMBERS_AT_ONCE // math.prod(block.shape[1:]) + 1
    for start in range(0, placement.most_rows, rows):
        piece = block[start : start + rows]
        yield piece, Route(placement, first + start + torch.arange(len(piece), device=block.device))
