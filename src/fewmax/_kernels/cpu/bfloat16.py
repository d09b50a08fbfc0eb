"""Read and write a weight that is float32, or bfloat16 held as its bits.

`reference/updates.py` defines both ways of rounding.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from fewmax._compat import NO_REFERENCE_COUNTS
from fewmax._kernels.cpu.jit import Rows, inlined
from fewmax._kernels.cpu.vector import f32, widened
from fewmax._kernels.update_constants import MIX_FIRST, MIX_SECOND

u32 = np.uint32
LowBits = NDArray[np.int16] | None
BFLOAT16_NAN = 0x7FC0
_OPTIONS = {"forceinline": True, **NO_REFERENCE_COUNTS}


@inlined
def _mix(bits: u32) -> u32:
    bits = u32(u32(bits ^ bits >> u32(16)) * u32(MIX_FIRST))
    bits = u32(u32(bits ^ bits >> u32(15)) * u32(MIX_SECOND))
    return u32(bits ^ bits >> u32(15))


@inlined
def rounding_key(step: int, row: int) -> u32:
    return _mix(u32(_mix(u32(step)) + u32(row)))


@inlined
def read(weight: Rows, low_bits: LowBits, row: int, j: int) -> f32:
    value = widened(weight[row, j])
    if low_bits is None:
        return value
    return u32(f32(value).view(u32) + u32(low_bits[row, j])).view(f32) if value else value


def write(weight: Any, low_bits: Any, row: Any, j: Any, value: Any, key: Any) -> Any:
    """Without `low_bits`, a bfloat16 weight is rounded at random, by the row's `rounding_key`."""
    raise NotImplementedError("only kernels can call this")


@overload(write, jit_options=_OPTIONS)  # type: ignore[untyped-decorator]
def _write(weight: Any, low_bits: Any, row: Any, j: Any, value: Any, key: Any) -> Any:
    def plain(weight: Any, low_bits: Any, row: Any, j: Any, value: Any, key: Any) -> Any:
        weight[row, j] = value

    def rounded(weight: Any, low_bits: Any, row: Any, j: Any, value: Any, key: Any) -> Any:
        bits, carry = f32(value).view(u32), u32(_mix(u32(key + u32(j))) >> u32(16))
        if low_bits is not None:
            low_bits[row, j], carry = np.int16(bits), u32(0x8000)
        weight[row, j] = u32(BFLOAT16_NAN) if np.isnan(value) else u32(u32(bits + carry) >> u32(16))

    return plain if weight.dtype == types.float32 else rounded
