"""A draw with a few more candidates for each example, from `include` or from clusters.

The loss is that of both lists joined. Where the formula allows, a shared draw keeps its matrix
products, and the example's own candidates are added to their result.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._core.catalogue.retired import without_retired
from fewmax._core.class_lists import (
    as_lists,
    find_excluded,
    with_removed,
    with_replaced,
    without_targets,
)
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import OwnCandidates, Problem
from fewmax._kernels.ragged import NO_CLASS, Lists
from fewmax._kernels.reference.backend import Backend
from fewmax.candidates import Candidates
from fewmax.losses import ImportanceSampling, SampledSoftmax
from fewmax.losses.base import fused_formula

PARTITION = ImportanceSampling()  # its loss is log Ẑ − s(t)


@dataclass(kw_only=True, eq=False)
class ClassLists:
    """A call's `include` and `exclude`, for each of its examples."""

    included: Tensor | None = None
    excluded: Lists | None = None


def with_lists(problem: Problem, retired: Tensor | None, lists: ClassLists) -> Problem:
    """Apply the lists and the retired classes to a plain draw."""
    drawn, target, loss = problem.candidates, problem.target, problem.loss
    smooths = isinstance(loss, SampledSoftmax) and loss.remove_hits is None
    if lists.included is not None or (smooths and problem.label_smoothing > 0):
        drawn = with_replaced(drawn, target)
    if lists.excluded is not None:
        excluded = without_targets(lists.excluded, target)
        drawn = with_removed(drawn, find_excluded(drawn.ids, excluded))
    if retired is not None:
        drawn = without_retired(drawn, retired, target, problem.ignore_index)
    problem = replace(problem, candidates=drawn)
    return problem if lists.included is None else with_included(problem, lists.included)


def with_stratum(
    problem: Problem, ids: Tensor, log_q: Tensor, places: Tensor, target_log_q: Tensor
) -> Problem:
    """Add `ids`, (N, m) with NO_CLASS for padding, which stand for a set of classes.

    The caller removes that set from the draw. A target in it replaces the candidate at `places`,
    and any other has −1 there and replaces one of the draw. So sampled softmax stays consistent.
    """
    drawn, earlier, is_spare = problem.candidates, problem.own, ids == NO_CLASS
    drawn = replace(drawn, target_log_q=torch.where(places < 0, drawn.target_log_q, target_log_q))
    # Padding borrows a candidate, or another row would get a spurious optimizer update.
    ids = ids.where(~is_spare, drawn.ids[..., :1] if drawn.ids.shape[-1] else 0)
    log_q = log_q.masked_fill(is_spare, 0)
    if earlier is not None:
        places = torch.where(places < 0, earlier.replaces, earlier.ids.shape[1] + places)
        ids, log_q = torch.cat([earlier.ids, ids], 1), torch.cat([earlier.log_q, log_q], 1)
        is_spare = torch.cat([earlier.removed, is_spare], 1)
    own = OwnCandidates(ids=ids, log_q=log_q, removed=is_spare, replaces=places)
    return replace(problem, candidates=drawn, own=own)


def with_included(problem: Problem, included: Tensor) -> Problem:
    """Each of `included`, (N, M) with NO_CLASS for padding, has Q = 1 and replaces itself."""
    included, target, drawn = included.sort().values, problem.target, problem.candidates
    targets = as_lists(target)
    places = torch.searchsorted(included, targets.contiguous()).clamp(max=included.shape[1] - 1)
    places = places.where(included.gather(1, places) == targets, -1).view(target.shape)
    is_repeat = F.pad(included[:, 1:] == included[:, :-1], (1, 0))
    problem = replace(problem, candidates=with_removed(drawn, find_excluded(drawn.ids, included)))
    ids, zeros = included.masked_fill(is_repeat, NO_CLASS), drawn.log_q.new_zeros(included.shape)
    return with_stratum(problem, ids, zeros, places, drawn.target_log_q.new_zeros(()))


def joined_if_needed(problem: Problem) -> Problem:
    """With one list for each example, unless the loss can take the two apart."""
    drawn, formula = problem.candidates, problem.formula
    is_separable = formula is not None and not formula.blackout and problem.is_plain_loss
    return problem if is_separable and drawn.ids.dim() == 1 and len(drawn.ids) else joined(problem)


def joined(problem: Problem) -> Problem:
    """With the draw and each example's own candidates in one list."""
    own, drawn = problem.own, problem.candidates
    if own is None:
        return problem
    shape = (len(own.ids), k := drawn.ids.shape[-1])
    assert drawn.removed is not None
    both = Candidates(
        ids=torch.cat([drawn.ids.expand(shape), own.ids], 1),
        log_q=torch.cat([drawn.log_q.expand(shape), own.log_q], 1),
        target_log_q=drawn.target_log_q,
        replaces=(k + own.replaces).where(
            own.replaces >= 0, 0 if drawn.replaces is None else drawn.replaces
        ),
        removed=torch.cat([drawn.removed, own.removed], 1),
    )
    return replace(problem, candidates=both, own=None)


def single_loss(backend: Backend, problem: Problem) -> Tensor:
    """`backend.sampled_loss`, for a problem that may have `own` candidates."""
    if problem.own is None and not problem.damps_missed:
        return backend.sampled_loss(problem)
    batch = Batch(problem.target, len(problem.weight), problem.ignore_index)
    kept = replace(batch.select_problem(problem), ignore_index=NO_CLASS, reduction="none")
    losses = backend.sampled_loss(kept) if kept.own is None else _losses(backend, kept)
    return batch.reduce(damped(losses, kept), problem.reduction)


def damped(losses: Tensor, problem: Problem) -> Tensor:
    """The same estimates of −log p(t), with the gradient of sampled softmax over the pool.

    A class that an example's clusters miss is pushed down only when the shared draw holds it, with
    a chance π. Pulled up in full as a target, it would overshoot. Sampled softmax takes u(t) / π
    for its term, which multiplies the gradient by 1 / (1 − p + p / π).
    """
    if not problem.damps_missed or not losses.requires_grad:
        return losses
    values, log_chances = losses.detach(), problem.candidates.target_log_q
    factors = 1 / (-(-values).expm1() + (-values - log_chances).exp())
    return ScaledGradient.apply(losses, factors)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(factors)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.saved_tensors[0], None


def _losses(backend: Backend, problem: Problem) -> Tensor:
    own, drawn, formula, target = problem.own, problem.candidates, problem.formula, problem.target
    assert own is not None
    assert formula is not None
    shared = replace(problem, own=None)
    scores = backend.paired_scores(problem, torch.cat([target[:, None], own.ids], 1))
    positive, noise = scores[:, :1], own_terms(scores[:, 1:], own)
    others = noise.masked_fill(own.ids == target[:, None], -torch.inf)
    noise = others if formula.removes_hits else noise
    if not formula.softmax:
        noise = noise if problem.log_z is None else noise - problem.log_z[:, None]
        return backend.sampled_loss(shared) - F.logsigmoid(-noise).sum(1)

    if formula.removes_replaced:
        assert drawn.removed is not None
        assert drawn.replaces is not None
        places, is_outside = drawn.replaces[:, None], own.replaces[:, None] < 0
        removed = drawn.removed.scatter(1, places, drawn.removed.gather(1, places) | is_outside)
        drawn = replace(drawn, replaces=None, removed=removed)
        noise = without_replaced(noise, own.replaces)
    plain = replace(shared, candidates=drawn)
    if formula.z_penalty:
        loss = type(problem.loss)(remove_hits=problem.loss.remove_hits)  # type: ignore
        plain = replace(plain, loss=loss, formula=fused_formula(loss))
    own_log_q = 0 if formula.exempts_target else drawn.target_log_q[:, None]
    losses = _with_terms(backend.sampled_loss(plain), noise - (positive - own_log_q))
    if not formula.z_penalty:
        return losses
    partition = replace(shared, loss=PARTITION, formula=fused_formula(PARTITION))
    log_z = positive[:, 0] + _with_terms(backend.sampled_loss(partition), others - positive)
    return losses + formula.z_penalty * log_z.square()


def own_terms(scores: Tensor, own: OwnCandidates) -> Tensor:
    """Scores less log Q, and −∞ for those that are removed."""
    return (scores - own.log_q.to(scores.dtype)).masked_fill(own.removed, -torch.inf)


def without_replaced(terms: Tensor, replaces: Tensor) -> Tensor:
    places = torch.arange(terms.shape[-1], device=terms.device)
    return torch.where(places == replaces[..., None], -torch.inf, terms)


def _with_terms(losses: Tensor, margins: Tensor) -> Tensor:
    """A softmax loss is log Σ exp(Δ − Δ(t)), so more candidates are more terms of that sum."""
    return torch.cat([losses[:, None], margins], 1).logsumexp(1)
