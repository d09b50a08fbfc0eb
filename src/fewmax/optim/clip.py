"""Gradient clipping that takes sparse gradients."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fewmax._checks import can_read, is_row_sparse
from fewmax._compat import never_compiled, scale_each
from fewmax._kernels import backends
from fewmax._kernels.reference.backend import Backend
from fewmax._peers import is_dtensor, peers_of


@never_compiled
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for dense and sparse gradients together.

    Repeated rows are summed first, so the norm is that of the dense gradient. With a
    `ShardedHead`'s parameters, FSDP2's, or both, it spans the ranks, and every rank must call this.

    Returns:
        The norm of all gradients as one vector, before clipping.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more; got {max_norm!r}")
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    owners: dict[Any, list[Tensor]] = {}  # by a shard's peers, by FSDP's mesh, or None
    for parameter in dict.fromkeys(listed):  # a tied table may be listed twice
        owner = peers_of(parameter) or getattr(parameter, "device_mesh", None)
        owners.setdefault(owner, []).append(parameter)
    with torch.set_grad_enabled(False):
        values = _merged_values(owners.pop(None, []))
        terms = values.copy()  # of the norm, in which what is split across ranks has its own norm
        for owner, tables in owners.items():
            split: list[Any] = _merged_values(tables)
            if not is_dtensor(tables[0]):  # a rank with no gradient takes part too
                terms.append(
                    owner.gather(get_total_norm([tables[0].new_zeros(1), *split], norm_type))
                )
                values += split
            elif split:
                terms.append(cast(Any, get_total_norm(split, norm_type)).full_tensor())
                values += [grad.to_local() for grad in split]
        norm = get_total_norm(terms, norm_type, error_if_nonfinite, foreach)
        scale = norm.add(1e-6).reciprocal_().mul_(max_norm).clamp_max_(1.0)
        if not (can_read(scale) and scale.item() == 1):
            for device in {grad.device for grad in values}:
                scale_each([grad for grad in values if grad.device == device], scale.to(device))
    return norm


def _merged_values(parameters: list[Tensor]) -> list[Tensor]:
    """The values of their gradients, with repeated entries summed in place."""
    values: list[Tensor] = []
    tables: dict[Backend, dict[Tensor, Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is None:
            continue
        if is_row_sparse(grad):
            tables.setdefault(backends.select(grad), {})[parameter] = grad
        elif grad.is_sparse:
            parameter.grad = grad.coalesce()
            values.append(parameter.grad.values())
        else:  # `get_total_norm` would span the ranks for a shard's own `grad` object
            values.append(grad.detach() if peers_of(parameter) else grad)
    for backend, grads in tables.items():
        merged, sums = backend.merge_rows(list(grads.values()))
        for parameter, grad in zip(grads, merged, strict=True):
            parameter.grad = grad
        values += sums
    return [grad for grad in values if grad.numel()]
