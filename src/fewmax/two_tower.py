"""An output layer whose class vectors come from an encoder."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fewmax._checks import as_size
from fewmax._core import growth
from fewmax._core.catalogue.retired import (
    RETIRED,
    as_classes,
    check_new_size,
    marked,
    resized_flags,
    saved_flags,
)
from fewmax._core.screening.plan import NEEDS_TABLE
from fewmax._core.shapes import without_padding
from fewmax._core.tables import ComputedTable, Table
from fewmax._core.towers import as_queries, as_table, check_temperature
from fewmax._heads.base import HeadBase
from fewmax._peers import link, peers_of
from fewmax._torch_hooks.model_tables import HeadTables, head_tables
from fewmax.candidates import Candidates
from fewmax.head import EncodedHead, Head, head_loss
from fewmax.losses import ExhaustiveLoss, SampledLoss
from fewmax.samplers import HardNegatives, Sampler
from fewmax.samplers.smaller import load_grown


class TwoTowerHead(HeadBase):
    """`Head` without a table: s(w) = cos(hidden, encoder(w)) / temperature.

    A call encodes each distinct target and candidate once. A GPU synchronises to count them,
    which `functional.two_tower_loss` does not. An exhaustive loss encodes every class.

    Args:
        encoder: a module that takes class ids, (n,), to their vectors, (n, `in_features`).
        cosine: False scores by the dot product.
        temperature: a number, or an `nn.Parameter` to learn it, which counts as at least 0.01.
            Cosine scores span only 2 / temperature, which bounds how much likelier one class can
            be than another.

    The other arguments are those of `Head`, but the default sampler draws 1,024 classes uniformly.

    Example:
        >>> sampler = samplers.Mixed(samplers.InBatch(num_items), samplers.Uniform(num_items, 256))
        >>> head = TwoTowerHead(64, num_items, item_tower, sampler=sampler)
        >>> head(user_tower(users), items).backward()
        >>> log_probs, recommended = head.to_head().topk(user_tower(users), 20)
    """

    _has_table = False

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        encoder: nn.Module,
        *,
        loss: SampledLoss | ExhaustiveLoss | None = None,
        sampler: Sampler | None = None,
        cosine: bool = True,
        temperature: nn.Parameter | float = 0.1,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        backend: str = "auto",
    ) -> None:
        options = (ignore_index, reduction, backend, label_smoothing)
        super().__init__(in_features, num_classes, loss, sampler, *options)
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be an nn.Module; got {type(encoder).__name__}")
        check_temperature(temperature)
        self.encoder, self.cosine, self.temperature = encoder, cosine, temperature
        self._create_log_z(torch.empty(0, device=self._device()))
        self._start_log_z(None)

    def forward(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        candidates: Candidates | None = None,
        weights: Tensor | None = None,
        include: Tensor | None = None,
        exclude: Tensor | None = None,
        target_weights: Tensor | None = None,
    ) -> Tensor:
        """The loss, as for `Head`. In eval mode it is exact, so every class is encoded."""
        lists = {"include": include, "exclude": exclude, "target_weights": target_weights}
        return head_loss(self, hidden, target, candidates, weights=weights, **lists)

    @torch.no_grad()
    def to_head(self, *, batch_size: int = 4096) -> Head:
        """Encode every class, in eval mode, into a frozen `Head` with the same scores.

        It has the exact methods, such as `topk` and `nll`. It is a copy, which training leaves
        behind. With cosine scores it scales `hidden` to length 1, as a user of `export` must.
        """
        modes = {module: module.training for module in self.encoder.modules()}
        self.encoder.eval()
        try:
            ids = torch.arange(self.num_classes, device=self._device())
            parts = ids.split(as_size("batch_size", batch_size))
            table = torch.cat([self._encode(part) for part in parts])
        finally:
            for module, mode in modes.items():
                module.training = mode
        options = {"loss": self.loss, "sampler": copy.deepcopy(self.sampler)}
        for name in ("ignore_index", "reduction", "backend", "label_smoothing"):
            options[name] = getattr(self, name)
        head = EncodedHead._sharing(nn.Parameter(table), options)
        head.bias, head.cosine = None, self.cosine
        head.log_z_weight, head.log_z_bias = copy.deepcopy((self.log_z_weight, self.log_z_bias))
        head._set_retired(None if self._retired is None else self.retired.to(table.device))
        return head.requires_grad_(False).eval()

    @property
    def retired(self) -> Tensor:
        """Whether each class is retired: a copy, (V,)."""
        if self._retired is not None:
            return self._retired.clone()
        return torch.zeros(self.num_classes, dtype=torch.bool, device=self._device())

    def retire_(self, ids: Tensor | Iterable[int]) -> Self:
        """Take these classes out of training and of `to_head`, as for `Head`."""
        return self._mark(ids, True)

    def restore_(self, ids: Tensor | Iterable[int]) -> Self:
        """Bring retired classes back."""
        return self._mark(ids, False)

    @torch.inference_mode(False)
    def resize_(self, num_classes: int, *, sampler: Sampler | None = None) -> Self:
        """Add classes at the end, or drop retired ones there. `sampler` is as for `Head`.

        The encoder must take the new ids too. `fewmax.resize_embedding_` grows a table in it.
        """
        self._check_free_of_q("be resized")
        size = as_size("num_classes", num_classes)
        check_new_size(size, self.retired, self.ignore_index)
        flags, old, new = resized_flags(self._retired, size), self.sampler, self.sampler
        if sampler is not None or (old is not None and size != self.num_classes):
            if isinstance(new := growth.sampler_for(size, sampler, old), HardNegatives):
                raise TypeError(NEEDS_TABLE)
            new.train((old or self).training).to(self._device()).observe_retired(flags)
            if peers := peers_of(old or self):
                for part in new.modules():
                    link(part, peers)
        self._has_default_sampler &= sampler is None
        self.num_classes, self.sampler = size, new
        self._set_retired(flags, is_observed=True)
        return self

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}, loss={self.loss!r}, cosine={self.cosine}"

    @torch.inference_mode(False)
    def _mark(self, ids: Tensor | Iterable[int], is_retired: bool) -> Self:
        self._check_free_of_q("retire classes")
        flags = marked(self.retired, as_classes(ids, self.num_classes), is_retired)
        self._set_retired(flags if flags.any() else None)
        return self

    def _check_free_of_q(self, action: str) -> None:
        if self.loss.omits_log_q:
            raise ValueError(
                f"under {self.loss!r} a TwoTowerHead cannot {action}: that changes the log Q in "
                "every score, and it has no bias to take the difference. Use another loss"
            )

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._retired is not None:
            state[prefix + RETIRED] = self.retired

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """A state of fewer classes loads too. Whatever has a row for each class shows its size."""
        self._load_options(state, prefix, metadata)
        flags = state.pop(prefix + RETIRED, None)
        tensors: dict[str, Tensor] = dict(self.named_buffers(prefix[:-1], remove_duplicate=False))
        tensors.update(self.named_parameters(prefix[:-1], remove_duplicate=False))
        smaller = {
            key: tensor
            for key, tensor in tensors.items()
            if growth.is_smaller(state.get(key), tensor.shape)
        }
        sizes = [] if flags is None else [flags.numel()]
        for key, tensor in smaller.items():
            # A sampler that counts has one more row, for padding.
            spare = key.startswith(f"{prefix}sampler.") and key.endswith(".counts")
            sizes += [len(state[key]) - spare] * (len(tensor) - spare == self.num_classes)
        if (size := min([*sizes, self.num_classes])) < self.num_classes:
            self._check_free_of_q("load a state of fewer classes")
        flags = saved_flags(flags, prefix, size, self._device())
        if size < self.num_classes:
            load_grown(self.sampler, state, prefix + "sampler.", size, self.retired.device)
            for key, table in smaller.items():
                if (len(state[key]), len(table)) == (size, self.num_classes):
                    state[key] = _continued(state[key], table, flags)
        is_whole = all(key in state for key, _ in self.named_parameters(prefix[:-1]))
        if is_whole or flags is not None:
            self._set_retired(resized_flags(flags, self.num_classes))
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def _check_sampler(self) -> None:
        super()._check_sampler()
        if isinstance(self.sampler, HardNegatives):
            raise TypeError(NEEDS_TABLE)

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        self._check_sampler()
        table = ComputedTable(self._encode, self.num_classes, hidden.new_empty(0, self.in_features))
        queries = as_queries(without_padding(hidden, target, self.ignore_index), self.cosine)
        return queries, self._with_retired(table, target)

    def _device(self) -> torch.device | None:
        return next((each.device for each in (*self.encoder.parameters(), *self.buffers())), None)

    def _encode(self, ids: Tensor) -> Tensor:
        vectors = self.encoder(ids)
        if not isinstance(vectors, Tensor) or vectors.shape != (len(ids), self.in_features):
            got = tuple(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise ValueError(
                f"for {len(ids)} classes the encoder gave {got}; expected a tensor of shape "
                f"({len(ids)}, {self.in_features})"
            )
        return as_table(vectors, self.cosine, self.temperature)


def _continued(saved: Tensor, table: Tensor, retired: Tensor | None) -> Tensor:
    """New rows that are learned start near the saved ones. Features stay as they were given."""
    if table.requires_grad:
        return growth.with_rows(saved, len(table), growth.typical_rows(saved, None, retired), False)
    return torch.cat([saved.to(table), table[len(saved) :]])


head_tables.register(TwoTowerHead, lambda _: HeadTables())
