"""The sampled loss as a function, for tables that are tied or computed."""

import dataclasses
import math

import torch
from torch import Tensor

from fewmax._batch import (
    REDUCTIONS,
    Batch,
    flatten_hidden,
    flatten_target,
    flatten_weights,
    unflatten,
    weigh,
)
from fewmax._checks import as_ids, can_read, check_choice, check_device, check_range
from fewmax._exclusion import find_excluded, flatten_exclude
from fewmax._kernels import backends
from fewmax._scores import candidate_scores
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, fused_formula

__all__ = ["sampled_loss"]


def sampled_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    candidates: Candidates,
    *,
    loss: SampledLoss,
    bias: Tensor | None = None,
    log_z: Tensor | float | None = None,
    weights: Tensor | None = None,
    exclude: Tensor | None = None,
    sparse: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """A sampled loss on the scores `hidden @ weight.T + bias` of the targets and candidates.

    Args:
        hidden: (..., d).
        weight: (V, d).
        target: (...), class ids or `ignore_index`.
        candidates: usually `sampler(target)`.
        loss: a sampled loss from `fewmax.losses`.
        bias: (V,).
        log_z: NCE's log Z, one number or one for each example. None takes the loss's fixed value.
        weights: (...), a factor for each example's loss. "mean" divides by their sum.
        exclude: (..., E), classes that are no rivals of an example's target, padded with
            `ignore_index`. The target itself is never excluded.
        sparse: give `weight` and `bias` row-sparse gradients, as `nn.Embedding` does.
        ignore_index: targets with this value add no loss and no gradient.
        reduction: "mean" over the examples that are not ignored, "sum" or "none".
        backend: "auto", "torch", "numba" or "triton". One that cannot serve the call raises.

    Returns:
        The loss in float32, or in float64 for float64 input. It is not a log-likelihood.

    Example:
        >>> sampler = samplers.LogUniform(len(weight), num_samples=64)
        >>> sampled_loss(hidden, weight, target, sampler(target), loss=losses.NCE())
    """
    if not isinstance(loss, SampledLoss):
        raise TypeError(f"loss must be a sampled loss, such as losses.NCE(); got {loss!r}")
    check_choice("reduction", reduction, REDUCTIONS)
    _check_table(weight, bias)
    flat, target = flatten_hidden(hidden, weight), flatten_target(target, hidden)
    candidates = _flatten_candidates(candidates, hidden)
    log_z = _flatten_log_z(log_z, loss, hidden)

    if exclude is not None:
        excluded = flatten_exclude(exclude, hidden, len(weight), ignore_index, target)
        removed = find_excluded(candidates.ids, excluded)
        if candidates.removed is not None:
            removed = removed | candidates.removed
        candidates = dataclasses.replace(candidates, removed=removed)

    inputs = (flat, weight, bias, log_z, target, candidates, loss, sparse, ignore_index, backend)
    if weights is None:
        return unflatten(_flat_loss(*inputs, reduction), hidden, reduction)
    weights = flatten_weights(weights, hidden, target, ignore_index)
    return unflatten(weigh(_flat_loss(*inputs, "none"), weights, reduction), hidden, reduction)


def _flat_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    log_z: Tensor | None,
    target: Tensor,
    candidates: Candidates,
    loss: SampledLoss,
    sparse: bool,
    ignore_index: int,
    backend: str,
    reduction: str,
) -> Tensor:
    formula, tables = fused_formula(loss), [weight] if bias is None else [weight, bias]
    backend = backends.loss_backend(backend, formula, hidden, tables, log_z, candidates, sparse)
    if backend == "triton":  # its kernels see to padding, bad ids and the reduction
        from fewmax._kernels.gpu import autograd, problem

        assert formula is not None
        if can_read(target):  # under the interpreter: a CPU names a bad id at once
            batch = Batch(hidden.detach(), target, len(weight), ignore_index)
            _select_candidates(candidates, batch, len(weight))
        inputs = (hidden, weight, bias, log_z, target, candidates, formula, ignore_index, reduction)
        return autograd.sampled_loss(problem.pose(*inputs), sparse)

    batch = Batch(hidden, target, len(weight), ignore_index)
    candidates = _select_candidates(candidates, batch, len(weight))
    log_z = None if log_z is None else batch.select(log_z)
    if backend == "numba":
        assert formula is not None
        losses = backends.cpu_loss(
            batch.hidden, weight, bias, log_z, batch.target, candidates, formula, sparse
        )
    else:
        losses = _plain_losses(batch, weight, bias, log_z, candidates, loss, sparse)
    return batch.reduce(losses, reduction)


def _plain_losses(
    batch: Batch,
    weight: Tensor,
    bias: Tensor | None,
    log_z: Tensor | None,
    candidates: Candidates,
    loss: SampledLoss,
    sparse: bool,
) -> Tensor:
    target_scores, noise_scores = candidate_scores(
        batch.hidden, weight, bias, batch.target, candidates.ids, sparse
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
    return loss(target_scores, noise_scores, batch.target, candidates)


def _check_table(weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or 0 in weight.shape:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (V, d), both above 0")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({len(weight)},)")
    if bias is not None:
        check_device("bias", bias, weight)


def _per_example(name: str, values: Tensor, hidden: Tensor, *tail: int) -> Tensor:
    """Check that `values` has an entry for each example, and flatten it to (N, *tail)."""
    check_device(name, values, hidden)
    shape = hidden.shape[:-1]
    flat_shape = (math.prod(shape), *tail)
    if values.shape == flat_shape:
        return values
    if values.shape != (*shape, *tail):
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {(*shape, *tail)}")
    return values.reshape(flat_shape)


def _flatten_candidates(candidates: Candidates, hidden: Tensor) -> Candidates:
    ids, log_q, replaces = as_ids("candidates.ids", candidates.ids), candidates.log_q, None
    if ids.dim() == 0 or log_q.shape != ids.shape:
        raise ValueError(
            "candidates.ids and candidates.log_q must both be (k,) or both (N, k); "
            f"got {tuple(ids.shape)} and {tuple(log_q.shape)}"
        )
    check_device("candidates.ids", ids, hidden)
    check_device("candidates.log_q", log_q, hidden)
    if ids.dim() > 1:
        log_q = _per_example("candidates.ids", log_q, hidden, ids.shape[-1])
        ids = ids.reshape(log_q.shape)
    if candidates.replaces is not None:
        replaces = as_ids("candidates.replaces", candidates.replaces)
        replaces = _per_example("candidates.replaces", replaces, hidden)
    target_log_q = _per_example("candidates.target_log_q", candidates.target_log_q, hidden)
    removed = candidates.removed
    if removed is not None:
        if removed.dtype != torch.bool:
            raise TypeError(f"candidates.removed must hold booleans, not {removed.dtype}")
        removed = _per_example("candidates.removed", removed, hidden, ids.shape[-1])
    return Candidates(ids, log_q, target_log_q, replaces, removed)


def _select_candidates(candidates: Candidates, batch: Batch, num_classes: int) -> Candidates:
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


def _flatten_log_z(
    log_z: Tensor | float | None, loss: SampledLoss, hidden: Tensor
) -> Tensor | None:
    """log Z for each example, or None where there is nothing to subtract."""
    if log_z is None:
        if isinstance(loss.log_z, str):
            raise ValueError(f"{loss!r} learns its log Z: pass the current value as log_z=")
        if not loss.log_z:
            return None
        log_z = loss.log_z
    elif loss.log_z is None:
        raise ValueError(f"log_z was given, but {loss!r} has no use for one")
    if not isinstance(log_z, Tensor):
        log_z = hidden.new_full((), log_z, dtype=torch.promote_types(hidden.dtype, torch.float32))
    if log_z.numel() == 1:
        return log_z.to(hidden.device).reshape(1).expand(math.prod(hidden.shape[:-1]))
    return _per_example("log_z", log_z, hidden)
