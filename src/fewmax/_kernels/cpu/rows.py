"""Sum the gradients that fall on the same row of a table."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import check_range
from fewmax._compat import row_sparse, sparse_parts
from fewmax._kernels.cpu import memory
from fewmax._kernels.cpu.aligned import recycled
from fewmax._kernels.cpu.ids import RowGroups, group_rows, rise_within
from fewmax._kernels.cpu.jit import Floats, Ints
from fewmax._kernels.cpu.threads import RUN, array, parallel, thread_count
from fewmax._kernels.cpu.transform import through_unit_length
from fewmax._kernels.cpu.vector import add_scaled, f32, lesser, set_scaled

ONE, NO_ROWS = np.ones(1, np.float32), np.empty((0, 0), np.float32)


class Terms(NamedTuple):
    """What each position in a list of ids adds to its row of the gradients of weight and bias.

    The list has the N·T `targets` first, and then the N·k `drawn`. Each of those is a factor for
    `upstream[n] * vectors[n]`. In place of `drawn`, a shared draw gives its sums over the batch.
    """

    vectors: Floats  # (N, d)
    upstream: Floats  # (N,), or (1,) for all
    targets: Floats  # (N, T)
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
                position = groups.positions[rank] - terms.targets.size
                if position >= 0 and len(terms.shared):
                    vector, factor = terms.shared[position], f32(1)
                    bias_sum += terms.shared_bias[position]
                else:
                    if position < 0:
                        n, j = divmod(position + terms.targets.size, terms.targets.shape[1])
                        factor = terms.targets[n, j]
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
    ids: Ints,
    terms: Terms,
    weight: Tensor,
    *,
    sparse: bool,
    cosine: bool,
    of_weight: bool,
    of_bias: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `weight` and of its bias, or None for one that is not asked for."""
    if not (of_weight or of_bias):
        return None, None
    shape, weight_grad = weight.shape, None
    rows, sums, bias_sums = _sum_rows(ids, shape[0], terms, shape[1] if of_weight else 0)
    if of_weight:
        if cosine:
            through_unit_length(thread_count(), array(weight), rows, sums)
        weight_grad = _table_grad(rows, sums, shape, sparse, weight.dtype)
    return weight_grad, _table_grad(rows, bias_sums, shape[:1], sparse) if of_bias else None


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
    if rise_within(ids, size):  # autograd forgets that a gradient was merged
        return ids, vectors
    check_range("gradient row", indices, size)
    terms = Terms(vectors=vectors, upstream=ONE, targets=np.ones((len(ids), 1), np.float32))
    rows, sums, _ = _sum_rows(ids, size, terms, vectors.shape[1])
    return rows, sums
