"""The built-in sampled losses, as the kernels see them."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# The sine's derivative by the cosine is infinite at an angle of 0, so its square has a floor.
MIN_SQUARED_SINE = 1e-7


class Curve(NamedTuple):
    """What is not linear in a `ScoreTransform`."""

    softcap: float = 0.0  # 0 for none
    scale: float = 1.0
    margin: float = 0.0
    cosine: float = 1.0  # of the angular margin
    sine: float = 0.0


class Formula(NamedTuple):
    """A logistic or softmax loss over the target's and the candidates' scores."""

    softmax: bool
    subtracts_log_q: bool = True
    removes_hits: bool = False
    removes_replaced: bool = False
    z_penalty: float = 0.0
    exempts_target: bool = False  # from log Q
    calibration: float = 0.0  # of a logistic loss
    blackout: bool = False  # of a softmax

    def target_log_q(self, log_q: "Tensor") -> "Tensor | None":
        """What is subtracted from the targets' scores, if anything."""
        return log_q if self.subtracts_log_q and not self.exempts_target else None

    def target_weights(self, log_q: "Tensor") -> "Tensor | None":
        """The factors of the targets' own terms, unless all are 1."""
        if not self.calibration:
            return None
        return (1 - self.calibration) + self.calibration * log_q.float().exp()
