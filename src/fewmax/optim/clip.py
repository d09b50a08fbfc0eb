"""Gradient clipping that takes sparse gradients."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from fewmax._checks import can_read, is_row_sparse
from fewmax._compat import never_compiled, norms_of, scale_each
from fewmax._kernels import backends
from fewmax._kernels.reference.backend import Backend
from fewmax._peers import Peers, is_dtensor, peers_of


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
    owners: dict[Peers | None, list[Tensor]] = {}
    for parameter in dict.fromkeys(listed):  # a tied table may be listed twice
        owners.setdefault(peers_of(parameter), []).append(parameter)
    with torch.set_grad_enabled(False):
        local = _merged_values(owners.pop(None, []))
        shards: dict[Peers | None, list[Tensor]] = {  # a rank with no gradient takes part too
            peers: [tables[0].new_zeros(1), *_merged_values(tables)]
            for peers, tables in owners.items()
            if peers
        }
        norms = [
            peers.gather(get_total_norm(shards[peers], norm_type)) for peers in owners if peers
        ]
        # Plain tensors of one device and type take a quicker way than `get_total_norm`.
        kinds = {(grad.device, grad.dtype) if type(grad) is Tensor else None for grad in local}
        is_uniform = len(kinds) == 1 and None not in kinds and not shards and foreach is None
        if None in kinds and (shards or not all(map(is_dtensor, local))):
            spread = [grad for grad in local if is_dtensor(grad)]
            norms += _norms_by_mesh(spread, norm_type)
            local = [grad for grad in local if not is_dtensor(grad)]
            shards[None] = [grad.to_local() for grad in cast(list[Any], spread)]
        if is_uniform and not error_if_nonfinite:
            norm = torch.linalg.vector_norm(torch.stack(norms_of(local, norm_type)), norm_type)
        else:
            norm = get_total_norm(local + norms, norm_type, error_if_nonfinite, foreach)
        scale = norm.add(1e-6).reciprocal_().mul_(max_norm).clamp_max_(1.0)
        if can_read(scale) and scale.item() == 1:
            return norm
        if is_uniform:
            scale_each(local, scale)
        else:
            for values in chain(local, *shards.values()):
                values.mul_(scale.to(values.device))
    return norm


def _norms_by_mesh(grads: list[Any], norm_type: float) -> list[Tensor]:
    """The norms of `DTensor`s as plain tensors, since no operation takes both kinds."""
    meshes: dict[object, list[Tensor]] = {}
    for grad in grads:
        meshes.setdefault(grad.device_mesh, []).append(grad)
    return [cast(Any, get_total_norm(same, norm_type)).full_tensor() for same in meshes.values()]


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
