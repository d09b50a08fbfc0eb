"""Before a kernel's first use on a card, build it there and check its answers.

This module can be imported without Triton.
"""

import importlib
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fewmax._app.devices import with_index
from fewmax._compat import constant_for_compiler

SWITCH = "FEWMAX_NO_TRITON"
_faults: dict[tuple[Any, ...], str] = {}
_lock = threading.Lock()


def fault(check: str, device: torch.device, context: Any = (), **settings: Any) -> str:
    """Why the function `check` of `known_answers` fails on `device`, or "" if it passes.

    It runs once for each `settings`. `context` is a dict of more arguments, which decide no build.
    """
    if found := _switched_off():
        return found
    key = (check, device, *settings.values())
    if key not in _faults:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return import_fault()  # reading a result would spoil the capture
        with _lock:
            _faults[key] = found = find_fault(check, device, dict(context, **settings))
        if found:
            message = f"fewmax takes its slower plain PyTorch path on {device}: {found}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _faults[key]


def _switched_off() -> str:
    return "" if os.environ.get(SWITCH, "") in ("", "0") else f"{SWITCH} turns the kernels off"


@constant_for_compiler
def import_fault() -> str:
    if found := _switched_off():
        return found
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return ""


@constant_for_compiler
def is_interpreting() -> bool:
    """Whether `TRITON_INTERPRET=1` makes kernels run in NumPy, on tensors of any device."""
    return not import_fault() and bool(importlib.import_module("triton").knobs.runtime.interpret)


def find_fault(
    check: str, device: torch.device, settings: dict[str, Any], package: str = __package__
) -> str:
    """`fault`, tried anew and without a warning, with the `known_answers` of `package`."""
    if found := import_fault():
        return found
    # Building a kernel synchronises in any case, so the debug mode must not blame the step.
    sync_mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    try:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(0)
        checks = importlib.import_module(f"{package}.known_answers")
        # A new thread is free of the caller's autocast, inference mode, hooks and tracing.
        with ThreadPoolExecutor(1) as thread:
            if device.type == "cuda":
                thread.submit(torch.cuda.set_device, with_index(device)).result()
            # Autograd's thread for the device may be the caller, under reentrant checkpointing.
            thread.submit(torch.autograd.set_multithreading_enabled, False).result()
            thread.submit(getattr(checks, check), device, **settings).result()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing C compiler, an old card, a wrong answer
        if device.type == "cuda":
            # After a sticky error, such as an illegal address, no path can run. This raises it.
            torch.cuda.synchronize(device)
        lines = str(error).strip().splitlines()
        return f"the {check} kernels failed ({type(error).__name__}: {' '.join(lines[-2:])})"
    finally:
        if sync_mode:
            torch.cuda.set_sync_debug_mode(sync_mode)
    return ""
