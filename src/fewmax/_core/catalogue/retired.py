"""The flags of retired classes, and how training leaves them out without synchronising."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import as_ids, can_read, check_device, check_holds, check_range
from fewmax._core.class_lists import with_removed
from fewmax.candidates import Candidates


def as_classes(ids: Tensor | Iterable[int], num_classes: int) -> Tensor:
    """The ids as a flat tensor on the CPU, checked for range."""
    is_array = isinstance(ids, Tensor | np.ndarray | np.integer)  # a pandas Series is not
    ids = torch.as_tensor(ids if is_array else list(ids), device="cpu")
    ids = as_ids("ids", ids if ids.numel() else ids.long()).reshape(-1)
    check_range("class", ids, num_classes)
    return ids


@torch.inference_mode(False)
def resized_flags(retired: Tensor | None, size: int) -> Tensor | None:
    if retired is None or len(retired) == size:
        return retired
    return F.pad(retired, (0, size - len(retired))) if retired[:size].any() else None


def check_new_size(size: int, retired: Tensor, ignore_index: int) -> None:
    old = len(retired)
    if size < old and not (dropped := retired[size:]).all():
        raise ValueError(
            f"num_classes is {size}, which would drop the live class "
            f"{size + int(dropped.byte().argmin())}; only retired classes at the end can go"
        )
    if min(size, old) <= ignore_index < max(size, old):
        raise ValueError(
            f"ignore_index is {ignore_index}, a class at only one of the sizes "
            f"{old} and {size}; set head.ignore_index to another value first"
        )
    if size < old and retired[:size].all():
        raise ValueError(f"the first {size} classes are all retired")


def is_retired(ids: Tensor, retired: Tensor) -> Tensor:
    """False for an id out of range, which is left for the loss to name."""
    known = ids.clamp(0, retired.shape[0] - 1)
    # Indexing by a single id would synchronise.
    return retired.index_select(0, known.reshape(-1)).view(ids.shape) & (known == ids)


def check_live(target: Tensor, retired: Tensor, ignore_index: int) -> None:
    """Raise if a target is retired. CUDA asserts it without synchronising."""
    check_device("target", target := as_ids("target", target), retired)
    is_gone = is_retired(target, retired) & (target != ignore_index)
    problem = "is a retired class; replace it with ignore_index, or bring it back with restore_"
    check_holds(
        ~is_gone.any(), f"a target {problem}", lambda: f"target {target[is_gone][0]} {problem}"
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
