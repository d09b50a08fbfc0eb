"""`ScoreTransform` for the kernels. `cpu/transform.py` derives the gradients."""

import triton
import triton.language as tl

from fewmax._kernels.gpu.blocks import exp_and_complement, load_rows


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
