"""Draws from a fixed distribution, stratified or independent, at a cost that ignores V."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._checks import as_ids, can_read, check_choice
from fewmax._kernels import backends
from fewmax._kernels.cpu.alias import build_alias_tables, split_into_strata
from fewmax.candidates import Candidates
from fewmax.samplers.base import (
    Sampler,
    check_fits_int32,
    checked_ids,
    count_examples,
    random_integers,
)

DRAWS = ("stratified", "independent")


class TableSampler(Sampler):
    """One alias table for each stratum. Independent draws are k draws from a single stratum.

    A draw picks one of its stratum's slots uniformly, then one of the slot's two classes by a
    biased coin. Both use integers, so no class is lost to rounding at any V.
    """

    _power = 1.0
    slot_classes: Tensor  # (V, 2): a slot's own class, and its alias
    slot_thresholds: Tensor  # (V,): the coin picks the slot's own class below this
    stratum_bounds: Tensor  # (strata + 1,): where each stratum's slots start
    class_strata: Tensor  # (V,)
    class_log_q: Tensor  # (V,)
    class_log_prior: Tensor  # (V,)

    def __init__(self, num_classes: int, num_samples: int, draw: str, per_example: bool) -> None:
        super().__init__(num_classes, num_samples)
        check_choice("draw", draw, DRAWS)
        check_fits_int32(num_classes)
        self.draw = draw
        self.per_example = per_example
        if draw == "stratified":
            self.num_samples = min(self.num_samples, self.num_classes)

    def _build_tables(self, frequencies: NDArray[np.float64]) -> None:
        """Set the noise to `frequencies ** power`, and the prior to `frequencies`."""
        frequencies = frequencies / frequencies.max()
        weights = np.maximum(frequencies**self._power, np.finfo(np.float64).tiny)
        # Sampled softmax never sets two classes of one stratum against each other. Neighbouring
        # ids are often close rivals, so ties are broken by a fixed shuffle and not by id.
        shuffled = np.random.RandomState(0).permutation(self.num_classes).astype(np.int32)
        order = shuffled[np.argsort(-weights[shuffled], kind="stable")]
        ranked = weights[order]
        num_strata = self.num_samples if self.draw == "stratified" else 1
        bounds = split_into_strata(ranked, num_strata)
        thresholds, aliases = build_alias_tables(ranked, bounds)

        strata = np.empty(self.num_classes, np.int32)
        strata[order] = np.repeat(np.arange(num_strata, dtype=np.int32), np.diff(bounds))
        masses = np.add.reduceat(ranked, bounds[:-1])
        log_q = np.log(weights / masses[strata]) + math.log(self.num_samples / num_strata)
        tables = {
            "slot_classes": np.stack([order, order[aliases]], 1),
            "slot_thresholds": thresholds,
            "stratum_bounds": bounds,
            "class_strata": strata,
            "class_log_q": log_q.astype(np.float32),
            "class_log_prior": np.log(frequencies / frequencies.sum()).astype(np.float32),
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table))

    def forward(
        self,
        target: Tensor,
        *,
        hidden: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        target = as_ids("target", target)
        k = self.num_samples
        shape = (count_examples(target, hidden), k) if self.per_example else (k,)
        random = random_integers((2, *shape), self.class_log_q.device, generator)
        if backends.serves_draw(random, target, self.draw == "stratified"):
            slot_tables = (self.slot_classes, self.slot_thresholds, self.stratum_bounds)
            tables = (*slot_tables, self.class_log_q, self.class_strata)
            return backends.gpu_draw(random, target, tables, self.draw == "stratified")
        # What follows reads the same for tensors and for arrays, whose calls cost far less.
        view: Callable[[Tensor], Any] = Tensor.numpy if can_read(random) else Tensor.detach
        (picks, coins), bounds = view(random), view(self.stratum_bounds)
        # No stratum is empty, but torch.compile pads its vectors with zeros and divides by them.
        slots = bounds[:-1] + picks % (bounds[1:] - bounds[:-1]).clip(1)
        takes_alias = coins >= view(self.slot_thresholds).take(slots)
        ids = view(self.slot_classes).take(2 * slots + takes_alias)
        # Padding gets some class's Q. The loss knows `ignore_index`, and rejects bad targets.
        known = view(target).clip(0, self.num_classes - 1)
        log_q, strata = view(self.class_log_q), view(self.class_strata)
        return Candidates(
            torch.as_tensor(ids, dtype=torch.long),
            torch.as_tensor(log_q[ids]),
            torch.as_tensor(log_q[known]),
            torch.as_tensor(strata[known], dtype=torch.long) if self.draw == "stratified" else None,
        )

    def log_q(self, ids: Tensor) -> Tensor:
        return self.class_log_q.take(checked_ids(ids, self.num_classes))

    def log_prior(self) -> Tensor:
        return self.class_log_prior

    def _resized(self, num_samples: int) -> Sampler:
        resized = copy.deepcopy(self)
        limit = self.num_classes if self.draw == "stratified" else num_samples
        resized.num_samples = min(num_samples, limit)
        resized._build_tables(self.class_log_prior.cpu().double().exp().numpy())
        return resized.to(self._device())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Independent draws have tables of one shape for every k, and Q sums to the k of its own.
        saved = state.get(prefix + "class_log_q")
        if saved is not None and not saved.is_meta:
            k = float(saved.cpu().double().exp().sum())
            if not math.isclose(k, self.num_samples, rel_tol=1e-4):
                raise RuntimeError(
                    f"the saved sampler draws {k:.0f} candidates, and this one {self.num_samples}; "
                    f"to change k, leave out the '{prefix}*' keys and pass strict=False"
                )
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, draw={self.draw!r}, per_example={self.per_example}"
