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
from fewmax._kernels.reference.scores import unit_length, widen

SAMPLE_ROWS, NUMBERS_AT_ONCE = 1 << 14, 1 << 22
NOISE = 0.1  # of the old rows' spread: enough to break ties
MASKED = 30.0  # a class whose bias is this far below the highest counts as masked


def typical_rows(weight: Tensor, bias: Tensor | None, retired: Tensor | None = None) -> Tensor:
    """The numbers of a sample of the rows that are neither retired nor masked by their bias."""
    if weight.is_meta:
        return torch.zeros(1, dtype=torch.long, device="cpu")
    is_live = weight.new_ones(len(weight), dtype=torch.bool)
    if retired is not None and not retired.all():  # as those of one shard may be
        is_live = ~retired.to(weight.device)
    if bias is not None and len(bias) == len(weight) > 0:
        levels = widen(bias.detach()).to(weight.device).nan_to_num(-torch.inf)
        is_live &= levels >= levels[is_live].max() - MASKED
    rows = is_live.nonzero()[:, 0].cpu()
    return rows[:: len(rows) // SAMPLE_ROWS + 1]


@torch.no_grad()
def with_rows(
    old: Tensor, rows: int, typical: Tensor, cosine: bool, out: Tensor | None = None
) -> Tensor:
    """`old`, cut or continued. It is the same on every rank, and uses no global random numbers.

    A new row starts near the mean of the `typical` ones. Its score is then near their mean score,
    which by Jensen's inequality gives it a probability of about 1 / V at most, in any context.
    """
    table = memory.new_empty(old, rows, *old.shape[1:]) if out is None else out
    table[: len(old)] = old[:rows]
    if rows > len(old) and not table.is_meta:
        sample = widen(old[typical]).to(table.device).nan_to_num(0, 0, 0)
        start = _on_sphere if cosine and old.dim() > 1 else _near_mean
        generator = torch.Generator(table.device).manual_seed(len(old))
        for piece in table[len(old) :].split(NUMBERS_AT_ONCE // table[0].numel() + 1):
            piece.copy_(start(sample, sample.new_empty(piece.shape).normal_(generator=generator)))
    return table


def _near_mean(sample: Tensor, noise: Tensor) -> Tensor:
    mean = sample.mean(0)
    spread = (sample - mean).square_().mean(0).sqrt()  # `std` is ten times as slow down columns
    return noise.mul_(NOISE * spread).add_(mean)


def _on_sphere(sample: Tensor, noise: Tensor) -> Tensor:
    """The mean of unit rows is short, and a cosine would stretch it. Noise fills it up instead."""
    mean = unit_length(sample).mean(0)
    axis = unit_length(mean)
    filling = unit_length(noise - (noise * axis).sum(1, keepdim=True) * axis)
    rows = mean + filling * (1 - mean.square().sum()).clamp(min=0).sqrt()
    return rows * sample.norm(dim=1).mean()


def is_smaller(saved: object, shape: tuple[int, ...]) -> bool:
    """Whether it is a table of this `shape` but for having fewer rows."""
    if not isinstance(saved, Tensor) or not saved.dim():
        return False
    return saved.shape[1:] == shape[1:] and 0 < len(saved) < shape[0]


def loaded_into(
    table: Tensor, saved: Tensor, typical: Tensor, cosine: bool, metadata: dict[str, Any]
) -> Tensor:
    """`saved`, grown to the size of `table`. Unless it will be assigned, it is built in `table`."""
    is_assigned = metadata.get("assign_to_params_buffers")
    return with_rows(saved, len(table), typical, cosine, None if is_assigned else table.detach())


@torch.no_grad()
def load_fewer_rows(
    layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]
) -> None:
    """Let a tied layer load a smaller table, as its head does.

    Only the head knows how new rows should start, so what it has already loaded stays.
    """
    bias = state.get(prefix + "bias")
    for name in ("weight", "bias"):
        table, saved = own_parameters(layer).get(name), state.get(prefix + name)
        if table is None or saved is None or not is_smaller(saved, table.shape):
            continue
        pairs = zip(table[: len(saved)].split(SAMPLE_ROWS), saved.split(SAMPLE_ROWS), strict=True)
        if not table.is_meta and all(rows.equal(loaded.to(rows)) for rows, loaded in pairs):
            state[prefix + name] = table.detach()
        else:
            typical = typical_rows(saved, bias)
            state[prefix + name] = loaded_into(table, saved, typical, False, metadata)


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
