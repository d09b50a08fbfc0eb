"""Measure the size of the tensors that a piece of code creates."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargestResult(TorchDispatchMode):
    """Records the most elements in any dense tensor that an operation makes."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))

        def dense(values):
            tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
            return {t.untyped_storage().data_ptr(): t for t in tensors if not t.is_sparse}

        old = dense((args, kwargs))
        sizes = [tensor.numel() for place, tensor in dense(result).items() if place not in old]
        self.largest = max([self.largest, *sizes])
        return result
