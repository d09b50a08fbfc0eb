"""Sum the gradients that fall on the same row of a table."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._checks import check_range
from fewmax._compat import row_sparse, sparse_parts
from fewmax._kernels.cpu import memory
from fewmax._kernels.cpu.aligned import recycled
from fewmax._kernels.cpu.jit import Floats, Ints, inlined, serial
from fewmax._kernels.cpu.threads import RUN, array, parallel, thread_count
from fewmax._kernels.cpu.transform import through_unit_length
from fewmax._kernels.cpu.vector import add_scaled, f32, lesser, set_scaled

RADIX_BITS = 11
RADIX = 1 << RADIX_BITS
ONE, NO_ROWS = np.ones(1, np.float32), np.empty((0, 0), np.float32)


class RowGroups(NamedTuple):
    """Positions in a list of ids, grouped by id."""

    rows: Ints  # the distinct ids, rising
    positions: Ints  # those of rows[i] are positions[bounds[i] : bounds[i + 1]]
    bounds: Ints


def group_rows(ids: Ints, num_rows: int) -> RowGroups:
    """A stable sort, so that sums always run in the same order."""
    work = np.empty((3, len(ids) + 1), np.int64)
    distinct = _group(ids, (num_rows - 1).bit_length(), work, np.empty(RADIX + 1, np.int64))
    return RowGroups(work[0, :distinct], work[1, : len(ids)], work[2, : distinct + 1])


@serial
def _group(ids: Ints, bits: int, work: Ints, starts: Ints) -> int:
    """A radix sort. Fills `work` with the fields of `RowGroups`, and counts the distinct rows."""
    rows, positions, bounds = work[0], work[1], work[2]
    for rank in range(len(ids)):
        positions[rank] = rank
    for shift in range(0, bits, RADIX_BITS):
        digits = 1 << lesser(RADIX_BITS, bits - shift)
        for digit in range(digits + 1):
            starts[digit] = 0
        for rank in range(len(ids)):
            starts[(ids[rank] >> shift & digits - 1) + 1] += 1
            rows[rank] = positions[rank]  # the order so far
        for digit in range(digits):
            starts[digit + 1] += starts[digit]
        for rank in range(len(ids)):
            digit = ids[rows[rank]] >> shift & digits - 1
            positions[starts[digit]] = rows[rank]
            starts[digit] += 1
    distinct = 0
    for rank in range(len(ids)):
        row = ids[positions[rank]]
        if distinct == 0 or row != rows[distinct - 1]:
            rows[distinct], bounds[distinct] = row, rank
            distinct += 1
    bounds[distinct] = len(ids)
    return distinct


@serial
def all_within(target: Ints, ids: Ints, replaces: Ints, num_rows: int, k: int) -> bool:
    """Whether the targets and `ids` are rows, and `replaces` are places in a draw of k."""
    holds = True
    for values, limit in ((target, num_rows), (ids, num_rows), (replaces, k)):
        for i in range(len(values)):
            holds &= 0 <= values[i] < limit
    return holds


@inlined
def _count_below(ordered: Ints, wanted: int) -> int:
    """A binary search with no branch to mispredict."""
    low, size = np.uint64(0), np.uint64(len(ordered))
    while size > 1:
        half = size >> np.uint64(1)
        low, size = low + (half & -np.uint64(ordered[low + half] < wanted)), size - half
    return np.int64(low) + (ordered[low] < wanted)


@serial
def mark_listed(ordered: Ints, order: Ints, lists: Ints, marks: NDArray[np.bool_]) -> None:
    """marks[n, j] is set where ids[j] is in lists[n], for `ordered` = ids[order], rising."""
    for n in range(len(lists)):
        for wanted in lists[n]:
            low = _count_below(ordered, wanted)
            while low < len(ordered) and ordered[low] == wanted:
                marks[n, order[low]] = True
                low += 1


@serial
def _rise_within(ids: Ints, limit: int) -> bool:
    last = -1
    for i in range(len(ids)):
        if ids[i] <= last:
            return False
        last = ids[i]
    return last < limit


class Terms(NamedTuple):
    """What each position of the ids adds to its row of the weight's gradient, and the bias's.

    First come `own` (N, T), then `drawn` (N, k): factors for `upstream[n]` times `vectors[n]`. In
    place of `drawn`, a shared draw has its sums over the batch, which may be padded.
    """

    vectors: Floats
    upstream: Floats  # (N,), or (1,) for all
    own: Floats
    drawn: Floats = NO_ROWS  # its rows may be padded beyond k
    k: int = 0
    shared: Floats = NO_ROWS
    shared_bias: Floats = ONE


@parallel
def _sum_terms(
    thread: int, threads: int, groups: RowGroups, terms: Terms, sums: Floats, bias_sums: Floats
) -> None:
    for start in range(thread * RUN, len(sums), threads * RUN):
        for group in range(start, lesser(start + RUN, len(sums))):
            bias_sum = f32(0)
            for rank in range(groups.bounds[group], groups.bounds[group + 1]):
                position = groups.positions[rank] - terms.own.size
                if position >= 0 and len(terms.shared):
                    vector, factor = terms.shared[position], f32(1)
                    bias_sum += terms.shared_bias[position]
                else:
                    if position < 0:
                        n, j = divmod(position + terms.own.size, terms.own.shape[1])
                        factor = terms.own[n, j]
                    else:
                        n, j = divmod(position, terms.k)
                        factor = terms.drawn[n, j]
                    vector = terms.vectors[n]
                    factor *= terms.upstream[n * (len(terms.upstream) > 1)]
                    bias_sum += factor
                if rank == groups.bounds[group]:
                    set_scaled(sums[group], factor, vector)
                else:
                    add_scaled(sums[group], factor, vector)
            bias_sums[group] = bias_sum


def _sum_rows(ids: Ints, num_rows: int, terms: Terms, width: int) -> tuple[Ints, Floats, Floats]:
    groups = group_rows(ids, num_rows)
    count = len(groups.rows)
    sums, bias_sums = recycled(count, width), np.empty(count, np.float32)
    _sum_terms(thread_count(), groups, terms, sums, bias_sums)
    return groups.rows, sums, bias_sums


def table_grads(
    ids: Ints, terms: Terms, weight: Tensor, sparse: bool, wanted: tuple[bool, ...], cosine: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `weight` and of its bias, where each is `wanted`."""
    if not any(wanted):
        return None, None
    shape, weight_grad = weight.shape, None
    rows, sums, bias_sums = _sum_rows(ids, shape[0], terms, shape[1] if wanted[0] else 0)
    if wanted[0]:
        if cosine:
            through_unit_length(thread_count(), array(weight), rows, sums)
        weight_grad = _table_grad(rows, sums, shape, sparse, weight.dtype)
    return weight_grad, _table_grad(rows, bias_sums, shape[:1], sparse) if wanted[1] else None


def _table_grad(
    rows: Ints, sums: Floats, shape: torch.Size, sparse: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    # Whoever changes one gradient's rows in place must not change another's.
    ids, values = torch.from_numpy(rows[None].copy()), torch.from_numpy(sums)
    is_float32 = dtype == torch.float32
    values = values if is_float32 else values.to(dtype)
    if sparse:
        return row_sparse(ids, values, shape, merged=True)
    dense = memory.zeros(*shape) if is_float32 else values.new_zeros(shape)
    return dense.index_copy_(0, ids[0], values)


def distinct_rows(grad: Tensor) -> tuple[Ints, Floats]:
    """A row-sparse tensor's rows, rising and in range, and their summed values as a matrix."""
    (indices, values), (size, *row_shape) = sparse_parts(grad), grad.shape
    ids = indices.numpy().ravel()
    vectors = values.contiguous().numpy(force=True).reshape(len(ids), math.prod(row_shape))
    if _rise_within(ids, size):  # autograd forgets that a gradient was merged
        return ids, vectors
    check_range("gradient row", indices, size)
    terms = Terms(vectors, ONE, np.ones((len(ids), 1), np.float32))
    return _sum_rows(ids, size, terms, vectors.shape[1])[:2]
