"""These tests run on a GPU where there is one, and otherwise in Triton's interpreter."""

import contextlib
import math
import mmap
import os
import warnings

import pytest
import torch
from stand_ins import replace_everywhere
from torch.utils._python_dispatch import TorchDispatchMode

HAS_GPU = torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    """`FEWMAX_TEST_PART=2/4` keeps the second quarter. Neighbours share builds of the kernels."""
    part, parts = map(int, os.environ.get("FEWMAX_TEST_PART", "1/1").split("/"))
    items[:] = items[len(items) * (part - 1) // parts : len(items) * part // parts]


def pytest_runtest_setup(item):
    pytest.importorskip("triton")
    if item.get_closest_marker("card") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _quicker_interpreter(monkeypatch):
    """It patches all of `triton.language` again at each call of a helper, to no effect on ours."""
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    def call_directly(helper, *arguments, **options):
        if helper.fn.__module__.startswith("fewmax."):
            return helper.rewrite()(*arguments, **options)
        return call(helper, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_directly)


@pytest.fixture
def device(monkeypatch):
    """Without a GPU, the CPU plays one: it takes the same route, and no value is read."""
    import fewmax.head
    import fewmax.optim
    import fewmax.vectors.training.gpu.device  # noqa: F401

    if not HAS_GPU:
        replace_everywhere(monkeypatch, "is_gpu", lambda tensor: True)
        replace_everywhere(monkeypatch, "can_read", lambda tensor: False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        # A fallback would pass most tests, and prove nothing.
        warnings.filterwarnings("error", "fewmax takes its slower")
        yield torch.device("cuda:0" if HAS_GPU else "cpu")


class RefuseSyncs(TorchDispatchMode):
    """Raises at the operations whose result's value or size the host must synchronise for."""

    NAMES = frozenset(
        [
            "_local_scalar_dense",
            "nonzero",
            "masked_select",
            "_coalesce",
            "_unique2",
            "unique_consecutive",
            "unique_dim",
            "equal",
            "is_nonzero",
            "bincount",
            "repeat_interleave",
        ]
    )

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list | tuple)
        if name in ("add", "add_") and all(getattr(each, "is_sparse", 0) for each in args[:2]):
            entries = args[0]._nnz() + args[1]._nnz()  # CUDA merges a sum of too many
            name = "_coalesce" if entries > args[0].numel() else name
        if name in self.NAMES or (masks and any(i.dtype == torch.bool for i in args[1])):
            raise RuntimeError(f"called a synchronizing operation: {name}")
        return function(*args, **(kwargs or {}))


@pytest.fixture
def refusing_syncs():
    @contextlib.contextmanager
    def sync_debug_mode():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return sync_debug_mode if HAS_GPU else RefuseSyncs


@pytest.fixture
def huge_table(device):
    """More than 2³¹ float32 numbers, none of them written."""
    shape = (2**25 + 64, 64)
    if device.type == "cpu":
        try:
            memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
        except OSError:
            pytest.skip("needs 8 GiB of address space")
        return torch.frombuffer(memory, dtype=torch.float32).view(shape)
    if torch.cuda.get_device_properties(device).total_memory < 20 * 2**30:
        pytest.skip("needs 20 GiB on the GPU")
    return torch.empty(shape, device=device)
