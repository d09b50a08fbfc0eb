"""DistributedDataParallel for a model with sparse tables."""

import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fewmax import _torch_hooks
from fewmax._compat import DDP_IGNORED, refuse_torch
from fewmax._core.placement import LOCAL
from fewmax._heads.base import HeadBase
from fewmax._ranks import Ranks
from fewmax._torch_hooks.ddp import request_tables
from fewmax._torch_hooks.model_tables import ModelTables
from fewmax.distributed.placement import Replicated
from fewmax.distributed.sharded_head import check_shared_by


class DataParallel(DistributedDataParallel):
    """`DistributedDataParallel` that communicates only the touched rows of sparse tables.

    It finds each `Head`, `nn.Embedding` and `nn.EmbeddingBag` with `sparse=True`, and leaves the
    rows of a `ShardedHead` where they are. Other parameters go through DDP. Samplers that learn do
    so from the targets of all ranks.

    After `backward`, every rank has the mean of the ranks' gradients. A head's "mean" is weighted
    by the rank's share of the targets, so the gradient is that of one process on the whole batch.
    Every rank must therefore call each head equally often: with no targets, if it has none.

    Args:
        module: the model. A head in it may also be called on the result of `forward`.
        sparse_parameters: further tables with sparse gradients, such as those of `sampled_loss`.
        process_group, options: those of `DistributedDataParallel`.

    Example:
        >>> torch.distributed.init_process_group()
        >>> model = DataParallel(model)
        >>> model(inputs, target).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        sparse_parameters: Iterable[Tensor] = (),
        process_group: dist.ProcessGroup | None = None,
        **options: Any,
    ) -> None:
        ranks, extra = Ranks(process_group), set(sparse_parameters)
        if not extra <= set(module.parameters()):
            raise ValueError("sparse_parameters must be parameters of the module")
        check_shared_by(module, ranks)
        _torch_hooks.install()
        tables = ModelTables(module, extra, options.get("init_sync", True))
        heads = [part for part in module.modules() if isinstance(part, HeadBase)]
        if (tables.shards or len(heads) > 1) and options.get("find_unused_parameters"):
            warnings.warn(
                "with a ShardedHead or several heads, all ranks must leave the same dense "
                "parameters unused, or the backward pass can hang",
                stacklevel=2,
            )
        request_tables(self, tables)
        # DDP compares its parameters' devices before the hook can take the tables from it.
        ignored = set(getattr(module, DDP_IGNORED, ()))
        trained = {name for name, value in module.named_parameters() if value.requires_grad}
        if trained - ignored - tables.names():
            vars(module)[DDP_IGNORED] = ignored | tables.names()
        try:
            super().__init__(module, process_group=process_group, **options)
        finally:
            vars(module)[DDP_IGNORED] = ignored
        if not tables.syncs:  # the hook has not run, and DDP would mix up the ranks' shards
            refuse_torch("DistributedDataParallel")
        for head in heads:
            if head.placement is LOCAL:
                head.placement = Replicated()

    def __getstate__(self) -> NoReturn:
        raise TypeError("DataParallel cannot be copied or pickled; take its .module")
