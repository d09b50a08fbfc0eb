"""What a changing catalogue adds to a head's state, and how training and loading respect it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fewmax._compat import own_buffers, own_parameters
from fewmax._core import growth
from fewmax._core.catalogue.retired import RETIRED, resized_flags, saved_flags
from fewmax._core.table_head import TableHead
from fewmax._core.tables import Table
from fewmax._peers import is_dtensor
from fewmax.optim.growth import padded
from fewmax.optim.retired import RetiredRows, watch
from fewmax.optim.state import float_type
from fewmax.samplers import Sampler
from fewmax.samplers.base import moved_flags
from fewmax.samplers.smaller import load_grown

FIXED_BIAS = "has_fixed_bias"  # a key that a state has only when it needs it
NEGLIGIBLE_BIAS = 1e-5
_retired_rows = WeakIdKeyDictionary()  # by a head's flags, which are replaced and never written to


class CatalogueState(TableHead):
    """A new sampler has a new Q. Where scores include log Q, the bias takes the difference."""

    @property
    def retired(self) -> Tensor:
        """Whether each class is retired: a copy, (V,)."""
        if self._retired is not None:
            return self._retired.clone()
        device = "cpu" if self.weight.is_meta else self.weight.device
        return torch.zeros(self.num_classes, dtype=torch.bool, device=device)

    def _set_retired(self, retired: Tensor | None, is_observed: bool = False) -> None:
        super()._set_retired(retired, is_observed)
        if retired is not None:
            watch(self, CatalogueState._retired_by_table)
            self._retired_by_table()  # now, so that no step has to synchronise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._retired is not None:
            watch(self, CatalogueState._retired_by_table)

    def _retired_by_table(self) -> dict[Tensor, RetiredRows]:
        """For the optimizers. The rows are found once for each set of flags."""
        weight: Any = own_parameters(self).get("weight")
        if self._retired is None or weight is None or weight.is_meta:
            return {}
        if len(weight) != self._num_rows():  # a tied layer's owner has resized it
            return {}
        local = weight.to_local() if is_dtensor(weight) else weight
        found = _retired_rows.get(self._retired)
        if found is None or (len(found.flags), found.flags.device) != (len(local), local.device):
            flags = self._retired.to(local.device)[self._classes_of(self.num_classes)]
            if is_dtensor(weight):
                from fewmax.distributed.fsdp import local_rows

                flags = local_rows(flags, weight)
            found = _retired_rows[self._retired] = RetiredRows(flags, flags.nonzero()[:, 0])
        return {table: found for table in (weight, self.bias) if table is not None}

    def _typical_rows(self, weight: Tensor, bias: Tensor | None, retired: Tensor | None) -> Tensor:
        """Of this process's rows of a table, for flags by class."""
        if retired is not None and not weight.is_meta:
            retired = retired[self._classes_of(len(retired)).to(retired.device)]
            retired = resized_flags(retired, len(weight))  # a tied layer may have grown it first
        return growth.typical_rows(weight, bias, retired)

    def _corrections(self, sampler: Sampler | None, retired: Tensor | None) -> Tensor | None:
        """What log Q adds to the score of each row. A retired class has that in its bias."""
        if sampler is None or not self.loss.omits_log_q or self.weight.is_meta:
            return None
        classes = self._classes_of(sampler.num_classes)
        corrections = self.loss.correction(sampler.log_q(classes))
        return corrections if retired is None else corrections.masked_fill(retired[classes], 0)

    def _shift_bias(self, shift: Tensor | None) -> None:
        """A head without a bias gets a fixed one, for as long as that is not zero."""
        if shift is not None:
            if self.bias is None:
                self._set_fixed_bias(True)
            assert self.bias is not None
            self.bias.add_(shift)
            is_zero = "bias" in own_buffers(self) and bool(self.bias.abs().max() < NEGLIGIBLE_BIAS)
            if self._holds_on_all_ranks(is_zero):
                self._set_fixed_bias(False)

    @torch.inference_mode(False)
    def _set_fixed_bias(self, is_needed: bool) -> None:
        """It is a buffer, so the head's parameters, and what optimizers saved, stay the same."""
        if is_needed and self.bias is None:
            own_parameters(self).pop("bias", None)
            zeros = self.weight.new_zeros(len(self.weight), dtype=float_type(self.weight))
            self.register_buffer("bias", zeros)
        elif not is_needed and own_buffers(self).pop("bias", None) is not None:
            self.register_parameter("bias", None)

    # A head whose rows are split across ranks overrides the next three.

    def _classes_of(self, num_classes: int) -> Tensor:
        return torch.arange(num_classes, device=self.weight.device)

    def _own_rows(self, saved: Tensor, name: str) -> Tensor:
        """This process's rows of the weight or bias in a state."""
        return saved

    def _holds_on_all_ranks(self, condition: bool) -> bool:
        return condition

    def _table(self) -> Table:
        table = super()._table()
        if self._retired is not None and self._retired.device != table.weight.device:
            self._retired = moved_flags(self._retired, lambda each: each.to(table.weight.device))
        return table

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        hidden, table = super()._training_inputs(hidden, target)
        return hidden, self._with_retired(table, target)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._retired is not None:
            state[prefix + RETIRED] = self.retired
        if "bias" in own_buffers(self):
            state[prefix + FIXED_BIAS] = torch.ones((), dtype=torch.bool, device="cpu")

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        self._load_options(state, prefix, metadata)
        retired, is_fixed = (state.pop(prefix + key, None) for key in (RETIRED, FIXED_BIAS))
        saved: Any = state.get(prefix + "weight", state.get(prefix + "bias"))
        shape = (self.num_classes, *self.weight.shape[1:] * (prefix + "weight" in state))
        size = len(saved) if growth.is_smaller(saved, shape) else self.num_classes
        is_whole = getattr(saved, "shape", None) == (size, *shape[1:])  # or PyTorch will say so
        retired = saved_flags(
            retired, prefix, size, None if self.weight.is_meta else self.weight.device
        )
        if is_whole:
            self._set_fixed_bias(is_fixed is not None)
        before = None
        if size < self.num_classes:
            before = self._load_smaller_sampler(state, prefix + "sampler.", size, retired, saved)
        if is_whole or retired is not None:
            self._set_retired(resized_flags(retired, self.num_classes))
        typical = self._load_tables(state, prefix, metadata, size, retired)
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if before is not None:
            with torch.no_grad():
                corrections = (
                    self._corrections(*before),
                    self._corrections(self.sampler, self._retired),
                )
                self._shift_bias(bias_shift(*corrections, typical))

    def _load_tables(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        size: int,
        retired: Tensor | None,
    ) -> Tensor | None:
        """Leave this process's rows in `state`, grown. Returns those that new ones resemble."""
        tables = {prefix + name: getattr(self, name) for name in ("weight", "bias")}
        tables = {key: own for key, own in tables.items() if own is not None and key in state}
        for key in tables:
            state[key] = self._own_rows(state[key], key)
        smaller = [key for key, own in tables.items() if growth.is_smaller(state[key], own.shape)]
        if size == self.num_classes or not smaller:
            return None
        first = state[smaller[0]]
        typical = self._typical_rows(first, state.get(prefix + "bias"), retired)
        for key in smaller:
            if len(saved := state[key]) == len(first):  # or PyTorch will name the mismatch
                state[key] = growth.loaded_into(tables[key], saved, typical, self.cosine, metadata)
        return typical

    def _load_smaller_sampler(
        self, state: dict[str, Any], prefix: str, size: int, retired: Tensor | None, table: Tensor
    ) -> tuple[Sampler, Tensor | None] | None:
        """Load it now, grown. Returns the saved one if the scores depend on its Q."""
        device = table.device if self.weight.is_meta else self.weight.device
        smaller = load_grown(self.sampler, state, prefix, size, device, self.weight.is_meta)
        if smaller is None or not self.loss.omits_log_q:
            return None
        smaller.observe_retired(retired)
        return smaller, retired


def bias_shift(
    before: Tensor | None, after: Tensor | None, typical: Tensor | None = None
) -> Tensor | None:
    """What a bias must gain to keep the scores.

    The biases of new rows were initialised assuming the mean log Q of the `typical` rows.
    """
    if before is None or after is None:
        return None
    start = 0 if typical is None else before[typical[typical < len(before)]].mean()
    return (padded(before, len(after), start) - after).nan_to_num(0, 0, 0)
