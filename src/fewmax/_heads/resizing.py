"""Change the number of a head's classes or an embedding's rows, whole or not at all."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewmax._checks import as_size
from fewmax._core.catalogue import growth
from fewmax._core.catalogue.retired import check_new_size, resized_flags
from fewmax._core.loss.adaptive import check_adaptive
from fewmax._heads import retiring
from fewmax._heads.base import HeadBase, check_sampler, device_of_head
from fewmax._heads.table import checked_tables, follow_ties, tables_of
from fewmax._peers import link, peers_of
from fewmax.optim.growth import by_row, padded, resized_state, states_of
from fewmax.samplers import Sampler

Optimizers = Optimizer | Iterable[Optimizer] | None


class ResizedTables:
    """New data, gradients and optimizer state for some tables. Nothing changes until `commit`.

    Args:
        typical: the rows that new ones resemble.
        owner: what messages call the tables' layer.
        other_bytes: the memory that the caller needs besides.
    """

    def __init__(
        self,
        tables: list[Tensor],
        rows: int,
        optimizers: Optimizers,
        *,
        typical: Tensor,
        cosine: bool = False,
        owner: str = "head",
        other_bytes: int = 0,
    ) -> None:
        states = states_of(optimizers, tables, owner)
        # This checks the host's memory. A GPU's allocator raises by itself.
        tensors = [*tables, *(table.grad for table in tables)]
        tensors += [value for _, state, _ in states for value in by_row(state).values()]
        held = [t for t in tensors if t is not None and t.is_cpu and not t.is_sparse]
        needed = other_bytes + sum(t[0].nbytes * rows for t in held if len(t) != rows)
        growth.check_free_memory(needed, sum(t.nbytes for t in held), f"the {owner}'s new size")

        changed = [table for table in tables if len(table) != rows]
        self._data = {table: growth.with_rows(table, rows, typical, cosine) for table in changed}
        self._grads = {t: padded(t.grad, rows) for t in changed if t.grad is not None}
        self._states = [
            (state, resized_state(state, self._data.get(table, table), group))
            for table, state, group in states
        ]

    def commit(self) -> None:
        for table, data in self._data.items():
            growth.replace_data(table, data, self._grads.get(table))
        for state, resized in self._states:
            state.update(resized)


@torch.inference_mode(False)
@torch.no_grad()
def resize(head: HeadBase, size: int, optimizers: Optimizers, sampler: Sampler | None) -> None:
    tables = typical = None
    with head.placement.agreeing(device_of_head(head)) as agreed:
        agreed.append(size := as_size("num_classes", size))
        check_new_size(size, retiring.retired_copy(head), head.ignore_index)
        if head.has_table:
            tables, typical = _resized_tables(head, size, optimizers)
        retiring.check_bias_can_shift(head, "be resized")
        flags = resized_flags(head.retired_flags, size)
        keeps_default = head.has_default_sampler and sampler is None
        sampler = _resized_sampler(head, sampler, size, flags)
        before = retiring.corrections(head, head.sampler, head.retired_flags)
        after = retiring.corrections(head, sampler, flags)

    if tables is not None:
        tables.commit()
    if sampler is not None and (peers := peers_of(head.sampler or head)):
        for part in sampler.modules():
            link(part, peers)
    head.num_classes, head.sampler, head.has_default_sampler = size, sampler, keeps_default
    for tie in head.ties:
        tie.report_size(head.weight)
    retiring.set_retired(head, flags, tell_sampler=False)
    retiring.shift_bias(head, before, after, typical)


def typical_rows(
    head: HeadBase, weight: Tensor, bias: Tensor | None, retired: Tensor | None
) -> Tensor:
    """`growth.typical_rows` of this process's rows, for `retired` flags by class."""
    if retired is not None and not weight.is_meta:
        retired = retired[head.placement.row_classes(len(retired), retired.device)]
        retired = resized_flags(retired, len(weight))  # a tied layer may have grown it first
    return growth.typical_rows(weight, bias, retired)


def _resized_tables(
    head: HeadBase, size: int, optimizers: Optimizers
) -> tuple[ResizedTables, Tensor]:
    follow_ties(head)
    if head.placement.is_under_fsdp:
        raise TypeError("a head cannot be resized after fully_shard; do that first")
    if len(head.weight) != (rows := head.placement.num_rows(size)):
        checked_tables(head)  # unless the owner of a tied layer has resized it first
    typical = typical_rows(head, head.weight, head.bias, head.retired_flags)
    # A new sampler starts as a copy of the old one.
    for_sampler = 0 if head.sampler is None else retiring.SAMPLER_BYTES * (size + head.num_classes)
    tables = list(tables_of(head).values())
    resized = ResizedTables(
        tables, rows, optimizers, typical=typical, cosine=head.cosine, other_bytes=for_sampler
    )
    return resized, typical


def _resized_sampler(
    head: HeadBase, given: Sampler | None, size: int, retired: Tensor | None
) -> Sampler | None:
    """The `given` sampler, made ready for the head, or else the head's own, resized."""
    old, new = head.sampler, given
    if new is None:
        if old is None or size == head.num_classes:
            return old
        try:
            new = old.with_num_classes(size)
        except NotImplementedError as error:
            raise NotImplementedError(f"{error}; or pass a new one as sampler=") from None
    check_sampler(head, new, size)
    if new.is_adaptive:
        check_adaptive(head.loss)
    if old is not None:
        new.take_over(old)
    if old is None or new.training != old.training:
        new.train((old or head).training)
    new.to(device_of_head(head)).observe_retired(retired)
    return new
