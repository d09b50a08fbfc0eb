"""What a model keeps of its training: a fastText file stores it, and further training uses it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fewmax.vectors.ngrams import Floats

KEEP_ALL = 0.999  # for a `subsample` of 0, with which fastText would drop every word


@dataclass(frozen=True, kw_only=True)
class History:
    """Each word's count and output vector, and the settings. `loss` is in fastText's words."""

    counts: NDArray[np.int64]
    outputs: Floats
    tokens: int
    model: str = "skipgram"
    loss: str = "ns"
    window: int = 5
    epochs: int = 5
    min_count: int = 5
    samples: int = 5
    subsample: float = 1e-4
