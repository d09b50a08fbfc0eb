"""A draw for each example. Its N·k rows are the whole cost, so each is read once and never copied.

The forward pass takes a row's score and its part in ∂hidden together, as flash attention does.
Under a soft cap or a margin, the rows are read a second time for ∂hidden.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.arguments import Arguments, Gradients, Saved, Wanted
from fewmax._kernels.gpu.blocks import exp, load_each, within
from fewmax._kernels.gpu.formulas import (
    add_exponentials,
    remove,
    softmax_loss,
    softplus_and_sigmoid,
)
from fewmax._kernels.gpu.gather import gather
from fewmax._kernels.gpu.pairs import launch_examples, mix_rows
from fewmax._kernels.gpu.score_grads import scores_to_grads
from fewmax._kernels.gpu.sorted_sums import Terms, add_table_grads
from fewmax._kernels.gpu.targets import spread_upstream
from fewmax._kernels.gpu.transform import inverse_root


@triton.jit
def _fetch(
    source: tl.tuple, columns: tl.tensor, places: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Some of an example's candidates: ids, weights, biases and log Q.

    A missing one has the id −1, and the target's row, which spares each load a mask.
    """
    weight, bias, ids, log_q, first, target, num_classes, k = source
    drawn = tl.load(ids + first + places, places < tl.where(target >= 0, k, 0), other=-1)
    drawn = tl.where(within(drawn, num_classes), drawn, -1)
    readable = tl.where(drawn >= 0, drawn, tl.maximum(target, 0))
    rows = load_each(weight, readable[:, None] * DIM + columns[None, :], columns[None, :] < DIM)
    log_qs = load_each(log_q, first + tl.minimum(places, k - 1), True)
    return drawn, rows, load_each(bias, readable, True), log_qs


@triton.jit(do_not_specialize=["num_classes", "k"])
def _score_candidates(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    log_z: tl.tensor,
    ids: tl.tensor,
    log_q: tl.tensor,
    target_log_q: tl.tensor,
    replaces: tl.tensor,
    removed: tl.tensor,
    classes: tl.tensor,
    target_scores: tl.tensor,
    scores: tl.tensor,
    offsets: tl.tensor,
    used_rows: tl.tensor,
    noise_grad: tl.tensor,
    num_classes: tl.tensor,
    k: tl.tensor,
    SOFTMAX: tl.constexpr,
    REMOVES_HITS: tl.constexpr,
    COSINE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    example, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    target = tl.load(classes + example)
    is_valid = target >= 0
    vector = load_each(hidden, example * DIM + columns, columns < tl.where(is_valid, DIM, 0))
    own_log_z = load_each(log_z, example, is_valid)
    positive = (
        tl.load(target_scores + example) - own_log_z - load_each(target_log_q, example, is_valid)
    )
    replaced = -1 if replaces is None else tl.load(replaces + example)
    used_rows += example * (1 + k)
    tl.store(used_rows, tl.where(is_valid, target, num_classes))

    peak, total, mixture = positive, 0.0, tl.zeros([COLUMNS], tl.float32)
    source = (weight, bias, ids, log_q, example * k, target, num_classes, k)
    drawn, rows, biases, log_qs = _fetch(source, columns, tl.arange(0, ROWS), DIM)
    for start in range(0, k, ROWS):
        places = start + tl.arange(0, ROWS)
        inside, known = places < k, drawn >= 0
        if COSINE:
            rows *= inverse_root(tl.sum(rows * rows, 1))[:, None]
        x = tl.sum(rows * vector[None, :], 1)
        if offsets is None:
            x += biases - log_qs
        else:
            tl.store(offsets + example * k + places, biases - log_qs, inside)
        x = tl.where(known, x, float("nan"))
        tl.store(scores + example * k + places, x, inside)
        tl.store(used_rows + 1 + places, tl.where(known, drawn, num_classes), inside)

        x = remove(x - own_log_z, ~known)
        if removed is not None:
            x = remove(x, tl.load(removed + example * k + places, inside, other=0) != 0)
        if REMOVES_HITS:
            x = remove(x, drawn == target)
        negatives = remove(x, places == replaced)
        if noise_grad is None:
            pass
        elif SOFTMAX:  # Σ eˣ·row is held as mixture · exp(peak)
            new_peak, total = add_exponentials(peak, total, negatives)
            added = tl.sum(exp(negatives - new_peak)[:, None] * rows, 0)
            peak, mixture = new_peak, mixture * exp(peak - new_peak) + added
        else:
            _, grads = softplus_and_sigmoid(negatives)
            mixture += tl.sum(grads[:, None] * rows, 0)
        # Fetch a turn ahead, or the loads would wait for each other.
        drawn, rows, biases, log_qs = _fetch(source, columns, places + ROWS, DIM)

    if SOFTMAX:
        _, scale = softmax_loss(positive, peak, total)
        mixture *= scale
    if noise_grad is not None:
        tl.store(noise_grad + example * DIM + columns, mixture, columns < DIM)


def forward(problem: Arguments, saved: Saved) -> Tensor:
    gather(problem, saved)
    offsets = torch.empty_like(saved.score_grads) if problem.is_curved else None
    draw = (problem.ids, problem.log_q, problem.target_log_q, problem.replaces, problem.removed)
    factors = (problem.hidden, problem.weight, problem.bias, problem.log_z)
    inputs = (*factors, *draw, saved.classes, saved.target_grads)
    outputs = (saved.score_grads, offsets, saved.rows, None if problem.is_curved else saved.vectors)
    numbers = (problem.weight.shape[0], problem.ids.shape[1])
    switches = (problem.softmax, problem.removes_hits, problem.cosine)
    launch_examples(_score_candidates, problem.hidden, (*inputs, *outputs), numbers, switches)
    losses = scores_to_grads(problem, saved, offsets)
    if problem.is_curved:
        mix_rows(saved.score_grads, problem.weight, problem.ids, problem.cosine, saved.vectors)
    return losses


def backward(
    upstream: Tensor, hidden: Tensor, weight: Tensor, saved: Saved, wanted: Wanted, sparse: bool
) -> Gradients:
    hidden_grad = torch.empty_like(hidden) if wanted.hidden else None
    log_z_grad = torch.empty_like(saved.target_grads) if wanted.log_z else None
    grads = Gradients(hidden=hidden_grad, log_z=log_z_grad)
    scales = spread_upstream(upstream, hidden, weight, saved, saved.vectors, grads)
    if not (wanted.weight or wanted.bias):
        return grads
    terms = Terms(
        rows=saved.rows,
        score_grads=saved.score_grads,
        target_grads=saved.target_grads,
        scales=scales,
    )
    return add_table_grads(grads, hidden, terms, len(weight), wanted, sparse)
