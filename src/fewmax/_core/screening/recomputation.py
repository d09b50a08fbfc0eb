"""Give a checkpointed function the same draw when it runs again, though the clusters have moved.

Checkpointing restores the random state, so the draw's seed identifies it. The draw lives as long
as the autograd graph of its loss.
"""

import weakref

from torch import Tensor

from fewmax._kernels.problem import KeptDraw, Problem

_alive: "weakref.WeakValueDictionary[int, KeptDraw]" = weakref.WeakValueDictionary()


def keep_draw(problem: Problem, losses: Tensor) -> None:
    if problem.kept is not None and losses.grad_fn is not None:
        losses.grad_fn.metadata["fewmax"] = _alive[id(problem.kept)] = problem.kept  # type: ignore[index]


def earlier_draw(seed: Tensor, target: Tensor) -> KeptDraw | None:
    """None after a reentrant checkpoint, whose first pass has no graph, and needs no match."""
    for kept in reversed(list(_alive.values())):
        if kept.seed.device == seed.device and kept.seed.equal(seed) and kept.target.equal(target):
            return kept
    return None
