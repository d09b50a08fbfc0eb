"""The collective operations in use, which both NCCL and gloo support."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from fewmax._checks import refuse_second_derivatives
from fewmax._errors import InputError
from fewmax._peers import is_running

Result = TypeVar("Result")
# The types that both NCCL and gloo send. Others, such as int16, travel as bytes.
SENDABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int32, torch.int64),
)


def _sendable(values: Tensor) -> Tensor:
    """The memory of a contiguous tensor, with the same first dimension."""
    return values if values.dtype in SENDABLE else values.unsqueeze(-1).view(torch.uint8)


class Ranks:
    """A process group. Every rank must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if not is_running():
            raise RuntimeError(
                "this needs a process group: start the program with torchrun, and call "
                "torch.distributed.init_process_group() first"
            )
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def members(self) -> list[int]:
        return dist.get_process_group_ranks(self.group or dist.group.WORLD)

    def sum(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def copy_from_first(self, values: Tensor) -> None:
        whole = values.detach().contiguous()
        dist.broadcast(_sendable(whole), group=self.group, group_src=0)
        if not values.is_contiguous():
            values.detach().copy_(whole)

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's `values`, stacked."""
        gathered = values.new_empty(self.size, values.numel())
        if values.numel():
            own = _sendable(values.contiguous().view(-1))
            dist.all_gather(list(_sendable(gathered)), own, group=self.group)
        return gathered.view(self.size, *values.shape)

    def from_first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first rank. All get its result, or its `InputError`."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except InputError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def gather_numbers(self, numbers: Sequence[int], device: torch.device) -> list[list[int]]:
        """For each of `numbers`, every rank's. A GPU synchronises."""
        return self.gather(torch.tensor(numbers, device=device)).T.tolist()

    def concatenate(self, values: Tensor, lengths: list[int] | None = None) -> Tensor:
        """Every rank's `values`, which may differ in length. The gradient is the ranks' sum."""
        lengths = lengths or self.gather_numbers([len(values)], values.device)[0]
        return self.exchange(torch.cat([values] * self.size), [len(values)] * self.size, lengths)

    def exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` rows to rank r, and get `received[r]` from it. It is differentiable."""
        return _Exchange.apply(values, sent, received, self)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, sent: list[int], received: list[int], ranks: Ranks
    ) -> Tensor:
        ctx.reverse = (received, sent, ranks)
        arrived = values.new_empty(sum(received), *values.shape[1:])
        buffers = _sendable(arrived), _sendable(values.contiguous())
        dist.all_to_all_single(*buffers, received, sent, group=ranks.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use a plain Head")
        return _Exchange.apply(grad, *ctx.reverse), None, None, None


class MappedGradient(torch.autograd.Function):
    """`apply(tensor, function)` is the tensor, whose gradient goes through the function."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.function = function
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.function(grad), None
