"""A table with more rows: how they start, the memory for them, and its parameter's new data."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fewmax._app.system import usable_memory
from fewmax._compat import own_parameters
from fewmax._kernels.cpu import memory
from fewmax._kernels.reference.scores import widen

SAMPLE_ROWS, NUMBERS_AT_ONCE = 1 << 14, 1 << 22
NOISE = 0.1  # of the old rows' spread: enough to break ties


@torch.no_grad()
def with_rows(old: Tensor, rows: int, out: Tensor | None = None) -> Tensor:
    """`old`, cut or continued. It is the same on every rank, and uses no global random numbers.

    A new row starts near the mean of the old ones. Its score is then near their mean score, which
    by Jensen's inequality gives it a probability of about 1 / V at most, in any context.
    """
    table = memory.new_empty(old, rows, *old.shape[1:]) if out is None else out
    table[: len(old)] = old[:rows]
    if rows > len(old) and not table.is_meta:
        sample = widen(old[:: len(old) // SAMPLE_ROWS + 1]).to(table.device)
        spread, mean = torch.std_mean(sample.nan_to_num(neginf=0), 0, correction=0)
        generator = torch.Generator(table.device).manual_seed(len(old))
        for piece in table[len(old) :].split(NUMBERS_AT_ONCE // mean.numel() + 1):
            noise = mean.new_empty(piece.shape).normal_(generator=generator)
            piece.copy_(noise.mul_(NOISE * spread).add_(mean))
    return table


def is_smaller(saved: object, shape: tuple[int, ...]) -> bool:
    """Whether it is a table of this `shape` but for having fewer rows."""
    if not isinstance(saved, Tensor) or not saved.dim():
        return False
    return saved.shape[1:] == shape[1:] and 0 < len(saved) < shape[0]


def loaded_into(own: Tensor, saved: Tensor, metadata: dict[str, Any]) -> Tensor:
    """What a state is to hold for `own`. Unless it is to be assigned, it is `own`, filled now."""
    is_assigned = metadata.get("assign_to_params_buffers")
    return with_rows(saved, len(own), None if is_assigned else own.detach())


def load_fewer_rows(
    layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """A hook that lets a tied layer load a smaller table, as its head does."""
    for name in ("weight", "bias"):
        own = own_parameters(layer).get(name)
        if own is not None and is_smaller(state.get(prefix + name), own.shape):
            state[prefix + name] = loaded_into(own, state[prefix + name], metadata)


def replace_data(tensor: Tensor, data: Tensor, grad: Tensor | None) -> None:
    """The object stays, so optimizers, tied layers and hooks still hold it."""
    tensor.grad = None
    # While an old loss lives, so does the gradient's accumulator, which expects the old shape.
    # Autograd drops it only for a change of type.
    tensor.data = data.new_empty(0, dtype=torch.complex64)
    tensor.data, tensor.grad = data, grad
    torch.autograd.graph.increment_version(tensor)


def check_free_memory(needed: int, held: int, purpose: str) -> None:
    """Linux grants more memory than it has, and then kills the process that uses it."""
    free = usable_memory() - held
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text()):
            free = min(free, 1024 * int(found[1]))
    if needed > free:
        raise MemoryError(
            f"{purpose} needs {needed / 1e9:,.1f} GB more memory, and {max(free, 0) / 1e9:,.1f} "
            "are free; nothing has changed"
        )
