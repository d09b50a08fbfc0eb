"""Retire and restore a head's classes.

That changes the sampler's Q. Where the scores include log Q, the bias takes the difference.
"""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fewmax._compat import own_buffers, own_parameters
from fewmax._core.catalogue.growth import check_free_memory
from fewmax._core.catalogue.retired import as_classes
from fewmax._heads.base import HeadBase, device_of_head
from fewmax._heads.table import checked_tables, tables_of
from fewmax._peers import is_dtensor
from fewmax.optim.growth import padded
from fewmax.optim.retired import RetiredRows, watch
from fewmax.optim.state import float_type
from fewmax.samplers import Sampler

SAMPLER_BYTES = 44  # for each class, at the peak of building a sampler's tables
NEGLIGIBLE_BIAS = 1e-5
_retired_rows = WeakIdKeyDictionary()  # by a head's flags


def retired_copy(head: HeadBase) -> Tensor:
    if head.retired_flags is not None:
        return head.retired_flags.clone()
    device = device_of_head(head)
    return torch.zeros(
        head.num_classes, dtype=torch.bool, device="cpu" if device.type == "meta" else device
    )


@torch.inference_mode(False)
@torch.no_grad()
def mark(head: HeadBase, ids: Tensor | Iterable[int], *, is_retired: bool) -> None:
    with head.placement.agreeing(device_of_head(head)) as agreed:
        if head.has_table:
            checked_tables(head)
        check_bias_can_shift(head, "retire classes")
        flags, ids = retired_copy(head), as_classes(ids, head.num_classes)
        flags[ids.to(flags.device)] = is_retired
        if flags.all():
            raise ValueError(f"that would retire all {len(flags)} classes")
        agreed.append(zlib.crc32(ids.unique().numpy().tobytes()))
        needed = 0 if head.sampler is None else SAMPLER_BYTES * head.num_classes
        check_free_memory(needed, 0, f"a head of {head.num_classes:,} classes")
    if not flags.equal(retired_copy(head)):
        before = corrections(head, head.sampler, head.retired_flags)
        set_retired(head, flags if flags.any() else None)
        shift_bias(head, before, corrections(head, head.sampler, head.retired_flags))


def set_retired(head: HeadBase, flags: Tensor | None, *, tell_sampler: bool = True) -> None:
    if (sampler := head.sampler) is not None and tell_sampler and flags is not head.retired_flags:
        try:
            sampler.observe_retired(flags)
        except BaseException:
            sampler.observe_retired(head.retired_flags)  # a part may have followed already
            raise
    head.retired_flags = flags
    head.num_retired = 0 if flags is None else int(flags.count_nonzero())
    if sampler is not None:
        sampler.num_retired = head.num_retired
    if flags is not None and head.has_table:
        watch(head, retired_rows)
        retired_rows(head)  # now, so that no step has to synchronise


def retired_rows(head: HeadBase) -> dict[Tensor, RetiredRows]:
    """For the optimizers, which spare them weight decay. They are found once for each change."""
    weight: Any = own_parameters(head).get("weight")
    flags, placement = head.retired_flags, head.placement
    if flags is None or weight is None or weight.is_meta:
        return {}
    if len(weight) != placement.num_rows(head.num_classes):  # a tied layer's owner has resized it
        return {}
    local, found = weight.to_local() if is_dtensor(weight) else weight, _retired_rows.get(flags)
    if found is None or (len(found.flags), found.flags.device) != (len(local), local.device):
        by_row = placement.updated_rows(flags.to(local.device), weight)
        found = _retired_rows[flags] = RetiredRows(flags=by_row, numbers=by_row.nonzero()[:, 0])
    return dict.fromkeys(tables_of(head).values(), found)


def check_bias_can_shift(head: HeadBase, action: str) -> None:
    if head.loss.omits_log_q and not head.has_table:
        raise ValueError(
            f"under {head.loss!r} a TwoTowerHead cannot {action}: that changes the log Q in "
            "every score, and it has no bias to take the difference. Use another loss"
        )
    if head.loss.omits_log_q and head.placement.is_under_fsdp:
        raise TypeError(
            f"under {head.loss!r} a head cannot {action} after fully_shard; do that first"
        )


def corrections(head: HeadBase, sampler: Sampler | None, retired: Tensor | None) -> Tensor | None:
    """What the sampler's log Q adds to each row's score. A retired class has that in its bias."""
    if sampler is None or not head.loss.omits_log_q or head.weight.is_meta:
        return None
    classes = head.placement.row_classes(sampler.num_classes, head.weight.device)
    added = head.loss.correction(sampler.log_q(classes))
    return added if retired is None else added.masked_fill(retired[classes], 0)


@torch.no_grad()
def shift_bias(
    head: HeadBase, before: Tensor | None, after: Tensor | None, typical: Tensor | None = None
) -> None:
    """Keep the scores as they were, across a change of `corrections`.

    The biases of new rows were initialised assuming the mean log Q of the `typical` rows. A head
    without a bias gets a fixed one, for as long as that is not zero.
    """
    if before is None or after is None:
        return
    start = 0 if typical is None else before[typical[typical < len(before)]].mean()
    set_fixed_bias(head, True)
    assert head.bias is not None
    head.bias.add_((padded(before, len(after), start) - after).nan_to_num(0, 0, 0))
    is_zero = has_fixed_bias(head) and bool(head.bias.abs().max() < NEGLIGIBLE_BIAS)
    if head.placement.holds_everywhere(is_zero, head.bias.device):
        set_fixed_bias(head, False)


def has_fixed_bias(head: HeadBase) -> bool:
    return "bias" in own_buffers(head)


@torch.inference_mode(False)
def set_fixed_bias(head: HeadBase, is_needed: bool) -> None:
    """It is a buffer, so the head's parameters, and what optimizers saved, stay the same."""
    if is_needed and head.bias is None:
        own_parameters(head).pop("bias", None)
        zeros = head.weight.new_zeros(len(head.weight), dtype=float_type(head.weight))
        head.register_buffer("bias", zeros)
    elif not is_needed and own_buffers(head).pop("bias", None) is not None:
        head.register_parameter("bias", None)
