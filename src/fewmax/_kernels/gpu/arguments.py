"""What the kernels of one sampled loss take, and what they keep for its backward pass.

These are named tuples, because autograd and `torch.compile` carry only flat lists of tensors.
"""

import operator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fewmax._kernels.problem import Problem
from fewmax._kernels.reference.scores import PLAIN

# cuBLAS's fast kernels and Triton's wide loads both need rows that start on such a multiple.
ALIGNMENT = 16
LARGEST_CHECKED_DRAW = 16384  # past `score_grads.MAX_BLOCK`, where all draws share a build

Described = tuple[tuple[str, torch.dtype, bool], ...]


class Arguments(NamedTuple):
    """A `Problem` as contiguous tensors and plain numbers. What the loss does not use is None."""

    hidden: Tensor  # (N, d), already scaled, and normalised for cosine scores
    weight: Tensor
    target: Tensor  # (N,), not checked to be in range
    ids: Tensor  # (k,) or (N, k), not checked either
    softmax: bool
    removes_hits: bool
    ignore_index: int
    reduction: str
    product_dtype: torch.dtype
    cosine: bool
    bias: Tensor | None = None
    log_z: Tensor | None = None  # (N,)
    log_q: Tensor | None = None
    target_log_q: Tensor | None = None
    target_weights: Tensor | None = None
    replaces: Tensor | None = None
    removed: Tensor | None = None  # (N, k)
    softcap: float | None = None
    margins: list[float] | None = None  # the arguments of `transform.with_margin`

    @property
    def is_curved(self) -> bool:
        """Whether a score is more than its product plus its bias."""
        return self.softcap is not None or self.margins is not None


def make_arguments(problem: Problem) -> Arguments:
    hidden, drawn, formula = problem.hidden, problem.candidates, problem.formula
    assert formula is not None
    transform, margins = problem.transform or PLAIN, None
    if transform.cosine:  # padding may hold NaN, which the gradient of its length would keep
        hidden = hidden.masked_fill((problem.target == problem.ignore_index)[:, None], 0)
    if transform.has_margin and (curve := transform.curve()):
        margins = [curve.scale, curve.margin, curve.cosine, curve.sine]
    return Arguments(
        hidden=(hidden if problem.transform is None else transform.queries(hidden)).contiguous(),
        weight=problem.weight.contiguous(),
        target=problem.target.contiguous(),
        ids=drawn.ids.contiguous(),
        softmax=formula.softmax,
        removes_hits=formula.removes_hits,
        ignore_index=operator.index(problem.ignore_index),  # Triton takes none of NumPy's scalars
        reduction=problem.reduction,
        product_dtype=_product_dtype(hidden, problem.weight),
        cosine=transform.cosine,
        bias=contiguous(problem.bias),
        log_z=contiguous(problem.log_z),
        log_q=drawn.log_q.contiguous() if formula.subtracts_log_q else None,
        target_log_q=contiguous(formula.target_log_q(drawn.target_log_q)),
        target_weights=contiguous(formula.target_weights(drawn.target_log_q)),
        replaces=contiguous(drawn.replaces) if formula.removes_replaced else None,
        removed=contiguous(drawn.removed),
        softcap=transform.softcap,
        margins=margins,
    )


def contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = "cuda" if hidden.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return hidden.dtype if hidden.dtype == weight.dtype else torch.float32


def describe(**tensors: Any) -> Described:
    """For a self-check: the name and type of each tensor, and whether it gets a gradient."""
    is_learning = torch.is_grad_enabled()
    described = [
        (name, tensor.dtype, is_learning and tensor.requires_grad)
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
    ]
    return tuple(described)


def build_settings(problem: Arguments, sparse: bool) -> dict[str, Any]:
    """All that decides which builds a call launches, as `known_answers.loss` takes it."""
    return {
        "tensors": describe(**dict(zip(Arguments._fields, problem, strict=True))),
        "dim": operator.index(problem.weight.shape[1]),
        "k": _checked_draw(problem.ids.shape[-1]),
        "is_shared": problem.ids.dim() == 1,
        "sparse": sparse,
        "has_cap": problem.softcap is not None,
        "has_margin": problem.margins is not None,
        "softmax": problem.softmax,
        "removes_hits": problem.removes_hits,
        "product_dtype": problem.product_dtype,
        "cosine": problem.cosine,
    }


def _checked_draw(k: int) -> int:
    """A number of candidates that has the same builds as k, so that one check covers many sizes.

    Builds differ by the next power of two, and by whether k is a multiple of 16.
    """
    size = 1
    while size < k and size < LARGEST_CHECKED_DRAW:  # torch.compile then guards only a range of k
        size *= 2
    return size - 1 if size >= ALIGNMENT and k % ALIGNMENT != 0 else size


class Saved(NamedTuple):
    """What the forward pass leaves. Gradients are those of each example's loss by its scores.

    A shared draw is padded to `width` candidates, with scores of −∞.
    """

    classes: Tensor  # (N,): each target, or `gather.IGNORED` or `gather.BAD`
    target_grads: Tensor  # (N,): first the targets' scores, and then their gradients
    grad_totals: Tensor  # (N,): over the target and the candidates. Filled if there is a log Z
    divisor: Tensor  # (): of a reduced loss
    score_grads: Tensor  # (N, width): first the candidates' scores, and then their gradients
    # Shared: the rows of the gradient, (N + width,), and the candidates' weights, (width, d).
    # Otherwise: each example's rows, (N, 1 + k), and Σ gradient · weight over its draw, (N, d).
    rows: Tensor
    vectors: Tensor
    inverse_lengths: Tensor | None  # (N,): of the targets' rows, for cosine scores
    # Under a cap or a margin, the gradients above are by the products, and these by the scores.
    target_bias_grads: Tensor | None
    bias_grads: Tensor | None  # only if there is a bias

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
        floats, has_bias = new(count, dtype=torch.float32), problem.bias is not None
        return cls(
            classes=new(count, dtype=torch.long),
            target_grads=floats,
            grad_totals=torch.empty_like(floats),
            divisor=floats.new_empty(()),
            score_grads=new(count, width, dtype=dtype),
            rows=rows,
            vectors=vectors,
            inverse_lengths=torch.empty_like(floats) if problem.cosine else None,
            target_bias_grads=torch.empty_like(floats) if problem.is_curved else None,
            bias_grads=new(count, width, dtype=dtype) if problem.is_curved and has_bias else None,
        )


class Wanted(NamedTuple):
    """The gradients to compute."""

    hidden: bool = False
    weight: bool = False
    bias: bool = False
    log_z: bool = False


class Gradients(NamedTuple):
    """Those of weight and bias are float32 values for `rows`, which may repeat, or for all rows."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    log_z: Tensor | None = None
    rows: Tensor | None = None


def index_dtype(largest: int) -> torch.dtype:
    return torch.int32 if largest < 2**31 else torch.long
