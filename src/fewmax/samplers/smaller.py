"""Read the state of a sampler that had fewer classes."""

import copy

import torch
from torch import Tensor

from fewmax._compat import own_buffers
from fewmax.samplers.base import Sampler
from fewmax.samplers.stored import StoredSampler


def as_saved(
    sampler: Sampler, state: dict[str, Tensor], num_classes: int, device: torch.device
) -> Sampler:
    """The sampler that saved `state`, if it was built like this one but for `num_classes`."""
    smaller = copy.deepcopy(sampler)
    state = {name: value.to(device, copy=True) for name, value in state.items()}
    for name, part in smaller.named_modules():
        if not isinstance(part, Sampler) or part.num_classes != sampler.num_classes:
            continue
        part._retired = None
        if isinstance(part, StoredSampler):
            part._resize(device, num_classes=num_classes)
            continue
        part.num_classes = num_classes
        for key, buffer in part.named_buffers(recurse=False):
            is_by_class = buffer.shape[:1] == (sampler.num_classes,)
            cut = buffer[:num_classes] if is_by_class else buffer  # for one that is never saved
            own_buffers(part)[key] = state.get(f"{name}.{key}".lstrip("."), cut)
    smaller.load_state_dict(state, strict=False)
    return smaller
