"""Logits as a formula, and the operations that models apply to them before their loss.

An operation returns the new formula, or None where the result has no such form.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True, eq=False, kw_only=True)
class Logits:
    """x = Σ hidden[i] @ weights[i].T + bias, or softcap · tanh(x). LoRA adds a second term."""

    hidden: tuple[Tensor, ...]  # each (..., dᵢ), with any scale folded in
    weights: tuple[Tensor, ...]  # each (V, dᵢ)
    bias: Tensor | None = None  # (V,)
    softcap: float | None = None
    is_normalized: bool = False  # after `log_softmax`
    is_transposed: bool = False  # (batch, V, length), as `cross_entropy` takes sequences

    @property
    def num_classes(self) -> int:
        return self.weights[0].shape[0]

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.hidden[0].shape[:-1])
        sizes.insert(1 if self.is_transposed else len(sizes), self.num_classes)
        return torch.Size(sizes)

    def compute(self) -> Tensor:
        pairs = zip(self.hidden, self.weights, strict=True)
        first, *others = (F.linear(hidden.to(weight), weight) for hidden, weight in pairs)
        scores = sum(others, first if self.bias is None else first + self.bias)
        scores = scores if self.softcap is None else self.softcap * scores.tanh()
        scores = scores.log_softmax(-1) if self.is_normalized else scores
        return scores.movedim(-1, 1) if self.is_transposed else scores

    def takes(self, operation: str) -> bool:
        """Whether the method of that name may be applied to these logits."""
        if self.is_transposed or self.is_normalized:
            return not self.is_transposed and operation in ("reshape", "flatten", "transpose")
        return True

    def for_loss(self, needs_normalized: bool) -> Self | None:
        """With the classes last, if they are where torch's losses expect them."""
        if (needs_normalized and not self.is_normalized) or not (
            self.is_transposed or len(self.shape) == 2
        ):
            return None
        return replace(self, is_normalized=False, is_transposed=False)

    def on_hidden(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, hidden=tuple(map(function, self.hidden)))

    def mul(self, factor: object) -> Self | None:
        if self.softcap is not None:
            if isinstance(factor, int | float) and factor > 0:
                return replace(self, softcap=self.softcap * factor)
            return None
        if self._is_per_class(factor):  # DoRA's magnitudes
            assert isinstance(factor, Tensor)
            scale: Any = factor.reshape(-1)
            scaled = replace(self, weights=tuple(w * scale[:, None] for w in self.weights))
        elif isinstance(factor, int | float) or (isinstance(factor, Tensor) and not factor.dim()):
            scale, scaled = factor, self.on_hidden(lambda hidden: hidden * factor)
        else:
            return None
        return scaled if self.bias is None else replace(scaled, bias=self.bias * scale)

    def div(self, divisor: object) -> Self | None:
        return self.mul(1 / divisor) if isinstance(divisor, int | float | Tensor) else None

    def add(self, other: object) -> Self | None:
        if self.softcap is not None:
            return None
        if isinstance(other, Logits):
            if other.softcap is not None or not other.takes("add") or other.shape != self.shape:
                return None
            hidden, weights = self.hidden + other.hidden, self.weights + other.weights
            joined = replace(self, hidden=hidden, weights=weights)
            return joined if other.bias is None else joined.add(other.bias)
        if not self._is_per_class(other):
            return None
        assert isinstance(other, Tensor)
        bias = other.reshape(-1).to(self.weights[0].device)
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def sub(self, other: object) -> Self | None:
        return self.add(-other) if isinstance(other, Tensor) else None

    def tanh(self) -> Self | None:
        return replace(self, softcap=1.0) if self.softcap is None else None

    def log_softmax(self, dim: int | None = None, *_: Any, **__: Any) -> Self | None:
        return replace(self, is_normalized=True) if self.is_class_dim(dim) else None

    def transpose(self, *dims: int) -> Self | None:
        if not any(map(self.is_class_dim, dims)):
            return self.on_hidden(lambda hidden: hidden.transpose(*dims))
        is_for_loss = len(self.shape) == 3 and {dim % 3 for dim in dims} == {1, 2}
        return replace(self, is_transposed=True) if is_for_loss else None

    def reshape(self, *sizes: Any) -> Self | None:
        *positions, last = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
        is_inferred = last == -1 and math.prod(positions) == math.prod(self.shape[:-1])
        if last != self.num_classes and not is_inferred:
            return None
        return self.on_hidden(lambda hidden: hidden.reshape(*positions, hidden.shape[-1]))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self | None:
        if self.is_class_dim(end_dim):
            return None
        return self.on_hidden(lambda hidden: hidden.flatten(start_dim, end_dim))

    def getitem(self, index: Any) -> Self | None:
        """Any choice of positions, and a slice of the classes."""
        *parts, last = index if isinstance(index, tuple) and index else (index,)
        has_ellipsis = any(part is ... for part in parts)
        if last is ... or (not has_ellipsis and _num_dims([*parts, last]) < len(self.shape)):
            return self.on_hidden(lambda hidden: hidden[index])
        if not isinstance(last, slice):
            return None
        chosen = self.on_hidden(lambda hidden: hidden[(*parts, slice(None))])
        if range(self.num_classes)[last] == range(self.num_classes):
            return chosen
        bias = None if self.bias is None else self.bias[last]
        return replace(chosen, weights=tuple(weight[last] for weight in self.weights), bias=bias)

    def is_class_dim(self, dim: object) -> bool:
        return dim in (-1, len(self.shape) - 1)

    def _is_per_class(self, value: object) -> bool:
        if not isinstance(value, Tensor) or not 1 <= value.dim() <= len(self.shape):
            return False
        return value.numel() == value.shape[-1] == self.num_classes


def _num_dims(index: list[Any]) -> int:
    """How many dimensions an index uses up."""
    return sum(
        part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else part is not None
        for part in index
    )
