"""Run kernels on torch's tensors, and on as many threads as torch uses.

Numba takes several times as long to compile a `prange` loop as a plain one. So there is only one,
which calls a kernel through a pointer.
"""

import functools
import os
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any, Concatenate

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from fewmax._compat import emit_call, view_base
from fewmax._kernels.cpu.jit import Arguments, compile_kernel, helper, serial
from fewmax._peers import is_running

# Rows go to threads in turns, a run at a time. Sorted rows start with the frequent ones, whose
# cost differs, so a thread must not get one end of the list.
RUN = 8

_WORD = ir.IntType(64)
_ENTRY = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])  # the thread, and the arguments' address

# Numba's fallback thread pool aborts the process when two Python threads enter it.
_launch_lock = threading.Lock()
_has_started = False
_most_threads: int = numba.config.NUMBA_NUM_THREADS


def thread_count() -> int:
    return min(torch.get_num_threads(), _most_threads)


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork of a process that has used them."""
    global _most_threads, _launch_lock
    _most_threads = 1 if _has_started else _most_threads
    _launch_lock = threading.Lock()  # a thread that held it is gone


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def parallel(
    function: Callable[Concatenate[int, int, Arguments], None],
) -> Callable[Concatenate[int, Arguments], None]:
    """Compile `function(thread, threads, ...)`, which may not allocate or raise.

    The result takes `threads`, from `thread_count`, and calls the function once on each.
    """
    # Numba caches no closure, so each kernel gets a copy of `_run` with globals of its own.
    run = FunctionType(_run.__code__, globals() | {"_kernel": helper(function)})
    # This names its cache. `helper` has put the hash of the kernel's sources in `__qualname__`.
    run.__qualname__ = f"{function.__module__}.{function.__qualname__}_on_threads"
    compiled = serial(run)

    @functools.wraps(function)
    def launch(threads: int, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if not _has_started:
            _start_threads()
        if threads == 1:
            compiled(threads, *args)
            return
        with _launch_lock:
            if (previous := numba.get_num_threads()) != threads:
                numba.set_num_threads(threads)
            try:
                compiled(threads, *args)
            finally:
                if previous != threads:
                    numba.set_num_threads(previous)

    return launch


def array(tensor: torch.Tensor) -> NDArray[Any]:
    """A contiguous tensor's own memory, or a contiguous copy of any other. bfloat16 is uint16."""
    if type(view_base(tensor)) is not torch.Tensor and is_running():
        # FSDP resizes a parameter's storage, which `numpy` forbids for good. This has its own.
        tensor = torch.utils.dlpack.from_dlpack(tensor.detach())
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().view(torch.uint16)
    return tensor.contiguous().numpy(force=True)


def _start_threads() -> None:
    global _has_started
    with _launch_lock:
        threads = torch.get_num_threads()
        numba.get_num_threads()
        if torch.get_num_threads() != threads:  # starting Numba resets a shared OpenMP pool
            torch.set_num_threads(threads)
        _has_started = True


_kernel: Any = None


def _run(*arguments: Any) -> None:
    entry, address = _bind(_kernel, arguments)
    if arguments[0] == 1:
        _enter(entry, 0, address)
    else:
        _on_threads(entry, arguments[0], address)


@functools.partial(compile_kernel, parallel=True, is_internal=True)
def _on_threads(entry: int, threads: int, address: int) -> None:
    for thread in prange(threads):
        _enter(entry, np.int64(thread), address)


@intrinsic  # type: ignore[untyped-decorator]
def _bind(typing_context: Any, kernel: Any, arguments: Any) -> Any:
    """The addresses of an `_ENTRY` that calls `kernel`, and of `arguments` on the stack."""
    call = typing_context.resolve_function_type(kernel, (types.int64, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        home = cgutils.alloca_once_value(builder, args[1])
        entry = ir.Function(builder.module, _ENTRY, f"enter_{builder.function.name}")
        inner, (thread, address) = ir.IRBuilder(entry.append_basic_block()), entry.args
        values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(address, home.type)))
        emit_call(context, inner, kernel, call, [thread, *values])
        inner.ret_void()
        addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (entry, home)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(kernel, arguments), generate


@intrinsic  # type: ignore[untyped-decorator]
def _enter(typing_context: Any, entry: Any, thread: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.call(builder.inttoptr(args[0], _ENTRY.as_pointer()), args[1:])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), generate
