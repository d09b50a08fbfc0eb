"""A draw that the batch shares: products in cuBLAS, and kernels for all between them.

With G for the scores' gradients and u for the upstream one: scores = H·Wᵀ, ∂H = u ⊙ (G·W),
∂W = Gᵀ·(u ⊙ H) and ∂bias = Gᵀ·u. So G is written once, and never scaled.
"""

import operator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._checks import refuse_second_derivatives
from fewmax._compat import row_sparse
from fewmax._kernels.gpu.blocks import load_each, load_rows, program_range, store_rows, within
from fewmax._kernels.gpu.launch import ceil_div, contiguous, launch, launch_rows, tile_shape
from fewmax._kernels.gpu.score_grads import scores_to_grads

# cuBLAS's fast kernels and Triton's wide loads both need rows that start on such a multiple.
ALIGNMENT = 16


@triton.jit
def _valid_or_first(drawn: tl.tensor, ids: tl.tensor, num_classes: tl.tensor) -> tl.tensor:
    first = tl.minimum(tl.maximum(tl.load(ids), 0), num_classes - 1)
    return tl.where(within(drawn, num_classes), drawn, first)


@triton.jit(do_not_specialize=["num_classes", "ignore_index", "count", "k", "width"])
def _gather(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    ids: tl.tensor,
    log_q: tl.tensor,
    classes: tl.tensor,
    scores: tl.tensor,
    hidden_copy: tl.tensor,
    vectors: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    num_classes: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first programs score the targets, and the others gather and cast the candidates' rows.

    `classes` gets each target, or −1 if it is padding or out of range. `offsets` gets bias − log Q,
    and `rows` the rows of the tables' gradients.
    """
    if tl.program_id(0) < tl.cdiv(count, ROWS):
        examples = program_range(ROWS)
        present = examples < count
        targets = tl.load(target + examples, present, other=-1)
        is_valid = (targets != ignore_index) & within(targets, num_classes)
        totals = load_each(bias, targets, is_valid)
        for start in range(0, DIM, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            inputs = load_rows(hidden, examples, is_valid, columns, DIM)
            totals += tl.sum(inputs * load_rows(weight, targets, is_valid, columns, DIM), 1)
            if hidden_copy is not None:
                store_rows(hidden_copy, examples, present, columns, inputs, DIM)
        tl.store(classes + examples, tl.where(is_valid, targets, -1), present)
        tl.store(scores + examples, totals, present)
        # Padding adds its zeros to candidates, so that no idle row gets an optimizer update.
        # It takes them in turn, since `coalesce` walks the repeats of one row serially.
        spare = _valid_or_first(tl.load(ids + examples % k, ~is_valid, other=0), ids, num_classes)
        tl.store(rows + examples, tl.where(is_valid, targets, spare), present)
    else:
        places = program_range(ROWS, tl.cdiv(count, ROWS))
        drawn = tl.load(ids + places, places < k, other=-1)
        known, inside = within(drawn, num_classes), places < width
        offset = load_each(bias, drawn, known) - load_each(log_q, places, known)
        for start in range(0, DIM, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            weights = load_rows(weight, drawn, known, columns, DIM)
            store_rows(vectors, places, inside, columns, weights, DIM)
        missing = tl.where(places < k, float("nan"), float("-inf"))
        tl.store(offsets + places, tl.where(known, offset, missing), inside)
        tl.store(rows + count + places, _valid_or_first(drawn, ids, num_classes), inside)


@triton.jit(do_not_specialize=["count", "is_reduced"])
def _spread_upstream(
    upstream: tl.tensor,
    divisor: tl.tensor,
    classes: tl.tensor,
    target_grads: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    scaled_hidden: tl.tensor,
    hidden_grad: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    is_reduced: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes u, u ⊙ H and the targets' part of each gradient. `hidden_grad` comes in as G·W."""
    examples = program_range(ROWS)
    present = examples < count
    ids = tl.load(classes + examples, present, other=-1)
    is_valid = ids >= 0
    scale = load_each(upstream, examples * (1 - is_reduced), is_valid) / tl.load(divisor)
    target_grad = load_each(target_grads, examples, is_valid)
    factor = (scale * target_grad)[:, None]
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        if weight_grad is not None:  # before any store, which would hold the load back
            vectors = load_rows(hidden, examples, is_valid, columns, DIM)
        if hidden_grad is not None:
            grads = scale[:, None] * load_rows(hidden_grad, examples, is_valid, columns, DIM)
            grads += factor * load_rows(weight, ids, is_valid, columns, DIM)
            store_rows(hidden_grad, examples, present, columns, grads, DIM)
        if weight_grad is not None:
            store_rows(scaled_hidden, examples, present, columns, scale[:, None] * vectors, DIM)
            store_rows(weight_grad, examples, present, columns, factor * vectors, DIM)
    scale = scale.to(scales.dtype.element_ty)  # the target's bias and the candidates' round alike
    tl.store(scales + examples, scale, present)
    if bias_grad is not None:
        tl.store(bias_grad + examples, scale.to(tl.float32) * target_grad, present)


class SharedLoss(torch.autograd.Function):
    """Takes the queries, weight, bias and log Z of a problem, the problem, and the products' type.

    The draw is padded to `width` candidates, with scores of −∞.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, _, problem, dtype = inputs
        hidden, weight, drawn = hidden.contiguous(), weight.contiguous(), problem.candidates
        (count, dim), k, new = hidden.shape, drawn.ids.shape[0], hidden.new_empty
        width = k + -k % ALIGNMENT
        classes, rows = new(count, dtype=torch.long), new(count + width, dtype=torch.long)
        target_grads, offsets = new(count, dtype=torch.float32), new(width, dtype=torch.float32)
        vectors, score_grads = new(width, dim, dtype=dtype), new(count, width, dtype=dtype)
        copy = None if hidden.dtype == dtype else new(count, dim, dtype=dtype)

        log_q = drawn.log_q if problem.formula.subtracts_log_q else None
        given = (hidden, weight, *map(contiguous, (bias, problem.target, drawn.ids, log_q)))
        tile = tile_shape(dim)
        launch(
            _gather,
            (ceil_div(count, tile[0]) + ceil_div(width, tile[0]),),
            (*given, classes, target_grads, copy, vectors, offsets, rows),
            (weight.shape[0], operator.index(problem.ignore_index), count, k, width),
            (dim, *tile),
        )
        _product(hidden if copy is None else copy, vectors.T, score_grads)
        value, divisor = scores_to_grads(problem, target_grads, score_grads, offsets)
        ctx.entries, ctx.sparse = count + k, problem.sparse
        grads = (target_grads, score_grads)
        ctx.save_for_backward(hidden, weight, divisor, classes, rows, vectors, *grads)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        hidden, weight, divisor, classes, rows, vectors, *grads = ctx.saved_tensors
        of_hidden, of_weight, of_bias, of_log_z, *_ = ctx.needs_input_grad
        (count, dim), (target_grads, score_grads), new = hidden.shape, grads, divisor.new_empty
        hidden_grad = _product(score_grads, vectors, new(count, dim)) if of_hidden else None
        weight_grad = new(rows.numel(), dim) if of_weight else None
        bias_grad = new(rows.numel()) if of_bias else None
        scales = score_grads.new_empty(count, 1)
        scaled_hidden = score_grads.new_empty(count, dim) if of_weight else None

        inputs = (upstream.contiguous(), divisor, classes, target_grads, hidden, weight)
        outputs = (scales, scaled_hidden, hidden_grad, weight_grad, bias_grad)
        launch_rows(_spread_upstream, count, dim, (*inputs, *outputs), int(not upstream.dim()))
        log_z_grad, by_candidate = None, score_grads.T
        if weight_grad is not None:
            _product(by_candidate, scaled_hidden, weight_grad[count:])
            weight_grad = _table_grad(ctx, rows, weight_grad, weight.shape)
        if bias_grad is not None:
            _product(by_candidate, scales, bias_grad[count:, None])
            # Whoever changes one gradient's indices in place must not change the other's.
            bias_grad = _table_grad(ctx, rows.clone(), bias_grad, weight.shape[:1])
        if of_log_z:
            log_z_grad = -scales[:, 0] * (target_grads + score_grads.sum(1, dtype=torch.float32))
        return hidden_grad, weight_grad, bias_grad, log_z_grad, None, None


def _product(left: Tensor, right: Any, out: Tensor) -> Tensor:
    """Autocast leaves a product with `out` alone."""
    if left.dtype == out.dtype:
        return torch.mm(left, right, out=out)
    if out.is_cpu:  # under the interpreter: a CPU's products have no `out_dtype`
        return torch.mm(left.to(out.dtype), right.to(out.dtype), out=out)
    return torch.mm(left, right, out_dtype=out.dtype, out=out)


def _table_grad(ctx: Any, rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    if rows.numel() > ctx.entries:  # leave out the padding of the draw
        rows, values = rows[: ctx.entries], values[: ctx.entries]
    if ctx.sparse:
        return row_sparse(rows, values, shape, merged=False)
    return values.new_zeros(shape).index_add_(0, rows, values)
