"""The decorators that compile and cache Numba kernels, in any of fewmax's packages."""

import functools
import gc
import hashlib
import logging
import re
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

Floats = NDArray[np.float32]
Rows = NDArray[Any]  # of a table: float32, or the bits of bfloat16 as uint16
Ints = NDArray[np.int64]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Enough freedom to vectorise sums. NaN and infinity keep their meaning.
_VECTORISED: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, **NO_REFERENCE_COUNTS}

_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from fewmax\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def _source_digest(file: Path) -> str:
    """A hash of a file and of the fewmax modules that it imports, directly or through others.

    Numba notices a change only in a kernel's own file, and not in the helpers and constants that
    are compiled into it. With this hash in the kernel's name, stale code cannot be loaded. Modules
    at the top of the package, such as `_checks.py`, are left out: kernels take nothing from them.
    """
    files, digest = [file], hashlib.sha256()
    for source in files:  # the list grows as imports are found
        text, imported = _read_module(source)
        digest.update(text.encode())
        files += [path for path in imported if path not in files]
    return digest.hexdigest()[:12]


@functools.cache
def _read_module(file: Path) -> tuple[str, list[Path]]:
    """A module's text, and the files in fewmax's subpackages that it imports."""
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    paths = set()
    for module, names in _IMPORT.findall(text):
        place = _PACKAGE.joinpath(*module.split("."))
        paths |= {place, *(place / name for name in re.findall(r"\w+", names) if place.is_dir())}
    files = (path.with_suffix(".py") for path in sorted(paths) if path.parent != _PACKAGE)
    return text, [path for path in files if path.is_file()]


class _WhileCompiling(event.Listener):  # type: ignore[misc]
    """Logs each compilation, and pauses the garbage collector, which would add a tenth to it."""

    _holder: Any = None  # the outermost kernel. Numba compiles on one thread at a time

    def on_start(self, started: Any) -> None:
        kernel = started.data["dispatcher"]
        if kernel.py_func.__module__.startswith("fewmax."):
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
    """Compile at the first call. A kernel that `is_internal` is only for other kernels to call."""
    function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename))}"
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
