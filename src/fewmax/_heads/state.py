"""What a head adds to its `state_dict`, and how it loads the state of one with fewer classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fewmax._compat import own_parameters
from fewmax._core.catalogue import growth
from fewmax._core.catalogue.retired import resized_flags
from fewmax._heads import retiring, saved_options
from fewmax._heads.base import HeadBase, device_of_head
from fewmax._heads.resizing import typical_rows
from fewmax._heads.table import tables_of
from fewmax.samplers.base import device_of
from fewmax.samplers.smaller import load_grown

# A state has these keys only while it needs them.
RETIRED, FIXED_BIAS = "retired", "has_fixed_bias"
State = dict[str, Any]


def add_to_state(head: HeadBase, state: State, prefix: str) -> None:
    """After the head's parameters, and before its sampler's state."""
    saved_options.write(head, state, prefix)
    if head.retired_flags is not None:
        state[prefix + RETIRED] = head.retired_flags.clone()
    if retiring.has_fixed_bias(head):
        state[prefix + FIXED_BIAS] = torch.ones((), dtype=torch.bool, device="cpu")
    for name in tables_of(head):
        if prefix + name in state:
            state[prefix + name] = head.placement.to_state(state[prefix + name], head.num_classes)
    if head.has_table and head.sampler is not None and not head.weight.is_meta:
        head.sampler.create_state(head.weight)  # in-place loaders restore only the keys that exist


@contextmanager
def loading(head: HeadBase, state: State, prefix: str, metadata: State) -> Iterator[None]:
    """Fit `state` and the head to each other, around torch's own loading of the parameters."""
    saved_options.load(head, state, prefix, metadata)
    flags, is_fixed = (state.pop(prefix + key, None) for key in (RETIRED, FIXED_BIAS))
    find_size = _saved_size if head.has_table else _saved_size_of_towers
    size, is_whole = find_size(head, state, prefix, flags)
    device, smaller_sampler = device_of_head(head), None
    is_meta = device.type == "meta"
    flags = _checked_flags(flags, prefix, size, None if is_meta else device)
    if is_whole and head.has_table:
        retiring.set_fixed_bias(head, is_fixed is not None)
    if size < head.num_classes:
        retiring.check_bias_can_shift(head, "load a state of fewer classes")
        if is_meta:  # the state will be assigned, and the sampler needs a real device now
            device = state.get(prefix + "weight", torch.empty(0, device="cpu")).device
        smaller_sampler = load_grown(
            head.sampler, state, f"{prefix}sampler.", size, device, is_meta
        )
    if is_whole or flags is not None:
        retiring.set_retired(head, resized_flags(flags, head.num_classes))
    grow = _grow_tables if head.has_table else _grow_encoder
    typical = grow(head, state, prefix, metadata, size, flags)

    yield

    weight, sampler = own_parameters(head).get("weight"), head.sampler
    is_left_on_meta = sampler is not None and device_of(sampler) == torch.device("meta")
    if sampler is not None and is_left_on_meta and weight is not None and not weight.is_meta:
        sampler.to_empty(device=weight.device)  # after assign=True. It keeps its values
    if smaller_sampler is not None and head.loss.omits_log_q:
        smaller_sampler.observe_retired(flags)
        before = retiring.corrections(head, smaller_sampler, flags)
        after = retiring.corrections(head, sampler, head.retired_flags)
        retiring.shift_bias(head, before, after, typical)


@torch.inference_mode(False)
def _checked_flags(
    flags: Tensor | None, prefix: str, size: int, device: torch.device | None
) -> Tensor | None:
    """A copy of a state's flags, or None if they mark nothing."""
    if flags is not None and (flags.shape != (size,) or flags.all()):
        raise RuntimeError(f"{prefix}{RETIRED} must mark some of {size} classes, not all")
    if flags is None or not flags.any():
        return None
    return flags.to(device or flags.device, torch.bool, copy=True)


def _saved_size(head: HeadBase, state: State, prefix: str, _: object) -> tuple[int, bool]:
    """The state's number of classes, and whether it holds a table that the head can load."""
    saved: Any = state.get(prefix + "weight", state.get(prefix + "bias"))
    width = head.weight.shape[1:] if prefix + "weight" in state else ()
    size = len(saved) if growth.is_smaller(saved, (head.num_classes, *width)) else head.num_classes
    return size, getattr(saved, "shape", None) == (size, *width)


def _grow_tables(
    head: HeadBase, state: State, prefix: str, metadata: State, size: int, flags: Tensor | None
) -> Tensor | None:
    """Leave this process's rows in `state`, grown. Returns those that the new ones resemble."""
    tables = {prefix + name: t for name, t in tables_of(head).items() if prefix + name in state}
    for key, table in tables.items():
        shape = (head.num_classes, *table.shape[1:])
        state[key] = head.placement.from_state(key, state[key], shape, table)
    smaller = [key for key, table in tables.items() if growth.is_smaller(state[key], table.shape)]
    if size == head.num_classes or not smaller:
        return None
    first = state[smaller[0]]
    typical = typical_rows(head, first, state.get(prefix + "bias"), flags)
    for key in smaller:
        if len(saved := state[key]) == len(first):  # otherwise torch names the mismatch
            state[key] = growth.loaded_into(tables[key], saved, typical, head.cosine, metadata)
    return typical


def _by_class(head: HeadBase, state: State, prefix: str) -> dict[str, Tensor]:
    """The tensors that have a row for each class, and fewer rows in the state."""
    tensors: dict[str, Tensor] = dict(head.named_buffers(prefix[:-1], remove_duplicate=False))
    tensors.update(head.named_parameters(prefix[:-1], remove_duplicate=False))
    return {
        key: tensor
        for key, tensor in tensors.items()
        if growth.is_smaller(state.get(key), tensor.shape)
        and len(tensor) - _spare_rows(key, prefix) == head.num_classes
    }


def _spare_rows(key: str, prefix: str) -> int:
    """A sampler that counts has one more row, for padding."""
    return int(key.startswith(f"{prefix}sampler.") and key.endswith(".counts"))


def _saved_size_of_towers(
    head: HeadBase, state: State, prefix: str, flags: Tensor | None
) -> tuple[int, bool]:
    """Whatever has a row for each class shows the size."""
    sizes = [len(state[key]) - _spare_rows(key, prefix) for key in _by_class(head, state, prefix)]
    size = min([*sizes, head.num_classes, head.num_classes if flags is None else flags.numel()])
    return size, all(key in state for key, _ in head.named_parameters(prefix[:-1]))


def _grow_encoder(
    head: HeadBase, state: State, prefix: str, _: State, size: int, flags: Tensor | None
) -> None:
    """New rows that are learned start near the saved ones. Fixed features stay as they are."""
    for key, table in _by_class(head, state, prefix).items():
        if len(saved := state[key]) == size and table.requires_grad:
            typical = growth.typical_rows(saved, None, flags)
            state[key] = growth.with_rows(saved, len(table), typical, cosine=False)
        elif len(saved) == size:
            state[key] = torch.cat([saved.to(table), table[size:]])
