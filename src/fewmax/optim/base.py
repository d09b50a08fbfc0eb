"""What the optimizers share: sorting gradients into dense and row-sparse, and idle time."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from fewmax._kernels import backends

Group = dict[str, Any]
State = dict[str, Tensor]


def _without_compiler(method: Callable[..., None]) -> Callable[..., None]:
    """PyTorch imports its compiler, for seconds, just to hide `method` from it."""
    plain = getattr(method, "__wrapped__", method)

    @functools.wraps(plain)
    def call(*arguments: Any, **options: Any) -> None:
        (method if "torch._dynamo" in sys.modules else plain)(*arguments, **options)

    return call


class RowOptimizer(torch.optim.Optimizer, ABC):
    """Updates only the rows that a sparse gradient names.

    A parameter's state has "step", and after its first sparse gradient "last_step": the step at
    which each row was last updated. A row's gap is the number of steps since then. A GPU counts
    its own steps, so that a CUDA graph goes on counting.
    """

    _gpu_rule: ClassVar[str]
    _has_fused_dense_update: ClassVar[bool] = False

    add_param_group = _without_compiler(torch.optim.Optimizer.add_param_group)
    zero_grad = _without_compiler(torch.optim.Optimizer.zero_grad)

    @abstractmethod
    def _initial_state(self, parameter: Tensor, group: Group) -> State: ...

    @abstractmethod
    def _update_dense(self, parameters: list[Tensor], grads: list[Tensor], group: Group) -> None:
        """Update parameters whose rows all have a gap of 1."""

    @abstractmethod
    def _update_rows(
        self, parameter: Tensor, rows: Tensor, grads: Tensor, gaps: Tensor, group: Group
    ) -> None:
        """Update the distinct `rows` of `parameter`, given each one's gradient and gap."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for option in ("maximize", "amsgrad"):
                if group.get(option):
                    raise ValueError(f"{type(self).__name__} does not support {option}=True")
            grads = {each: each.grad for each in group["params"] if each.grad is not None}
            self._count_step([self._ready_state(*pair, group) for pair in grads.items()])
            dense = []
            for parameter, grad in grads.items():
                if self._takes_gpu_kernel(parameter, grad):
                    self._update_on_gpu(parameter, grad, group)
                elif "last_step" in (state := self.state[parameter]):
                    rows, values = _rows_of(grad)
                    gaps = backends.renew_rows(state["last_step"], rows, int(state["step"]))
                    self._update_rows(parameter, rows, values, gaps, group)
                else:
                    dense.append(parameter)
            if dense:
                self._update_dense(dense, [grads[each].to_dense() for each in dense], group)
        return loss

    def _ready_state(self, parameter: Tensor, grad: Tensor, group: Group) -> State:
        state = self.state[parameter]
        if not state:
            if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "take a step before capturing a CUDA graph: the first one creates the "
                    "optimizer's state, which every replay would reset"
                )
            state.update(self._initial_state(parameter, group))
            state["step"] = torch.zeros((), dtype=torch.long, device=_step_device(parameter))
        _check_state(parameter, state)
        if state["step"].is_cuda != parameter.is_cuda:  # the rest of the state was moved by hand
            state["step"] = state["step"].to(_step_device(parameter))
        if is_row_sparse(grad) and "last_step" not in state:
            state["last_step"] = state["step"].to(parameter.device).repeat(len(parameter))
        return state

    def _count_step(self, states: list[State]) -> None:
        steps, found_inf = [state["step"] for state in states], self._scaling()[1]
        if not steps:
            return
        if found_inf is None:
            torch._foreach_add_(steps, 1)
        else:
            torch._foreach_add_(steps, [found_inf.eq(0).long()] * len(steps))

    def _update_on_gpu(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        grad = grad.to_dense() if grad.is_sparse and not is_row_sparse(grad) else grad
        state = self.state[parameter]
        backends.gpu_update(self._gpu_rule, parameter, grad, state, group, *self._scaling())

    def _takes_fused_dense_update(self, parameter: Tensor, grad: Tensor) -> bool:
        state = self.state.get(parameter, {})
        return self._has_fused_dense_update and not is_row_sparse(grad) and "last_step" not in state

    def _takes_gpu_kernel(self, parameter: Tensor, grad: Tensor) -> bool:
        if self._takes_fused_dense_update(parameter, grad):
            return False
        return backends.serves_gpu_update(self._gpu_rule, parameter, self.state.get(parameter, {}))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether `GradScaler` may leave unscaling and skipping to `step`, and so need not wait."""
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        grads = {each: each.grad for each in parameters if each.grad is not None}
        return len({each.device for each in grads}) == 1 and all(
            backends.is_gpu(each) and can_fuse(each, grad)
            if self._takes_fused_dense_update(each, grad)
            else self._takes_gpu_kernel(each, grad)
            for each, grad in grads.items()
        )

    def _scaling(self) -> tuple[Tensor | None, Tensor | None]:
        """What `GradScaler` has set for this step: the gradients' scale, and whether to skip."""
        return getattr(self, "grad_scale", None), getattr(self, "found_inf", None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch casts all state to its parameter's type, which would round step numbers.
        keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in self.param_groups)
        for key, parameter in zip(keys, parameters, strict=True):
            for name, saved in state_dict["state"].get(key, {}).items():
                if name in ("step", "last_step"):
                    device = _step_device(parameter) if name == "step" else parameter.device
                    self.state[parameter][name] = saved.to(device, torch.long, copy=True)


def is_row_sparse(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def can_fuse(parameter: Tensor, grad: Tensor) -> bool:
    """Whether PyTorch's fused optimizers take these."""
    return (
        (parameter.is_cpu or parameter.is_cuda)
        and parameter.is_floating_point()
        and parameter.is_contiguous()
        and not grad.is_sparse
        and grad.is_contiguous()
    )


def _step_device(parameter: Tensor) -> torch.device | str:
    return parameter.device if parameter.is_cuda else "cpu"


def _check_state(parameter: Tensor, state: State) -> None:
    """Kernels trust these shapes, which a resized table or another model's state would break."""
    for name, value in state.items():
        has_row_shape = name in ("last_step", "sum")
        if name != "step" and value.shape != parameter.shape[: 1 if has_row_shape else None]:
            raise ValueError(
                f"the optimizer's state {name!r} has shape {tuple(value.shape)}, "
                f"but its parameter has {tuple(parameter.shape)}"
            )


def _rows_of(grad: Tensor) -> tuple[Tensor, Tensor]:
    if is_row_sparse(grad):
        return backends.merged_rows(grad)
    return torch.arange(len(grad), device=grad.device), grad.to_dense()


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """One value a row, shaped to broadcast over the rows of `like`."""
    return values.to(like.dtype).view(like.shape[:1] + (1,) * (like.dim() - 1))
