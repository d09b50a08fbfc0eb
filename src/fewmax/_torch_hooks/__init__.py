"""What fewmax changes in torch for the whole process. docs/hooks.md describes it for users."""

import functools

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from fewmax._compat import wrap_total_norm
from fewmax._torch_hooks import ddp, shard_norms, sparse_ops


def install(*, has_sparse: bool = True, has_shards: bool = False) -> None:
    """Let torch's clipping and DDP take sparse tables. Calling it again changes nothing.

    Args:
        has_sparse: without sparse tables, only let DDP notice that a head is resized.
        has_shards: also make torch's clipping take the norm of a table that is split across ranks.
    """
    if torch.compiler.is_compiling():
        return
    _hook_ddp()
    if has_sparse:
        sparse_ops.register()
    if has_shards:
        _hook_shards()


@functools.cache
def _hook_ddp() -> None:
    register_module_module_registration_hook(ddp.notice_ddp)


@functools.cache
def _hook_shards() -> None:
    wrap_total_norm(shard_norms.total_norm)
    register_module_module_registration_hook(ddp.hide_shards_from_lightning)
