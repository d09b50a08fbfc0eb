"""The tables' gradients under per-example draws: N·(1 + k) terms, each a number times `hidden`.

Adding each term to its row atomically would move every row through memory many times. Sorted by
row, the terms are summed in registers from `hidden`, which stays in the cache.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Gradients, Wanted
from fewmax._kernels.gpu.blocks import load_each, load_rows, program_range, store_rows
from fewmax._kernels.gpu.launch import ceil_div, launch, tile_shape

# Every lane sums this many terms, so a row that all examples drew is shared among many lanes.
RUN = 32
MAX_COLUMNS = 256


class Terms(NamedTuple):
    """Each adds its gradient, times its example's scale and `hidden`, to its row."""

    rows: Tensor  # (N, 1 + k) with `target_grads`, and otherwise (N, k). V marks padding
    score_grads: Tensor  # (N, k)
    target_grads: Tensor | None = None
    scales: Tensor | None = None


@triton.jit(do_not_specialize=["num_classes", "k", "count"])
def _list_terms(
    rows: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    target_grads: tl.tensor,
    score_grads: tl.tensor,
    examples: tl.tensor,
    factors: tl.tensor,
    opens_row: tl.tensor,
    num_classes: tl.tensor,
    k: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    ranks = program_range(BLOCK)
    present = ranks < count
    row = tl.load(rows + ranks, present, other=num_classes)
    position = tl.load(order + ranks, present, other=0)
    targets = 0 if target_grads is None else 1
    example = position // (targets + k)
    place, used = position - example * (targets + k) - targets, row < num_classes
    factor = load_each(target_grads, example, used & (place < 0))
    factor += load_each(score_grads, example * k + place, used & (place >= 0))
    if scales is not None:
        factor *= load_each(scales, example, used)
    tl.store(examples + ranks, tl.where(used, example, -1), present)
    tl.store(factors + ranks, factor, present)
    if opens_row is not None:
        previous = tl.load(rows + tl.maximum(ranks - 1, 0), present)
        tl.store(opens_row + ranks, (row != previous).to(tl.int32), present)


@triton.jit(do_not_specialize=["count"])
def _sum_runs(
    hidden: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    examples: tl.tensor,
    factors: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    slot_rows: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    firsts = program_range(LANES) * RUN
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    totals, bias_totals = tl.zeros([LANES, COLUMNS], tl.float32), tl.zeros([LANES], tl.float32)
    for step in range(RUN):
        ranks = firsts + step
        present = ranks < count
        example = tl.load(examples + ranks, present, other=-1)
        factor = load_each(factors, ranks, present)
        slot = tl.load(slots + ranks, present, other=-1)
        following = tl.load(slots + ranks + 1, (ranks + 1 < count) & (step + 1 < RUN), other=-1)
        ends = (example >= 0) & (following != slot)
        if weight_grad is not None:
            totals += factor[:, None] * load_rows(hidden, example, example >= 0, columns, DIM)
            store_rows(weight_grad, slot, ends, columns, totals, DIM, ADDS=True)
            totals = tl.where(ends[:, None], 0.0, totals)
        once = tl.where(tl.program_id(1) == 0, ends, False)
        if bias_grad is not None:
            bias_totals += factor
            tl.atomic_add(bias_grad + slot, bias_totals, once, sem="relaxed")
            bias_totals = tl.where(ends, 0.0, bias_totals)
        if slot_rows is not None:
            tl.store(slot_rows + slot, tl.load(rows + ranks, once), once)


@triton.jit(do_not_specialize=["num_classes", "count", "size"])
def _fill_spare_slots(
    rows: tl.tensor,
    slots: tl.tensor,
    slot_rows: tl.tensor,
    num_classes: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Padding is sorted last, as the row `num_classes`, and fills no slot.
    used = tl.load(slots + count - 1) + (tl.load(rows + count - 1) < num_classes).to(tl.int64)
    places = program_range(BLOCK)
    spare = (places >= used) & (places < size)
    copied = tl.load(slot_rows + places % tl.maximum(used, 1), spare, other=0)
    tl.store(slot_rows + places, tl.where(used > 0, copied, num_classes - 1), spare)


def add_table_grads(
    grads: Gradients, hidden: Tensor, terms: Terms, num_classes: int, wanted: Wanted, sparse: bool
) -> Gradients:
    """`grads`, with the gradients of weight and bias, and their rows if `sparse`.

    The host cannot know how many rows are distinct. It makes room for all that could be. Spare
    entries add zeros to the rows in use, in turn: any other row would get a spurious optimizer
    update, and `coalesce` walks the repeats of one row serially.
    """
    (rows, order), score_grads = terms.rows.view(-1).sort(), terms.score_grads
    count, dim, block = len(rows), hidden.shape[1], 512
    examples, factors = rows.new_empty(count, dtype=torch.int32), score_grads.new_empty(count)
    opens_row = torch.empty_like(rows) if sparse else None
    inputs = (rows, order, terms.scales, terms.target_grads, score_grads)
    sizes = (num_classes, score_grads.shape[1], count)
    grid = (ceil_div(count, block),)
    launch(_list_terms, grid, (*inputs, examples, factors, opens_row), sizes, (block,))
    del order, inputs

    slots, slot_rows, size = rows, None, num_classes
    if opens_row is not None:
        slots, size = opens_row.cumsum(0, dtype=rows.dtype), min(count, num_classes)
        slot_rows = rows.new_empty(size, dtype=torch.long)
    weight_grad = factors.new_zeros(size, dim) if wanted.weight else None
    bias_grad = factors.new_zeros(size) if wanted.bias else None
    lanes, columns = tile_shape(dim, MAX_COLUMNS)
    launch(
        _sum_runs,
        (ceil_div(count, lanes * RUN), ceil_div(dim, columns)),
        (hidden, rows, slots, examples, factors, weight_grad, bias_grad, slot_rows),
        (count,),
        (dim, lanes, RUN, columns),
    )
    if slot_rows is not None:
        grid, sizes = (ceil_div(size, block),), (num_classes, count, size)
        launch(_fill_spare_slots, grid, (rows, slots, slot_rows), sizes, (block,))
    return grads._replace(weight=weight_grad, bias=bias_grad, rows=slot_rows)
