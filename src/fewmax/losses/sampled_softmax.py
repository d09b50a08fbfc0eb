"""Sampled softmax."""

from typing import Any

import torch
from torch import Tensor

from fewmax._checks import check_non_negative
from fewmax._kernels.formula import Formula
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, partition_terms, weighted_nll, without_hits


class CandidateSoftmax(SampledLoss):
    """A loss on the softmax of Δ over the target and the candidates."""

    def __init__(self, remove_hits: bool | None = None) -> None:
        self.remove_hits = None if remove_hits is None else bool(remove_hits)

    def _log_probs(
        self, target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
    ) -> Tensor:
        """(N, 1 + k), the target's first."""
        positive, noise = target_scores - candidates.target_log_q, noise_scores - candidates.log_q
        if candidates.replaces is not None and self.remove_hits is not False:
            noise = noise.scatter(1, candidates.replaces[:, None], -torch.inf)
        noise = without_hits(noise, target, candidates) if self.remove_hits else noise
        return torch.cat([positive[:, None], noise], 1).log_softmax(1)

    def _formula_with(self, **options: Any) -> Formula:
        hits, replaced = bool(self.remove_hits), self.remove_hits is not False
        return Formula(softmax=True, removes_hits=hits, removes_replaced=replaced, **options)


class SampledSoftmax(CandidateSoftmax):
    """Sampled softmax with log-Q correction (Jean et al. 2015; Ma & Collins 2018).

        logsumexp(Δ over t and S) − Δ(t)  +  z_penalty · (log Ẑ)²

    s converges to log p plus a constant for each context.

    Args:
        z_penalty: pulls that constant to zero. Ẑ = u(t) + Σ u(w) / Q(w), over the whole draw
            less t, is an unbiased estimate of Z. The logsumexp above is not: it counts the target
            as u(t) / Q(t).
        remove_hits: None does what is consistent for the draw: the target takes the place of its
            own stratum's candidate in a stratified one, and an independent one is kept whole.
            True also removes every copy of the target, which suits candidates drawn without
            replacement, and biases independent draws. False keeps every candidate.
    """

    _SETTINGS = ("z_penalty", "remove_hits")

    def __init__(self, z_penalty: float = 0.0, remove_hits: bool | None = None) -> None:
        check_non_negative("z_penalty", z_penalty)
        super().__init__(remove_hits)
        self.z_penalty = float(z_penalty)

    @property
    def self_normalized(self) -> bool:  # type: ignore[override]
        return self.z_penalty > 0

    def __call__(
        self, target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
    ) -> Tensor:
        inputs = (target_scores, noise_scores, target, candidates)
        return self._with_penalty(-self._log_probs(*inputs)[:, 0], *inputs)

    def smoothed(
        self,
        scores: Tensor,
        noise: Tensor,
        target: Tensor,
        drawn: Candidates,
        target_share: float,
        shares: Tensor,
    ) -> Tensor:
        # Under label smoothing a candidate is a target too, with the others as its negatives.
        inputs = (scores, noise, target, drawn)
        # The floor keeps the gradient finite where every candidate is removed.
        members = (noise - drawn.log_q).clamp(min=torch.finfo(noise.dtype).min)
        smoothing = weighted_nll(members.log_softmax(1), shares)
        return self._with_penalty(
            smoothing - target_share * self._log_probs(*inputs)[:, 0], *inputs
        )

    def _with_penalty(self, losses: Tensor, target_scores: Tensor, *others: Any) -> Tensor:
        if not self.z_penalty:
            return losses
        log_z = partition_terms(target_scores, *others).logsumexp(1)
        return losses + self.z_penalty * log_z.square()

    def _formula(self) -> Formula:
        return self._formula_with(z_penalty=self.z_penalty)
