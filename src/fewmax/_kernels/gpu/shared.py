"""A draw that the batch shares: three products in cuBLAS, and kernels for all between them.

With G for the scores' gradients and u for the upstream one: scores = H·Wᵀ, ∂H = u ⊙ (G·W),
∂W = Gᵀ·(u ⊙ H) and ∂bias = Gᵀ·u. So G is written once, and never scaled.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Arguments, Gradients, Saved, Wanted
from fewmax._kernels.gpu.blocks import load_each
from fewmax._kernels.gpu.gather import gather
from fewmax._kernels.gpu.launch import ceil_div, launch
from fewmax._kernels.gpu.score_grads import scores_to_grads
from fewmax._kernels.gpu.targets import spread_upstream

ROWS, STEPS, COLUMNS = 32, 8, 128  # for the bias, a program sums STEPS tiles


def _product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Autocast leaves a product with `out` alone."""
    if left.dtype == out.dtype:
        return torch.mm(left, right, out=out)
    if out.is_cpu:  # under the interpreter: a CPU's products have no `out_dtype`
        return torch.mm(left.to(out.dtype), right.to(out.dtype), out=out)
    return torch.mm(left, right, out_dtype=out.dtype, out=out)


def forward(problem: Arguments, saved: Saved) -> Tensor:
    hidden, copy = problem.hidden, None
    if hidden.dtype != problem.product_dtype:
        hidden = copy = torch.empty_like(hidden, dtype=problem.product_dtype)
    offsets = saved.target_grads.new_empty(saved.vectors.shape[0])
    gather(problem, saved, copy, offsets)
    _product(hidden, saved.vectors.T, saved.score_grads)
    return scores_to_grads(problem, saved, offsets)


@triton.jit(do_not_specialize=["count"])
def _sum_columns(
    score_grads: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    first = (tl.program_id(0) // across).to(tl.int64) * (ROWS * STEPS)
    totals = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(STEPS):
        examples = first + step * ROWS + tl.arange(0, ROWS)
        inside = (examples < count)[:, None] & (columns < width)[None, :]
        tile = load_each(score_grads, examples[:, None] * width + columns[None, :], inside)
        totals += load_each(scales, examples, examples < count)[:, None] * tile
    tl.atomic_add(sums + count + columns, tl.sum(totals, 0), columns < width, sem="relaxed")


def backward(
    upstream: Tensor, hidden: Tensor, weight: Tensor, saved: Saved, wanted: Wanted, k: int
) -> Gradients:
    (count, width), floats, rows = saved.score_grads.shape, saved.target_grads, saved.rows
    dim = hidden.shape[1]
    noise_grad = hidden_grad = scaled_hidden = weight_grad = bias_grad = None
    if wanted.hidden:
        noise_grad = _product(saved.score_grads, saved.vectors, floats.new_empty(count, dim))
        hidden_grad = noise_grad if hidden.dtype == floats.dtype else torch.empty_like(hidden)
    if wanted.weight:
        scaled_hidden = saved.score_grads.new_empty(count, dim)
        weight_grad = floats.new_empty(rows.numel(), dim)
    if wanted.bias:
        bias_grad = floats.new_zeros(rows.numel())
    log_z_grad = torch.empty_like(floats) if wanted.log_z else None
    grads = Gradients(
        hidden=hidden_grad, weight=weight_grad, bias=bias_grad, log_z=log_z_grad, rows=rows
    )
    scales = spread_upstream(upstream, hidden, weight, saved, noise_grad, grads, scaled_hidden)
    if weight_grad is not None and scaled_hidden is not None:
        _product(saved.score_grads.T, scaled_hidden, weight_grad[count:])
    if bias_grad is not None:
        grid = (ceil_div(count, ROWS * STEPS) * ceil_div(width, COLUMNS),)
        tensors = (saved.score_grads, scales, bias_grad)
        launch(_sum_columns, grid, tensors, (count, width), (ROWS, STEPS, COLUMNS))
    if k == width:
        return grads
    # Leave out the padding of the draw.
    weight_grad = None if weight_grad is None else weight_grad[: count + k]
    bias_grad = None if bias_grad is None else bias_grad[: count + k]
    return grads._replace(weight=weight_grad, bias=bias_grad, rows=rows[: count + k])
