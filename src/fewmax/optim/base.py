"""What the optimizers share: the step over dense and row-sparse gradients, and loading a state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fewmax import _torch_hooks
from fewmax._checks import can_read, check_non_negative, is_row_sparse
from fewmax._compat import never_compiled, without_compiler_import
from fewmax._kernels import backends
from fewmax._kernels.reference.updates import Update, decay_mark, decay_rows
from fewmax.optim import retired
from fewmax.optim import state as states
from fewmax.optim.growth import fits_fewer_rows, resized_state
from fewmax.optim.state import Group, State

DECAY_PERIOD, DECAY_BLOCK = 16, 1 << 16  # steps, and rows
UNSUPPORTED_OPTIONS = ("maximize", "amsgrad", "lr_decay")
KIND_SETTINGS = ("eps", "betas", "beta2")  # which of them a saved group has tells its optimizer
COUPLING_SETTINGS = ("lr_decay", "decoupled_weight_decay")  # these tell how PyTorch's decays

Updater = Callable[[list[Update]], None]


class RowOptimizer(torch.optim.Optimizer, ABC):
    """Updates only the rows that a sparse gradient names."""

    _rule: ClassVar[str]
    _rule_keys: ClassVar[tuple[str, ...]]  # the state that only this rule has
    _mark_type: ClassVar[torch.dtype] = torch.long  # of "last_step" and "last_decay"
    _fused = _stochastic_rounding = False  # an old pickle has neither
    _spares_retired_rows = True  # so the hooks of `retired.py` skip this optimizer
    _calls = 0  # of `step`, for a device whose own count the host does not read

    add_param_group = without_compiler_import(torch.optim.Optimizer.add_param_group)
    _zero_in_place = without_compiler_import(torch.optim.Optimizer.zero_grad)

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], fused: bool, stochastic_rounding: bool
    ) -> None:
        for name in defaults.keys() - {"betas"}:
            check_non_negative(name, defaults[name])
        _torch_hooks.install()
        super().__init__(params, defaults)
        self._fused, self._stochastic_rounding = fused, stochastic_rounding
        self._with_idle_rows: set[Tensor] = set()

    @abstractmethod
    def _initial_state(self, parameter: Tensor, group: Group) -> State: ...

    def _updater(self, update: Update) -> Updater:
        """The function that updates this parameter, together with others that get the same."""
        return backends.select(update.parameter).update_rows

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as PyTorch's optimizers do."""
        if not set_to_none:
            return self._zero_in_place(set_to_none)
        for group in self.param_groups:  # PyTorch's own takes ten times as long, for the profiler
            for parameter in group["params"]:
                parameter.grad = None
        return None

    @never_compiled  # the compiler takes the kernels' writes through NumPy for writes to copies
    def _step(self) -> None:
        with torch.set_grad_enabled(False):
            # `GradScaler` sets these for one step.
            scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            # Check every group before changing any.
            work = [self._prepare(group, *scaling) for group in self.param_groups]
            self._calls += 1
            for updates in filter(None, work):
                states.count_step(updates)
                self._apply(updates)

    def _apply(self, updates: list[Update]) -> None:
        batches: dict[Updater, list[Update]] = {}
        for update in updates:
            batches.setdefault(self._updater(update), []).append(update)
        spared, kept = retired.by_table(), []
        if spared and updates[0].group["weight_decay"]:
            dense = (update.parameter for update in updates if not update.grad.is_sparse)
            kept = retired.copy_rows(dense, spared)
        for updater, batch in batches.items():
            updater(batch)
        if kept:
            retired.put_back(kept)
        for update in updates:
            table, state = update.parameter, update.state
            if "last_decay" in state and (table.dim() == 1 or table in spared):
                self._sweep_idle_rows(table, state, spared.get(table))

    def _sweep_idle_rows(
        self, table: Tensor, state: State, spared: retired.RetiredRows | None
    ) -> None:
        """Every few steps, settle the weight decay that one block of idle rows has accumulated.

        Retired rows are excused from it. A vector takes it now: a bias lies near log p, so far
        from 0 that late decay would distort the other weights.
        """
        step = int(state["step"]) if can_read(state["step"]) else self._calls
        turn, rest = divmod(step, DECAY_PERIOD)
        is_captured = table.is_cuda and torch.cuda.is_current_stream_capturing()
        if rest and not is_captured:
            return
        start = turn % max(1, math.ceil(len(table) / DECAY_BLOCK)) * DECAY_BLOCK
        block = slice(None) if is_captured else slice(start, start + DECAY_BLOCK)
        if spared is not None:
            marks = state["last_decay"][block]
            marks.copy_(torch.where(spared.flags[block], decay_mark(state), marks))
        if table.dim() == 1 and not is_captured:  # a graph would always replay the same block
            decay_rows(table, state, block)

    def _prepare(
        self, group: Group, grad_scale: Tensor | None = None, found_inf: Tensor | None = None
    ) -> list[Update]:
        """The group's gradients, each row-sparse or dense, and with a state that fits it."""
        self._check_options(group)
        updates = []
        for parameter in dict.fromkeys(group["params"]):  # a tied table may be listed twice
            if (grad := parameter.grad) is None:
                continue
            state = self.state[parameter]
            if not state:
                if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        "take a step before capturing a CUDA graph: the first one creates the "
                        "optimizer's state, which every replay would reset"
                    )
                state.update(self._initial_state(parameter, group))
            states.check_shapes(parameter, grad, state)
            states.complete(state, parameter, group, self._mark_type, self._stochastic_rounding)
            has_idle_rows = parameter in self._with_idle_rows
            if not is_row_sparse(grad):
                grad = grad.to_dense()
                if not has_idle_rows:  # the keys for idle rows are still placeholders
                    state = {name: state[name] for name in state if name not in states.IDLE_KEYS}
            elif not has_idle_rows:
                self._with_idle_rows.add(parameter)
                state["last_step"].copy_(state["step"])
            updates.append(
                Update(
                    rule=self._rule,
                    parameter=parameter,
                    grad=grad,
                    state=state,
                    group=group,
                    grad_scale=grad_scale,
                    found_inf=found_inf,
                )
            )
        return updates

    def _check_options(self, group: Group) -> None:
        for option in UNSUPPORTED_OPTIONS:
            if group.get(option):
                raise ValueError(f"{type(self).__name__} does not support {option}={group[option]}")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether `GradScaler` may leave unscaling and skipping to `step`, and not synchronise."""
        if not self._fused:
            return False
        work = [update for group in self.param_groups for update in self._prepare(group)]
        devices = {update.grad.device for update in work}
        return len(devices) == 1 and all(map(self._unscales, work))

    def _unscales(self, update: Update) -> bool:
        parameter = update.parameter
        scaled = replace(update, grad_scale=parameter, found_inf=parameter)  # any tensor will do
        return backends.select(parameter).unscales(scaled)

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or that of its counterpart in `torch.optim`.

        The state of a table with fewer rows is extended, as by `Head.resize_`.

        Raises:
            ValueError: the state is of another kind of optimizer. Nothing has changed.
        """

        def set_aside(_: object, given: dict[str, Any]) -> dict[str, Any]:
            # PyTorch would cast all state to its parameter's type, and round it.
            groups = [self._restored_group(group) for group in given["param_groups"]]
            for current, group in zip(self.param_groups, groups, strict=False):
                for name in self.defaults.keys() & current.keys():
                    group.setdefault(name, current[name])
                for parameter, key in zip(current["params"], group["params"], strict=False):
                    if saved := given["state"].get(key):
                        restored[parameter] = self._restored_state(saved, parameter, group)
            return {"state": {}, "param_groups": groups}

        def put_back(_: object) -> None:
            self.state.update(restored)
            self._find_idle_rows()

        restored: dict[Tensor, State] = {}
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(put_back, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _restored_group(self, saved: Group) -> Group:
        self._check_options(saved)
        is_alike = all((name in saved) == (name in self.defaults) for name in KIND_SETTINGS)
        if not is_alike:
            raise ValueError(
                f"{type(self).__name__} cannot load the state of another kind of optimizer, "
                f"whose settings are {', '.join(sorted(saved.keys() - {'params'}))}"
            )
        is_adagrad = "lr_decay" in saved
        if saved.get("weight_decay") and not saved.get("decoupled_weight_decay", not is_adagrad):
            raise ValueError(
                f"the saved optimizer adds its weight decay to the gradient, and that of "
                f"{type(self).__name__} is decoupled; set the saved 'weight_decay' to 0 to load it"
            )
        # Without PyTorch's own settings, a weight decay that is set later counts as decoupled.
        return {name: saved[name] for name in saved if name not in COUPLING_SETTINGS}

    def _restored_state(self, saved: dict[str, Any], parameter: Tensor, group: Group) -> State:
        if missing := {"step", *self._rule_keys} - saved.keys():
            raise ValueError(
                f"{type(self).__name__} cannot load the state of another kind of optimizer, which "
                f"has {', '.join(sorted(saved))} and lacks {', '.join(sorted(missing))}"
            )
        state = states.restored(saved, self._rule_keys, parameter, group, self._mark_type)
        if state[self._rule_keys[0]].shape[:1] < parameter.shape[:1] and fits_fewer_rows(
            state, parameter
        ):
            state |= resized_state(state, parameter, group)
        return state

    def _find_idle_rows(self) -> None:
        self._with_idle_rows = {
            table for table, state in self.state.items() if states.has_idle_rows(state)
        }

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            name: getattr(self, name) for name in ("_fused", "_stochastic_rounding")
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        _torch_hooks.install()
        super().__setstate__(pickled)
        for group in self.param_groups:
            for parameter in group["params"]:
                if saved := self.state.get(parameter):
                    self.state[parameter] = self._restored_state(saved, parameter, group)
        self._find_idle_rows()
