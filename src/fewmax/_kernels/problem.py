"""The records that describe a sampled loss to every back end."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fewmax._kernels.formula import Formula
from fewmax._kernels.reference.scores import ScoreTransform, widen
from fewmax.candidates import Candidates

if TYPE_CHECKING:
    from fewmax.losses import SampledLoss


@dataclass(kw_only=True, eq=False)
class OwnCandidates:
    """A few extra candidates for each example, beside the sampler's draw."""

    ids: Tensor  # (N, m)
    log_q: Tensor  # (N, m)
    removed: Tensor  # (N, m) booleans
    replaces: Tensor  # for each target, the column that it replaces, or −1 if it is in the draw


@dataclass(kw_only=True, eq=False)
class KeptDraw:
    """A draw that cannot be repeated, kept for the second run of a checkpointed function."""

    seed: Tensor
    target: Tensor
    candidates: Candidates
    own: OwnCandidates | None


@dataclass(kw_only=True, eq=False)
class Factors:
    """All that the scores depend on."""

    hidden: Tensor  # (N, d)
    weight: Tensor  # (rows, d)
    bias: Tensor | None = None
    sparse: bool = False  # whether `weight` and `bias` get row-sparse gradients
    transform: ScoreTransform | None = None


@dataclass(kw_only=True, eq=False)
class Problem(Factors):
    """A sampled loss on a flat batch.

    Shapes and devices have been checked. Each back end checks the range of the ids itself.
    """

    target: Tensor  # (N,). `_core/loss/target_lists.py` turns (N, T) into such problems
    candidates: Candidates  # flat, with `include` and `exclude` already applied
    loss: "SampledLoss"
    formula: Formula | None  # the same loss for the kernels, if it is built in
    ignore_index: int
    reduction: str
    log_z: Tensor | None = None  # (N,), subtracted from an example's scores
    target_weights: Tensor | None = None  # (N, T), for a weighted mean over a list's targets
    classes: Tensor | None = None  # each row's class, where `weight` holds only some classes
    label_smoothing: float = 0.0
    num_classes: int = 0  # V, which smoothing spreads its weight over
    # The rest is for `_core/loss/`, which has dealt with it before a back end sees the problem.
    own: OwnCandidates | None = None
    is_screened: bool = False  # the candidates come from screening, and not from a plain draw
    num_uniform: int = 0  # the last targets of each list are uniform classes, for label smoothing
    kept: KeptDraw | None = None
    damps_missed: bool = False  # see `damped` in `_core/loss/own_candidates.py`

    @property
    def has_margin(self) -> bool:
        return self.transform is not None and self.transform.has_margin

    @property
    def is_plain_loss(self) -> bool:
        """Whether the loss is its formula alone, on the scores that `paired_scores` gives."""
        return self.label_smoothing == 0 and not self.has_margin

    def smoothing_shares(self, log_q: Tensor) -> Tensor:
        """Each candidate's weight as a target. A class is drawn Q times, so gets ε / V in all."""
        return self.label_smoothing * (-math.log(self.num_classes) - widen(log_q)).exp()

    def target_factors(self) -> Tensor | None:
        """The weight of each target's term in a built-in loss, or None if all are 1."""
        log_q = self.candidates.target_log_q
        if self.label_smoothing > 0:
            return torch.full_like(log_q, 1 - self.label_smoothing, dtype=torch.float32)
        return None if self.formula is None else self.formula.target_weights(log_q)

    def evaluate(
        self, target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
    ) -> Tensor:
        """Call the loss module on these scores. It sees classes, and not row numbers."""
        if self.classes is not None:
            target = self.classes[target]
            candidates = replace(candidates, ids=self.classes[candidates.ids])
        inputs = (target_scores, noise_scores, target, candidates)
        if self.label_smoothing == 0:
            return self.loss(*inputs)
        shares = self.smoothing_shares(candidates.log_q).where(noise_scores != -math.inf, 0)
        loss: Any = self.loss  # `check_smoothing` has seen that it has the method
        return loss.smoothed(*inputs, 1 - self.label_smoothing, shares)
