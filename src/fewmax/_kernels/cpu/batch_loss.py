"""A batch's losses, with each one's gradient by its scores and by its hidden vector.

Gradients are for an upstream gradient of 1: the backward pass scales them.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import CACHE_LINE_FLOATS, aligned_zeros, padded
from fewmax._kernels.cpu.example_loss import example_loss, smoothing_loss
from fewmax._kernels.cpu.jit import Floats, Ints, Rows, helper, inlined
from fewmax._kernels.cpu.threads import parallel
from fewmax._kernels.cpu.tiles import HEIGHT, WIDTH, multiply
from fewmax._kernels.cpu.transform import apply_curve, inverse_length, through_curve
from fewmax._kernels.cpu.vector import (
    add_scaled,
    dot,
    f32,
    lesser,
    prefetch_row,
    set_scaled,
    use_widest_vectors,
    widened,
)
from fewmax._kernels.formula import Curve, Formula

PREFETCH_DISTANCE = 4
# With 1,024 candidates, the scores of this many examples fill half of a second-level cache.
BLOCK = 10 * HEIGHT
# The rows of a thread's scratch, each with a number for every candidate.
SPARE, OFFSETS, SMOOTHING, INVERSE_LENGTHS = range(4)


class Examples(NamedTuple):
    """Arrays with a row for each example. One that the loss does not use is empty."""

    hidden: Floats  # (N, d)
    target: Ints
    target_log_q: Floats
    target_weights: Floats
    replaces: Ints
    log_z: Floats
    removed: NDArray[np.bool_]  # (N, k)
    losses: Floats  # out
    target_grads: Floats  # out
    noise_grads: Floats  # out: (N, k), padded to whole tiles
    hidden_grads: Floats  # out: (N, d)


class Classes(NamedTuple):
    """The table and the draw. `bias` and `log_q` may likewise be empty."""

    weight: Rows
    bias: Rows
    ids: Ints  # (k,) or (N, k), flattened
    log_q: Floats


class Options(NamedTuple):
    """Score options and label smoothing.

    Kernels that get None in its place are compiled without these, and without the z penalty.
    """

    cosine: bool
    curve: Curve
    shares: Floats  # for smoothing, like `Classes.ids`, or empty
    score_grads: Floats  # out: (N, 1 + k) under a curve. The other gradients are then by products


@inlined
def _value_at(values: Rows, index: int, default: float = 0.0) -> f32:
    return widened(values[index]) if len(values) else f32(default)


@helper
def _finish_example(
    formula: Formula,
    options: Options | None,
    batch: Examples,
    n: int,
    classes: Classes,
    ids: Ints,
    scratch: Floats,
) -> None:
    """Turn example n's products into their gradient, and write the target's part of ∂hidden."""
    target, k, log_z = batch.target[n], len(ids), _value_at(batch.log_z, n)
    row, noise, offsets = classes.weight[target], batch.noise_grads[n][:k], scratch[OFFSETS]
    product, inverse, smoothing = dot(batch.hidden[n], row), f32(1), f32(0)
    if options is not None:
        inverse = inverse_length(row) if options.cosine else inverse
        product *= inverse
        if len(options.score_grads):
            product = apply_curve(
                options.curve, product, target, noise, ids, options.score_grads[n]
            )
    score = _value_at(classes.bias, target) - log_z + product
    for j in range(k):
        noise[j] += offsets[j] - log_z
    if len(batch.removed):
        removed = batch.removed[n]
        for j in range(k):
            noise[j] = f32(-np.inf) if removed[j] else noise[j]
    if options is not None:  # noqa: SIM102  Numba drops the branch only for a bare test
        if len(options.shares):
            shares = options.shares[n * k % len(options.shares) :]
            smoothing = smoothing_loss(formula, shares, noise, scratch[SMOOTHING])
    log_q, factor = _value_at(batch.target_log_q, n), _value_at(batch.target_weights, n, 1.0)
    replaces = batch.replaces[n] if len(batch.replaces) else -1
    loss, grad = example_loss(
        formula, options, score, log_q, factor, target, replaces, noise, ids, scratch[SPARE][:k]
    )
    if options is not None:
        if len(options.shares):
            add_scaled(noise, f32(1), scratch[SMOOTHING])
        if len(options.score_grads):
            grad = through_curve(grad, noise, options.score_grads[n])
    batch.losses[n], batch.target_grads[n] = loss + smoothing, grad
    set_scaled(batch.hidden_grads[n], grad * inverse, row)


def new_scratch(threads: int, k: int) -> Floats:
    return aligned_zeros(threads, 4, padded(k))


def new_blocks(threads: int, d: int) -> Floats:
    """For each thread, space for a block of hidden vectors."""
    return aligned_zeros(threads, BLOCK, d + -d % WIDTH + CACHE_LINE_FLOATS)


@parallel
def shared_losses(
    thread: int,
    threads: int,
    formula: Formula,
    options: Options | None,
    batch: Examples,
    classes: Classes,
    panels: tuple[Floats, Floats],
    scratches: Floats,
    blocks: Floats,
) -> None:
    """For a shared draw: scores, loss and gradient of one block of examples after another.

    `panels` are the candidates' packed rows.
    """
    use_widest_vectors()
    (count, d), (transposed, upright) = batch.hidden.shape, panels
    weight, ids, scratch = classes.weight, classes.ids, scratches[thread]
    for j in range(len(ids)):
        scratch[OFFSETS, j] = _value_at(classes.bias, ids[j]) - _value_at(classes.log_q, j)
    tiles, tasks = -(-count // HEIGHT), -(-count // (threads * BLOCK)) * threads
    for task in range(thread, tasks, threads):
        first, end = task * tiles // tasks * HEIGHT, (task + 1) * tiles // tasks * HEIGHT
        last = lesser(end, count)
        if first == end:
            continue
        block, scores = blocks[thread][: end - first], batch.noise_grads[first:end]

        for n in range(first, last):
            set_scaled(block[n - first][:d], f32(1), batch.hidden[n])
        multiply(scores, block, transposed)
        for n in range(first, last):
            if n + 1 < count:
                prefetch_row(weight, batch.target[n + 1])
                prefetch_row(classes.bias, batch.target[n + 1])
            _finish_example(formula, options, batch, n, classes, ids, scratch)
        multiply(block, scores, upright)
        for n in range(first, last):
            add_scaled(batch.hidden_grads[n], f32(1), block[n - first])


@inlined
def _fetch_ahead(classes: Classes, visit: int) -> None:
    """Prefetch a row at every second visit. Each is visited twice, so the pace stays even."""
    place = visit // 2 + PREFETCH_DISTANCE
    if visit % 2 and place < len(classes.ids):
        prefetch_row(classes.weight, classes.ids[place])
        prefetch_row(classes.bias, classes.ids[place])


@parallel
def per_example_losses(
    thread: int,
    threads: int,
    formula: Formula,
    options: Options | None,
    batch: Examples,
    classes: Classes,
    k: int,
    scratches: Floats,
) -> None:
    """For a draw of k for each example. Rows are read in place: there is no (N, k, d) tensor."""
    count, weight, scratch = len(batch.target), classes.weight, scratches[thread]
    for n in range(thread * count // threads, (thread + 1) * count // threads):
        prefetch_row(weight, batch.target[n])
        prefetch_row(classes.bias, batch.target[n])
        hidden, noise, grad = batch.hidden[n], batch.noise_grads[n], batch.hidden_grads[n]
        ids = classes.ids[n * k : (n + 1) * k]
        for j in range(k):
            _fetch_ahead(classes, (2 * n + 1) * k + j)
            scratch[OFFSETS, j] = _value_at(classes.bias, ids[j]) - _value_at(
                classes.log_q, n * k + j
            )
            noise[j] = dot(hidden, weight[ids[j]])
            if options is not None:
                scratch[INVERSE_LENGTHS, j] = (
                    inverse_length(weight[ids[j]]) if options.cosine else 1
                )
                noise[j] *= scratch[INVERSE_LENGTHS, j]
        _finish_example(formula, options, batch, n, classes, ids, scratch)
        # The rows are still in the cache. In the backward pass they would not be.
        for j in range(k):
            _fetch_ahead(classes, (2 * n + 2) * k + j)
            factor = noise[j] if options is None else noise[j] * scratch[INVERSE_LENGTHS, j]
            add_scaled(grad, factor, weight[ids[j]])
