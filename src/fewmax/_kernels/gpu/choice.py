"""Keep m of each example's winners, in one launch. `reference/screening.py` has the definition."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import exp, load_each
from fewmax._kernels.gpu.launch import TILE_SIZE, launch, next_power_of_two
from fewmax._kernels.reference import screening
from fewmax._kernels.strata import Chosen, Strata

TINY, LOWEST = tl.constexpr(screening.TINY), tl.constexpr(screening.LOWEST)


@triton.jit
def _threshold(masses: tl.tensor, count: tl.tensor) -> tl.tensor:
    """τ, for which Σ min(1, mass / τ) is `count`. Each round finds more of the heavy strata."""
    threshold, known = tl.maximum(tl.sum(masses) / count, TINY), 0
    heavy = tl.sum((masses >= threshold).to(tl.int32))
    while (heavy > known) & (heavy < count):
        light = tl.sum(tl.where(masses >= threshold, 0.0, masses))
        threshold, known = tl.minimum(threshold, tl.maximum(light / (count - heavy), TINY)), heavy
        heavy = tl.sum((masses >= threshold).to(tl.int32))
    return threshold


@triton.jit
def _sum_where(labels: tl.tensor, wanted: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For each of `wanted`, the sum of the values with that label."""
    return tl.sum(tl.where(labels[None, :] == wanted[:, None], values[None, :], 0), 1)


@triton.jit(do_not_specialize=["size", "count", "num_asked"])
def _choose(
    levels: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    chances: tl.tensor,
    asked: tl.tensor,
    seed: tl.tensor,
    ids: tl.tensor,
    log_q: tl.tensor,
    asked_groups: tl.tensor,
    log_scales: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    num_asked: tl.tensor,
    STRATA: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    example, strata = tl.program_id(0).to(tl.int64), tl.arange(0, STRATA)
    first = example * size
    level = tl.load(levels + first + strata, strata < size, other=LOWEST)
    peak = tl.max(level)
    mass = load_each(masses, first + strata, strata < size) * exp(level - peak)
    is_finite = tl.sum(mass) < float("inf")
    mass = tl.where(is_finite, mass, 0.0)
    threshold = _threshold(mass, count)
    shares = mass / threshold
    heavy_rank = tl.cumsum((shares >= 1).to(tl.int32))
    is_heavy = (shares >= 1) & (heavy_rank < count)  # one group is left for the light ones
    light, last = tl.where(is_heavy, 0.0, shares), count - 1 - tl.sum(is_heavy.to(tl.int32))
    middles = tl.minimum(tl.cumsum(light) - light / 2, last.to(tl.float32))
    groups = tl.where(is_heavy, count - heavy_rank, middles.to(tl.int32))

    # The stratum with the least E / mass, for E ~ Exp(1), wins its group in proportion to mass.
    random = tl.rand(tl.load(seed) ^ (4 << 32), (first + strata).to(tl.int32))
    keys = shares / -tl.log(tl.minimum(tl.maximum(random, TINY), 1 - 2.0**-20))
    for start in range(0, count, BLOCK):
        wanted = start + tl.arange(0, BLOCK)
        picks = tl.argmax(tl.where(groups[None, :] == wanted[:, None], keys[None, :], -1.0), 1)
        widths = _sum_where(groups, wanted, shares)
        is_filled = (widths > 0) & (picks < size)
        chance = load_each(chances, first + picks, is_filled) * _sum_where(strata, picks, shares)
        found = tl.log(chance / widths)
        is_filled &= found > float("-inf")
        drawn = tl.load(winners + first + picks, is_filled, other=-1)
        found = tl.where(is_finite, tl.where(is_filled, found, 0.0), float("nan"))
        tl.store(ids + example * count + wanted, tl.where(is_finite, drawn, 0), wanted < count)
        tl.store(log_q + example * count + wanted, found, wanted < count)

    if asked is not None:
        unit = tl.where(is_finite, peak + tl.log(threshold), float("nan"))
        for start in range(0, num_asked, BLOCK):
            places = example * num_asked + start + tl.arange(0, BLOCK)
            present = start + tl.arange(0, BLOCK) < num_asked
            listed = tl.maximum(tl.load(asked + places, present, other=0), 0).to(tl.int32)
            its_groups = _sum_where(strata, listed, groups)
            its_widths = _sum_where(groups, its_groups, shares)
            scales = unit + tl.log(tl.where(its_widths > 0, its_widths, 1.0))
            tl.store(asked_groups + places, its_groups, present)
            tl.store(log_scales + places, scales, present)


def choose(strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
    """For at least one example, with at most TILE_SIZE strata."""
    (examples, size), new = strata.levels.shape, strata.levels.new_empty
    chosen = Chosen(
        ids=new(examples, count, dtype=torch.long),
        log_q=new(examples, count),
        groups=new(asked.shape, dtype=torch.long),
        log_scales=new(asked.shape),
    )
    fields, block = (
        (strata.levels, strata.masses, strata.winners, strata.chances),
        next_power_of_two(size),
    )
    inputs = (
        *(field.contiguous() for field in fields),
        asked.contiguous() if asked.numel() else None,
    )
    answers = (chosen.groups, chosen.log_scales) if asked.numel() else (None, None)
    outputs = (chosen.ids, chosen.log_q, *answers)
    numbers, constants = (size, count, asked.shape[1]), (block, TILE_SIZE // block)
    launch(_choose, (examples,), (*inputs, seed, *outputs), numbers, constants)
    return chosen
