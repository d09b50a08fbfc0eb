"""The optimizers and clipping, against PyTorch's dense ones and the stated rules."""

import io
import math

import pytest
import torch
from reference import assert_near
from sparse_models import Model, each_optimizer, row_gradient, twins
from torch import nn

import fewmax
from fewmax import losses
from fewmax.optim import AdamW, RowAdagrad, clip_grad_norm_

# float32 takes the Numba kernels, and float64 the plain PyTorch definition.
each_path = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@each_path
@pytest.mark.parametrize("shape", [(5,), (5, 19), (5, 2, 3)])
@pytest.mark.parametrize(
    "sparse_steps", [(), range(20), range(5, 10)], ids=["dense", "sparse", "both"]
)
@pytest.mark.parametrize("schedule", ["cosine", "one-cycle"])
def test_adamw_is_torchs_when_no_row_is_idle(dtype, shape, sparse_steps, schedule):
    ours, theirs = twins(*shape, dtype=dtype)
    optimizers = [
        AdamW([ours], 0.1, weight_decay=0.3),
        torch.optim.AdamW([theirs], 0.1, weight_decay=0.3),
    ]
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        if schedule == "cosine"
        else torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 21)
        for optimizer in optimizers
    ]
    for step in range(20):
        grad = row_gradient(ours, [4, 0, 1, 2, 3, 1])
        ours.grad, theirs.grad = grad if step in sparse_steps else grad.to_dense(), grad.to_dense()
        for stepper in (*optimizers, *schedulers):
            stepper.step()
    assert_near(ours, theirs)


@each_path
def test_an_idle_row_stays_put_and_then_matches_dense_adamw(dtype):
    """Without momentum the two agree exactly, in weight decay and second moment alike."""
    ours, theirs = twins(2, 7, dtype=dtype)
    settings = {"lr": 0.1, "betas": (0.0, 0.9), "weight_decay": 0.5}
    optimizers = [AdamW([ours], **settings), torch.optim.AdamW([theirs], **settings)]
    for rows in [[0, 1], *[[0]] * 10, [0, 1]]:
        before = ours[1].detach().clone()
        ours.grad = row_gradient(ours, rows)
        theirs.grad = ours.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(ours[1], before) == (1 not in rows)
    assert_near(ours, theirs)


@each_path
def test_a_rare_row_moves_at_once_as_far_as_dense_adam_does_in_the_end(dtype):
    ours, theirs = twins(1, 7, dtype=dtype)
    start, settings = ours.detach().clone(), {"lr": 0.01, "weight_decay": 0}
    optimizers = [AdamW([ours], **settings), torch.optim.AdamW([theirs], **settings)]
    for step in range(600):
        ours.grad = row_gradient(ours, [0] if step == 500 else [])
        theirs.grad = ours.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours - start, theirs - start, rtol=0.02, atol=0)


@each_optimizer
@pytest.mark.parametrize("shape", [(300,), (300, 1), (300, 37)])
def test_kernels_match_the_definition_over_random_gaps(optimizer_type, shape):
    fast = nn.Parameter(torch.randn(shape))
    exact = nn.Parameter(fast.detach().double())
    optimizers = [optimizer_type([each], 0.05, weight_decay=0.2) for each in (fast, exact)]
    for _ in range(40):
        fast.grad = row_gradient(fast, torch.randint(300, (90,)))
        exact.grad = fast.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    assert_near(fast, exact)


@each_path
@pytest.mark.parametrize("sparse", [False, True])
def test_row_adagrad_follows_its_formula(dtype, sparse):
    parameter = nn.Parameter(torch.randn(6, 5, dtype=dtype))
    optimizer = RowAdagrad([parameter], 0.1, weight_decay=0.5, initial_accumulator_value=0.3)
    expected, sums = parameter.detach().double().clone(), 0.3
    for rows in ([0, 0, 3], [1], [3, 5], range(6)):
        grad = row_gradient(parameter, rows)
        parameter.grad = grad if sparse else grad.to_dense()
        optimizer.step()
        sums = sums + grad.to_dense().square().mean(1, keepdim=True)
        expected = 0.95 * expected - 0.1 * grad.to_dense() / sums.sqrt()
    assert_near(parameter, expected)


@pytest.mark.parametrize("shape", [(), (6,)])
def test_row_adagrad_is_adagrad_on_rows_of_one(shape):
    ours, theirs = twins(*shape)
    optimizers = [RowAdagrad([ours]), torch.optim.Adagrad([theirs])]
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn(shape)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@each_optimizer
@pytest.mark.parametrize("sparse", [False, True])
def test_a_transposed_parameter_is_updated_in_place(optimizer_type, sparse):
    plain = nn.Parameter(torch.randn(4, 3))
    transposed = nn.Parameter(plain.detach().T.contiguous().T)
    grad = row_gradient(plain, [1, 3])
    for parameter in (plain, transposed):
        parameter.grad = grad if sparse else grad.to_dense()
        optimizer_type([parameter], 0.5).step()
    torch.testing.assert_close(transposed, plain)


@each_path
@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1000])
def test_clipping_uses_the_dense_norm(dtype, norm_type, max_norm):
    ours, theirs = zip(*(twins(4, 3, dtype=dtype) for _ in range(4)), strict=True)
    ours[0].grad, ours[1].grad = row_gradient(ours[0], [1, 1, 2]), row_gradient(ours[1], [])
    ours[2].grad = torch.randn_like(ours[2])
    for mine, other in zip(ours[:3], theirs, strict=False):
        other.grad = mine.grad.to_dense().clone()
    expected = nn.utils.clip_grad_norm_(theirs, max_norm, norm_type)
    torch.testing.assert_close(clip_grad_norm_(iter(ours), max_norm, norm_type), expected)
    for mine, other in zip(ours[:3], theirs, strict=False):
        assert_near(mine.grad, other.grad)
    assert ours[0].grad.is_sparse


def test_hooks_and_the_profiler_see_a_step():
    from torch.optim import optimizer as shared

    optimizer, seen = AdamW([torch.nn.Parameter(torch.ones(2))]), []
    registers = [optimizer.register_step_pre_hook, optimizer.register_step_post_hook]
    registers += [shared.register_optimizer_step_pre_hook, shared.register_optimizer_step_post_hook]
    for register in registers:
        with register(lambda *_, name=register: seen.append(name)):
            optimizer.step()
    assert seen == registers
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}


def test_gradients_that_share_their_memory_are_clipped_once():
    tables, ids = nn.ModuleList(nn.Embedding(9, 3, sparse=True) for _ in range(2)), torch.arange(4)
    (10 * (tables[0](ids) + tables[1](ids))).square().sum().backward()
    assert clip_grad_norm_(tables.parameters(), 1.0) > 10
    assert_near(torch.cat([each.weight.grad.to_dense() for each in tables]).norm(), torch.ones(()))


def test_a_subclass_of_parameter_and_betas_that_change_in_place():
    class Table(nn.Parameter):
        pass

    ours, theirs = Table(torch.ones(2, 3)), nn.Parameter(torch.ones(2, 3))
    betas = (torch.tensor(0.9), torch.tensor(0.99))
    optimizers = [AdamW([ours], 0.1, betas), torch.optim.AdamW([theirs], 0.1, betas)]
    for _ in range(3):
        ours.grad = row_gradient(ours, [0, 1])
        theirs.grad = ours.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
        betas[0].mul_(0.5)
    assert_near(ours, theirs)


def test_clipping_can_refuse_nan():
    parameter = nn.Parameter(torch.zeros(3))
    parameter.grad = row_gradient(parameter, [1], torch.tensor([math.nan]))
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameter, 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("tied", [False, True])
def test_two_half_batches_make_the_whole_batchs_step(backend, tied):
    ids, results = torch.randint(30, (10,)), []
    for parts in ([ids], ids.chunk(2)):
        torch.manual_seed(1)
        model = Model(backend, tied)
        for part in parts:
            torch.manual_seed(2)
            model(part).backward()
        assert model.head.weight.grad.is_sparse
        norm = clip_grad_norm_(model.parameters(), 1.0)
        RowAdagrad(model.parameters(), 0.5, initial_accumulator_value=0.1).step()
        results.append((norm, model.state_dict()))
    torch.testing.assert_close(*results)


@each_optimizer
def test_saving_and_loading_changes_nothing(optimizer_type):
    def build():
        model = Model()
        return model, optimizer_type(model.parameters(), 0.1, weight_decay=0.1)

    def train(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            optimizer.zero_grad(set_to_none=False)
            model(torch.randint(30, (5,))).backward()
            optimizer.step()

    unbroken, resumed, file = build(), build(), io.BytesIO()
    train(*unbroken, [0, 1])
    torch.save([part.state_dict() for part in unbroken], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    for run in (unbroken, resumed):
        train(*run, [2, 3])
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


def test_step_numbers_survive_loading_into_bfloat16():
    parameter = nn.Parameter(torch.zeros(2, 2, dtype=torch.bfloat16))
    optimizer, loaded = AdamW([parameter]), AdamW([parameter])
    parameter.grad = row_gradient(parameter, [1])
    for _ in range(257):
        optimizer.step()
    loaded.load_state_dict(optimizer.state_dict())
    assert loaded.state[parameter]["last_step"].tolist() == [0, 257]


@each_optimizer
def test_state_for_another_shape_is_refused(optimizer_type):
    small, large = nn.Parameter(torch.zeros(3, 2)), nn.Parameter(torch.zeros(900, 2))
    large.grad = row_gradient(large, [1])
    source, optimizer = optimizer_type([large]), optimizer_type([small])
    source.step()
    optimizer.load_state_dict(source.state_dict())
    small.grad = row_gradient(small, [1])
    with pytest.raises(ValueError, match=r"state .* has shape \(900,.*\(3, 2\)"):
        optimizer.step()


@pytest.mark.parametrize("row", [3, -1])
def test_a_gradient_row_out_of_range_is_refused(row):
    parameter = nn.Parameter(torch.zeros(3, 2))
    parameter.grad = row_gradient(parameter, [row, 0, 0])
    with pytest.raises(IndexError, match=f"row {row} is out of range"):
        AdamW([parameter]).step()


def test_large_float16_gradients_never_put_infinity_in_the_weights(backend):
    head = fewmax.Head(1, 4, loss=losses.NCE(), sparse=True, reduction="sum", backend=backend)
    nn.init.constant_(head.weight, -5)
    optimizer, scaler = AdamW(head.parameters()), torch.amp.GradScaler("cpu", init_scale=40_000)
    with torch.autocast("cpu", torch.float16):
        value = head(torch.ones(2, 1).half(), torch.tensor([1, 1]))
    scaler.scale(value).backward()
    assert head.weight.grad.to_dense()[1] < -65_504
    scaler.step(optimizer)
    assert head.weight.isfinite().all()
    assert head.weight[1] > -5


def test_autograd_notices_a_kernels_write():
    parameter = nn.Parameter(torch.ones(3, 2))
    value = parameter.square().sum()
    parameter.grad = row_gradient(parameter, [1])
    AdamW([parameter]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_a_closure_runs_with_gradients():
    parameter = nn.Parameter(torch.tensor(3.0))

    def closure():
        value = parameter**2
        value.backward()
        return value

    assert AdamW([parameter], 0.5, weight_decay=0).step(closure) == 9
    assert parameter.item() == pytest.approx(2.5)


@pytest.mark.parametrize("setting", [{"lr": -1}, {"betas": (1, 0.9)}, {"weight_decay": math.nan}])
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        AdamW([nn.Parameter(torch.zeros(1))], **setting)


@pytest.mark.parametrize("option", ["maximize", "amsgrad"])
def test_torchs_other_options_are_not_dropped_in_silence(option):
    with pytest.raises(ValueError, match=option):
        AdamW([{"params": [nn.Parameter(torch.zeros(1))], option: True}]).step()
