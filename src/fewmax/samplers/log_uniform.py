"""Zipfian noise."""

import numpy as np

from fewmax.samplers.strata import Doubles
from fewmax.samplers.table import FormulaSampler


class LogUniform(FormulaSampler):
    """Log-uniform (Zipfian) sampler, for ids sorted by falling frequency.

    q(w) = log((w + 2) / (w + 1)) / log(V + 1). The options are those of `Unigram`.
    """

    def _counts(self) -> Doubles:
        return np.log1p(1 / np.arange(1, self.num_classes + 1))
