"""An LSTM."""

from torch import Tensor, nn

from fewmax.lm.networks.base import Network, State
from fewmax.lm.settings import Settings


class Lstm(Network):
    @staticmethod
    def inner_size(settings: Settings) -> int:
        return 8 * settings.layers * settings.dim**2

    def _build(self, settings: Settings) -> None:
        between_layers = settings.dropout if settings.layers > 1 else 0.0
        self.lstm = nn.LSTM(settings.dim, settings.dim, settings.layers, dropout=between_layers)

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        hidden, (output, cell) = self.lstm(self._drop(self.embedding(ids)), state)
        return self._drop(hidden), (output.detach(), cell.detach())
