"""`tf.random`'s candidate samplers. As there, they draw on the CPU.

Each takes `true_classes`, (batch, num_true), and returns `(sampled_candidates,
true_expected_count, sampled_expected_count)` on its device. With `unique`, it draws until
`num_sampled` classes differ. Without `seed`, draws follow `torch.manual_seed`. A `seed` starts
a sequence that later calls with that seed continue. `name` only tells learned samplers apart.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fewmax._checks import as_ids, as_size, check_range
from fewmax.samplers.base import random_integers
from fewmax.tf_compat.distributions import (
    Distribution,
    Fixed,
    Learned,
    LogUniform,
    Uniform,
)
from fewmax.tf_compat.vocab_file import read_weights


class SampledValues(NamedTuple):
    sampled_candidates: Tensor
    true_expected_count: Tensor
    sampled_expected_count: Tensor


def uniform_candidate_sampler(
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int | None = None,
    name: str | None = None,
) -> SampledValues:
    """Sample candidates uniformly from the classes below `range_max`."""
    distribution = Uniform(as_size("range_max", range_max))
    return _sample(distribution, true_classes, num_true, num_sampled, unique, seed)


def log_uniform_candidate_sampler(
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int | None = None,
    name: str | None = None,
) -> SampledValues:
    """Sample Zipfian candidates: q(w) = log((w + 2) / (w + 1)) / log(range_max + 1)."""
    distribution = LogUniform(as_size("range_max", range_max))
    return _sample(distribution, true_classes, num_true, num_sampled, unique, seed)


def fixed_unigram_candidate_sampler(
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    vocab_file: str | os.PathLike[str] = "",
    distortion: float = 1.0,
    num_reserved_ids: int = 0,
    num_shards: int = 1,
    shard: int = 0,
    unigrams: Tensor | ArrayLike = (),
    seed: int | None = None,
    name: str | None = None,
) -> SampledValues:
    """Sample candidates in proportion to fixed weights, raised to the power `distortion`.

    The weights are `unigrams`, or the last comma-separated field of each line of `vocab_file`.
    `num_reserved_ids` ids of weight 0 come before them. Of all these, a sampler has every
    `num_shards`-th, from `shard` on, and they must number `range_max`.
    """
    if isinstance(unigrams, Tensor):
        unigrams = unigrams.detach().cpu().double().numpy()
    listed = np.asarray(unigrams, np.float64)
    if bool(vocab_file) == bool(listed.size) or listed.ndim != 1:
        raise ValueError("give either vocab_file, or unigrams as a flat list of weights")
    if num_reserved_ids < 0 or not 0 <= shard < as_size("num_shards", num_shards):
        raise ValueError("num_reserved_ids cannot be negative, and shard must be below num_shards")
    source = (
        (Path(vocab_file), Path(vocab_file).stat().st_mtime_ns) if vocab_file else listed.tobytes()
    )
    distribution = _fixed(source, distortion, num_reserved_ids, num_shards, shard, range_max)
    return _sample(distribution, true_classes, num_true, num_sampled, unique, seed)


def learned_unigram_candidate_sampler(
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int | None = None,
    name: str | None = None,
) -> SampledValues:
    """Sample candidates in proportion to 1 plus their counts as true classes in earlier calls.

    Calls share their counts if all arguments but `true_classes` agree. Nothing saves the counts:
    `fewmax.samplers.Online` goes into a `state_dict`.
    """
    key = (num_true, num_sampled, unique, seed, name)
    distribution = _learned(as_size("range_max", range_max), key)
    values = _sample(distribution, true_classes, num_true, num_sampled, unique, seed)
    distribution.count(
        as_true_classes("true_classes", true_classes, num_true).cpu().numpy().ravel()
    )
    return values


def all_candidate_sampler(
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    seed: int | None = None,
    name: str | None = None,
) -> SampledValues:
    """Return every class below `num_sampled` as a candidate."""
    true_classes = as_true_classes("true_classes", true_classes, num_true)
    check_range("true class", true_classes, as_size("num_sampled", num_sampled))
    ids = torch.arange(num_sampled, device=true_classes.device)
    ones = (torch.ones_like(classes, dtype=torch.float32) for classes in (true_classes, ids))
    return SampledValues(ids, *ones)


def as_true_classes(name: str, classes: Tensor | ArrayLike, num_true: int) -> Tensor:
    classes = torch.as_tensor(classes)
    if classes.is_floating_point() and bool((classes == classes.round()).all()):
        classes = classes.long()  # as Keras hands them over
    classes = as_ids(name, classes)
    if classes.dim() != 2 or classes.shape[1] != as_size("num_true", num_true):
        raise ValueError(
            f"{name} has shape {tuple(classes.shape)}; expected (batch, num_true = {num_true})"
        )
    return classes


def _sample(
    distribution: Distribution,
    true_classes: Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    seed: int | None,
) -> SampledValues:
    true_classes = as_true_classes("true_classes", true_classes, num_true)
    on_cpu, count = true_classes.cpu(), as_size("num_sampled", num_sampled)
    check_range("true class", on_cpu, distribution.size)
    if seed is None:
        random = np.random.default_rng(int(random_integers((), "cpu", None)))
    else:
        random = _seeded(seed)
    if unique:
        ids, tries = distribution.draw_distinct(count, random)
    else:
        ids, tries = distribution.draw(count, random), count
    counts = (
        distribution.expected_counts(classes, count, tries) for classes in (on_cpu.numpy(), ids)
    )
    return SampledValues(
        torch.as_tensor(ids, device=true_classes.device),
        *(torch.tensor(q, dtype=torch.float32, device=true_classes.device) for q in counts),
    )


@functools.lru_cache(maxsize=1024)
def _seeded(seed: int) -> np.random.Generator:
    return np.random.default_rng(seed % 2**64)


@functools.cache
def _learned(size: int, key: object) -> Learned:
    return Learned(size)


@functools.lru_cache(maxsize=4)
def _fixed(
    source: bytes | tuple[Path, int],
    distortion: float,
    reserved: int,
    shards: int,
    shard: int,
    range_max: int,
) -> Fixed:
    hint = ""
    if isinstance(source, bytes):
        weights = np.frombuffer(source)
    else:
        listed, titles = read_weights(source[0])
        weights = np.array(listed)
        if titles:
            hint = f". {source[0]}, line {titles}: if not a title, its end must be a weight"
    if len(invalid := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"weight {invalid[0]} is {weights[invalid[0]]}; it must be finite, 0 or more"
        )
    with np.errstate(all="ignore"):
        weights = np.append(np.zeros(reserved), weights**distortion)[shard::shards]
    if not 0 < weights.sum() < np.inf:
        raise ValueError(f"the weights sum to {weights.sum()} after a distortion of {distortion}")
    if len(weights) != range_max:
        raise ValueError(
            f"range_max is {range_max}, but the weights and reserved ids number {len(weights)}"
            + hint
        )
    return Fixed(weights)
