"""What `diagnose` returns."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The result for one k. Bias and noise are relative to the mean sampled gradient's norm.

    Attributes:
        bias: the part of that mean which points away from the exact gradient.
        noise: the root-mean-square distance of one draw's gradient from that mean.
        seconds: to draw, and to run the head forward and backward.
    """

    num_samples: int
    bias: float
    noise: float
    seconds: float

    @property
    def error(self) -> float:
        return math.hypot(self.bias, self.noise)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The result of `diagnose`. `print` it for a table.

    Attributes:
        trials: by rising `num_samples`.
        exact_seconds: the exhaustive loss's step. For a large V it is scaled up from a part.
        log_z_mean, log_z_std: of `head.log_partition` over the batch.
        recommended: the `num_samples` to use, or None for no sampling.
        missed: of the probability that the targets' competitors have, the share on classes that
            are likelier than they are to be drawn. `HardNegatives` is not counted.
        hard_negatives: the trial of the sampler inside `HardNegatives`, if it misses much.
    """

    trials: tuple[Trial, ...]
    exact_seconds: float
    log_z_mean: float
    log_z_std: float
    recommended: int | None
    advice: tuple[str, ...]
    missed: float = 0.0
    hard_negatives: Trial | None = None

    def __str__(self) -> str:
        lines = [f"{'k':>8} {'bias':>7} {'noise':>7} {'step, ms':>10}"]
        named = [(f"{trial.num_samples:,}", trial) for trial in self.trials]
        named += [("+ hard", self.hard_negatives)] if self.hard_negatives else []
        for name, trial in named:
            figures = f"{trial.bias:7.1%} {trial.noise:7.1%} {1000 * trial.seconds:10.2f}"
            lines.append(f"{name:>8} {figures}")
        lines.append(f"{'exact':>8} {1000 * self.exact_seconds:26.2f}")
        lines.append(f"log Z = {self.log_z_mean:.2f} ± {self.log_z_std:.2f}")
        return "\n".join([*lines, *self.advice])
