"""One sparse gradient for a table that a loss reads several times.

Autograd would add the gradients of the reads. CUDA merges a sum that has more entries than its
table has numbers, and synchronises to do so. A bias reaches that at V entries.
"""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from fewmax._compat import row_sparse, sparse_parts

MOST_READS = 8  # autograd adds the gradients of any more


def aliases(table: Tensor | None) -> Iterator[Any]:
    """`table`, once for each read. The row-sparse gradients of these are concatenated."""
    is_learned = table is not None and table.requires_grad
    return chain(_Aliases.apply(table) if is_learned else (), repeat(table))


class _Aliases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(table.detach() for _ in range(MOST_READS))

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Tensor | None:
        grads = [grad for grad in given if grad is not None]
        if len(grads) < 2:
            return grads[0] if grads else None
        rows, values = zip(*map(sparse_parts, grads), strict=True)
        return row_sparse(torch.cat(rows, 1), torch.cat(values), grads[0].shape, merged=False)
