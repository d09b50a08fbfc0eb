"""The sampled loss as a function, for tables that are tied, computed or absent."""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from fewmax._batch import REDUCTIONS, flatten_hidden, flatten_target, reduce_weighted
from fewmax._checks import as_ids, check_choice, check_device
from fewmax._exclusion import NO_CLASS, find_excluded, flatten_exclude, with_removed
from fewmax._sampled import Layer, single_target_loss
from fewmax._several import several_target_loss
from fewmax._towers import RowFinder, as_queries, as_table
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss

__all__ = ["sampled_loss", "two_tower_loss"]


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
        target: (...), class ids or `ignore_index`, or (..., T) for several. An example's loss is
            then the mean over its targets. Under a `multi_label` loss they are all true at once.
        candidates: usually `sampler(target, hidden=hidden)`.
        loss: a sampled loss from `fewmax.losses`.
        bias: (V,).
        log_z: NCE's log Z, one number or one for each example. None takes the loss's fixed value.
        weights: (...), a factor for each example's loss. "mean" divides by their sum.
        exclude: (..., E), classes that are no rivals of an example's targets, padded with
            `ignore_index`. The targets themselves are never excluded.
        sparse: give `weight` and `bias` row-sparse gradients, as `nn.Embedding` does.
        ignore_index: targets with this value add no loss and no gradient.
        reduction: "mean" over the examples that have a target, "sum" or "none".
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
    flat, given = flatten_hidden(hidden, weight), target
    target = flatten_target(given, hidden, ignore_index)
    candidates = _flatten_candidates(candidates, hidden, given, target)
    log_z = _flatten_log_z(log_z, loss, hidden)
    if exclude is not None:
        excluded = flatten_exclude(exclude, hidden, len(weight), ignore_index, target)
        candidates = with_removed(candidates, find_excluded(candidates.ids, excluded))

    layer = Layer(weight, bias, loss, sparse, ignore_index, backend)
    flat_loss = single_target_loss if target.dim() == 1 else several_target_loss
    reduce = functools.partial(flat_loss, layer, flat, log_z, target, candidates)
    return reduce_weighted(reduce, hidden, target, weights, ignore_index, reduction)


def two_tower_loss(
    hidden: Tensor,
    vectors: Tensor,
    target: Tensor,
    candidates: Candidates,
    *,
    loss: SampledLoss,
    ids: Tensor | None = None,
    cosine: bool = True,
    temperature: Tensor | float = 0.1,
    log_z: Tensor | float | None = None,
    weights: Tensor | None = None,
    exclude: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """`sampled_loss` without a table: an encoder has made `vectors` for the classes in play.

    Args:
        vectors: one for each of `ids`, (*ids.shape, d). Of a class's copies, the first is used.
        ids: classes that include every target and candidate. The default is `target`, which is
            all that `samplers.InBatch` needs.
        cosine: score by the cosine, and not by the dot product.
        temperature: what scores are divided by. A tensor of one number gets a gradient.

    The other arguments are those of `sampled_loss`.

    Example:
        >>> sampler = samplers.InBatch(num_items)
        >>> users, items = user_tower(batch.user), item_tower(batch.item_features)
        >>> two_tower_loss(users, items, batch.item, sampler(batch.item), loss=SampledSoftmax())
    """
    target = as_ids("target", target)
    ids = target if ids is None else as_ids("ids", ids)
    if vectors.dim() == 0 or vectors.shape[:-1] != ids.shape:
        raise ValueError(
            f"vectors has shape {tuple(vectors.shape)}; expected {tuple(ids.shape)} with one more "
            "dimension: a vector for each of ids, or of the targets"
        )
    check_device("ids", ids, vectors)
    table, finder = as_table(vectors, cosine, temperature), RowFinder(ids)
    is_real = target != ignore_index
    drawn = finder.require("candidate", candidates.ids, is_real.any())
    if exclude is not None:
        exclude = finder.find(as_ids("exclude", exclude)).masked_fill(
            exclude == ignore_index, NO_CLASS
        )
    return sampled_loss(
        as_queries(hidden, cosine),
        table,
        finder.require("target", target, is_real).masked_fill(~is_real, NO_CLASS),
        dataclasses.replace(candidates, ids=drawn),
        loss=loss,
        log_z=log_z,
        weights=weights,
        exclude=exclude,
        ignore_index=NO_CLASS,
        reduction=reduction,
        backend=backend,
    )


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


def _flatten_candidates(
    candidates: Candidates, hidden: Tensor, given: Tensor, target: Tensor
) -> Candidates:
    """For the `given` targets, whose flat form is `target`."""
    ids, log_q = as_ids("candidates.ids", candidates.ids), candidates.log_q
    if ids.dim() == 0 or log_q.shape != ids.shape:
        raise ValueError(
            "candidates.ids and candidates.log_q must both be (k,) or both (N, k); "
            f"got {tuple(ids.shape)} and {tuple(log_q.shape)}"
        )
    check_device("candidates.ids", ids, hidden)
    check_device("candidates.log_q", log_q, hidden)
    k, replaces, removed = ids.shape[-1], candidates.replaces, candidates.removed
    if removed is not None and removed.dtype != torch.bool:
        raise TypeError(f"candidates.removed must hold booleans, not {removed.dtype}")
    # A sampler that is not shown `hidden` takes each target of a list for an example.
    if target.dim() > 1 and ids.shape == (target.numel(), k):
        ids, log_q = ids[:: target.shape[1]], log_q[:: target.shape[1]]
    if target.dim() > 1 and removed is not None and removed.shape == (target.numel(), k):
        removed = removed.reshape(*target.shape, k).any(1)

    def per_target(name: str, values: Tensor) -> Tensor:
        values = _per_example(name, values, hidden, *given.shape[hidden.dim() - 1 :])
        return values.view(target.shape) if given.numel() else values.new_zeros(target.shape)

    if ids.dim() > 1:
        log_q = _per_example("candidates.ids", log_q, hidden, k)
        ids = ids.reshape(log_q.shape)
    if replaces is not None:
        replaces = per_target("candidates.replaces", as_ids("candidates.replaces", replaces))
    if removed is not None:
        removed = _per_example("candidates.removed", removed, hidden, k)
    target_log_q = per_target("candidates.target_log_q", candidates.target_log_q)
    return Candidates(ids, log_q, target_log_q, replaces, removed)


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
