"""What a loss needs to know of samplers that draw from the model's own scores."""

from dataclasses import dataclass

from fewmax._core.loss.own_candidates import ClassLists
from fewmax._core.scores import Scores
from fewmax._kernels.problem import Problem
from fewmax.candidates import Candidates
from fewmax.losses.base import Loss
from fewmax.losses.sampled_softmax import CandidateSoftmax

NEEDS_TABLE = (
    "an adaptive sampler, such as HardNegatives, scores thousands of rows of a table for each "
    "example, and a tower would have to encode them; use a plain sampler, and pass known hard "
    "negatives as include="
)


@dataclass(frozen=True, eq=False)
class PendingDraw(Candidates):
    """A draw that is completed inside the loss, where the table and the exclusions are known."""

    def complete(self, problem: Problem, scores: Scores, lists: ClassLists) -> Problem:
        """The problem with its final candidates, which respect `lists` and retired classes."""
        raise NotImplementedError


def why_not_adaptive(loss: Loss) -> str | None:
    """Why this loss cannot take an adaptive sampler's draws, if it cannot."""
    if loss.omits_log_q:
        return (
            f"{loss!r} is corrected by a Q that all examples share, and under an adaptive sampler "
            "each has its own; use losses.NCE() or losses.SampledSoftmax()"
        )
    if isinstance(loss, CandidateSoftmax) and loss.remove_hits is not None:
        return (
            f"{loss!r} is biased under an adaptive sampler, which often draws the target itself; "
            "leave remove_hits at None"
        )
    return None


def check_adaptive(loss: Loss) -> None:
    if reason := why_not_adaptive(loss):
        raise ValueError(reason)
