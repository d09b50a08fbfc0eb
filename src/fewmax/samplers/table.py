"""Alias sampling from a fixed distribution, stratified or independent, in O(k) time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._checks import as_ids, check_choice
from fewmax._kernels import backends
from fewmax._kernels.reference.backend import AliasTables
from fewmax.candidates import Candidates
from fewmax.samplers.base import Sampler, checked_ids, count_examples, lookup, random_integers
from fewmax.samplers.stored import HALF_ROUNDING, StoredSampler, UnusableState, as_num_classes
from fewmax.samplers.strata import PIECE, Doubles, alias_tables, by_falling, stratify

DRAWS = ("stratified", "independent")
ALIAS_TABLES = ("slot_classes", "slot_thresholds", "stratum_bounds", "class_strata")
# Relative errors in a sum of Q: after rounding log Q to float32, and the most that is repaired.
FLOAT32_ERROR, MAX_ERROR = 4e-6, 0.25
TINY = np.finfo(np.float64).tiny


def is_obsolete(key: str) -> bool:
    """Whether a state's key names a table that is now derived, and that loading skips."""
    return key.rpartition(".")[2] in ALIAS_TABLES


class TableSampler(StoredSampler):
    """One alias table for each stratum. Independent draws are k draws from a single stratum.

    A draw picks one of its stratum's slots uniformly, then one of the slot's two classes by a
    biased coin. Both use integers, so no class is lost to rounding at any V.

    While classes are retired the slots hold only the live ones, and the buffers still describe all.
    """

    _power = 1.0
    _TABLES = (*ALIAS_TABLES, "_log_q", "_log_prior", "_live_log_q")
    _STORED = ("class_log_q", "class_log_prior")
    slot_classes: Tensor  # (V, 2): a slot's own class, and its alias. See `AliasTables`
    slot_thresholds: Tensor  # (V,): the coin picks the slot's own class below this
    stratum_bounds: Tensor  # (strata + 1,): where each stratum's slots start
    class_strata: Tensor  # (V,)
    _log_q: Tensor  # (V,), stored as the buffer `class_log_q`
    _log_prior = torch.zeros(1, device="cpu")  # (V,) once built, stored as `class_log_prior`
    _live_log_q: Tensor | None = None  # (V,): that of the draws, while classes are retired
    _most_samples = 0  # the k that was asked for, which may exceed the classes

    def __init__(self, num_classes: int, num_samples: int, draw: str, per_example: bool) -> None:
        super().__init__(as_num_classes(num_classes), num_samples)
        check_choice("draw", draw, DRAWS)
        self.draw = draw
        self.per_example = per_example
        self._most_samples = self.num_samples

    def _build_tables(self, frequencies: Doubles) -> None:
        """Set the noise to `frequencies ** power`, and the prior to them. They are overwritten."""
        if self.draw == "stratified":
            self.num_samples = min(self._most_samples or self.num_samples, self.num_classes)
        frequencies /= frequencies.max()
        total, log_prior = frequencies.sum(), np.empty(len(frequencies), np.float32)
        for start in range(0, len(frequencies), PIECE):
            log_prior[start : start + PIECE] = np.log(frequencies[start : start + PIECE] / total)
        self._set_prior(torch.from_numpy(log_prior))
        del log_prior
        self._log_q, self._live_log_q = self._set_noise(frequencies), None

    def _set_prior(self, log_prior: Tensor) -> None:
        is_flat = bool(log_prior.min() == log_prior.max())
        self._log_prior = log_prior[:1].clone().expand_as(log_prior) if is_flat else log_prior

    def _set_noise(self, frequencies: Doubles, retired: NDArray[np.bool_] | None = None) -> Tensor:
        """Set the slots, and return log Q. `frequencies` are overwritten."""
        frequencies **= self._power
        weights = np.maximum(frequencies, TINY, out=frequencies)
        order = by_falling(weights, retired)
        count = min(self.num_samples, len(order)) if self.draw == "stratified" else 1
        return self._set_slots(weights, order, stratify(weights, order, count)[0])

    def _set_slots(self, weights: Doubles, order: NDArray[Any], bounds: NDArray[Any]) -> Tensor:
        k = len(bounds) - 1 if self.draw == "stratified" else self.num_samples
        tables = alias_tables(weights, order, bounds, k)
        for name in ALIAS_TABLES:
            setattr(self, name, getattr(tables, name))
        return tables.class_log_q

    def _frequencies(self) -> Doubles:
        """The prior, in which new classes are as frequent as the rarest old one."""
        prior = _exp(self._log_prior[: self.num_classes])
        return np.pad(prior, (0, self.num_classes - len(prior)), "minimum")

    def _rebuild(self) -> None:
        self._build_tables(self._frequencies())
        self._leave_out_retired()

    def _leave_out_retired(self) -> None:
        if self._retired is not None:
            self._live_log_q = self._set_noise(_exp(self._log_prior), self._retired.cpu().numpy())
        elif self._live_log_q is not None:
            self._restore_own()

    def _restore_own(self) -> None:
        try:
            self._restore(self._log_q, self._log_prior, is_exact=True)
        except UnusableState:  # the strata of an averaged state cannot always be found again
            self._build_tables(self._frequencies())

    def with_num_samples(self, num_samples: int) -> Sampler | None:
        return self._copy_with(num_samples=num_samples, _most_samples=num_samples)

    def _stored(self) -> tuple[Tensor, ...]:
        return self._log_q, self._log_prior

    def _derive(self, *buffers: Tensor) -> None:
        log_q, log_prior = (buffer.cpu() for buffer in buffers)
        is_exact = self._check_sums(log_q, log_prior)
        # A rounded copy of these tables adds nothing to them.
        if is_exact or not all(map(_is_near, buffers, self._stored())):
            try:
                self._restore(log_q, log_prior, is_exact)
            except UnusableState:
                self._restore_own()
                raise
            finally:
                self._leave_out_retired()
        self._write_buffers(buffers[0].device)

    def _check_sums(self, *buffers: Tensor) -> bool:
        """Raise unless Q sums to about k. Returns whether the state is as a sampler saved it."""
        log_q, log_prior = (buffer.split(PIECE) for buffer in buffers)
        k, total = (sum(float(_exp(piece).sum()) for piece in each) for each in (log_q, log_prior))
        is_finite = all(piece.isfinite().all() for piece in log_q)
        if not (is_finite and k < math.inf and abs(total - 1) < MAX_ERROR):
            raise UnusableState("the saved sampler's probabilities are damaged")
        is_rounded = any(
            all(piece.double().equal(piece.to(half).double()) for piece in log_q + log_prior)
            for half in (torch.float16, torch.bfloat16)
        )
        is_exact = not is_rounded and math.isclose(k, round(k), rel_tol=FLOAT32_ERROR)
        tolerance = FLOAT32_ERROR if is_exact else MAX_ERROR
        if not math.isclose(k, self.num_samples, rel_tol=tolerance):
            raise UnusableState(
                f"the saved sampler draws {k:.0f} candidates, and this one {self.num_samples}"
            )
        return is_exact

    def _restore(self, log_q: Tensor, log_prior: Tensor, is_exact: bool) -> None:
        """Q sums to 1 over each stratum, so to stratify Q itself finds the saved strata again."""
        vars(self).update(dict.fromkeys(ALIAS_TABLES))  # the sort needs their memory
        weights, count = _exp(log_q), self.num_samples if self.draw == "stratified" else 1
        np.maximum(weights, TINY, out=weights)
        fits = []
        for ranking in self._rankings(log_prior.float().numpy()):
            order = by_falling(ranking)
            bounds, masses = stratify(weights, order, count)
            fits.append((np.abs(masses * count / self.num_samples - 1).max(), order, bounds))
            if fits[-1][0] < FLOAT32_ERROR or not is_exact:
                break
        error, order, bounds = min(fits, key=lambda fit: fit[0])
        if is_exact and error > 1e-3:
            raise UnusableState("the saved sampler's draws are not stratified, and this one's are")
        self._log_q, self._live_log_q = self._set_slots(weights, order, bounds), None
        del weights, order, fits
        if error < FLOAT32_ERROR:
            self._log_q.copy_(log_q)
        log_prior = log_prior if is_exact else log_prior.double().log_softmax(0)
        self._set_prior(log_prior.to(torch.float32, copy=True))

    def _rankings(self, log_prior: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """How the saved sampler may have ranked its classes, the likeliest way first."""
        ways = [log_prior, np.broadcast_to(0.0, log_prior.shape)]  # the second is that of power=0
        yield from ways if self._power else reversed(ways)
        yield -np.argsort(np.argsort(-log_prior, kind="stable"))  # ties by id, as in lm format 1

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
        random = random_integers((2, *shape), self._log_q.device, generator)
        slots = (self.slot_classes, self.slot_thresholds, self.stratum_bounds)
        tables = AliasTables(*slots, self._drawn_log_q(), self.class_strata)
        return backends.select(random).draw(random, target, tables, self.draw == "stratified")

    def log_q(self, ids: Tensor) -> Tensor:
        self._refresh()
        return lookup(self._drawn_log_q(), checked_ids(ids, self.num_classes))

    def _drawn_log_q(self) -> Tensor:
        return self._log_q if self._live_log_q is None else self._live_log_q

    def log_prior(self) -> Tensor:
        self._refresh()
        return self._log_prior

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, draw={self.draw!r}, per_example={self.per_example}"


def _exp(logs: Tensor) -> Doubles:
    return logs.to("cpu", torch.float64, copy=True).exp_().numpy()


def _is_near(buffer: Tensor, own: Tensor) -> bool:
    pairs = zip(buffer.split(PIECE), own.split(PIECE), strict=True)
    return all(theirs.float().allclose(ours, HALF_ROUNDING, 1e-4) for theirs, ours in pairs)


class FormulaSampler(TableSampler):
    """Takes no counts: `_frequencies` gives the distribution."""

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
