"""A mean over the examples of all ranks, whatever their batch sizes."""

from typing import Any

import torch
from torch import Tensor

from fewmax._heads.base import HeadBase
from fewmax._peers import peers_of


def weigh_if_linked(
    head: HeadBase, args: tuple[Any, ...], kwargs: dict[str, Any], loss: Tensor
) -> None:
    """Scale the gradient of a rank's mean loss, so that the ranks' average is the whole batch's.

    The counts are exchanged in the backward pass, so one rank can still evaluate the loss alone.
    It is a head's forward hook, which pickles name.
    """
    if not (peers := peers_of(head)) or head.reduction != "mean" or not loss.requires_grad:
        return
    given = dict(zip(("hidden", "target"), args, strict=False)) | kwargs
    hidden, target, weights = given["hidden"], given["target"], given.get("weights")
    counted = target.long() != head.ignore_index
    counted = counted.any(-1) if target.dim() == hidden.dim() else counted
    own = (counted if weights is None else weights.detach().where(counted, 0)).sum(dtype=loss.dtype)

    def scale(grad: Tensor) -> Tensor:
        mean = peers.gather(own).mean()
        return grad * (own.where(own != 0, 1) / torch.where(mean == 0, 1, mean))

    loss.register_hook(scale)
