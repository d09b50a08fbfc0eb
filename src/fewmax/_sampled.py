"""The sampled loss of a flat batch with one target for each example, on any back end."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewmax._batch import Batch
from fewmax._checks import can_read, check_range
from fewmax._kernels import backends
from fewmax._scores import candidate_scores
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, fused_formula


class Layer(NamedTuple):
    """All of a call that does not depend on the batch."""

    weight: Tensor
    bias: Tensor | None
    loss: SampledLoss
    sparse: bool
    ignore_index: int
    backend: str


def single_target_loss(
    layer: Layer,
    hidden: Tensor,
    log_z: Tensor | None,
    target: Tensor,
    candidates: Candidates,
    reduction: str = "none",
) -> Tensor:
    weight, bias, loss, sparse, ignore_index, backend = layer
    formula, tables = fused_formula(loss), [weight] if bias is None else [weight, bias]
    backend = backends.loss_backend(backend, formula, hidden, tables, log_z, candidates, sparse)
    if backend == "triton":  # its kernels see to padding, bad ids and the reduction
        assert formula is not None
        if can_read(target):  # under the interpreter: a CPU names a bad id at once
            batch = Batch(hidden.detach(), target, len(weight), ignore_index)
            select_candidates(candidates, batch, len(weight))
        inputs = (hidden, weight, bias, log_z, target, candidates, formula, ignore_index, reduction)
        return backends.gpu_loss(*inputs, sparse=sparse)

    batch = Batch(hidden, target, len(weight), ignore_index)
    candidates = select_candidates(candidates, batch, len(weight))
    log_z = None if log_z is None else batch.select(log_z)
    if backend == "numba":
        assert formula is not None
        losses = backends.cpu_loss(
            batch.hidden, weight, bias, log_z, batch.target, candidates, formula, sparse
        )
    else:
        losses = _plain_losses(layer, batch, log_z, candidates)
    return batch.reduce(losses, reduction)


def _plain_losses(
    layer: Layer, batch: Batch, log_z: Tensor | None, candidates: Candidates
) -> Tensor:
    target_scores, noise_scores = candidate_scores(
        batch.hidden, layer.weight, layer.bias, batch.target, candidates.ids, layer.sparse
    )
    if log_z is not None:
        target_scores, noise_scores = target_scores - log_z, noise_scores - log_z[:, None]
    if candidates.removed is not None:
        noise_scores = noise_scores.masked_fill(candidates.removed, -torch.inf)
    candidates = Candidates(
        candidates.ids,
        candidates.log_q.to(noise_scores.dtype),
        candidates.target_log_q.to(target_scores.dtype),
        candidates.replaces,
        candidates.removed,
    )
    return layer.loss(target_scores, noise_scores, batch.target, candidates)


def select_candidates(candidates: Candidates, batch: Batch, num_classes: int) -> Candidates:
    """The draw for the examples that count, checked for range."""
    ids, log_q, replaces = candidates.ids, candidates.log_q, candidates.replaces
    if ids.dim() > 1:
        ids, log_q = batch.select(ids), batch.select(log_q)
    check_range("candidate", ids, num_classes)
    if replaces is not None:
        replaces = batch.select(replaces)
        check_range("candidates.replaces position", replaces, ids.shape[-1])
    removed = None if candidates.removed is None else batch.select(candidates.removed)
    return Candidates(ids, log_q, batch.select(candidates.target_log_q), replaces, removed)
