"""Every example against every row of a block, for the exact methods. No row is copied to memory."""

import numpy as np
import torch
from torch import Tensor

from fewmax._kernels.cpu.aligned import CACHE_LINE_FLOATS, recycled
from fewmax._kernels.cpu.jit import Floats, Ints, Rows
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.tiles import HEIGHT, WIDTH, multiply, pack_panel
from fewmax._kernels.cpu.vector import f32, tanh, use_widest_vectors, widened

GROUP = 64  # rows that are packed together
RUN = 16 * HEIGHT  # examples, whose scores for a group stay in the first-level cache


@parallel
def _few_products(thread: int, threads: int, out: Floats, hidden: Floats, rows: Rows) -> None:
    """A row from each quarter at once: one core reads four streams faster than it reads one."""
    use_widest_vectors()
    quarter, last = (len(rows) + 3) // 4, len(rows) - 1
    for w in range(thread * quarter // threads, (thread + 1) * quarter // threads):
        x, y, z = min(w + quarter, last), min(w + 2 * quarter, last), min(w + 3 * quarter, last)
        for n in range(len(hidden)):
            first = second = third = fourth = f32(0)
            for i in range(rows.shape[1]):
                first += hidden[n, i] * widened(rows[w, i])
                second += hidden[n, i] * widened(rows[x, i])
                third += hidden[n, i] * widened(rows[y, i])
                fourth += hidden[n, i] * widened(rows[z, i])
            out[n, w], out[n, x], out[n, y], out[n, z] = first, second, third, fourth


def few_products(hidden: Tensor, rows: Tensor) -> Tensor:
    """`hidden @ rows.T` for few examples, at the speed of memory and with no float32 copy."""
    out = hidden.new_empty(len(hidden), len(rows))
    _few_products(thread_count(), array(out), array(hidden), array(rows))
    return out


@parallel
def _score_groups(
    thread: int,
    threads: int,
    out: Floats,
    queries: Floats,
    classes: tuple[Rows, Ints, Floats],
    cosine: bool,
    softcap: f32,
    scratch: tuple[Floats, Floats, Floats],
) -> None:
    use_widest_vectors()
    (table, ids, bias), groups, inverse = classes, -(-len(out.T) // GROUP), f32(1) / softcap
    panels, factors, products = scratch[0][thread], scratch[1][thread], scratch[2][thread]
    for group in range(thread * groups // threads, (thread + 1) * groups // threads):
        first = group * GROUP
        for p in range(len(panels)):
            pack_panel(panels[p], table, ids[first + p * WIDTH :], cosine, factors)
        offsets = bias[first : first + GROUP]
        for start in range(0, len(out), RUN):
            multiply(products, queries[start : start + RUN], panels)
            for n in range(len(out[start : start + RUN])):
                scores, found = out[start + n][first:], products[n]
                if softcap:
                    for j in range(GROUP):
                        found[j] = softcap * tanh(found[j] * inverse)
                for j in range(len(offsets)):
                    scores[j] = found[j] + offsets[j]


def block_scores(
    queries: Tensor, rows: Tensor, bias: Tensor | None, cosine: bool, softcap: float | None
) -> Tensor:
    """`ScoreTransform.finish` of `queries @ rows.T`, whose rows have length 1 with `cosine`."""
    threads, (count, d) = thread_count(), queries.shape
    # One more cache line a row keeps the rows of a tile out of each other's cache sets.
    padded, out = (
        recycled(count + -count % HEIGHT, d + CACHE_LINE_FLOATS),
        recycled(count, len(rows)),
    )
    padded[:count, :d], padded[count:] = array(queries), 0
    offsets = np.zeros(len(rows), np.float32) if bias is None else array(bias.float())
    scratch = (
        recycled(threads, GROUP // WIDTH, d, WIDTH),
        recycled(threads, WIDTH),
        recycled(threads, RUN, GROUP),
    )
    ids = np.arange(len(rows) + -len(rows) % GROUP)
    ids[len(rows) :] = 0
    classes = (array(rows), ids, offsets)
    _score_groups(threads, out, padded, classes, cosine, f32(softcap or 0), scratch)
    return torch.from_numpy(out)
