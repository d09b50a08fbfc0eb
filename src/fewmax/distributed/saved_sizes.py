"""What to read for a head whose checkpoint has fewer classes, or other optional keys."""

import torch
from torch import Tensor, nn

from fewmax._core.catalogue.growth import is_smaller
from fewmax._heads import saved_options
from fewmax._heads.base import HeadBase
from fewmax._heads.retiring import has_fixed_bias
from fewmax._heads.state import FIXED_BIAS, RETIRED
from fewmax._legacy.samplers import fit_keys
from fewmax.distributed.blocks import empty_blocks
from fewmax.distributed.sharded_head import ShardedHead
from fewmax.samplers.table import TableSampler


def fit_to_saved(model: nn.Module, state: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    """Change the model's `state` to the keys and shapes of `saved`, where its heads load those.

    A tied table is the same object under each of its names in `saved`.
    """
    for name, part in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(part, TableSampler):
            fit_keys(state, saved, prefix)
        if not isinstance(part, HeadBase):
            continue
        tables = {id(saved.get(prefix + name)) for name in ("weight", "bias")}
        for key in sorted(_keys_to_follow(part, prefix, state, saved)):
            state.pop(key, None)
            if (like := saved.get(key)) is None:
                continue
            if isinstance(part, ShardedHead) and id(like) in tables:
                row = part.weight.new_empty(0, *like.shape[1:], dtype=like.dtype)
                state[key] = empty_blocks(part.placement.layout(len(like)), row)
            else:
                state[key] = torch.empty_like(like, device="cpu")


def _keys_to_follow(
    head: HeadBase, prefix: str, state: dict[str, Tensor], saved: dict[str, Tensor]
) -> set[str]:
    """The keys that the head loads in whatever shape the checkpoint has, or does without."""
    keys = {prefix + key for key in (saved_options.KEY, RETIRED, FIXED_BIAS)}
    of_sampler = {key for key in (*state, *saved) if key.startswith(f"{prefix}sampler.")}
    if head.has_default_sampler or (head.sampler is not None and head.sampler.is_adaptive):
        keys |= of_sampler
    if has_fixed_bias(head) or prefix + FIXED_BIAS in saved:
        keys.add(prefix + "bias")
    both = state.keys() & saved.keys()
    smaller = {key for key in both if is_smaller(saved[key], state[key].shape)}
    if not head.has_table:
        keys |= {key for key in smaller if key.startswith(prefix)}
    elif prefix + "weight" in smaller:
        tables = {id(saved.get(prefix + name)) for name in ("weight", "bias")}
        keys |= {key for key in both if key in of_sampler or id(saved[key]) in tables}
    return keys
