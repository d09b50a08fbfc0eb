"""AdamW that updates only the rows that a sparse gradient names."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from fewmax._checks import check_non_negative
from fewmax._kernels import backends
from fewmax._scores import widen
from fewmax.optim.base import Group, RowOptimizer, State, can_fuse, per_row


class AdamW(RowOptimizer):
    """`torch.optim.AdamW`, for dense and row-sparse gradients together.

    A dense gradient, and a row that has a gradient at every step, get exactly AdamW's update.
    An idle row does not move. When a row comes up after a gap of n steps, that one update does
    the work of n:

        v ← β₂ⁿ·v + (1 − β₂)·g²              the second moment decays over idle steps too
        m ← β₁·m + (1 − β₁)·g
        w ← (1 − lr·weight_decay)ⁿ·w − lr·(1 − β₁ⁿ) / (1 − β₁) · m̂ / (√v̂ + eps)
        m ← β₁ⁿ⁻¹·m                          the momentum that was spent is gone

    Dense Adam spreads a gradient over the steps that follow it. A rare row gets the same total
    at once. Lazy Adam gives it a tenth of that, and never lets v decay, so rare rows learn
    too slowly.

    `lr` may be a tensor on the parameters' GPU, which a CUDA graph reads anew at each replay.
    """

    _gpu_rule = "adamw"
    _has_fused_dense_update = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            check_non_negative(name, value)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1; got {betas!r}")
        super().__init__(params, {**settings, "betas": betas})

    def _initial_state(self, parameter: Tensor, group: Group) -> State:
        return {name: backends.table_like(parameter).zero_() for name in ("exp_avg", "exp_avg_sq")}

    def _update_dense(self, parameters: list[Tensor], grads: list[Tensor], group: Group) -> None:
        alike = defaultdict(list)
        for parameter, grad in zip(parameters, grads, strict=True):
            alike[parameter.device, can_fuse(parameter, grad)].append((parameter, grad))
        for (_, fused), pairs in alike.items():
            self._call_torch([pair[0] for pair in pairs], [pair[1] for pair in pairs], group, fused)

    def _call_torch(
        self, parameters: list[Tensor], grads: list[Tensor], group: Group, fused: bool
    ) -> None:
        states = [self.state[parameter] for parameter in parameters]
        # PyTorch counts this step itself, in float32.
        steps = list(torch.stack([state["step"] for state in states]).sub(1).float())
        grad_scale, found_inf = self._scaling()
        adamw(
            parameters,
            grads,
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

    def _update_rows(
        self, parameter: Tensor, rows: Tensor, grads: Tensor, gaps: Tensor, group: Group
    ) -> None:
        state = self.state[parameter]
        exp_avg, exp_avg_sq, step = state["exp_avg"], state["exp_avg_sq"], int(state["step"])
        lr, eps, (beta1, beta2) = float(group["lr"]), group["eps"], group["betas"]
        step_size = lr / (1 - beta1**step)
        variance_scale = 1 / (1 - beta2**step)
        shrink = 1 - lr * group["weight_decay"]
        if backends.serves_cpu_update(parameter, exp_avg, exp_avg_sq):
            settings = (step_size, variance_scale, beta1, beta2, eps, shrink)
            backends.adamw_rows((parameter, exp_avg, exp_avg_sq), rows, grads, gaps, settings)
            return
        grads = widen(grads)
        gaps = per_row(gaps, grads)
        second = beta2**gaps * exp_avg_sq[rows] + (1 - beta2) * grads.square()
        first = beta1 * widen(exp_avg[rows]) + (1 - beta1) * grads
        spent = first * (1 - beta1**gaps) / (1 - beta1)
        change = step_size * spent / ((variance_scale * second).sqrt() + eps)
        parameter[rows] = (shrink**gaps * parameter[rows] - change).to(parameter.dtype)
        exp_avg[rows] = (beta1 ** (gaps - 1) * first).to(exp_avg.dtype)
        exp_avg_sq[rows] = second.to(exp_avg_sq.dtype)
