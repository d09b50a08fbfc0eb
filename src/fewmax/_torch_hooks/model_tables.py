"""What DDP must leave alone in a model, and what keeps that in step instead."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fewmax._compat import DDP_IGNORED, after_backward, backward_pass_id
from fewmax._peers import link
from fewmax._ranks import Ranks
from fewmax._torch_hooks.replicas import average_gradients
from fewmax.samplers import Sampler

INSTEAD_OF_JOIN = "give a rank that has run out of data a batch whose targets are all ignore_index"
# An attribute of a patched Hugging Face model: a function that gives its sparse tables.
SPARSE_TABLES = "_fewmax_sparse_tables"
_hooks = WeakIdKeyDictionary()  # of parameters


@dataclass(frozen=True, kw_only=True)
class HeadTables:
    """A head's weight and bias, by the kind of gradient that they get."""

    dense: Sequence[Tensor] = ()
    sparse: Sequence[Tensor] = ()
    shards: Sequence[Tensor] = ()


@functools.singledispatch
def head_tables(module: nn.Module) -> HeadTables | None:
    """None for a module that is no head. The heads lie above this package, so they register."""
    find = vars(module).get(SPARSE_TABLES)
    return None if find is None else HeadTables(sparse=find())


class ModelTables:
    """A model's sparse tables, shards and samplers, less those that its user hides from DDP.

    Attributes:
        syncs: whether a backward pass ends by averaging the sparse tables' gradients.
    """

    def __init__(
        self, module: nn.Module, more_sparse: Iterable[Tensor] = (), init_sync: bool = True
    ) -> None:
        self._init_sync = init_sync
        self._module, parts = module, list(module.modules())
        self._hidden = set(getattr(module, DDP_IGNORED, ()))
        hidden = {value for name, value in module.named_parameters() if name in self._hidden}
        self._heads = {part: tables for part in parts if (tables := head_tables(part))}
        heads = self._heads.values()
        embeddings = (part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag))
        self.shards = {shard for head in heads for shard in head.shards}
        self.sparse = {*more_sparse, *(layer.weight for layer in embeddings if layer.sparse)}
        self.sparse = self.sparse.union(*(head.sparse for head in heads)) - self.shards - hidden
        # The tables that a head trains. DDP could take those that are only embeddings, over gloo.
        trained = {table for head in heads for table in (*head.dense, *head.sparse, *head.shards)}
        self.of_heads = trained & (self.sparse | self.shards) - hidden
        self.dense = trained - self.of_heads - hidden
        # DDP would send the samplers' buffers, which have V entries, at every step.
        buffers = (part.buffers() for part in parts if isinstance(part, Sampler))
        self.outside_ddp = self.sparse.union(self.shards, *buffers)
        self.syncs = False
        self._changed: set[Tensor] = set()
        self._last_pass: int | None = None

    def names(self) -> set[str]:
        """Names of the tensors outside DDP, which spells the module's own with a dot too."""
        named = chain(
            self._module.named_parameters(remove_duplicate=False),
            self._module.named_buffers(remove_duplicate=False),
        )
        outside = [name for name, tensor in named if tensor in self.outside_ddp]
        return {dot + name for name in outside for dot in ("", ".")}

    def start(self, wrapper: nn.Module, ranks: Ranks) -> None:
        """Give all ranks the first one's tables, and keep them equal while `wrapper` lives."""
        module, self._ranks = self._module, ranks
        self.syncs = True  # a direct call of `forward` runs no hook
        named = {
            name: tensor
            for name, tensor in chain(module.named_parameters(), module.named_buffers())
            if tensor in self.outside_ddp and tensor not in self.shards and name not in self._hidden
        }
        _check_same_sizes(named, ranks)
        for tensor in named.values() if self._init_sync else ():
            ranks.copy_from_first(tensor)
            torch.autograd.graph.increment_version(tensor)  # so that a sampler notices
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._reduced: list[Tensor] = [table for table in trained if table in self.sparse]
        for parameter in trained if self._reduced else ():
            # When an earlier wrapper is collected differs from rank to rank.
            if earlier := _hooks.get(parameter):
                earlier.remove()
            _hooks[parameter] = parameter.register_post_accumulate_grad_hook(self._on_gradient)
            weakref.finalize(wrapper, _hooks[parameter].remove)
        # A head passes its link on to a new sampler. A sharded one has ranks of its own.
        replicas = [head for head, tables in self._heads.items() if not tables.shards]
        for part in [*replicas, *(part for part in module.modules() if isinstance(part, Sampler))]:
            link(part, ranks)

    def _on_gradient(self, parameter: Tensor) -> None:
        """Called for dense parameters too, since a rank may touch no table."""
        self._changed.add(parameter)
        this_pass = backward_pass_id()
        if self.syncs and this_pass != self._last_pass:
            self._last_pass = this_pass
            after_backward(self._average)  # after DDP's own collectives

    def _average(self) -> None:
        changed, self._changed = self._changed, set()
        average_gradients(self._reduced, [table in changed for table in self._reduced], self._ranks)


def _check_same_sizes(tensors: dict[str, Tensor], ranks: Ranks) -> None:
    if tensors:
        device = next(iter(tensors.values())).device
        sizes = ranks.gather_numbers([tensor.numel() for tensor in tensors.values()], device)
        for name, by_rank in zip(tensors, sizes, strict=True):
            if len(set(by_rank)) > 1:
                raise ValueError(f"{name} must have one size on all ranks; they have {by_rank}")
