"""Merging, clipping and row updates on a GPU, against the definition in float64 on the CPU."""

import copy
import math

import pytest
import torch
from gpu_twins import Twins, row_gradient
from reference import assert_near
from torch import nn

from fewmax.optim import AdamW, RowAdagrad, RowAdam, clip_grad_norm_
from fewmax.optim.state import decay_of_a_step

each_optimizer = pytest.mark.parametrize("optimizer_type", [AdamW, RowAdagrad])


@each_optimizer
@pytest.mark.parametrize("shape", [(300,), (40, 37), (9, 2, 3), (3, 1100)])
def test_updates_match_the_definition_over_random_gaps(device, optimizer_type, shape):
    twins = Twins(device, shape, optimizer_type, lr=0.05, weight_decay=0.2)
    for step in range(7):
        grad = row_gradient(
            shape, torch.randint(shape[0], (0 if step == 2 else shape[0] // 2 + 1,))
        )
        twins.step(grad.to_dense() if step in (0, 4) else grad)
    twins.assert_equal()


@pytest.mark.parametrize("optimizer_type", [AdamW, RowAdagrad, RowAdam])
def test_very_long_rows_are_shared_out_among_programs(device, optimizer_type):
    shape = (3, 2, 8192 + 7)
    twins = Twins(device, shape, optimizer_type, lr=0.05, eps=0.01, weight_decay=0.2)
    twins.step(torch.randn(shape))
    for rows in ([0, 2, 0], [1]):
        twins.step(row_gradient(shape, rows))
    twins.step(torch.randn(shape))
    twins.assert_equal()


@each_optimizer
@pytest.mark.parametrize("decay", [0, 1e-7, 0.7, 1, 1.5])
def test_long_gaps_and_any_weight_decay(device, optimizer_type, decay):
    twins = Twins(device, (3, 4), optimizer_type, lr=0.5, weight_decay=2 * decay)
    for rows, idle_steps in [([0, 1, 2], 2), ([0], 0), ([1], 100_000), ([0, 2], 0)]:
        twins.step(row_gradient((3, 4), rows))
        twins.assert_equal(1e-5)
        for optimizer in twins.optimizers:
            state = next(iter(optimizer.state.values()))
            state["step"] += idle_steps
            if decay:
                state["decay"] += idle_steps * decay_of_a_step(optimizer.param_groups[0])


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.0), (0.99, 0.99999)])
def test_adamw_is_torchs_when_no_row_is_idle(device, betas):
    twins = Twins(device, (3, 5), AdamW, lr=0.1, betas=betas)
    twins.optimizers[1] = torch.optim.AdamW([twins.exact], 0.1, betas)
    for _ in range(5):
        grad = row_gradient((3, 5), [2, 0, 1, 2])
        twins.fast.grad, twins.exact.grad = grad.to(device), grad.to_dense().double()
        for optimizer in twins.optimizers:
            optimizer.step()
    assert_near(twins.fast, twins.exact, 2e-6)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_parameters(device, optimizer_type, dtype):
    """Each step is far below the spacing of the weights."""
    twins = Twins(device, (6, 8), optimizer_type, dtype, lr=1e-4, weight_decay=0.1)
    for step in range(6):
        grad = row_gradient((6, 8), [5, step, 5])
        twins.step(grad if step else grad.to_dense())
    low_bits = twins.optimizers[0].state[twins.fast].pop("low_bits")
    assert_near(
        (twins.fast.float().view(torch.int32) + low_bits).view(torch.float32), twins.exact, 1e-6
    )
    twins.assert_equal(torch.finfo(dtype).eps / 2)


@pytest.mark.parametrize("betas", [(0.5, 0.999), (0.3, 0.3), (0.5, 0.1), (0.0, 0.9)])
@pytest.mark.parametrize("scale", [1e-9, 1])
def test_frequent_and_rare_rows_match_the_definition(device, betas, scale):
    twins = Twins(device, (4, 3), AdamW, lr=0.1, betas=betas, weight_decay=0.1)
    for rows, idle_steps in [([0, 1, 2], 0), ([0, 1], 2), ([0, 3], 30), ([1, 3], 0), ([2, 3], 0)]:
        twins.step(scale * row_gradient((4, 3), rows))
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["lr"] *= 0.7
            next(iter(optimizer.state.values()))["step"] += idle_steps
    twins.assert_equal(1e-5)


@each_optimizer
def test_gradients_stay_with_the_scaler_unless_fused_is_asked_for(device, optimizer_type):
    """Lightning unscales before it clips only where this flag is off."""
    parameter = nn.Parameter(torch.zeros(4, 3, device=device))
    parameter.grad = row_gradient((4, 3), [1]).to(device)
    assert not optimizer_type([parameter])._step_supports_amp_scaling
    assert optimizer_type([parameter], fused=True)._step_supports_amp_scaling


@each_optimizer
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 3)])
def test_dense_parameters_of_any_layout(device, optimizer_type, shape):
    twins = Twins(device, shape, optimizer_type, lr=0.1)
    if shape == (4, 3):
        twins.fast.data = twins.fast.data.T.contiguous().T
    for _ in range(2):
        twins.step(torch.randn(shape))
    twins.assert_equal()


@each_optimizer
def test_a_learning_rate_on_the_device_is_read_there(device, optimizer_type, refusing_syncs):
    twins, rate = Twins(device, (4, 3), optimizer_type), torch.zeros((), device=device)
    twins.optimizers[0].param_groups[0]["lr"] = rate
    for value in (0.5, 0.125):
        twins.exact.grad = row_gradient((4, 3), [1, 2]).double()
        twins.fast.grad = twins.exact.grad.float().to(device)
        rate.fill_(value)
        with refusing_syncs():
            twins.optimizers[0].step()
        twins.optimizers[1].param_groups[0]["lr"] = value
        twins.optimizers[1].step()
    twins.assert_equal()


@each_optimizer
def test_a_grad_scaler_unscales_and_skips_without_synchronising(
    device, optimizer_type, refusing_syncs
):
    tables = Twins(device, (4, 3), optimizer_type, lr=0.1, eps=0.5)
    dense = Twins(device, (5,), optimizer_type, lr=0.1, eps=0.5)
    optimizer = optimizer_type([tables.fast, dense.fast], lr=0.1, eps=0.5, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024, backoff_factor=0.25)
    scaler.scale(torch.ones((), device=device))
    for scale, overflows, unscales in [(1024, 1, 0), (256, 0, 0), (256, 1, 1), (64, 0, 1)]:
        for twins, grad in [(tables, row_gradient((4, 3), [3, 0, 3])), (dense, torch.randn(5))]:
            twins.exact.grad, twins.fast.grad = grad.double(), (scale * grad).to(device)
            if not overflows:
                twins.optimizers[1].step()
        if overflows:
            tables.fast.grad._values()[1, 1] = math.inf
        with refusing_syncs():
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    for twins in (tables, dense):
        assert_near(twins.fast, twins.exact, 2e-6)
        assert optimizer.state[twins.fast]["step"] == 2


def test_a_grad_scaler_works_where_a_parameter_takes_the_plain_path(device):
    twins = Twins(device, (4, 3), AdamW, lr=0.1, eps=0.5, fused=True)
    twins.fast.data = twins.fast.data.T.contiguous().T
    scaler, grad = torch.amp.GradScaler(device.type, init_scale=1024), row_gradient((4, 3), [3, 3])
    scaler.scale(torch.ones((), device=device))
    twins.exact.grad, twins.fast.grad = grad.double(), (1024 * grad).to(device)
    scaler.step(twins.optimizers[0])
    twins.optimizers[1].step()
    twins.assert_equal()


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("shape", [(7,), (7, 1100)])
@pytest.mark.parametrize("clip", [clip_grad_norm_, nn.utils.clip_grad_norm_], ids=["own", "stock"])
def test_clipping_uses_the_dense_norm(device, norm_type, shape, clip):
    ours, theirs = nn.Parameter(torch.zeros(shape, device=device)), nn.Parameter(torch.zeros(shape))
    grad = row_gradient(shape, [1, 6, 1, 2, 1, 6])
    ours.grad, theirs.grad = grad.to(device), grad.to_dense()
    expected = nn.utils.clip_grad_norm_(theirs, 0.1, norm_type)
    assert_near(clip(ours, 0.1, norm_type), expected)
    assert_near(ours.grad, theirs.grad)


def test_a_nan_in_a_repeated_row_reaches_the_norm(device):
    for place in range(2):
        parameter, grad = (
            nn.Parameter(torch.zeros(3, 2, device=device)),
            row_gradient((3, 2), [1, 1]),
        )
        grad._values().zero_()[place] = math.nan
        parameter.grad = grad.to(device)
        assert clip_grad_norm_(parameter, 1).isnan()


def test_embeddings_that_share_their_gradients_memory_get_their_own_steps(device):
    results = []
    for where, dtype in [(device, torch.float32), ("cpu", torch.float64)]:
        torch.manual_seed(0)
        tables = nn.ModuleList(nn.Embedding(4, 3, sparse=True) for _ in range(2)).to(where, dtype)
        ids = torch.tensor([[1, 1, 2], [0, 3, 3]], device=where)
        (tables[0](ids[0]) + tables[1](ids[1])).square().sum().backward()
        AdamW(tables.parameters(), lr=0.1, eps=1.0).step()
        results.append(torch.cat([table.weight for table in tables]))
    assert_near(*results)


@pytest.mark.parametrize("shared_rows", [True, False])
def test_a_table_and_its_bias_are_clipped_and_updated_together(device, shared_rows):
    shapes, rows = [(5, 600), (5,)], [[1, 4, 1, 0, 1], [1, 4, 1, 0, 1] if shared_rows else [2] * 5]
    pairs = [Twins(device, shape, AdamW, lr=0.1, eps=1.0) for shape in shapes]
    fast = [each.fast for each in pairs]
    for parameter, own in zip(fast, rows, strict=True):
        parameter.grad = row_gradient(parameter.shape, own).to(device)
    dense = torch.cat([each.grad.to_dense().flatten() for each in fast])
    assert_near(clip_grad_norm_(fast, 0.5), dense.norm())
    for twins in pairs:
        twins.exact.grad = twins.fast.grad.cpu().double()
        twins.optimizers[1].step()
    AdamW(fast, lr=0.1, eps=1.0).step()
    for twins in pairs:
        assert_near(twins.fast, twins.exact, 2e-6)


def test_only_a_gradients_own_memory_is_merged_in_place(device):
    parameter, rows = nn.Parameter(torch.zeros(3, 2, device=device)), torch.ones(1, 2).long()
    values = torch.ones(2, 2, device=device)
    grad = torch.sparse_coo_tensor(rows.to(device), values, (3, 2), check_invariants=False)
    for given in (grad, own := grad.clone()):
        parameter.grad = given
        clip_grad_norm_(parameter, 1.0)
        AdamW([parameter]).step()
        assert (parameter.grad is given) == (given is own)
        assert_near(parameter.grad.to_dense()[1], torch.full((2,), 0.5**0.5))
    assert values.eq(1).all()


@each_optimizer
def test_a_gradient_row_out_of_range_writes_nowhere(device, optimizer_type):
    memory = torch.ones(5, 2, device=device)
    parameter = nn.Parameter(memory[1:4])
    parameter.grad = row_gradient((3, 2), [-1, 1, 3, 2**40]).to(device)
    optimizer_type([parameter]).step()
    assert (memory != 1).any(1).tolist() == [False, False, True, False, False]


@each_optimizer
def test_state_moves_between_the_device_and_the_cpu(device, optimizer_type):
    twins = Twins(device, (4, 3), optimizer_type, lr=0.1)
    for rows in ([0, 1], [1], [3, 0]):
        twins.step(row_gradient((4, 3), rows))
        states = [copy.deepcopy(optimizer.state_dict()) for optimizer in twins.optimizers]
        for optimizer, state in zip(twins.optimizers, reversed(states), strict=True):
            optimizer.load_state_dict(state)
    twins.assert_equal()


def test_a_table_past_two_billion_numbers(device, huge_table):
    parameter, last = nn.Parameter(huge_table), len(huge_table) - 1
    huge_table[last] = 1
    grad = row_gradient(huge_table.shape, [last, last])
    parameter.grad = grad.to(device)
    RowAdagrad([parameter], lr=0.5).step()
    total = grad._values().sum(0)
    assert_near(parameter[last], 1 - 0.5 * total / total.square().mean().sqrt())


def test_autograd_notices_a_kernels_write(device):
    parameter = nn.Parameter(torch.ones(3, 2, device=device))
    value = parameter.square().sum()
    parameter.grad = row_gradient((3, 2), [1]).to(device)
    AdamW([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.card
@each_optimizer
@pytest.mark.parametrize("dim", [1, 96, 512])
def test_thousands_of_repeats_that_race(device, optimizer_type, dim):
    twins = Twins(device, (5000, dim), optimizer_type, lr=0.1, eps=1.0, weight_decay=0.1)
    for _ in range(4):
        twins.step(row_gradient((5000, dim), (5000 ** torch.rand(20_000)).long() - 1))
    twins.assert_equal(1e-4)
