"""Parameters, row-sparse gradients and a small model for the tests of the optimizers."""

import pytest
import torch
from torch import nn

import fewmax
from fewmax import losses, samplers
from fewmax.optim import AdamW, RowAdagrad

each_optimizer = pytest.mark.parametrize("optimizer_type", [AdamW, RowAdagrad])


def row_gradient(parameter, rows, values=None):
    rows = torch.as_tensor(rows, dtype=torch.long)
    if values is None:
        values = torch.randn(len(rows), *parameter.shape[1:], dtype=parameter.dtype)
    return torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=False)


def twins(*shape, dtype=torch.float32):
    values = torch.randn(shape, dtype=dtype)
    return nn.Parameter(values.clone()), nn.Parameter(values.clone())


class Model(nn.Module):
    def __init__(self, backend="auto", tied=False):
        super().__init__()
        self.embedding = nn.Embedding(30, 8, sparse=True)
        self.linear = nn.Linear(8, 8)
        sampler = samplers.LogUniform(30, 4)
        self.head = fewmax.Head(
            8,
            30,
            loss=losses.NCE("learned"),
            sampler=sampler,
            sparse=True,
            reduction="sum",
            backend=backend,
        )
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, ids, **options):
        return self.head(self.linear(self.embedding(ids)), (ids + 1) % 30, **options)
