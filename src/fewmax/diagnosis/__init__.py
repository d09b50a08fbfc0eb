"""Check a choice of k, by comparing the sampled gradient with the exact one on a real batch."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from fewmax._checks import as_size
from fewmax.diagnosis.advice import ENOUGH, advise, for_hard_negatives
from fewmax.diagnosis.results import Diagnosis, Trial
from fewmax.diagnosis.trials import Batch
from fewmax.head import EncodedHead, Head
from fewmax.samplers import HardNegatives, Uniform
from fewmax.samplers.default import NUM_SAMPLES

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
    if not head._table().whole():
        raise TypeError("diagnose needs the whole table: load a ShardedHead's checkpoint in a Head")
    if as_size("draws", draws) < 2:
        raise ValueError("draws must be at least 2, to tell bias from noise")
    with torch.inference_mode(False), torch.enable_grad():
        batch = Batch(head, hidden, target, exclude)
        if (own := head.sampler) is None:
            own = Uniform(head.num_classes, NUM_SAMPLES).to(hidden.device)
            own.observe_retired(head._retired)
        if num_samples is None:
            sizes = (max(1, round(factor * own.num_samples)) for factor in FACTORS)
            num_samples = (min(size, head.num_classes) for size in sizes)
        others = {as_size("num_samples", size) for size in num_samples} - {own.num_samples}
        generator = torch.Generator(hidden.device).manual_seed(seed)
        trials = {own.num_samples: batch.trial(copy.deepcopy(own), draws, generator)}
        for sampler in filter(None, map(own.with_num_samples, sorted(others))):
            trials.setdefault(sampler.num_samples, batch.trial(sampler, draws, generator))
        missed, hard = batch.missed(own), None
        falls_short = missed > MUCH_MISSED and trials[own.num_samples].error > ENOUGH
        falls_short = falls_short and not isinstance(own, HardNegatives)
        if falls_short and not isinstance(head, EncodedHead):
            hard = batch.hard_trial(copy.deepcopy(own), draws, generator)
        exact_seconds = batch.exact_seconds()
    with torch.no_grad():
        log_z = head.log_partition(batch.hidden)
    ordered = tuple(trials[size] for size in sorted(trials))
    recommended, advice = advise(ordered, trials[own.num_samples], exact_seconds, head)
    if hard and (cheaper := for_hard_negatives(ordered, hard, exact_seconds)):
        recommended, advice = own.num_samples, cheaper
    if falls_short:
        advice = (
            f"The draw misses the targets' competitors: {missed:.0%} of their probability.",
            *advice,
        )
    mean, spread = float(log_z.mean()), float(log_z.std(correction=0))
    if head.self_normalized and batch.target.dim() == 1:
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
