"""Gradient clipping that takes sparse gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fewmax._checks import can_read
from fewmax._kernels import backends
from fewmax.optim.base import is_row_sparse


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for dense and sparse gradients together.

    Repeated rows are summed first, so the norm is that of the dense gradient.

    Returns:
        The norm of all gradients as one vector, before clipping.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more; got {max_norm!r}")
    grads = []
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    for parameter in dict.fromkeys(listed):  # a tied table may be listed twice
        grad = parameter.grad
        if grad is None:
            continue
        if is_row_sparse(grad):
            grad = parameter.grad = backends.merged_gradient(grad)
        elif grad.is_sparse:
            grad = parameter.grad = grad.coalesce()
        grads.append(grad._values() if grad.is_sparse else grad)
    grads = [grad for grad in grads if grad.numel()]
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite, foreach)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    if not (can_read(scale) and scale == 1):
        for grad in grads:
            grad.mul_(scale.to(grad.device))
    return norm
