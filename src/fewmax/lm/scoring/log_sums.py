"""log Σ exp(h·w + b) over a table that does not change, from screening's 8-bit products.

The classes come in runs, the likeliest first. A run is scored coarsely, along the
directions in which rare classes differ most. The other directions act as noise with a spread of σ,
which multiplies the run's sum by exp(σ² / 2). A class that could matter, even with several σ
added, is scored again in float32. Where a run has many such classes, it is scored in every
direction instead, and then only its largest shares need float32.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import aligned_empty, aligned_zeros, padded
from fewmax._kernels.cpu.jit import Floats, Ints, helper, inlined, serial
from fewmax._kernels.cpu.screening.products import HEIGHT, STRIP, TILE_STRIPS, score_strips
from fewmax._kernels.cpu.screening.rounding import (
    LOG2_E,
    Classes,
    Frame,
    Queries,
    Words,
    fit_frame,
    round_queries,
    round_row,
    sample_of,
)
from fewmax._kernels.cpu.vector import (
    dot,
    exp_nonpositive,
    f32,
    greater,
    i32,
    largest,
    log1p_unit,
    prefetch_row,
    use_widest_vectors,
)

RUN = 1024  # classes, which stay in the second-level cache while the queries go by
FINE_RUNS = 3  # the first few, which would seldom stand as coarse runs
GROUP = 64  # scores that one vectorised comparison passes over
LOG_SMALL_SHARE, LOG_LARGE_SHARE = math.log(0.002), math.log(0.01)  # of the sum so far
COARSE_SHARE, ROWS_TO_FIT = 1 / 4, 4096
# A coarse run stands if σ is low, and few classes would pass a small share with some σ added.
MAX_SIGMA, SIGMAS, MOST_RESCORED = 0.8, 7, 6


class _Rows(NamedTuple):
    """The float32 factors, and each query's log of the sum so far."""

    hidden: Floats
    weight: Floats
    bias: Floats
    sums: Floats


class _Rounded:
    """A table in 8 bits, whose scores come out in nats."""

    def __init__(self, weight: Floats, bias: Floats) -> None:
        (size, d), depth = weight.shape, -(-weight.shape[1] // 4)
        slots = size + -size % (TILE_STRIPS * STRIP)
        # Fitted to no queries, the frame has no mean query, so a class's offset is its bias.
        self._frame = fit_frame(weight[:0], weight[sample_of(size)])
        words = aligned_zeros(slots // STRIP, depth, STRIP).view(i32)
        self.classes = Classes(
            words=words, scales=np.zeros(slots, f32), offsets=np.zeros(slots, f32)
        )
        row = np.zeros(depth, i32)
        _round_rows(weight, self._frame, self.classes, (np.empty(d, f32), row.view(np.int8), row))
        self.classes.offsets[:size] = bias

    def queries(self, hidden: Floats) -> Queries:
        queries = round_queries(hidden, self._frame)
        queries.scales[:] *= math.log(2)
        queries.constants[:] *= math.log(2)
        return queries


class LogSums:
    """For a finite table of more than one run. A query's result does not depend on the others."""

    def __init__(self, weight: Floats, bias: Floats) -> None:
        self._weight, self._bias = weight, bias = tuple(map(np.ascontiguousarray, (weight, bias)))
        (size, d), rank = weight.shape, math.ceil(COARSE_SHARE * weight.shape[1])
        sample = weight[RUN :: max(1, size // ROWS_TO_FIT)]
        self._mean = sample.mean(0)
        centred = (sample - self._mean).astype(np.float64)
        self._basis = np.linalg.eigh(centred.T @ centred)[1][:, -rank:].astype(f32)
        projected, spreads = np.empty((size, rank), f32), []
        for start in range(0, size, RUN):
            rows = weight[start : start + RUN] - self._mean
            projected[start : start + RUN], left_out = self._project(rows)
            spreads.append(math.sqrt(left_out.mean() / max(1, d - rank)))
        self._spreads = np.array(spreads, f32)  # times a query's length, they give σ
        self._fine, self._coarse = _Rounded(weight, bias), _Rounded(projected, bias)

    def _project(self, vectors: Floats) -> tuple[Floats, Floats]:
        """Their coarse coordinates, and the squared length of what those leave out."""
        kept = vectors @ self._basis
        left_out = np.einsum("ij,ij->i", vectors, vectors) - np.einsum("ij,ij->i", kept, kept)
        return kept, np.maximum(left_out, 0)

    def __call__(self, hidden: Floats) -> Floats:
        """It releases the interpreter's lock, so threads can share a batch."""
        hidden, sums = np.ascontiguousarray(hidden), np.full(len(hidden), -np.inf, f32)
        projected, left_out = self._project(hidden)
        coarse = self._coarse.queries(projected)
        coarse.constants[:] += hidden @ self._mean
        _add_runs(
            _Rows(hidden=hidden, weight=self._weight, bias=self._bias, sums=sums),
            (coarse, self._coarse.classes, np.sqrt(left_out), self._spreads),
            (self._fine.queries(hidden), self._fine.classes),
            aligned_empty(HEIGHT, padded(RUN + 1)),
            np.zeros(len(hidden) + HEIGHT, np.int64),
            np.empty(RUN + 1, np.int64),
        )
        return sums


@serial
def _round_rows(
    weight: Floats, frame: Frame, out: Classes, scratch: tuple[Floats, NDArray[np.int8], Words]
) -> None:
    use_widest_vectors()
    for row in range(len(weight)):
        round_row(weight[row], f32(1), frame, out, row, scratch)


@inlined
def _score_tile(
    scores: Floats, queries: Queries, examples: Ints, classes: Classes, start: int, size: int
) -> None:
    run = Classes(
        words=classes.words[start // STRIP :],
        scales=classes.scales[start:],
        offsets=classes.offsets[start:],
    )
    for strip in range(0, -(-size // STRIP), TILE_STRIPS):
        score_strips(scores, queries, examples, run, strip)


@helper
def _sum_up_to(scores: Floats, threshold: f32) -> tuple[f32, i32]:
    """Σ exp(score − threshold) over the scores up to `threshold`, and the number of the others.

    A float whose bits are x in fixed point is 2ˣ with straight lines between whole x. A cubic in
    its mantissa takes the error down to 0.14%.
    """
    use_widest_vectors()
    total, above = f32(0), i32(0)
    for j in range(len(scores)):
        excess = scores[j] - threshold
        bits = i32(greater(excess, f32(-80)) * f32(2**23 * LOG2_E) + f32(127 * 2**23))
        mantissa = i32(bits & 0x7FFFFF | 0x3F800000).view(f32)
        factor = f32(0.68092) + mantissa * f32(-0.10115)
        factor = f32(1.75312) + mantissa * (f32(-1.33427) + mantissa * factor)
        total += f32(0) if excess > f32(0) else i32(bits).view(f32) * factor
        above = i32(above + i32(excess > f32(0)))
    return total, above


@inlined
def _log_add(first: f32, second: f32) -> f32:
    return greater(first, second) + log1p_unit(exp_nonpositive(-abs(first - second)))


@helper
def _add_exactly(
    rows: _Rows, n: int, start: int, scores: Floats, threshold: f32, found: Ints
) -> None:
    """Add the classes whose rough scores are above `threshold` to query n's sum."""
    use_widest_vectors()
    count = 0
    for first in range(0, len(scores), GROUP):
        group, is_above = scores[first : first + GROUP], False
        for j in range(len(group)):
            is_above |= group[j] > threshold
        for j in range(len(group) if is_above else 0):
            found[count] = start + first + j
            count += group[j] > threshold
    for i in range(count):
        prefetch_row(rows.weight, found[i])
    for i in range(count):
        score = dot(rows.hidden[n], rows.weight[found[i]]) + rows.bias[found[i]]
        rows.sums[n] = _log_add(rows.sums[n], score)


@serial
def _add_runs(
    rows: _Rows,
    coarse: tuple[Queries, Classes, Floats, Floats],
    fine: tuple[Queries, Classes],
    scores: Floats,
    examples: Ints,
    found: Ints,
) -> None:
    """Rough scores lack their query's constant. `examples` has room for a tile past the last."""
    use_widest_vectors()
    (queries, classes, lengths, spreads), sums = coarse, rows.sums
    for start in range(0, len(rows.weight), RUN):
        size, waiting = min(RUN, len(rows.weight) - start), 0
        for n in range(len(sums)):
            examples[n] = n
        for top in range(0, len(sums) if start >= FINE_RUNS * RUN else 0, HEIGHT):
            _score_tile(scores, queries, examples[top:], classes, start, size)
            for n in range(top, min(top + HEIGHT, len(sums))):
                row, sigma = scores[n - top][:size], lengths[n] * spreads[start // RUN]
                constant = queries.constants[n] + f32(0.5) * sigma * sigma
                log_share = f32(LOG_SMALL_SHARE) - f32(SIGMAS) * sigma
                threshold = sums[n] + log_share - constant
                total, above = _sum_up_to(row, threshold)
                if above > MOST_RESCORED or sigma > f32(MAX_SIGMA):
                    examples[waiting] = n
                    waiting += 1
                    continue
                sums[n] += log1p_unit(total * exp_nonpositive(log_share))
                if above:
                    _add_exactly(rows, n, start, row, threshold, found)

        count = waiting if start >= FINE_RUNS * RUN else len(sums)
        for top in range(0, count, HEIGHT):
            _score_tile(scores, fine[0], examples[top:], fine[1], start, size)
            for i in range(min(HEIGHT, count - top)):
                n, row = examples[top + i], scores[i][:size]
                constant = fine[0].constants[n]
                level = sums[n] - constant + f32(LOG_LARGE_SHARE)
                if not start:
                    peak = largest(f32(-np.inf), row)
                    level = peak + np.log(_sum_up_to(row, peak)[0]) + f32(LOG_LARGE_SHARE)
                below, large = _sum_up_to(row, level)
                if large:
                    _add_exactly(rows, n, start, row, level, found)
                sums[n] = _log_add(sums[n], np.log(below) + level + constant)
