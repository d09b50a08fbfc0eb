"""Each example against its own rows, which are read in place: no (N, T, d) tensor is made."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._checks import refuse_second_derivatives
from fewmax._compat import row_sparse
from fewmax._kernels.gpu.blocks import load_each, load_rows, store_rows, within
from fewmax._kernels.gpu.launch import Tensors, contiguous, launch, next_power_of_two
from fewmax._kernels.gpu.transform import capped, inverse_root
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.scores import PLAIN, ScoreTransform

NUMBERS_IN_A_WARP = 1024


@triton.jit(do_not_specialize=["num_classes", "width"])
def _score_pairs(
    hidden: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    bias: tl.tensor,
    scores: tl.tensor,
    softcap: tl.tensor,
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
        if softcap is not None:
            products, _ = capped(products, softcap)
        missing = tl.where(listed < 0, float("-inf"), float("nan"))
        found = tl.where(known, products + load_each(bias, listed, known), missing)
        tl.store(scores + example * width + places, found, places < width)


@triton.jit(do_not_specialize=["by_class", "num_classes", "width"])
def _add_pair_grads(
    hidden: tl.tensor,
    weight: tl.tensor,
    ids: tl.tensor,
    upstream: tl.tensor,
    hidden_grad: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    slot_rows: tl.tensor,
    by_class: tl.tensor,
    softcap: tl.tensor,
    num_classes: tl.tensor,
    width: tl.tensor,
    COSINE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A pair adds to one slot of the tables' gradients: its row's if `by_class`, or its own."""
    example, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    vector = load_each(hidden, example * DIM + columns, columns < DIM)[None, :]
    total = tl.zeros([COLUMNS], tl.float32)
    for start in range(0, width, ROWS):
        places = start + tl.arange(0, ROWS)
        pairs = example * width + places
        listed = tl.load(ids + pairs, places < width, other=-1)
        known, slots = within(listed, num_classes), tl.where(by_class != 0, listed, pairs)
        factors = load_each(upstream, pairs, listed >= 0)
        rows, terms = load_rows(weight, listed, known, columns, DIM), vector
        if bias_grad is not None:
            tl.atomic_add(bias_grad + slots, factors, known, sem="relaxed")
        if COSINE:
            inverse = inverse_root(tl.sum(rows * rows, 1))[:, None]
            rows *= inverse
            terms = inverse * (vector - tl.sum(rows * vector, 1)[:, None] * rows)
        if softcap is not None:
            factors *= tl.where(known, capped(tl.sum(rows * vector, 1), softcap)[1], 1.0)
        total += tl.sum(factors[:, None] * rows, 0)
        if weight_grad is not None:
            store_rows(weight_grad, slots, known, columns, factors[:, None] * terms, DIM, ADDS=True)
        if slot_rows is not None:
            tl.store(slot_rows + slots, listed, known)
    if hidden_grad is not None:
        tl.store(hidden_grad + example * DIM + columns, total, columns < DIM)


def paired_scores(factors: Factors, ids: Tensor) -> Tensor:
    """`Backend.paired_scores`. A negative id scores −∞ and has no gradient, and a large one NaN."""
    transform = factors.transform or PLAIN
    leaves = (transform.queries(factors.hidden), factors.weight, factors.bias)
    return _PairedScores.apply(*leaves, ids, transform, factors.sparse)


class _PairedScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, ids, ctx.transform, ctx.sparse = map(contiguous, inputs)
        ctx.save_for_backward(hidden, weight, ids)
        scores = hidden.new_empty(ids.shape)
        launch_examples(_score_pairs, ctx.transform, hidden, weight, ids, (bias, scores))
        return scores

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        hidden, weight, ids = ctx.saved_tensors
        of_hidden, of_weight, of_bias, *_ = ctx.needs_input_grad
        # The host cannot know how many rows are distinct, so it makes room for all that could be.
        (num_classes, dim), rows = weight.shape, None
        size = min(ids.numel(), num_classes) if ctx.sparse else num_classes
        if ctx.sparse and (of_weight or of_bias):
            # Spare slots add zeros to rows in use, in turn. Any other row would get a spurious
            # optimizer update, and `coalesce` walks the repeats of one row serially.
            rows = ids.amax(0).clamp_(0, num_classes - 1).repeat(len(ids))[:size]
        hidden_grad = torch.empty_like(hidden) if of_hidden else None
        weight_grad = hidden.new_zeros(size, dim) if of_weight else None
        bias_grad = hidden.new_zeros(size) if of_bias else None
        others = (upstream.contiguous(), hidden_grad, weight_grad, bias_grad, rows)
        by_class = int(size == num_classes)
        launch_examples(_add_pair_grads, ctx.transform, hidden, weight, ids, others, by_class)
        if rows is not None and weight_grad is not None:
            weight_grad = row_sparse(rows, weight_grad, weight.shape, merged=False)
        if rows is not None and bias_grad is not None:
            bias_grad = row_sparse(rows.clone(), bias_grad, (num_classes,), merged=False)
        return hidden_grad, weight_grad, bias_grad, None, None, None


def launch_examples(
    kernel: Any,
    transform: ScoreTransform,
    hidden: Tensor,
    weight: Tensor,
    ids: Tensor,
    others: Tensors,
    *numbers: int,
) -> None:
    """Run a program for each example, which holds ROWS whole rows at a time."""
    count, dim = hidden.shape
    # One warp needs no barrier to sum a row. Long rows get more, or they would fill its registers.
    columns = next_power_of_two(dim)
    warps = max(1, min(columns // 256, 16))
    rows = max(1, min(NUMBERS_IN_A_WARP * warps // columns, 32))
    launch(
        kernel,
        (count,),
        (hidden, weight, ids, *others),
        (*numbers, transform.softcap, weight.shape[0], ids.shape[1]),
        (transform.cosine, dim, rows, columns),
        registers=168 if warps <= 8 else 128,  # a program has 65,536 in all
        warps=warps,
    )
