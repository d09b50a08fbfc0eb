"""Row-sparse gradients, made without a check, a copy or a wait."""

import torch
from torch import Tensor


def row_sparse(rows: Tensor, values: Tensor, shape: tuple[int, ...], *, merged: bool) -> Tensor:
    """`values` at `rows`, which are in range, and if `merged` also distinct and rising."""
    # On torch 2.11, `sparse_coo_tensor` warns of memory errors whatever it is passed.
    make = torch.ops.aten._sparse_coo_tensor_unsafe.default
    return make(rows[None], values, shape, is_coalesced=merged)
