"""The LSTM and its head."""

import torch
from torch import Tensor, nn

from fewmax import losses, samplers
from fewmax._system import check_memory
from fewmax.head import Head
from fewmax.lm.settings import LOSSES, Settings
from fewmax.text.vocabulary import Vocabulary

State = tuple[Tensor, Tensor]


class Network(nn.Module):
    """Ids (time, streams) to hidden vectors (time, streams, dim), and a `head` for those.

    A line's start is the zero state, with the end token as the first input.
    """

    log_z_mean: Tensor  # measured on validation text

    def __init__(self, vocabulary: Vocabulary, settings: Settings) -> None:
        super().__init__()
        size, dim, sparse = len(vocabulary), settings.dim, settings.loss != "softmax"
        self.dropout = settings.dropout
        self.end_id = vocabulary.end_id
        self.embedding = nn.Embedding(size, dim, sparse=sparse, _weight=torch.empty(size, dim))
        between_layers = settings.dropout if settings.layers > 1 else 0.0
        self.lstm = nn.LSTM(dim, dim, settings.layers, dropout=between_layers)
        loss = getattr(losses, LOSSES[settings.loss])()
        sampler = samplers.Unigram(vocabulary.counts, settings.samples)
        self.head = Head(dim, size, loss=loss, sampler=sampler, sparse=sparse)
        self.register_buffer("log_z_mean", torch.zeros(()))
        nn.init.normal_(self.embedding.weight, std=0.1)
        nn.init.normal_(self.head.weight, std=0.02)

    @property
    def device(self) -> torch.device:
        return self.log_z_mean.device

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        hidden, (output, cell) = self.lstm(self._drop(self.embedding(ids)), state)
        return self._drop(hidden), (output.detach(), cell.detach())

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the state on the CPU, each tensor in memory of its own as safetensors needs."""
        return {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}

    def _drop(self, values: Tensor) -> Tensor:
        if not self.training or not self.dropout:
            return values
        # On a CPU, `F.dropout` takes three times as long to draw its mask.
        return values * torch.rand_like(values).ge_(self.dropout).div_(1 - self.dropout)


def check_fits_in_memory(vocabulary_size: int, settings: Settings) -> None:
    """Refuse at once a model whose weights and Adam state exceed the machine's memory."""
    parameters = 2 * vocabulary_size * settings.dim + 8 * settings.layers * settings.dim**2
    check_memory(12 * parameters, "lower --dim or --layers, or raise --min-count")
