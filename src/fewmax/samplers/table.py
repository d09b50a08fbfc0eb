"""Alias sampling from a fixed distribution, stratified or independent, in O(k) time."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._checks import as_ids, check_choice
from fewmax._errors import UnusableState
from fewmax._kernels import backends
from fewmax._kernels.reference.backend import AliasTables
from fewmax._legacy.samplers import OldState, pop_from_pickle
from fewmax.candidates import Candidates
from fewmax.samplers.base import Sampler, checked_ids, count_examples, lookup, random_integers
from fewmax.samplers.stored import HALF_ROUNDING, StoredSampler, as_num_classes
from fewmax.samplers.strata import PIECE, Doubles, alias_tables, stratify

DRAWS = ("stratified", "independent")
LARGEST_EXPONENT = 15  # frequencies stay below 2 to this power, so that float16 can hold them


class TableSampler(StoredSampler):
    """One alias table for each stratum. Independent draws are k draws from a single stratum.

    A draw picks one of its stratum's slots uniformly, then one of the slot's two classes by a
    biased coin. Both use integers, so no class is lost to rounding at any V.

    The state is `frequencies`, (V,), and `settings`: k, the power, and 1 if draws are stratified.
    The tables are a function of that state and of the retired classes.
    """

    _TABLES = (*AliasTables._fields, "class_log_prior", "_frequencies")
    _STORED = ("frequencies", "settings")
    slot_classes: Tensor  # (V, 2): a slot's own class, and its alias. See `AliasTables`
    slot_thresholds: Tensor  # (V,): the coin picks the slot's own class below this
    stratum_bounds: Tensor  # (strata + 1,): where each stratum's slots start
    class_log_q: Tensor  # (V,)
    class_strata: Tensor  # (V,)
    class_log_prior: Tensor  # (V,)
    _frequencies = torch.ones(1, device="cpu")  # (V,) once built
    _power = 1.0
    _old_state: OldState | None = None  # a loaded one whose Q the frequencies cannot give

    def __init__(self, num_classes: int, num_samples: int, draw: str, per_example: bool) -> None:
        super().__init__(as_num_classes(num_classes), num_samples)
        check_choice("draw", draw, DRAWS)
        self.draw = draw
        self.per_example = per_example
        self._most_samples = self.num_samples  # a stratified draw has at most V

    def forward(
        self,
        target: Tensor,
        *,
        hidden: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        target = as_ids("target", target)
        self._refresh()
        k = self.stratum_bounds.shape[0] - 1 if self.draw == "stratified" else self.num_samples
        shape = (count_examples(target, hidden), k) if self.per_example else (k,)
        random = random_integers((2, *shape), self.class_log_q.device, generator)
        tables = AliasTables(
            slot_classes=self.slot_classes,
            slot_thresholds=self.slot_thresholds,
            stratum_bounds=self.stratum_bounds,
            class_log_q=self.class_log_q,
            class_strata=self.class_strata,
        )
        return backends.select(random).draw(random, target, tables, self.draw == "stratified")

    def log_q(self, ids: Tensor) -> Tensor:
        self._refresh()
        return lookup(self.class_log_q, checked_ids(ids, self.num_classes))

    def log_prior(self) -> Tensor:
        self._refresh()
        return self.class_log_prior

    def with_num_samples(self, num_samples: int) -> Sampler | None:
        return self._copy_with(num_samples=num_samples, _most_samples=num_samples)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, draw={self.draw!r}, per_example={self.per_example}"

    def _counts(self) -> NDArray[np.floating]:
        """For `num_classes` classes. A new class is as frequent as the rarest old one."""
        old = self._frequencies[: self.num_classes].numpy()
        return np.pad(old, (0, self.num_classes - len(old)), "minimum")

    def _set_state(self, counts: NDArray[np.floating], power: float) -> None:
        """Round both as a `state_dict` holds them, so that loading it gives the same tables."""
        exponent = LARGEST_EXPONENT - math.frexp(counts.max())[1]  # a power of 2 loses no bits
        frequencies = np.ldexp(counts, exponent, out=np.empty(len(counts), np.float32))
        if not frequencies.all():  # a cast may leave zeros
            smallest = frequencies[frequencies > 0].min()
            frequencies[frequencies == 0] = max(smallest / 2, np.finfo(np.float32).tiny)
        self._frequencies = _compact(torch.from_numpy(frequencies))
        self._power, self._old_state = float(str(np.float32(power))), None

    def _rebuild(self) -> None:
        self._set_state(self._counts(), self._power)
        self._build_tables()

    def _leave_out_retired(self) -> None:
        self._build_tables()

    def _build_tables(self) -> None:
        if self.draw == "stratified":
            self.num_samples = min(self._most_samples, self.num_classes)
        vars(self).update(dict.fromkeys([*AliasTables._fields, "class_log_prior"]))  # to free them
        if self._retired is None:
            vars(self).update(self._tables_of_all_classes()._asdict())
        self.class_log_prior = _compact(self._derived_log_prior())
        if self._retired is not None:  # states of version 3 rely on the prior's rounding here
            weights = self.class_log_prior.double().exp_().numpy()
            vars(self).update(self._tables(weights, self._retired.cpu().numpy())._asdict())

    def _tables_of_all_classes(self) -> AliasTables:
        if self._old_state is not None:
            return self._tables_of_old(self._old_state)
        return self._tables(self._frequencies.double().div_(self._frequencies.max()).numpy(), None)

    def _tables(self, weights: Doubles, retired: NDArray[np.bool_] | None) -> AliasTables:
        """`weights` are overwritten."""
        weights **= self._power
        np.maximum(weights, np.finfo(np.float64).tiny, out=weights)
        order, bounds, _ = stratify(weights, weights, self._num_strata(), retired)
        k = len(bounds) - 1 if self.draw == "stratified" else self.num_samples
        return alias_tables(weights, order, bounds, k)

    def _num_strata(self) -> int:
        return self.num_samples if self.draw == "stratified" else 1

    def _derived_log_prior(self) -> Tensor:
        if self._old_state is not None:
            return self._old_state.normalized_prior()
        frequencies = self._frequencies.numpy()
        total, log_prior = frequencies.sum(dtype=np.float64), np.empty(len(frequencies), np.float32)
        for start in range(0, len(frequencies), PIECE):
            piece = frequencies[start : start + PIECE].astype(np.float64)
            log_prior[start : start + PIECE] = np.log(piece / total)
        return torch.from_numpy(log_prior)

    def _stored(self) -> tuple[Tensor, ...]:
        settings = [self.num_samples, self._power, self.draw == "stratified"]
        return self._frequencies, self._frequencies.new_tensor(settings)

    def _derive(self, *buffers: Tensor, is_exact: bool) -> None:
        frequencies, settings = (buffer.float().cpu() for buffer in buffers)
        k, power, is_stratified = settings.tolist()
        is_valid = 0 <= frequencies.min() <= frequencies.max() < math.inf and frequencies.any()
        if not (is_valid and k > 0 and 0 <= power < math.inf):
            raise UnusableState("the saved sampler's counts are damaged")
        tolerance = 0 if is_exact and k.is_integer() else HALF_ROUNDING
        if k < math.inf and not math.isclose(k, np.float32(self.num_samples), rel_tol=tolerance):
            raise UnusableState(
                f"the saved sampler draws {k:.0f} candidates, and this one {self.num_samples}"
            )
        if (is_stratified > 0.5) != (self.draw == "stratified"):
            saved = "stratified" if is_stratified > 0.5 else "not stratified"
            raise UnusableState(f"the saved sampler's draws are {saved}, unlike this one's")
        # A rounded copy of this sampler's own state adds nothing to it.
        pairs = zip(frequencies.split(PIECE), self._frequencies.cpu().split(PIECE), strict=True)
        is_near = all(saved.allclose(own, HALF_ROUNDING, 2**-24) for saved, own in pairs)
        if is_exact or not (is_near and math.isclose(power, self._power, rel_tol=HALF_ROUNDING)):
            self._set_state(frequencies.numpy(), power)
            self._build_tables()
        self._write_buffers(buffers[0].device)

    # A state of versions 1 to 3 holds Q itself. It is kept, unless this sampler's counts give it.

    def _take_old(self, old: OldState) -> None:
        log_q = self.class_log_q
        if self._retired is not None:
            log_q = self._tables_of_all_classes().class_log_q
        if not old.describes(log_q, self.class_log_prior):
            self._tables_of_old(old)  # it raises, if it must, before anything has changed
            self._follow_old(old)

    def _follow_old(self, old: OldState) -> None:
        self._set_state(old.log_prior.double().exp_().numpy(), self._power)
        self._old_state = old
        self._build_tables()

    def _tables_of_old(self, old: OldState) -> AliasTables:
        strata = old.strata(stratify, self._num_strata(), self._power)
        tables = alias_tables(*strata, self.num_samples)
        is_same = tables.class_log_q.allclose(old.log_q, 0, 1e-5)
        return tables._replace(class_log_q=old.log_q) if is_same else tables

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._old_state is not None:
            self._old_state.write(state, prefix)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        old, is_current = OldState.pop(state, prefix), prefix + "frequencies" in state
        if old is not None:
            old.check(self.num_classes, self.num_samples)
        if old is not None and not is_current:
            with self._changing_tables():
                self._take_old(old)
            state.update({prefix + name: self.get_buffer(name) for name in self._STORED})
        super()._load_from_state_dict(state, prefix, *args)
        if is_current and old is not self._old_state:
            with self._changing_tables():
                self._old_state = old
                self._build_tables()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names no private class."""
        return super().__getstate__() | {"_old_state": self._old_state and vars(self._old_state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = next(iter(state["_buffers"].values())).device
        if (old := pop_from_pickle(state)) is not None:
            vars(self).update(state)
            self._follow_old(old)
            self._write_buffers(device)
            state = self.__getstate__()
        fields = state["_old_state"]
        super().__setstate__(state | {"_old_state": fields and OldState(**fields)})


def _compact(values: Tensor) -> Tensor:
    """Equal values, as in `Uniform`, are kept once."""
    return values[:1].clone().expand_as(values) if values.min() == values.max() else values


def saved_num_samples(state: dict[str, Any], prefix: str) -> float | None:
    """The k of a fixed sampler's state, or None if `state` has no such sampler."""
    if prefix + "settings" in state:
        return float(state[prefix + "settings"][0])
    old = OldState.pop(dict(state), prefix)
    return None if old is None else old.num_samples()


class FormulaSampler(TableSampler):
    """Takes no counts: `_counts` gives the distribution."""

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        *,
        draw: str = "stratified",
        per_example: bool = False,
    ) -> None:
        super().__init__(num_classes, num_samples, draw, per_example)
        self._rebuild()
        self._write_buffers()
