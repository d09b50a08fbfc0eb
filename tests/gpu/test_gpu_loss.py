"""The Triton loss against the formulas in float64."""

import contextlib
import dataclasses
import itertools
import math
import os

import pytest
import torch
from marks import slow_where
from reference import SAMPLED_LOSSES, assert_near, batch_losses, list_losses

from fewmax import Candidates, losses, samplers
from fewmax._kernels import backends
from fewmax._kernels.reference.backend import Backend
from fewmax.functional import sampled_loss, two_tower_loss

each_loss = pytest.mark.parametrize("loss", SAMPLED_LOSSES, ids=repr)
each_sharing = pytest.mark.parametrize("per_example", [False, True], ids=["shared", "own"])
FAMILIES = {"logistic": losses.NCE(), "softmax": losses.SampledSoftmax()}
each_family = pytest.mark.parametrize("loss", FAMILIES.values(), ids=FAMILIES)


def problem(n=4, d=5, classes=12, k=6, **sampler_options):
    hidden, weight, bias = torch.randn(n, d), torch.randn(classes, d) / d**0.5, torch.randn(classes)
    target = torch.randint(classes, (n,))
    sampler = samplers.Unigram(torch.rand(classes) ** 3 + 0.01, k, **sampler_options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewmax._kernels.gpu.backend.TritonBackend.draw", Backend.draw)
        return hidden, weight, bias, target, sampler(target)


def moved(candidates, device):
    return Candidates(
        *(None if part is None else part.to(device) for part in vars(candidates).values())
    )


def solve(device, loss, hidden, weight, bias, target, candidates, log_z=None, **options):
    """The loss, and the leaves that it was computed from."""
    leaves = [
        None if tensor is None else tensor.detach().to(device).requires_grad_()
        for tensor in (hidden, weight, bias, log_z)
    ]
    options = {"loss": loss, "bias": leaves[2], "log_z": leaves[3], "backend": "triton"} | options
    value = sampled_loss(*leaves[:2], target.to(device), moved(candidates, device), **options)
    return value, [leaf for leaf in leaves if leaf is not None]


def assert_matches(device, loss, *inputs, tolerance=2e-5, reduction="none", within=None, **options):
    hidden, weight, bias, target, candidates = inputs
    with within or contextlib.nullcontext():
        actual, leaves = solve(device, loss, *inputs, reduction=reduction, **options)
    exact = [
        None if tensor is None else tensor.double().requires_grad_()
        for tensor in (hidden, weight, bias, options.get("log_z"))
    ]
    expected = batch_losses(loss, *exact[:3], target, candidates, exact[3])
    if reduction != "none":
        expected = expected.sum() / (1 if reduction == "sum" else (target != -100).sum())
    assert actual.dtype == torch.float32
    assert_near(actual, expected, tolerance)
    upstream = torch.randn(expected.shape)
    grads = torch.autograd.grad(actual, leaves, upstream.to(device))
    exact = [tensor for tensor in exact if tensor is not None]
    expected_grads = torch.autograd.grad(expected, exact, upstream.double())
    for grad, expected_grad, leaf in zip(grads, expected_grads, leaves, strict=True):
        assert grad.dtype == leaf.dtype
        assert_near(grad, expected_grad, tolerance)
    assert grads[1].is_sparse == options.get("sparse", False)


@each_loss
@each_sharing
@pytest.mark.parametrize("draw", ["stratified", "independent"])
def test_loss_and_gradients(device, loss, per_example, draw):
    inputs = problem(4 if per_example else 70, 37, 50, 39, draw=draw, per_example=per_example)
    inputs[3][2] = -100
    assert_matches(device, loss, *inputs, sparse=draw == "stratified")


@pytest.mark.parametrize("seed", range(16))
def test_any_shape_and_option(device, seed):
    torch.manual_seed(seed)
    per_example, sparse, has_bias, stratified = (torch.rand(4) < 0.5).tolist()
    n, d, classes, k = (int(limit ** torch.rand(()) + 0.5) for limit in (200, 300, 200, 150))
    draw = "stratified" if stratified else "independent"
    n = n % 5 + 1 if per_example else n
    hidden, weight, bias, *rest = problem(n, d, classes, k, draw=draw, per_example=per_example)
    options = {"sparse": sparse, "reduction": ("none", "sum", "mean")[seed % 3]}
    bias, loss = bias if has_bias else None, SAMPLED_LOSSES[seed % len(SAMPLED_LOSSES)]
    assert_matches(device, loss, hidden, weight, bias, *rest, **options)


SIZES = {  # the sizes, and whether each example has its own draw
    "ones": ((1, 1, 1, 1), False),
    "ones-own": ((1, 1, 1, 1), True),
    "long-rows": ((3, 1100, 9, 3), False),
    "long-rows-own": ((2, 1100, 9, 3), True),
    "large-draw": ((3, 2, 9000, 8300), False),
    "many-tiles": ((300, 2, 400, 130), False),
}


@pytest.mark.parametrize(
    ("size", "family"),
    slow_where(
        itertools.product(SIZES, FAMILIES),
        lambda size, family: size == "many-tiles" or (size, family) == ("large-draw", "logistic"),
    ),
)
def test_sizes_of_one_and_past_a_block(device, size, family):
    loss, (sizes, per_example) = FAMILIES[family], SIZES[size]
    assert_matches(device, loss, *problem(*sizes, per_example=per_example), sparse=True)


@each_sharing
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_log_z_gets_its_gradient(device, per_example, reduction):
    inputs = problem(per_example=per_example)
    inputs[3][1] = -100
    assert_matches(
        device, losses.NCE("context"), *inputs, log_z=torch.randn(4), reduction=reduction
    )


@pytest.mark.parametrize(
    "loss", [losses.GBCE(), losses.SampledSoftmax(), losses.BlackOut()], ids=repr
)
def test_several_targets_without_synchronising(device, refusing_syncs, loss):
    hidden, weight, bias, *_ = problem(5)
    target = torch.randint(12, (5, 3))
    target[0, 0] = target[1] = target[2, 1:] = -100
    candidates = moved(samplers.Uniform(12, 6).to(device)(target.to(device)), "cpu")
    leaves = [tensor.to(device).requires_grad_() for tensor in (hidden, weight, bias)]
    given = (target.to(device), moved(candidates, device))
    with refusing_syncs():
        actual = sampled_loss(*leaves[:2], *given, loss=loss, bias=leaves[2], backend="triton")
        grads = torch.autograd.grad(actual, leaves)
    exact = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight, bias)]
    expected = list_losses(loss, *exact, target, candidates).sum() / 4
    assert_near(actual, expected)
    for pair in zip(grads, torch.autograd.grad(expected, exact), strict=True):
        assert_near(*pair)


def test_two_towers_without_synchronising(device, refusing_syncs):
    hidden, table, _, target, candidates = problem()
    ids, loss = torch.cat([target, candidates.ids]), losses.SampledSoftmax()
    given = (hidden.to(device), table[ids].to(device), target.to(device), moved(candidates, device))
    options = {"ids": ids.to(device), "cosine": False, "temperature": 2, "reduction": "none"}
    with refusing_syncs():
        actual = two_tower_loss(*given, loss=loss, backend="triton", **options)
    assert_near(actual, batch_losses(loss, hidden, table / 2, None, target, candidates))


@each_family
@each_sharing
def test_scores_of_ten_thousand(device, loss, per_example):
    hidden, weight, _, *rest = problem(per_example=per_example)
    bias = torch.linspace(-1e4, 1e4, 12)[torch.randperm(12)]
    assert_matches(device, loss, hidden, weight, bias, *rest)


@each_family
def test_a_confident_example_keeps_the_digits_of_its_tiny_loss(device, loss):
    loss = type(loss)()
    hidden, weight, target = (
        torch.ones(1, 1),
        torch.tensor([[20.0], [-20], [-21]]),
        torch.tensor([0]),
    )
    candidates = Candidates(torch.tensor([1, 2]), torch.zeros(2), torch.zeros(1))
    value, _ = solve(device, loss, hidden, weight, None, target, candidates)
    expected = math.exp(-40) + math.exp(-41)
    if isinstance(loss, losses.NCE):
        expected = 2 * math.exp(-20) + math.exp(-21)
    assert value.item() == pytest.approx(expected, rel=1e-5, abs=0)


@each_family
@each_sharing
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
def test_half_precision(device, loss, per_example, dtype, autocast):
    hidden, weight, bias, *rest = problem(d=16, per_example=per_example)
    if not autocast:
        hidden, weight, bias = (tensor.to(dtype) for tensor in (hidden, weight, bias))
    within = torch.autocast(device.type, dtype, enabled=autocast)
    options = {"tolerance": 2 * torch.finfo(dtype).eps, "sparse": True, "within": within}
    assert_matches(device, loss, hidden, weight, bias, *rest, **options)


def test_autocast_sets_the_type_of_the_products(device):
    """1 + 2⁻⁹ is 1 in bfloat16."""
    hidden, weight = torch.tensor([[1 + 2**-9]]), torch.tensor([[0.0], [64]])
    inputs = (torch.tensor([0]), Candidates(torch.tensor([1]), torch.zeros(1), torch.zeros(1)))
    for enabled, expected in [(False, 64.125), (True, 64)]:
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            value, _ = solve(device, losses.SampledSoftmax(), hidden, weight, None, *inputs)
        assert value.item() == pytest.approx(expected)


@each_sharing
def test_non_contiguous_input(device, per_example):
    *tensors, drawn = problem(per_example=per_example)
    drawn = dataclasses.replace(
        drawn, removed=torch.rand(len(drawn.replaces), drawn.ids.shape[-1]) < 0.2
    )
    expected = batch_losses(losses.SampledSoftmax(), *tensors, drawn)

    def strided(tensor):
        return torch.stack([tensor, tensor], -1).to(device)[..., 0]

    inputs = (*map(strided, tensors), Candidates(*map(strided, vars(drawn).values())))
    assert_near(solve(device, losses.SampledSoftmax(), *inputs, reduction="none")[0], expected)


@each_sharing
@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2)], ids=["hidden", "weight", "tables"])
def test_frozen_inputs_leave_the_others_gradients_alone(device, per_example, frozen):
    *tensors, target, candidates = inputs = problem(n=2, per_example=per_example)
    exact = [tensor.double().requires_grad_() for tensor in tensors]
    batch_losses(losses.NCE(), *exact, *inputs[3:]).mean().backward()
    leaves = [t.to(device).requires_grad_(i not in frozen) for i, t in enumerate(tensors)]
    options = {"loss": losses.NCE(), "bias": leaves[2], "sparse": True, "backend": "triton"}
    sampled_loss(*leaves[:2], target.to(device), moved(candidates, device), **options).backward()
    for index in {0, 1, 2} - set(frozen):
        assert_near(leaves[index].grad, exact[index].grad)


@each_family
@each_sharing
@pytest.mark.parametrize("row", [0, 1], ids=["target", "candidate"])
def test_nan_is_never_hidden(device, loss, per_example, row):
    weight, ids = (
        torch.randn(40, 4),
        torch.arange(1, 40)[None] if per_example else torch.arange(1, 40),
    )
    weight[row] = math.nan
    candidates = Candidates(ids, torch.zeros(ids.shape), torch.zeros(1))
    value, leaves = solve(
        device, loss, torch.randn(1, 4), weight, None, torch.tensor([0]), candidates
    )
    assert value.isnan()
    assert all(grad.isnan().any() for grad in torch.autograd.grad(value, leaves))


@each_family
@each_sharing
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_padding_leaks_nothing_and_names_no_row_of_its_own(device, loss, per_example, backend):
    hidden, weight, bias, target, candidates = problem(classes=500, k=3, per_example=per_example)
    target[1], hidden[1] = -100, math.nan
    inputs = (hidden, weight, bias, target, candidates)
    value, leaves = solve(device, loss, *inputs, sparse=True, backend=backend)
    grads = torch.autograd.grad(value, leaves)
    assert all(tensor.to_dense().isfinite().all() for tensor in (value, *grads))
    assert not grads[0][1].any()
    drawn = candidates.ids[target >= 0] if per_example else candidates.ids
    for grad in grads[1:]:
        assert set(grad._indices()[0].tolist()) == {*drawn.flatten().tolist(), *target.tolist()} - {
            -100
        }


@pytest.mark.parametrize(
    ("per_example", "n", "k", "padding"), [(0, 300, 20, 290), (1, 6, 20, 0), (1, 6, 20, 4)]
)
def test_spare_entries_are_spread_over_the_rows_in_use(device, per_example, n, k, padding):
    hidden, weight, bias, target, candidates = problem(n, 2, 500, k, per_example=per_example)
    candidates.ids.copy_(7 * torch.arange(1, k + 1))
    target[:], target[:padding] = 7, -100
    inputs = (hidden, weight, bias, target, candidates)
    assert_matches(device, losses.NCE(), *inputs, sparse=True)
    value, leaves = solve(device, losses.NCE(), *inputs, sparse=True)
    for grad in torch.autograd.grad(value, leaves[1:]):
        entries = grad._indices()[0].cpu()
        assert entries.unique().tolist() == list(range(7, 7 * k + 1, 7))
        assert entries[entries != 7].bincount().max() <= math.ceil(len(entries) / k)
        as_target = n if per_example else n - padding  # there, padding borrows the targets too
        assert (entries == 7).sum() <= math.ceil(len(entries) / k) + as_target


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(60, 3), (60,), (0, 3)], ids=str)
def test_a_gpu_merges_rows_without_coalesce(device, monkeypatch, dtype, shape):
    rows, values = 3 * torch.randint(9, shape[:1]), torch.randint(-3, 4, shape).to(dtype)
    grad = torch.sparse_coo_tensor(rows[None], values, (30, *shape[1:]), check_invariants=True)
    expected = grad.coalesce()
    monkeypatch.setattr(torch.Tensor, "coalesce", None)
    monkeypatch.setattr("fewmax._kernels.cpu.rows.distinct_rows", None)
    actual = [
        part.cpu()
        for part in backends.select(torch.empty(0, device=device)).distinct_rows(grad.to(device))
    ]
    torch.testing.assert_close(actual, [expected.indices()[0], expected.values()], rtol=0, atol=0)


@each_sharing
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("n", [0, 3], ids=["empty", "all-ignored"])
def test_no_examples_give_zero(device, per_example, sparse, n):
    *tensors, target, candidates = problem(n, per_example=per_example)
    inputs = (*tensors, torch.full_like(target, -100), candidates)
    value, leaves = solve(device, losses.SampledSoftmax(), *inputs, sparse=sparse)
    assert value == 0
    assert not any(grad.to_dense().any() for grad in torch.autograd.grad(value, leaves))


@each_sharing
@pytest.mark.parametrize("field", ["target", "replaces", "ids"])
@pytest.mark.parametrize("bad", [-1, 12, 2**40])
def test_a_bad_id_gives_nan_and_stays_inside_the_table(device, per_example, field, bad):
    """Reading row 2⁴⁰ would crash, and the rows next to the table would give a finite loss."""
    hidden, weight, _, target, candidates = problem(n=2, per_example=per_example)
    (target if field == "target" else getattr(candidates, field)).view(-1)[0] = bad
    table = torch.cat([weight[:1], weight, weight[:1]]).to(device)[1:-1]
    inputs = (losses.SampledSoftmax(), hidden, table, None, target, candidates)
    if field == "ids":
        inputs = (losses.SampledSoftmax(remove_hits=False), *inputs[1:])
    values, leaves = solve(device, *inputs, reduction="none", sparse=True)
    assert values.isnan().tolist() == [True, field == "ids" and not per_example]
    grad = torch.autograd.grad(values.sum(), leaves[1])[0]
    assert 0 <= grad._indices().min() <= grad._indices().max() < 12
    assert field == "ids" or grad._values().isfinite().all()


def test_a_class_can_be_the_ignored_index(device):
    *tensors, _, candidates = problem()
    target = torch.tensor([3, 0, 5, 0])
    expected = batch_losses(
        losses.NCE(), *tensors, target.masked_fill(target == 0, -100), candidates
    )
    value, _ = solve(device, losses.NCE(), *tensors, target, candidates, ignore_index=0)
    assert_near(value, expected.sum() / 2)


def test_backward_can_run_twice_but_gives_no_second_derivative(device):
    value, leaves = solve(device, losses.NCE(), *problem())
    first = torch.autograd.grad(value, leaves, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(value, leaves, retain_graph=True), first)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(value, leaves, create_graph=True)


@each_sharing
def test_a_table_past_two_billion_numbers(device, per_example, huge_table):
    """Only the rows that are used are ever written, so the rest take no memory on a CPU."""
    hidden, weight, _, target, small = problem(n=2, d=huge_table.shape[1], per_example=per_example)
    shift = len(huge_table) - len(weight)
    huge_table[shift:] = weight.to(device)
    candidates = Candidates(small.ids + shift, small.log_q, small.target_log_q, small.replaces)
    inputs = (hidden, huge_table, None, target + shift, candidates)
    value, leaves = solve(device, losses.NCE(), *inputs, sparse=True)
    exact = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    expected = batch_losses(losses.NCE(), *exact, None, target, small).mean()
    expected.backward()
    hidden_grad, weight_grad = torch.autograd.grad(value, leaves)
    rows, values = weight_grad._indices()[0].cpu() - shift, weight_grad._values().cpu()
    assert_near(value, expected)
    assert_near(hidden_grad, exact[0].grad)
    assert_near(torch.zeros_like(weight).index_add_(0, rows, values), exact[1].grad)


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="the interpreter is off")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_interpreter_takes_cpu_tensors_and_names_a_bad_target():
    *tensors, target, candidates = inputs = problem()
    assert_matches("cpu", losses.NCE(), *inputs)
    with pytest.raises(IndexError, match="target 12 is out of range"):
        solve("cpu", losses.NCE(), *tensors, torch.full_like(target, 12), candidates)


@pytest.mark.card
@each_loss
@each_sharing
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_problem_that_fills_the_card(device, loss, per_example, dtype):
    """Races show only where programs run at once. The definition runs here, in float64."""
    k = 257 if per_example else 8192
    inputs = problem(2049, 128, 100_000, k, per_example=per_example)
    inputs[3][::3] = inputs[4].ids.view(-1)[0]
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        actual, leaves = solve(device, loss, *inputs, reduction="sum", sparse=True)
    wide = [tensor.double() for tensor in inputs[:3]]
    expected, exact = solve(device, loss, *wide, *inputs[3:], reduction="sum", backend="torch")
    pairs = zip(
        torch.autograd.grad(actual, leaves), torch.autograd.grad(expected, exact), strict=True
    )
    for pair in [(actual, expected), *pairs]:
        assert_near(*pair, max(2e-5, 2 * torch.finfo(dtype).eps))


@each_family
@each_sharing
def test_removed_candidates(device, loss, per_example):
    *inputs, drawn = problem(5, 7, 50, 39, per_example=per_example)
    inputs[3][2], removed = -100, torch.rand(5, 39) < 0.4
    removed[0] = True
    assert_matches(device, loss, *inputs, dataclasses.replace(drawn, removed=removed))
