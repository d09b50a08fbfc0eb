"""The sum over a block of scores while each row is cached, where `logsumexp` takes five sweeps."""

import numpy as np
from torch import Tensor

from fewmax._kernels.cpu.jit import Floats, helper
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.vector import exp_nonpositive, f32, largest, use_widest_vectors


@helper
def _exp(x: f32) -> f32:
    """Above 0 only beside +∞ or NaN, which then decide the sum."""
    return x if x > f32(0) else exp_nonpositive(x)


@parallel
def _add_to_log_sums(thread: int, threads: int, log_sums: Floats, scores: Floats) -> None:
    use_widest_vectors()
    for n in range(thread * len(scores) // threads, (thread + 1) * len(scores) // threads):
        row = scores[n]
        peak = largest(log_sums[n], row)
        shift = peak if abs(peak) < np.inf else f32(0)  # classes at −∞ add zero, and not NaN
        total = f32(0)
        for j in range(len(row)):
            total += _exp(row[j] - shift)
        total += _exp(log_sums[n] - shift)
        log_sums[n] = shift + np.log(total)


def add_to_log_sums(log_sums: Tensor, scores: Tensor) -> None:
    """log_sums ← log(exp(log_sums) + Σ exp(scores)), for contiguous (n,) and (n, width)."""
    _add_to_log_sums(thread_count(), array(log_sums), array(scores))
