"""A head's classes as the vectors [row, offset] that the lists hold."""

import torch
from torch import Tensor

from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels.reference.scores import PLAIN
from fewmax.index.lists import SPAN, VectorsOf

MASKED_PRODUCTS, MASKED_NATS = 4, 30  # how far a masked class's offset lies below the best ones


def offsets_of(scores: Scores) -> Tensor:
    offsets, retired = scores.offsets().to("cpu", copy=True), scores.table.retired
    return offsets if retired is None else offsets.masked_fill_(retired.cpu(), -torch.inf)


def vectors_of(table: Table, offsets: Tensor, ids: Tensor) -> Tensor:
    rows = (table.transform or PLAIN).rows(table.weight[ids.to(table.weight.device)])
    return torch.cat([rows.to("cpu", torch.float32), offsets[ids, None].float()], 1)


def check_finite(vectors: VectorsOf, classes: Tensor) -> None:
    for part in classes.split(SPAN):
        if len(broken := part[~vectors(part).isfinite().all(1)]):
            raise ValueError(f"class {int(broken[0])} has NaN or infinity in its weight or bias")


def masked_below(
    vectors: VectorsOf, classes: Tensor, offsets: Tensor, augmented: Tensor, depth: int
) -> float:
    """An offset so low that no query like `augmented` can put its class among the `depth` best.

    Such a mask would use up the precision of the codes, so only an exact search finds the class.
    """
    longest = max(vectors(part)[:, :-1].norm(dim=1).max() for part in classes.split(SPAN))
    largest_product = longest * (augmented[:, :-1].norm(dim=1) / augmented[:, -1]).max()
    deepest = offsets.topk(depth).values[-1]
    return float(deepest - MASKED_PRODUCTS * largest_product - MASKED_NATS)
