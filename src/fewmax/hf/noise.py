"""The draw of `num_samples=k`: from what the model predicts for a few positions of the batch.

It keeps no state. So it is right from the first step, follows the model as it learns, and needs
nothing in a checkpoint or from other ranks. On a pretrained model, its gradient has half the bias
of a draw by the true counts, or less.
"""

import torch
from torch import Tensor

from fewmax.candidates import Candidates
from fewmax.hf.logits import Logits
from fewmax.samplers.base import random_integers

# One position in eight is scored, without gradients: a 24th of the exact loss's products at most.
POSITIONS_PER_PROBE, MAX_PROBES = 8, 128
POWER = 0.75
UNIFORM_SHARE = 0.1  # so that any class can be drawn, and no weight 1 / Q is huge
STRATUM = 1 << 36  # a stratum's length. Integers lose no class to rounding, on any device


@torch.no_grad()
def draw(logits: Logits, target: Tensor, num_samples: int) -> Candidates:
    """Shared, stratified candidates for (N, V) `logits`. With k ≥ V, each class once."""
    size, device = logits.num_classes, target.device
    if num_samples >= size:
        zeros = torch.zeros(size, device=device)
        ids = torch.arange(size, device=device)
        return Candidates(ids=ids, log_q=zeros, target_log_q=zeros[target], replaces=target)
    weights, order = _predicted(logits).sort(descending=True)
    # The classes lie end to end, each as long as its Q, and each stratum draws one point.
    lengths = (_inclusion(weights, num_samples) * STRATUM).long().clamp(min=1)
    ends = lengths.cumsum(0)
    random = random_integers((num_samples + len(target),), device, None)
    points = torch.arange(num_samples, device=device) * STRATUM + random[:num_samples] % STRATUM
    drawn = torch.searchsorted(ends, points, right=True).clamp(max=size - 1)
    # A target replaces the candidate of the stratum that holds a random point of its own.
    places = torch.empty_like(order).scatter_(0, order, torch.arange(size, device=device))[target]
    strata = (ends[places] - 1 - random[num_samples:] % lengths[places]) // STRATUM
    strata = strata.clamp(max=num_samples - 1)
    log_q = (lengths.float() / STRATUM).log()  # whatever the default type is
    return Candidates(
        ids=order[drawn], log_q=log_q[drawn], target_log_q=log_q[places], replaces=strata
    )


def _predicted(logits: Logits) -> Tensor:
    """The noise distribution, (V,)."""
    count, device = logits.shape[0], logits.weights[0].device
    probes = torch.randperm(count, device=device)[::POSITIONS_PER_PROBE][:MAX_PROBES]
    scores = logits.on_hidden(lambda hidden: hidden[probes]).compute()
    weights = scores.softmax(1, dtype=torch.float32).sum(0) ** POWER
    # An overflow, which `GradScaler` will skip, or an empty batch leaves only the uniform part.
    shares = (weights / weights.sum()).nan_to_num(0)
    return (1 - UNIFORM_SHARE) * shares + UNIFORM_SHARE / logits.num_classes


def _inclusion(weights: Tensor, k: int) -> Tensor:
    """Q = min(1, c · weights) with the c that makes it sum to k, for falling weights."""
    tails = weights[:k].flip(0).cumsum(0).flip(0) + weights[k:].sum()
    # With j classes certain, the others share k − j. The right j is the one with the largest c.
    factors = torch.arange(k, 0, -1, device=weights.device) / tails
    return (factors.max() * weights).clamp(max=1)
