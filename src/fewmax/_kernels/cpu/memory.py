"""Large buffers that are quick to fill."""

import math

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import PLAIN_TENSORS
from fewmax._kernels.cpu.aligned import MAX_KEPT, aligned_empty, aligned_zeros, recycled

_HUGE_PAGE_BYTES = 4 << 20  # from this size on, NumPy asks Linux for huge pages


def empty(*shape: int) -> Tensor:
    """`torch.empty`, but on huge pages where the system has them.

    With ordinary pages, faulting in a fresh buffer costs more than computing its contents, and
    each random row of a table misses the TLB.
    """
    if 4 * math.prod(shape) < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.from_numpy(aligned_empty(*shape))


def zeros(*shape: int) -> Tensor:
    """For a gradient that every step makes anew. Old pages are quicker to clear than new ones."""
    if math.prod(shape) > MAX_KEPT:
        return torch.from_numpy(aligned_zeros(*shape))
    return torch.from_numpy(recycled(*shape)).zero_()


def empty_like(tensor: Tensor) -> Tensor:
    """`torch.empty_like`, for a table whose rows are visited at random."""
    if tensor.is_contiguous() and type(tensor) in PLAIN_TENSORS:
        return new_empty(tensor, *tensor.shape)
    return torch.empty_like(tensor)


def new_empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, on huge pages if it is a large tensor on the CPU."""
    dtype = dtype or like.dtype
    size = dtype.itemsize * math.prod(shape)
    if size < _HUGE_PAGE_BYTES or not like.is_cpu or type(like) not in PLAIN_TENSORS:
        return like.new_empty(shape, dtype=dtype)
    memory = aligned_empty(-(-size // 4)).view(np.uint8)[:size]
    return torch.from_numpy(memory).view(dtype).view(shape).data  # `data` is no view
