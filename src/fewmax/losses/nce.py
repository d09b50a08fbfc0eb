"""Noise contrastive estimation."""

import math
from numbers import Real

from torch import Tensor

from fewmax._kernels.formula import Formula
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, logistic_loss, smoothed_logistic_loss


class NCE(SampledLoss):
    """Noise contrastive estimation (Gutmann & Hyvärinen 2010; Mnih & Teh 2012).

        −log σ(Δ(t) − log Z) − Σ_S log σ(log Z − Δ(w))

    Logistic regression between data and noise. s − log Z converges to log p, so the model is
    self-normalised. Accidental hits are kept: without them the scores would converge to log-odds.

    Args:
        log_z: a fixed number, "learned" for one learned scalar, or "context" for a learned
            linear function of the hidden vector. The default is 0, but a head whose scores start
            far from that, as without a bias, fixes it at their level, and a state brings its own.
    """

    self_normalized = True
    _SETTINGS = ("log_z",)

    def __init__(self, log_z: float | str | None = None) -> None:
        self.fits_log_z, log_z = log_z is None, 0.0 if log_z is None else log_z
        if isinstance(log_z, Real) and math.isfinite(log_z):
            log_z = float(log_z)
        elif log_z not in ("learned", "context"):
            raise ValueError(f"log_z must be a number, 'learned' or 'context'; got {log_z!r}")
        self.log_z = log_z

    def __call__(
        self, target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
    ) -> Tensor:
        return logistic_loss(
            target_scores - candidates.target_log_q, noise_scores - candidates.log_q
        )

    def smoothed(
        self,
        scores: Tensor,
        noise: Tensor,
        target: Tensor,
        drawn: Candidates,
        target_share: float,
        shares: Tensor,
    ) -> Tensor:
        return smoothed_logistic_loss(
            scores - drawn.target_log_q, noise - drawn.log_q, target_share, shares
        )

    def _formula(self) -> Formula:
        return Formula(softmax=False)
