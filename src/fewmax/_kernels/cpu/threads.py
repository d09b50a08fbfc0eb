"""Run kernels on torch's tensors, and on as many threads as torch uses."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import FAST_MATH, Arguments, compile_kernel

# Rows go to tasks in turns, a run at a time. Sorted rows start with the frequent ones, whose
# cost differs, so a thread must not get one end of the list.
TASKS = 64
RUN = 8

# `prange` counts in unsigned integers, whose arithmetic with signed ones gives floats.
signed = cast(Callable[[int], int], np.int64)

# Numba's fallback thread pool aborts the process when two Python threads enter it.
_launch_lock = threading.Lock()
_launching_process: int | None = None


def can_launch() -> bool:
    """False in a fork of a process that ran a kernel: OpenMP would end it at the first launch."""
    return _launching_process in (None, os.getpid())


def parallel(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Compile a kernel whose `prange` loop runs on as many threads as torch uses."""
    kernel = compile_kernel(function, fastmath=FAST_MATH, parallel=True)

    @functools.wraps(function)
    def launch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        global _launching_process
        _launching_process, threads = os.getpid(), torch.get_num_threads()
        with _launch_lock:
            previous = numba.get_num_threads()
            if torch.get_num_threads() != threads:  # starting Numba resets a shared OpenMP pool
                torch.set_num_threads(threads)
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            try:
                kernel(*args, **kwargs)
            finally:
                numba.set_num_threads(previous)

    return launch


def array(tensor: torch.Tensor) -> NDArray[Any]:
    """A contiguous tensor's own memory, or a contiguous copy of any other."""
    return tensor.contiguous().numpy(force=True)
