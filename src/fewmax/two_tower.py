"""An output layer whose class vectors come from an encoder."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fewmax._checks import as_size
from fewmax._core.head_base import HeadBase
from fewmax._core.screening.plan import NEEDS_TABLE
from fewmax._core.shapes import without_padding
from fewmax._core.tables import ComputedTable, Table
from fewmax._core.towers import as_queries, as_table, check_temperature
from fewmax.candidates import Candidates
from fewmax.head import EncodedHead, Head, head_loss
from fewmax.losses import ExhaustiveLoss, SampledLoss
from fewmax.samplers import HardNegatives, Sampler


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
        return head.requires_grad_(False).eval()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.num_classes}, loss={self.loss!r}, cosine={self.cosine}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._load_options(state, prefix, args[0])
        super()._load_from_state_dict(state, prefix, *args)

    def _check_sampler(self) -> None:
        super()._check_sampler()
        if isinstance(self.sampler, HardNegatives):
            raise TypeError(NEEDS_TABLE)

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        self._check_sampler()
        table = ComputedTable(self._encode, self.num_classes, hidden.new_empty(0, self.in_features))
        return as_queries(without_padding(hidden, target, self.ignore_index), self.cosine), table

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
