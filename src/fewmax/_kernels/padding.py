"""Leave out the examples whose target is `ignore_index`, and reduce the losses of the rest."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fewmax._checks import can_read, check_range
from fewmax._kernels.problem import OwnCandidates, Problem


class Batch:
    """The examples that have a target, (N,), each of which is checked to be in range.

    On a CPU, ignored examples are dropped, so padding costs nothing. Elsewhere dropping would
    synchronise, so they stay, with their vectors at zero, and `reduce` masks them.
    """

    def __init__(self, target: Tensor, num_classes: int, ignore_index: int) -> None:
        has_no_padding = can_read(target) and ignore_index not in target.numpy()
        self._kept = None if has_no_padding else target != ignore_index
        self.target, self._num_classes = self.select(target), num_classes
        check_range("target", self.target, num_classes)

    def select_problem(self, problem: Problem) -> Problem:
        """The problem for these examples, with its candidates checked to be in range."""
        if self._kept is not None:
            problem = self._without_padding(problem)
        drawn = problem.candidates
        check_range("candidate", drawn.ids, self._num_classes)
        if drawn.replaces is not None:
            check_range("candidates.replaces position", drawn.replaces, drawn.ids.shape[-1])
        return problem

    def _without_padding(self, problem: Problem) -> Problem:
        select, drawn, own = self.select, problem.candidates, problem.own
        if drawn.ids.dim() > 1:
            drawn = replace(drawn, ids=select(drawn.ids), log_q=select(drawn.log_q))
        drawn = replace(
            drawn,
            target_log_q=select(drawn.target_log_q),
            replaces=None if drawn.replaces is None else select(drawn.replaces),
            removed=None if drawn.removed is None else select(drawn.removed),
        )
        if own is not None:
            own = OwnCandidates(
                ids=select(own.ids),
                log_q=select(own.log_q),
                removed=select(own.removed),
                replaces=select(own.replaces),
            )
        return replace(
            problem,
            hidden=select(problem.hidden),
            log_z=None if problem.log_z is None else select(problem.log_z),
            target=self.target,
            candidates=drawn,
            own=own,
        )

    def select(self, per_example: Any) -> Any:
        """The rows of an (N, ...) tensor, or of a CPU's `Ragged`, that belong to these examples."""
        if self._kept is None:
            return per_example
        if can_read(self._kept):
            return per_example[self._kept]
        kept = self._kept.view(-1, *[1] * (per_example.dim() - 1))
        zeroed = torch.where(kept, per_example, per_example.new_zeros(()))
        if zeroed.is_floating_point() or not len(zeroed):
            return zeroed
        # Padding borrows a real example's ids, or row 0 would get a spurious optimizer update.
        first = self._kept.int().argmax(0, keepdim=True)
        return torch.where(kept, zeroed, zeroed.index_select(0, first))

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        """Reduce to one number, or to (N,). Ignored examples give 0, as does an empty mean."""
        count: Tensor | int = max(1, len(losses))
        if self._kept is not None and not can_read(self._kept):
            losses, count = torch.where(self._kept, losses, 0), self._kept.sum().clamp(min=1)
        elif self._kept is not None and reduction == "none":
            losses = losses.new_zeros(self._kept.shape).masked_scatter(self._kept, losses)
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.sum() / count
