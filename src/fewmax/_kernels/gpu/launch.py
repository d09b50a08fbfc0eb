"""How kernels are sized and launched."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

TILE_SIZE = 2048  # 16 numbers for each thread of four warps
MAX_TILE_ROWS, MAX_TILE_COLUMNS = 128, 1024
# Registers for each thread. Without a stated budget, the assembler saves registers by waiting for
# one load before it starts the next.
REGISTERS = 128

Tensors = tuple[Tensor | None, ...]
Numbers = tuple[float | None, ...]

_builds: dict[tuple[Any, ...], Any] = {}  # Triton's own cache keeps each one loaded
_runtime = triton.knobs.runtime


def contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value


def ceil_div(size: int, block: int) -> int:
    return (size + block - 1) // block


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@functools.cache
def tile_shape(dim: int, max_columns: int = MAX_TILE_COLUMNS) -> tuple[int, int]:
    """The rows and columns that a program holds at once, of rows of `dim` numbers."""
    columns = min(next_power_of_two(dim), max_columns)
    return min(TILE_SIZE // columns, MAX_TILE_ROWS), columns


@functools.lru_cache(maxsize=1024, typed=True)
def _kinds(*numbers: float | None) -> str:
    """The properties of numbers that Triton specialises on, as a string, which caches its hash."""
    return str([
        (type(n), n == 1, n % 16 == 0, -(2**31) <= n < 2**31, n < 2**63)
        if isinstance(n, int)
        else type(n)
        for n in numbers
    ])  # fmt: skip


def launch(
    kernel: Any,
    grid: tuple[int, ...],
    tensors: Tensors,
    numbers: Numbers,
    constants: tuple[int, ...],
    registers: int = REGISTERS,
    warps: int = 4,
) -> None:
    """Run `kernel` on the device of its first tensor. Triton itself would take the current one.

    Triton takes several times as long to find a build as to launch it. So each build is kept,
    and launched as the last line of `JITFunction.run` does, by names that Triton does not document.
    Without that, the host's share of a step is 40% longer (`benchmarks/gpu/host.py`).
    """
    first: Any = tensors[0]
    device = first.get_device()
    if first.is_cuda and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, tensors, numbers, constants, registers, warps)
    key, addresses = [id(kernel), device, constants, registers, warps, _kinds(*numbers)], 0
    for tensor in tensors:
        key.append(None if tensor is None else tensor.dtype)
        addresses |= 0 if tensor is None else tensor.data_ptr()
    is_aligned = addresses % 16 == 0  # other builds are rare, and left to Triton
    known = is_aligned and _builds.get(tuple(key))
    if known and not _runtime.launch_enter_hook.calls:  # a profiler's hook needs Triton's own path
        run, get_stream, handles = known
        x, y = grid if len(grid) > 1 else (*grid, 1)
        return run(x, y, 1, get_stream(device), *handles, *tensors, *numbers, *constants)
    # Triton's default for fusion changes between releases.
    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": True}
    if is_nvidia := torch.version.hip is None:
        options["maxnreg"] = registers
    build = kernel[grid](*tensors, *numbers, *constants, **options)
    # The interpreter has no builds, and AMD's also depend on the tensors' sizes.
    if build and is_aligned and is_nvidia:
        handles = (build.function, build.packed_metadata, None, None, None)
        _builds[tuple(key)] = (build.run, triton.runtime.driver.active.get_current_stream, handles)
    return None


def launch_rows(kernel: Any, count: int, dim: int, tensors: Tensors, *numbers: Any) -> None:
    """Run `kernel` on `count` rows of `dim` numbers: ROWS to a program, COLUMNS at a time."""
    rows, columns = tile_shape(dim)
    launch(kernel, (ceil_div(count, rows),), tensors, (*numbers, count), (dim, rows, columns))
