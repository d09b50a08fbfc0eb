"""Keep retired classes out of training. No host-device synchronisation."""

from dataclasses import replace

import torch
from torch import Tensor

from fewmax._checks import as_ids, can_read, check_device, is_checked_on_device
from fewmax._compat import assert_on_device
from fewmax._core.class_lists import with_removed
from fewmax.candidates import Candidates
from fewmax.samplers.base import lookup


def is_retired(ids: Tensor, retired: Tensor) -> Tensor:
    """False for an id out of range, which is left for the loss to name."""
    known = ids.clamp(0, retired.shape[0] - 1)
    return lookup(retired, known) & (known == ids)


def check_live(target: Tensor, retired: Tensor, ignore_index: int) -> None:
    """Raise if a target is retired. CUDA asserts it without synchronising."""
    check_device("target", target := as_ids("target", target), retired)
    is_gone = is_retired(target, retired) & (target != ignore_index)
    if is_checked_on_device(target):
        assert_on_device(~is_gone.any(), "fewmax: a target is a retired class")
    elif is_gone.any():
        raise ValueError(
            f"target {int(target[is_gone][0])} is a retired class; replace it with "
            f"ignore_index ({ignore_index}), or bring it back with restore_"
        )


def without_retired(
    candidates: Candidates, retired: Tensor, target: Tensor, ignore_index: int
) -> Candidates:
    """For flat candidates. To remove a class is to give it a score of −∞, so no Q changes."""
    is_gone = is_retired(candidates.ids, retired)
    if not target.numel() or (can_read(is_gone) and not is_gone.any()):
        return candidates
    # They borrow a real target, or a retired row would get a spurious optimizer update.
    flat = target.reshape(-1)
    real = flat.index_select(0, (flat != ignore_index).int().argmax(0, keepdim=True))
    ids = torch.where(is_gone, real.clamp(0, retired.shape[0] - 1), candidates.ids)
    live = replace(candidates, ids=ids, log_q=candidates.log_q.masked_fill(is_gone, 0))
    return with_removed(live, is_gone.expand(target.shape[0], ids.shape[-1]).contiguous())
