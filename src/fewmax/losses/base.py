"""The base classes of losses, and helpers that they share."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._kernels.formula import Formula
from fewmax.candidates import Candidates


class Loss:
    """The base class of losses. It defines the corrected score: link(s [+ correction]) − log Z.

    A loss holds settings only, so heads can share one.

    Attributes:
        self_normalized: the corrected score converges to log p itself, not just up to a constant.
        omits_log_q: what s converges to depends on Q, so `correction` is added to it.
        multi_label: an example's several targets are all true, and none is a negative. Otherwise
            they are a sample from one distribution, and the example's loss is their mean.
        log_z: what is subtracted from every score: a number, "learned", "context" or None.
    """

    self_normalized: bool = False
    omits_log_q: bool = False
    multi_label: bool = False
    log_z: float | str | None = None
    fits_log_z = False  # whether a head may choose the fixed `log_z`
    _SETTINGS: tuple[str, ...] = ()  # the constructor's arguments

    def correction(self, log_q: Tensor) -> Tensor:
        """What is added to a class's score, where the loss `omits_log_q`."""
        return log_q

    def link(self, scores: Tensor) -> Tensor:
        """Scores to log-probabilities. It must rise with the score."""
        return scores

    def inverse_link(self, log_probs: Tensor) -> Tensor:
        """Log-probabilities to scores, for the initial bias."""
        return log_probs

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in settings_of(self).items())
        return f"{type(self).__name__}({settings})"


class SampledLoss(Loss, ABC):
    """A loss on the target and a few candidates. A subclass defines `__call__`."""

    @abstractmethod
    def __call__(
        self, target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
    ) -> Tensor:
        """The loss of each example, (N,).

        Args:
            target_scores: s(t), (N,), less log Z if the loss has one.
            noise_scores: s(w) for the candidates, (N, k), likewise. A removed one has −∞.
            target: the targets' ids, (N,).
            candidates: the draw, with its per-target fields flattened to (N,).
        """


class ExhaustiveLoss(Loss, ABC):
    """A loss on the scores of every class. A subclass defines `__call__`."""

    @abstractmethod
    def __call__(self, scores: Tensor, target: Tensor) -> Tensor:
        """The loss of each example, (N,), from `scores` (N, V) and `target` (N,)."""


def settings_of(loss: Loss) -> dict[str, Any]:
    """The arguments that a built-in loss was made with."""
    return {name: getattr(loss, name) for name in getattr(loss, "_SETTINGS", ())}


def fused_formula(loss: Loss) -> Formula | None:
    """The loss's form for the fused kernels. A subclass may change the formula, so gets None."""
    describe = vars(type(loss)).get("_formula")
    return None if describe is None else describe(loss)


def weighted_nll(log_probs: Tensor, shares: Tensor) -> Tensor:
    """−Σ shares · log_probs for each example. A share of 0 adds nothing, even at −∞."""
    return -(shares * log_probs.masked_fill(shares == 0, 0)).sum(1)


def smoothed_logistic_loss(
    positive: Tensor, negatives: Tensor, target_share: float, shares: Tensor
) -> Tensor:
    """`logistic_loss` under label smoothing: each candidate is also a positive, by its share."""
    as_positives = weighted_nll(F.logsigmoid(negatives), shares)
    return as_positives - target_share * F.logsigmoid(positive) - F.logsigmoid(-negatives).sum(1)


def logistic_loss(positive: Tensor, negatives: Tensor) -> Tensor:
    """−log σ(positive) − Σ log σ(−negative). A negative of −∞ adds nothing."""
    return -F.logsigmoid(positive) - F.logsigmoid(-negatives).sum(1)


def without_hits(noise: Tensor, target: Tensor, candidates: Candidates) -> Tensor:
    """`noise`, (N, k), with −∞ for accidental hits: candidates that are the example's target."""
    return noise.masked_fill(candidates.ids == target[:, None], -torch.inf)


def partition_terms(
    target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
) -> Tensor:
    """The logs of the terms of Ẑ = u(t) + Σ_{S − t} u(w) / Q(w), (N, 1 + k), the target's first."""
    others = without_hits(noise_scores - candidates.log_q, target, candidates)
    return torch.cat([target_scores[:, None], others], 1)
