"""The sampler of a head that was given none."""

import math
from typing import Any

import torch
from torch import Tensor

from fewmax.candidates import Candidates
from fewmax.samplers.base import Sampler, checked_ids, random_integers
from fewmax.samplers.hard_negatives import STATE, HardNegatives
from fewmax.samplers.online import Online

NUM_SAMPLES = 1024
MEMORY = 1 << 20  # targets
# Clusters cost a little accuracy. A model with wide rows spends its time elsewhere too, so it
# has every class scanned for longer.
MIN_CLUSTERED, MIN_CLUSTERED_WIDE, WIDE = 1 << 18, 1 << 20, 256


class _Flat(Sampler):
    """Independent uniform draws, from no tables."""

    reads_hidden = False

    def forward(
        self,
        target: Tensor,
        *,
        hidden: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Candidates:
        ids = random_integers((self.num_samples,), target.device, generator) % self.num_classes
        return Candidates(ids, self._log_q(ids), self._log_q(target))

    def log_q(self, ids: Tensor) -> Tensor:
        return self._log_q(checked_ids(ids, self.num_classes))

    def _log_q(self, ids: Tensor) -> Tensor:
        log_q = math.log(self.num_samples / self.num_classes)
        return torch.full_like(ids, log_q, dtype=torch.float32)

    def with_num_classes(self, num_classes: int) -> Sampler:
        return _Flat(num_classes, self.num_samples)


class DefaultSampler(HardNegatives):
    """Screening without counts. Below the size that needs clusters, it has no state.

    With clusters, its shared draw follows the targets that it has seen.

    Args:
        dim: the width of the table's rows. None scans every class at any size.
    """

    def __init__(self, num_classes: int, dim: int | None) -> None:
        limit = MIN_CLUSTERED_WIDE if dim is None or dim > WIDE else MIN_CLUSTERED
        if dim is not None and num_classes >= limit:
            super().__init__(Online(num_classes, NUM_SAMPLES, memory=MEMORY))
        else:
            super().__init__(_Flat(num_classes, min(num_classes, NUM_SAMPLES)))
        self._dim = dim

    @property
    def _has_clusters(self) -> bool:
        return isinstance(self.base, Online)

    def _around(self, base: Sampler) -> HardNegatives:
        resized = DefaultSampler(base.num_classes, self._dim)
        if type(resized.base) is type(base):
            resized.base, resized.num_samples = base, base.num_samples
        resized.num_hard = self.num_hard
        return resized.train(self.training)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """No probability depends on it, so it takes the state of any other sampler, or none."""
        own = self.base.state_dict(prefix=f"{prefix}base.")
        is_own = all(getattr(state.get(key), "shape", None) == own[key].shape for key in own)
        kept = {*own, *(prefix + name for name in STATE)} if is_own else set()
        for key in [key for key in state if key.startswith(prefix) and key not in kept]:
            del state[key]
        if not is_own:
            state.update(own)
        super()._load_from_state_dict(state, prefix, *args)
