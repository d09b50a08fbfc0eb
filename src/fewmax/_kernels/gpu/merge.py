"""Sum the repeated rows of a sparse gradient in place, without a sort.

The entries of each row race to write their position. In a second launch, the losers add themselves
to the winner, and become zeros. So no entry is both read and added to. A table's bias shares both
launches, in programs and memory of its own.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._compat import owns_values, row_sparse, sparse_parts
from fewmax._kernels.gpu.blocks import load_rows, program_range, store_rows, within
from fewmax._kernels.gpu.launch import MAX_TILE_ROWS, ceil_div, launch, tile_shape

BIAS_ROWS = tl.constexpr(MAX_TILE_ROWS)
# For each entry of a gradient: its row, (1, n), and the row's float32 sum, or −1 and zeros.
Merged = tuple[Tensor, Tensor]


@triton.jit
def _merge_entries(
    job: tl.tuple, entries: tl.tensor, CLAIMS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    ids, distinct, sums, winners, num_rows, count = job
    present = entries < count
    rows = tl.load(ids + entries, present, other=-1)
    if CLAIMS:
        tl.store(winners + rows, entries, within(rows, num_rows))
    else:
        winner = tl.load(winners + rows, within(rows, num_rows), other=-1)
        repeats = (winner >= 0) & (winner != entries)
        for start in range(0, DIM, WIDTH):
            columns = start + tl.arange(0, WIDTH)
            terms = load_rows(sums, entries, repeats, columns, DIM)
            # Spare entries are zeros on few rows, whose atomic additions would queue up.
            matters = tl.max(tl.where(terms == 0, 0, 1), 1) > 0
            store_rows(sums, winner, matters, columns, terms, DIM, ADDS=True)
            tl.debug_barrier()  # several warps may read a term, and one clears it
            store_rows(sums, entries, matters, columns, tl.zeros_like(terms), DIM)
        tl.store(distinct + entries, tl.where(winner == entries, rows, -1), present)


@triton.jit(do_not_specialize=["num_rows", "count"])
def _merge(
    winners: tl.tensor,
    ids: tl.tensor,
    distinct: tl.tensor,
    sums: tl.tensor,
    bias_ids: tl.tensor,
    bias_rows: tl.tensor,
    bias_sums: tl.tensor,
    num_rows: tl.tensor,
    count: tl.tensor,
    CLAIMS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.program_id(0) < tl.cdiv(count, ROWS):
        table = (ids, distinct, sums, winners, num_rows, count)
        _merge_entries(table, program_range(ROWS), CLAIMS, DIM, COLUMNS)
    elif bias_ids is not None:
        bias = (bias_ids, bias_rows, bias_sums, winners + num_rows, num_rows, count)
        _merge_entries(bias, program_range(BIAS_ROWS, tl.cdiv(count, ROWS)), CLAIMS, 1, 1)


def merged_grads(grads: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """For clipping: equal gradients, and aliases of their values whose writes are not counted."""
    results, values = [], []
    for grad, (_, sums) in zip(grads, merge_rows(grads), strict=True):
        ids, original = sparse_parts(grad)
        if sums.data_ptr() != original.data_ptr():
            sums = sums.to(grad.dtype)
            grad = row_sparse(ids, sums, grad.shape, merged=False)
        torch.autograd.graph.increment_version(grad)  # for the caller's writes
        results.append(grad)
        values.append(sums.data)
    return results, values


def merge_rows(grads: list[Tensor]) -> list[Merged]:
    """In each gradient's own memory if it has any, and otherwise in a copy."""
    results = []
    jobs: list[tuple[Any, int, list[Tensor]]] = []  # what a bias must match, DIM, and tensors
    for grad in grads:
        (ids, sums), shape = sparse_parts(grad), grad.shape
        # The values of `nn.Embedding`'s gradient may be another gradient's memory too.
        is_private = sums.dtype == torch.float32 and sums.is_contiguous() and owns_values(sums)
        if not is_private:
            sums = sums.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        ids, count = ids.contiguous(), ids.numel()
        merged, kind = (torch.empty_like(ids), sums), (shape[0], count, ids.get_device())
        if len(shape) == 1 and jobs and jobs[-1][0] == kind and len(jobs[-1][2]) == 3:
            jobs[-1][2].extend((ids, *merged))
        elif size := sums.numel():
            jobs.append((kind, size // count, [ids, *merged]))
        results.append(merged)
    for (num_rows, count, _), dim, tensors in jobs:
        _launch(num_rows, count, dim, *tensors)
    return results


def _launch(num_rows: int, count: int, dim: int, *parts: Tensor) -> None:
    has_bias = len(parts) > 3
    # It needs no clearing, since it is read only where it was written.
    dtype = torch.int32 if count < 2**31 else torch.long
    winners = parts[0].new_empty((1 + has_bias) * num_rows, dtype=dtype)
    tensors = (winners, *parts, None, None, None)[:7]
    for claims, size in ((True, 1), (False, dim)):
        rows, columns = tile_shape(size)
        grid = (ceil_div(count, rows) + has_bias * ceil_div(count, MAX_TILE_ROWS),)
        launch(_merge, grid, tensors, (num_rows, count), (claims, size, rows, columns))


def sorted_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values that `coalesce` gives. The host synchronises to learn how many."""
    [((distinct,), sums)] = merge_rows([grad])
    entries = (distinct >= 0).nonzero()[:, 0]
    rows, order = distinct[entries].sort()
    return rows, sums[entries[order]].to(grad.dtype)
