"""The fused loss as a differentiable function, and as an operator that `torch.compile` can hold.

To dispatch an operator costs as much as several launches, so eager code does not use it.
"""

from typing import Any

import torch
from torch import Tensor

from fewmax._checks import refuse_second_derivatives
from fewmax._compat import direct_apply, row_sparse
from fewmax._kernels.gpu import pairs, per_example, shared
from fewmax._kernels.gpu.arguments import Arguments, Gradients, Saved, Wanted, contiguous
from fewmax._kernels.gpu.targets import reduce
from fewmax._kernels.gpu.transform import through_unit_length


def sampled_loss(problem: Arguments, sparse: bool) -> Tensor:
    """The reduced loss, or (N,) losses, in float32."""
    leaves = (problem.hidden, problem.weight, problem.bias, problem.log_z)
    if not torch.compiler.is_compiling():
        return _apply(*leaves, problem, sparse)
    if sparse:  # a compiled graph cannot give a sparse gradient
        return _outside_graph(*leaves, problem, sparse)
    return _forward_operator(*problem)[0]


def forward(problem: Arguments) -> tuple[Tensor, Saved]:
    saved = Saved.empty(problem)
    losses = (shared if problem.ids.dim() == 1 else per_example).forward(problem, saved)
    return reduce(losses, saved, problem.reduction), saved


def backward(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    saved: Saved,
    wanted: Wanted,
    k: int,
    sparse: bool,
) -> list[Tensor | None]:
    """The gradients of hidden, weight, bias and log Z. Autograd gives each its input's type."""

    def gradients(saved: Saved, wanted: Wanted) -> Gradients:
        if saved.rows.dim() == 1:
            return shared.backward(upstream, hidden, weight, saved, wanted, k)
        return per_example.backward(upstream, hidden, weight, saved, wanted, sparse)

    if wanted.bias and saved.bias_grads is not None and saved.target_bias_grads is not None:
        by_scores = saved._replace(
            target_grads=saved.target_bias_grads, score_grads=saved.bias_grads
        )
        of_bias = gradients(by_scores, Wanted(bias=True))
        grads = gradients(saved, wanted._replace(bias=False))
        grads = grads._replace(bias=of_bias.bias, rows=of_bias.rows)
    else:
        grads = gradients(saved, wanted)
    return _finish(grads, weight, sparse, saved.inverse_lengths is not None)


def _finish(grads: Gradients, weight: Tensor, sparse: bool, cosine: bool) -> list[Tensor | None]:
    if cosine and grads.weight is not None:
        through_unit_length(grads.weight, weight, grads.rows)
    weight_grad = _table_grad(grads.rows, grads.weight, weight.shape[0], sparse)
    # Whoever changes one gradient's indices in place must not change the other's.
    rows = grads.rows
    if sparse and grads.bias is not None and rows is not None:
        rows = rows.clone()
    bias_grad = _table_grad(rows, grads.bias, weight.shape[0], sparse)
    return [grads.hidden, weight_grad, bias_grad, grads.log_z]


def _table_grad(
    rows: Tensor | None, values: Tensor | None, size: int, sparse: bool
) -> Tensor | None:
    if rows is None or values is None:
        return values
    shape = (size, *values.shape[1:])
    if sparse:
        return row_sparse(rows, values, shape, merged=False)
    return values.new_zeros(shape).index_add_(0, rows, values)


class TritonLoss(torch.autograd.Function):
    """Takes hidden, weight, bias and log Z, for autograd to see, then `Arguments` and sparse."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *_, problem, ctx.sparse = inputs
        value, saved = forward(problem)
        ctx.k = problem.ids.shape[-1]
        ctx.save_for_backward(problem.hidden, problem.weight, *saved)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        hidden, weight, *saved = ctx.saved_tensors
        wanted = _wanted(ctx, Wanted._fields)
        grads = backward(upstream, hidden, weight, Saved(*saved), wanted, ctx.k, ctx.sparse)
        return *grads, None, None


class PairedScores(torch.autograd.Function):
    """queries (N, d) in float32, weight, bias, ids (N, T), sparse, cosine: the scores (N, T)."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, bias, ids, ctx.sparse, ctx.cosine = map(contiguous, inputs)
        ctx.save_for_backward(hidden, weight, ids)
        return pairs.forward(hidden, weight, bias, ids, ctx.cosine)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use backend='torch'")
        (hidden, weight, ids), options = ctx.saved_tensors, (ctx.sparse, ctx.cosine)
        wanted = _wanted(ctx, ("hidden", "weight", "bias"))
        grads = pairs.backward(upstream.contiguous(), hidden, weight, ids, wanted, *options)
        return *_finish(grads, weight, *options), None, None


def _tensors(saved: Saved) -> list[Tensor]:
    """An operator's list cannot hold None, so an empty tensor stands for it."""
    return [saved.divisor.new_empty(0) if tensor is None else tensor for tensor in saved]


def _wanted(ctx: Any, inputs: tuple[str, ...]) -> Wanted:
    """`inputs` name the function's first arguments."""
    needs = dict(zip(inputs, ctx.needs_input_grad, strict=False))
    return Wanted(**{name: needs.get(name, False) for name in Wanted._fields})


_apply = direct_apply(TritonLoss)
_outside_graph = torch.compiler.disable(TritonLoss.apply)


@torch.library.custom_op(
    "fewmax::sampled_loss",
    mutates_args=(),
    schema="(Tensor hidden, Tensor weight, Tensor target, Tensor ids, bool softmax, "
    "bool removes_hits, int ignore_index, str reduction, ScalarType product_dtype, bool cosine, "
    "Tensor? bias, Tensor? log_z, Tensor? log_q, Tensor? target_log_q, Tensor? target_weights, "
    "Tensor? replaces, Tensor? removed, float? softcap, float[]? margins) -> Tensor[]",
)
def _forward_operator(*fields: Any) -> list[Tensor]:
    """The fields of `Arguments`, with any strides that the compiler chose."""
    value, saved = forward(Arguments(*map(contiguous, fields)))
    return [value, *_tensors(saved)]


@_forward_operator.register_fake
def _forward_shapes(*fields: Any) -> list[Tensor]:
    problem = Arguments(*fields)
    saved = Saved.empty(problem)
    value = saved.target_grads if problem.reduction == "none" else saved.divisor
    return [torch.empty_like(value), *_tensors(saved)]


@torch.library.custom_op("fewmax::sampled_loss_backward", mutates_args=())
def _backward_operator(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    saved: list[Tensor],
    wanted: list[bool],
    k: int,
) -> list[Tensor]:
    """The dense gradients that are wanted."""
    parts = Saved._make(part.contiguous() if part.numel() else None for part in saved)
    tensors = (hidden.contiguous(), weight.contiguous(), parts)
    grads = backward(upstream, *tensors, Wanted(*wanted), k, sparse=False)
    return [grad for grad in grads if grad is not None]


@_backward_operator.register_fake
def _backward_shapes(*inputs: Any) -> list[Tensor]:
    _, hidden, weight, saved, wanted, _ = inputs
    floats = Saved(*saved).target_grads
    grads = [hidden.new_empty(hidden.shape)]
    grads += map(floats.new_empty, (weight.shape, weight.shape[:1], floats.shape))
    return [grad for grad, is_wanted in zip(grads, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    problem = Arguments(*inputs)
    ctx.k = problem.ids.shape[-1]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(problem.hidden, problem.weight, *output[1:])


def _differentiate(ctx: Any, upstreams: list[Tensor]) -> tuple[Tensor | None, ...]:
    hidden, weight, *saved = ctx.saved_tensors
    wanted = _wanted(ctx, Arguments._fields)
    grads = _backward_operator(upstreams[0], hidden, weight, saved, [*wanted], ctx.k)
    names = [name for name, is_wanted in wanted._asdict().items() if is_wanted]
    return tuple(map(dict(zip(names, grads, strict=True)).get, Arguments._fields))


_forward_operator.register_autograd(_differentiate, setup_context=_save)
