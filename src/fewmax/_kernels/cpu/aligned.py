"""The kernels' arrays: they start on a cache line, and large ones reuse earlier ones' memory."""

import math
import weakref
from collections.abc import Callable

import numpy as np

from fewmax._kernels.cpu.jit import Floats

CACHE_LINE_FLOATS = 16
MIN_ALIGNED = 8192  # floats. For fewer, aligning costs more than it saves
MIN_RECYCLED, MAX_KEPT = 1 << 16, 1 << 26  # floats: of one array, and of all that lie unused

_unused: dict[int, list[Floats]] = {}  # by size. Each change is atomic, so threads need no lock


def padded(size: int) -> int:
    """Round a row's length up to whole cache lines, so that no two rows share a line."""
    return size + -size % CACHE_LINE_FLOATS


def aligned_empty(*shape: int) -> Floats:
    return _aligned(np.empty, shape)


def aligned_zeros(*shape: int) -> Floats:
    return _aligned(np.zeros, shape)


def recycled(*shape: int) -> Floats:
    """`aligned_empty`, for an array that every step makes anew, in the memory of an earlier one.

    The system clears new memory page by page, which takes longer than to fill it with results.
    """
    if (size := math.prod(shape)) < MIN_ALIGNED:
        return np.empty(shape, np.float32)
    if not MIN_RECYCLED <= size <= MAX_KEPT:
        return aligned_empty(*shape)
    rounded = size + -size % (1 << size.bit_length() - 3)  # sizes vary a little from step to step
    try:
        memory = _unused[rounded].pop()
    except (KeyError, IndexError):
        memory = aligned_empty(rounded)
    # Every view, and every tensor made from one, keeps this array alive.
    owner = np.frombuffer(memory.data, np.float32, size)
    weakref.finalize(owner, _keep, memory).atexit = False  # an exit handler may still use it
    return owner.reshape(shape)


def _keep(memory: Floats) -> None:
    if sum(size * len(alike) for size, alike in _unused.copy().items()) + memory.size > MAX_KEPT:
        _unused.clear()
    _unused.setdefault(memory.size, []).append(memory)


def _aligned(new: Callable[..., Floats], shape: tuple[int, ...]) -> Floats:
    if (size := math.prod(shape)) < MIN_ALIGNED:
        return new(shape, np.float32)
    buffer = new(size + CACHE_LINE_FLOATS, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % CACHE_LINE_FLOATS
    return buffer[start : start + size].reshape(shape)
