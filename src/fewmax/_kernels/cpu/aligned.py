"""Arrays that start on a cache line."""

import math

import numpy as np

from fewmax._kernels.cpu.jit import Floats

CACHE_LINE_FLOATS = 16


def aligned_empty(*shape: int) -> Floats:
    size = math.prod(shape)
    buffer = np.empty(size + CACHE_LINE_FLOATS, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % CACHE_LINE_FLOATS
    return buffer[start : start + size].reshape(shape)
