"""An optimizer's state for a table with another number of rows: fewmax's, or PyTorch's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewmax._compat import row_sparse, sparse_parts
from fewmax._kernels.cpu import memory
from fewmax._kernels.reference.updates import decay_mark
from fewmax.optim.state import ALWAYS_DENSE, Group, has_idle_rows

NOT_BY_ROW = ("col_var",)  # Adafactor's
# From a second moment of 0, and with the bias correction over, Adam's first steps are up to 30
# times its later ones. New rows would overshoot, and crowd old ones out of every ranking.
SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq", "row_avg_sq", "square_avg")
SHARE_OF_MEDIAN, SAMPLE_ROWS = 0.5, 1 << 12


def by_row(state: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors that have an entry for each row."""
    return {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and value.dim() and name not in NOT_BY_ROW
    }


def fits_fewer_rows(state: dict[str, Any], table: Tensor) -> bool:
    """Whether the state is that of this table, or of its first rows."""
    shapes = {value.shape for value in by_row(state).values()}
    lengths = {shape[0] for shape in shapes}
    is_alike = all(shape[1:] in (table.shape[1:], (), (1,)) for shape in shapes)
    return is_alike and len(lengths) < 2 and all(length <= len(table) for length in lengths)


def resized_state(state: dict[str, Any], table: Tensor, group: Group) -> dict[str, Tensor]:
    """New state tensors for the resized `table`, whose new rows start without momentum."""
    starts: dict[str, Any] = {
        "sum": group.get("initial_accumulator_value", 0),
        "step_size": group.get("lr"),  # Rprop's
        "last_step": state["step"] if has_idle_rows(state) else ALWAYS_DENSE,
    }
    if "last_decay" in state:
        starts["last_decay"] = decay_mark(state)
    resized = {}
    for name, old in by_row(state).items():
        start = table[len(old) :] if name == "ax" else starts.get(name, 0)  # ASGD's average
        if name in SECOND_MOMENTS and len(old) and len(old) < len(table):
            start = SHARE_OF_MEDIAN * _median_of_used_rows(old)
        resized[name] = padded(old, len(table), start)
    return resized


def _median_of_used_rows(moments: Tensor) -> Tensor:
    """Unused rows are left out: those of masked and retired classes may be the majority."""
    used = moments.reshape(len(moments), -1).any(1).nonzero()[:, 0]
    sample = moments[used[:: len(used) // SAMPLE_ROWS + 1]] if len(used) else moments[:1]
    return sample.median(0).values


@torch.no_grad()
def padded(old: Tensor, rows: int, start: Tensor | float = 0) -> Tensor:
    """A dense or sparse tensor, cut to `rows` or extended with `start`."""
    if len(old) == rows:
        return old
    if old.is_sparse:
        indices, values = sparse_parts(old)
        kept = indices[0] < rows
        return row_sparse(indices[:, kept], values[kept], (rows, *old.shape[1:]), merged=False)
    new = memory.new_empty(old, rows, *old.shape[1:])
    new[: len(old)], new[len(old) :] = old[:rows], start
    return new


def states_of(
    optimizers: Optimizer | Iterable[Optimizer] | None, tables: list[Tensor], owner: str = "head"
) -> list[tuple[Tensor, dict[str, Any], Group]]:
    """A head's weight and bias, each with its state and group in each optimizer that has one."""
    if optimizers is None:
        return []
    states, held = [], set[Tensor]()
    for optimizer in optimizers if isinstance(optimizers, Iterable) else [optimizers]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an optimizer, or several; got {optimizer!r:.80}")
        name, wanted = type(optimizer).__name__, set(tables)
        groups = {
            p: group for group in optimizer.param_groups for p in group["params"] if p in wanted
        }
        if not groups:
            raise ValueError(f"this {name} holds none of the {owner}'s parameters")
        held |= groups.keys()
        for table, group in groups.items():
            state = optimizer.state.get(table, {})
            if isinstance(optimizer, torch.optim.LBFGS) or not fits_fewer_rows(state, table):
                raise ValueError(f"the state of this {name} is not by row, so it cannot be resized")
            states += [(table, state, group)] if state else []
    if tables[0].requires_grad and tables[0] not in held:
        raise ValueError(f"no optimizer that was given holds the {owner}'s weight")
    return states
