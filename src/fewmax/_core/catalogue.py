"""The methods of a head that change its set of classes, and what they add to its state."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from fewmax._checks import as_ids, as_size, check_range
from fewmax._compat import own_buffers, own_parameters
from fewmax._core import growth
from fewmax._core.retired import check_live
from fewmax._core.table_head import TableHead
from fewmax._core.tables import Table
from fewmax._peers import is_dtensor, link, peers_of
from fewmax.optim.growth import by_row, fits_fewer_rows, padded, resized_state
from fewmax.optim.state import Group, float_type
from fewmax.samplers import Sampler
from fewmax.samplers.base import moved_flags
from fewmax.samplers.smaller import as_saved

RETIRED, FIXED_BIAS = "retired", "has_fixed_bias"  # keys that a state has only when it needs them
SAMPLER_BYTES = 44  # for each class, at the peak of building a sampler's tables
NEGLIGIBLE_BIAS = 1e-5


class Catalogue(TableHead):
    """A new sampler has a new Q. Where scores include log Q, the bias takes the difference."""

    _num_retired = 0

    def retire_(self, ids: Tensor | Sequence[int]) -> Self:
        """Take these classes out of training and of the exact methods. Their rows and ids stay.

        A retired target raises. The `state_dict` records them, and `restore_` brings them back.
        Each call builds the sampler's tables anew, so give it all the ids together.
        """
        return self._mark(ids, True)

    def restore_(self, ids: Tensor | Sequence[int]) -> Self:
        """Bring retired classes back, with the rows that they had."""
        return self._mark(ids, False)

    @property
    def retired(self) -> Tensor:
        """Whether each class is retired: a copy, (V,)."""
        if self._retired is not None:
            return self._retired.clone()
        device = "cpu" if self.weight.is_meta else self.weight.device
        return torch.zeros(self.num_classes, dtype=torch.bool, device=device)

    @torch.inference_mode(False)
    @torch.no_grad()
    def resize_(
        self,
        num_classes: int,
        *,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        sampler: Sampler | None = None,
    ) -> Self:
        """Add classes at the end, or drop retired ones there. It happens whole or not at all.

        Old classes keep their scores, gradients and optimizer state, and new ones start near the
        mean row. The parameters stay the same objects, so a tied layer grows too.

        Args:
            optimizer: the one that holds the weight and the bias, or several. Any of
                `fewmax.optim` or `torch.optim`, but for `LBFGS`.
            sampler: one for the new size, such as a `Unigram` of today's counts. The default is
                the head's own, `with_num_classes`.

        Raises:
            MemoryError: there is no room for the new tables and state beside the old.
        """
        with self._on_all_ranks() as agreed:
            agreed.append(size := as_size("num_classes", num_classes))
            tables = self._checked_tables(size)
            states = _states_of(optimizer, tables)
            self._check_memory(size, [*tables, *(each.grad for each in tables)], states)
            rows, retired = self._rows_of(size), _resized_flags(self._retired, size)
            sampler = self._resized_sampler(sampler, size, retired)
            new = {each: growth.with_rows(each, rows) for each in tables if len(each) != rows}
            grads = {each: padded(each.grad, rows) for each in new if each.grad is not None}
            entries = [resized_state(state, new.get(of, of), group) for of, state, group in states]
            before = self._corrections(self.sampler, self._retired)
            after = self._corrections(sampler, retired)
            shift = None if before is None else _shift(before, after)

        for table, data in new.items():
            growth.replace_data(table, data, grads.get(table))
        for (_, state, _), resized in zip(states, entries, strict=True):
            state.update(resized)
        if sampler is not None and (peers := peers_of(self)):
            for part in sampler.modules():
                link(part, peers)
        self.sampler, self._retired, self._num_retired = sampler, retired, _count(retired)
        self._set_size(size)
        self._shift_bias(shift)
        return self

    @torch.inference_mode(False)
    @torch.no_grad()
    def _mark(self, ids: Tensor | Sequence[int], is_retired: bool) -> Self:
        with self._on_all_ranks() as agreed:
            self._table()
            flags, ids = self.retired, torch.as_tensor(ids, device="cpu")
            ids = as_ids("ids", ids if ids.numel() else ids.long()).reshape(-1)
            check_range("class", ids, self.num_classes)
            flags[ids.to(flags.device)] = is_retired
            if flags.all():
                raise ValueError(f"that would retire all {self.num_classes} classes")
            agreed.append(zlib.crc32(ids.unique().numpy().tobytes()))
            self._check_memory(self.num_classes, [], [])
        if not flags.equal(self.retired):
            before = self._corrections(self.sampler, self._retired)
            self._set_retired(flags if flags.any() else None)
            if before is not None:
                self._shift_bias(_shift(before, self._corrections(self.sampler, self._retired)))
        return self

    def _set_retired(self, retired: Tensor | None) -> None:
        if self.sampler is not None and retired is not self._retired:
            try:
                self.sampler.observe_retired(retired)
            except BaseException:
                self.sampler.observe_retired(self._retired)  # a part may have followed already
                raise
        self._retired, self._num_retired = retired, _count(retired)

    def _checked_tables(self, size: int) -> list[Tensor]:
        for tie in self._ties:
            tie.follow(self)
        if len(self.weight) != self._rows_of(size):  # or a tied layer's owner has resized it first
            self._table()
        if is_dtensor(self.weight) or getattr(self, "_mesh", None) is not None:
            raise TypeError("a head cannot be resized after fully_shard; resize it first")
        if size < self.num_classes and not (dropped := self.retired[size:]).all():
            raise ValueError(
                f"num_classes is {size}, which would drop the live class "
                f"{size + int(dropped.byte().argmin())}; only retired classes at the end can go"
            )
        if min(size, self.num_classes) <= self.ignore_index < max(size, self.num_classes):
            raise ValueError(
                f"ignore_index is {self.ignore_index}, a class at only one of the sizes "
                f"{self.num_classes} and {size}; set head.ignore_index to another value first"
            )
        if size < self.num_classes and self.retired[:size].all():
            raise ValueError(f"the first {size} classes are all retired")
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _check_memory(
        self, size: int, tables: list[Tensor | None], states: list[tuple[Tensor, Any, Group]]
    ) -> None:
        """For the host. A GPU's allocator raises by itself."""
        tensors = [*tables, *(each for _, state, _ in states for each in by_row(state).values())]
        dense = [each for each in tensors if each is not None and not each.is_sparse]
        held, rows = [each for each in dense if each.is_cpu], self._rows_of(size)
        needed = sum(each[0].nbytes * rows for each in held if len(each) != rows)
        if self.sampler is not None:  # a new one starts as a copy
            needed += SAMPLER_BYTES * (size + self.num_classes * bool(tables))
        purpose = f"a head of {size:,} classes"
        growth.check_free_memory(needed, sum(each.nbytes for each in held), purpose)

    def _resized_sampler(
        self, sampler: Sampler | None, size: int, retired: Tensor | None
    ) -> Sampler | None:
        if sampler is None:
            if self.sampler is None or size == self.num_classes:
                return self.sampler
            try:
                sampler = self.sampler.with_num_classes(size)
            except NotImplementedError as error:
                raise NotImplementedError(f"{error}; or pass a new one as sampler=") from None
        if not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a sampler object; got {sampler!r:.80}")
        if sampler.num_classes != size:
            raise ValueError(f"the sampler has {sampler.num_classes} classes; expected {size}")
        if self.sampler is None or sampler.training != self.sampler.training:
            sampler.train((self.sampler or self).training)
        sampler.to(self.weight.device).observe_retired(retired)
        return sampler

    def _corrections(self, sampler: Sampler | None, retired: Tensor | None) -> Tensor | None:
        """What log Q adds to the score of each row. A retired class has that in its bias."""
        if sampler is None or not self.loss.omits_log_q or self.weight.is_meta:
            return None
        classes = self._classes_of(sampler.num_classes)
        corrections = self.loss.correction(sampler.log_q(classes))
        return corrections if retired is None else corrections.masked_fill(retired[classes], 0)

    def _shift_bias(self, shift: Tensor | None) -> None:
        """A head without a bias gets a fixed one, for as long as that is not zero."""
        if shift is not None:
            if self.bias is None:
                self._set_fixed_bias(True)
            assert self.bias is not None
            self.bias.add_(shift)
            is_zero = "bias" in own_buffers(self) and bool(self.bias.abs().max() < NEGLIGIBLE_BIAS)
            if self._holds_on_all_ranks(is_zero):
                self._set_fixed_bias(False)

    def _set_fixed_bias(self, is_needed: bool) -> None:
        """It is a buffer, so the head's parameters, and what optimizers saved, stay the same."""
        if is_needed and self.bias is None:
            own_parameters(self).pop("bias", None)
            zeros = self.weight.new_zeros(len(self.weight), dtype=float_type(self.weight))
            self.register_buffer("bias", zeros)
        elif not is_needed and own_buffers(self).pop("bias", None) is not None:
            self.register_parameter("bias", None)

    # A head whose rows are split across ranks overrides the next six.

    def _rows_of(self, num_classes: int) -> int:
        """How many rows this process would hold."""
        return num_classes

    def _classes_of(self, num_classes: int) -> Tensor:
        return torch.arange(num_classes, device=self.weight.device)

    def _own_rows(self, saved: Tensor, name: str) -> Tensor:
        """This process's rows of the weight or bias in a state."""
        return saved

    def _set_size(self, num_classes: int) -> None:
        self.num_classes = num_classes
        for tie in self._ties:
            for name in ("num_embeddings", "out_features"):
                if tie.shared is self.weight and name in getattr(tie.layer, "__dict__", ()):
                    setattr(tie.layer, name, num_classes)

    @contextmanager
    def _on_all_ranks(self) -> Iterator[list[int]]:
        """Raises unless the block succeeds on every rank, and adds the same number to the list."""
        yield []

    def _holds_on_all_ranks(self, condition: bool) -> bool:
        return condition

    def _table(self) -> Table:
        table = super()._table()
        if self._retired is not None and self._retired.device != table.weight.device:
            self._retired = moved_flags(self._retired, lambda each: each.to(table.weight.device))
        return table

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        hidden, table = super()._training_inputs(hidden, target)
        if (retired := self._retired) is not None and not table.weight.is_meta:
            check_live(target, retired, self.ignore_index)
            table.retired, table.num_retired = retired, self._num_retired
        return hidden, table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._retired = moved_flags(self._retired, fn)  # no buffer, which an EMA would average
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._retired is not None:
            state[prefix + RETIRED] = self.retired
        if "bias" in own_buffers(self):
            state[prefix + FIXED_BIAS] = torch.ones((), dtype=torch.bool, device="cpu")

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        retired, is_fixed = (state.pop(prefix + key, None) for key in (RETIRED, FIXED_BIAS))
        saved = state.get(prefix + "weight", state.get(prefix + "bias"))
        shape = (self.num_classes, *self.weight.shape[1:] * (prefix + "weight" in state))
        size = len(saved) if growth.is_smaller(saved, shape) else self.num_classes
        is_whole = getattr(saved, "shape", None) == (size, *shape[1:])  # or PyTorch will say so
        if retired is not None:
            if retired.shape != (size,) or retired.all():
                raise RuntimeError(f"{prefix}{RETIRED} must mark some of {size} classes, not all")
            device = retired.device if self.weight.is_meta else self.weight.device
            retired = retired.to(device, torch.bool, copy=True) if retired.any() else None
        if is_whole:
            self._set_fixed_bias(is_fixed is not None)
        before = None
        if size < self.num_classes:
            before = self._load_smaller_sampler(state, prefix + "sampler.", size, retired, saved)
        if is_whole or retired is not None:
            self._set_retired(_resized_flags(retired, self.num_classes))
        for name in ("weight", "bias"):
            if (own := getattr(self, name)) is not None and prefix + name in state:
                rows = state[prefix + name] = self._own_rows(state[prefix + name], prefix + name)
                if size < self.num_classes and growth.is_smaller(rows, own.shape):
                    state[prefix + name] = growth.loaded_into(own, rows, metadata)
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if before is not None:
            with torch.no_grad():
                corrections = (
                    self._corrections(*before),
                    self._corrections(self.sampler, self._retired),
                )
                self._shift_bias(_shift(*corrections))

    def _load_smaller_sampler(
        self, state: dict[str, Any], prefix: str, size: int, retired: Tensor | None, table: Tensor
    ) -> tuple[Sampler, Tensor | None] | None:
        """Load it now, grown. Returns the saved one if the scores depend on its Q."""
        own = self.sampler
        saved = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        if own is None or not saved.keys() >= own.state_dict().keys():
            return None
        device = table.device if self.weight.is_meta else self.weight.device
        smaller = as_saved(own, saved, size, device)
        if self.weight.is_meta:
            own.to_empty(device=device)  # it keeps its values
        with suppress(NotImplementedError):  # one that cannot grow stays as it was built
            own.load_state_dict(smaller.with_num_classes(self.num_classes).state_dict())
        state.update(own.state_dict(prefix=prefix))
        if not self.loss.omits_log_q:
            return None
        smaller.observe_retired(retired)
        return smaller, retired


def _count(flags: Tensor | None) -> int:
    return 0 if flags is None else int(flags.count_nonzero())


def _resized_flags(retired: Tensor | None, size: int) -> Tensor | None:
    if retired is None or len(retired) == size:
        return retired
    return F.pad(retired, (0, size - len(retired))) if retired[:size].any() else None


def _shift(before: Tensor | None, after: Tensor | None) -> Tensor | None:
    """What a bias must gain to keep the scores. A new row's was made to go with the mean Q."""
    if before is None or after is None:
        return None
    return (padded(before, len(after), before.mean()) - after).nan_to_num(0, 0, 0)


def _states_of(
    optimizers: Optimizer | Iterable[Optimizer] | None, tables: list[Tensor]
) -> list[tuple[Tensor, dict[str, Any], Group]]:
    """Each table with its state and its group, for each optimizer that has taken a step on it."""
    if optimizers is None:
        return []
    states, held = [], set()
    for optimizer in optimizers if isinstance(optimizers, Iterable) else [optimizers]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an optimizer, or several; got {optimizer!r:.80}")
        name, wanted = type(optimizer).__name__, set(tables)
        groups = {
            p: group for group in optimizer.param_groups for p in group["params"] if p in wanted
        }
        if not groups:
            raise ValueError(f"this {name} holds neither the head's weight nor its bias")
        held |= groups.keys()
        for table, group in groups.items():
            state = optimizer.state.get(table, {})
            if isinstance(optimizer, torch.optim.LBFGS) or not fits_fewer_rows(state, table):
                raise ValueError(f"the state of this {name} is not by row, so it cannot be resized")
            states += [(table, state, group)] if state else []
    if tables[0].requires_grad and tables[0] not in held:
        raise ValueError("no optimizer that was given holds the head's weight")
    return states
