"""Grow an input embedding that is tied to no head."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.optim import Optimizer

from fewmax._checks import as_size
from fewmax._core.catalogue.growth import typical_rows
from fewmax._heads.resizing import ResizedTables
from fewmax._peers import is_dtensor


@torch.inference_mode(False)
@torch.no_grad()
def resize_embedding_(
    embedding: nn.Embedding | nn.EmbeddingBag,
    num_embeddings: int,
    *,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
) -> None:
    """Add rows at the end of an embedding, as `Head.resize_` does. It happens whole or not at all.

    Old rows keep their values, gradients and optimizer state, and new ones start near the mean
    row. The weight stays the same object. For an embedding that is tied to a head, resize the head.

    Args:
        optimizer: the one that holds the weight, or several, as for `Head.resize_`.

    Raises:
        MemoryError: there is no room for the new table and state beside the old.
    """
    if not isinstance(embedding, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(f"embedding must be an nn.Embedding; got {type(embedding).__name__}")
    weight, rows = embedding.weight, as_size("num_embeddings", num_embeddings)
    if not isinstance(weight, nn.Parameter) or is_dtensor(weight):
        raise TypeError("resize an embedding before fully_shard, pruning or a parametrization")
    if rows < len(weight):
        raise ValueError(f"num_embeddings is {rows}; expected {len(weight)} or more")
    is_padding = torch.zeros(len(weight), dtype=torch.bool, device="cpu")
    if embedding.padding_idx is not None:
        is_padding[embedding.padding_idx] = True
    typical = typical_rows(weight, None, is_padding)
    ResizedTables([weight], rows, optimizer, typical=typical, owner="embedding").commit()
    embedding.num_embeddings = rows
