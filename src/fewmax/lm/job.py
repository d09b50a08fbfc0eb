"""What training asks of its processes. `Job` is one process, and `TorchrunJob` several."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result")


class Job:
    """All ranks of a job make these calls together, with tensors on the CPU."""

    rank, size = 0, 1
    on_this_machine = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def shard_of(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def once(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank, however long it takes. All get its result or its error."""
        return work()

    def sum(self, values: Tensor) -> Tensor:
        return values

    def concatenate(self, values: Tensor) -> Tensor:
        return values

    def wrap(self, network: nn.Module) -> Callable[..., Any]:
        """What a training step calls in place of `network`."""
        return network

    def seed_step(self, seed: int, step: int, *, shared: bool = False) -> None:
        """Seed a step's random numbers: differently on each rank, unless `shared`."""
