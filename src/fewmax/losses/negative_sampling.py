"""Negative sampling."""

from torch import Tensor

from fewmax._kernels.formula import Formula
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss, logistic_loss, smoothed_logistic_loss


class NegativeSampling(SampledLoss):
    """Negative sampling, word2vec's loss (Mikolov et al. 2013): NCE without the log Q correction.

        −log σ(s(t)) − Σ_S log σ(−s(w))

    s converges to log p − log Q. `Head` adds log Q back in everything but the training loss.
    """

    self_normalized = True
    omits_log_q = True

    def __call__(
        self, target_scores: Tensor, noise_scores: Tensor, target: Tensor, candidates: Candidates
    ) -> Tensor:
        return logistic_loss(target_scores, noise_scores)

    def smoothed(
        self,
        scores: Tensor,
        noise: Tensor,
        target: Tensor,
        drawn: Candidates,
        target_share: float,
        shares: Tensor,
    ) -> Tensor:
        return smoothed_logistic_loss(scores, noise, target_share, shares)

    def _formula(self) -> Formula:
        return Formula(softmax=False, subtracts_log_q=False)
