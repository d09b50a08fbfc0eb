"""The sampled loss of examples with several targets, as problems with one target each.

It is the mean of the targets' own losses. A multi-label loss instead has a term for each target,
and one for the candidates that are no target. Where the formula allows, the candidates are scored
once for each example, by a single-target call, and the other targets are added to its result.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import check_range
from fewmax._core.class_lists import find_excluded, with_removed
from fewmax._core.loss.own_candidates import (
    damped,
    joined,
    own_terms,
    single_loss,
    without_replaced,
)
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Factors, OwnCandidates, Problem
from fewmax._kernels.ragged import NO_CLASS
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import PLAIN, gather_bias
from fewmax.candidates import Candidates
from fewmax.losses import ImportanceSampling


class TargetLists(Batch):
    """A batch with `target` (N, T). The examples that count are those with a target.

    Attributes:
        ids: their targets, with each list's first one in place of its padding.
        present: where `ids` is no padding.
        weights: of each target. `mean` divides by their sum, unless they are `is_normalized`.
    """

    def __init__(
        self,
        target: Tensor,
        num_classes: int,
        ignore_index: int,
        weights: Tensor | None = None,
        is_normalized: bool = False,
    ) -> None:
        present = target != ignore_index
        columns = torch.arange(target.shape[1], device=target.device)
        self._columns = torch.where(present, columns, present.int().argmax(1, keepdim=True))
        filled = self.fill(target)
        super().__init__(filled[:, 0], num_classes, ignore_index)
        self.ids, self.present = self.select(filled), self.select(present)
        self.weights = self.present if weights is None else self.select(weights)
        self._is_normalized = is_normalized
        check_range("target", self.ids, num_classes)

    def fill(self, per_target: Tensor) -> Tensor:
        return per_target.gather(1, self._columns)

    def sum(self, per_target: Tensor) -> Tensor:
        return (torch.where(self.present, per_target, 0) * self.weights.to(per_target.dtype)).sum(1)

    def mean(self, per_target: Tensor) -> Tensor:
        if self._is_normalized:
            return self.sum(per_target)
        total = self.weights.sum(1, dtype=per_target.dtype)
        return self.sum(per_target) / total.where(total != 0, 1)


def list_loss(backend: Backend, problem: Problem) -> Tensor:
    """For `target` (N, T), and candidates whose per-target fields are (N, T)."""
    drawn, reduction = problem.candidates, problem.reduction
    lists = TargetLists(
        problem.target,
        len(problem.weight),
        problem.ignore_index,
        problem.target_weights,
        is_normalized=problem.num_uniform > 0,
    )
    replaces = None if drawn.replaces is None else lists.fill(drawn.replaces)
    drawn = replace(drawn, target_log_q=lists.fill(drawn.target_log_q), replaces=replaces)
    own = problem.own and replace(problem.own, replaces=lists.fill(problem.own.replaces))
    problem = replace(problem, candidates=drawn, own=own, ignore_index=NO_CLASS, reduction="none")
    problem = lists.select_problem(problem)
    return lists.reduce(_list_losses(backend, problem, lists), reduction)


def _list_losses(backend: Backend, problem: Problem, lists: TargetLists) -> Tensor:
    formula, smoothing = problem.formula, problem.label_smoothing
    if problem.loss.multi_label:
        return _logistic(backend, problem, lists)
    if problem.is_screened and type(problem.loss) is ImportanceSampling:
        return lists.mean(damped(_estimates(backend, problem, lists), problem))
    if formula is None or problem.has_margin:
        return _pair_by_pair(backend, problem, lists)
    if formula.removes_hits or formula.z_penalty or formula.blackout:
        return _pair_by_pair(backend, problem, lists)
    if smoothing > 0:  # its term is the same for every target
        unsmoothed = _list_losses(backend, replace(problem, label_smoothing=0.0), lists)
        uniform = _for_first_target(backend, replace(problem, label_smoothing=1.0), lists)
        return (1 - smoothing) * unsmoothed + smoothing * lists.mean(uniform[:, None])
    if formula.softmax:
        return _softmax(backend, problem, lists, formula.removes_replaced)
    return _logistic(backend, problem, lists)


def _for_first_target(backend: Backend, problem: Problem, lists: TargetLists) -> Tensor:
    drawn = problem.candidates
    drawn = replace(drawn, target_log_q=drawn.target_log_q[:, 0], replaces=None)
    return single_loss(backend, replace(problem, target=lists.ids[:, 0], candidates=drawn))


def _logistic(backend: Backend, problem: Problem, lists: TargetLists) -> Tensor:
    """The candidates' term is the same for every target, so one call has it."""
    drawn, ids, is_multi_label = problem.candidates, lists.ids, problem.loss.multi_label
    if is_multi_label:
        drawn = with_removed(drawn, find_excluded(drawn.ids, ids))
        problem = replace(problem, candidates=drawn)
    if is_multi_label and (extra := problem.own) is not None:
        removed = extra.removed | find_excluded(extra.ids, ids)
        problem = replace(problem, own=replace(extra, removed=removed))
    first = _for_first_target(backend, problem, lists)

    scores = backend.paired_scores(problem, ids)
    scores = (scores if problem.log_z is None else scores - problem.log_z[:, None]).flatten()
    log_q = drawn.target_log_q.flatten().to(scores.dtype)
    no_draw = Candidates(ids=ids.new_empty(0), log_q=log_q[:0], target_log_q=log_q)
    positive = problem.evaluate(scores, scores[:, None][:, :0], ids.flatten(), no_draw).view_as(ids)
    noise = first - positive[:, 0]
    return noise + lists.sum(positive) if is_multi_label else lists.mean(noise[:, None] + positive)


def _softmax(backend: Backend, problem: Problem, lists: TargetLists, replacing: bool) -> Tensor:
    """A target's loss is softplus(A − Δ), for the logsumexp A of its negatives.

    One call gives A over the candidates that no target replaces. It is made for the lowest
    target, whose loss keeps the most digits of A.
    """
    drawn, own = problem.candidates, problem.own
    positives = backend.paired_scores(problem, lists.ids) - drawn.target_log_q
    lowest, places = positives.argmin(1, keepdim=True), drawn.replaces if replacing else None
    shape = (len(positives), drawn.ids.shape[-1])
    common = replace(drawn, target_log_q=drawn.target_log_q.gather(1, lowest)[:, 0], replaces=None)
    if places is not None:
        common = with_removed(common, lists.present.new_zeros(shape).scatter(1, places, True))
    for_lowest = replace(problem, target=lists.ids.gather(1, lowest)[:, 0], candidates=common)
    loss = backend.sampled_loss(replace(for_lowest, own=None))
    loss = loss.clamp(min=torch.finfo(loss.dtype).tiny)[:, None]
    negatives = positives.gather(1, lowest) + (loss + (-torch.expm1(-loss)).log())

    if places is not None:  # a candidate that one target replaces is a negative for the others
        replaced = backend.paired_scores(problem, drawn.ids.expand(shape).gather(1, places))
        replaced = replaced - drawn.log_q.expand(shape).gather(1, places)
        same = places[:, :, None] == places[:, None]
        unwanted = same.tril(-1).any(2)
        if drawn.removed is not None:
            unwanted = unwanted | drawn.removed.gather(1, places)
        if own is not None:  # a target that replaces one of those keeps all of the draw
            same = same & (own.replaces < 0)[:, :, None]
        others = torch.where(same | unwanted[:, None], -torch.inf, replaced[:, None])
        negatives = torch.cat([negatives.expand_as(places)[..., None], others], 2).logsumexp(2)
    if own is not None:
        terms = own_terms(backend.paired_scores(problem, own.ids), own)[:, None]
        terms = without_replaced(
            terms, own.replaces if replacing else torch.full_like(own.replaces, -1)
        )
        negatives = torch.cat([negatives.expand_as(positives)[..., None], terms], 2).logsumexp(2)
    return lists.mean(-F.logsigmoid(positives - negatives))


def _estimates(backend: Backend, problem: Problem, lists: TargetLists) -> Tensor:
    """Each target's log Ẑ − s(t). All the targets count exactly in Ẑ, so one sum serves them."""
    ids, transform, shared = lists.ids, problem.transform or PLAIN, None
    if problem.own is None or problem.has_margin or problem.candidates.ids.dim() > 1:
        drawn = joined(problem).candidates
    else:  # a shared draw keeps its matrix products, in a call for the first target
        base = with_removed(problem.candidates, find_excluded(problem.candidates.ids, ids))
        plain = replace(problem, candidates=base, own=None, damps_missed=False)
        shared = _for_first_target(backend, plain, lists)
        drawn = Candidates(
            ids=problem.own.ids,
            log_q=problem.own.log_q,
            target_log_q=base.target_log_q,
            removed=problem.own.removed,
        )
    every, count = torch.cat([ids, drawn.ids], 1), ids.shape[1]
    if problem.has_margin:
        linear = replace(transform, softcap=None, inner_bias=False)
        factors = Factors(
            hidden=problem.hidden, weight=problem.weight, sparse=problem.sparse, transform=linear
        )
        products = backend.paired_scores(factors, every)
        bias = None if problem.bias is None else gather_bias(problem.bias, every, problem.sparse)
        scores, marked = (
            transform.finish(part, bias) for part in (products, transform.with_margin(products))
        )
    else:
        scores = marked = backend.paired_scores(problem, every)
    ordered, order = ids.sort(stable=True)
    is_repeat = F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0)).gather(1, order.argsort())
    is_gone = find_excluded(drawn.ids, ids)
    is_gone = is_gone if drawn.removed is None else is_gone | drawn.removed
    log_q = F.pad(drawn.log_q.to(scores.dtype), (count, 0))
    log_q = log_q.masked_fill(torch.cat([is_repeat, is_gone], 1), torch.inf)
    if not problem.has_margin:
        terms = scores - log_q
        if shared is not None:  # the first term then holds the shared draw too
            terms = torch.cat([terms[:, :1] + shared[:, None], terms[:, 1:]], 1)
        return terms.logsumexp(1, keepdim=True) - scores[:, :count]

    # Each real target in turn has the margin, also while a uniform class is the label.
    real = count - problem.num_uniform
    scores = torch.where(every[:, None] == ids[:, :real, None], marked[:, None], scores[:, None])
    losses = (scores - log_q[:, None]).logsumexp(2, keepdim=True) - scores[..., :count]
    shares = lists.weights[:, :real, None].to(losses.dtype)
    uniform = (losses[..., real:] * shares).sum(1) / shares.sum(1).clamp(min=1e-30)
    return torch.cat([losses.diagonal(0, 1, 2), uniform], 1)


def _pair_by_pair(backend: Backend, problem: Problem, lists: TargetLists) -> Tensor:
    """Each target as an example of its own."""

    def repeat(values: Tensor) -> Tensor:
        return values[:, None].expand(-1, lists.ids.shape[1], *values.shape[1:]).flatten(0, 1)

    drawn, own = problem.candidates, problem.own
    pairs = replace(
        problem,
        own=own
        and OwnCandidates(
            ids=repeat(own.ids),
            log_q=repeat(own.log_q),
            removed=repeat(own.removed),
            replaces=own.replaces.flatten(),
        ),
        hidden=repeat(problem.hidden),
        log_z=None if problem.log_z is None else repeat(problem.log_z),
        target=lists.ids.masked_fill(~lists.present, NO_CLASS).flatten(),
        candidates=Candidates(
            ids=repeat(drawn.ids) if drawn.ids.dim() > 1 else drawn.ids,
            log_q=repeat(drawn.log_q) if drawn.ids.dim() > 1 else drawn.log_q,
            target_log_q=drawn.target_log_q.flatten(),
            replaces=None if drawn.replaces is None else drawn.replaces.flatten(),
            removed=None if drawn.removed is None else repeat(drawn.removed),
        ),
    )
    return lists.mean(single_loss(backend, pairs).view_as(lists.ids))
