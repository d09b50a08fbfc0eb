"""Training on several devices, through `torch.distributed`."""

from fewmax.distributed.checkpoint import load, save
from fewmax.distributed.data_parallel import DataParallel
from fewmax.distributed.sharded_head import ShardedHead

__all__ = ["DataParallel", "ShardedHead", "load", "save"]
