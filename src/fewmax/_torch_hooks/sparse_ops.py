"""The operators that `torch.nn.utils`' clipping calls, for sparse tensors.

Their `_foreach` forms fall back on these. No dense tensor reaches them.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._compat import never_compiled, tracking_views
from fewmax._kernels import backends

DISPATCH_KEYS = ("SparseCPU", "SparseCUDA", "SparseMPS", "SparseXPU")
_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


@functools.cache
def register() -> None:
    """These replace torch's own. It has a norm from 2.14 on, but that is wrong at some orders."""
    kernels: dict[str, Callable[..., Tensor]] = {
        "linalg_vector_norm": _vector_norm,
        "clamp_": _clamp_,
        "clamp_min_": _clamp_,
        "clamp_max_": lambda tensor, max: _clamp_(tensor, max=max),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            for key in DISPATCH_KEYS:
                _library.impl(name, never_compiled(kernel), key, allow_override=True)


def _vector_norm(
    tensor: Tensor,
    ord: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    **options: Any,
) -> Tensor:
    if dim and sorted(axis % tensor.dim() for axis in dim) != list(range(tensor.dim())):
        raise NotImplementedError("the norm of a sparse tensor is taken over all its dimensions")
    # Outside of clipping, the tensor may be saved for a backward pass, so it is not touched.
    is_gradient = not (torch.is_grad_enabled() or tensor.requires_grad)
    values = _merge_(tensor) if is_gradient and ord >= 0 else tensor.detach().coalesce().values()
    if (ord < 0 or not values.numel()) and values.numel() < tensor.numel():
        values = F.pad(values.flatten(), (0, 1))  # one zero stands for all that are not stored
    norm = torch.linalg.vector_norm(values, ord, **options)
    return norm.view([1] * tensor.dim()) if keepdim else norm


def _clamp_(tensor: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    if not (min or 0) <= 0 <= (max or 0):
        raise NotImplementedError(
            f"a sparse tensor's zeros cannot change, so its bounds must include 0; got {min}, {max}"
        )
    _merge_(tensor).clamp_(min, max)
    return tensor


def _merge_(tensor: Tensor) -> Tensor:
    """Sum repeated entries in place, which spares the optimizer that work, and give the values."""
    if tensor.sparse_dim() == 1:
        with tracking_views():
            (merged,), (values,) = backends.select(tensor).merge_rows([tensor])
    else:
        merged = tensor.coalesce()
        values = merged.values()
    if merged is not tensor:
        tensor.data = merged
    return values
