"""`cpu/subwords.py` on a GPU. A program takes one word at a time, and all of its columns."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import store_rows
from fewmax._kernels.gpu.launch import launch

MAX_ENTRIES, TILE_NUMBERS = 32, 4096
WARPS, REGISTERS = 8, 255


class Model(NamedTuple):
    table: Tensor
    vectors: Tensor
    before: Tensor
    starts: Tensor
    rows: Tensor
    shares: Tensor
    steps: Tensor


@triton.jit
def _composed(
    model: tl.tuple, word: tl.tensor, columns: tl.tensor, DIM: tl.constexpr, ENTRIES: tl.constexpr
) -> tl.tensor:
    """It reads past the first-level cache, which atomic additions leave stale."""
    table, starts, rows, shares = model
    total, last = tl.zeros(columns.shape, tl.float32), tl.load(starts + word + 1)
    for first in range(tl.load(starts + word), last, ENTRIES):
        entries = first + tl.arange(0, ENTRIES)
        exists = entries < last
        places = tl.load(rows + entries, exists, other=0).to(tl.int64)[:, None] * DIM
        inside = exists[:, None] & (columns < DIM)[None, :]
        values = tl.load(table + places + columns[None, :], inside, other=0, cache_modifier=".cg")
        total += tl.sum(tl.load(shares + entries, exists, other=0)[:, None] * values, 0)
    return total


@triton.jit
def _compose(
    table: tl.tensor,
    vectors: tl.tensor,
    before: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    shares: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    word, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    vector = _composed((table, starts, rows, shares), word, columns, DIM, ENTRIES)
    tl.store(vectors + word * DIM + columns, vector, columns < DIM)
    tl.store(before + word * DIM + columns, vector, columns < DIM)


@triton.jit(do_not_specialize=["count"])
def _spread(
    table: tl.tensor,
    vectors: tl.tensor,
    before: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    shares: tl.tensor,
    steps: tl.tensor,
    words: tl.tensor,
    overlaps: tl.tensor,
    directions: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    direction = tl.load(directions + columns, columns < DIM, other=0)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        word = tl.load(words + index)
        old = tl.load(before + word * DIM + columns, columns < DIM, other=0)
        change = tl.load(vectors + word * DIM + columns, columns < DIM, other=0) - old
        if tl.sum(tl.abs(change)) != 0:
            shift = _composed((table, starts, rows, shares), word, columns, DIM, ENTRIES) - old
            along, across = tl.load(overlaps + 2 * word), tl.load(overlaps + 2 * word + 1)
            change *= 2 - along
            change += (across - along) * tl.sum(shift * direction) * direction - across * shift
            last = tl.load(starts + word + 1)
            for first in range(tl.load(starts + word), last, ENTRIES):
                entries = first + tl.arange(0, ENTRIES)
                exists = entries < last
                added = tl.load(steps + entries, exists, other=0)[:, None] * change[None, :]
                word_rows = tl.load(rows + entries, exists, other=0)
                store_rows(table, word_rows, exists, columns, added, DIM, ADDS=True)
            tl.debug_barrier()  # the next word must see these additions


def _sizes(model: Model) -> tuple[int, int, int]:
    columns = triton.next_power_of_2(dim := model.table.shape[1])
    return dim, columns, max(1, min(MAX_ENTRIES, TILE_NUMBERS // columns))


def compose(model: Model) -> None:
    tensors = (model.table, model.vectors, model.before, model.starts, model.rows, model.shares)
    launch(_compose, (len(model.vectors),), tensors, (), _sizes(model), REGISTERS, WARPS)


def spread(model: Model, words: Tensor, overlaps: Tensor, direction: Tensor, programs: int) -> None:
    """It skips any of the int64 `words` that has not changed."""
    tensors = (*model, words, overlaps, direction)
    launch(_spread, (programs,), tensors, (len(words),), _sizes(model), REGISTERS, WARPS)
