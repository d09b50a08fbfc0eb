"""An output layer whose class vectors come from an encoder."""

import copy
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fewmax._checks import as_size
from fewmax._core.loss.towers import as_table, check_temperature
from fewmax._core.shapes import without_padding
from fewmax._core.tables import ComputedTable
from fewmax._heads import resizing, retiring
from fewmax._heads.base import HeadBase, create_log_z, device_of_head, start_log_z
from fewmax._heads.state import add_to_state, loading
from fewmax._torch_hooks.model_tables import HeadTables, head_tables
from fewmax.candidates import Candidates
from fewmax.head import Head, head_on
from fewmax.losses import ExhaustiveLoss, SampledLoss
from fewmax.samplers import Sampler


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
        super().__init__(
            in_features,
            num_classes,
            has_table=False,
            loss=loss,
            sampler=sampler,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            reduction=reduction,
            backend=backend,
        )
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder must be an nn.Module; got {type(encoder).__name__}")
        check_temperature(temperature)
        self.encoder, self.cosine, self.temperature = encoder, cosine, temperature
        create_log_z(self, torch.empty(0, device=device_of_head(encoder)))
        start_log_z(self, None)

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
        table = ComputedTable(self._encode, self.num_classes, hidden.new_empty(0, self.in_features))
        scores = self._scores(table)
        scores.unit_queries = self.cosine
        return self._loss(
            scores,
            without_padding(hidden, target, self.ignore_index),
            target,
            candidates,
            weights=weights,
            include=include,
            exclude=exclude,
            target_weights=target_weights,
        )

    @torch.no_grad()
    def to_head(self, *, batch_size: int = 4096) -> Head:
        """Encode every class, in eval mode, into a frozen `Head` with the same scores.

        It has the exact methods, such as `topk` and `nll`. It is a copy, which training leaves
        behind. With cosine scores it scales `hidden` to length 1, as a user of `export` must.
        """
        modes = {module: module.training for module in self.encoder.modules()}
        self.encoder.eval()
        try:
            ids = torch.arange(self.num_classes, device=device_of_head(self))
            parts = ids.split(as_size("batch_size", batch_size))
            table = torch.cat([self._encode(part) for part in parts])
        finally:
            for module, mode in modes.items():
                module.training = mode
        options = {"loss": self.loss, "sampler": copy.deepcopy(self.sampler)}
        for name in ("ignore_index", "reduction", "backend", "label_smoothing"):
            options[name] = getattr(self, name)
        head = head_on(Head, nn.Parameter(table), options)
        head.bias, head.cosine, head.is_encoded = None, self.cosine, True
        head.log_z_weight, head.log_z_bias = copy.deepcopy((self.log_z_weight, self.log_z_bias))
        if self.retired_flags is not None:
            retiring.set_retired(head, self.retired.to(table.device))
        return head.requires_grad_(False).eval()

    @property
    def retired(self) -> Tensor:
        """Whether each class is retired: a copy, (V,)."""
        return retiring.retired_copy(self)

    def retire_(self, ids: Tensor | Iterable[int]) -> Self:
        """Take these classes out of training and of `to_head`, as for `Head`."""
        retiring.mark(self, ids, is_retired=True)
        return self

    def restore_(self, ids: Tensor | Iterable[int]) -> Self:
        """Bring retired classes back."""
        retiring.mark(self, ids, is_retired=False)
        return self

    def resize_(self, num_classes: int, *, sampler: Sampler | None = None) -> Self:
        """Add classes at the end, or drop retired ones there. `sampler` is as for `Head`.

        The encoder must take the new ids too. `fewmax.resize_embedding_` grows a table in it.
        """
        resizing.resize(self, num_classes, None, sampler)
        return self

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}, loss={self.loss!r}, cosine={self.cosine}"

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        add_to_state(self, state, prefix)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        with loading(self, state, prefix, metadata):
            super()._load_from_state_dict(state, prefix, metadata, *args)

    def _encode(self, ids: Tensor) -> Tensor:
        vectors = self.encoder(ids)
        if not isinstance(vectors, Tensor) or vectors.shape != (len(ids), self.in_features):
            got = tuple(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise ValueError(
                f"for {len(ids)} classes the encoder gave {got}; expected a tensor of shape "
                f"({len(ids)}, {self.in_features})"
            )
        return as_table(vectors, self.cosine, self.temperature)


class EncodedHead(Head):
    """Pickles of release 0.1 give this name to the result of `TwoTowerHead.to_head`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = Head  # type: ignore[assignment]
        self.__setstate__(state | {"is_encoded": True})


# It has no table, but DDP must still link it to the other ranks.
head_tables.register(TwoTowerHead, lambda _: HeadTables())
