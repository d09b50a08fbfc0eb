"""Adagrad with one number of state for each row."""

import math

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fewmax._checks import check_non_negative
from fewmax._kernels import backends
from fewmax._scores import widen
from fewmax.optim.base import Group, RowOptimizer, State, per_row


class RowAdagrad(RowOptimizer):
    """Adagrad whose accumulator is shared by a row, for tables too large for Adam's two copies.

        a ← a + mean(g² over the row)
        w ← (1 − lr·weight_decay)ⁿ·w − lr·g / (√a + eps)

    n is the number of steps since the row's last gradient; an idle row does not move. Rows lie
    along the first dimension, and dense gradients follow the same rule. Weight decay is
    decoupled, as in `AdamW`.
    """

    _gpu_rule = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        settings = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
        }
        for name, value in settings.items():
            check_non_negative(name, value)
        super().__init__(params, settings)

    def _initial_state(self, parameter: Tensor, group: Group) -> State:
        return {"sum": parameter.new_full(parameter.shape[:1], group["initial_accumulator_value"])}

    def _update_dense(self, parameters: list[Tensor], grads: list[Tensor], group: Group) -> None:
        for parameter, grad in zip(parameters, grads, strict=True):
            sums = self.state[parameter]["sum"]
            new_sums, change = _adagrad(sums, widen(grad), group)
            sums.copy_(new_sums)
            parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(change)

    def _update_rows(
        self, parameter: Tensor, rows: Tensor, grads: Tensor, gaps: Tensor, group: Group
    ) -> None:
        sums = self.state[parameter]["sum"]
        shrink = 1 - float(group["lr"]) * group["weight_decay"]
        if backends.serves_cpu_update(parameter, sums):
            settings = (group["lr"], group["eps"], shrink)
            backends.adagrad_rows((parameter, sums), rows, grads, gaps, settings)
            return
        new_sums, change = _adagrad(sums[rows], widen(grads), group)
        sums[rows] = new_sums.to(sums.dtype)
        decayed = shrink ** per_row(gaps, change) * parameter[rows]
        parameter[rows] = (decayed - change).to(parameter.dtype)


def _adagrad(sums: Tensor, grads: Tensor, group: Group) -> tuple[Tensor, Tensor]:
    """The rows' new accumulators, and what to subtract from their weights."""
    sums = sums + grads.square().reshape(*sums.shape, math.prod(grads.shape[1:])).mean(-1)
    return sums, group["lr"] * grads / per_row(sums.sqrt() + group["eps"], grads)
