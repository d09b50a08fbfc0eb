"""Run a network over ids: one long stream, or many separate lines."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fewmax._app.activity import tracked
from fewmax.lm.job import Job
from fewmax.lm.networks import Network
from fewmax.lm.results import Evaluation, perplexity
from fewmax.lm.scoring.lines import line_bounds
from fewmax.text.vocabulary import Ids

TOKENS_AT_ONCE = 2048
LINES_AT_ONCE = 256

# A part of a stream: its ids, their scores, and log Z at each.
Scored = tuple[Ids, Tensor, Tensor]


@torch.no_grad()
def score_stream(network: Network, ids: Ids, job: Job | None = None) -> Iterator[Scored]:
    """Exact scores, with the state carried from line to line. Ranks split the work on log Z."""
    state, previous, job = None, network.end_id, job or Job(network.device)
    for start in tracked("evaluating", range(0, len(ids), TOKENS_AT_ONCE)):
        targets = ids[start : start + TOKENS_AT_ONCE]
        part = torch.from_numpy(np.append(previous, targets)[:, None]).to(
            network.device, torch.long
        )
        hidden, state = network(part[:-1], state)
        own = network.head.log_partition(hidden[job.shard_of(len(targets))])
        log_z = job.concatenate(own.cpu().double())
        yield targets, network.head.score(hidden, part[1:]).cpu(), log_z
        previous = targets[-1]


def summarize(parts: Iterable[Scored], unknown_id: int) -> Evaluation:
    sums, tokens, unknown = torch.zeros(3, dtype=torch.float64), 0, 0
    for ids, scores, log_z in parts:
        sums += torch.stack([(log_z - scores).sum(), log_z.sum(), log_z.square().sum()])
        tokens, unknown = tokens + len(ids), unknown + int(np.count_nonzero(ids == unknown_id))
    nll, mean, mean_square = (sums / tokens).tolist()
    return Evaluation(
        perplexity=perplexity(nll),
        tokens=tokens,
        unknown=unknown,
        log_z_mean=mean,
        log_z_std=math.sqrt(max(mean_square - mean * mean, 0)),
    )


@torch.no_grad()
def score_lines(
    network: Network, log_probs: Callable[[Tensor, Tensor], Tensor], ids: Ids
) -> NDArray[np.float32]:
    """A `lines.IdScorer`: each token's log-probability, every line from the start state."""
    bounds = line_bounds(ids, network.end_id)
    starts, ends, lengths = bounds[:-1], bounds[1:], np.diff(bounds)
    stream = torch.from_numpy(ids).to(network.device, torch.long)
    scores = torch.empty(len(stream) - 1, device=network.device)
    longest_first = np.argsort(-lengths, kind="stable")
    for first in tracked("scoring", range(0, len(lengths), LINES_AT_ONCE)):
        group = longest_first[first : first + LINES_AT_ONCE]
        state, done = None, 0
        while len(group := group[lengths[group] > done]):
            steps = min(TOKENS_AT_ONCE // len(group), int(lengths[group[0]]) - done)
            places = starts[group] + done + np.arange(steps)[:, None]
            inside = torch.from_numpy(places < ends[group]).to(network.device)
            positions = torch.from_numpy(places).to(network.device) * inside
            if state is not None:  # the lines that have ended were the last of the group
                state = tuple(part[:, : len(group)].contiguous() for part in state)
            hidden, state = network(stream[positions], state)
            hidden, positions = hidden[inside], positions[inside]
            scores[positions] = log_probs(hidden, stream[positions + 1])
            done += steps
    return scores.cpu().numpy()
