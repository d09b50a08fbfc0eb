"""Screening: draw each example's negatives from rough scores of a wide pool of classes.

`sampler.py` returns a pending draw, and the loss has `draw.py` complete it. `routes.py` chooses the
pool, and `pools.py` runs the kernels on it. `cluster_tree.py` and `upkeep.py` keep the clusters.
docs/mathematics.md has the method.
"""

from fewmax.samplers.hard_negatives.routes import is_exact_cheaper
from fewmax.samplers.hard_negatives.sampler import NUM_SAMPLES, HardNegatives, default_sampler

__all__ = ["NUM_SAMPLES", "HardNegatives", "default_sampler", "is_exact_cheaper"]
