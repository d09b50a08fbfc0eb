"""Counts of the most recent targets, kept at a cost that ignores V and without a wait."""

import torch
from torch import Tensor

from fewmax._checks import as_size
from fewmax._peers import peers_of
from fewmax.samplers.adaptive import AdaptiveSampler
from fewmax.samplers.base import MAX_CLASSES, check_fits_int32

MIN_MEMORY, MEMORY_PER_CLASS = 1 << 20, 4


class CountingSampler(AdaptiveSampler):
    """A ring of the last `memory` targets, and each class's count in it.

    Padding is sent to one more place and one more class at the ends, so no shape depends on it.
    """

    reads_targets = True
    recent: Tensor  # (memory + 1,)
    counts: Tensor  # (V + 1,)
    seen: Tensor  # (): the targets so far

    def __init__(self, num_classes: int, num_samples: int, memory: int | None) -> None:
        super().__init__(num_classes, num_samples)
        check_fits_int32(num_classes)
        if memory is None:
            memory = min(max(MIN_MEMORY, MEMORY_PER_CLASS * self.num_classes), MAX_CLASSES)
        self.memory = as_size("memory", memory)
        with torch.device("cpu"):  # tables on the meta device would have no values to go back to
            empty = torch.full((self.memory + 1,), self.num_classes, dtype=torch.int32)
            self.register_buffer("recent", empty)
            self.register_buffer("counts", torch.zeros(self.num_classes + 1, dtype=torch.int32))
            self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def _remembered(self) -> Tensor:
        return self.seen.clamp(max=self.memory)

    def _is_class(self, target: Tensor) -> Tensor:
        return (target >= 0) & (target < self.num_classes)

    def _count(self, target: Tensor) -> Tensor:
        """Learn the targets of all linked ranks, and return their mean number on a rank."""
        if torch._C._current_graph_task_id() != -1:
            raise RuntimeError(
                f"{type(self).__name__} learns as it draws, so a checkpointed function cannot "
                "repeat its draw; draw outside of the function, and pass candidates="
            )
        target, peers = target.reshape(-1), peers_of(self)
        target = (peers.concatenate(target) if peers else target)[-self.memory :]
        is_class = self._is_class(target)
        places = (self.seen + is_class.cumsum(0) - 1) % self.memory
        places = torch.where(is_class, places, self.memory)
        new = torch.where(is_class, target, self.num_classes).int()
        ones = is_class.int()
        old = self.recent.take(places)
        self.counts.index_add_(0, old, -(old < self.num_classes).int()).index_add_(0, new, ones)
        self.recent.index_copy_(0, places, new)
        self.seen.add_(count := ones.sum())
        return count // peers.size if peers else count
