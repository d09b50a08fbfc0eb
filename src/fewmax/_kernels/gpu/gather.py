"""A loss's first launch: the targets' scores, and a shared draw's rows, gathered and cast.

The first programs take the examples, and any others the candidates. None reads what another writes.
"""

import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Arguments, Saved
from fewmax._kernels.gpu.blocks import load_each, load_rows, program_range, store_rows, within
from fewmax._kernels.gpu.launch import ceil_div, launch, tile_shape
from fewmax._kernels.gpu.transform import inverse_lengths_of

# Marks in `Saved.classes`. Neither gets a gradient. Padding has a loss of 0, a bad target NaN.
IGNORED = tl.constexpr(-1)
BAD = tl.constexpr(-2)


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
    classes: tl.tensor,
    scores: tl.tensor,
    hidden_copy: tl.tensor,
    ids: tl.tensor,
    log_q: tl.tensor,
    vectors: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    inverse_lengths: tl.tensor,
    products: tl.tensor,
    num_classes: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.program_id(0) < tl.cdiv(count, ROWS):
        examples = program_range(ROWS)
        present = examples < count
        targets = tl.load(target + examples, present, other=-1)
        targets = tl.where(
            targets == ignore_index, IGNORED, tl.where(within(targets, num_classes), targets, BAD)
        )
        is_valid = targets >= 0
        biases, totals = load_each(bias, targets, is_valid), tl.zeros([ROWS], tl.float32)
        for start in range(0, DIM, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            inputs = load_rows(hidden, examples, is_valid, columns, DIM)
            totals += tl.sum(inputs * load_rows(weight, targets, is_valid, columns, DIM), 1)
            if hidden_copy is not None:
                store_rows(hidden_copy, examples, present, columns, inputs, DIM)
        tl.store(classes + examples, targets, present)
        if inverse_lengths is not None:
            inverse = inverse_lengths_of(weight, targets, is_valid, DIM, COLUMNS)
            tl.store(inverse_lengths + examples, inverse, present)
            totals *= inverse
        if products is None:
            biases += totals
        else:
            tl.store(products + examples, totals, present)
        tl.store(scores + examples, biases, present)
        if offsets is not None:
            # Padding adds its zeros to candidates, so that no idle row gets an optimizer update.
            # It takes them in turn, since `coalesce` walks the repeats of one row serially.
            spare = _valid_or_first(
                tl.load(ids + examples % k, ~is_valid, other=0), ids, num_classes
            )
            tl.store(rows + examples, tl.where(is_valid, targets, spare), present)
    elif offsets is not None:
        places = program_range(ROWS, tl.cdiv(count, ROWS))
        drawn = tl.load(ids + places, places < k, other=-1)
        known, inside = within(drawn, num_classes), places < width
        offset = load_each(bias, drawn, known) - load_each(log_q, places, known)
        if inverse_lengths is not None:
            factors = inverse_lengths_of(weight, drawn, known, DIM, COLUMNS)
        for start in range(0, DIM, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            weights = load_rows(weight, drawn, known, columns, DIM)
            if inverse_lengths is not None:
                weights *= factors[:, None]
            store_rows(vectors, places, inside, columns, weights, DIM)
        missing = tl.where(places < k, float("nan"), float("-inf"))
        tl.store(offsets + places, tl.where(known, offset, missing), inside)
        tl.store(rows + count + places, _valid_or_first(drawn, ids, num_classes), inside)


def gather(
    problem: Arguments, saved: Saved, copy: Tensor | None = None, offsets: Tensor | None = None
) -> None:
    """Fills `saved.classes` and `saved.target_grads`, and casts `hidden` into `copy`.

    Given a shared draw's `offsets`, it fills those with bias − log Q, and the rest of `saved` too.
    Under a cap or a margin, the targets' products go to `target_bias_grads`, without the bias.
    """
    (count, dim), width = problem.hidden.shape, 0 if offsets is None else offsets.numel()
    rows, columns = tile_shape(dim)
    factors = (problem.hidden, problem.weight, problem.bias)
    examples = (*factors, problem.target, saved.classes, saved.target_grads, copy)
    draw = (problem.ids, problem.log_q, saved.vectors, offsets, saved.rows)
    sizes = (problem.weight.shape[0], problem.ignore_index, count, problem.ids.shape[-1], width)
    grid = (ceil_div(count, rows) + ceil_div(width, rows),)
    tensors = (*examples, *draw, saved.inverse_lengths, saved.target_bias_grads)
    launch(_gather, grid, tensors, sizes, (dim, rows, columns))
