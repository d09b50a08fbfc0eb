"""AdamW that updates only the rows that a sparse gradient names."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from fewmax._checks import is_gpu
from fewmax._kernels.cpu import memory
from fewmax._kernels.reference.updates import Update
from fewmax.optim.base import RowOptimizer, Updater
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
    _rule_keys = ("exp_avg", "exp_avg_sq")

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
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1; got {betas!r}")
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "betas": betas}
        super().__init__(params, settings, fused, stochastic_rounding)

    def _initial_state(self, parameter: Tensor, group: Group) -> State:
        if parameter.dtype in HALF_TYPES:
            return {
                name: torch.zeros_like(parameter, dtype=torch.float32) for name in self._rule_keys
            }
        return {name: memory.empty_like(parameter).zero_() for name in self._rule_keys}

    def _updater(self, update: Update) -> Updater:
        return _update_with_torch if _suits_torch(update) else super()._updater(update)

    def _unscales(self, update: Update) -> bool:
        if _suits_torch(update):
            return is_gpu(update.parameter) and _can_fuse(update)
        return super()._unscales(update)


def _suits_torch(update: Update) -> bool:
    """PyTorch's own AdamW takes a parameter that has no idle rows and is not 16-bit."""
    return "last_step" not in update.state and update.parameter.dtype not in HALF_TYPES


def _can_fuse(update: Update) -> bool:
    parameter, grad = update.parameter, update.grad
    is_supported = (parameter.is_cpu or parameter.is_cuda) and parameter.is_floating_point()
    return is_supported and parameter.is_contiguous() and grad.is_contiguous()


def _update_with_torch(updates: list[Update]) -> None:
    batches = defaultdict(list)
    for update in updates:
        mesh = getattr(update.parameter, "device_mesh", None)  # DTensors must come by themselves
        batches[update.parameter.device, mesh, _can_fuse(update)].append(update)
    for (*_, fused), batch in batches.items():
        first, states = batch[0], [update.state for update in batch]
        # PyTorch counts this step itself, in float32.
        steps = list(torch.stack([state["step"] for state in states]).sub(1).float())
        adamw(
            [update.parameter for update in batch],
            [update.grad for update in batch],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            fused=fused or None,
            capturable=first.parameter.is_cuda,
            grad_scale=first.grad_scale,
            found_inf=first.found_inf,
            has_complex=any(update.parameter.is_complex() for update in batch),
            amsgrad=False,
            beta1=first.group["betas"][0],
            beta2=first.group["betas"][1],
            lr=first.group["lr"],
            weight_decay=first.group["weight_decay"],
            eps=first.group["eps"],
            maximize=False,
        )
