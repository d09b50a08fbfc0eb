"""`ScoreTransform` for the kernels. `cpu/transform.py` derives the gradients."""

import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels import formula
from fewmax._kernels.gpu.blocks import exp_and_complement, load_rows, program_range, store_rows
from fewmax._kernels.gpu.launch import launch_rows

MIN_SQUARED_SINE = tl.constexpr(formula.MIN_SQUARED_SINE)


@triton.jit
def inverse_root(squares: tl.tensor) -> tl.tensor:
    """1 / |w| from Σ w², and 1 for a row of zeros."""
    return tl.rsqrt(tl.where(squares == 0, 1.0, squares))


@triton.jit
def inverse_lengths_of(
    table: tl.tensor, ids: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    squares = tl.zeros(ids.shape, tl.float32)
    for start in range(0, DIM, COLUMNS):
        rows = load_rows(table, ids, mask, start + tl.arange(0, COLUMNS), DIM)
        squares += tl.sum(rows * rows, 1)
    return inverse_root(squares)


@triton.jit
def capped(products: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """softcap·tanh(products / softcap), and its derivative."""
    small, rest = exp_and_complement(tl.abs(products) * (-2 / softcap))
    inverse = 1 / (1 + small)
    return tl.where(products > 0, softcap, -softcap) * rest * inverse, 4 * small * inverse * inverse


@triton.jit
def with_margin(
    products: tl.tensor, scale: tl.tensor, margin: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The targets' new products, and their derivatives, for an angular margin's `cos` and `sin`."""
    cosine = products / scale
    squared = 1 - cosine * cosine
    sine, turns = tl.sqrt(tl.maximum(squared, MIN_SQUARED_SINE)), cosine > -cos
    derivative = cos + tl.where(squared > MIN_SQUARED_SINE, sin * cosine / sine, 0.0)
    cosine = tl.where(turns, cosine * cos - sine * sin, cosine + (cos - 1))
    return scale * (cosine - margin), tl.where(turns, derivative, 1.0)


@triton.jit(do_not_specialize=["count"])
def _through_unit_length(
    grads: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = program_range(ROWS)
    present = entries < count
    ids = entries if rows is None else tl.load(rows + entries, present, other=0)
    squares, along = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        weights = load_rows(weight, ids, present, columns, DIM)
        squares += tl.sum(weights * weights, 1)
        along += tl.sum(weights * load_rows(grads, entries, present, columns, DIM), 1)
    inverse = inverse_root(squares)[:, None]
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        units = inverse * load_rows(weight, ids, present, columns, DIM)
        across = load_rows(grads, entries, present, columns, DIM) - along[:, None] * inverse * units
        tl.debug_barrier()  # in a small tile, several warps read a number that one overwrites
        store_rows(grads, entries, present, columns, inverse * across, DIM)


def through_unit_length(grads: Tensor, weight: Tensor, rows: Tensor | None) -> None:
    """Turn the gradients of `rows`, or of all rows, at length 1 into the rows' own, in place."""
    launch_rows(_through_unit_length, grads.shape[0], grads.shape[1], (grads, weight, rows))
