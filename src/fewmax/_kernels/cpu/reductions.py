"""log Z and the top k of a block of scores, in one pass each, where torch takes several."""

import numpy as np
from torch import Tensor

from fewmax._kernels.cpu.jit import Floats, Ints, helper
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.vector import exp_nonpositive, f32, largest, use_widest_vectors

GROUP = 64  # scores that one vectorised comparison passes over


@helper
def _exp(x: f32) -> f32:
    """exp(x). x is above 0 only if a score is +∞ or NaN, which then decides the sum."""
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


@helper
def _replace_root(heap: Floats, ids: Ints, score: f32, row: int) -> None:
    """Put a score in place of a min-heap's smallest, and sift it down."""
    place, child = 0, 1
    while child < len(heap):
        if child + 1 < len(heap):
            child += heap[child + 1] < heap[child]
        if not heap[child] < score:
            break
        heap[place], ids[place] = heap[child], ids[child]
        place, child = child, 2 * child + 1
    heap[place], ids[place] = score, row


@parallel
def _keep_largest(
    thread: int, threads: int, heaps: Floats, ids: Ints, scores: Floats, first: int, skip: int
) -> None:
    use_widest_vectors()
    for n in range(thread * len(scores) // threads, (thread + 1) * len(scores) // threads):
        heap, heap_ids, row = heaps[n], ids[n], scores[n]
        for start in range(skip, len(row), GROUP):
            group, least, above = row[start : start + GROUP], heap[0], False
            for j in range(len(group)):
                above |= group[j] > least
            if above:
                for j in range(len(group)):
                    if group[j] > heap[0]:
                        _replace_root(heap, heap_ids, group[j], first + start + j)


def keep_largest(
    kept: tuple[Tensor, Tensor] | None, scores: Tensor, first: int, k: int
) -> tuple[Tensor, Tensor]:
    """`Backend.keep_largest`, in a min-heap for each example. `kept` is updated in place."""
    heaps, ids = kept or scores[:, :k].contiguous().sort()
    _keep_largest(thread_count(), array(heaps), array(ids), array(scores), first, 0 if kept else k)
    return heaps, ids
