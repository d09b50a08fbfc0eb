"""How kernels are compiled and cached."""

import gc
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np
from numba.core import event
from numpy.typing import NDArray

from fewmax._compat import (
    NO_C_WRAPPER,
    NO_PYTHON_WRAPPER,
    NO_REFERENCE_COUNTS,
    fork_between_compilations,
    quick_compiler,
)
from fewmax._kernels import formula, idle

Floats = NDArray[np.float32]
Rows = NDArray[Any]  # of a table: float32, or the bits of bfloat16 as uint16
Ints = NDArray[np.int64]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Enough freedom to vectorise sums. NaN and infinity keep their meaning.
_VECTORISED: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, **NO_REFERENCE_COUNTS}

# Numba notices a change only in a kernel's own file, not in the helpers compiled into it.
# This is no speed-up: with it in each kernel's name, an upgrade cannot run stale code.
_SOURCES = [
    *sorted(Path(__file__).parent.rglob("*.py")),
    Path(formula.__file__),
    Path(idle.__file__),
]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


class _WhileCompiling(event.Listener):  # type: ignore[misc]
    """Logs why a first call is slow, and holds the garbage collector, which is a tenth of that."""

    _holder: Any = None  # the outermost kernel. Numba compiles on one thread at a time

    def on_start(self, started: Any) -> None:
        kernel = started.data["dispatcher"]
        if kernel.py_func.__qualname__.endswith(_SOURCE_DIGEST):
            logging.getLogger("fewmax").info("compiling the kernel %s", kernel.py_func.__name__)
            if gc.isenabled():
                gc.disable()
                self._holder = kernel

    def on_end(self, ended: Any) -> None:
        if ended.data["dispatcher"] is self._holder:
            self._holder = None
            gc.enable()


event.register("numba:compile", _WhileCompiling())
fork_between_compilations()


def compile_kernel(function: Callable[..., Any], is_internal: bool = False, **options: Any) -> Any:
    """Only other kernels may call one that `is_internal`."""
    function.__qualname__ += f"_{_SOURCE_DIGEST}"
    options.update(nogil=True, error_model="numpy", **NO_C_WRAPPER)
    options["pipeline_class"] = quick_compiler(is_internal)
    if is_internal:
        return numba.njit(function, **NO_PYTHON_WRAPPER, **options)
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package nor the user's cache folder is writable
        return numba.njit(function, **options)


def exact(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile with arithmetic in the order written, so that every machine agrees."""
    return compile_kernel(function)


def serial(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compile a vectorised function, which may not allocate: it counts no references."""
    return compile_kernel(function, **_VECTORISED)


def helper(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`serial`, and quicker to compile, but only for kernels: a call from Python would crash."""
    # Numba would pass `forceinline` on from an inlined caller.
    return compile_kernel(function, True, forceinline=False, **_VECTORISED)


def inlined(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`helper`, for one whose many arguments would cost more to pass than it does to run."""
    return compile_kernel(function, True, forceinline=True, **_VECTORISED)
