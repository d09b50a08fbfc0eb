"""Argument checks that the library's parts share."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from numbers import Real

import torch
from torch import Tensor

from fewmax._compat import assert_on_device, check_module_hooks, is_recording, is_transforming

check_module_hooks()  # here, since every module that defines a layer imports this one

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
PADDING_HINT = (
    "If it is padding, pass ignore_index=-100; from_embedding's default is the embedding's "
    "padding_idx"
)


def can_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without stalling a device or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_transforming()


def is_gpu(tensor: Tensor) -> bool:
    """Tests without a GPU replace this and `can_read`, so that the CPU takes a GPU's route."""
    return tensor.is_cuda


def is_row_sparse(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def is_plain_array(tensor: Tensor) -> bool:
    """Whether a kernel may write through NumPy, with nothing that needs to see the write."""
    return can_read(tensor) and type(tensor) is Tensor and not is_recording()


def refuse_second_derivatives(alternative: str) -> None:
    """Call it in a backward pass. `once_differentiable` would often give silent zeros instead."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"this gives first derivatives only; for create_graph=True, {alternative}"
        )


def as_ids(name: str, ids: Tensor) -> Tensor:
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} must be a tensor of integers, not {type(ids).__name__}")
    if ids.dtype == torch.long:
        return ids
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {ids.dtype}")
    return ids.long()


def check_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but the weight is on {like.device}")


def check_bias(bias: Tensor | None, weight: Tensor) -> None:
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; expected ({len(weight)},)")
    if bias is not None:
        check_device("bias", bias, weight)


def is_checked_on_device(tensor: Tensor) -> bool:
    """Whether a check of the values is an asynchronous assertion. MPS, for one, has none."""
    if torch.compiler.is_compiling() or is_transforming():
        return True
    return tensor.is_cuda or (tensor.is_cpu and not can_read(tensor))


def check_holds(condition: Tensor, message: str, detailed: Callable[[], str] | None = None) -> None:
    """Raise a `ValueError` unless it is true. CUDA asserts it without synchronising.

    Args:
        detailed: gives a better message, for which it may read values.
    """
    if is_checked_on_device(condition):
        assert_on_device(condition, f"fewmax: {message}")
    elif not condition.is_meta and not condition:
        raise ValueError(detailed() if detailed else message)


def check_range(name: str, ids: Tensor, limit: int) -> None:
    """Raise unless 0 <= ids < limit. CUDA asserts it without synchronising."""
    if is_checked_on_device(ids):
        assert_on_device(((ids >= 0) & (ids < limit)).all(), f"fewmax: {name} out of range")
    elif ids.numel() and not ids.is_meta:
        values = ids.numpy(force=True)  # NumPy's calls cost a fraction of torch's
        for extreme in (values.min(), values.max()):
            if not 0 <= extreme < limit:
                hint = f". {PADDING_HINT}" if extreme == -100 else ""
                raise OutOfRange(
                    f"{name} {extreme} is out of range: expected 0 to {limit - 1}{hint}"
                )


def check_same_shapes(tensors: Iterable[Tensor], shapes: Iterable[torch.Size]) -> None:
    """Call it in a backward pass. Autograd does not notice a change made through `.data`."""
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor.shape != shape:
            raise RuntimeError(
                f"a tensor of shape {tuple(shape)} in the forward pass has shape "
                f"{tuple(tensor.shape)} in the backward pass; resize it between steps"
            )


class OutOfRange(IndexError, ValueError):
    """A class id outside the table. PyTorch raises either base for this, by function."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def check_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more; got {value!r}")


def as_number(name: str, value: object) -> float:
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    return float(value)


def as_size(name: str, value: int) -> int:
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}") from None
    if size < 1:
        raise ValueError(f"{name} must be at least 1; got {size}")
    return size
