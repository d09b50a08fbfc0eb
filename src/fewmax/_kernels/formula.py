"""The built-in sampled losses, as the kernels see them."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# The sine's derivative by the cosine is infinite at an angle of 0, so its square has a floor.
MIN_SQUARED_SINE = 1e-7


class Curve(NamedTuple):
    """The parts of a `ScoreTransform` that are not linear: the soft cap and the margins."""

    softcap: float = 0.0  # 0 for none
    scale: float = 1.0
    margin: float = 0.0
    cosine: float = 1.0  # of the angular margin
    sine: float = 0.0


class Formula(NamedTuple):
    """A logistic or softmax loss over the target's and the candidates' scores."""

    softmax: bool  # or else logistic
    subtracts_log_q: bool = True
    removes_hits: bool = False  # a candidate that equals the target is no negative
    removes_replaced: bool = False  # nor is the one at `Candidates.replaces`
    z_penalty: float = 0.0
    exempts_target: bool = False  # the target's score has no log Q subtracted
    calibration: float = 0.0  # gBCE's, for a logistic loss
    blackout: bool = False  # BlackOut's variant of the softmax

    def target_log_q(self, log_q: "Tensor") -> "Tensor | None":
        """What is subtracted from the targets' scores, if anything."""
        return log_q if self.subtracts_log_q and not self.exempts_target else None

    def target_weights(self, log_q: "Tensor") -> "Tensor | None":
        """The weight of each target's term in the loss, or None if all are 1."""
        if not self.calibration:
            return None
        return (1 - self.calibration) + self.calibration * log_q.float().exp()
