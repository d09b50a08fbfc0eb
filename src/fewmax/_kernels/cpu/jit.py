"""How kernels are compiled, cached and launched."""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from fewmax._kernels import formula

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Rows go to tasks in turns, a run at a time. Sorted rows start with the frequent ones, whose
# cost differs, so a thread must not get one end of the list.
TASKS = 64
RUN = 8

# `prange` counts in unsigned integers, whose arithmetic with signed ones gives floats.
signed = cast(Callable[[int], int], np.int64)

# Enough freedom to vectorise sums. NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz"}
# Numba's fallback thread pool aborts the process when two Python threads enter it.
_launch_lock = threading.Lock()
_launching_process: int | None = None

# Numba notices a change only in a kernel's own file, not in the helpers compiled into it.
# With this in each kernel's name, a change to any of them starts a new cache.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(formula.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


def can_launch() -> bool:
    """False in a fork of a process that ran a kernel: OpenMP would end it at the first launch."""
    return _launching_process in (None, os.getpid())


def _compile(function: Callable[..., Any], **options: Any) -> Any:
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    options.update(nogil=True, error_model="numpy")
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package nor the user's cache folder is writable
        return numba.njit(function, **options)


def exact(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile with arithmetic in the order written, so that every machine agrees."""
    return _compile(function)


def serial(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile a vectorised helper for kernels to call. It may not allocate.

    It counts no references: threads would fight over the counts of the arrays that they share.
    """
    return _compile(function, fastmath=_FAST_MATH, _nrt=False)


def parallel(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Compile a kernel whose `prange` loop runs on as many threads as torch uses."""
    kernel = _compile(function, fastmath=_FAST_MATH, parallel=True)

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
