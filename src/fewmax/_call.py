"""The arguments of a sampled loss, checked and flattened, apart from the table."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from fewmax._batch import flatten_hidden, flatten_target, reduce_weighted
from fewmax._checks import as_ids, check_device
from fewmax._exclusion import find_excluded, flatten_lists, with_removed, without_targets
from fewmax._inclusion import with_included
from fewmax._sampled import Layer, single_target_loss
from fewmax._several import several_target_loss
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss


class Call(NamedTuple):
    """`hidden` is as it was given. The rest is flat, with exclusions marked in the candidates."""

    hidden: Tensor
    flat: Tensor
    log_z: Tensor | None
    target: Tensor
    candidates: Candidates

    def loss(self, layer: Layer, weights: Tensor | None, reduction: str) -> Tensor:
        hidden, flat, log_z, target, candidates = self
        flat_loss = single_target_loss if target.dim() == 1 else several_target_loss
        reduce = functools.partial(flat_loss, layer, flat, log_z, target, candidates)
        return reduce_weighted(reduce, hidden, target, weights, layer.ignore_index, reduction)


def flatten_call(
    layer: Layer,
    num_classes: int,
    hidden: Tensor,
    given: Tensor,
    candidates: Candidates,
    log_z: Tensor | float | None,
    include: Tensor | None,
    exclude: Tensor | None,
) -> Call:
    _check_table(layer.weight, layer.bias)
    flat = flatten_hidden(hidden, layer.weight)
    target = flatten_target(given, hidden, layer.ignore_index)
    candidates = _flatten_candidates(candidates, hidden, given, target)
    if include is not None:
        if layer.loss.omits_log_q:
            raise ValueError(
                f"{layer.loss!r} is corrected by a Q that all examples share, so takes no include="
            )
        included = flatten_lists("include", include, hidden, num_classes, layer.ignore_index)
        candidates = with_included(candidates, included, target)
    if exclude is not None:
        excluded = flatten_lists("exclude", exclude, hidden, num_classes, layer.ignore_index)
        excluded = without_targets(excluded, target)
        candidates = with_removed(candidates, find_excluded(candidates.ids, excluded))
    return Call(hidden, flat, _flatten_log_z(log_z, layer.loss, hidden), target, candidates)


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
