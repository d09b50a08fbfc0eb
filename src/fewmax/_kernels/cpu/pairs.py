"""Each example against its own rows, which are read in place: no (N, T, d) tensor is made."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import check_same_shapes, refuse_second_derivatives
from fewmax._kernels.cpu import memory
from fewmax._kernels.cpu.jit import Floats, Ints, Rows
from fewmax._kernels.cpu.rows import ONE, Terms, table_grads
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.transform import inverse_length
from fewmax._kernels.cpu.vector import add_scaled, dot, f32, prefetch_row, widened

NO_BIAS = np.empty(0, np.float32)
PREFETCH_DISTANCE = 8


@parallel
def _score(
    thread: int,
    threads: int,
    hidden: Floats,
    weight: Rows,
    bias: Rows,
    ids: Ints,
    cosine: bool,
    scores: Floats,
) -> None:
    """`ids` is flat, so that prefetching runs on into the next example."""
    count, width = scores.shape
    for n in range(thread * count // threads, (thread + 1) * count // threads):
        for j in range(width):
            row = ids[n * width + j]
            ahead = ids[min(n * width + j + PREFETCH_DISTANCE, len(ids) - 1)]
            prefetch_row(weight, ahead)
            if len(bias):
                prefetch_row(bias, ahead)
            if row < 0:
                scores[n, j] = -np.inf
                continue
            product = dot(hidden[n], weight[row])
            if cosine:
                product *= inverse_length(weight[row])
            scores[n, j] = product + widened(bias[row]) if len(bias) else product


@parallel
def _mix(
    thread: int,
    threads: int,
    score_grads: Floats,
    weight: Rows,
    ids: Ints,
    cosine: bool,
    sums: Floats,
) -> None:
    """sums[n] = Σ score_grads[n, j] · row j of example n, which is the gradient of `hidden`."""
    count, width = score_grads.shape
    for n in range(thread * count // threads, (thread + 1) * count // threads):
        sums[n] = 0
        for j in range(width):
            prefetch_row(weight, ids[min(n * width + j + PREFETCH_DISTANCE, len(ids) - 1)])
            row = weight[ids[n * width + j]]
            inverse = inverse_length(row) if cosine else f32(1)
            add_scaled(sums[n], score_grads[n, j] * inverse, row)


class PairedScores(torch.autograd.Function):
    """queries (N, d), weight, bias, ids (N, T), sparse, cosine: the scores (N, T)."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, ids, ctx.sparse, ctx.cosine = inputs
        scores, flat = memory.empty(*ids.shape), array(ids).ravel()
        tables = array(weight), NO_BIAS if bias is None else array(bias)
        _score(thread_count(), array(hidden), *tables, flat, ctx.cosine, scores.numpy())
        ctx.shapes = (hidden.shape, weight.shape, ids.shape)
        ctx.save_for_backward(hidden, weight, ids)
        return scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        hidden, weight, ids = saved = ctx.saved_tensors
        check_same_shapes(saved, ctx.shapes)
        of_hidden, of_weight, of_bias, *_ = ctx.needs_input_grad
        flat, score_grads, hidden_grad = array(ids).ravel(), array(upstream), None
        if of_hidden:
            hidden_grad = memory.empty(*hidden.shape)
            _mix(thread_count(), score_grads, array(weight), flat, ctx.cosine, hidden_grad.numpy())
        terms = Terms(vectors=array(hidden), upstream=ONE, targets=score_grads)
        options = {"sparse": ctx.sparse, "cosine": ctx.cosine}
        grads = table_grads(flat, terms, weight, **options, of_weight=of_weight, of_bias=of_bias)
        return hidden_grad, *grads, None, None, None
