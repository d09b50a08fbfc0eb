"""Adagrad with one number of state for each row."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fewmax.optim.base import RowOptimizer
from fewmax.optim.state import Group, State, float_type, per_row


class RowAdagrad(RowOptimizer):
    """Adagrad whose accumulator is shared by a row, for tables too large for Adam's two copies.

        a ← a + mean(g² over the row)
        w ← Π(1 − lr·weight_decay)·w − lr·g / (√a + eps)

    An idle row does not move, and the product is over the steps since its last update. Rows lie
    along the first dimension, and dense gradients follow the same rule. Weight decay, 16-bit
    parameters, `fused` and `stochastic_rounding` are as in `AdamW`.
    """

    _rule = "adagrad"
    _rule_keys = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        fused: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        settings = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
        }
        super().__init__(params, settings, fused, stochastic_rounding)

    def _initial_state(self, parameter: Tensor, group: Group) -> State:
        start = group["initial_accumulator_value"]
        return {"sum": per_row(parameter, float_type(parameter)).fill_(start)}
