"""Counts of the most recent targets, updated in O(batch) with no host–device synchronisation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from fewmax._checks import as_size, can_read
from fewmax._compat import active_ddp, backward_pass_id, own_buffers
from fewmax._errors import UnusableState
from fewmax._peers import peers_of
from fewmax.samplers.base import LOCK, NEVER_DRAWN, lookup
from fewmax.samplers.stored import HALF_ROUNDING, StoredSampler, as_num_classes

MIN_MEMORY, MAX_MEMORY, MEMORY_PER_CLASS = 2**20, 2**31 - 1, 4


class CountingSampler(StoredSampler):
    """A ring buffer of the last `memory` targets, and each class's count in it.

    Padding goes to an extra slot and an extra class at the ends, so no shape depends on it.

    The buffers `recent`, `counts` and `seen` are a copy. Its counts are floating-point numbers, as
    an average of counts has a meaning, where an average of rings has none.
    """

    reads_targets = True
    _TABLES = ("_recent", "_counts", "_seen", "_live")
    _STORED = ("recent", "counts", "seen")
    _recent = torch.zeros((), device="cpu")  # (memory + 1,) once built
    _counts: Tensor  # (V + 1,)
    _seen = torch.zeros((), device="cpu")  # (): the targets so far
    _is_mirrored = True  # whether the buffers equal the tables, so that both take the same update
    _live: Tensor | None = None  # the live classes, while some are retired
    _has_default_memory = False

    def __init__(self, num_classes: int, num_samples: int, memory: int | None) -> None:
        super().__init__(as_num_classes(num_classes), num_samples)
        self._has_default_memory = memory is None
        self.memory = MIN_MEMORY if memory is None else as_size("memory", memory)
        self._rebuild()
        self._write_buffers()

    @torch.inference_mode(False)
    def _set_ring(self, ring: Tensor, seen: Tensor) -> None:
        """Set all the tables, from any values. No host–device synchronisation."""
        self._seen, size = seen.long().clamp(min=0), self.num_classes
        is_unused = torch.arange(self.memory + 1, dtype=torch.int32, device=ring.device)
        is_unused = is_unused >= self._seen.clamp(max=self.memory)
        self._recent = ring.int().clamp(0, size - 1).masked_fill_(is_unused, size)
        ones = self._recent.new_ones(1).expand_as(self._recent)
        self._counts = self._recent.new_zeros(size + 1).index_add_(0, self._recent, ones)
        self._counts[size:].zero_()

    def _rebuild(self) -> None:
        ring, seen = self._recent, self._seen
        if self._has_default_memory:
            self.memory = min(max(MIN_MEMORY, MEMORY_PER_CLASS * self.num_classes), MAX_MEMORY)
        if ring.dim() and len(ring) != self.memory + 1:
            self._remember(self._oldest_first())
        else:
            self._set_ring(ring.expand(self.memory + 1), seen)
        self._leave_out_retired()

    def _oldest_first(self) -> Tensor:
        ring, seen = self._recent[:-1], int(self._seen)
        return ring[:seen] if seen <= len(ring) else ring.roll(-(seen % len(ring)))

    def _remember(self, targets: Tensor) -> None:
        """Start the ring anew, with the last of `targets`."""
        targets = targets[-self.memory :]
        ring = torch.nn.functional.pad(targets, (0, self.memory + 1 - len(targets)))
        self._set_ring(ring, self._seen.new_tensor(len(targets)))

    def _leave_out_retired(self) -> None:
        """Forget the retired targets. They would fill the draw until the ring had turned over."""
        self._live = None
        if self._retired is not None:
            is_live, targets = ~self._retired.cpu(), self._oldest_first()
            self._live = is_live.nonzero()[:, 0].int()
            if not (is_kept := is_live[targets]).all():
                self._remember(targets[is_kept])

    def _num_live(self) -> int:
        return self.num_classes if self._live is None else self._live.shape[0]

    def _unless_retired(self, ids: Tensor, log_q: Tensor) -> Tensor:
        if self._retired is None:
            return log_q
        return log_q.masked_fill(lookup(self._retired, ids), NEVER_DRAWN)

    def _stored(self) -> tuple[Tensor, ...]:
        return self._recent, self._counts.float(), self._seen

    def _new_stamp(self) -> list[object]:
        """A write through `.data` shows only in the values."""
        seen = own_buffers(self).get("seen")
        is_free = type(seen) is Tensor and can_read(seen) and not seen.dim()
        return [*super()._new_stamp(), seen.item() if seen is not None and is_free else None]

    def _current(self) -> AbstractContextManager[object]:
        """Bring the tables up to date, and keep other threads from changing them."""
        if torch.compiler.is_compiling():
            return nullcontext()
        self._refresh()
        ddp = active_ddp()  # its broadcast of the first rank's buffers counts as no write
        is_broadcast = ddp and ddp.broadcast_buffers and dist.get_rank(ddp.process_group)
        if is_broadcast and not peers_of(self):
            self._set_ring(self.get_buffer("recent"), self.get_buffer("seen"))
        return LOCK

    def _derive(self, *buffers: Tensor, is_exact: bool) -> None:
        size, (recent, saved, seen) = self.num_classes, (buffer.cpu() for buffer in buffers)
        saved, total = saved[:size].float(), int(seen.long())
        ring = recent[: min(max(total, 0), self.memory)].int()
        counts = ring.clamp(0, size).bincount(minlength=size + 1)[:size]
        agree = saved.isclose(counts.float(), rtol=HALF_ROUNDING) | saved.isposinf()
        if not (total >= 0 and self._is_class(ring).all() and agree.all()):
            ring = self._ring_with(saved.nan_to_num(-1, torch.finfo(torch.float16).max).double())
            total = len(ring)
        ring = torch.nn.functional.pad(ring, (0, self.memory + 1 - len(ring)))
        self._set_ring(ring.to(self._seen.device), self._seen.new_tensor(total))
        self._is_mirrored = False  # an average that is being taken in the buffers goes on

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_recent" not in state:  # a pickle of version 1 has only the buffers
            vars(self).update(state)
            self._rebuild()
            state = vars(self)
        super().__setstate__(state)

    def _ring_with(self, counts: Tensor) -> Tensor:
        """Targets in a fixed random order, with about these counts."""
        if counts.min() < 0 or counts.sum() > (1 + HALF_ROUNDING) * self.memory:
            raise UnusableState("the saved sampler's counts are damaged")
        ends = counts.cumsum(0).round().long()
        ring = torch.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
        order = torch.randperm(len(ring), generator=torch.Generator().manual_seed(0), device="cpu")
        return ring[order[: self.memory]]

    def _remembered(self) -> Tensor:
        """How many targets the ring holds, or 1 if none, for use as a divisor."""
        return self._seen.clamp(1, self.memory)

    def _is_class(self, target: Tensor) -> Tensor:
        return target.clamp(0, self.num_classes - 1) == target

    def _count(self, target: Tensor) -> Tensor:
        """Count the targets of all linked ranks, and return their mean number on a rank."""
        if backward_pass_id() != -1:
            raise RuntimeError(
                f"{type(self).__name__} learns as it draws, so a checkpointed function cannot "
                "repeat its draw; draw outside of the function, and pass candidates="
            )
        target, peers = target.reshape(-1), peers_of(self)
        target = (peers.concatenate(target) if peers else target)[-self.memory :]
        is_class = self._is_class(target)
        if self._retired is not None:
            is_class &= ~lookup(self._retired, target.clamp(0, self.num_classes - 1))
        is_padding, ones = ~is_class, is_class.int()
        slots = ones.cumsum(0).add_(self._seen - 1).remainder_(self.memory)
        slots.masked_fill_(is_padding, self.memory)
        new = target.masked_fill(is_padding, self.num_classes).int()
        old = self._recent.index_select(0, slots)
        changed = torch.cat([old, new]).long()
        self._counts.index_add_(0, changed, torch.cat([-(old < self.num_classes).int(), ones]))
        self._recent.index_copy_(0, slots, new)
        self._seen.add_(count := ones.sum())
        if self._is_mirrored:
            recent, counts, seen = (own_buffers(self)[name] for name in self._STORED)
            recent.index_copy_(0, slots, new)
            counts.index_copy_(0, changed, self._counts.index_select(0, changed).float())
            seen.copy_(self._seen)
            self._mark_current()
        else:
            self._write_buffers()
            self._is_mirrored = True
        return count // peers.size if peers else count
