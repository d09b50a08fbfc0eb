"""Check a choice of k, by comparing the sampled gradient with the exact one on a real batch."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from fewmax._checks import as_size
from fewmax._core.exact.methods import log_partition
from fewmax._core.loss.adaptive import why_not_adaptive
from fewmax._heads.base import estimates_cross_entropy
from fewmax.diagnosis.advice import ENOUGH, advise, for_hard_negatives
from fewmax.diagnosis.results import Diagnosis, Trial
from fewmax.diagnosis.trials import Batch
from fewmax.head import Head
from fewmax.samplers import HardNegatives, Uniform
from fewmax.samplers.hard_negatives import NUM_SAMPLES

__all__ = ["Diagnosis", "Trial", "diagnose"]

FACTORS = (1 / 4, 1 / 2, 1, 2, 4, 8)
MUCH_MISSED = 0.2


def diagnose(
    head: Head,
    hidden: Tensor,
    target: Tensor,
    *,
    exclude: Tensor | None = None,
    num_samples: Iterable[int] | None = None,
    draws: int = 16,
    seed: int = 0,
) -> Diagnosis:
    """Compare the sampled gradient of `hidden` with the exact one, for several values of k.

    That gradient is what the encoder learns from. Norms are not compared, as Adam ignores them.
    Use a batch of the training size, from a model that has trained for a while: sharper
    predictions need more candidates. The head, its gradients and the random state stay as they are.
    Where the draw misses the targets' competitors, it also tries `samplers.HardNegatives`.
    A screened head is tried at several k only if it has clusters, since k is otherwise unused.

    Args:
        head: one with an exhaustive loss is tried with its sampled counterpart.
        hidden, target, exclude: as for a call of the head.
        num_samples: the sizes to try beside the sampler's own. The default is from a quarter of
            that to eight times it. `InBatch` and samplers of your own keep their size.
        draws: how many gradients to take at each size.
    """
    if not isinstance(head, Head):
        raise TypeError(f"head must be a Head, or a TwoTowerHead's to_head(); got {type(head)}")
    if head.placement.is_sharded:
        raise TypeError("diagnose needs the whole table: load a ShardedHead's checkpoint in a Head")
    if as_size("draws", draws) < 2:
        raise ValueError("draws must be at least 2, to tell bias from noise")
    with torch.inference_mode(False), torch.enable_grad():
        batch = Batch(head.scores_view(), hidden, target, exclude, estimates_cross_entropy(head))
        if (sampler := head.sampler) is None:
            sampler = Uniform(head.num_classes, NUM_SAMPLES).to(hidden.device)
            sampler.observe_retired(head.retired_flags)
        if num_samples is None:
            sizes = (max(1, round(factor * sampler.num_samples)) for factor in FACTORS)
            num_samples = (min(size, head.num_classes) for size in sizes)
        others = {as_size("num_samples", size) for size in num_samples} - {sampler.num_samples}
        generator = torch.Generator(hidden.device).manual_seed(seed)
        trials = {sampler.num_samples: batch.trial(copy.deepcopy(sampler), draws, generator)}
        for other in filter(None, map(sampler.with_num_samples, sorted(others))):
            trials.setdefault(other.num_samples, batch.trial(other, draws, generator))
        missed, hard = batch.missed(sampler), None
        falls_short = missed > MUCH_MISSED and trials[sampler.num_samples].error > ENOUGH
        falls_short = falls_short and not sampler.is_adaptive
        if falls_short and not head.is_encoded and not why_not_adaptive(batch.loss):
            hard = batch.trial(HardNegatives(copy.deepcopy(sampler)), draws, generator)
        exact_seconds = batch.exact_seconds()
    with torch.no_grad():
        log_z = log_partition(batch.scores, batch.hidden)
    ordered = tuple(trials[size] for size in sorted(trials))
    recommended, advice = advise(
        ordered, trials[sampler.num_samples], exact_seconds, batch.scores, sampler, head.is_encoded
    )
    if hard and (cheaper := for_hard_negatives(ordered, hard, exact_seconds)):
        recommended, advice = sampler.num_samples, cheaper
    if falls_short:
        advice = (
            f"The draw misses the targets' competitors: {missed:.0%} of their probability.",
            *advice,
        )
    mean, spread = float(log_z.mean()), float(log_z.std(correction=0))
    if head.self_normalized and batch.call.target.dim() == 1:
        advice += (f"As a log-probability, score is off by {mean:+.2f} ± {spread:.2f} nats.",)
    return Diagnosis(
        trials=ordered,
        exact_seconds=exact_seconds,
        log_z_mean=mean,
        log_z_std=spread,
        recommended=recommended,
        advice=advice,
        missed=missed,
        hard_negatives=hard,
    )
