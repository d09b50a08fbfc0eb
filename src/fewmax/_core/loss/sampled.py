"""Check the arguments of a sampled loss, and build its flat `Problem`."""

import math

import torch
from torch import Tensor

from fewmax._checks import as_ids, check_device
from fewmax._core.catalogue.retired import is_retired
from fewmax._core.class_lists import (
    NO_CLASS,
    find_excluded,
    flatten_lists,
    without_targets,
)
from fewmax._core.loss.own_candidates import ClassLists, joined_if_needed, with_lists
from fewmax._core.options import check_margin, check_smoothing, with_target_weights
from fewmax._core.screening.draw import screened
from fewmax._core.shapes import flatten_hidden, flatten_target
from fewmax._core.tables import Table
from fewmax._kernels.problem import Problem
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, fused_formula
from fewmax.samplers.hard_negatives import BaseDraw


def make_problem(
    hidden: Tensor,
    table: Table,
    given: Tensor,
    candidates: Candidates,
    loss: SampledLoss,
    log_z: Tensor | float | None,
    include: Tensor | None,
    exclude: Tensor | None,
    ignore_index: int,
    reduction: str,
    target_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    backend: str = "auto",
) -> Problem:
    """Its ids are still classes: `table.with_rows` makes them row numbers."""
    flat, target = flatten_hidden(hidden, table.weight), flatten_target(given, hidden, ignore_index)
    check_smoothing(label_smoothing, loss, is_screened := isinstance(candidates, BaseDraw))
    check_margin(table.transform, target, loss)
    if target_weights is not None:
        soft = (target_weights, given, target, hidden, loss, ignore_index)
        target, target_weights = with_target_weights(*soft)
    if include is not None and loss.omits_log_q:
        raise ValueError(
            f"{loss!r} is corrected by a Q that all examples share, so takes no include="
        )
    included = excluded = None
    if exclude is not None:
        excluded = flatten_lists("exclude", exclude, hidden, table.num_classes, ignore_index)
    if include is not None:
        included = flatten_lists("include", include, hidden, table.num_classes, ignore_index)
        included = _still_wanted(included, excluded, target, table) if included.shape[1] else None
    problem = Problem(
        hidden=flat,
        weight=table.weight,
        bias=table.bias,
        log_z=_flatten_log_z(log_z, loss, hidden),
        target=target,
        candidates=_flatten_candidates(candidates, hidden, given, target),
        loss=loss,
        formula=fused_formula(loss),
        sparse=table.sparse,
        ignore_index=ignore_index,
        reduction=reduction,
        transform=table.transform,
        target_weights=target_weights,
        label_smoothing=label_smoothing,
        num_classes=table.num_classes - table.num_retired,
    )
    if is_screened:
        assert isinstance(candidates, BaseDraw)
        lists = ClassLists(included, excluded)
        problem = screened(problem, candidates, table, lists, backend)
    else:
        problem = with_lists(problem, table, ClassLists(included, excluded))
    return problem if problem.own is None else joined_if_needed(problem)


def _still_wanted(
    included: Tensor, excluded: Tensor | None, target: Tensor, table: Table
) -> Tensor:
    if excluded is not None:
        excluded = without_targets(excluded, target)
        included = included.masked_fill(find_excluded(included, excluded), NO_CLASS)
    if table.retired is not None:
        included = included.masked_fill(is_retired(included, table.retired), NO_CLASS)
    return included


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
        if values.shape == given.shape == target.shape and values.device == target.device:
            return values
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
