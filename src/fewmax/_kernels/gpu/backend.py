"""The Triton back end. Kernels are imported at their first use: Triton is slow to, or missing."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import PLAIN_TENSORS, can_read, is_gpu
from fewmax._compat import is_transforming
from fewmax._kernels.gpu import joining, self_check
from fewmax._kernels.gpu.arguments import build_settings, make_arguments
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Factors, Problem
from fewmax._kernels.reference.backend import (
    AliasTables,
    Backend,
    common_obstacle,
    scores_by_kernel,
)
from fewmax._kernels.reference.scores import PLAIN
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Chosen, Pool, Strata
from fewmax.candidates import Candidates

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MOST_STRATA = 1024  # that `choose` holds in registers
LONGEST_CHECKED_ROW = 1 << 15


class TritonBackend(Backend):
    def sampled_loss(self, problem: Problem) -> Tensor:
        """Its kernels see to padding, ids out of range and the reduction."""
        hidden, missing = problem.hidden, self_check.import_fault() if self.required else None
        obstacle = missing or _obstacle(hidden, problem.weight, problem.bias)
        sizes = (hidden.shape[0], problem.candidates.ids.shape[-1])
        if self._declines(common_obstacle(problem) or obstacle) or 0 in sizes:
            return super().sampled_loss(problem)
        arguments, sparse = make_arguments(problem), problem.sparse
        if not (self.required or _passes("loss", hidden, *build_settings(arguments, sparse))):
            return super().sampled_loss(problem)
        from fewmax._kernels.gpu import autograd

        if can_read(problem.target):  # under the interpreter: a CPU names a bad id at once
            Batch(problem.target, len(problem.weight), problem.ignore_index).select_problem(problem)
        return autograd.sampled_loss(arguments, sparse)

    def for_several_reads(self, problem: Problem) -> Backend:
        is_traced = torch.compiler.is_compiling() or is_transforming()
        if (
            is_traced
            or not problem.sparse
            or _obstacle(problem.hidden, problem.weight, problem.bias)
        ):
            return self
        return _JoiningBackend(self.required, problem)

    def paired_scores(self, problem: Factors, ids: Tensor) -> Tensor:
        hidden, weight, bias = problem.hidden, problem.weight, problem.bias
        is_traced = torch.compiler.is_compiling() or is_transforming()
        is_packed = weight.is_contiguous() and (bias is None or bias.is_contiguous())
        if is_traced or not is_packed or not ids.numel() or _obstacle(hidden, weight, bias):
            return super().paired_scores(problem, ids)
        learns = [each is not None and each.requires_grad for each in (hidden, weight, bias)]
        transform = problem.transform or PLAIN
        dtypes = (
            weight.dtype,
            None if bias is None or not transform.only_adds_bias else bias.dtype,
        )
        wanted = tuple(each and torch.is_grad_enabled() for each in learns)
        if not _passes(
            "pairs", hidden, dtypes, weight.shape[1], problem.sparse, transform.cosine, wanted
        ):
            return super().paired_scores(problem, ids)
        from fewmax._kernels.gpu.autograd import PairedScores

        return scores_by_kernel(PairedScores.apply, problem, ids)

    def scan(self, factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
        hidden, weight = factors.hidden, factors.weight
        given = [tensor for tensor in (hidden, weight, factors.bias) if tensor is not None]
        is_plain = all(_runs_eagerly(tensor) and tensor.dtype in FLOATS for tensor in given)
        if pool.members is not None or not (is_plain and hidden.numel() and weight.numel()):
            return super().scan(factors, pool, seed)
        transform, dtypes = factors.transform or PLAIN, tuple(tensor.dtype for tensor in given)
        options = (transform.softcap is not None, transform.cosine, transform.inner_bias)
        lists = (pool.skipped.numel() > 0, pool.probes.numel() > 0, pool.retired is not None)
        if not _passes("scan", hidden, dtypes, weight.shape[1], pool.width, options, lists):
            return super().scan(factors, pool, seed)
        from fewmax._kernels.gpu.scan import scan

        return scan(factors, pool, seed)

    def choose(self, strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
        masses, size = strata.masses, strata.masses.shape[1]
        fits = masses.dtype == torch.float32 and masses.numel() and size <= MOST_STRATA
        if not (
            fits and _runs_eagerly(masses) and _passes("choose", masses, size, asked.numel() > 0)
        ):
            return super().choose(strata, count, asked, seed)
        from fewmax._kernels.gpu.choice import choose

        return choose(strata, count, asked, seed)

    def add_to_log_sums(self, log_sums: Tensor, block: Tensor) -> None:
        is_float32 = log_sums.dtype == block.dtype == torch.float32
        if not (is_float32 and _runs_eagerly(log_sums) and _passes("partition", log_sums)):
            return super().add_to_log_sums(log_sums, block)
        from fewmax._kernels.gpu.partition import add_to_log_sums

        return add_to_log_sums(log_sums, block)

    def draw(
        self, random: Tensor, target: Tensor, tables: AliasTables, stratified: bool
    ) -> Candidates:
        is_eager = _runs_eagerly(random) and _runs_eagerly(target)
        if not (
            is_eager and target.device == random.device and _passes("draw", random, stratified)
        ):
            return super().draw(random, target, tables, stratified)
        from fewmax._kernels.gpu.draw import draw

        return draw(random, target, tables, stratified)

    def distinct_rows(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """CUDA's own `coalesce` walks the repeats of a row serially."""
        if not _can_merge(grad):
            return super().distinct_rows(grad)
        from fewmax._kernels.gpu.merge import sorted_rows

        return sorted_rows(grad)

    def merge_rows(self, grads: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if not all(map(_can_merge, grads)):
            return super().merge_rows(grads)
        from fewmax._kernels.gpu.merge import merged_grads

        return merged_grads(grads)

    def update_rows(self, group: list[Update]) -> None:
        supported = []
        for update in group:
            if self.unscales(update):
                supported.append(update)
            else:
                super().update_rows([update])
        if supported:
            from fewmax._kernels.gpu.updates import update_rows

            update_rows(supported)

    def unscales(self, update: Update) -> bool:
        parameter, grad, state = update.parameter, update.grad, update.state
        if _obstacle(parameter):
            return False
        lr, device = update.group["lr"], parameter.device
        for part in (parameter, *state.values()):
            if not part.is_contiguous() or part.device != device:
                return False
        grad_dtype = None if grad.is_sparse else grad.dtype
        rate_dtype = lr.dtype if isinstance(lr, Tensor) and lr.device == device else None
        scaling = (update.grad_scale is not None, update.found_inf is not None)
        build = (parameter.dtype, _row_size(parameter), update.rule, frozenset(state))
        return not self_check.fault("update", device, *build, grad_dtype, rate_dtype, scaling)


class _JoiningBackend(TritonBackend):
    """Gives each read of one problem's tables an alias of its own."""

    def __init__(self, required: str, problem: Problem) -> None:
        super().__init__(required)
        self._weight = problem.weight
        self._tables = zip(*map(joining.aliases, (problem.weight, problem.bias)), strict=True)

    def sampled_loss(self, problem: Problem) -> Tensor:
        return super().sampled_loss(self._on_aliases(problem))

    def paired_scores(self, problem: Factors, ids: Tensor) -> Tensor:
        return super().paired_scores(self._on_aliases(problem), ids)

    def _on_aliases(self, problem: Any) -> Any:
        if problem.weight is not self._weight or not problem.sparse:
            return problem
        weight, bias = next(self._tables)
        return replace(problem, weight=weight, bias=None if problem.bias is None else bias)


def _obstacle(first: Tensor, *others: Tensor | None) -> str | None:
    for tensor in (first, *others):
        if tensor is not None and tensor.dtype not in FLOATS:
            return f"it needs float32, bfloat16 or float16, not {tensor.dtype}"
        if tensor is not None and type(tensor) not in PLAIN_TENSORS:
            return "it does not support subclasses of Tensor"
    if not (is_gpu(first) or (first.is_cpu and self_check.is_interpreting())):
        return f"it needs a GPU, or TRITON_INTERPRET=1 on a CPU; the input is on {first.device}"
    if torch.are_deterministic_algorithms_enabled():
        return "its sums run in no fixed order, and deterministic algorithms are switched on"
    return None


def _passes(check: str, tensor: Tensor, *settings: Any) -> bool:
    return not self_check.fault(check, tensor.device, *settings)


def _runs_eagerly(tensor: Tensor) -> bool:
    """A compiler fuses the plain path by itself."""
    is_traced = torch.compiler.is_compiling() or is_transforming()
    return is_gpu(tensor) and not is_traced and type(tensor) in PLAIN_TENSORS


def _can_merge(grad: Tensor) -> bool:
    return not _obstacle(grad) and _passes("merge", grad, _row_size(grad))


def _row_size(table: Tensor) -> int:
    """For a check, which would need several copies of very long rows."""
    return min(math.prod([*table.shape][1:]) or 1, LONGEST_CHECKED_ROW)
