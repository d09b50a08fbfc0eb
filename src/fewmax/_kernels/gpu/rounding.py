"""The two factors of screening's product, centred and rounded to bfloat16.

With centres a for the queries and c for the rows,

    h·w = (h − a)·(w − c) + c·(h − a/2) + a·(w − c/2).

Only the first term is rounded, so what all rows or all queries share costs no digits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import load_each, load_rows, program_range, store_rows
from fewmax._kernels.gpu.launch import ceil_div, launch, tile_shape
from fewmax._kernels.gpu.transform import inverse_lengths_of
from fewmax._kernels.reference.scores import ScoreTransform

SAMPLE, SAMPLE_COLUMNS = 32, 64  # a centre comes from this many vectors


class Side(NamedTuple):
    """The queries or the rows, as contiguous tensors."""

    vectors: Tensor
    left_out: Tensor | None  # nonzero for padding, or for a retired row
    bias: Tensor | None = None
    scale: float = 1.0


class Rounded(NamedTuple):
    """A score is cap(vectors·vectors + inner + inner) + outer + outer, of a query and a row."""

    vectors: Tensor
    inner: Tensor | None  # without a soft cap it is part of `outer`
    outer: Tensor  # −∞ for all that is left out
    keys: Tensor  # random 32-bit integers


@triton.jit
def _is_used(left_out: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (ids < count) & (load_each(left_out, ids, ids < count) == 0)


@triton.jit(do_not_specialize=["count"])
def _find_centre(
    vectors: tl.tensor,
    left_out: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    COSINE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ids, columns = tl.arange(0, ROWS) * tl.maximum(count // ROWS, 1), program_range(COLUMNS)
    used = _is_used(left_out, ids, count)
    values = scale * load_rows(vectors, ids, used, columns, DIM)
    if COSINE:
        values *= inverse_lengths_of(vectors, ids, used, DIM, COLUMNS)[:, None]
    sums, size = tl.sum(values, 0), tl.sum(used.to(tl.float32))
    # Only a mean that outweighs the spread is taken, so an outlier or a NaN harms no other vector.
    is_shared = sums * sums > (size / 2 + 1) * tl.sum(values * values, 0)
    tl.store(centre + columns, tl.where(is_shared, sums / size, 0.0), columns < DIM)


@triton.jit(do_not_specialize=["stream", "count", "size"])
def _round(
    vectors: tl.tensor,
    left_out: tl.tensor,
    bias: tl.tensor,
    centre: tl.tensor,
    other_centre: tl.tensor,
    seed: tl.tensor,
    rounded: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    inner_scale: tl.tensor,
    stream: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    COSINE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ids = program_range(ROWS)
    used, present = _is_used(left_out, ids, count), ids < size
    factors, offsets = tl.full([ROWS], scale, tl.float32), tl.zeros([ROWS], tl.float32)
    if COSINE:
        factors *= inverse_lengths_of(vectors, ids, used, DIM, COLUMNS)
    for start in range(0, PADDED, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = factors[:, None] * load_rows(vectors, ids, used, columns, DIM)
        middle = load_each(centre, columns, columns < DIM)[None, :]
        other = load_each(other_centre, columns, columns < DIM)[None, :]
        offsets += tl.sum(other * (values - middle / 2), 1)
        store_rows(rounded, ids, present, columns, values - middle, PADDED)
    biases = load_each(bias, ids, used)
    if inner_scale is not None:
        offsets, biases = offsets + inner_scale * biases, tl.zeros([ROWS], tl.float32)
    if inner is None:
        biases += offsets
    else:
        tl.store(inner + ids, offsets, present)
    tl.store(outer + ids, tl.where(used, biases, float("-inf")), present)
    random = tl.randint(tl.load(seed) ^ (stream.to(tl.int64) << 32), ids.to(tl.int32))
    tl.store(keys + ids, random.to(tl.int32, bitcast=True), present)


def find_centre(side: Side, cosine: bool) -> Tensor:
    count, dim = side.vectors.shape
    centre = side.vectors.new_empty(dim, dtype=torch.float32)
    tensors = (side.vectors, side.left_out, centre)
    constants = (cosine, dim, SAMPLE, SAMPLE_COLUMNS)
    launch(_find_centre, (ceil_div(dim, SAMPLE_COLUMNS),), tensors, (side.scale, count), constants)
    return centre


def round_side(
    side: Side,
    centres: list[Tensor],
    transform: ScoreTransform,
    shape: tuple[int, int],
    seed: Tensor,
    stream: int,
) -> Rounded:
    """Padded to `shape`, so that the scan needs no masks. The side's own centre comes first."""
    (count, dim), (size, padded), outer = side.vectors.shape, shape, centres[0].new_empty(shape[0])
    rounded = Rounded(
        vectors=outer.new_empty(shape, dtype=torch.bfloat16),
        inner=None if transform.softcap is None else torch.empty_like(outer),
        outer=outer,
        keys=torch.empty_like(outer, dtype=torch.int32),
    )
    outputs = (rounded.vectors, rounded.inner, rounded.outer, rounded.keys)
    rows, columns = tile_shape(padded)
    inner_scale = float(transform.scale) if transform.inner_bias else None
    launch(
        _round,
        (ceil_div(size, rows),),
        (side.vectors, side.left_out, side.bias, *centres, seed, *outputs),
        (side.scale, inner_scale, stream, count, size),
        (transform.cosine, dim, padded, rows, columns),
    )
    return rounded
