"""What the kernels of one sampled loss take, and what they keep for its backward pass."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fewmax._kernels.formula import Curve
from fewmax._kernels.problem import Problem

# cuBLAS's fast kernels and Triton's wide loads both need rows that start on such a multiple.
ALIGNMENT = 16
LARGEST_CHECKED_DRAW = 16384  # past `score_grads.MAX_BLOCK`, where all draws share a build


class Arguments(NamedTuple):
    """Contiguous tensors, with None for all that the formula leaves out, and then settings."""

    hidden: Tensor  # (N, d)
    weight: Tensor
    bias: Tensor | None
    log_z: Tensor | None  # (N,)
    target: Tensor  # (N,), unchecked
    ids: Tensor  # (k,) or (N, k), unchecked
    log_q: Tensor | None
    target_log_q: Tensor | None
    target_weights: Tensor | None
    replaces: Tensor | None
    removed: Tensor | None  # (N, k)
    softmax: bool
    blackout: bool
    removes_hits: bool
    z_penalty: float
    ignore_index: int
    reduction: str
    product_dtype: torch.dtype
    shares: Tensor | None = None  # for label smoothing, like `ids`
    cosine: bool = False  # `hidden` has its length and the scale already
    curve: Sequence[float] | None = None  # the fields of a `Curve`


def make_arguments(problem: Problem) -> Arguments:
    hidden, weight, bias, log_z = problem.hidden, problem.weight, problem.bias, problem.log_z
    target, candidates, formula = problem.target, problem.candidates, problem.formula
    assert formula is not None
    product_dtype, shares, cosine, curve = _product_dtype(hidden, weight), None, False, None
    if (transform := problem.transform) is not None:
        cosine, curve = transform.cosine, transform.curve()
        if cosine:  # padding may hold NaN, which its length's gradient would keep
            hidden = hidden.masked_fill((target == problem.ignore_index)[:, None], 0)
        hidden = transform.queries(hidden)
    if problem.label_smoothing > 0:
        shares = problem.smoothing_shares(candidates.log_q).float().contiguous()
    tensors = (
        *(hidden, weight, bias, log_z, target, candidates.ids),
        candidates.log_q if formula.subtracts_log_q else None,
        formula.target_log_q(candidates.target_log_q),
        problem.target_factors(),
        candidates.replaces if formula.removes_replaced else None,
        candidates.removed,
    )
    settings = (
        formula.softmax,
        formula.blackout,
        formula.removes_hits,
        float(formula.z_penalty),  # Triton takes none of NumPy's scalars
        operator.index(problem.ignore_index),
        problem.reduction,
        product_dtype,
        *(shares, cosine, None if curve is None else [*curve]),
    )
    packed = [None if each is None else each.contiguous() for each in tensors]
    return Arguments._make((*packed, *settings))


def curve_numbers(problem: Arguments) -> tuple[float | None, ...]:
    """The fields of the `Curve`, with None for a cap or margins that the kernels leave out."""
    if problem.curve is None:
        return (None,) * 5
    curve = Curve(*problem.curve)
    margins = curve[1:] if curve.margin > 0 or curve.sine > 0 else (None,) * 4
    return (curve.softcap if curve.softcap > 0 else None, *margins)


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = "cuda" if hidden.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return hidden.dtype if hidden.dtype == weight.dtype else torch.float32


def build_settings(problem: Arguments, sparse: bool) -> tuple[Any, ...]:
    """All that decides which kernels a call builds, as `known_answers.loss` takes it."""
    leaves, draw, learns = problem[:4], problem.ids.shape, torch.is_grad_enabled()
    # A compiler must branch here: it would keep the result of `bool` symbolic.
    has_penalty = True if problem.z_penalty > 0 else False  # noqa: SIM210
    softcap, _, margin = curve_numbers(problem)[:3]
    switches = (problem.softmax, problem.blackout, problem.removes_hits, has_penalty)
    return (
        tuple([None if each is None else each.dtype for each in leaves + problem[6:11]]),
        problem.product_dtype,
        (operator.index(problem.weight.shape[1]), _checked_draw(draw[-1])),
        (*switches, len(draw) == 1, sparse),
        tuple([learns and leaf is not None and leaf.requires_grad for leaf in leaves]),
        (problem.shares is not None, problem.cosine, softcap is not None, margin is not None),
    )


def _checked_draw(k: int) -> int:
    """One number of candidates for all that share their builds with k.

    Builds differ by the next power of two, and by whether k is a multiple of 16.
    """
    size = 1
    while size < k and size < LARGEST_CHECKED_DRAW:  # a compiler guards the range
        size *= 2
    return size - 1 if size >= ALIGNMENT and k % ALIGNMENT != 0 else size


class Saved(NamedTuple):
    """The gradients are those of each example's own loss, by its scores.

    A shared draw is padded to `width` candidates, with scores of −∞.
    """

    classes: Tensor  # (N,): each target, or a negative mark
    target_grads: Tensor  # (N,): the targets' scores, and then their gradients
    grad_totals: Tensor  # (N,): of the target and the candidates; filled if there is a log Z
    divisor: Tensor  # (): of a reduced loss
    score_grads: Tensor  # (N, width): the candidates' scores, and then their gradients
    # Shared: the rows of the gradient, (N + width,), and the candidates' weights, (width, d).
    # Otherwise: each example's rows, (N, 1 + k), and Σ gradient · weight over its draw, (N, d).
    rows: Tensor
    vectors: Tensor
    inverse_lengths: Tensor | None = None  # (N,): of the targets' rows, for cosine scores
    # Under a curve the gradients above are by the products, and these are by the scores.
    target_bias_grads: Tensor | None = None
    bias_grads: Tensor | None = None  # only if there is a bias

    @classmethod
    def empty(cls, problem: Arguments) -> Self:
        (count, dim), k, new = problem.hidden.shape, problem.ids.shape[-1], problem.hidden.new_empty
        if problem.ids.dim() == 1:
            width, dtype = (k + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, problem.product_dtype
            rows, vectors = new(count + width, dtype=torch.long), new(width, dim, dtype=dtype)
        else:
            width, dtype = k, torch.float32
            rows = new(count, 1 + k, dtype=index_dtype(problem.weight.shape[0]))
            vectors = new(count, dim, dtype=dtype)
        floats = new(count, dtype=torch.float32)
        per_example = (new(count, dtype=torch.long), floats, torch.empty_like(floats))
        scores, is_curved = new(count, width, dtype=dtype), problem.curve is not None
        options = (
            torch.empty_like(floats) if problem.cosine else None,
            torch.empty_like(floats) if is_curved else None,
            torch.empty_like(scores) if is_curved and problem.bias is not None else None,
        )
        return cls(*per_example, floats.new_empty(()), scores, rows, vectors, *options)


class Wanted(NamedTuple):
    """The gradients to compute."""

    hidden: bool
    weight: bool
    bias: bool
    log_z: bool


class Gradients(NamedTuple):
    """The tables' are float32 values for `rows`, which may repeat, or whole if `rows` is None."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    log_z: Tensor | None
    rows: Tensor | None


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.long
