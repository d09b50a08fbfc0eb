"""The log-bilinear n-gram model of Mnih & Teh (2012), with diagonal context matrices."""

import torch
from torch import Tensor, nn

from fewmax.lm.networks.base import Network, State
from fewmax.lm.settings import Settings, context_size


class LogBilinear(Network):
    """h = Σᵢ context[i] ⊙ embedding[the token i places back], as far as the line's start.

    The state is the latest ids. `lm/scoring/numpy_scorer.py` has this sum in NumPy.
    """

    def _build(self, settings: Settings) -> None:
        decay = 1 / torch.arange(1, context_size(settings) + 1)
        self.context = nn.Parameter(decay[:, None].repeat(1, settings.dim))

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        earlier = len(self.context) - 1
        before = ids.new_full((earlier, ids.shape[1]), self.end_id) if state is None else state[0]
        text = torch.cat([before, ids])
        vectors = self.embedding(text)
        hidden, in_line = vectors[earlier:] * self.context[0], ids != self.end_id
        for distance in range(1, earlier + 1):
            window = slice(earlier - distance, len(text) - distance)
            hidden = hidden.addcmul(vectors[window] * in_line[..., None], self.context[distance])
            in_line = in_line & (text[window] != self.end_id)
        return self._drop(hidden), (text[len(ids) :],)
