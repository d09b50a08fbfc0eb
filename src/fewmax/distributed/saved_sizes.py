"""What to read for a head whose checkpoint has fewer classes, or other optional keys."""

import torch
from torch import Tensor, nn

from fewmax._compat import own_parameters
from fewmax._core.catalogue.retired import RETIRED
from fewmax._core.growth import is_smaller
from fewmax._heads import saved_options
from fewmax._heads.base import HeadBase
from fewmax._heads.loading import FIXED_BIAS, CatalogueState
from fewmax._legacy.samplers import fit_keys
from fewmax.distributed.blocks import empty_blocks
from fewmax.distributed.placement import Placement
from fewmax.distributed.sharded_head import ShardedHead
from fewmax.samplers import HardNegatives
from fewmax.samplers.table import TableSampler
from fewmax.two_tower import TwoTowerHead


def fit_to_saved(model: nn.Module, state: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    """Change the model's `state` to the keys and shapes of `saved`, where its heads load those.

    A tied table is the same object under each of its names in `saved`.
    """
    for name, head in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(head, HeadBase):
            _fit_optional_keys(head, prefix, state, saved)
        if isinstance(head, TableSampler):
            fit_keys(state, saved, prefix)
        if isinstance(head, TwoTowerHead):
            _fit_towers(prefix, state, saved)
        has_table = prefix + "weight" in saved and prefix + "weight" in state
        if not (isinstance(head, CatalogueState) and has_table):
            continue
        optional = [prefix + RETIRED, prefix + FIXED_BIAS]
        if own_parameters(head).get("bias") is None:
            state.pop(prefix + "bias", None)
            optional += [prefix + "bias"] * (prefix + FIXED_BIAS in saved)
        for key in optional:
            state.pop(key, None)
        keys = set(optional)
        tables = {id(saved.get(prefix + each)) for each in ("weight", "bias")}
        if is_smaller(saved[prefix + "weight"], state[prefix + "weight"].shape):
            keys |= {key for key in state if key.startswith(prefix + "sampler.")}
            keys |= {key for key in state if id(saved.get(key)) in tables}
        for key in sorted(keys & saved.keys()):
            if isinstance(head, ShardedHead) and id(like := saved[key]) in tables:
                row = head.weight.new_empty(0, *like.shape[1:], dtype=like.dtype)
                state[key] = empty_blocks(Placement(len(like), head._ranks), row)
            else:
                state[key] = torch.empty_like(saved[key], device="cpu")


def _fit_towers(prefix: str, state: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    state.pop(prefix + RETIRED, None)
    for key, tensor in saved.items():
        has_grown = key.startswith(prefix) and key in state and is_smaller(tensor, state[key].shape)
        if has_grown or key == prefix + RETIRED:
            state[key] = torch.empty_like(tensor, device="cpu")


def _fit_optional_keys(
    head: HeadBase, prefix: str, state: dict[str, Tensor], saved: dict[str, Tensor]
) -> None:
    """The head's options, and the keys of a sampler that takes the state of others."""
    starts = [prefix + saved_options.KEY]
    if head._has_default_sampler or isinstance(head.sampler, HardNegatives):
        starts.append(prefix + "sampler.")
    for key in [key for key in state if key.startswith(tuple(starts))]:
        del state[key]
    for key in [key for key in saved if key.startswith(tuple(starts))]:
        state[key] = torch.empty_like(saved[key], device="cpu")
