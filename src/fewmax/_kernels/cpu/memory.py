"""Large float32 buffers that are quick to fill."""

import math

import torch
from torch import Tensor

from fewmax._kernels.cpu.aligned import aligned_empty

_HUGE_PAGE_BYTES = 4 << 20  # from this size on, NumPy asks Linux for huge pages


def empty(*shape: int) -> Tensor:
    """`torch.empty`, but on huge pages where the system has them.

    With ordinary pages, faulting in a fresh buffer costs more than computing its contents, and
    each random row of a table misses the TLB.
    """
    if 4 * math.prod(shape) < _HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    return torch.from_numpy(aligned_empty(*shape))
