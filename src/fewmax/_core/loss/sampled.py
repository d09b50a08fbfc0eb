"""The sampled loss: build the `Problem` of a call and a draw, and hand it to a back end."""

import math

import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device
from fewmax._core.catalogue.retired import is_retired
from fewmax._core.class_lists import find_excluded, without_targets
from fewmax._core.loss.adaptive import PendingDraw
from fewmax._core.loss.call import Call, check_smoothing
from fewmax._core.loss.own_candidates import ClassLists, joined_if_needed, single_loss, with_lists
from fewmax._core.loss.target_lists import list_loss
from fewmax._core.scores import Scores
from fewmax._kernels import backends
from fewmax._kernels.problem import Problem
from fewmax._kernels.ragged import NO_CLASS
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, fused_formula


def sampled_loss(
    scores: Scores,
    call: Call,
    candidates: Candidates,
    loss: SampledLoss,
    log_z: Tensor | float | None = None,
) -> Tensor:
    """Without `log_z`, a loss that learns it takes that of `scores`."""
    table = scores.table
    check_smoothing(call.label_smoothing, loss, isinstance(candidates, PendingDraw))
    if log_z is None and isinstance(loss.log_z, str) and scores.log_z_bias is not None:
        log_z = scores.log_z(call.hidden)
    problem = Problem(
        hidden=call.hidden,
        weight=table.weight,
        bias=table.bias,
        log_z=_flat_log_z(log_z, loss, call),
        target=call.target,
        candidates=_flat_candidates(candidates, call),
        loss=loss,
        formula=fused_formula(loss),
        sparse=table.sparse,
        ignore_index=call.ignore_index,
        reduction=call.unweighted_reduction,
        transform=table.transform,
        target_weights=call.target_weights,
        label_smoothing=call.label_smoothing,
        num_classes=table.num_classes - table.num_retired,
    )
    lists = ClassLists(included=_included(call, loss, table.retired), excluded=call.excluded)
    if isinstance(candidates, PendingDraw):
        problem = candidates.complete(problem, scores, lists)
    else:
        problem = with_lists(problem, table.retired, lists)
    problem = table.with_rows(problem if problem.own is None else joined_if_needed(problem))

    backend, has_lists = backends.select(call.hidden, scores.backend), problem.target.dim() > 1
    if has_lists or problem.own is not None:
        backend = backend.for_several_reads(problem)
    losses = list_loss(backend, problem) if has_lists else single_loss(backend, problem)
    if problem.kept is not None and losses.grad_fn is not None:  # it lives as long as the graph
        losses.grad_fn.metadata["fewmax"] = problem.kept  # type: ignore[index]
    return call.finish(losses)


def every_class(target: Tensor, size: int) -> Candidates:
    """With each class as a stratum of its own, sampled softmax is the cross-entropy."""
    zeros = target.new_zeros(size + target.numel(), dtype=torch.float32)  # one launch on a GPU
    return Candidates(
        ids=torch.arange(size, device=target.device),
        log_q=zeros[:size],
        target_log_q=zeros[: target.numel()].view(target.shape),
        replaces=target.clamp(0, size - 1),
    )


def _included(call: Call, loss: SampledLoss, retired: Tensor | None) -> Tensor | None:
    """The included classes that are neither excluded nor retired."""
    if call.included is not None and loss.omits_log_q:
        raise ValueError(
            f"{loss!r} is corrected by a Q that all examples share, so takes no include="
        )
    if (included := call.included) is None or not included.shape[1]:
        return None
    if call.excluded is not None:
        excluded = without_targets(call.excluded, call.target)
        included = included.masked_fill(find_excluded(included, excluded), NO_CLASS)
    if retired is not None:
        included = included.masked_fill(is_retired(included, retired), NO_CLASS)
    return included


def _per_example(name: str, values: Tensor, call: Call, *tail: int) -> Tensor:
    """Check that `values` has an entry for each example, and flatten it to (N, *tail)."""
    check_device(name, values, call.hidden)
    shape, flat_shape = (*call.batch_shape, *tail), (call.hidden.shape[0], *tail)
    if values.shape == flat_shape:
        return values
    if values.shape != shape:
        raise ValueError(f"{name} has shape {tuple(values.shape)}; expected {shape}")
    return values.reshape(flat_shape)


def _per_target(name: str, values: Tensor, call: Call) -> Tensor:
    target, shape = call.target, call.target_shape
    if values.shape == shape == target.shape and values.device == target.device:
        return values
    values = _per_example(name, values, call, *shape[len(call.batch_shape) :])
    return values.view(target.shape) if math.prod(shape) else values.new_zeros(target.shape)


def _flat_candidates(candidates: Candidates, call: Call) -> Candidates:
    ids, log_q, target = as_ids("candidates.ids", candidates.ids), candidates.log_q, call.target
    if ids.dim() == 0 or log_q.shape != ids.shape:
        raise ValueError(
            "candidates.ids and candidates.log_q must both be (k,) or both (N, k); "
            f"got {tuple(ids.shape)} and {tuple(log_q.shape)}"
        )
    check_device("candidates.ids", ids, call.hidden)
    check_device("candidates.log_q", log_q, call.hidden)
    k, replaces, removed = ids.shape[-1], candidates.replaces, candidates.removed
    if removed is not None and removed.dtype != torch.bool:
        raise TypeError(f"candidates.removed must hold booleans, not {removed.dtype}")
    # A sampler that is not shown `hidden` takes each target of a list for an example.
    if target.dim() > 1 and ids.shape == (target.numel(), k):
        ids, log_q = ids[:: target.shape[1]], log_q[:: target.shape[1]]
    if target.dim() > 1 and removed is not None and removed.shape == (target.numel(), k):
        removed = removed.reshape(*target.shape, k).any(1)
    if ids.dim() > 1:
        log_q = _per_example("candidates.ids", log_q, call, k)
        ids = ids.reshape(log_q.shape)
    if replaces is not None:
        replaces = _per_target("candidates.replaces", as_ids("candidates.replaces", replaces), call)
    if removed is not None:
        removed = _per_example("candidates.removed", removed, call, k)
    target_log_q = _per_target("candidates.target_log_q", candidates.target_log_q, call)
    return Candidates(
        ids=ids, log_q=log_q, target_log_q=target_log_q, replaces=replaces, removed=removed
    )


def _flat_log_z(log_z: Tensor | float | None, loss: SampledLoss, call: Call) -> Tensor | None:
    """log Z for each example, or None where there is nothing to subtract."""
    hidden = call.hidden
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
        return log_z.to(hidden.device).reshape(1).expand(hidden.shape[0])
    return _per_example("log_z", log_z, call)
