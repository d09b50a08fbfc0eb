"""A draw for each example: `pairs.py` scores it, and `score_grads.py` takes the loss."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import refuse_second_derivatives
from fewmax._kernels.gpu.pairs import paired_scores
from fewmax._kernels.gpu.score_grads import scores_to_grads
from fewmax._kernels.problem import Problem


def per_example_loss(problem: Problem) -> Tensor:
    target = problem.target[:, None]
    ids, is_padding = torch.cat([target, problem.candidates.ids], 1), target == problem.ignore_index
    # A negative id must give NaN, as one past the table does, and not pass for padding.
    ids.masked_fill_(ids < 0, len(problem.weight)).masked_fill_(is_padding, -1)
    if problem.transform is not None and problem.transform.cosine:
        # Padding may hold NaN, which the gradient of its length would keep.
        problem = replace(problem, hidden=problem.hidden.masked_fill(is_padding, 0))
    return _LossOfScores.apply(paired_scores(problem, ids), problem.log_z, problem)


class _LossOfScores(torch.autograd.Function):
    """Takes the scores, (N, 1 + k) with the target's first, log Z, and the problem."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, log_z: Tensor | None, problem: Any) -> Tensor:
        target_grads = scores[:, 0].clone(memory_format=torch.contiguous_format)
        score_grads = scores[:, 1:].clone(memory_format=torch.contiguous_format)
        if problem.formula.subtracts_log_q:
            score_grads -= problem.candidates.log_q
        value, divisor = scores_to_grads(problem, target_grads, score_grads)
        ctx.save_for_backward(target_grads, score_grads, divisor)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        target_grads, score_grads, divisor = ctx.saved_tensors
        grads = torch.cat([target_grads[:, None], score_grads], 1) * (upstream / divisor)[..., None]
        return grads, -grads.sum(1) if ctx.needs_input_grad[1] else None, None
