"""A sparse head inside PyTorch's own DDP, as Lightning, accelerate and `Trainer` build it.

DDP takes sparse gradients only from `nn.Embedding`, and not over NCCL. So it is told to ignore the
model's tables, and only their touched rows are exchanged.
fewmax's `DataParallel` goes the same way, and only asks for more tables.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from fewmax._compat import (
    DDP_IGNORED,
    ddp_ignored_names,
    is_joining,
    let_ddp_reduce_nothing,
    never_compiled,
)
from fewmax._ranks import Ranks
from fewmax._torch_hooks.model_tables import INSTEAD_OF_JOIN, ModelTables, head_tables

_tables_of = WeakIdKeyDictionary()  # each DDP that needs them


def notice_ddp(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Frameworks build DDP themselves, and a module is told nothing when it is wrapped."""
    if name == "module" and isinstance(parent, DistributedDataParallel) and module is not None:
        take_over_tables(parent, module)


def hide_shards_from_lightning(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Outside `fit` it builds no DDP, and would copy the first rank's shard over the others."""
    if module is None or not hasattr(type(parent), "validation_step"):
        return
    for prefix, part in module.named_modules(prefix=name):
        if (tables := head_tables(part)) and tables.shards:
            shards = {f"{prefix}.weight", f"{prefix}.bias"}
            setattr(parent, DDP_IGNORED, shards.union(getattr(parent, DDP_IGNORED, ())))


def request_tables(ddp: DistributedDataParallel, tables: ModelTables) -> None:
    """Before DDP's constructor: take over these tables, even if no head trains them."""
    _tables_of[ddp] = tables


def take_over_tables(ddp: DistributedDataParallel, module: nn.Module) -> None:
    """Called from DDP's constructor. A model that DDP can handle by itself is left to it."""
    is_requested = ddp in _tables_of
    tables = _tables_of[ddp] if is_requested else ModelTables(module)
    if not (is_requested or tables.dense or tables.of_heads):
        return
    if (ignored := ddp_ignored_names(ddp)) is None:
        return
    if sizes := [(weight, len(weight)) for weight in tables.dense if weight.requires_grad]:
        ddp.register_forward_pre_hook(functools.partial(_check_not_resized, sizes))
    needy = [table for table in tables.of_heads if table.requires_grad or table in tables.shards]
    if needy or is_requested:
        _start(ddp, tables)
        ignored |= tables.names()
        spare = next(iter(needy or module.parameters())).new_zeros(1)
        let_ddp_reduce_nothing(ddp, spare.requires_grad_())
        ddp.register_forward_pre_hook(_before_forward)


def _check_not_resized(sizes: list[tuple[torch.Tensor, int]], *_: Any) -> None:
    """DDP would go on without averaging that table's gradient."""
    if any(weight.shape[0] != rows for weight, rows in sizes):
        raise RuntimeError("a head with dense gradients has been resized; wrap the model again")


def _start(ddp: DistributedDataParallel, tables: ModelTables) -> None:
    tables.start(ddp, Ranks(ddp.process_group))
    _tables_of[ddp] = tables


@never_compiled
def _before_forward(ddp: DistributedDataParallel, inputs: Any) -> None:
    if is_joining(ddp):
        raise NotImplementedError(f"a sparse Head cannot train under join(): {INSTEAD_OF_JOIN}")
    if torch.is_grad_enabled():
        if ddp not in _tables_of:  # a copy
            _start(ddp, ModelTables(ddp.module))
        _tables_of[ddp].syncs = ddp.require_backward_grad_sync
