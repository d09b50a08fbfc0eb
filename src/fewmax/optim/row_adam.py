"""Adam without momentum, whose state is a few bytes a row."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fewmax.optim.base import RowOptimizer
from fewmax.optim.state import Group, State, float_type, per_row


class RowAdam(RowOptimizer):
    """Adam without momentum, and with one second moment for each row: for the largest tables.

        v ← β₂ⁿ·v + (1 − β₂)·mean(g² over the row),  n steps after the row's last update
        w ← Π(1 − lr·weight_decay)·w − lr·g / (√(v / (1 − β₂ᵗ)) + eps)

    Its state is 8 bytes a row, and 12 with weight decay. It takes the learning rate that suits
    `AdamW`, and unlike `RowAdagrad` its steps do not shrink as training goes on. Dense gradients
    follow the same rule. `fused` and `stochastic_rounding` are as in `AdamW`, but the second is
    on by default.
    """

    _rule = "rowadam"
    _rule_keys = ("row_avg_sq",)
    _mark_type = torch.int32

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        fused: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        if not 0 <= beta2 < 1:
            raise ValueError(f"beta2 must be from 0 to below 1; got {beta2!r}")
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "beta2": beta2}
        super().__init__(params, settings, fused, stochastic_rounding)

    def _initial_state(self, parameter: Tensor, group: Group) -> State:
        return {"row_avg_sq": per_row(parameter, float_type(parameter)).zero_()}
