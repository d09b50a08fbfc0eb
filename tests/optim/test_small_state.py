"""`RowAdam`, and bfloat16 tables that are rounded at random, in the kernels and the definition."""

import copy
import pickle

import pytest
import torch
from reference import assert_near
from torch import nn

from fewmax._kernels.reference.backend import Backend
from fewmax.optim import AdamW, RowAdagrad, RowAdam

each_optimizer = pytest.mark.parametrize("kind", [AdamW, RowAdagrad, RowAdam])


@pytest.fixture
def route(backend, monkeypatch):
    """An optimizer takes no `backend`, so the other way is closed."""
    if backend == "torch":
        monkeypatch.setattr(
            "fewmax._kernels.cpu.backend.NumbaBackend.update_rows", Backend.update_rows
        )
    else:
        monkeypatch.setattr("fewmax._kernels.reference.updates.update_rows", None)


def step(optimizer, grad):
    (table,) = optimizer.param_groups[0]["params"]
    rows = grad.view(len(grad), -1).any(1).nonzero().T
    values = grad[rows[0]].to(table.dtype)
    table.grad = torch.sparse_coo_tensor(rows, values, grad.shape, check_invariants=False)
    optimizer.step()
    return table.detach()


def some_rows(*shape):
    return torch.randn(shape) * (torch.rand(shape[0]) < 0.3).view(-1, *[1] * (len(shape) - 1))


@pytest.mark.parametrize("shape", [(20,), (20, 5)])
def test_row_adam_on_idle_rows_is_its_dense_formula(route, shape):
    expected = torch.randn(shape).double().view(20, -1)
    optimizer = RowAdam(
        [nn.Parameter(expected.float().view(shape))], 0.1, beta2=0.9, weight_decay=2
    )
    second = torch.zeros(20, 1).double()
    for number in range(1, 31):
        grad = some_rows(*shape) if number < 30 else torch.randn(shape)
        table, grad = step(optimizer, grad), grad.view(20, -1)
        second = 0.9 * second + 0.1 * grad.square().mean(1, keepdim=True)
        expected = 0.8 * expected - 0.1 * grad / ((second / (1 - 0.9**number)).sqrt() + 1e-8)
    assert_near(table.view(20, -1), expected)


def test_on_a_dense_vector_row_adam_is_adam_without_momentum():
    ours, theirs = (nn.Parameter(torch.ones(9)) for _ in range(2))
    optimizers = RowAdam([ours], 0.1), torch.optim.Adam([theirs], 0.1, betas=(0.0, 0.999))
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(9)
        for optimizer in optimizers:
            optimizer.step()
    assert_near(ours, theirs)


def test_short_marks_of_weight_decay_wrap_around(route):
    optimizer = RowAdam([table := nn.Parameter(torch.ones(2, 1))], 0.5, eps=1.0, weight_decay=1.9)
    for number in range(100):  # 3 nats a step, and the marks hold 256
        table.data.fill_(1)
        step(optimizer, torch.tensor([[1e-20], [1e-20 * (number % 2)]]))
        assert table[:, 0].tolist() == pytest.approx([0.05, 0.05**2 if number % 2 else 1], 1e-4)


@each_optimizer
def test_rounding_picks_a_neighbour_without_bias(route, kind):
    start, grad = torch.randn(200, 100).bfloat16(), torch.randn(200, 100).bfloat16()
    rounded, exact = (
        step(
            kind([nn.Parameter(start.to(dtype, copy=True))], 0.003, stochastic_rounding=True), grad
        )
        for dtype in (torch.bfloat16, torch.float32)
    )
    lower = (exact.view(torch.int32) & -0x10000).view(torch.float32)
    upper = (lower.view(torch.int32) + 0x10000).view(torch.float32)
    is_up, chance = rounded == upper, (exact - lower) / (upper - lower)
    assert (is_up | (rounded == lower)).all()
    for low in (0, 0.25, 0.5, 0.75):
        chosen = (low <= chance) & (chance < low + 0.25)
        assert abs(is_up[chosen].float().mean() - chance[chosen].mean()) < 0.03


def test_steps_far_below_the_spacing_add_up_independently(route):
    optimizer = RowAdam([nn.Parameter(torch.full((100, 100), 1.5).bfloat16())], 2**-7 / 16)
    for _ in range(160):
        table = step(optimizer, torch.ones(100, 100))
    falls = (1.5 - table.float()) * 2**7  # binomial, of 160 trials at 1/16
    assert falls.mean() == pytest.approx(10, abs=0.15)
    assert falls.var() == pytest.approx(150 / 16, rel=0.08)
    assert max(falls.mean(0).var(), falls.mean(1).var()) < 1.5 * 150 / 16 / 100


@each_optimizer
def test_the_kernel_rounds_as_the_definition_does(kind):
    start, grads = torch.randn(50, 37).bfloat16(), torch.randn(3, 50, 37).bfloat16()
    grads[2, 7, 3] = torch.nan
    sparse, dense = (
        kind([nn.Parameter(start.clone())], 0.01, stochastic_rounding=True) for _ in "ab"
    )
    (table,) = dense.param_groups[0]["params"]
    for grad in grads:
        ours, table.grad = step(sparse, grad), grad
        dense.step()
    assert ours[7, 3].isnan()
    assert (ours.nan_to_num() != table.nan_to_num()).float().mean() < 0.003  # float32's last bit


@each_optimizer
@pytest.mark.parametrize("pickles", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(kind, pickles):
    options = {"lr": 0.01, "weight_decay": 0.1, "stochastic_rounding": True}
    first = kind([table := nn.Parameter(torch.randn(20, 8).bfloat16())], **options)
    for _ in range(4):
        step(first, some_rows(20, 8))
    second = pickle.loads(pickle.dumps(first))
    if not pickles:
        second = kind([nn.Parameter(table.detach().clone())], **options)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
    for _ in range(4):
        assert step(first, grad := some_rows(20, 8)).equal(step(second, grad))
    assert "low_bits" not in second.state_dict()["state"][0]


@pytest.mark.parametrize("kind", [RowAdagrad, RowAdam])
def test_a_loaded_state_leaves_its_mapped_file_free(kind, tmp_path):
    step(optimizer := kind([nn.Parameter(torch.ones(9, 2))]), torch.ones(9, 2))
    torch.save(before := copy.deepcopy(optimizer.state_dict()), path := tmp_path / "state.pt")
    optimizer.load_state_dict(torch.load(path, mmap=True))
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])


def test_a_state_with_low_bits_loads_with_either_rounding():
    table = nn.Parameter(torch.randn(20, 8).bfloat16())
    step(first := AdamW([table]), some_rows(20, 8))
    for stochastic in (False, True):
        second = AdamW([table], stochastic_rounding=stochastic)
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        step(second, some_rows(20, 8))
        assert ("low_bits" in second.state[table]) != stochastic


@pytest.mark.parametrize(
    ("shape", "decay", "size"), [((9, 64), 0, 8), ((9, 64), 0.1, 12), ((9,), 0, 10)]
)
def test_the_bytes_of_state_a_row(shape, decay, size):
    table = nn.Parameter(torch.ones(shape).bfloat16())
    step(optimizer := RowAdam([table], weight_decay=decay), torch.ones(shape))
    assert sum(each.nbytes for each in optimizer.state[table].values() if each.dim()) == 9 * size


@pytest.mark.parametrize("other", [AdamW, RowAdagrad])
def test_row_adam_and_other_kinds_refuse_each_others_state(other):
    ours, theirs = (kind([nn.Parameter(torch.ones(3, 2))]) for kind in (RowAdam, other))
    for saving, loading in ((ours, theirs), (theirs, ours)):
        with pytest.raises(ValueError, match="another kind of optimizer"):
            loading.load_state_dict(saving.state_dict())
