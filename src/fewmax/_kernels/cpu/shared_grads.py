"""The gradients of a shared draw's rows and biases: sums over the batch."""

import numpy as np

from fewmax._kernels.cpu.aligned import CACHE_LINE_FLOATS, recycled
from fewmax._kernels.cpu.jit import Floats
from fewmax._kernels.cpu.threads import parallel, thread_count
from fewmax._kernels.cpu.tiles import DEPTH, HEIGHT, WIDTH, add_tile_product, pack_row
from fewmax._kernels.cpu.vector import add_scaled, lesser, use_widest_vectors

STRIP = 8 * HEIGHT  # candidates, in whole tiles and whole cache lines
PACKED_FLOATS = 1 << 16  # of hidden vectors at a time, to stay in the second-level cache


def shared_grads(hidden: Floats, upstream: Floats, grads: Floats, k: int) -> tuple[Floats, Floats]:
    """Gᵀ·hidden and G's column sums, both padded, where G is `upstream[:, None] * grads[:, :k]`.

    `grads` has whole tiles of columns. `upstream` is (N,), or (1,) for all.
    """
    threads, (count, d), height = thread_count(), hidden.shape, k + -k % HEIGHT
    panels = -(-d // WIDTH)
    depth = max(1, min(count, DEPTH, max(DEPTH // 4, PACKED_FLOATS // max(1, d))))
    scratch, sums = recycled(threads, panels, depth, WIDTH), recycled(height, panels * WIDTH)
    if d % WIDTH:
        scratch[:, -1] = 0
    bias_sums = np.zeros(height, np.float32)
    _sum_over_batch(threads, hidden, upstream, grads, sums, bias_sums, scratch)
    return sums, bias_sums


@parallel
def _sum_over_batch(
    thread: int,
    threads: int,
    hidden: Floats,
    upstream: Floats,
    grads: Floats,
    sums: Floats,
    bias_sums: Floats,
    scratch: Floats,
) -> None:
    """Each thread has candidates of its own, so the thread count does not change the result."""
    use_widest_vectors()
    panels, tiles, step = scratch[thread], len(sums) // HEIGHT, len(upstream) > 1
    first, last = thread * tiles // threads * HEIGHT, (thread + 1) * tiles // threads * HEIGHT
    for start in range(0, len(hidden) or 1, panels.shape[1]):  # an empty batch still writes zeros
        depth = lesser(panels.shape[1], len(hidden) - start)
        block = grads[start : start + depth]
        for n in range(depth):
            pack_row(panels, n, upstream[(start + n) * step], hidden[start + n])
        for strip in range(first, last, STRIP):
            strip_sums = bias_sums[:last][strip : strip + STRIP]
            for j in range(strip, strip + len(strip_sums), HEIGHT):
                # The hardware does not follow a column, so each tile fetches one further on.
                ahead = np.intp(block.ctypes.data) + 4 * (j + 2 * CACHE_LINE_FLOATS)
                for p in range(len(panels)):
                    tile, panel = sums[j:, p * WIDTH :], panels[p, :depth]
                    add_tile_product(tile, block.T[j:], panel, start > 0, ahead, block.strides[0])
            for n in range(depth):
                add_scaled(strip_sums, upstream[(start + n) * step], block[n][strip:])
