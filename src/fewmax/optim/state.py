"""A parameter's optimizer state: what it holds, its checks, and the reading of a saved one.

| key | shape | holds |
|---|---|---|
| a rule's own | the parameter's, or (rows,) | moments or sums, in float32 at least |
| "step" | () | the steps so far. A GPU counts its own, so that a CUDA graph goes on counting |
| "last_step" | (rows,) | the step of each row's last update, or ALWAYS_DENSE |
| "decay", "last_decay" | (), (rows,) | weight decay's sum so far, and at each row's update |
| "low_bits" | the parameter's | of a 16-bit parameter: what rounding from float32 took away |

A bfloat16 table without "low_bits" is rounded at random. `RowAdam` marks rows in 32 bits.

Every key is there from the first step, dense or not: PyTorch's distributed checkpoints load only
the keys that a dense step creates.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import can_read
from fewmax._compat import add_to_each
from fewmax._kernels.cpu import memory
from fewmax._kernels.reference.updates import Update
from fewmax._kernels.update_constants import DECAY_UNIT, MAX_DECAY
from fewmax._legacy.optimizers import add_decay_marks

Group = dict[str, Any]
State = dict[str, Tensor]

ALWAYS_DENSE = -1
HALF_TYPES = (torch.float16, torch.bfloat16)
SCALARS, IDLE_KEYS = ("step", "decay"), ("last_step", "decay", "last_decay")
PER_ROW = ("last_step", "last_decay", "sum", "row_avg_sq")


def float_type(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def per_row(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor with an entry for each row."""
    return memory.new_empty(parameter, *parameter.shape[:1], dtype=dtype)


def decay_of_a_step(group: Group) -> int | Tensor:
    """−log(1 − lr·weight_decay), in units of DECAY_UNIT."""
    lr, weight_decay = group["lr"], group["weight_decay"]
    if isinstance(lr, Tensor) and not can_read(lr):
        decay = (lr.float().reshape(()) * weight_decay).clamp(max=MAX_DECAY)
        return (torch.log1p(-decay) / -DECAY_UNIT).long()
    return round(math.log1p(-min(float(lr) * weight_decay, MAX_DECAY)) / -DECAY_UNIT)


def count_step(updates: list[Update]) -> None:
    """Advance "step" and "decay" for one group's parameters, unless `GradScaler` skips the step."""
    group, found_inf = updates[0].group, updates[0].found_inf
    steps = [update.state["step"] for update in updates]
    decays = [update.state["decay"] for update in updates if "last_decay" in update.state]
    one: int | Tensor = 1 if found_inf is None else found_inf.eq(0).long().reshape(())
    decay = one * decay_of_a_step(group) if decays else one
    if type(decay) is type(one):  # a call takes numbers or tensors, not both
        add_to_each(steps + decays, [one] * len(steps) + [decay] * len(decays))
    else:
        add_to_each(steps, [one] * len(steps))
        add_to_each(decays, [decay] * len(decays))


def complete(
    state: State, parameter: Tensor, group: Group, mark_type: torch.dtype, stochastic_rounding: bool
) -> None:
    """Add the keys that every rule has, where they are missing."""
    if "step" not in state:
        state["step"] = torch.zeros((), dtype=torch.long, device=_scalar_device(parameter))
    # A bias lies near log p, where bfloat16's steps of 0.06 would add too much noise.
    is_table = parameter.dtype == torch.bfloat16 and parameter.dim() > 1
    if parameter.dtype not in HALF_TYPES or (stochastic_rounding and is_table):
        state.pop("low_bits", None)
    elif "low_bits" not in state:
        state["low_bits"] = torch.zeros_like(parameter, dtype=torch.int16)
    # A DTensor, as under FSDP, never has a sparse gradient.
    if parameter.dim() and not hasattr(parameter, "device_mesh"):
        if "last_step" not in state:
            state["last_step"] = per_row(parameter, mark_type).fill_(ALWAYS_DENSE)
        if "decay" not in state:
            state["decay"] = torch.zeros_like(state["step"])
        if "last_decay" not in state and group["weight_decay"]:
            state["last_decay"] = per_row(parameter, mark_type).zero_()
    if state["step"].is_cuda != parameter.is_cuda:  # the rest of the state was moved by hand
        for name in state.keys() & SCALARS:
            state[name] = state[name].to(_scalar_device(parameter))


def _scalar_device(parameter: Tensor) -> torch.device | str:
    return parameter.device if parameter.is_cuda else "cpu"


def check_shapes(parameter: Tensor, grad: Tensor, state: State) -> None:
    """Kernels trust these shapes, which a resized table or another model's state would break."""
    shape = parameter.shape
    rows = shape[:1]
    if grad.shape != shape:
        raise ValueError(
            f"a gradient has shape {tuple(grad.shape)}, but its parameter has {tuple(shape)}; "
            "call zero_grad() after changing a parameter"
        )
    for name, value in state.items():
        if name not in SCALARS and value.shape != (rows if name in PER_ROW else shape):
            raise ValueError(
                f"the optimizer's state {name!r} has shape {tuple(value.shape)}, "
                f"but its parameter has {tuple(shape)}; a head's resize_ takes optimizer="
            )


def restored(
    saved: dict[str, Any],
    rule_keys: tuple[str, ...],
    parameter: Tensor,
    group: Group,
    mark_type: torch.dtype,
) -> State:
    """A copy of `saved` in the right types and places, with `rule_keys` and the common keys."""
    state = {name: saved[name].to(parameter.device, float_type(parameter)) for name in rule_keys}
    if "sum" in state and state["sum"].dim() > 1:  # Adagrad keeps one for each weight
        state["sum"] = state["sum"].flatten(1).mean(1)
    for name, value in state.items():
        # It may be mapped from a file that a save will overwrite, or be an inference tensor.
        if name in PER_ROW or value.is_inference():
            state[name] = value.clone()
    for name in ("step", *IDLE_KEYS, "low_bits"):
        if name in saved:
            device = _scalar_device(parameter) if name in SCALARS else parameter.device
            dtype = torch.int16 if name == "low_bits" else torch.long
            dtype = mark_type if name in PER_ROW else dtype
            state[name] = torch.as_tensor(saved[name]).to(device, dtype, copy=True)
    if has_idle_rows(state) and "decay" not in state and group["weight_decay"]:
        add_decay_marks(state, decay_of_a_step(group))
    return state


def has_idle_rows(state: State) -> bool:
    """Whether there has been a sparse gradient. On a GPU this synchronises."""
    marks = state.get("last_step")
    return marks is not None and not marks.is_meta and bool((marks[:1] != ALWAYS_DENSE).all())
