"""s(w, c) = h(c)·W[w] + b[w] in plain PyTorch, for all classes or for chosen ones.

Scores come back in float32 at least. The products run in autocast's type where it is on.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def all_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Every row of `weight` against every row of `hidden`: (N, V)."""
    dtype = torch.promote_types(widen(hidden).dtype, weight.dtype)
    bias = None if bias is None else bias.to(dtype)
    device = hidden.device.type
    if bias is not None and device != "meta" and torch.is_autocast_enabled(device):
        # A bias near log p = -15 would lose its first decimal in bfloat16.
        return all_scores(hidden, weight, None) + bias
    return widen(F.linear(hidden.to(dtype), weight.to(dtype), bias))


def paired_scores(hidden: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """Each example against its own rows, (N, T, d): (N, T)."""
    dtype = torch.promote_types(widen(hidden).dtype, rows.dtype)
    scores = widen(torch.bmm(rows.to(dtype), hidden.to(dtype).unsqueeze(2)).squeeze(2))
    return scores if bias is None else scores + bias


def gather_rows(
    weight: Tensor, bias: Tensor | None, ids: Tensor, sparse: bool
) -> tuple[Tensor, Tensor | None]:
    """`weight[ids]` and `bias[ids]`, with row-sparse gradients if `sparse`."""
    rows = F.embedding(ids, weight, sparse=sparse)
    if bias is None:
        return rows, None
    return rows, torch.gather(bias, 0, ids.reshape(-1), sparse_grad=sparse).view(ids.shape)


def candidate_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ids: Tensor, sparse: bool
) -> tuple[Tensor, Tensor]:
    """The scores of the targets, (N,), and of `ids`, (N, k)."""
    # One lookup for both: each lookup of a dense table costs V rows in the backward pass.
    rows, biases = gather_rows(weight, bias, torch.cat([target, ids.reshape(-1)]), sparse)
    sizes = [len(target), ids.numel()]
    target_rows, noise_rows = rows.split(sizes)
    target_scores = (widen(hidden) * target_rows).sum(1)
    if ids.dim() == 1:
        noise_scores = all_scores(hidden, noise_rows, None)
    else:
        noise_scores = paired_scores(hidden, noise_rows.view(*ids.shape, rows.shape[1]), None)
    if biases is None:
        return target_scores, noise_scores
    target_bias, noise_bias = biases.split(sizes)
    return target_scores + target_bias, noise_scores + noise_bias.view(ids.shape)
