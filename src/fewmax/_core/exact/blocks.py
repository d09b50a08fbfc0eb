"""A table in blocks of rows, with their corrected scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fewmax._checks import is_plain_array
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import ScoreTransform, widen

# Rows whose offsets are made at once. A sampler's `log_q` may cost V for any number of ids.
SPAN = 1 << 22
MINUS_INFINITY = -1 << 23  # the bits of a float32


@dataclass(kw_only=True, eq=False)
class Block:
    """Some or all rows of a table, and what turns their products into corrected scores."""

    weight: Tensor
    bias: Tensor | None
    dropped: Tensor | None  # booleans
    classes: Tensor | None  # of each row, or None where row w is class w
    correction: Callable[[Tensor], Tensor] | None  # from classes to what `split` adds to the bias
    transform: ScoreTransform | None
    link: Callable[[Tensor], Tensor]
    backend: Backend

    def part(self, rows: slice | Tensor) -> "Block":
        bias, dropped, classes = (
            None if values is None else values[rows]
            for values in (self.bias, self.dropped, self.classes)
        )
        classes = rows if classes is None and isinstance(rows, Tensor) else classes
        return replace(self, weight=self.weight[rows], bias=bias, dropped=dropped, classes=classes)

    def split(self, width: int) -> Iterator[tuple[int, "Block"]]:
        """Blocks of `width` rows, each with the number of its first."""
        length = width * max(1, SPAN // width)
        for start in range(0, len(self.weight), length):
            span = self.part(slice(start, start + length))
            if self.correction is not None:
                rows = torch.arange(start, start + len(span.weight), device=self.weight.device)
                added = self.correction(rows if span.classes is None else span.classes)
                span.bias = added if span.bias is None else widen(span.bias) + added
            for first in range(0, len(span.weight), width):
                yield start + first, span.part(slice(first, first + width))

    def scores(self, hidden: Tensor) -> Tensor:
        """For a block that came from `split`."""
        scores = self.backend.block_scores(hidden, self.weight, self.bias, self.transform)
        scores = self.link(scores)
        if self.dropped is None:
            return scores
        if scores.requires_grad or scores.dtype != torch.float32 or not is_plain_array(scores):
            return scores.masked_fill(self.dropped, -torch.inf)
        # On a CPU, two passes over the bits take a tenth of the time of `masked_fill`.
        is_dropped = self.dropped.int()
        scores.view(torch.int32).bitwise_and_(is_dropped - 1).add_(is_dropped, alpha=MINUS_INFINITY)
        return scores


def score_type(hidden: Tensor, weight: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(hidden.dtype, torch.float32), weight.dtype)
