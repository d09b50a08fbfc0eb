"""The base class of the networks: an embedding, a head, and a recurrent state."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from fewmax import losses, samplers
from fewmax._app.arrays import Arrays
from fewmax.head import Head
from fewmax.lm.settings import LOSSES, Settings
from fewmax.text.vocabulary import Vocabulary

# Each part has the streams as its second dimension. Zeros there mean that nothing has been read.
State = tuple[Tensor, ...]


class ModelMismatch(RuntimeError):
    """Saved arrays do not fit the network."""


class Network(nn.Module, ABC):
    """Ids (time, streams) to hidden vectors (time, streams, dim), and a `head` for those.

    A line starts from `state=None`, with the end token as the first input. The result does not
    depend on where a stream is cut into calls.
    """

    log_z_mean: Tensor  # measured on validation text
    warms_up = False  # whether the learning rate must start low

    def __init__(self, vocabulary: Vocabulary, settings: Settings, blank: bool = False) -> None:
        """A `blank` network will be given its weights, so its large tables are not initialised."""
        super().__init__()
        size, dim, sparse = len(vocabulary), settings.dim, settings.loss != "softmax"
        self.dropout = settings.dropout
        self.end_id = vocabulary.end_id
        self.embedding = nn.Embedding.from_pretrained(
            torch.empty(size, dim), freeze=False, sparse=sparse
        )
        self._build(settings)
        loss = getattr(losses, LOSSES[settings.loss])()
        sampler: samplers.Sampler = samplers.Unigram(vocabulary.counts, settings.samples)
        sampler = samplers.HardNegatives(sampler) if settings.hard_negatives else sampler
        if settings.tied:
            self.head = Head.from_embedding(self.embedding, bias=True, loss=loss, sampler=sampler)
        else:
            self.head = Head(dim, size, loss=loss, sampler=sampler, sparse=sparse)
        self.register_buffer("log_z_mean", torch.zeros(()))
        if not blank:
            nn.init.normal_(self.embedding.weight, std=0.1)
        if not (blank or settings.tied):
            nn.init.normal_(self.head.weight, std=0.02)

    @abstractmethod
    def _build(self, settings: Settings) -> None:
        """Create the parameters between the embedding and the head."""

    @abstractmethod
    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """Returns the hidden vectors, and the new state, detached."""

    def rate_factors(self) -> list[tuple[float, list[nn.Parameter]]]:
        """The parameters in groups, each with its factor on the learning rate."""
        return [(1, list(self.parameters()))]

    @property
    def device(self) -> torch.device:
        return self.log_z_mean.device

    def arrays(self) -> Arrays:
        """The `state_dict`, with a tied table once. On a CPU the arrays share its memory."""
        state = self.state_dict()
        state.pop("head._score_options", None)  # the settings name the loss
        for name, part in self.named_modules():
            if isinstance(part, samplers.Unigram):  # the file holds its log-probabilities
                del state[f"{name}.frequencies"], state[f"{name}.settings"]
                state[f"{name}.class_log_q"] = part.log_q(
                    torch.arange(part.num_classes).to(self.device)
                )
                state[f"{name}.class_log_prior"] = part.log_prior()
        if self.head.weight is self.embedding.weight:
            del state["head.weight"]
        return {name: value.cpu().contiguous().numpy() for name, value in state.items()}

    def load_arrays(self, arrays: Arrays) -> None:
        state = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.head.weight is self.embedding.weight and "embedding.weight" in state:
            if "head.weight" in state:
                raise ModelMismatch
            state["head.weight"] = state["embedding.weight"]
        try:
            self.load_state_dict(state)
        except RuntimeError as error:
            raise ModelMismatch from error

    def _drop(self, values: Tensor) -> Tensor:
        if not self.training or not self.dropout:
            return values
        if not values.is_cpu:
            return nn.functional.dropout(values, self.dropout)
        # A CPU draws one random number at a time, so each is split into four 16-bit ones.
        bits = torch.empty(-(-values.numel() // 4), dtype=torch.long).random_(-(2**63), None)
        uniforms = bits.view(torch.int16)[: values.numel()].view(values.shape).to(values.dtype)
        return values * uniforms.ge_(2**16 * self.dropout - 2**15).div_(1 - self.dropout)
