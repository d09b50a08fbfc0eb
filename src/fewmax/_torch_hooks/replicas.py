"""Average the gradients of tables that every rank holds whole, by their touched rows."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fewmax._checks import is_row_sparse
from fewmax._compat import row_sparse
from fewmax._kernels import backends
from fewmax._kernels.reference.scores import widen
from fewmax._ranks import Ranks

# What a rank sends in place of a number of rows.
NO_GRADIENT, DENSE = -1, -2
ALIGNMENT = 16


@torch.no_grad()
def average_gradients(tables: Sequence[Tensor], changed: Sequence[bool], ranks: Ranks) -> None:
    """Give every rank bit-identical gradients, for each table that has `changed` on any rank.

    It takes two collectives for all tables: one for the numbers of rows, and one for the rows.
    """
    local = [_distinct_rows(table) for table in tables]
    sizes = [
        NO_GRADIENT if table.grad is None else len(rows) if is_row_sparse(table.grad) else DENSE
        for table, (rows, _) in zip(tables, local, strict=True)
    ]
    seen = ranks.gather_numbers([*sizes, *map(int, changed)], tables[0].device)
    sparse = []
    for table, mine, counts, changes in zip(tables, local, seen, seen[len(local) :], strict=False):
        if not any(changes) or set(counts) == {NO_GRADIENT}:
            continue
        if DENSE in counts:  # it is tied to a dense layer, or an exact method was trained through
            grad = torch.zeros_like(table) if table.grad is None else table.grad.to_dense()
            table.grad = ranks.sum(grad / ranks.size)
        else:
            sparse.append((table, mine, [max(count, 0) for count in counts]))
    parts = [(part, counts) for _, mine, counts in sparse for part in mine]
    gathered = _gather_together(parts, ranks)
    for table, _, _ in sparse:
        table.grad = _mean(next(gathered), next(gathered), table)


def _distinct_rows(table: Tensor) -> tuple[Tensor, Tensor]:
    if table.grad is not None and is_row_sparse(table.grad):
        return backends.select(table).distinct_rows(table.grad)
    return table.new_empty(0, dtype=torch.long), table.new_empty(0, *table.shape[1:])


def _gather_together(parts: list[tuple[Tensor, list[int]]], ranks: Ranks) -> Iterator[list[Tensor]]:
    """All-gather tensors of known lengths in one message. Yields every rank's, for each."""
    if not parts:
        return

    def read(message: Tensor, start: int, like: Tensor, length: int) -> Tensor:
        shape = (length, *like.shape[1:])
        return message[start:].view(like.dtype)[: math.prod(shape)].view(shape)

    starts = [0]
    for part, lengths in parts:
        size = max(lengths) * math.prod(part.shape[1:]) * part.element_size()
        starts.append(starts[-1] + size + -size % ALIGNMENT)
    message = parts[0][0].new_zeros(starts[-1] + ALIGNMENT, dtype=torch.uint8)
    for (part, _), start in zip(parts, starts, strict=False):
        read(message, start, part, len(part)).copy_(part)
    messages = ranks.gather(message)
    for (part, lengths), start in zip(parts, starts, strict=False):
        yield [read(sent, start, part, n) for sent, n in zip(messages, lengths, strict=True)]


def _mean(rows: list[Tensor], values: list[Tensor], table: Tensor) -> Tensor:
    """A rank's rows are distinct and the ranks are added in order, so it is deterministic."""
    union, places = torch.cat(rows).unique(return_inverse=True)
    sums = widen(table[:0]).new_zeros(len(union), *table.shape[1:])
    for rank_places, grads in zip(places.split([len(ids) for ids in rows]), values, strict=True):
        sums.index_add_(0, rank_places, widen(grads))
    return row_sparse(union, sums.div_(len(rows)).to(table.dtype), table.shape, merged=True)
