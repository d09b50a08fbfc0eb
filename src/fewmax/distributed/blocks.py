"""A sharded table as a `DTensor` in class order, whatever the number of ranks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fewmax._kernels.cpu import memory
from fewmax.distributed.layout import Route, RowLayout

NUMBERS_AT_ONCE = 1 << 22


def empty_blocks(layout: RowLayout, like: Tensor) -> DTensor:
    """An uninitialised `DTensor` of V rows like those of `like`."""
    group, shape = layout.ranks.group, (layout.num_classes, *like.shape[1:])
    assert dist.group.WORLD is not None
    return DTensor.from_local(
        like.new_empty(len(_local_block(layout)), *like.shape[1:]),
        DeviceMesh.from_group(group or dist.group.WORLD, like.device.type),
        [Shard(0)],
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )


@torch.no_grad()
def to_blocks(layout: RowLayout, shard: Tensor) -> DTensor:
    blocks = empty_blocks(layout, shard)
    for piece, route in _pieces(layout, blocks.to_local()):
        piece.copy_(route.from_owners(shard[route.local_rows])[route.places])
    return blocks


@torch.no_grad()
def to_shard(layout: RowLayout, table: Tensor, device: torch.device) -> Tensor:
    """This rank's rows, of a `DTensor` or of a whole table."""
    if not isinstance(table, DTensor):
        return table[layout.row_classes(table.device)]
    block = table.redistribute(placements=[Shard(0)]).to_local().to(device)
    if len(block) != len(_local_block(layout)):
        raise ValueError("the DTensor is split across other ranks than the ShardedHead")
    shard = memory.empty_like(block.new_empty(layout.num_rows, *block.shape[1:]))
    for piece, route in _pieces(layout, block):
        shard[route.local_rows] = route.to_owners(piece[route.places.argsort()])
    return shard


def _local_block(layout: RowLayout) -> range:
    start = layout.ranks.rank * layout.most_rows
    return range(layout.num_classes)[start : start + layout.most_rows]


def _pieces(layout: RowLayout, block: Tensor) -> Iterator[tuple[Tensor, Route]]:
    """The block in pieces, to bound memory. Every rank has the same number."""
    first, rows = _local_block(layout).start, NUMBERS_AT_ONCE // math.prod(block.shape[1:]) + 1
    for start in range(0, layout.most_rows, rows):
        piece = block[start : start + rows]
        yield piece, Route(layout, first + start + torch.arange(len(piece), device=block.device))
