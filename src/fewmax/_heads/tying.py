"""Sharing another layer's parameters: which layers allow it, and what if they replace one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewmax._compat import forward_hooks, own_parameters
from fewmax._heads.base import HeadBase
from fewmax._kernels.reference.scores import without_autocast


@dataclass(kw_only=True)
class Tie:
    """Holds the layer's dict of parameters, which is copied and pickled along with either side."""

    parameters: dict[str, nn.Parameter | None]
    name: str
    shared: nn.Parameter | None
    layer: nn.Module | None = None

    def follow(self, head: nn.Module) -> None:
        """Take the layer's new parameter, unless the head has been given another of its own."""
        theirs, ours = self.parameters.get(self.name), getattr(head, self.name)
        if theirs is self.shared or (ours is not self.shared and ours is not theirs):
            return
        if theirs is None and ours is not None:
            raise ValueError(
                f"the layer that this head is tied to no longer has a plain {self.name}, as after "
                "pruning or a parametrization; use functional.sampled_loss on the computed one"
            )
        self.shared = own_parameters(head)[self.name] = theirs

    def report_size(self, weight: Tensor) -> None:
        """Tell the layer how many rows the head's `weight` has now."""
        for name in ("num_embeddings", "out_features"):
            if self.shared is weight and name in getattr(self.layer, "__dict__", ()):
                setattr(self.layer, name, len(weight))


def ties_to(layer: object, names: tuple[str, ...], load_hook: Callable[..., None]) -> list[Tie]:
    """Whichever part of the layer owns the parameters gets `load_hook` too."""
    ties = []
    for part in layer.modules() if isinstance(layer, nn.Module) else ():
        held = own_parameters(part)
        if shared := [name for name in names if held.get(name, False) is getattr(layer, name)]:
            part.register_load_state_dict_pre_hook(load_hook)
            ties += [Tie(parameters=held, name=n, shared=held[n], layer=part) for n in shared]
    return ties


def check_linear(layer: nn.Linear) -> None:
    """Raise unless the layer's output is `hidden @ weight.T + bias`, where it has an output."""
    _check_parameters(layer, "weight", "bias")
    if not isinstance(layer, nn.Module) or isinstance(layer, HeadBase):
        return
    forward = getattr(layer.forward, "__func__", None)
    has_hooks = forward_hooks(layer)
    if not has_hooks and forward in (nn.Linear.forward, nn.Module.forward):
        return
    cause = "hooks" if has_hooks else "own forward"
    if layer.weight.is_meta:
        _refuse(layer, f"its {cause} cannot be checked on the meta device")
    # A long row shows a cap on the scores.
    hidden = torch.randn(2, layer.weight.shape[1], generator=torch.Generator(), device="cpu")
    hidden[1] *= 100
    hidden = hidden.to(layer.weight)
    with torch.enable_grad(), without_autocast(hidden.device):
        try:
            actual, expected = layer(hidden), F.linear(hidden, layer.weight, layer.bias)
        except (RuntimeError, TypeError) as error:
            _refuse(layer, f"it is no linear layer of its weight's shape ({error})")
        if not _is_close(actual, expected):
            _refuse(layer, f"the head would skip its {cause}, and so give other scores")
        if (others := _other_parameters(layer, "weight", "bias")) and actual.requires_grad:
            grads = torch.autograd.grad(actual.sum(), list(others.values()), allow_unused=True)
            for name, grad in zip(others, grads, strict=True):
                if grad is not None:
                    _refuse(layer, f"its {name} would never train")


def check_embedding(layer: nn.Embedding) -> None:
    """Raise unless the weight is the table. What the layer does to a row afterwards is its own."""
    _check_parameters(layer, "weight")
    if getattr(layer, "max_norm", None) is not None:
        _refuse(layer, "max_norm would bound only the rows that it looks up, and not the head's")
    if isinstance(layer, nn.Module):
        is_wrapper = "weight" not in own_parameters(layer)
        for name in _other_parameters(layer, "weight"):
            if is_wrapper or "lora" in name.lower():
                _refuse(layer, f"the head would skip its {name}")


def _check_parameters(layer: object, *names: str) -> None:
    for name in names:
        value = getattr(layer, name)
        if value is not None and not isinstance(value, nn.Parameter):
            causes = "a parametrization, weight_norm, pruning or quantisation"
            _refuse(layer, f"its {name} is computed, as under {causes}")
        if value is not None and not value.is_floating_point():
            _refuse(layer, f"its {name} is quantised to {value.dtype}")


def _other_parameters(layer: nn.Module, *names: str) -> dict[str, nn.Parameter]:
    shared = {getattr(layer, name) for name in names}
    return {name: p for name, p in layer.named_parameters() if p.requires_grad and p not in shared}


def _is_close(actual: object, expected: Tensor) -> bool:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    tolerance = max(1e-5, 2 * torch.finfo(expected.dtype).eps)
    errors = (actual - expected).abs().amax(1)
    return bool((errors <= tolerance * expected.abs().amax(1)).all())


def _refuse(layer: object, reason: str) -> NoReturn:
    raise ValueError(
        f"a head cannot share the weight of this {type(layer).__module__}.{type(layer).__name__}: "
        f"{reason}. Merge or remove what wraps it, or call functional.sampled_loss on the "
        "effective weight"
    )
