"""Which losses can be screened, and which of three routes a call takes."""

import enum

import torch
from torch import Tensor

from fewmax._checks import is_gpu
from fewmax._compat import is_transforming
from fewmax._core.tables import Table
from fewmax.losses import SampledLoss
from fewmax.losses.sampled_softmax import CandidateSoftmax
from fewmax.samplers import HardNegatives

# The exact loss is cheaper below either limit. Its work is (N + PASS_COST)·V·(d + SOFTMAX_COST),
# since its passes over the table cost as much as a few examples.
MIN_CLASSES, PASS_COST, SOFTMAX_COST = 2048, 4, 64
SPARSE_PASS_COST = 64  # the optimizer too would visit every row
MIN_CPU_WORK, MIN_GPU_WORK = 1 << 27, 1 << 34
# A GPU scans this many classes in the time that it takes to launch the search of the clusters.
MIN_GPU_CLUSTERED = 1 << 22

NEEDS_TABLE = (
    "HardNegatives scores thousands of rows of a table for each example, and a tower would have to "
    "encode them; use its base sampler, and pass known hard negatives as include="
)


class Route(enum.Enum):
    EXACT = enum.auto()  # every class is a candidate
    WHOLE = enum.auto()  # every class is scanned
    CLUSTERS = enum.auto()  # the nearest clusters are, and the base draw stands for the rest


def obstacle(loss: SampledLoss) -> str | None:
    """Why this loss cannot be screened."""
    if loss.omits_log_q:
        return (
            f"{loss!r} is corrected by a Q that all examples share, and under HardNegatives each "
            "has its own; use losses.NCE() or losses.SampledSoftmax()"
        )
    if isinstance(loss, CandidateSoftmax) and loss.remove_hits is not None:
        return (
            f"{loss!r} is biased under HardNegatives, which often draws the target itself; "
            "leave remove_hits at None"
        )
    return None


def check_loss(loss: SampledLoss) -> None:
    if reason := obstacle(loss):
        raise ValueError(reason)


def is_exact_cheaper(count: int, num_classes: int, hidden: Tensor, sparse: bool = False) -> bool:
    if num_classes < MIN_CLASSES:
        return True
    work = (count + (SPARSE_PASS_COST if sparse else PASS_COST)) * num_classes
    work *= hidden.shape[-1] + SOFTMAX_COST
    return work < (MIN_GPU_WORK if is_gpu(hidden) else MIN_CPU_WORK)


def choose_route(sampler: HardNegatives, table: Table, hidden: Tensor, count: int) -> Route:
    """For `count` examples. Ranks must agree on it, so for a shard the batch is not considered."""
    if hidden.is_meta or is_transforming():
        return Route.EXACT
    is_small = is_gpu(hidden) and table.num_classes < MIN_GPU_CLUSTERED
    # Clusters would break the graph, and a dense gradient takes a pass over the table anyway.
    is_one_graph = torch.compiler.is_compiling() and not table.sparse
    if sampler._has_clusters and not is_small and not is_one_graph:
        return Route.CLUSTERS
    if sampler.num_hard is not None:
        return Route.WHOLE
    if table.num_shards > 1:
        return Route.EXACT if table.num_classes < MIN_CLASSES else Route.WHOLE
    is_cheaper = is_exact_cheaper(count, table.num_classes, hidden, table.sparse)
    return Route.EXACT if is_cheaper else Route.WHOLE
