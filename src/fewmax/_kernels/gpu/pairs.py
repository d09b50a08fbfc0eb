"""Each example against its own rows, which are read in place: no (N, T, d) tensor is made."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Gradients, Wanted, index_dtype
from fewmax._kernels.gpu.blocks import load_each, load_rows, within
from fewmax._kernels.gpu.launch import Numbers, Tensors, launch, next_power_of_two
from fewmax._kernels.gpu.sorted_sums import Terms, add_table_grads
from fewmax._kernels.gpu.transform import inverse_root

NUMBERS_IN_A_WARP = 2048


def launch_examples(
    kernel: Any, hidden: Tensor, tensors: Tensors, numbers: Numbers, switches: tuple[bool, ...]
) -> None:
    """Run a program for each example, which holds ROWS whole rows at a time."""
    count, dim = hidden.shape
    # One warp needs no barrier to sum a row. Long rows get more, or they would fill its registers.
    columns = next_power_of_two(dim)
    warps = max(1, min(columns // 256, 16))
    rows = max(1, min(NUMBERS_IN_A_WARP * warps // columns, 32))
    registers = 168 if warps <= 8 else 128  # a program has 65,536 in all
    launch(kernel, (count,), tensors, numbers, (*switches, dim, rows, columns), registers, warps)


@triton.jit(do_not_specialize=["num_classes", "width"])
def _score_pairs(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    num_classes: tl.tensor,
    width: tl.tensor,
    COSINE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    example, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    vector = load_each(hidden, example * DIM + columns, columns < DIM)
    for start in range(0, width, ROWS):
        places = start + tl.arange(0, ROWS)
        listed = tl.load(ids + example * width + places, places < width, other=-1)
        known = within(listed, num_classes)
        rows = load_rows(weight, listed, known, columns, DIM)
        products = tl.sum(rows * vector[None, :], 1)
        if COSINE:
            products *= inverse_root(tl.sum(rows * rows, 1))
        missing = tl.where(listed < 0, float("-inf"), float("nan"))
        found = tl.where(known, products + load_each(bias, listed, known), missing)
        tl.store(scores + example * width + places, found, places < width)


@triton.jit(do_not_specialize=["num_classes", "width"])
def _mix_rows(
    factors: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    sums: tl.tensor,
    num_classes: tl.tensor,
    width: tl.tensor,
    COSINE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    example, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, width, ROWS):
        places = start + tl.arange(0, ROWS)
        listed = tl.load(ids + example * width + places, places < width, other=-1)
        rows = load_rows(weight, listed, within(listed, num_classes), columns, DIM)
        factor = load_each(factors, example * width + places, places < width)
        if COSINE:
            factor *= inverse_root(tl.sum(rows * rows, 1))
        total += tl.sum(factor[:, None] * rows, 0)
    tl.store(sums + example * DIM + columns, total, columns < DIM)


def mix_rows(factors: Tensor, weight: Tensor, ids: Tensor, cosine: bool, sums: Tensor) -> Tensor:
    """Fill `sums`, (N, d), with Σ factor · row over each example's `ids`."""
    sizes = (weight.shape[0], ids.shape[1])
    launch_examples(_mix_rows, sums, (factors, weight, ids, sums), sizes, (cosine,))
    return sums


def forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, cosine: bool
) -> Tensor:
    scores, sizes = hidden.new_empty(ids.shape), (weight.shape[0], ids.shape[1])
    launch_examples(_score_pairs, hidden, (hidden, weight, bias, ids, scores), sizes, (cosine,))
    return scores


def backward(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    wanted: Wanted,
    sparse: bool,
    cosine: bool,
) -> Gradients:
    size, grads = weight.shape[0], Gradients()
    if wanted.hidden:
        grads = Gradients(hidden=mix_rows(upstream, weight, ids, cosine, torch.empty_like(hidden)))
    if not (wanted.weight or wanted.bias):
        return grads
    used = ids.where((ids >= 0) & (ids < size), size).to(index_dtype(size))
    terms = Terms(rows=used, score_grads=upstream)
    return add_table_grads(grads, hidden, terms, size, wanted, sparse)
