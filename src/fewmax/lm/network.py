"""The LSTM and its head."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fewmax import losses, samplers
from fewmax._errors import InputError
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
    if not hasattr(os, "sysconf"):
        return
    parameters = 2 * vocabulary_size * settings.dim + 8 * settings.layers * settings.dim**2
    needed, available = 12 * parameters, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > available:
        raise InputError(
            f"this model needs {needed >> 30:,} GiB to train, and the machine has "
            f"{available >> 30:,}; lower --dim or --layers, or raise --min-count"
        )


@contextmanager
def naming_full_memory() -> Iterator[None]:
    """A GPU is shared with other programs, so only trying shows whether a model fits."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            "the GPU ran out of memory; lower --dim, --batch-size or --samples, or use --device cpu"
        ) from None


def resolve_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device {name!r} cannot be used ({cause}); try --device cpu") from None
    return torch.device(name)
