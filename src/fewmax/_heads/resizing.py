"""The methods of a head that change its set of classes."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewmax._checks import as_size
from fewmax._core import growth
from fewmax._core.catalogue.retired import as_classes, check_new_size, marked, resized_flags
from fewmax._core.screening.plan import check_loss
from fewmax._heads.loading import CatalogueState, bias_shift
from fewmax._peers import is_dtensor, link, peers_of
from fewmax.losses import SampledLoss
from fewmax.optim.growth import by_row, padded, resized_state, states_of
from fewmax.optim.state import Group
from fewmax.samplers import HardNegatives, Sampler

SAMPLER_BYTES = 44  # for each class, at the peak of building a sampler's tables


class Catalogue(CatalogueState):
    def retire_(self, ids: Tensor | Iterable[int]) -> Self:
        """Take these classes out of training and of the exact methods. Their rows and ids stay.

        A retired target raises. The `state_dict` records them, and `restore_` brings them back.
        Each call builds the sampler's tables anew, so give it all the ids together.
        """
        return self._mark(ids, True)

    def restore_(self, ids: Tensor | Iterable[int]) -> Self:
        """Bring retired classes back, with the rows that they had."""
        return self._mark(ids, False)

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
                the head's own, `with_num_classes`. A new `HardNegatives` takes over the clusters.

        Raises:
            MemoryError: there is no room for the new tables and state beside the old.
        """
        with self._on_all_ranks() as agreed:
            agreed.append(size := as_size("num_classes", num_classes))
            tables = self._checked_tables(size)
            states = states_of(optimizer, tables)
            self._check_memory(size, [*tables, *(each.grad for each in tables)], states)
            rows, retired = self._rows_of(size), resized_flags(self._retired, size)
            keeps_default = self._has_default_sampler and sampler is None
            sampler = self._resized_sampler(sampler, size, retired)
            typical = self._typical_rows(self.weight, self.bias, self._retired)
            resizing = [each for each in tables if len(each) != rows]
            new = {each: growth.with_rows(each, rows, typical, self.cosine) for each in resizing}
            grads = {each: padded(each.grad, rows) for each in new if each.grad is not None}
            entries = [resized_state(state, new.get(of, of), group) for of, state, group in states]
            before = self._corrections(self.sampler, self._retired)
            after = self._corrections(sampler, retired)
            shift = bias_shift(before, after, typical)

        for table, data in new.items():
            growth.replace_data(table, data, grads.get(table))
        for (_, state, _), resized in zip(states, entries, strict=True):
            state.update(resized)
        if sampler is not None and (peers := peers_of(self.sampler or self)):
            for part in sampler.modules():
                link(part, peers)
        self.sampler, self._has_default_sampler = sampler, keeps_default
        self._set_size(size)
        self._set_retired(retired, is_observed=True)
        self._shift_bias(shift)
        return self

    @torch.inference_mode(False)
    @torch.no_grad()
    def _mark(self, ids: Tensor | Iterable[int], is_retired: bool) -> Self:
        with self._on_all_ranks() as agreed:
            self._table()
            if self.loss.omits_log_q:
                self._refuse_fsdp(f"retire classes under {self.loss!r}")
            flags = marked(self.retired, ids := as_classes(ids, self.num_classes), is_retired)
            agreed.append(zlib.crc32(ids.unique().numpy().tobytes()))
            self._check_memory(self.num_classes, [], [])
        if not flags.equal(self.retired):
            before = self._corrections(self.sampler, self._retired)
            self._set_retired(flags if flags.any() else None)
            if before is not None:
                self._shift_bias(bias_shift(before, self._corrections(self.sampler, self._retired)))
        return self

    def _checked_tables(self, size: int) -> list[Tensor]:
        for tie in self._ties:
            tie.follow(self)
        if len(self.weight) != self._rows_of(size):  # or a tied layer's owner has resized it first
            self._table()
        self._refuse_fsdp("be resized")
        check_new_size(size, self.retired, self.ignore_index)
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def _refuse_fsdp(self, action: str) -> None:
        if is_dtensor(self.weight) or getattr(self, "_mesh", None) is not None:
            raise TypeError(f"a head cannot {action} after fully_shard; do that first")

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
        if sampler is None and (self.sampler is None or size == self.num_classes):
            return self.sampler
        sampler = growth.sampler_for(size, sampler, self.sampler)
        if isinstance(sampler, HardNegatives):
            if isinstance(self.loss, SampledLoss):
                check_loss(self.loss)
            old = self.sampler
            if isinstance(old, HardNegatives) and old._tree is not None and sampler._tree is None:
                sampler._set_state(*old._state())  # the clusters describe the table, which stays
        if self.sampler is None or sampler.training != self.sampler.training:
            sampler.train((self.sampler or self).training)
        sampler.to(self.weight.device).observe_retired(retired)
        return sampler

    # A head whose rows are split across ranks overrides the next three.

    def _rows_of(self, num_classes: int) -> int:
        """How many rows this process would hold."""
        return num_classes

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
