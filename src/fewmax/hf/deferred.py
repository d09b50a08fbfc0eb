"""Let a model's own `forward` run on logits that are never computed.

Inside the output layer, a matrix product returns a `Deferred` tensor, which holds a formula. What
the model then does to it (a scale, a cap, a bias, a shift, a reshape) edits the formula, and
cross-entropy becomes the sampled loss. Any other operation gets the real logits, so that the result
is right in every case.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fewmax.hf.logits import Logits
from fewmax.hf.objective import Objective

# By the name of torch's function, without the underscores of operators and in-place forms.
_EDITS = {"mul", "div", "add", "sub", "tanh", "log_softmax"}
_EDITS |= {"reshape", "flatten", "transpose", "getitem"}
_ALIASES = {"view": "reshape", "truediv": "div", "itruediv": "div", "idiv": "div", "isub": "sub"}
_ALIASES |= {"rmul": "mul", "imul": "mul", "radd": "add", "iadd": "add"}
_CASTS = {"to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone"}
# `requires_grad` is false, so that FSDP hangs no hook on a tensor that backward never visits.
_METADATA = {"dtype", "device", "is_floating_point", "is_contiguous", "is_cuda", "requires_grad"}
_SIZES: dict[str, Callable[[torch.Size], Any]] = {
    **dict.fromkeys(["shape", "size"], torch.Size),
    **dict.fromkeys(["dim", "ndim"], len),
    "numel": torch.Size.numel,
}


class Recorder(TorchFunctionMode):
    """Defers the output layer's products during one call of the model, and notes what uses them."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.has_sampled = False
        self.computed_for: str | None = None  # the operation that needed real logits
        self.has_grad = True

    def obstacle(self) -> str | None:
        """Why the call did not get a sampled loss without full logits."""
        if self.computed_for is not None:
            return f"it applies `{self.computed_for}` to the logits, which needs all of them"
        return None if self.has_sampled else "its loss is no cross-entropy of a linear output layer"

    @contextmanager
    def watching(self, layer: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks, ExitStack() as inside:

            def enter(*_: object) -> None:
                self.has_grad = torch.is_grad_enabled()
                inside.enter_context(self)

            def leave(_: nn.Module, __: object, output: object) -> None:
                inside.close()
                if isinstance(output, Deferred) and output.value is None:
                    _check_weights_exist(output.logits)
                    self.computed_for = None  # products on the way, such as an adapter's

            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Gradients are off inside an autograd function, which must return a real tensor.
        if torch.is_grad_enabled() == self.has_grad:
            if func is F.linear:
                return self._linear(*_real(args), **_real(kwargs))
            if _name(func) == "matmul" and not kwargs and args[1].dim() == 2:
                return self._linear(_real(args[0]), _real(args[1]).T)
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if type(weight.data) is not Tensor or weight.dim() != 2:  # quantised or sharded
            return F.linear(input, weight, bias)
        empty = F.linear(input.new_empty(0, 1), weight.new_empty(0, 1))  # autocast picks the type
        return Deferred.of(Logits(hidden=(input,), weights=(weight,), bias=bias), empty, self)


class Deferred(Tensor):
    """An empty tensor that has the shape, type and device of the logits, and their formula."""

    logits: Logits
    empty: Tensor
    recorder: Recorder
    value: Tensor | None = None  # once an operation has needed the real logits

    @classmethod
    def of(cls, logits: Logits, empty: Tensor, recorder: Recorder) -> "Deferred":
        deferred = empty.as_subclass(cls)
        deferred.logits, deferred.empty, deferred.recorder = logits, empty, recorder
        return deferred

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        commutes = name in ("mul", "add") and not kwargs and not _is_in_place(func)
        first, *others = args[::-1] if commutes and not isinstance(args[0], cls) else args or [None]
        if isinstance(first, cls) and first.value is None:
            if name in _METADATA:
                return func(first.empty, *others, **kwargs)
            if name in _SIZES:
                shape, dims = first.logits.shape, [*others, *kwargs.values()]
                return shape[dims[0]] if dims else _SIZES[name](shape)
            is_same_mode = torch.is_grad_enabled() == first.recorder.has_grad
            if is_same_mode and (result := first.defer(func, others, kwargs)) is not None:
                return result
        return func(*_real(args, name), **_real(kwargs, name))

    def defer(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of `func` on the formula, or None if it needs the real logits."""
        name, logits = _name(func), self.logits
        if name in _CASTS:
            others = [arg.empty if isinstance(arg, Deferred) else arg for arg in args]
            empty = func(self.empty, *others, **kwargs)
            return self.of(logits, empty, self.recorder) if empty.is_floating_point() else None
        if name in ("cross_entropy", "nll_loss", "logsumexp"):
            return self._loss(name, args, kwargs)
        if name not in _EDITS or not logits.takes(name) or (kwargs and name != "log_softmax"):
            return None
        if (edited := getattr(logits, name)(*map(_operand, args), **kwargs)) is None:
            return None
        if _is_in_place(func):
            self.logits = edited
            return self
        return self.of(edited, self.empty.to(kwargs.get("dtype") or self.dtype), self.recorder)

    def _loss(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        objective, loss = self.recorder.objective, None
        if name == "logsumexp" and self.logits.takes(name):
            loss = objective.logsumexp(self.logits, *args, **kwargs)
        elif name != "logsumexp" and (logits := self.logits.for_loss(name == "nll_loss")):
            loss = objective.cross_entropy(logits, *args, **kwargs)
        if loss is None:
            return None
        self.recorder.has_sampled = True
        return loss.to(self.empty.device)

    def compute(self, operation: str) -> Tensor:
        if self.value is None:
            self.recorder.computed_for = operation
            with torch.set_grad_enabled(self.recorder.has_grad):
                self.value = self.logits.compute().to(self.empty)
        return self.value


def _check_weights_exist(logits: Logits) -> None:
    if not all(weight.untyped_storage().nbytes() for weight in logits.weights):
        raise ValueError(
            "the output layer's weight is sharded again before the loss can read it. Use FSDP2, "
            "and shard that layer with reshard_after_forward=False or as a part of the whole model"
        )


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
    return _ALIASES.get(name, name)


def _is_in_place(func: Any) -> bool:
    name: str = func.__name__
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def _operand(value: object) -> object:
    if isinstance(value, Deferred):
        return value.logits if value.value is None else value.value
    return value


def replaced(value: Any, function: Callable[[Deferred], Any]) -> Any:
    """`value`, with `function` applied to each `Deferred` in it."""
    if type(value) in (tuple, list):
        return type(value)(replaced(item, function) for item in value)
    if type(value) is dict:
        return {key: replaced(item, function) for key, item in value.items()}
    return function(value) if isinstance(value, Deferred) else value


def _real(value: Any, operation: str = "linear") -> Any:
    return replaced(value, lambda deferred: deferred.compute(operation))
