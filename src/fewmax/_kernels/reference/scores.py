"""s(w, c) = h(c)·W[w] + b[w] in plain PyTorch, for all classes or for chosen ones.

Scores come back in float32 at least. The products run in autocast's type where it is on.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._kernels.formula import MIN_SQUARED_SINE, Curve


@dataclass(frozen=True, kw_only=True)
class ScoreTransform:
    """s = softcap·tanh(scale·h·w / softcap) + b, which is `finish(queries(h)·rows(w), b)`."""

    scale: float = 1.0
    softcap: float | None = None
    cosine: bool = False
    margin: float = 0.0  # a loss takes cos(θ + angular_margin) − margin for its target's h·w
    angular_margin: float = 0.0
    inner_bias: bool = False  # h·w + b is scaled and capped, as a model does to `linear(h)`
    scaled_queries: bool = False  # a learned scale is in `hidden`, so `cosine` is for rows alone

    @property
    def has_margin(self) -> bool:
        return self.margin > 0 or self.angular_margin > 0

    @property
    def only_adds_bias(self) -> bool:
        """Whether `finish` does nothing but add the bias."""
        return self.softcap is None and not self.inner_bias

    @property
    def normalizes_queries(self) -> bool:
        return self.cosine and not self.scaled_queries

    def curve(self) -> Curve | None:
        """The cap and the margins for the kernels, or None if there are none."""
        if self.softcap is None and not self.has_margin:
            return None
        return Curve(
            softcap=self.softcap or 0.0,
            scale=self.scale,
            margin=self.margin,
            cosine=math.cos(self.angular_margin),
            sine=math.sin(self.angular_margin),
        )

    def queries(self, hidden: Tensor) -> Tensor:
        hidden = unit_length(hidden) if self.normalizes_queries else widen(hidden)
        return hidden if self.scale == 1 else hidden * self.scale

    def rows(self, weight: Tensor) -> Tensor:
        return unit_length(weight) if self.cosine else weight

    def with_margin(self, products: Tensor) -> Tensor:
        """Apply the margins to the products of examples with their targets."""
        cosine, angle = products / self.scale, self.angular_margin
        if angle > 0:
            sine = (1 - cosine.square()).clamp(min=MIN_SQUARED_SINE).sqrt()
            turned = cosine * math.cos(angle) - sine * math.sin(angle)
            # Past π the cosine would rise again. From there on, the margin keeps its size.
            cosine = torch.where(cosine > -math.cos(angle), turned, cosine + math.cos(angle) - 1)
        return self.scale * (cosine - self.margin)

    def finish(self, products: Tensor, bias: Tensor | None) -> Tensor:
        if self.inner_bias and bias is not None:
            products, bias = products + self.scale * widen(bias), None
        if self.softcap is not None:
            products = self.softcap * torch.tanh(products / self.softcap)
        return products if bias is None else products + bias


PLAIN = ScoreTransform()


def unit_length(vectors: Tensor) -> Tensor:
    """Like `F.normalize`, which would multiply the gradient of a zero vector by 10¹²."""
    vectors = widen(vectors)
    lengths = vectors.norm(dim=-1, keepdim=True)
    return vectors / lengths.where(lengths != 0, 1)


def widen(tensor: Tensor) -> Tensor:
    """Convert 16-bit floats to float32, and leave wider ones alone."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # torch 2.11 cannot trace the second test.
    has_autocast = device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type)
    if has_autocast and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def all_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: ScoreTransform | None = None
) -> Tensor:
    """Every row of `weight` against every row of `hidden`: (N, V)."""
    if transform is not None:
        products = all_scores(transform.queries(hidden), transform.rows(weight), None)
        return transform.finish(products, bias)
    dtype = torch.promote_types(widen(hidden).dtype, weight.dtype)
    bias = None if bias is None else bias.to(dtype)
    device = hidden.device.type
    # Under autocast, a bias near log p = -15 would lose its first decimal in bfloat16.
    if device != "meta" and torch.is_autocast_enabled(device):
        return PLAIN.finish(widen(F.linear(hidden.to(dtype), weight.to(dtype))), bias)
    return widen(F.linear(hidden.to(dtype), weight.to(dtype), bias))


def paired_scores(
    hidden: Tensor, rows: Tensor, bias: Tensor | None, transform: ScoreTransform | None = None
) -> Tensor:
    """Each example against its own rows, (N, T, d): (N, T)."""
    transform = transform or PLAIN
    hidden, rows = transform.queries(hidden), transform.rows(rows)
    dtype = torch.promote_types(hidden.dtype, rows.dtype)
    hidden, rows = hidden.to(dtype)[:, None], rows.to(dtype)
    # On a CPU the second is several times as fast, but the rows' gradient comes out transposed.
    products = torch.bmm(rows, hidden.mT) if rows.requires_grad else torch.bmm(hidden, rows.mT)
    return transform.finish(widen(products.flatten(1)), bias)


def gather_rows(
    weight: Tensor, bias: Tensor | None, ids: Tensor, sparse: bool
) -> tuple[Tensor, Tensor | None]:
    """`weight[ids]` and `bias[ids]`, with row-sparse gradients if `sparse`."""
    rows = F.embedding(ids, _for_sums(weight, sparse), sparse=sparse).to(weight.dtype)
    if bias is None:
        return rows, None
    return rows, gather_bias(bias, ids, sparse)


def gather_bias(bias: Tensor, ids: Tensor, sparse: bool) -> Tensor:
    found = torch.gather(_for_sums(bias, sparse), 0, ids.reshape(-1), sparse_grad=sparse)
    return found.view(ids.shape).to(bias.dtype)


def _for_sums(table: Tensor, sparse: bool) -> Tensor:
    """A lookup sums a dense gradient in the table's type, where 16 bits would lose small terms."""
    return widen(table) if table.requires_grad and torch.is_grad_enabled() and not sparse else table
