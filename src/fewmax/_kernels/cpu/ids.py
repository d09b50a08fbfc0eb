"""Check, sort and search lists of row numbers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Ints, inlined, serial
from fewmax._kernels.cpu.vector import lesser

RADIX_BITS = 11
RADIX = 1 << RADIX_BITS


class RowGroups(NamedTuple):
    """Positions in a list of ids, grouped by id."""

    rows: Ints  # the distinct ids, rising
    positions: Ints  # those of rows[i] are positions[bounds[i] : bounds[i + 1]]
    bounds: Ints


def group_rows(ids: Ints, num_rows: int) -> RowGroups:
    """A stable sort, so that sums always run in the same order."""
    work = np.empty((3, len(ids) + 1), np.int64)
    distinct = _group(ids, (num_rows - 1).bit_length(), work, np.empty(RADIX + 1, np.int64))
    return RowGroups(
        rows=work[0, :distinct], positions=work[1, : len(ids)], bounds=work[2, : distinct + 1]
    )


@serial
def _group(ids: Ints, bits: int, work: Ints, starts: Ints) -> int:
    """A radix sort. Fills `work` with the fields of `RowGroups`, and counts the distinct rows."""
    rows, positions, bounds = work[0], work[1], work[2]
    for rank in range(len(ids)):
        positions[rank] = rank
    for shift in range(0, bits, RADIX_BITS):
        digits = 1 << lesser(RADIX_BITS, bits - shift)
        for digit in range(digits + 1):
            starts[digit] = 0
        for rank in range(len(ids)):
            starts[(ids[rank] >> shift & digits - 1) + 1] += 1
            rows[rank] = positions[rank]  # the order so far
        for digit in range(digits):
            starts[digit + 1] += starts[digit]
        for rank in range(len(ids)):
            digit = ids[rows[rank]] >> shift & digits - 1
            positions[starts[digit]] = rows[rank]
            starts[digit] += 1
    distinct = 0
    for rank in range(len(ids)):
        row = ids[positions[rank]]
        if distinct == 0 or row != rows[distinct - 1]:
            rows[distinct], bounds[distinct] = row, rank
            distinct += 1
    bounds[distinct] = len(ids)
    return distinct


@serial
def all_within(target: Ints, ids: Ints, replaces: Ints, num_rows: int, k: int) -> bool:
    """Whether the targets and `ids` are rows, and `replaces` are places in a draw of k."""
    holds = True
    for values, limit in ((target, num_rows), (ids, num_rows), (replaces, k)):
        for i in range(len(values)):
            holds &= 0 <= values[i] < limit
    return holds


@inlined
def count_below(ordered: Ints, wanted: int) -> int:
    """A binary search with no branch to mispredict."""
    low, size = np.uint64(0), np.uint64(len(ordered))
    while size > 1:
        half = size >> np.uint64(1)
        low, size = low + (half & -np.uint64(ordered[low + half] < wanted)), size - half
    return np.int64(low) + (ordered[low] < wanted)


@serial
def mark_listed(
    ordered: Ints, order: Ints, listed: Ints, bounds: Ints, marks: NDArray[np.bool_]
) -> None:
    """Set marks[n, j] where candidate j is in `listed[bounds[n] : bounds[n + 1]]`.

    `ordered` has the sorted candidates, in one row or one for each example, and `order` their j.
    """
    for n in range(len(marks)):
        drawn, places = ordered[n % len(ordered)], order[n % len(order)]
        for wanted in listed[bounds[n] : bounds[n + 1]]:
            low = count_below(drawn, wanted)
            while low < len(drawn) and drawn[low] == wanted:
                marks[n, places[low]] = True
                low += 1


@serial
def rise_within(ids: Ints, limit: int) -> bool:
    """Whether `ids` rise strictly, from 0 or more to less than `limit`."""
    last = -1
    for i in range(len(ids)):
        if ids[i] <= last:
            return False
        last = ids[i]
    return last < limit
