"""A network, one token at a time: for a decoder, and for a tree of prefixes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from fewmax.lm.networks import Network, State
from fewmax.lm.scoring.lines import Rows
from fewmax.text.vocabulary import Ids


@dataclass(frozen=True, eq=False, repr=False)
class DecoderState:
    """What a model remembers of a batch of prefixes. Get one from `LanguageModel.start`.

    Nothing changes a state, so one can be kept and continued in several ways.
    """

    _hidden: Tensor  # (prefixes, dim)
    _parts: State

    def __repr__(self) -> str:
        return f"<DecoderState of {len(self):,} prefixes>"

    def __len__(self) -> int:
        return len(self._hidden)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "DecoderState":
        """The state of these prefixes, in this order. A row may repeat, and a mask selects."""
        chosen = torch.arange(len(self), device=self._hidden.device)[rows].reshape(-1)
        parts = tuple(part.index_select(1, chosen) for part in self._parts)
        return DecoderState(self._hidden[chosen], parts)

    @staticmethod
    def cat(states: Iterable["DecoderState"]) -> "DecoderState":
        """One batch of the prefixes of several states, which may differ in length."""
        hiddens, parts = zip(*((each._hidden, each._parts) for each in states), strict=True)
        return DecoderState(torch.cat(hiddens), tuple(map(_join, zip(*parts, strict=True))))


def _join(parts: Sequence[Tensor]) -> Tensor:
    """A Transformer's cache grows with its prefix, and zeros before it count as nothing."""
    length = max(map(len, parts))
    return torch.cat(
        [F.pad(part, (0, 0) * (part.dim() - 1) + (length - len(part), 0)) for part in parts], 1
    )


@torch.no_grad()
def advance(network: Network, state: DecoderState | None, ids: Tensor) -> DecoderState:
    if state is not None and not len(state):
        return state
    hidden, parts = network(ids[None], None if state is None else state._parts)
    return DecoderState(hidden[0], parts)


def start(network: Network) -> DecoderState:
    return advance(network, None, torch.tensor([network.end_id], device=network.device))


class NetworkStepper:
    """A `prefixes.Stepper`."""

    lines_at_once = 512

    def __init__(self, network: Network, log_probs: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._network, self._log_probs = network, log_probs

    def start(self, ids: Ids) -> DecoderState:
        return start(self._network)

    def score(self, states: DecoderState, rows: Rows, tokens: Rows) -> NDArray[np.float32]:
        hidden = states._hidden[self._tensor(rows)]
        return self._log_probs(hidden, self._tensor(tokens)).cpu().numpy()

    def advance(self, states: DecoderState, rows: Rows, tokens: Rows) -> DecoderState:
        return advance(self._network, states[self._tensor(rows)], self._tensor(tokens))

    def _tensor(self, values: Rows) -> Tensor:
        return torch.from_numpy(values).to(self._network.device)
