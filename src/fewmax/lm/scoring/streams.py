"""The exact perplexity of one long stream of ids."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fewmax._app.activity import tracked
from fewmax.lm.job import Job
from fewmax.lm.networks import Network
from fewmax.lm.results import Evaluation, perplexity
from fewmax.text.vocabulary import Ids

TOKENS_AT_ONCE = 2048


@dataclass(frozen=True, kw_only=True)
class ScoredPart:
    """A part of a stream, with each token's unnormalised score and log Z."""

    ids: Ids
    scores: Tensor
    log_z: Tensor


@torch.no_grad()
def score_stream(network: Network, ids: Ids, job: Job | None = None) -> Iterator[ScoredPart]:
    """Exact scores, with the state carried from line to line. Ranks split the work on log Z."""
    state, previous, job = None, network.end_id, job or Job(network.device)
    for start in tracked("evaluating", range(0, len(ids), TOKENS_AT_ONCE)):
        targets = ids[start : start + TOKENS_AT_ONCE]
        part = torch.from_numpy(np.append(previous, targets)).to(network.device, torch.long)
        hidden, state = network(part[:-1, None], state)
        local_log_z = network.head.log_partition(hidden[job.shard_of(len(targets))])
        log_z = job.concatenate(local_log_z.cpu().double())
        scores = network.head.score(hidden, part[1:, None]).cpu()
        yield ScoredPart(ids=targets, scores=scores, log_z=log_z)
        previous = targets[-1]


def summarize(parts: Iterable[ScoredPart], unknown_id: int) -> Evaluation:
    sums, tokens, unknown = torch.zeros(3, dtype=torch.float64), 0, 0
    for part in parts:
        log_z = part.log_z
        sums += torch.stack([(log_z - part.scores).sum(), log_z.sum(), log_z.square().sum()])
        tokens += len(part.ids)
        unknown += int(np.count_nonzero(part.ids == unknown_id))
    nll, mean, mean_square = (sums / tokens).tolist()
    return Evaluation(
        perplexity=perplexity(nll),
        tokens=tokens,
        unknown=unknown,
        log_z_mean=mean,
        log_z_std=math.sqrt(max(mean_square - mean * mean, 0)),
    )
