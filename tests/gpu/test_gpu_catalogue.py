"""Retiring, growth and stochastic rounding on a GPU's route."""

import pytest
import torch
from gpu_twins import Twins, row_gradient
from reference import assert_near
from torch import nn

from fewmax import Head, samplers
from fewmax._kernels.reference.backend import Backend
from fewmax.optim import AdamW, RowAdagrad, RowAdam


@pytest.mark.parametrize("shape", [(300,), (40, 37)])
def test_row_adam_matches_the_definition_as_its_marks_wrap(device, shape):
    twins = Twins(device, shape, RowAdam, lr=0.05, beta2=0.9, weight_decay=0.2)
    for step in range(6):
        grad = row_gradient(shape, torch.randint(shape[0], (shape[0] // 2,)))
        twins.step(grad.to_dense() if step in (0, 4) else grad)
        for optimizer in twins.optimizers if step == 1 else ():
            (state,) = optimizer.state.values()
            jump = 2**31 - 2**19
            state["decay"] += jump << 16
            state["last_decay"] += jump
    twins.assert_equal()


@pytest.mark.parametrize("kind", [AdamW, RowAdagrad, RowAdam])
def test_the_kernel_rounds_at_random_as_the_definition_does(device, monkeypatch, kind):
    start, tables = torch.randn(60, 37).bfloat16(), []
    grads = [row_gradient(start.shape, torch.randperm(60)[:40]).bfloat16() for _ in range(3)]
    for _ in range(2):
        tables.append(table := nn.Parameter(start.to(device, copy=True)))
        optimizer = kind([table], 0.003, stochastic_rounding=True)
        for grad in grads:
            table.grad = grad.to(device)
            optimizer.step()
        monkeypatch.setattr(
            "fewmax._kernels.gpu.backend.TritonBackend.update_rows", Backend.update_rows
        )
    assert (tables[0].cpu() != start).float().mean() > 0.3
    assert (tables[0] != tables[1]).float().mean() < 0.003  # float32's last bit


@pytest.mark.parametrize("is_online", [False, True])
def test_a_grown_head_with_retired_classes_steps_without_synchronising(
    device, refusing_syncs, is_online
):
    sampler = samplers.Online(20, 5, memory=50) if is_online else samplers.Uniform(20, 5)
    head = Head(4, 20, sampler=sampler, sparse=True).retire_(range(10)).to(device)
    optimizer, hidden = RowAdam(head.parameters()), torch.randn(3, 4, device=device)
    target, include = (torch.tensor(each, device=device) for each in ([-100, 12, 19], [[1, 13]]))

    def step():
        head(hidden, target, include=include).backward()
        optimizer.step()
        optimizer.zero_grad()

    before = head.weight.detach().clone()
    step()
    head.resize_(30, optimizer=optimizer)
    with refusing_syncs():
        step()
    assert head.weight[:10].equal(before[:10])
    assert head.weight.isfinite().all()


def test_the_loss_of_given_candidates_leaves_the_retired_out(device):
    head = Head(4, 20, device=device).retire_(range(10))
    hidden, target = torch.randn(10, 4, device=device), torch.arange(10, 20, device=device)
    expected = -(hidden @ head.weight.T + head.bias)[:, 10:].log_softmax(1).diagonal().mean()
    drawn = samplers.Uniform(20, 20).to(device)(target)
    assert_near(head(hidden, target, candidates=drawn), expected)
    if device.type == "cpu":  # a card's assertion would end the process's use of it
        with pytest.raises(RuntimeError, match="a target is a retired class"):
            head(hidden, target - 1)
