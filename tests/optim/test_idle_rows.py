"""The rule for idle rows, against PyTorch's dense optimizers in float64, over long random runs."""

import math

import pytest
import torch
from reference import assert_near
from sparse_models import each_optimizer, row_gradient
from torch import nn

import fewmax
from fewmax import samplers
from fewmax.optim import AdamW, RowAdagrad

ROWS, DIM = 12, 3
BETAS = [(0.9, 0.999), (0.9, 0.95), (0.9, 0.9), (0.5, 0.99), (0.98, 0.9999), (0.0, 0.9)]
SCHEDULES = [
    lambda share: 1.0,
    lambda share: (1 + math.cos(math.pi * share)) / 2,
    lambda share: min(10 * share, 1 - share),
    lambda share: 0.5 ** int(4 * share),
    lambda share: (1 + math.cos(math.pi * (3 * share % 1))) / 2,
]
TYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def pick(choices):
    return choices[torch.randint(len(choices), ())]


def random_run(steps, dtype, scale):
    """Gradients for rows that come up from always to hardly ever, in bursts and at mixed sizes."""
    chances = torch.logspace(0, -2.5, ROWS)
    present = torch.rand(steps, ROWS) < chances
    present[1:, ::2] |= present[:-1, ::2].clone()
    sizes = 10 ** -(3 * torch.rand(steps, ROWS, 1))
    values = (scale * sizes * (0.5 + torch.randn(steps, ROWS, DIM))).to(dtype)
    return [(mask.nonzero()[:, 0], each[mask]) for mask, each in zip(present, values, strict=True)]


def take_steps(optimizer, run, rate_at, dense=False):
    """Yields the float32 or float64 weights after each step."""
    (parameter,) = optimizer.param_groups[0]["params"]
    for step, (rows, values) in enumerate(run):
        grad = row_gradient(parameter, rows, values.to(parameter.dtype))
        parameter.grad = grad.to_dense() if dense else grad
        optimizer.param_groups[0]["lr"] = rate_at(step)
        optimizer.step()
        weights = parameter.detach().clone()
        if (low_bits := optimizer.state[parameter].get("low_bits")) is not None:
            weights = (weights.float().view(torch.int32) + low_bits).view(torch.float32)
        yield weights.double()


def random_case(seed):
    torch.manual_seed(seed)
    dtype = TYPES[seed % len(TYPES)]
    scale = 1.0 if dtype == torch.float16 else pick([1e-7, 1e-3, 1.0, 1e4])
    start = torch.randn(ROWS, DIM).to(dtype)
    return nn.Parameter(start.clone()), nn.Parameter(start.double()), random_run(500, dtype, scale)


@pytest.mark.parametrize("seed", range(12))
def test_adamw_ends_where_dense_adamw_does(seed):
    ours, theirs, run = random_case(seed)
    betas, schedule = BETAS[seed % len(BETAS)], SCHEDULES[seed % len(SCHEDULES)]
    # The last momentum is spent at a steady rate, and two steps with every row settle them all.
    nothing, everything = [(torch.arange(n), torch.zeros(n, DIM)) for n in (0, ROWS)]
    run += [nothing] * 300 + [everything] * 2
    rates = [1e-3 * schedule(step / 600) for step in range(500)]
    rates += rates[-1:] * 302
    settings = {"betas": betas, "weight_decay": pick([0, 0.1, 2])}
    *_, found = take_steps(AdamW([ours], **settings), run, rates.__getitem__)
    dense = torch.optim.AdamW([theirs], **settings)
    path = torch.stack(list(take_steps(dense, run, rates.__getitem__, dense=True)))
    # Momentum is spent at the rate of the update that spends it, which a schedule makes inexact.
    tolerance = 1e-4 if betas[0] == 0 else 0.03 if schedule is SCHEDULES[0] else 0.15
    assert (found - path[-1]).norm() <= tolerance * path.diff(dim=0).abs().sum(0).norm()


@pytest.mark.parametrize("seed", range(12))
def test_no_update_is_longer_than_dense_adams_bound_for_its_gap(seed):
    ours, _, run = random_case(seed)
    beta1, beta2 = betas = BETAS[seed // 2]
    one_step = max(1, (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2)))
    horizon = 1 / (1 - beta1 / math.sqrt(beta2))
    rates = [0.01 * SCHEDULES[seed % len(SCHEDULES)](step / 500) for step in range(500)]
    optimizer = AdamW([ours], betas=betas, weight_decay=0)
    before, gaps = ours.detach().double().clone(), torch.zeros(ROWS)
    for (rows, _), rate, after in zip(
        run, rates, take_steps(optimizer, run, rates.__getitem__), strict=True
    ):
        gaps += 1
        bounds = torch.zeros(ROWS)
        bounds[rows] = rate * one_step * gaps[rows].clamp(max=2 * horizon) + 1e-6
        assert ((after - before).abs().amax(1) <= bounds).all()
        before, gaps[rows] = after, 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("betas", [*BETAS, (0.9, 0.5), (0.9, 0.0), (0.0, 0.0)])
@pytest.mark.parametrize("eps", [1e-8, 0])
def test_a_small_gradient_after_a_long_gap_takes_a_small_step(dtype, betas, eps):
    """Where β₂ < β₁², dense Adam has no bound of its own."""
    parameter = nn.Parameter(torch.zeros(1, dtype=dtype))
    optimizer = AdamW([parameter], 1e-3, betas, eps, weight_decay=0)
    for grad, idle_steps in [(1.0, 0), (1.0, 20_000), (1e-6, 0)]:
        parameter.grad = row_gradient(parameter, [0], torch.tensor([grad], dtype=dtype))
        optimizer.step()
        optimizer.state[parameter]["step"] += idle_steps
    one_gradient = 2 * (1 - betas[1]) ** -0.5
    assert -1e-3 * (22 + 4 / (1 - betas[0]) + one_gradient) < parameter.item() < -1e-3


@pytest.mark.parametrize("seed", range(8))
def test_row_adagrad_is_dense_adagrad_with_decoupled_decay(seed):
    ours, theirs, run = random_case(seed)
    rates = [0.01 * SCHEDULES[seed % len(SCHEDULES)](step / 500) for step in range(500)]
    optimizer = RowAdagrad([ours], weight_decay=(weight_decay := pick([0.01, 0.5])))
    expected, sums = theirs.detach(), 0
    for (rows, values), rate, found in zip(
        run, rates, take_steps(optimizer, run, rates.__getitem__), strict=True
    ):
        grad = row_gradient(theirs, rows, values.double()).to_dense()
        sums = sums + grad.square().mean(1, keepdim=True)
        expected = (1 - rate * weight_decay) * expected - rate * grad / (sums.sqrt() + 1e-10)
        assert_near(found[rows], expected[rows], 5e-5)


@each_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_16_bit_bias_follows_steps_far_below_its_spacing(optimizer_type, dtype, sparse):
    half = nn.Parameter(torch.full((2,), -12.0, dtype=dtype))
    full = nn.Parameter(half.detach().float())
    for parameter in (half, full):
        optimizer = optimizer_type([parameter], 1e-3 if optimizer_type is AdamW else 0.02)
        grad = row_gradient(parameter, [1], torch.tensor([2**-13], dtype=parameter.dtype))
        parameter.grad = grad if sparse else grad.to_dense()
        for _ in range(400):
            optimizer.step()
    assert full[1] < -12.3
    assert torch.equal(half, full.to(dtype))


@each_optimizer
def test_a_vectors_idle_entries_decay_in_turn_and_only_once(optimizer_type, monkeypatch):
    monkeypatch.setattr("fewmax.optim.base.DECAY_BLOCK", 2)
    bias = nn.Parameter(torch.ones(5))
    optimizer = optimizer_type([bias], 0.1, weight_decay=0.1)
    for step in range(1, 51):
        rows = [3] if step == 50 else []
        bias.grad = row_gradient(bias, rows, torch.zeros(len(rows)))
        optimizer.step()
    assert bias.tolist() == pytest.approx([0.99**n for n in (48, 48, 16, 50, 32)])


@pytest.mark.slow
def test_a_long_run_with_rare_classes_learns_what_dense_adamw_does():
    classes, steps = 600, 3000
    frequencies = 1 / torch.arange(1, classes + 1) ** 1.2
    contexts = torch.multinomial(frequencies, steps * 8 + 4000, True)
    others = torch.multinomial(frequencies, len(contexts), True)
    targets = torch.where(torch.rand(len(contexts)) < 0.7, (7 * contexts + 1) % classes, others)

    def final_loss(kind, sparse):
        torch.manual_seed(1)
        embedding = nn.Embedding(classes, 8, sparse=sparse)
        head = fewmax.Head(8, classes, sampler=samplers.Unigram(frequencies, 8), sparse=sparse)
        optimizer = kind([embedding.weight, *head.parameters()], 0.02, (0.9, 0.95), 1e-8, 0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for context, target in list(zip(contexts.split(8), targets.split(8), strict=True))[:steps]:
            head(embedding(context), target).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return head.nll(embedding(contexts[-4000:]), targets[-4000:], reduction="mean").item()

    dense = final_loss(torch.optim.AdamW, sparse=False)
    assert dense < 0.6 * math.log(classes)
    assert final_loss(AdamW, sparse=True) == pytest.approx(dense, abs=math.log(1.02))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the kernel, and the definition
def test_a_rare_rows_momentum_is_spent_once(dtype):
    lazy, dense = (torch.zeros(2, 3, dtype=dtype, requires_grad=True) for _ in range(2))
    options = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0}
    optimizers = AdamW([lazy], **options), torch.optim.AdamW([dense], **options)
    for step in range(1, 400):
        dense.grad = torch.ones_like(dense)
        dense.grad[1] = step in (200, 260, 320)
        lazy.grad = dense.grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(lazy, dense, rtol=1e-3, atol=0)
