"""The Triton back end.

Kernels are imported at their first use, because Triton is slow to import and may be missing.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import PLAIN_TENSORS, can_read, is_gpu
from fewmax._compat import is_transforming
from fewmax._kernels.gpu import joining, self_check
from fewmax._kernels.padding import Batch
from fewmax._kernels.problem import Factors, Problem
from fewmax._kernels.ragged import padded
from fewmax._kernels.reference.backend import AliasTables, Backend, common_obstacle, table_obstacle
from fewmax._kernels.reference.scores import PLAIN, ScoreTransform
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.strata import Chosen, Pool, Strata
from fewmax.candidates import Candidates

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MOST_STRATA = 1024  # that `choose` holds in registers
LONGEST_CHECKED_ROW = 1 << 15
LARGEST_CHECKED_DRAW = 16384  # past `score_grads.MAX_BLOCK`, where all draws share a build


class TritonBackend(Backend):
    def sampled_loss(self, problem: Problem) -> Tensor:
        """The kernels handle padding, ids out of range and the reduction themselves."""
        hidden, missing = problem.hidden, self_check.import_fault() if self.required else None
        obstacle = (
            common_obstacle(problem) or missing or _obstacle(hidden, problem.weight, problem.bias)
        )
        is_empty = 0 in (hidden.shape[0], problem.candidates.ids.shape[-1])
        if self._declines(obstacle) or is_empty or _has_rare_option(problem):
            return super().sampled_loss(problem)
        if torch.compiler.is_compiling():
            if not problem.sparse:  # a kernel would break the graph
                return super().sampled_loss(problem)
            return torch.compiler.disable(self.sampled_loss)(problem)
        dtype = _product_dtype(hidden, problem.weight)
        if not self.required and _loss_fault(problem, dtype):
            return super().sampled_loss(problem)
        if can_read(problem.target):  # under the interpreter: a CPU names a bad id at once
            Batch(problem.target, len(problem.weight), problem.ignore_index).select_problem(problem)
        return kernel_loss(problem, dtype)

    def for_several_reads(self, problem: Problem) -> Backend:
        tensors = (problem.hidden, problem.weight, problem.bias)
        if _is_traced() or not problem.sparse or _obstacle(*tensors):
            return self
        return _JoiningBackend(self.required, problem)

    def paired_scores(self, factors: Factors, ids: Tensor) -> Tensor:
        hidden, weight, bias = factors.hidden, factors.weight, factors.bias
        if (
            _is_traced()
            or not ids.numel()
            or _obstacle(hidden, weight, bias)
            or table_obstacle(factors)
        ):
            return super().paired_scores(factors, ids)
        if self_check.fault("pairs", hidden.device, sparse=factors.sparse, **_settings(factors)):
            return super().paired_scores(factors, ids)
        from fewmax._kernels.gpu.pairs import paired_scores

        return paired_scores(factors, ids)

    def scan(self, factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
        hidden, weight = factors.hidden, factors.weight
        given = [tensor for tensor in (hidden, weight, factors.bias) if tensor is not None]
        is_plain = all(_runs_eagerly(tensor) and tensor.dtype in FLOATS for tensor in given)
        if pool.members is not None or not (is_plain and hidden.numel() and weight.numel()):
            return super().scan(factors, pool, seed)
        if self_check.fault(
            "scan",
            hidden.device,
            **_settings(factors, retired=pool.retired),
            width=pool.width,
            skips=padded(pool.skipped, seed.device).numel() > 0,
            probes=pool.probes.numel() > 0,
        ):
            return super().scan(factors, pool, seed)
        from fewmax._kernels.gpu.scan import scan

        return scan(factors, pool, seed)

    def choose(self, strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
        masses, size = strata.masses, strata.masses.shape[1]
        fits = masses.dtype == torch.float32 and masses.numel() and size <= MOST_STRATA
        if not (fits and _runs_eagerly(masses)):
            return super().choose(strata, count, asked, seed)
        if self_check.fault("choose", masses.device, size=size, is_asked=asked.numel() > 0):
            return super().choose(strata, count, asked, seed)
        from fewmax._kernels.gpu.choice import choose

        return choose(strata, count, asked, seed)

    def draw(
        self, random: Tensor, target: Tensor, tables: AliasTables, stratified: bool
    ) -> Candidates:
        is_eager = _runs_eagerly(random) and _runs_eagerly(target)
        if not (
            is_eager
            and target.device == random.device
            and not self_check.fault("draw", random.device, stratified=stratified)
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
        return not self_check.fault(
            "update",
            device,
            rule=update.rule,
            dim=_row_size(parameter),
            dtype=parameter.dtype,
            state=tuple([(name, tensor.dtype) for name, tensor in state.items()]),
            dense_grad_dtype=None if grad.is_sparse else grad.dtype,
            rate_dtype=lr.dtype if isinstance(lr, Tensor) and lr.device == device else None,
            is_scaled=update.grad_scale is not None,
            may_skip=update.found_inf is not None,
        )


class _JoiningBackend(TritonBackend):
    """Gives each read of one problem's tables its own alias. `joining.py` says why."""

    def __init__(self, required: str, problem: Problem) -> None:
        super().__init__(required)
        self._weight = problem.weight
        self._tables = zip(*map(joining.aliases, (problem.weight, problem.bias)), strict=True)

    def sampled_loss(self, problem: Problem) -> Tensor:
        return super().sampled_loss(self._on_aliases(problem))

    def paired_scores(self, factors: Factors, ids: Tensor) -> Tensor:
        return super().paired_scores(self._on_aliases(factors), ids)

    def _on_aliases(self, problem: Any) -> Any:
        if problem.weight is not self._weight or not problem.sparse:
            return problem
        weight, bias = next(self._tables)
        return replace(problem, weight=weight, bias=None if problem.bias is None else bias)


def kernel_loss(problem: Problem, product_dtype: torch.dtype) -> Tensor:
    """The reduced loss, or (N,) losses, in float32."""
    from fewmax._kernels.gpu import per_example, shared

    if problem.candidates.ids.dim() > 1:
        return per_example.per_example_loss(problem)
    hidden, transform = problem.hidden, problem.transform
    queries = hidden if transform is None else transform.queries(hidden)
    leaves = (queries, problem.weight, problem.bias, problem.log_z)
    return shared.SharedLoss.apply(*leaves, problem, product_dtype)


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = "cuda" if hidden.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return hidden.dtype if hidden.dtype == weight.dtype else torch.float32


def _settings(factors: Factors, **others: Tensor | None) -> dict[str, Any]:
    """For a self-check: each tensor's name, type and need of a gradient, and the score options."""
    tensors = {"hidden": factors.hidden, "weight": factors.weight, "bias": factors.bias, **others}
    is_learning, transform = torch.is_grad_enabled(), factors.transform
    described = [
        (name, tensor.dtype, is_learning and tensor.requires_grad)
        for name, tensor in tensors.items()
        if tensor is not None
    ]
    if transform is not None:  # any scale and any cap have the same build
        options = {"cosine": transform.cosine, "inner_bias": transform.inner_bias}
        transform = ScoreTransform(scale=0.5, softcap=transform.softcap and 3.0, **options)
    return {"tensors": tuple(described), "dim": factors.weight.shape[1], "transform": transform}


def _loss_fault(problem: Problem, product_dtype: torch.dtype) -> str:
    drawn = problem.candidates
    # Builds differ by k's next power of two, and by whether k is a multiple of 16.
    k = min(1 << (drawn.ids.shape[-1] - 1).bit_length(), LARGEST_CHECKED_DRAW)
    return self_check.fault(
        "loss",
        problem.hidden.device,
        {"loss": problem.loss},
        **_settings(problem, log_z=problem.log_z, **vars(drawn)),
        formula=problem.formula,
        k=k - 1 if k >= 16 and drawn.ids.shape[-1] % 16 else k,
        is_shared=drawn.ids.dim() == 1,
        sparse=problem.sparse,
        product_dtype=product_dtype,
    )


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


def _has_rare_option(problem: Problem) -> bool:
    """These take the reference path even if the user asked for this back end by name."""
    assert problem.formula is not None
    transform, is_shared = problem.transform or PLAIN, problem.candidates.ids.dim() == 1
    if is_shared and (transform.cosine or transform.softcap is not None):
        return True
    return problem.formula.blackout or problem.formula.z_penalty > 0 or not problem.is_plain_loss


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or is_transforming()


def _runs_eagerly(tensor: Tensor) -> bool:
    """Under a compiler the reference is better, since the compiler can fuse it."""
    return is_gpu(tensor) and not _is_traced() and type(tensor) in PLAIN_TENSORS


def _can_merge(grad: Tensor) -> bool:
    return not _obstacle(grad) and not self_check.fault("merge", grad.device, dim=_row_size(grad))


def _row_size(table: Tensor) -> int:
    """The row length to check with. It is capped, since a check makes several copies of a row."""
    return min(math.prod([*table.shape][1:]) or 1, LONGEST_CHECKED_ROW)
