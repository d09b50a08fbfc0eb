"""The fused loss as a differentiable function.

Small arrays are handled in NumPy, whose calls cost a fraction of torch's.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewmax._checks import check_same_shapes, refuse_second_derivatives
from fewmax._kernels.cpu import memory
from fewmax._kernels.cpu.aligned import CACHE_LINE_FLOATS, recycled
from fewmax._kernels.cpu.batch_loss import (
    Classes,
    Examples,
    Options,
    new_blocks,
    new_scratch,
    per_example_losses,
    shared_losses,
)
from fewmax._kernels.cpu.jit import Floats, Ints
from fewmax._kernels.cpu.rows import Terms, table_grads
from fewmax._kernels.cpu.shared_grads import shared_grads
from fewmax._kernels.cpu.threads import array, thread_count
from fewmax._kernels.cpu.tiles import HEIGHT, WIDTH, pack_rows
from fewmax._kernels.formula import Curve
from fewmax._kernels.problem import Problem
from fewmax._kernels.reference.scores import PLAIN

NOTHING_REMOVED, NO_FLOATS = np.empty((0, 0), bool), np.empty(0, np.float32)


class SampledLoss(torch.autograd.Function):
    """The loss of a problem without padding, in float32 whether or not autocast is on.

    The forward pass finds each loss's gradient by its scores. With G for that times the upstream
    gradient: ∂hidden = G·W, ∂W = Gᵀ·hidden, ∂bias is G's column sums, and ∂log Z is minus its row
    sums. Under a cap or a margin, the first two take the gradient by the products for G.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        log_z: Tensor | None,
        problem: Problem,
        ids: tuple[Ints, Ints, Ints],
    ) -> Tensor:
        drawn, formula = problem.candidates, problem.formula
        assert formula is not None
        (targets, drawn_ids, replaces), (count, d), k = ids, hidden.shape, drawn.ids.shape[-1]
        log_q = _floats(drawn.log_q if formula.subtracts_log_q else None)
        classes = Classes(
            weight=array(weight),
            bias=NO_FLOATS if bias is None else array(bias),
            ids=drawn_ids,
            log_q=log_q,
        )
        batch = Examples(
            hidden=array(hidden),
            target=targets,
            target_log_q=_floats(formula.target_log_q(drawn.target_log_q)),
            target_weights=_floats(problem.target_factors()),
            replaces=replaces if formula.removes_replaced else replaces[:0],
            log_z=NO_FLOATS if log_z is None else array(log_z.float()),
            removed=NOTHING_REMOVED if drawn.removed is None else array(drawn.removed),
            losses=np.empty(count, np.float32),
            target_grads=np.empty(count, np.float32),
            # One more cache line a row keeps the rows of a tile out of each other's cache sets.
            noise_grads=recycled(count + -count % HEIGHT, k + -k % WIDTH + CACHE_LINE_FLOATS),
            hidden_grads=recycled(count, d),
        )
        threads, ctx.k, ctx.is_shared = thread_count(), k, drawn.ids.dim() == 1
        options, scratch = _options(problem, count, k), new_scratch(threads, k)
        ctx.cosine = options is not None and options.cosine
        if ctx.is_shared:
            panels = pack_rows(threads, classes.weight, drawn_ids, ctx.cosine)
            blocks = new_blocks(threads, d)
            shared_losses(threads, formula, options, batch, classes, panels, scratch, blocks)
        else:
            per_example_losses(threads, formula, options, batch, classes, k, scratch)

        ctx.tables = [weight] if bias is None else [weight, bias]
        ctx.shapes = [tensor.shape for tensor in (hidden, *ctx.tables)]
        ctx.row_ids, ctx.target_grads = np.concatenate([targets, drawn_ids]), batch.target_grads
        ctx.sparse, ctx.divisor = (
            problem.sparse,
            max(1, count) if problem.reduction == "mean" else 1,
        )
        # Saved as tensors, the large arrays are freed right after the backward pass.
        is_curved = options is not None and len(options.score_grads) > 0
        ctx.save_for_backward(
            hidden,
            torch.from_numpy(batch.noise_grads),
            torch.from_numpy(batch.hidden_grads),
            torch.from_numpy(options.score_grads) if options and is_curved else None,
            weight if ctx.cosine else None,  # its gradient then reads it, so it must not change
        )
        if problem.reduction == "none":
            return torch.from_numpy(batch.losses)
        return torch.from_numpy(np.array(np.add.reduce(batch.losses) / ctx.divisor, np.float32))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        hidden, padded, hidden_grads, score_grads, _ = ctx.saved_tensors
        check_same_shapes((hidden, *ctx.tables), ctx.shapes)
        of_hidden, of_weight, of_bias, of_log_z, *_ = ctx.needs_input_grad
        k, target_grads, noise_grads = ctx.k, ctx.target_grads, padded.numpy()
        vectors, scales = array(hidden), upstream.numpy().ravel() / ctx.divisor
        terms = Terms(
            vectors=vectors, upstream=scales, targets=target_grads[:, None], drawn=noise_grads, k=k
        )
        if ctx.is_shared and (of_weight or of_bias):
            sums, bias_sums = shared_grads(vectors, scales, noise_grads, k)
            terms = terms._replace(shared=sums, shared_bias=bias_sums)
        noise_grads = noise_grads[: len(target_grads), :k]
        hidden_grad = log_z_grad = None
        if of_hidden:
            out = recycled(*hidden.shape)
            hidden_grad = torch.from_numpy(np.multiply(hidden_grads.numpy(), scales[:, None], out))
        sum_up = partial(
            table_grads, ctx.row_ids, weight=ctx.tables[0], sparse=ctx.sparse, cosine=ctx.cosine
        )
        weight_grad, bias_grad = sum_up(
            terms, of_weight=of_weight, of_bias=of_bias and score_grads is None
        )
        if score_grads is not None:  # under a curve, bias and log Z take other gradients
            target_grads, noise_grads = score_grads.numpy()[:, 0], score_grads.numpy()[:, 1:]
            if of_bias:
                terms = _bias_terms(terms, target_grads, noise_grads, ctx.is_shared)
                _, bias_grad = sum_up(terms, of_weight=False, of_bias=True)
        if of_log_z:
            log_z_grad = torch.from_numpy(-scales * (target_grads + noise_grads.sum(1)))
        return hidden_grad, weight_grad, bias_grad, log_z_grad, None, None


def _options(problem: Problem, count: int, k: int) -> Options | None:
    assert problem.formula is not None
    transform, smooths = problem.transform or PLAIN, problem.label_smoothing > 0
    curve = transform.curve()
    is_variant = problem.formula.blackout or problem.formula.z_penalty
    if not (transform.cosine or curve or smooths or is_variant):
        return None  # a scale alone is already in the queries
    return Options(
        cosine=transform.cosine,
        curve=curve or Curve(),
        shares=_floats(problem.smoothing_shares(problem.candidates.log_q) if smooths else None),
        score_grads=recycled(count if curve else 0, 1 + k),
    )


def _bias_terms(terms: Terms, target_grads: Floats, noise_grads: Floats, is_shared: bool) -> Terms:
    """`terms` with other gradients, of which only the bias's sums are taken."""
    terms = terms._replace(targets=target_grads[:, None].copy())
    if not is_shared:
        return terms._replace(drawn=np.ascontiguousarray(noise_grads))
    upstream = torch.from_numpy(terms.upstream).expand(len(target_grads))
    sums = torch.mv(torch.from_numpy(noise_grads.T), upstream, out=memory.empty(terms.k))
    return terms._replace(shared_bias=sums.numpy())


def _floats(values: Tensor | None) -> Floats:
    return NO_FLOATS if values is None else values.float().numpy().ravel()
