"""The three routes of a screened call: the exact loss, a scan of every class, or of clusters."""

import torch
from torch import Tensor

from fewmax._checks import is_gpu
from fewmax._compat import is_transforming
from fewmax._core.tables import Table

# The exact loss is cheaper below either limit. Its work is (N + PASS_COST)·V·(d + SOFTMAX_COST),
# since its passes over the table cost as much as a few examples.
MIN_CLASSES, PASS_COST, SOFTMAX_COST = 2048, 4, 64
SPARSE_PASS_COST = 64  # the optimizer too would visit every row
MIN_CPU_WORK, MIN_GPU_WORK = 1 << 27, 1 << 34
# A GPU scans this many classes in the time that it takes to launch the search of the clusters.
MIN_GPU_CLUSTERED = 1 << 22


def is_exact_cheaper(count: int, num_classes: int, hidden: Tensor, sparse: bool = False) -> bool:
    if num_classes < MIN_CLASSES:
        return True
    work = (count + (SPARSE_PASS_COST if sparse else PASS_COST)) * num_classes
    work *= hidden.shape[-1] + SOFTMAX_COST
    return work < (MIN_GPU_WORK if is_gpu(hidden) else MIN_CPU_WORK)


def scans_clusters(table: Table, hidden: Tensor) -> bool:
    """Whether a sampler that has clusters uses them in this call."""
    is_small = is_gpu(hidden) and table.num_classes < MIN_GPU_CLUSTERED
    # Clusters would break the graph, and a dense gradient takes a pass over the table anyway.
    is_one_graph = torch.compiler.is_compiling() and not table.sparse
    return not (is_small or is_one_graph or hidden.is_meta or is_transforming())


def takes_exact_loss(table: Table, hidden: Tensor, num_hard: int | None) -> bool:
    """For flat `hidden`. Ranks must agree on it, so for a shard the batch is not considered."""
    if hidden.is_meta or is_transforming():
        return True
    if num_hard is not None:
        return False
    if table.num_shards > 1:
        return table.num_classes < MIN_CLASSES
    return is_exact_cheaper(hidden.shape[0], table.num_classes, hidden, table.sparse)
