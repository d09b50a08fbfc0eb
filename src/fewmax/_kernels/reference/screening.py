"""Screening in stock PyTorch, on any device. Shapes are static, and nothing synchronises."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._kernels.problem import Factors
from fewmax._kernels.ragged import padded
from fewmax._kernels.reference.scores import PLAIN, all_scores, paired_scores, widen
from fewmax._kernels.strata import NONE, Chosen, Pool, Strata

# The size of a piece of the pool: its number of scores, and its most classes of one stratum. On a
# CPU a small piece stays in the cache, and elsewhere a large one saves launches.
CPU_PIECE, DEVICE_PIECE = (1 << 20, 16), (1 << 26, 256)
TINY = 1e-30
LOWEST = -3e38


def _random_bits(seed: Tensor, stream: int, *shape: int) -> Tensor:
    """32-bit integers, hashed from the seed, so that a draw is a function of it."""
    bits = torch.arange(torch.Size(shape).numel(), device=seed.device).view(shape)
    for key in (seed, (seed >> 31) + stream * 0x9E3779B9, 0):
        bits = ((bits ^ key) & 0xFFFFFFFF) * 0x2C1B3C6D & 0xFFFFFFFF
        bits = bits ^ bits >> 15
    return bits


def _uniform(bits: Tensor) -> Tensor:
    """Numbers above 0 and below 1, from the highest of 32 bits."""
    return (bits & 0xFFFFFE00).float().add_(256).mul_(2.0**-32)


def scan(factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
    """The strata, and the log û of the pool's probes."""
    budget, deepest = CPU_PIECE if factors.hidden.is_cpu else DEVICE_PIECE
    if pool.members is None:
        rows = max(1, math.ceil(len(factors.weight) / pool.width))
        depth = math.ceil(rows / math.ceil(rows / deepest))
        step = max(1, budget // (depth * pool.width))
    else:  # each example gathers its own rows
        depth = pool.members.shape[1] // pool.width
        step = max(
            1, budget // pool.visits.shape[1] // pool.members.shape[1] // factors.weight.shape[1]
        )
    parts = []
    for start in range(0, max(1, len(pool.visits)), step):
        run = slice(start, start + step)
        part = replace(
            pool, visits=pool.visits[run], skipped=pool.skipped[run], probes=pool.probes[run]
        )
        examples = replace(factors, hidden=factors.hidden[run])
        parts.append(_scan_examples(examples, part, depth, seed ^ start * 0x1E3779B97F4A))
    levels, masses, winners, chances, probed = map(torch.cat, zip(*parts, strict=True))
    return Strata(levels=levels, masses=masses, winners=winners, chances=chances), probed


def _scan_examples(factors: Factors, pool: Pool, depth: int, seed: Tensor) -> tuple[Tensor, ...]:
    """The fields of `Strata` and the probes' scores, by reservoir sampling of pieces of the pool.

    A stratum keeps one piece, and a new piece replaces it with a chance of its share of the mass so
    far. The winner is then drawn from the kept piece alone, since a cumulative sum is slow.
    """
    (count, visits), width = pool.visits.shape, pool.width
    size = len(factors.weight) if pool.members is None else pool.members.shape[1]
    levels = widen(factors.hidden).new_full((count, visits, 1, width), LOWEST)
    masses, kept_levels, kept_starts = (torch.zeros_like(levels) for _ in range(3))
    kept = levels.new_zeros(count, visits, depth, width)
    probed = levels.new_full(pool.probes.shape, -torch.inf)
    origins = pool.visits[..., None] * size
    probes = pool.probes[:, None] - origins
    skipped = padded(pool.skipped, probes.device)[:, None] - origins
    firsts = range(0, size, depth * width)
    # An odd factor permutes the keys, so each example's numbers are uniform and independent.
    keys = _random_bits(seed, 2, len(firsts) + 1, visits, 1, width)
    multipliers = _random_bits(seed, 3, count, 1, 1, 1) >> 1 | 1
    for piece, first in enumerate(firsts):
        scores = _scores(factors, pool, slice(first, first + depth * width))
        if probes.numel():
            places = (probes - first).clamp(0, scores.shape[2] - 1)
            found = scores.gather(2, places).masked_fill(places != probes - first, -torch.inf)
            probed = torch.maximum(probed, found.amax(1))
        if skipped.numel():
            places = (skipped - first).clamp(0, scores.shape[2] - 1)
            drops = torch.where(places == skipped - first, -torch.inf, 0)
            scores.scatter_add_(2, places, drops.to(scores.dtype))
        if missing := depth * width - scores.shape[2]:
            scores = F.pad(scores, (0, missing), value=-torch.inf)
        scores = scores.unflatten(2, (depth, width))

        peaks = torch.maximum(levels, scores.amax(2, keepdim=True))
        weights = _exp_(scores.sub_(peaks))
        added = weights.sum(2, keepdim=True)
        masses, levels = masses * _exp_(levels - peaks) + added, peaks
        # With weights of 0 and 1, `lerp` selects several times as fast as `where`.
        wins = (_uniform(multipliers * keys[piece]) * masses).lt_(added)
        kept.lerp_(weights, wins)
        kept_levels = levels.where(wins > 0, kept_levels)
        kept_starts.lerp_(wins.new_full((), piece), wins)

    ends = kept.cumsum(2)
    points = _uniform(multipliers * keys[-1]) * ends[:, :, -1:]
    picks = ends.le_(points).sum(2, keepdim=True).long().clamp(max=depth - 1)
    chances = (kept.gather(2, picks) * _exp_(kept_levels - levels) / masses)[:, :, 0]
    slots = (kept_starts.long() * depth + picks)[:, :, 0] * width
    slots = (slots + torch.arange(width, device=slots.device)).clamp(max=size - 1)
    blocks = pool.visits.clamp(min=0)[..., None]
    winners = slots.int() if pool.members is None else pool.members[blocks, slots]
    is_padding = (pool.visits == NONE)[..., None]
    levels, masses = levels[:, :, 0], masses[:, :, 0]
    strata = (levels.masked_fill(is_padding, LOWEST), masses.masked_fill(is_padding, 0))
    return *(field.flatten(1) for field in (*strata, winners, chances)), probed


def _exp_(x: Tensor) -> Tensor:
    """In place. A CPU's `exp` is slower than `exp2`, and many times so where it underflows."""
    return x.mul_(math.log2(math.e)).exp2_()


def _scores(factors: Factors, pool: Pool, slots: slice) -> Tensor:
    """log û of some slots of the whole table, or of all slots of each visit: (N, P, slots)."""
    hidden, weight, bias = factors.hidden, factors.weight, factors.bias
    # Without a transform, the matrix product adds the bias.
    transform = None if factors.transform == PLAIN else factors.transform
    members = None if pool.members is None else pool.members[pool.visits.clamp(min=0)]
    rows = slots if members is None else members.clamp(min=0).flatten(1)
    inputs = (hidden, weight[rows], None if bias is None else bias[rows], transform)
    scores = all_scores(*inputs) if members is None else paired_scores(*inputs)
    if pool.retired is not None:
        scores = scores.masked_fill_(pool.retired[rows], -torch.inf)
    scores = scores.unflatten(1, (pool.visits.shape[1], -1))
    return scores if members is None else scores.masked_fill_(members == NONE, -torch.inf)


def choose(strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
    """Group the strata into `count` groups of about equal mass, and keep one winner of each.

    With τ such that Σ min(1, mass / τ) = count, a stratum of mass τ or more is a group by itself.
    The light ones are laid end to end, in units of τ, and go to the unit that holds their middle.
    """
    peak = strata.levels.amax(1, keepdim=True)
    masses = strata.masses * (strata.levels - peak).exp()
    ranks = torch.arange(count, device=masses.device)
    largest, places = masses.topk(min(count, masses.shape[1]))
    tails = F.pad(largest, (0, count - largest.shape[1])).flip(1).cumsum(1)
    tails = tails + masses.scatter(1, places, 0).sum(1, keepdim=True)
    threshold = (tails / (ranks + 1)).amin(1, keepdim=True).clamp(min=TINY)
    shares = (masses / threshold).nan_to_num(0, 0)
    heavy_rank = (shares >= 1).cumsum(1)
    is_heavy = (shares >= 1) & (heavy_rank < count)  # one group is left for the light ones
    light = shares.masked_fill(is_heavy, 0)
    last = count - 1 - is_heavy.sum(1, keepdim=True)
    groups = torch.minimum((light.cumsum(1) - light / 2).long(), last)
    groups = (count - heavy_rank).where(is_heavy, groups)

    # The stratum with the least E / mass, for E ~ Exp(1), wins its group in proportion to mass.
    keys = shares / -_uniform(_random_bits(seed, 1, *shares.shape)).log()
    widths = shares.new_zeros(len(shares), count).scatter_add_(1, groups, shares)
    bars = torch.zeros_like(widths).scatter_reduce_(1, groups, keys, "amax")
    places = torch.arange(shares.shape[1], device=ranks.device) * (keys == bars.gather(1, groups))
    picks = groups.new_zeros(widths.shape).scatter_reduce_(1, groups, places, "amax")
    log_q = (strata.chances.gather(1, picks) * shares.gather(1, picks) / widths).log()
    is_empty, is_broken = ~log_q.isfinite(), ~masses.sum(1, keepdim=True).isfinite()
    ids = strata.winners.gather(1, picks).long().masked_fill(is_empty, NONE)
    groups = groups.gather(1, asked.clamp(min=0))
    widths = widths.gather(1, groups)
    return Chosen(
        ids=ids.masked_fill(is_broken, 0),
        log_q=log_q.masked_fill(is_empty, 0).masked_fill(is_broken, torch.nan),
        groups=groups,
        log_scales=peak + threshold.log() + widths.where(widths > 0, 1).log(),
    )
