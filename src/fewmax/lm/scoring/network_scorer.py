"""Scores from a PyTorch network: of whole lines, or one token at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._app.activity import tracked
from fewmax._errors import InputError, option
from fewmax.lm.networks import Network, State
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import Floats, Rows, line_bounds
from fewmax.lm.scoring.normalizer import LINEAR_LOSSES, Normalizer
from fewmax.lm.scoring.prefixes import score_prefixes
from fewmax.text.vocabulary import Ids

TOKENS_AT_ONCE, LINES_AT_ONCE, PAIRS_AT_ONCE = 2048, 256, 1 << 14


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DecoderState:
    """What a model remembers of a batch of prefixes. Get one from `LanguageModel.start`.

    Nothing changes a state, so one can be kept and continued in several ways.
    """

    hidden: Tensor  # (prefixes, dim)
    memory: State

    def __repr__(self) -> str:
        return f"<DecoderState of {len(self):,} prefixes>"

    def __len__(self) -> int:
        return len(self.hidden)

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> "DecoderState":
        """The state of these prefixes, in this order. A row may repeat, and a mask selects."""
        chosen = torch.arange(len(self), device=self.hidden.device)[rows].reshape(-1)
        memory = tuple(part.index_select(1, chosen) for part in self.memory)
        return DecoderState(hidden=self.hidden[chosen], memory=memory)

    @staticmethod
    def cat(states: Iterable["DecoderState"]) -> "DecoderState":
        """One batch of the prefixes of several states, which may differ in length."""
        hiddens, memories = zip(*((state.hidden, state.memory) for state in states), strict=True)
        memory = tuple(map(_pad_and_join, zip(*memories, strict=True)))
        return DecoderState(hidden=torch.cat(hiddens), memory=memory)


def _pad_and_join(parts: Sequence[Tensor]) -> Tensor:
    """A Transformer's cache grows with its prefix, so shorter ones get leading zeros."""
    length = max(map(len, parts))
    return torch.cat(
        [F.pad(part, (0, 0) * (part.dim() - 1) + (length - len(part), 0)) for part in parts], 1
    )


class NetworkScorer:
    """A `prefixes.Stepper`. The options are those of `LanguageModel.score`."""

    lines_at_once = 512

    def __init__(self, network: Network, loss: str, *, exact: bool, self_normalized: bool) -> None:
        if exact and self_normalized:
            raise InputError(
                f"pass {option('exact', True)} or {option('self_normalized', True)}, but not both"
            )
        self._network, head = network, network.head
        self._skips_sum, self._normalizer = self_normalized and head.self_normalized, None
        if not exact and network.device.type == "cpu" and loss in LINEAR_LOSSES:
            assert head.bias is not None
            self._normalizer = Normalizer(head.weight.detach().numpy(), head.bias.detach().numpy())

    @torch.no_grad()
    def log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The log-probabilities of `tokens`, (N,) or (N, T), after `hidden`, (N, dim)."""
        if not tokens.numel():
            return hidden.new_zeros(tokens.shape)
        parts = tokens.view(len(tokens), -1).split(max(1, PAIRS_AT_ONCE // len(tokens)), 1)
        scores = torch.cat([self._network.head.score(hidden, part) for part in parts], 1)
        if self._skips_sum:
            return scores.view(tokens.shape) - self._network.log_z_mean
        if self._normalizer:
            log_z = torch.from_numpy(self._normalizer(hidden.numpy(), torch.get_num_threads()))
        else:
            log_z = self._network.head.log_partition(hidden)
        return (scores - log_z[:, None]).clamp(max=0).view(tokens.shape)

    @torch.no_grad()
    def score_lines(self, ids: Ids) -> Floats:
        """A `lines.IdScorer`. Lines of similar length share a batch."""
        bounds = line_bounds(ids, self._network.end_id)
        starts, ends, lengths = bounds[:-1], bounds[1:], np.diff(bounds)
        stream = self._tensor(ids).long()
        scores = torch.empty(len(stream) - 1, device=stream.device)
        longest_first = np.argsort(-lengths, kind="stable")
        for first in tracked("scoring", range(0, len(lengths), LINES_AT_ONCE)):
            group = longest_first[first : first + LINES_AT_ONCE]
            state, done = None, 0
            while len(group := group[lengths[group] > done]):
                steps = min(TOKENS_AT_ONCE // len(group), int(lengths[group[0]]) - done)
                places = starts[group] + done + np.arange(steps)[:, None]
                inside = self._tensor(places < ends[group])
                positions = self._tensor(places) * inside
                if state is not None:  # the lines that have ended were the last of the group
                    state = tuple(part[:, : len(group)].contiguous() for part in state)
                hidden, state = self._network(stream[positions], state)
                hidden, positions = hidden[inside], positions[inside]
                scores[positions] = self.log_probs(hidden, stream[positions + 1])
                done += steps
        return scores.cpu().numpy()

    def score_prefixes(self, ids: Ids, beam: Beam | None = None) -> Floats:
        return score_prefixes(self, self.start(), self._network.end_id, ids, beam)

    def start(self) -> DecoderState:
        return self.step(None, self._tensor(np.array([self._network.end_id])))

    @torch.no_grad()
    def step(self, memory: State | None, tokens: Tensor) -> DecoderState:
        hidden, memory = self._network(tokens[None], memory)
        return DecoderState(hidden=hidden[0], memory=memory)

    def score(self, states: DecoderState, rows: Rows, tokens: Rows) -> Floats:
        return self.log_probs(states.hidden[self._tensor(rows)], self._tensor(tokens)).cpu().numpy()

    def advance(self, states: DecoderState, rows: Rows, tokens: Rows) -> DecoderState:
        return self.step(states[self._tensor(rows)].memory, self._tensor(tokens))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._network.device)
