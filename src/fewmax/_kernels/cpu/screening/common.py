"""What the scan of a table and the scan of clusters both take, and how both start and finish."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper, inlined
from fewmax._kernels.cpu.screening.products import STRIP
from fewmax._kernels.cpu.screening.reservoir import (
    DEPTH,
    LEVEL,
    LOWEST_LEVEL,
    MASS,
    RANDOM,
    WEIGHT,
)
from fewmax._kernels.cpu.screening.rounding import LOG2_E, Words
from fewmax._kernels.cpu.vector import f32, tanh, use_widest_vectors, widened

u32 = np.uint32


class Table(NamedTuple):
    """`bias` and `retired` may be empty."""

    weight: Rows
    bias: Rows
    retired: NDArray[np.bool_]
    cosine: bool = False
    softcap: float = 0.0  # 0 for none
    inner_scale: float = 0.0  # unless 0, the bias is scaled by this and added before the cap


class Positions(NamedTuple):
    """A pool's. `skipped` and `bounds` are a `Ragged`, with a list for each example and strip."""

    skipped: Ints
    bounds: Ints
    probes: Ints


class Results(NamedTuple):
    """The fields of `Strata`, as (N · P, width), and the probes' log û."""

    levels: Floats
    masses: Floats
    winners: Words
    chances: Floats
    probed: Floats


@inlined
def hash32(value: Any) -> u32:
    """A hash of 32 bits."""
    bits = u32(u32(value) ^ u32(value) >> u32(16))
    bits = u32(bits * u32(0x7FEB352D))
    bits = u32(u32(bits ^ bits >> u32(15)) * u32(0x846CA68B))
    return u32(bits ^ bits >> u32(16))


@inlined
def uniform(stream: u32, index: int) -> f32:
    """Number `index` of a random stream, above 0 and below 1."""
    bits = hash32(u32(stream + u32(u32(index) * u32(0x9E3779B9))))
    return (f32(np.int32(bits >> u32(9))) + f32(0.5)) * f32(2.0**-23)


@inlined
def is_live(table: Table, row: int) -> bool:
    return row >= 0 and not (len(table.retired) > 0 and table.retired[row])


@inlined
def offsets_of(table: Table, row: int) -> tuple[f32, f32]:
    """A row's bias in bits, as what is added to its product and what is added after a cap."""
    bias = f32(LOG2_E) * widened(table.bias[row]) if len(table.bias) else f32(0)
    if table.inner_scale:
        return f32(table.inner_scale) * bias, f32(0)
    return (f32(0), bias) if table.softcap else (bias, f32(0))


@helper
def cap(scores: Floats, constant: f32, softcap: float, outer: Floats) -> None:
    use_widest_vectors()
    limit = f32(LOG2_E * softcap)
    inverse = f32(1) / limit
    for j in range(len(scores)):
        scores[j] = limit * tanh((scores[j] + constant) * inverse) + outer[j]


@inlined
def prepare(state: Floats, stream: u32, is_first: bool) -> None:
    for lane in range(state.shape[1]):
        state[RANDOM, lane] = uniform(stream, lane)
    if is_first:
        for lane in range(STRIP):
            state[LEVEL, lane], state[MASS, lane] = LOWEST_LEVEL, 0
            state[WEIGHT, lane], state[DEPTH, lane] = 0, 0
