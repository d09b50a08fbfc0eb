"""The constants of the optimizers, for every back end. docs/mathematics.md has their rules."""

import functools
import math
from typing import Any, NamedTuple

# Weight decay is summed as −log(1 − lr·weight_decay) in these units. Integers lose nothing over a
# long run, and not every device has float64.
DECAY_UNIT = 2.0**-40
SHORT_DECAY_SHIFT = 16  # a row's 32-bit mark of that sum drops these bits, and wraps around
MAX_DECAY = 1 - 2.0**-24  # the most that one step decays, so that its logarithm is finite
RARE_SHARE = 0.01  # a row is rare if less than this share of its momentum outlasts its idle steps
MIN_EPS = 1e-17  # for idle steps: a row without any moments yet must not divide 0 by 0
LOG_OF_ZERO = -1e4  # finite, so that its zeroth power is 1
# Multipliers of the hash for stochastic rounding. Their products with 32 bits fit in an int64.
MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97


class Betas(NamedTuple):
    """Adam's betas, in the forms that keep their digits in float32."""

    one_less_beta1: float
    one_less_beta2: float
    log_beta1: float
    log_beta2: float
    log_ratio: float  # log ρ: each step without a gradient is ρ times as long as the one before
    rare_gap: float  # a row is rare if more steps than this have passed since its last gradient

    @classmethod
    def of(cls, group: dict[str, Any]) -> "Betas":
        betas = group["betas"] if "betas" in group else (0, group["beta2"])
        return cls._of(*map(float, betas))  # a tensor may have changed in place

    @classmethod
    @functools.lru_cache(8)
    def _of(cls, beta1: float, beta2: float) -> "Betas":
        log_beta1, log_beta2 = (math.log(beta) if beta else LOG_OF_ZERO for beta in (beta1, beta2))
        # With β₂ below β₁, dense Adam's idle steps may grow until eps stops them. These never do.
        log_ratio = log_beta1 - max(log_beta1, log_beta2) / 2
        rare_gap = 1 + max(1, math.log(RARE_SHARE) / log_ratio)
        return cls(
            one_less_beta1=1 - beta1,
            one_less_beta2=1 - beta2,
            log_beta1=log_beta1,
            log_beta2=log_beta2,
            log_ratio=log_ratio,
            rare_gap=rare_gap,
        )
