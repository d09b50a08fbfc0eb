"""A draw from alias tables, with its log Q and the targets', in one launch.

`reference/backend.py` has the definition, which gives the same classes for the same random numbers.
It takes 16 launches, where the rest of a step with a shared draw takes 27.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._compat import never_compiled
from fewmax._kernels.gpu.blocks import load_each, program_range, within
from fewmax._kernels.gpu.launch import ceil_div, launch
from fewmax._kernels.reference.backend import AliasTables
from fewmax.candidates import Candidates

BLOCK = 256


@triton.jit(do_not_specialize=["num_classes", "num_strata", "num_draws", "num_targets", "aliases"])
def _draw(
    random: tl.tensor,
    target: tl.tensor,
    slot_classes: tl.tensor,
    slot_thresholds: tl.tensor,
    stratum_bounds: tl.tensor,
    class_log_q: tl.tensor,
    class_strata: tl.tensor,
    ids: tl.tensor,
    log_q: tl.tensor,
    target_log_q: tl.tensor,
    replaces: tl.tensor,
    num_classes: tl.tensor,
    num_strata: tl.tensor,
    num_draws: tl.tensor,
    num_targets: tl.tensor,
    aliases: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    places = program_range(BLOCK)
    drawing, is_target = places < num_draws, places < num_targets
    picks = tl.load(random + places, drawing, other=0)
    coins = tl.load(random + num_draws + places, drawing, other=0)
    known = tl.load(target + places, is_target, other=0)
    known = tl.minimum(tl.maximum(known, 0), num_classes - 1)

    bounds = stratum_bounds + places % num_strata
    first = tl.load(bounds)
    slots = first + picks % tl.maximum(tl.load(bounds + 1) - first, 1)
    is_slot = drawing & within(slots, num_classes)  # tables from a damaged file may point anywhere
    takes_alias = coins >= tl.load(slot_thresholds + aliases * slots, is_slot, other=0)
    entries = (1 + aliases) * slots + aliases * takes_alias.to(tl.int64)
    drawn = tl.load(slot_classes + entries, is_slot, other=-1)
    tl.store(log_q + places, load_each(class_log_q, drawn, within(drawn, num_classes)), drawing)
    tl.store(ids + places, drawn, drawing)

    tl.store(target_log_q + places, load_each(class_log_q, known, is_target), is_target)
    if replaces is not None:
        tl.store(replaces + places, tl.load(class_strata + known, is_target), is_target)


@never_compiled
def draw(random: Tensor, target: Tensor, tables: AliasTables, stratified: bool) -> Candidates:
    """`random` is (2, ...): picks and coins."""
    thresholds, bounds = tables.slot_thresholds, tables.stratum_bounds
    class_log_q = tables.class_log_q
    target, ids = target.contiguous(), random.new_empty(*random.shape[1:])
    log_q = torch.empty_like(ids, dtype=class_log_q.dtype)
    target_log_q = torch.empty_like(target, dtype=class_log_q.dtype)
    replaces = torch.empty_like(target) if stratified else None
    sizes = (class_log_q.numel(), bounds.numel() - 1, ids.numel(), target.numel())
    if count := max(ids.numel(), target.numel()):
        inputs = (tables.slot_classes, thresholds, bounds, class_log_q, tables.class_strata)
        tensors = (random, target, *inputs, ids, log_q, target_log_q, replaces)
        aliases = int(thresholds.numel() > 1)  # for each slot
        launch(_draw, (ceil_div(count, BLOCK),), tensors, (*sizes, aliases), (BLOCK,))
    return Candidates(ids=ids, log_q=log_q, target_log_q=target_log_q, replaces=replaces)
