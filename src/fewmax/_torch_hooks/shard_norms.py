"""The gradient norm that torch's clipping takes of a table that is split across ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fewmax._peers import linked_shards


def total_norm(
    stock: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """`get_total_norm`, in which the whole table's norm stands for each shard's gradient.

    Any other function still gives the rank's own norm, so that one rank can log it alone.
    """
    order, peers_by_grad = float(norm_type), {id(p.grad): peers for p, peers in linked_shards()}

    def across_ranks(grad: Tensor) -> Tensor:
        if (peers := peers_by_grad.get(id(grad))) is None:
            return grad
        return peers.gather(torch.linalg.vector_norm(grad, order))

    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    return stock(list(map(across_ranks, listed)), order, *args, **kwargs)
