"""An epoch's plan, whatever the device: its random key, learning rates and order of chunks."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fewmax.vectors.settings import Settings

LAST_RATE = 1e-4


@dataclass(frozen=True, kw_only=True)
class Totals:
    """An epoch so far: the fraction that is done, the summed loss, and the examples."""

    done: float = 0
    loss: float = 0
    examples: int = 0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    key: int = 0
    first_rate: float = 0
    last_rate: float = 0

    @classmethod
    def of_epoch(cls, epoch: int, settings: Settings) -> Self:
        """The learning rate decays linearly over the run. Epoch 0 is a warm-up."""
        key = np.random.SeedSequence([settings.seed, epoch]).generate_state(1, np.uint64)[0]
        rate = min(settings.learning_rate, 1e30)  # float32 holds it, and it diverges all the same
        fall = (rate - min(LAST_RATE, rate / 10)) / settings.epochs
        first_rate, last_rate = rate - fall * max(0, epoch - 1), rate - fall * epoch
        return cls(key=int(key) >> 2, first_rate=first_rate, last_rate=last_rate)

    def rate(self, done: Any) -> Any:
        return self.first_rate + (self.last_rate - self.first_rate) * done


def even_stride(count: int) -> int:
    """A stride coprime to `count` and near its golden section, which visits positions evenly.

    A text in any order, such as a dictionary's, then trains as well as a shuffled one.
    """
    stride = max(1, round(count * (math.sqrt(5) - 1) / 2))
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride
