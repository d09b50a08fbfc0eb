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
    first: int
    weight: Tensor
    offsets: Tensor | None  # the bias and the loss's correction
    dropped: Tensor | None = None  # booleans

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + len(self.weight))

    def in_float64(self, rows: Tensor) -> "Block":
        """Some of its rows, of which none is dropped."""
        return Block(first=0, weight=self.weight[rows].double(), offsets=_part(self.offsets, rows))


@dataclass(kw_only=True, eq=False)
class BlockScorer:
    """How a table's products become corrected scores, and which back end sums them."""

    bias: Tensor | None
    correction: Callable[[Tensor], Tensor] | None  # from classes to what the loss left out
    retired: Tensor | None  # booleans by class
    classes: Tensor | None  # of each row, or None where row w is class w
    transform: ScoreTransform | None
    link: Callable[[Tensor], Tensor]
    backend: Backend

    def __call__(self, hidden: Tensor, block: Block) -> Tensor:
        scores = self.backend.block_scores(hidden, block.weight, block.offsets, self.transform)
        scores = self.link(scores)
        if block.dropped is None:
            return scores
        if scores.requires_grad or scores.dtype != torch.float32 or not is_plain_array(scores):
            return scores.masked_fill(block.dropped, -torch.inf)
        # On a CPU, two passes over the bits take a tenth of the time of `masked_fill`.
        is_dropped = block.dropped.int()
        scores.view(torch.int32).bitwise_and_(is_dropped - 1).add_(is_dropped, alpha=MINUS_INFINITY)
        return scores

    def of(self, rows: Tensor) -> "BlockScorer":
        """For a table of those rows alone."""
        return replace(
            self,
            bias=_part(self.bias, rows),
            classes=rows if self.classes is None else self.classes[rows],
        )


def _part(values: Tensor | None, part: Tensor | slice) -> Tensor | None:
    return None if values is None else values[part]


def score_type(hidden: Tensor, weight: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(hidden.dtype, torch.float32), weight.dtype)


def class_blocks(
    weight: Tensor, score: BlockScorer, width: int, mask: Tensor | None = None
) -> Iterator[Block]:
    """Blocks of `width` rows. `mask` drops rows."""
    span = width * max(1, SPAN // width)
    for start in range(0, len(weight), span):
        rows = slice(start, min(start + span, len(weight)))
        offsets, classes = _part(score.bias, rows), _part(score.classes, rows)
        dropped = _part(score.retired, rows if classes is None else classes)
        if mask is not None:
            dropped = mask[rows] if dropped is None else mask[rows] | dropped
        if score.correction is not None:
            if classes is None:
                classes = torch.arange(rows.start, rows.stop, device=weight.device)
            correction = score.correction(classes)
            offsets = correction if offsets is None else widen(offsets) + correction
        for first in range(start, rows.stop, width):
            part = slice(first - start, first - start + width)
            block = weight[first : first + width]
            yield Block(
                first=first,
                weight=block,
                offsets=_part(offsets, part),
                dropped=_part(dropped, part),
            )
