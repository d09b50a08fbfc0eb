"""What a back end does, defined in plain PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fewmax._compat import is_transforming, owns_values, row_sparse, sparse_parts
from fewmax._kernels.formula import Formula
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Factors, Problem
from fewmax._kernels.reference import scores, screening, updates
from fewmax._kernels.strata import Chosen, Pool, Strata
from fewmax.candidates import Candidates

NOT_BUILT_IN = "by name it takes the built-in sampled losses only"
TOPK_GROUP = 64


class AliasTables(NamedTuple):
    """What a fixed sampler draws from. `samplers/strata.py` builds them.

    Where no slot needs an alias, `slot_classes` has one column, and all share one threshold.
    """

    slot_classes: Tensor
    slot_thresholds: Tensor
    stratum_bounds: Tensor
    class_log_q: Tensor
    class_strata: Tensor


class Backend:
    """The reference back end, which takes any input on any device.

    A subclass runs kernels on the inputs that they support, and calls `super()` for the rest.

    Args:
        required: the name by which the user asked for this back end, if they did. `sampled_loss`
            then raises for unsupported input, and does not fall back.
    """

    def __init__(self, required: str = "") -> None:
        self.required = required

    def sampled_loss(self, problem: Problem) -> Tensor:
        """The reduced loss, or (N,) losses with zeros for padding."""
        batch = Batch(problem.target, len(problem.weight), problem.ignore_index)
        problem = batch.select_problem(problem)
        log_z, target, candidates = problem.log_z, problem.target, problem.candidates
        positive, negatives = _candidate_scores(problem)
        if log_z is not None:
            positive, negatives = positive - log_z, negatives - log_z[:, None]
        if candidates.removed is not None:
            negatives = negatives.masked_fill(candidates.removed, -torch.inf)
        candidates = replace(
            candidates,
            log_q=candidates.log_q.to(negatives.dtype),
            target_log_q=candidates.target_log_q.to(positive.dtype),
        )
        losses = problem.evaluate(positive, negatives, target, candidates)
        return batch.reduce(losses, problem.reduction)

    def for_several_reads(self, problem: Problem) -> "Backend":
        """The back end for one loss that takes several calls on the tables of `problem`."""
        return self

    def paired_scores(self, factors: Factors, ids: Tensor) -> Tensor:
        """Each example's scores for its own `ids`, (N, T), with no margin.

        The ids are in range. Under `no_grad` a negative one is padding, and scores −∞.
        """
        rows = scores.gather_rows(factors.weight, factors.bias, ids.clamp(min=0), factors.sparse)
        with scores.without_autocast(ids.device):  # as the kernels score a target
            found = scores.paired_scores(factors.hidden, *rows, factors.transform)
        return found if torch.is_grad_enabled() else found.masked_fill(ids < 0, -torch.inf)

    def scan(self, factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
        """Screening's first step, under `no_grad`: the strata, and the log û of the probes."""
        return screening.scan(factors, pool, seed)

    def choose(self, strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
        """Screening's second step. `asked`, (N, T), are the strata of the targets, or NONE."""
        return screening.choose(strata, count, asked, seed)

    def best_places(self, scores: Tensor, count: int) -> Tensor:
        """The columns of each row's largest scores, best first. Near ties may go either way."""
        return scores.topk(count).indices

    def fuses_softmax(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """Whether `sampled_loss`, with every class as a candidate, beats a plain full softmax."""
        return False

    def block_scores(
        self,
        hidden: Tensor,
        rows: Tensor,
        bias: Tensor | None,
        transform: scores.ScoreTransform | None,
    ) -> Tensor:
        """Every example against every one of `rows`, for the exact methods."""
        return scores.all_scores(hidden, rows, bias, transform)

    def add_to_log_sums(self, log_sums: Tensor, block: Tensor) -> None:
        """log_sums ← log(exp(log_sums) + Σ exp(block)), for (n,) and (n, width)."""
        log_sums.copy_(torch.logaddexp(log_sums, block.logsumexp(1)))

    def keep_largest(
        self, kept: tuple[Tensor, Tensor] | None, block: Tensor, first: int, k: int
    ) -> tuple[Tensor, Tensor]:
        """The k largest of `kept` and of a block that starts at row `first`, with their rows.

        They are in no particular order. The first block has k columns or more.
        """
        top, ids = _largest(block, k)
        if kept is None:
            return top, ids
        top, places = torch.cat([kept[0], top], 1).topk(k, sorted=False)
        return top, torch.cat([kept[1], ids + first], 1).gather(1, places)

    def count_reaching(
        self, counts: Tensor, block: Tensor, targets: Tensor, lows: Tensor, highs: Tensor
    ) -> Tensor:
        """For ranks: add to `counts`, (n, T), how many scores are at least each of `highs`.

        A target's score lies between its low and its high, and both rise along a row. Its own
        column, `targets`, does not count. Returns the places, (2, M), of the scores between a low
        and its high, which are too close to call.
        """
        # Floats are summed several times as fast as booleans.
        near, reached = torch.zeros_like(block), torch.empty_like(block)
        inside = targets.clamp(0, block.shape[1] - 1)
        for place in range(counts.shape[1]):
            near += torch.ge(block, lows[:, place, None], out=reached)
            near -= torch.ge(block, highs[:, place, None], out=reached)
            counts[:, place] += reached.sum(1).long()
        counts -= ((inside == targets) & (block.gather(1, inside) >= highs)).long()
        return near.nonzero().T

    def draw(
        self, random: Tensor, target: Tensor, tables: AliasTables, stratified: bool
    ) -> Candidates:
        """The candidates for `random`, (2, ...): integers that pick slots, and toss their coins."""
        (picks, coins), bounds, log_q = random, tables.stratum_bounds, tables.class_log_q
        classes, thresholds, strata = (
            tables.slot_classes,
            tables.slot_thresholds,
            tables.class_strata,
        )
        # No stratum is empty, but torch.compile pads its vectors with zeros and divides by them.
        slots = bounds[:-1] + picks % (bounds[1:] - bounds[:-1]).clamp(min=1)
        aliases = int(len(thresholds) > 1)
        takes_alias = coins >= thresholds[aliases * slots]
        ids = classes.reshape(-1)[(1 + aliases) * slots + takes_alias].long()
        # Padding gets some class's Q. The loss knows `ignore_index`, and rejects bad targets.
        known = target.clamp(0, len(log_q) - 1).reshape(-1)
        replaces = strata[known].long().view(target.shape) if stratified else None
        return Candidates(
            ids=ids,
            log_q=log_q[ids],
            target_log_q=log_q[known].view(target.shape),
            replaces=replaces,
        )

    def distinct_rows(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """A row-sparse gradient's rows, rising, and their summed values. A GPU synchronises."""
        coalesced = scores.widen(grad).coalesce()
        return coalesced.indices()[0], coalesced.values().to(grad.dtype)

    def merge_rows(self, grads: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The same gradients, with each row's sum in one entry, and zeros in any other.

        The second list has dense tensors that share their values' memory, for clipping to scale.
        """
        # The values of `nn.Embedding`'s gradient may be another gradient's memory too.
        grads = [grad if owns_values(sparse_parts(grad)[1]) else grad.clone() for grad in grads]
        parts = [(*self.distinct_rows(grad), grad.shape) for grad in grads]
        return [row_sparse(*part, merged=True) for part in parts], [sums for _, sums, _ in parts]

    def update_rows(self, group: list[updates.Update]) -> None:
        """One optimizer step on some parameters of one group, in place."""
        for update in group:
            updates.update_rows(update)

    def unscales(self, update: updates.Update) -> bool:
        """Whether `update_rows` would respect this update's `grad_scale` and `found_inf`."""
        return False

    def check_formula(self, formula: Formula | None) -> None:
        """Raise if this back end is required, and cannot compute the loss on any tensors."""
        self._declines(None if formula else NOT_BUILT_IN)

    def _declines(self, obstacle: str | None) -> bool:
        """Whether there is an obstacle, which is an error if the user required this back end."""
        if obstacle and self.required:
            raise ValueError(
                f"backend {self.required!r} does not support this: {obstacle}; use 'auto'"
            )
        return bool(obstacle)


def _candidate_scores(problem: Problem) -> tuple[Tensor, Tensor]:
    """The scores of the targets, (N,), and of the candidates, (N, k)."""
    target, ids, transform = (
        problem.target,
        problem.candidates.ids,
        problem.transform or scores.PLAIN,
    )
    # One lookup for both: each lookup of a dense table costs V rows in the backward pass.
    both = torch.cat([target, ids.reshape(-1)])
    rows, biases = scores.gather_rows(problem.weight, problem.bias, both, problem.sparse)
    hidden, rows = transform.queries(problem.hidden), transform.rows(rows)
    target_rows, noise_rows = rows.split([len(target), ids.numel()])
    target_bias = noise_bias = None
    if biases is not None:
        target_bias, noise_bias = biases[: len(target)], biases[len(target) :].view(ids.shape)
    if ids.dim() == 1:
        noise = scores.all_scores(hidden, noise_rows, None)
    else:
        noise = scores.paired_scores(hidden, noise_rows.view(*ids.shape, rows.shape[1]), None)
    positive = (hidden * target_rows).sum(1)
    if transform.has_margin:  # a candidate that equals the target has the margin too
        positive = transform.with_margin(positive)
        noise = torch.where(ids == target[:, None], positive[:, None], noise)
    return transform.finish(positive, target_bias), transform.finish(noise, noise_bias)


def scores_by_kernel(kernel: Callable[..., Tensor], factors: Factors, ids: Tensor) -> Tensor:
    """`paired_scores`, from `kernel(queries, weight, bias, ids, sparse, cosine)`."""
    weight, bias, transform = factors.weight, factors.bias, factors.transform or scores.PLAIN
    queries, options = transform.queries(factors.hidden), (ids, factors.sparse, transform.cosine)
    if transform.only_adds_bias:
        return kernel(queries, weight, bias, *options)
    biases = None if bias is None else scores.gather_bias(bias, ids.clamp(min=0), factors.sparse)
    found = transform.finish(kernel(queries, weight, None, *options), biases)
    return found.masked_fill(ids < 0, -torch.inf)


def _largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)`, unsorted, in about one read of the scores where `topk` takes several.

    The k largest lie in the k groups of columns that have the highest maxima.
    """
    count, width = scores.shape
    if torch.compiler.is_compiling() or width % TOPK_GROUP or 4 * k * TOPK_GROUP > width:
        return scores.topk(min(k, width), sorted=False)
    groups = scores.reshape(count, -1, TOPK_GROUP)
    chosen = groups.amax(2).topk(k, sorted=False).indices
    members = groups.gather(1, chosen[..., None].expand(-1, -1, TOPK_GROUP))
    top, places = members.flatten(1).topk(k, sorted=False)
    return top, chosen.gather(1, places // TOPK_GROUP) * TOPK_GROUP + places % TOPK_GROUP


def common_obstacle(problem: Problem) -> str | None:
    """Why neither Numba's nor Triton's kernels can take this problem, if so."""
    candidates = problem.candidates
    if problem.formula is None:
        return NOT_BUILT_IN
    if problem.hidden.dtype == torch.float64:
        return "it computes in float32, and hidden is torch.float64"
    if is_transforming():
        return "it does not support torch.func"
    if candidates.log_q.requires_grad or candidates.target_log_q.requires_grad:
        return "it gives log Q no gradient"
    return table_obstacle(problem)


def table_obstacle(factors: Factors) -> str | None:
    weight, bias = factors.weight, factors.bias
    if factors.transform is not None and factors.transform.inner_bias and bias is not None:
        return "it does not scale or cap the bias"
    if factors.sparse and not (weight.is_contiguous() and (bias is None or bias.is_contiguous())):
        return "with sparse=True it needs contiguous tables"
    return None
