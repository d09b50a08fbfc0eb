"""The fused loss as a differentiable function.

Small arrays are handled in NumPy, whose calls cost a fraction of torch's.
"""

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
    Extras,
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
    sums. Under a curve, the first two take the gradient by the products for G.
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
            array(weight), NO_FLOATS if bias is None else array(bias), drawn_ids, log_q
        )
        batch = Examples(
            array(hidden),
            targets,
            _floats(formula.target_log_q(drawn.target_log_q)),
            _floats(problem.target_factors()),
            replaces if formula.removes_replaced else replaces[:0],
            NO_FLOATS if log_z is None else array(log_z.float()),
            NOTHING_REMOVED if drawn.removed is None else array(drawn.removed),
            np.empty(count, np.float32),
            np.empty(count, np.float32),
            # One more cache line a row keeps the rows of a tile out of each other's cache sets.
            recycled(count + -count % HEIGHT, k + -k % WIDTH + CACHE_LINE_FLOATS),
            recycled(count, d),
        )
        threads, ctx.k, ctx.is_shared = thread_count(), k, drawn.ids.dim() == 1
        scratch, extras = new_scratch(threads, k, d), _extras(problem, count, k)
        ctx.cosine = extras is not None and extras.cosine
        if ctx.is_shared:
            panels = pack_rows(threads, classes.weight, drawn_ids, ctx.cosine)
            shared_losses(threads, formula, extras, batch, classes, panels, scratch)
        else:
            per_example_losses(threads, formula, extras, batch, classes, k, scratch[0])

        ctx.tables = [weight] if bias is None else [weight, bias]
        ctx.shapes = [each.shape for each in (hidden, *ctx.tables)]
        ctx.row_ids, ctx.target_grads = np.concatenate([targets, drawn_ids]), batch.target_grads
        ctx.sparse, ctx.divisor = (
            problem.sparse,
            max(1, count) if problem.reduction == "mean" else 1,
        )
        # Autograd frees what it has saved right after the backward pass.
        saved = [*map(torch.from_numpy, (batch.noise_grads, batch.hidden_grads))]
        if extras is not None:  # a cosine's gradient reads the weight, which must not have changed
            saved += [torch.from_numpy(extras.score_grads), *[weight] * extras.cosine]
        ctx.save_for_backward(hidden, *saved)
        if problem.reduction == "none":
            return torch.from_numpy(batch.losses)
        return torch.from_numpy(np.array(np.add.reduce(batch.losses) / ctx.divisor, np.float32))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        hidden, padded, hidden_grads, *extras = ctx.saved_tensors
        check_same_shapes((hidden, *ctx.tables), ctx.shapes)
        wanted, k, target_grads = ctx.needs_input_grad, ctx.k, ctx.target_grads
        scales, noise_grads = upstream.numpy().ravel() / ctx.divisor, padded.numpy()
        vectors, is_shared = array(hidden), ctx.is_shared
        is_summed = is_shared and (wanted[1] or wanted[2])
        sums = shared_grads(vectors, scales, noise_grads, k) if is_summed else ()
        terms = Terms(vectors, scales, target_grads[:, None], noise_grads, k, *sums)
        noise_grads = noise_grads[: len(target_grads), :k]
        hidden_grad = log_z_grad = None
        if wanted[0]:
            hidden_grad = torch.from_numpy(
                np.multiply(hidden_grads.numpy(), scales[:, None], recycled(*hidden.shape))
            )
        is_curved, table = bool(extras) and len(extras[0]) > 0, (ctx.tables[0], ctx.sparse)
        tables_wanted = (wanted[1], wanted[2] and not is_curved)
        weight_grad, bias_grad = table_grads(ctx.row_ids, terms, *table, tables_wanted, ctx.cosine)
        if is_curved:
            score_grads = extras[0].numpy()
            target_grads, noise_grads = score_grads[:, 0], score_grads[:, 1:]
        if is_curved and wanted[2]:
            terms = _bias_terms(terms, target_grads, noise_grads, is_shared)
            bias_grad = table_grads(ctx.row_ids, terms, *table, (False, True), False)[1]
        if wanted[3]:
            log_z_grad = torch.from_numpy(-scales * (target_grads + noise_grads.sum(1)))
        return hidden_grad, weight_grad, bias_grad, log_z_grad, None, None


def _extras(problem: Problem, count: int, k: int) -> Extras | None:
    assert problem.formula is not None
    needs_extras = problem.label_smoothing or problem.formula.blackout or problem.formula.z_penalty
    if problem.transform is None and not needs_extras:
        return None
    transform, log_q = problem.transform or PLAIN, problem.candidates.log_q
    curve, shares = (
        transform.curve(),
        problem.smoothing_shares(log_q) if problem.label_smoothing else None,
    )
    if not (transform.cosine or curve or needs_extras):  # a scale is in the queries
        return None
    score_grads = recycled(count if curve else 0, 1 + k)
    return Extras(transform.cosine, curve or Curve(), _floats(shares), score_grads)


def _bias_terms(terms: Terms, target_grads: Floats, noise_grads: Floats, is_shared: bool) -> Terms:
    """`terms` with other gradients, of which only the bias's sums are taken."""
    terms = terms._replace(own=target_grads[:, None].copy())
    if not is_shared:
        return terms._replace(drawn=np.ascontiguousarray(noise_grads))
    upstream = torch.from_numpy(terms.upstream).expand(len(target_grads))
    sums = torch.mv(torch.from_numpy(noise_grads.T), upstream, out=memory.empty(terms.k))
    return terms._replace(shared_bias=sums.numpy())


def _floats(values: Tensor | None) -> Floats:
    return NO_FLOATS if values is None else values.float().numpy().ravel()
