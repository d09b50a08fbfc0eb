"""In-batch negatives."""

import torch
from torch import Tensor

from fewmax._peers import peers_of
from fewmax.candidates import Candidates
from fewmax.samplers.base import checked_ids, count_examples, lookup
from fewmax.samplers.counting import CountingSampler

UNSEEN_COUNT = 0.5


class InBatch(CountingSampler):
    """In-batch negatives: an example's candidates are the other n − 1 targets, less padding.

        Q(w) = (n − 1) · w's share of the last `memory` targets

    They are independent draws from the targets' own distribution, so repeats and other copies of
    an example's target are kept: removing those under this Q learns something else. Shares are
    learned in train mode. A class that is not remembered counts as half a target.

    A class that is never a target is never a negative either, so nothing pushes its score down.
    To rank all classes, mix in other noise: `Mixed(InBatch(V), Uniform(V, k))`.

    Time and memory grow with the square of the batch, padding included, so give it one target for
    each sequence. `num_samples` is 1, since the batch sets the size of a draw.

    Args:
        memory: as for `Online`.
    """

    rivals: Tensor  # (): n − 1 in the last training batch. Saved states fix the name.

    def __init__(self, num_classes: int, *, memory: int | None = None) -> None:
        super().__init__(num_classes, 1, memory)
        self.register_buffer("rivals", torch.ones((), dtype=torch.long, device="cpu"))

    def log_q(self, ids: Tensor) -> Tensor:
        """For a batch of the size of the last one in training."""
        with self._current():
            negatives = self.rivals.long().clamp(1, self.memory)  # a buffer may hold anything
            return self._log_q(checked_ids(ids, self.num_classes), negatives, UNSEEN_COUNT)

    def extra_repr(self) -> str:
        return str(self.num_classes)

    def draw_before_update(
        self, target: Tensor, hidden: Tensor | None, generator: torch.Generator | None
    ) -> Candidates:
        size = target.numel() * (peers.size if (peers := peers_of(self)) else 1)
        if size > self.memory:
            raise ValueError(f"a batch of {size} targets exceeds memory={self.memory}")
        self._current()  # `forward` holds the lock already
        if self.training:  # this draw's Q counts its own targets, so the update cannot come later
            self.rivals = self.rivals.long().copy_((self._count(target) - 1).clamp(min=1))
            self._mark_current()
        flat = target.reshape(-1)
        is_class = self._is_class(flat)
        ids = flat.clamp(0, self.num_classes - 1)
        if len(flat):  # padding borrows a real target, or another row would get an optimizer update
            ids = torch.where(is_class, ids, ids[is_class.int().argmax(0, keepdim=True)])
        log_q = self._log_q(ids, (is_class.sum() - 1).clamp(min=1), UNSEEN_COUNT)
        count = count_examples(target, hidden)
        owners = torch.arange(len(flat), device=flat.device) * count // max(1, len(flat))
        removed = (owners == torch.arange(count, device=flat.device)[:, None]) | ~is_class
        return Candidates(
            ids=ids, log_q=log_q, target_log_q=log_q.view(target.shape), removed=removed
        )

    def log_q_in_draw(self, ids: Tensor, target: Tensor, hidden: Tensor | None) -> Tensor:
        # In training the batch has been counted, so a class with no count cannot be drawn here.
        negatives = (self._is_class(target).sum() - 1).clamp(min=0)
        return self._log_q(ids, negatives, 0 if self.training else UNSEEN_COUNT)

    def with_num_samples(self, num_samples: int) -> None:
        return None  # the batch sets it

    def _log_q(self, ids: Tensor, negatives: Tensor, least: float) -> Tensor:
        shares = lookup(self._counts, ids).float().clamp(min=least) / self._remembered()
        expected = negatives * torch.where(self._seen == 0, 1 / self._num_live(), shares)
        return self._unless_retired(ids, expected.clamp(min=torch.finfo(torch.float32).tiny).log())
