"""`sampled_loss` on each back end against the formulas in float64."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import SAMPLED_LOSSES, assert_near, batch_losses

from fewmax import Candidates, Head, losses, optim, samplers
from fewmax.functional import sampled_loss

each_loss = pytest.mark.parametrize("loss", SAMPLED_LOSSES, ids=repr)
each_sharing = pytest.mark.parametrize("per_example", [False, True])


def problem(n=9, d=5, classes=12, k=6, dtype=torch.float32, **sampler_options):
    tensors = [torch.randn(shape).to(dtype) for shape in [(n, d), (classes, d), (classes,)]]
    target = torch.randint(classes, (n,))
    sampler = samplers.Unigram(torch.rand(classes) ** 3 + 0.01, k, **sampler_options)
    return *(tensor.requires_grad_() for tensor in tensors), target, sampler(target)


def assert_matches(loss, hidden, weight, bias, target, candidates, tolerance=2e-5, **options):
    log_z = options.get("log_z")
    actual = sampled_loss(
        hidden, weight, target, candidates, loss=loss, bias=bias, reduction="none", **options
    )
    expected = batch_losses(loss, hidden, weight, bias, target, candidates, log_z)
    assert_near(actual, expected, tolerance)
    inputs = [tensor for tensor in (hidden, weight, bias, log_z) if tensor is not None]
    upstream = torch.randn(len(target))
    grads = torch.autograd.grad(actual, inputs, upstream.to(actual.dtype))
    expected_grads = torch.autograd.grad(expected, inputs, upstream.double())
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert_near(grad, expected_grad, tolerance)
    assert grads[1].is_sparse == options.get("sparse", False)


def handmade(ids, count=1):
    ids = torch.tensor(ids, dtype=torch.long)
    return Candidates(ids, torch.zeros(ids.shape), torch.zeros(count))


@each_loss
@each_sharing
@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize("sparse", [False, True])
def test_loss_and_gradients(loss, per_example, draw, sparse, backend):
    hidden, weight, bias, target, _ = problem(n=21, d=37, classes=50)
    target[[2, 20]] = -100
    candidates = samplers.LogUniform(50, 19, draw=draw, per_example=per_example)(target)
    assert_matches(loss, hidden, weight, bias, target, candidates, sparse=sparse, backend=backend)


@each_loss
@each_sharing
def test_the_gradients_of_a_scaled_mean(loss, per_example, backend):
    """Kernels take a short cut where every example has the same upstream gradient."""
    *inputs, target, candidates = problem(per_example=per_example)
    hidden, weight, bias = inputs
    mean = sampled_loss(hidden, weight, target, candidates, loss=loss, bias=bias, backend=backend)
    expected = batch_losses(loss, *inputs, target, candidates).mean()
    for pair in zip(
        *(torch.autograd.grad(3 * each, inputs) for each in (mean, expected)), strict=True
    ):
        assert_near(*pair)


@given(
    seed=st.integers(0, 2**31),
    sizes=st.tuples(st.integers(1, 35), st.integers(1, 70), st.integers(1, 90), st.integers(1, 80)),
    loss=st.sampled_from(SAMPLED_LOSSES),
    draw=st.sampled_from(["stratified", "independent"]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_kernels_serve_any_shape(seed, sizes, loss, draw, switches):
    torch.manual_seed(seed)
    per_example, sparse, has_bias = switches
    hidden, weight, bias, *rest = problem(*sizes, draw=draw, per_example=per_example)
    bias = bias if has_bias else None
    assert_matches(loss, hidden, weight, bias, *rest, sparse=sparse, backend="numba")


@each_sharing
def test_log_z_gets_its_gradient(per_example, backend):
    log_z = torch.randn(9, requires_grad=True)
    assert_matches(
        losses.NCE("context"), *problem(per_example=per_example), log_z=log_z, backend=backend
    )


@each_loss
@each_sharing
def test_gradcheck(loss, per_example):
    *inputs, target, candidates = problem(4, 3, 6, 3, torch.float64, per_example=per_example)
    assert torch.autograd.gradcheck(
        lambda h, w, b: sampled_loss(h, w, target, candidates, loss=loss, bias=b), inputs
    )


@pytest.mark.parametrize("loss", [losses.Softmax(), losses.FullLogistic()], ids=repr)
def test_gradcheck_of_exhaustive_losses(loss):
    scores, target = torch.randn(4, 6).double().requires_grad_(), torch.randint(6, (4,))
    assert torch.autograd.gradcheck(lambda s: loss(s, target), [scores])


@each_loss
@each_sharing
def test_scores_of_ten_thousand(loss, per_example, backend):
    hidden, weight, _, *rest = problem(per_example=per_example)
    bias = torch.linspace(-1e4, 1e4, 12)[torch.randperm(12)].requires_grad_()
    assert_matches(loss, hidden, weight, bias, *rest, backend=backend)


@each_loss
@each_sharing
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes(loss, per_example, sparse, dtype):
    inputs = problem(dtype=dtype, per_example=per_example)
    assert_matches(loss, *inputs, tolerance=max(1e-12, 2 * torch.finfo(dtype).eps), sparse=sparse)


@each_sharing
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(per_example, dtype, backend):
    hidden, *rest = problem(per_example=per_example)
    hidden = hidden.detach().to(dtype).requires_grad_()
    tolerance = 2 * torch.finfo(dtype).eps
    with torch.autocast("cpu", dtype):
        assert_matches(losses.NCE(), hidden, *rest, tolerance, sparse=True, backend=backend)


@each_sharing
def test_non_contiguous_input(per_example, backend):
    hidden, weight, bias, target, drawn = problem(per_example=per_example)
    drawn = dataclasses.replace(
        drawn, removed=torch.rand(len(drawn.replaces), drawn.ids.shape[-1]) < 0.2
    )

    def strided(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    candidates = Candidates(*map(strided, vars(drawn).values()))
    inputs = map(strided, (hidden, weight, bias, target))
    assert_matches(losses.SampledSoftmax(), *inputs, candidates, backend=backend)


@each_loss
@pytest.mark.parametrize("row", [0, 1], ids=["target", "candidate"])
def test_nan_is_never_hidden(loss, row, backend):
    weight = torch.randn(40, 4)
    weight[row] = math.nan
    candidates = handmade(list(range(1, 40)))
    value = sampled_loss(
        torch.randn(1, 4), weight, torch.tensor([0]), candidates, loss=loss, backend=backend
    )
    assert value.isnan()


@pytest.mark.parametrize(("ids", "target"), [([3, 3, 3], 3), ([7, 5, 7, 8], 7)])
@pytest.mark.parametrize(
    "loss", [losses.SampledSoftmax(remove_hits=True), losses.SampledLogistic()], ids=repr
)
def test_every_copy_of_a_hit_is_removed(ids, target, loss, backend):
    hidden, weight = torch.randn(1, 4).requires_grad_(), torch.randn(10, 4).requires_grad_()
    results = []
    for drawn in (ids, [w for w in ids if w != target]):
        value = sampled_loss(
            hidden, weight, torch.tensor([target]), handmade(drawn), loss=loss, backend=backend
        )
        results.append((value, *torch.autograd.grad(value, [hidden, weight])))
    torch.testing.assert_close(*results)


@each_loss
@each_sharing
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("n", [0, 3], ids=["empty", "all-ignored"])
def test_no_examples_give_zero(loss, per_example, sparse, n, backend):
    *inputs, target, candidates = problem(n, per_example=per_example)
    hidden, weight, bias = inputs
    options = {"loss": loss, "bias": bias, "sparse": sparse, "backend": backend}
    value = sampled_loss(hidden, weight, torch.full_like(target, -100), candidates, **options)
    assert value == 0
    assert not any(grad.to_dense().any() for grad in torch.autograd.grad(value, inputs))


def test_reductions_over_a_padded_batch(backend):
    hidden, weight, _, target, _ = problem(n=6)
    target[4] = -1
    with torch.no_grad():
        hidden[4] = math.nan
    hidden, target = hidden.view(2, 3, -1), target.view(2, 3)
    candidates = samplers.Uniform(12, 4, per_example=True)(target)
    options = {"loss": losses.NCE(), "ignore_index": -1, "backend": backend}
    each, total, mean = (
        sampled_loss(hidden, weight, target, candidates, reduction=reduction, **options)
        for reduction in ("none", "sum", "mean")
    )
    assert each.shape == (2, 3)
    assert each[1, 1] == 0
    torch.testing.assert_close((total, mean), (each.sum(), each.sum() / 5))
    assert torch.autograd.grad(mean, weight)[0].isfinite().all()


def test_backward_can_run_twice(backend):
    *inputs, target, candidates = problem()
    value = sampled_loss(
        *inputs[:2], target, candidates, loss=losses.NCE(), bias=inputs[2], backend=backend
    )
    first = torch.autograd.grad(value, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(value, inputs), first)


@pytest.mark.parametrize("bad", [12, -1])
def test_ids_out_of_range_are_named(bad, backend):
    hidden, weight = torch.randn(1, 4), torch.randn(12, 4)
    options = {"loss": losses.SampledSoftmax(), "backend": backend}
    with pytest.raises(IndexError, match=f"target {bad} is out of range"):
        sampled_loss(hidden, weight, torch.tensor([bad]), handmade([1, 2]), **options)
    with pytest.raises(IndexError, match=f"candidate {bad} is out of range"):
        sampled_loss(hidden, weight, torch.tensor([0]), handmade([1, bad]), **options)
    stratified = Candidates(torch.arange(2), torch.zeros(2), torch.zeros(1), torch.tensor([bad]))
    with pytest.raises(IndexError, match=f"position {bad} is out of range"):
        sampled_loss(hidden, weight, torch.tensor([0]), stratified, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(2, 5)}, r"hidden has shape \(2, 5\)"),
        ({"target": torch.zeros(3).long()}, r"target has shape \(3,\)"),
        ({"target": torch.zeros(2)}, "target must hold integers"),
        ({"bias": torch.zeros(11)}, r"bias has shape \(11,\)"),
        ({"candidates": handmade([1], count=3)}, r"target_log_q has shape \(3,\)"),
        ({"candidates": handmade([[1]] * 3, count=2)}, r"ids has shape \(3, 1\)"),
        ({"loss": losses.Softmax()}, "must be a sampled loss"),
        ({"loss": losses.NCE("learned")}, "pass the current value"),
        ({"loss": losses.SampledSoftmax(), "log_z": 1.0}, "has no use for one"),
        ({"reduction": "avg"}, "reduction must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
        (
            {"backend": "triton", "hidden": torch.zeros(2, 4).double()},
            "'triton' does not support this",
        ),
        ({"target": torch.zeros(2, device="meta").long()}, "target is on meta"),
        ({"bias": torch.zeros(12, device="meta")}, "bias is on meta"),
        ({"backend": "numba", "weight": torch.zeros(12, 4).double()}, "not torch.float64"),
    ],
)
def test_mistakes_are_named(change, message):
    arguments = {
        "hidden": torch.zeros(2, 4),
        "weight": torch.zeros(12, 4),
        "target": torch.tensor([0, 1]),
        "candidates": handmade([1, 2], count=2),
        "loss": losses.NCE(),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        sampled_loss(**arguments | change)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_bfloat16_gradient_is_summed_in_float32(backend, sparse):
    sampler = samplers.Uniform(5, 1030, draw="independent", per_example=True)
    head = Head(4, 5, sampler=sampler, sparse=sparse, backend=backend).bfloat16()
    exact = Head(4, 5, sampler=sampler).double()
    exact.load_state_dict(head.state_dict())
    hidden, target = torch.rand(32, 4).bfloat16(), torch.zeros(32).long()
    drawn = sampler(target)
    for each in (head, exact):
        each(hidden.to(each.weight), target, candidates=drawn).backward()
    optim.clip_grad_norm_(head.parameters(), 1e9)  # which merges repeated rows
    for ours, theirs in zip(head.parameters(), exact.parameters(), strict=True):
        assert (ours.grad.to_dense() - theirs.grad).norm() < 0.01 * theirs.grad.norm()
