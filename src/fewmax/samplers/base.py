"""The base class of samplers, and helpers that they share."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch import distributed as dist

from fewmax._checks import as_ids, as_size, check_range
from fewmax._compat import hold_across_forks, never_compiled
from fewmax._core.scores import Scores
from fewmax._kernels.cpu.alias import RANDOM_RANGE
from fewmax._peers import is_running
from fewmax.candidates import Candidates

ODD_MULTIPLIER = 0x1E3779B97F4A7C15
NEVER_DRAWN = math.log(torch.finfo(torch.float32).tiny)  # the log Q of a retired class
LOCK = threading.RLock()  # one for all samplers, since mixtures can share parts
hold_across_forks(LOCK)


def drawing_from(generator: torch.Generator | None) -> dict[str, Any]:
    """Keyword arguments. With `generator=None`, torch.compile cannot draw a dynamic shape."""
    return {} if generator is None else {"generator": generator}


def random_integers(
    shape: tuple[int, ...], device: torch.device | str, generator: torch.Generator | None
) -> Tensor:
    """Uniform below RANDOM_RANGE. Without `generator`, ranks that share a seed get their own."""
    random = torch.randint(RANDOM_RANGE, shape, device=device, **drawing_from(generator))
    if generator is None and is_running() and dist.get_rank():
        # A one-to-one scramble needs no state, so checkpoints and CUDA graphs need no care.
        random = random * pow(ODD_MULTIPLIER, dist.get_rank(), RANDOM_RANGE) & (RANDOM_RANGE - 1)
        return random ^ (random >> 31)
    return random


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """`table.take(ids)`, which MPS lacks. `table[ids]` would synchronise for a single id."""
    return table.index_select(0, ids.reshape(-1)).view(ids.shape)


def moved_flags(flags: Tensor | None, fn: Callable[[Tensor], Tensor]) -> Tensor | None:
    """For a module's `_apply`, and a tensor that is no buffer. It never loses its values."""
    if flags is None or (device := fn(flags.new_empty(0)).device).type == "meta":
        return flags
    with torch.inference_mode(False):
        return flags.to(device)


def count_examples(target: Tensor, hidden: Tensor | None) -> int:
    """The batch size. Only `hidden` can show that the targets come in lists."""
    has_lists = hidden is not None and hidden.dim() == target.dim()
    return math.prod(target.shape[:-1]) if has_lists else target.numel()


class Sampler(nn.Module, ABC):
    """The base class of samplers: a module that draws candidates and knows their log Q.

    A subclass defines `log_q`, and `forward` or, if it learns, `draw_before_update` and
    `update_after_draw`. Buffers follow `.to(device)` but keep their values through `.half()` and
    `to_empty`.

    Attributes:
        reads_targets: the draw depends on the targets, so a head hands it padding as an id that
            is out of range, even where `ignore_index` is a class.
        reads_hidden: the draw may use the values of `hidden`, so a head zeroes those of padding.
    """

    reads_targets = False
    reads_hidden = True
    num_retired = 0  # by the last head that changed its retired classes

    def __init__(self, num_classes: int, num_samples: int) -> None:
        super().__init__()
        is_split = self._defines("update_after_draw") or not self._defines("forward")
        if is_split and not self._defines("draw_before_update"):
            name = type(self).__name__
            raise TypeError(f"{name} must define forward or, if it learns, draw_before_update")
        self.num_classes = as_size("num_classes", num_classes)
        self.num_samples = as_size("num_samples", num_samples)
        self._tables_before_meta: dict[str, Tensor] = {}

    @never_compiled  # a compiled backward pass could read state that the update has changed
    def forward(
        self,
        target: Tensor,
        *,
        hidden: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        """Draw candidates for `target`, which may hold padding.

        `hidden` is for samplers that adapt to the context, and shows whether the targets come in
        lists. Without `generator`, draws follow `torch.manual_seed` and the rank.
        """
        target = as_ids("target", target)
        with LOCK:
            candidates = self.draw_before_update(target, hidden, generator)
            self.update_after_draw(target, hidden)
        return candidates

    @abstractmethod
    def log_q(self, ids: Tensor) -> Tensor:
        """The log of the expected count of each of `ids` in one draw."""

    def draw_before_update(
        self, target: Tensor, hidden: Tensor | None, generator: torch.Generator | None
    ) -> Candidates:
        """The first half of a call: a draw, whose Q holds until `update_after_draw`."""
        return self(target, hidden=hidden, generator=generator)

    def update_after_draw(self, target: Tensor, hidden: Tensor | None) -> None:
        """The second half of a call: learn from the batch, usually only if `self.training`."""

    def log_q_in_draw(self, ids: Tensor, target: Tensor, hidden: Tensor | None) -> Tensor:
        """`log_q` in the draw just made for this batch, which `Mixed` asks for before the update.

        `ids` is (M,) for a draw that the batch shares, or (N, M) with a row for each example.
        """
        return self.log_q(ids)

    def draw_from_scores(
        self,
        scores: Scores,
        hidden: Tensor,
        target: Tensor,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        """The draw that a head asks for. By default it runs `observe_table` and then the sampler.

        An adaptive sampler overrides it, to draw from `scores.log_prob(hidden)` or `scores.table`.
        """
        if self.training and self.reads_table and not (table := scores.table).is_computed:
            bias = None if table.bias is None else table.bias.detach()
            self.observe_table(table.weight.detach(), bias, table.shard_classes())
        return self(target, hidden=hidden, **drawing_from(generator))

    def create_state(self, weight: Tensor) -> None:
        """A hook before a head saves its state, for keys whose shape depends on its table."""

    def take_over(self, earlier: "Sampler") -> None:
        """A hook that gets the sampler whose place this one takes in `resize_`."""

    def observe_table(self, weight: Tensor, bias: Tensor | None, class_ids: Tensor | None) -> None:
        """A hook that gets a head's detached table before each draw in train mode.

        `class_ids` is the class of each of a `ShardedHead`'s own rows, and None for a whole table.
        """

    def observe_retired(self, retired: Tensor | None) -> None:
        """A hook that gets a head's retired classes when they change: (V,) booleans, or None.

        The head removes retired candidates in any case. A sampler that stops drawing them wastes
        none of its draw, and its Q must then be that of the new draw.
        """

    def with_num_classes(self, num_classes: int) -> "Sampler":
        """A new sampler for more classes, in which the old ones keep their ids."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot be resized: it does not define with_num_classes"
        )

    def log_prior(self) -> Tensor:
        """The log-frequency of each class as a target, (V,), where a head's bias starts."""
        size = self.num_classes
        return torch.full((size,), -math.log(size), dtype=torch.float32, device=device_of(self))

    def extra_repr(self) -> str:
        return f"{self.num_classes}, num_samples={self.num_samples}"

    @property
    def is_adaptive(self) -> bool:
        """Whether it defines `draw_from_scores`, so that it needs a table and has no shared Q."""
        return self._defines("draw_from_scores")

    @property
    def reads_table(self) -> bool:
        """Whether a head must call `observe_table`."""
        return self._defines("observe_table")

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Sampler, method)

    def with_num_samples(self, num_samples: int) -> "Sampler | None":
        """A copy with another k, for `diagnose` to compare, or None where k cannot be chosen."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the buffers to the new device, and ignore any cast."""
        tables = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, table in tables.items():
            applied = getattr(self, name)
            is_lost = table.is_meta and name not in self._tables_before_meta
            setattr(self, name, applied if is_lost else self._moved(name, table, applied.device))
        return self

    def _moved(self, name: str, table: Tensor, device: torch.device) -> Tensor:
        """`table.to(device)`, with the values kept aside while it is on the meta device."""
        table = self._tables_before_meta.pop(name, table) if table.is_meta else table
        if device.type == "meta":
            self._tables_before_meta[name] = table
        return table.to(device)


def device_of(sampler: Sampler) -> torch.device | None:
    """None for a sampler without buffers, which draws on any device."""
    return next((buffer.device for buffer in sampler.buffers()), None)


def checked_ids(ids: Tensor, num_classes: int) -> Tensor:
    ids = as_ids("ids", ids)
    check_range("class", ids, num_classes)
    return ids
