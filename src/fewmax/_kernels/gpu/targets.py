"""The work that costs one row for each example: the reduction, and the gradients of targets."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Gradients, Saved
from fewmax._kernels.gpu.blocks import load_each, load_rows, program_range, store_rows
from fewmax._kernels.gpu.gather import IGNORED
from fewmax._kernels.gpu.launch import launch, launch_rows


# The reduction is an ordinary argument here and below, so that one checked build does them all.
@triton.jit(do_not_specialize=["count", "is_mean"])
def _reduce(
    losses: tl.tensor,
    classes: tl.tensor,
    value: tl.tensor,
    divisor: tl.tensor,
    count: tl.tensor,
    is_mean: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    totals, kept = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, count, BLOCK):
        examples = start + tl.arange(0, BLOCK)
        totals += load_each(losses, examples, examples < count)
        marks = tl.load(classes + examples, examples < count, other=IGNORED)
        kept += (marks != IGNORED).to(tl.int32)
    share = tl.maximum(tl.sum(kept) * is_mean, 1).to(tl.float32)
    tl.store(divisor, share)
    tl.store(value, tl.sum(totals) / share)


def reduce(losses: Tensor, saved: Saved, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    value = losses.new_empty(())
    numbers = (losses.numel(), int(reduction == "mean"))
    launch(_reduce, (1,), (losses, saved.classes, value, saved.divisor), numbers, (4096,), warps=16)
    return value


@triton.jit(do_not_specialize=["count", "is_reduced"])
def _spread_upstream(
    upstream: tl.tensor,
    classes: tl.tensor,
    target_grads: tl.tensor,
    grad_totals: tl.tensor,
    divisor: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    inverse_lengths: tl.tensor,
    noise_grad: tl.tensor,
    scales: tl.tensor,
    scaled_hidden: tl.tensor,
    hidden_grad: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    log_z_grad: tl.tensor,
    is_reduced: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    examples = program_range(ROWS)
    present = examples < count
    ids = tl.load(classes + examples, present, other=IGNORED)
    is_valid = ids >= 0
    scale = load_each(upstream, examples * (1 - is_reduced), is_valid)
    scale /= tl.load(divisor, is_reduced != 0, other=1.0)
    target_grad = scale * load_each(target_grads, examples, is_valid)
    row_factor = target_grad
    if inverse_lengths is not None:
        row_factor *= load_each(inverse_lengths, examples, is_valid)
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        if weight_grad is not None:  # before any store, which would hold the load back
            vectors = load_rows(hidden, examples, is_valid, columns, DIM)
        if hidden_grad is not None:
            grads = scale[:, None] * load_rows(noise_grad, examples, is_valid, columns, DIM)
            grads += row_factor[:, None] * load_rows(weight, ids, is_valid, columns, DIM)
            store_rows(hidden_grad, examples, present, columns, grads, DIM)
        if weight_grad is not None:
            store_rows(scaled_hidden, examples, present, columns, scale[:, None] * vectors, DIM)
            store_rows(weight_grad, examples, present, columns, target_grad[:, None] * vectors, DIM)
    tl.store(scales + examples, scale, present)
    if bias_grad is not None:
        tl.store(bias_grad + examples, target_grad, present)
    if log_z_grad is not None:
        tl.store(
            log_z_grad + examples, -scale * load_each(grad_totals, examples, is_valid), present
        )


def spread_upstream(
    upstream: Tensor,
    hidden: Tensor,
    weight: Tensor,
    saved: Saved,
    noise_grad: Tensor | None,
    grads: Gradients,
    scaled_hidden: Tensor | None = None,
) -> Tensor:
    """Each example's share of `upstream`, which is (N,), or () for a reduced loss.

    It fills `grads`, for the tables only the first N rows, and `scaled_hidden` with share · hidden.
    `noise_grad` is Σ gradient · weight over each example's draw, and may be `grads.hidden` itself.
    """
    scales = torch.empty_like(saved.target_grads)
    kept = (saved.classes, saved.target_grads, saved.grad_totals, saved.divisor)
    inputs = (upstream.contiguous(), *kept, hidden, weight, saved.inverse_lengths, noise_grad)
    tensors = (*inputs, scales, scaled_hidden, grads.hidden, grads.weight, grads.bias, grads.log_z)
    launch_rows(_spread_upstream, *hidden.shape, tensors, int(not upstream.dim()))
    return scales
