"""Arrays that start on a cache line."""

import math

import numpy as np

from fewmax._kernels.cpu.jit import Floats

CACHE_LINE_FLOATS = 16


def padded(size: int) -> int:
    """For rows that fill whole cache lines, so that no two share one."""
    return size + -size % CACHE_LINE_FLOATS


def aligned_empty(*shape: int) -> Floats:
    return _align(np.empty(math.prod(shape) + CACHE_LINE_FLOATS, np.float32), shape)


def aligned_zeros(*shape: int) -> Floats:
    return _align(np.zeros(math.prod(shape) + CACHE_LINE_FLOATS, np.float32), shape)


def _align(buffer: Floats, shape: tuple[int, ...]) -> Floats:
    start = -buffer.ctypes.data // buffer.itemsize % CACHE_LINE_FLOATS
    return buffer[start : start + math.prod(shape)].reshape(shape)
