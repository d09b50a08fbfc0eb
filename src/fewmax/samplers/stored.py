"""The base of the built-in samplers, whose tables survive whatever is done to their buffers."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import as_size
from fewmax._compat import is_transforming, own_buffers, write_count
from fewmax._errors import UnusableState
from fewmax.samplers.base import LOCK, Sampler, device_of, moved_flags

MAX_CLASSES = 2**31 - 1  # the tables keep ids in int32
HALF_ROUNDING = 2**-7  # twice the relative error of a cast to bfloat16


def as_num_classes(num_classes: int) -> int:
    if (size := as_size("num_classes", num_classes)) > MAX_CLASSES:
        raise ValueError(f"num_classes is {size}; the limit is {MAX_CLASSES}")
    return size


class StoredSampler(Sampler):
    """Draws from private tables. Its buffers are a copy of its counts and settings.

    Other tools average buffers, cast them, replace them and leave them uninitialised. After any
    change the tables are derived from the buffers again, or the buffers are restored from the
    tables if they are invalid. Either way Q is that of the draws.
    """

    reads_hidden = False
    _TABLES: ClassVar[tuple[str, ...]]  # the names of the tables
    _STORED: ClassVar[tuple[str, ...]]  # and of the buffers
    _retired: Tensor | None = None

    @abstractmethod
    def _stored(self) -> tuple[Tensor, ...]:
        """What the buffers hold when they describe the tables exactly."""

    @abstractmethod
    def _derive(self, *buffers: Tensor, is_exact: bool) -> None:
        """Set the tables from buffers of any type and values, or raise `UnusableState`.

        `is_exact` says that they come from a `state_dict` that has not been cast.
        """

    @abstractmethod
    def _rebuild(self) -> None:
        """Fit the tables to `num_classes` and `num_samples`, or make the first ones."""

    @abstractmethod
    def _leave_out_retired(self) -> None:
        """Fit the tables, which are on the CPU, to a change of `_retired`."""

    def with_num_classes(self, num_classes: int) -> Self:
        """A copy for more classes, which keeps the old ones' counts. Only retired ones can go."""
        if (num_classes := as_num_classes(num_classes)) < self.num_classes and (
            self._retired is None or not self._retired[num_classes:].all()
        ):
            raise ValueError(f"num_classes is {num_classes}; expected {self.num_classes} or more")
        return self._copy_with(num_classes=num_classes)

    def observe_retired(self, retired: Tensor | None) -> None:
        old = self._retired
        if old is retired or (
            old is not None and retired is not None and old.equal(retired.to(old))
        ):
            return
        self._refresh()
        with self._changing_tables():
            self._retired = retired
            self._leave_out_retired()

    def train(self, mode: bool = True) -> Self:
        self._refresh()  # for compiled calls, which cannot
        return super().train(mode)

    def with_num_samples(self, num_samples: int) -> Sampler | None:
        return self._copy_with(num_samples=num_samples)

    def refit(self, device: torch.device | None, **attributes: Any) -> None:
        """Set `attributes`, such as `num_classes`, and build the tables for them on `device`."""
        with self._changing_tables(device):
            vars(self).update(attributes)
            if self._retired is not None:
                self._retired = F.pad(self._retired, (0, self.num_classes - len(self._retired)))
            self._rebuild()

    @torch.inference_mode(False)
    def _copy_with(self, **attributes: Any) -> Self:
        resized = copy.deepcopy(self)
        resized.refit(device_of(self), **attributes)
        return resized

    @contextmanager
    def _changing_tables(self, device: torch.device | None = None) -> Iterator[None]:
        """The tables are on the CPU inside the block. Afterwards the buffers describe them."""
        with LOCK, torch.inference_mode(False):
            device = device or device_of(self)
            self._move_tables(torch.device("cpu"))
            try:
                yield
            finally:
                self._write_buffers(device)

    def _refresh(self) -> None:
        """Bring the tables up to date, if a buffer has changed."""
        if torch.compiler.is_compiling() or is_transforming() or self._stamp == self._new_stamp():
            return
        with LOCK:
            try:
                self._read_buffers()
            except UnusableState:
                self._write_buffers()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _read_buffers(self, is_exact: bool = False) -> None:
        if self._stamp == self._new_stamp():  # another thread was first
            return
        buffers = [getattr(self, name) for name in self._STORED]
        self._move_tables(min(buffers, key=lambda buffer: buffer.is_meta).device)
        pairs = list(zip(buffers, self._stored(), strict=True))
        if any(buffer.is_meta or buffer.shape != own.shape for buffer, own in pairs):
            self._write_buffers()
        elif not all(_is_like(buffer, own) and buffer.equal(own) for buffer, own in pairs):
            self._derive(*buffers, is_exact=is_exact)
        self._mark_current()

    @torch.inference_mode(False)
    @torch.no_grad()
    def _write_buffers(self, device: torch.device | None = None) -> None:
        """In place where possible, since other tools hold on to the buffers."""
        if device is not None:
            self._move_tables(device)
        for name, value in zip(self._STORED, self._stored(), strict=True):
            old = own_buffers(self).get(name)
            own_buffers(self)[name] = old.copy_(value) if _is_like(old, value) else value.clone()
        self._mark_current()

    def _new_stamp(self) -> list[object]:
        """Changes when a buffer is replaced or written to, at a cost that ignores its size."""
        buffers = own_buffers(self).values()
        return [(held.data_ptr(), write_count(held)) for held in buffers if type(held) is Tensor]

    def _mark_current(self) -> None:
        self._stamp: list[object] | None = self._new_stamp()
        # While this memory is held, no new buffer can have its address.
        self._stamped = [held.data for held in own_buffers(self).values() if held is not None]

    def _move_tables(self, device: torch.device) -> None:
        for name in self._TABLES:
            if (table := getattr(self, name)) is not None:
                setattr(self, name, self._moved(name, table, device))
        self._retired = moved_flags(self._retired, lambda flags: flags.to(device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._refresh()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = [state.get(prefix + name) for name in self._STORED]
        with LOCK:
            super()._load_from_state_dict(state, prefix, *args)
            self._stamp = None  # inference tensors count no writes
            try:
                if all(tensor is not None for tensor in saved):  # or the rest may follow
                    self._read_buffers(getattr(saved[0], "dtype", None) == torch.float32)
            except UnusableState as error:
                own_buffers(self).update(dict.fromkeys(self._STORED))  # may be the caller's tensors
                self._write_buffers()
                raise RuntimeError(
                    f"{error}; to keep this sampler as it is, leave out the '{prefix}*' keys and "
                    "pass strict=False"
                ) from None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stamp": None, "_stamped": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_stamp": None})
        self._refresh()


def _is_like(buffer: Tensor | None, table: Tensor) -> TypeGuard[Tensor]:
    """Whether the buffer can take the table's values in place."""
    if buffer is None or buffer.is_inference():
        return False
    return (buffer.shape, buffer.dtype, buffer.device) == (table.shape, table.dtype, table.device)
