"""An optimizer on a GPU beside the same one in float64."""

import torch
from reference import assert_near
from torch import nn


def row_gradient(shape, rows):
    rows = torch.as_tensor(rows, dtype=torch.long)
    values = torch.randn(len(rows), *shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


class Twins:
    """One parameter on the device, and the same in float64, which no kernel takes."""

    def __init__(self, device, shape, optimizer_type, dtype=torch.float32, **settings):
        values = torch.randn(shape).to(dtype)
        self.fast, self.exact = (
            nn.Parameter(values.to(device, copy=True)),
            nn.Parameter(values.double()),
        )
        self.optimizers = [optimizer_type([each], **settings) for each in (self.fast, self.exact)]

    def step(self, grad):
        grad = grad.to(self.fast.dtype)
        self.fast.grad, self.exact.grad = grad.to(self.fast.device), grad.double()
        for optimizer in self.optimizers:
            optimizer.step()

    def assert_equal(self, tolerance=2e-6):
        assert_near(self.fast, self.exact, tolerance)
        states = [next(iter(optimizer.state.values())) for optimizer in self.optimizers]
        assert states[0].keys() == states[1].keys()
        for name in states[0]:
            assert_near(states[0][name], states[1][name], tolerance)
