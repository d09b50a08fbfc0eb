"""A fixed sampler's state of versions 1 to 3, which holds its log Q and not its settings.

Q sums to 1 over each stratum, so cutting Q itself into strata finds the saved ones again.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._errors import UnusableState

KEYS = {"class_log_q": "settings", "class_log_prior": "frequencies"}  # with those in their place
# Version 1 also has the alias tables.
TABLES = ("slot_classes", "slot_thresholds", "stratum_bounds", "class_strata")
# Relative errors in a sum of Q: after rounding log Q to float32, and the most that is repaired.
FLOAT32_ERROR, MAX_ERROR = 4e-6, 0.25
PIECE = 1 << 20  # classes at a time, to keep temporaries small

Array = NDArray[Any]
# From weights, a ranking and a count: the classes in order, and each stratum's start and mass.
Stratify = Callable[[Array, Array, int], tuple[Array, Array, Array]]


@dataclass(frozen=True, kw_only=True)
class OldState:
    log_q: Tensor
    log_prior: Tensor

    @classmethod
    def pop(cls, state: dict[str, Any], prefix: str) -> Self | None:
        """Take an old state's keys out of `state`, if it has them."""
        for name in TABLES:
            state.pop(prefix + name, None)
        if not all(prefix + name in state for name in KEYS):
            return None
        saved = (state.pop(prefix + name).detach() for name in KEYS)
        log_q, log_prior = (tensor.to("cpu", torch.float32, copy=True) for tensor in saved)
        return cls(log_q=log_q, log_prior=log_prior)

    def write(self, state: dict[str, Any], prefix: str) -> None:
        for name, tensor in zip(KEYS, (self.log_q, self.log_prior), strict=True):
            state[prefix + name] = tensor.clone()  # others may write to a state in place

    def num_samples(self) -> float:
        return _sum_of_exps(self.log_q)

    def is_rounded(self) -> bool:
        """Whether it has been cast to 16 bits or averaged since it was saved."""
        k, pieces = self.num_samples(), self.log_q.split(PIECE) + self.log_prior.split(PIECE)
        return not math.isclose(k, round(k), rel_tol=FLOAT32_ERROR) or any(
            all(piece.equal(piece.to(half).float()) for piece in pieces)
            for half in (torch.float16, torch.bfloat16)
        )

    def check(self, num_classes: int, num_samples: int) -> None:
        if not self.log_q.shape == self.log_prior.shape == (num_classes,):
            raise UnusableState(
                f"size mismatch: the saved sampler has {self.log_q.numel()} classes, and this one "
                f"{num_classes}"
            )
        k, total = self.num_samples(), _sum_of_exps(self.log_prior)
        if not (self.log_q.isfinite().all() and k < math.inf and abs(total - 1) < MAX_ERROR):
            raise UnusableState("the saved sampler's probabilities are damaged")
        tolerance = MAX_ERROR if self.is_rounded() else FLOAT32_ERROR
        if not math.isclose(k, num_samples, rel_tol=tolerance):
            raise UnusableState(
                f"the saved sampler draws {k:.0f} candidates, and this one {num_samples}"
            )

    def describes(self, log_q: Tensor, log_prior: Tensor) -> bool:
        """Whether it differs from these tables by no more than its rounding."""
        error = 2**-7 if self.is_rounded() else 1e-6
        saved = self.log_q.split(PIECE) + self.log_prior.split(PIECE)
        pairs = zip(saved, log_q.split(PIECE) + log_prior.split(PIECE), strict=True)
        return all(old.allclose(new, error, min(error, 1e-4)) for old, new in pairs)

    def normalized_prior(self) -> Tensor:
        if self.is_rounded():
            return self.log_prior.double().log_softmax(0).float()
        return self.log_prior

    def strata(self, stratify: Stratify, count: int, power: float) -> tuple[Array, Array, Array]:
        """Q as weights, the classes in the saved sampler's order, and where its strata start."""
        weights = self.log_q.double().exp_().clamp_(min=torch.finfo(torch.float64).tiny).numpy()
        is_rounded, share, fits = self.is_rounded(), count / self.num_samples(), []
        for ranking in _rankings(self.log_prior.numpy(), power):
            order, bounds, masses = stratify(weights, ranking, count)
            fits.append((np.abs(masses * share - 1).max(), order, bounds))
            if fits[-1][0] < FLOAT32_ERROR or is_rounded:
                break
        error, order, bounds = min(fits, key=lambda fit: fit[0])
        if error > 1e-3 and not is_rounded:
            raise UnusableState("the saved sampler's draws are not stratified, and this one's are")
        return weights, order, bounds


def _rankings(log_prior: Array, power: float) -> Iterable[Array]:
    """How the saved sampler may have ranked its classes, the likeliest way first."""
    ways = [log_prior, np.broadcast_to(0.0, log_prior.shape)]  # the second is that of power=0
    yield from ways if power else reversed(ways)
    yield -np.argsort(np.argsort(-log_prior, kind="stable"))  # ties by id, as in lm format 1


def _sum_of_exps(logs: Tensor) -> float:
    return sum(float(piece.double().exp().sum()) for piece in logs.split(PIECE))


def current_keys(keys: Iterable[str]) -> set[str]:
    """The keys of a state, with today's name in place of each old one."""
    parts = (key.rpartition(".") for key in keys)
    return {path + dot + KEYS.get(name, name) for path, dot, name in parts}


def pop_from_pickle(attributes: dict[str, Any]) -> OldState | None:
    """Take the state out of a pickle's attributes, if it is of versions 1 to 3."""
    old = OldState.pop(attributes["_buffers"], "")
    if old is not None:
        for name in ("_log_q", "_log_prior", "_live_log_q"):
            attributes.pop(name, None)
        attributes["_most_samples"] = attributes.get("_most_samples") or attributes["num_samples"]
    return old


def fit_keys(state: dict[str, Tensor], saved: dict[str, Tensor], prefix: str) -> None:
    """For a loader that fills `state`: give a fixed sampler the keys that `saved` has of it."""
    if any(prefix + name in keys for name in KEYS for keys in (state, saved)):
        for key in (prefix + name for name in (*KEYS, *KEYS.values(), *TABLES)):
            state.pop(key, None)
            if key in saved:
                state[key] = torch.empty_like(saved[key], device="cpu")
