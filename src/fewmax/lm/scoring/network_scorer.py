"""A language model's scores through torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax.lm.networks import Network
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.decoding import NetworkStepper
from fewmax.lm.scoring.inference import score_lines
from fewmax.lm.scoring.prefixes import score_prefixes
from fewmax.text.vocabulary import Ids

PAIRS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class NetworkScorer:
    """`log_z` maps hidden vectors to their log Z. Without it, the stored mean is taken."""

    network: Network
    log_z: Callable[[Tensor], Tensor] | None

    @torch.no_grad()
    def log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Of `tokens`, (N,) or (N, T), after `hidden`, (N, dim)."""
        if not tokens.numel():
            return hidden.new_zeros(tokens.shape)
        parts = tokens.view(len(tokens), -1).split(max(1, PAIRS_AT_ONCE // len(tokens)), 1)
        scores = torch.cat([self.network.head.score(hidden, part) for part in parts], 1)
        if self.log_z is None:
            return scores.view(tokens.shape) - self.network.log_z_mean
        return (scores - self.log_z(hidden)[:, None]).clamp(max=0).view(tokens.shape)

    def score_lines(self, ids: Ids) -> NDArray[np.float32]:
        """A `lines.IdScorer`."""
        return score_lines(self.network, self.log_probs, ids)

    def score_prefixes(self, ids: Ids, beam: Beam | None = None) -> NDArray[np.float32]:
        """As `prefixes.score_prefixes`."""
        stepper = NetworkStepper(self.network, self.log_probs)
        return score_prefixes(stepper, self.network.end_id, ids, beam)
