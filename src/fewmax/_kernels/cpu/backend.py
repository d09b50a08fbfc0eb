"""The Numba back end, for float32 and bfloat16 tables on the CPU."""

from dataclasses import replace

import torch
from torch import Tensor

from fewmax._checks import can_read, is_plain_array
from fewmax._compat import never_compiled
from fewmax._kernels.cpu import ranks, reductions, rows, updates
from fewmax._kernels.cpu.autograd import SampledLoss
from fewmax._kernels.cpu.block_scores import block_scores, few_products
from fewmax._kernels.cpu.draw import draw
from fewmax._kernels.cpu.ids import all_within
from fewmax._kernels.cpu.jit import Ints
from fewmax._kernels.cpu.pairs import PairedScores
from fewmax._kernels.cpu.screening import calls as screening
from fewmax._kernels.cpu.screening.rounding import MAX_WIDTH
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Factors, Problem
from fewmax._kernels.reference.backend import (
    AliasTables,
    Backend,
    common_obstacle,
    scores_by_kernel,
)
from fewmax._kernels.reference.scores import PLAIN, ScoreTransform
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Chosen, Pool, Strata
from fewmax.candidates import Candidates

TABLE_TYPES = (torch.float32, torch.bfloat16)
FEW_EXAMPLES = 2  # up to this many, reading the rows takes longer than the products
MIN_SOFTMAX_SCORES = 1 << 22  # fewer scores stay in the cache, where torch's passes cost little
_apply_loss = never_compiled(SampledLoss.apply)


class NumbaBackend(Backend):
    def sampled_loss(self, problem: Problem) -> Tensor:
        obstacle = common_obstacle(problem) or _obstacle(problem.weight) or _obstacle(problem.bias)
        if self._declines(obstacle):
            return super().sampled_loss(problem)
        if torch.compiler.is_compiling():
            if not (problem.sparse or self.required):  # a kernel would break the graph
                return super().sampled_loss(problem)
            return torch.compiler.disable(self.sampled_loss)(problem)
        ids, size, k = _ids(problem), problem.weight.shape[0], problem.candidates.ids.shape[-1]
        if not 0 <= problem.ignore_index < size and all_within(*ids, size, k):
            return _fused_loss(problem, ids)
        batch = Batch(problem.target, size, problem.ignore_index)  # drops padding, names a bad id
        kept = replace(batch.select_problem(problem), reduction="none")
        return batch.reduce(_fused_loss(kept, _ids(kept)), problem.reduction)

    def paired_scores(self, factors: Factors, ids: Tensor) -> Tensor:
        if _can_score(factors):
            return scores_by_kernel(PairedScores.apply, factors, ids)
        return super().paired_scores(factors, ids)

    def scan(self, factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
        if _can_score(factors) and factors.weight.shape[1] <= MAX_WIDTH:
            return screening.scan(factors, pool, seed)
        return super().scan(factors, pool, seed)

    def choose(self, strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
        if _is_float32_array(strata.masses):
            return screening.choose(strata, count, asked, seed)
        return super().choose(strata, count, asked, seed)

    def best_places(self, scores: Tensor, count: int) -> Tensor:
        if is_plain_array(scores):  # NumPy sorts short rows in vector registers
            return torch.from_numpy(array(-scores).argsort(1)[:, :count])
        return super().best_places(scores, count)

    def fuses_softmax(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        """The kernel copies the table and always finds gradients, which a large batch repays."""
        count, (num_classes, d) = hidden.shape[0], weight.shape
        return (
            torch.is_grad_enabled()
            and hidden.requires_grad
            and is_plain_array(hidden)
            and _can_score(Factors(hidden=hidden, weight=weight, bias=bias))
            and count >= 2 * d
            and count * num_classes >= MIN_SOFTMAX_SCORES
        )

    def block_scores(
        self, hidden: Tensor, rows: Tensor, bias: Tensor | None, transform: ScoreTransform | None
    ) -> Tensor:
        options = transform or PLAIN
        is_float32 = hidden.dtype != torch.float64 and rows.dtype in TABLE_TYPES
        if (
            torch.is_grad_enabled()
            or options.inner_bias
            or not (is_plain_array(hidden) and is_float32)
        ):
            return super().block_scores(hidden, rows, bias, transform)
        if len(hidden) <= FEW_EXAMPLES and not options.cosine:
            return options.finish(few_products(options.queries(hidden), rows), bias)
        return block_scores(options.queries(hidden), rows, bias, options.cosine, options.softcap)

    def add_to_log_sums(self, log_sums: Tensor, block: Tensor) -> None:
        if _is_float32_array(log_sums) and _is_float32_array(block):
            reductions.add_to_log_sums(log_sums, block)
        else:
            super().add_to_log_sums(log_sums, block)

    def keep_largest(
        self, kept: tuple[Tensor, Tensor] | None, block: Tensor, first: int, k: int
    ) -> tuple[Tensor, Tensor]:
        if _is_float32_array(block):
            return reductions.keep_largest(kept, block, first, k)
        return super().keep_largest(kept, block, first, k)

    def count_reaching(
        self, counts: Tensor, block: Tensor, targets: Tensor, lows: Tensor, highs: Tensor
    ) -> Tensor:
        if _is_float32_array(block):
            return ranks.count_reaching(counts, block, targets, lows, highs)
        return super().count_reaching(counts, block, targets, lows, highs)

    def draw(
        self, random: Tensor, target: Tensor, tables: AliasTables, stratified: bool
    ) -> Candidates:
        if can_read(random) and target.is_cpu:
            return draw(random, target, tables, stratified)
        return super().draw(random, target, tables, stratified)

    def distinct_rows(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        if grad.is_cpu and grad.dtype == torch.float32:
            ids, sums = map(torch.from_numpy, rows.distinct_rows(grad))
            return ids, sums.view(len(ids), *grad.shape[1:])
        return super().distinct_rows(grad)

    def update_rows(self, group: list[Update]) -> None:
        for update in group:
            if updates.supports(update):
                updates.update_rows(update)
            else:
                super().update_rows([update])


def _fused_loss(problem: Problem, ids: tuple[Ints, Ints, Ints]) -> Tensor:
    hidden, transform = problem.hidden.float(), problem.transform
    queries = hidden if transform is None else transform.queries(hidden)
    return _apply_loss(queries, problem.weight, problem.bias, problem.log_z, problem, ids)


def _ids(problem: Problem) -> tuple[Ints, Ints, Ints]:
    """The targets, the candidates and `replaces`, flat."""
    target, drawn = problem.target.numpy().ravel(), problem.candidates
    replaces = target[:0] if drawn.replaces is None else drawn.replaces.numpy().ravel()
    return target, drawn.ids.numpy().ravel(), replaces


def _is_float32_array(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and is_plain_array(tensor)


def _obstacle(table: Tensor | None) -> str | None:
    if table is None or (table.is_cpu and table.dtype in TABLE_TYPES):
        return None
    return f"it needs float32 or bfloat16 tables on the CPU, not {table.dtype} on {table.device}"


def _can_score(factors: Factors) -> bool:
    tables = [table for table in (factors.weight, factors.bias) if table is not None]
    has_arrays = all(table.is_contiguous() and not _obstacle(table) for table in tables)
    return has_arrays and can_read(factors.hidden) and factors.hidden.dtype != torch.float64
