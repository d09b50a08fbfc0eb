"""AdamW that updates only the rows that a sparse gradient names."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from fewmax._checks import check_non_negative
from fewmax._kernels.cpu import memory
from fewmax._kernels.reference.updates import Update
from fewmax.optim.base import RowOptimizer, can_fuse
from fewmax.optim.state import HALF_TYPES, Group, State


class AdamW(RowOptimizer):
    """`torch.optim.AdamW`, for dense and row-sparse gradients together.

    A table's idle row does not move. Its next update first takes the steps that dense AdamW took in
    the meantime, in closed form: its momentum's, and the weight decay at the rates that passed. A
    rare row also spends its new momentum at once, where dense AdamW would over the steps that
    follow. No update is longer than dense AdamW's steps over the same gap can be.

    A dense gradient, and a row that has a gradient at every step, get exactly AdamW's update.
    A 16-bit parameter trains as a float32 one would, with float32 moments.

    Args:
        lr: may be a tensor on the parameters' GPU, which a CUDA graph reads anew at each replay.
        fused: on a GPU, let `GradScaler` leave unscaling and skipping to `step`, which saves a
            synchronisation. Gradients are then still scaled when a framework clips them.
        stochastic_rounding: round a bfloat16 matrix up or down at random, so that small updates
            count on average. Otherwise the state keeps the dropped bits, 2 bytes a weight, as it
            always does for a vector or for float16.
    """

    _rule = "adamw"
    _own_keys = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        fused: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            check_non_negative(name, value)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1; got {betas!r}")
        super().__init__(params, {**settings, "betas": betas}, fused, stochastic_rounding)

    def _initial_state(self, parameter: Tensor, group: Group) -> State:
        if parameter.dtype in HALF_TYPES:
            return {
                name: torch.zeros_like(parameter, dtype=torch.float32) for name in self._own_keys
            }
        return {name: memory.empty_like(parameter).zero_() for name in self._own_keys}

    def _leaves_to_torch(self, update: Update) -> bool:
        return "last_step" not in update.state and update.parameter.dtype not in HALF_TYPES

    def _update_with_torch(self, updates: list[Update]) -> None:
        alike = defaultdict(list)
        for each in updates:
            mesh = getattr(each.parameter, "device_mesh", None)  # DTensors must come by themselves
            alike[each.parameter.device, mesh, can_fuse(each.parameter, each.grad)].append(each)
        for (*_, fused), part in alike.items():
            self._call_torch(part, fused)

    def _call_torch(self, updates: list[Update], fused: bool) -> None:
        parameters, states = [each.parameter for each in updates], [each.state for each in updates]
        group, grad_scale, found_inf = updates[0].group, updates[0].grad_scale, updates[0].found_inf
        # PyTorch counts this step itself, in float32.
        steps = list(torch.stack([state["step"] for state in states]).sub(1).float())
        adamw(
            parameters,
            [each.grad for each in updates],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            fused=fused or None,
            capturable=parameters[0].is_cuda,
            grad_scale=grad_scale,
            found_inf=found_inf,
            has_complex=any(parameter.is_complex() for parameter in parameters),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
