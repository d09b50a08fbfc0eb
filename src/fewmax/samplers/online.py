"""Noise that follows the running frequencies of the targets."""

import torch
from torch import Tensor

from fewmax.candidates import Candidates
from fewmax.samplers.base import checked_ids, count_examples, lookup, random_integers
from fewmax.samplers.counting import CountingSampler

# One draw in this many is uniform, so that a class that was never a target is drawn too.
UNIFORM_EVERY = 4


class Online(CountingSampler):
    """Online unigram sampler: of its independent draws, ¾ are a recent target and ¼ uniform.

        q(w) = ¾ · (w's share of the last `memory` targets) + ¼ / V

    It updates its counts in train mode, after each draw, so no draw depends on its own targets.
    The first draw is uniform.

    Args:
        memory: how many targets to remember, at 8 bytes each. The default is 4·V, and at least 2²⁰.
        per_example: give each example a draw of its own, not one for the whole batch.
    """

    def __init__(
        self,
        num_classes: int,
        num_samples: int,
        *,
        memory: int | None = None,
        per_example: bool = False,
    ) -> None:
        super().__init__(num_classes, num_samples, memory)
        self.per_example = per_example

    def log_q(self, ids: Tensor) -> Tensor:
        with self._current():
            return self._log_q(checked_ids(ids, self.num_classes))

    def draw_before_update(
        self, target: Tensor, hidden: Tensor | None, generator: torch.Generator | None
    ) -> Candidates:
        self._current()  # `forward` holds the lock already
        k = self.num_samples
        shape = (count_examples(target, hidden), k) if self.per_example else (k,)
        picks, coins = random_integers((2, *shape), self._seen.device, generator)
        recalled = lookup(self._recent, picks % self._remembered())
        is_uniform = (coins % UNIFORM_EVERY == 0) | (self._seen == 0)
        uniform = picks % self._num_live()
        uniform = uniform if self._live is None else lookup(self._live, uniform).long()
        ids = torch.where(is_uniform, uniform, recalled)
        known = target.clamp(0, self.num_classes - 1).reshape(-1)
        both = self._log_q(torch.cat([ids.view(-1), known]))
        log_q, target_log_q = both.split([ids.numel(), len(known)])
        return Candidates(
            ids=ids, log_q=log_q.view(shape), target_log_q=target_log_q.view(target.shape)
        )

    def update_after_draw(self, target: Tensor, hidden: Tensor | None) -> None:
        if self.training:
            self._count(target)

    def log_q_in_draw(self, ids: Tensor, target: Tensor, hidden: Tensor | None) -> Tensor:
        return self._log_q(ids)

    def _log_q(self, ids: Tensor) -> Tensor:
        shares = lookup(self._counts, ids).float() / self._remembered()
        # Not in the default type, which Lightning's "16-true" makes float16 during a step.
        uniform = (self._seen == 0).float().clamp(min=1 / UNIFORM_EVERY)
        q = self.num_samples * ((1 - uniform) * shares + uniform / self._num_live())
        return self._unless_retired(ids, q.log())
