"""Read the state of a sampler that had fewer classes."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fewmax._compat import own_buffers
from fewmax._legacy.samplers import current_keys
from fewmax.samplers.base import Sampler
from fewmax.samplers.stored import StoredSampler
from fewmax.samplers.unigram import Unigram


def load_grown(
    sampler: Sampler | None,
    state: dict[str, Any],
    prefix: str,
    size: int,
    device: torch.device,
    is_meta: bool = False,
) -> Sampler | None:
    """Load a state of `size` classes, and grow it in `state` too. Returns the saved sampler.

    A `Unigram` keeps the counts that it was built with, since only they cover the new classes.
    Counts that are all equal say nothing, and give way to the saved ones.
    """
    saved = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    if sampler is None or not current_keys(saved) >= current_keys(sampler.state_dict()):
        return None
    smaller = as_saved(sampler, saved, size, device)
    if is_meta:
        sampler.to_empty(device=device)  # it keeps its values
    with suppress(NotImplementedError):  # one that cannot grow stays as it was built
        grown = smaller.with_num_classes(sampler.num_classes).state_dict()
        for name, part in sampler.named_modules(remove_duplicate=False):
            if isinstance(part, Unigram) and part.log_prior().diff().any():
                grown.update(part.state_dict(prefix=f"{name}.".lstrip(".")))
        sampler.load_state_dict(grown)
    for key in saved:
        if current_keys([key]) != {key}:
            del state[prefix + key]
    state.update(sampler.state_dict(prefix=prefix))
    return smaller


def as_saved(
    sampler: Sampler, state: dict[str, Tensor], num_classes: int, device: torch.device
) -> Sampler:
    """The sampler that saved `state`, if it was built like this one but for `num_classes`."""
    smaller = copy.deepcopy(sampler)
    state = {name: value.to(device, copy=True) for name, value in state.items()}
    for name, part in smaller.named_modules():
        if not isinstance(part, Sampler) or part.num_classes != sampler.num_classes:
            continue
        if isinstance(part, StoredSampler):
            part.refit(device, num_classes=num_classes, _retired=None)
            continue
        part.num_classes = num_classes
        for key, buffer in part.named_buffers(recurse=False):
            is_by_class = buffer.shape[:1] == (sampler.num_classes,)
            cut = buffer[:num_classes] if is_by_class else buffer  # for one that is never saved
            own_buffers(part)[key] = state.get(f"{name}.{key}".lstrip("."), cut)
    smaller.load_state_dict(state, strict=False)
    return smaller
