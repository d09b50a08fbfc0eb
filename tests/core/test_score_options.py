"""Scale, softcap, cosine, margins, label smoothing and soft targets, against float64."""

import dataclasses
import math
import pickle

import pytest
import torch
from reference import SAMPLED_LOSSES, assert_near
from reference_scores import OPTIONS, all_scores, check_against_formula, names
from torch import nn
from torch.nn import functional as F

from fewmax import Head, TwoTowerHead, functional, losses, samplers
from fewmax._core.loss import sampled
from fewmax._core.loss.call import make_call
from fewmax._core.loss.full import full_loss

V, D, N = 11, 5, 6
SMOOTHED = [
    each
    for each in SAMPLED_LOSSES
    if isinstance(each, losses.SampledSoftmax | losses.NCE | losses.NegativeSampling)
]


def whole_head(loss=None, **options):
    head = Head(D, V, loss=loss, sampler=samplers.Uniform(V, V), **options)
    nn.init.normal_(head.bias)
    return head


def assert_same_with_gradients(found, expected, leaves):
    assert_near(found, expected)
    grads = [torch.autograd.grad(each, leaves, retain_graph=True) for each in (found, expected)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=names)
def test_every_loss_follows_the_formula(backend, options, per_example):
    for index, loss in enumerate(SMOOTHED if "label_smoothing" in options else SAMPLED_LOSSES):
        check_against_formula(loss, options, per_example, backend, sparse=index % 2 == 0)


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
@pytest.mark.parametrize("options", OPTIONS, ids=names)
def test_with_every_class_the_loss_is_cross_entropy(loss, options):
    head, hidden = whole_head(loss, **options), torch.randn(N, D, requires_grad=True)
    leaves, smoothing = [hidden, head.weight, head.bias], options.get("label_smoothing", 0.0)
    target, weights = torch.randint(V, (N, 3)), torch.rand(N, 3)
    each = [
        F.cross_entropy(
            all_scores(*leaves, ids, **options), ids, label_smoothing=smoothing, reduction="none"
        )
        for ids in target.T
    ]
    assert_same_with_gradients(head(hidden, target[:, 0]), each[0].mean(), leaves)
    expected = (torch.stack(each, 1) * weights / weights.sum(1, keepdim=True)).sum(1).mean()
    assert_same_with_gradients(head(hidden, target, target_weights=weights), expected, leaves)


@pytest.mark.parametrize("options", OPTIONS, ids=names)
def test_exact_methods_have_the_score_options_and_no_margin(options):
    head, hidden = whole_head(**options), torch.randn(N, D, requires_grad=True)
    leaves, target = [hidden, head.weight, head.bias], torch.randint(V, (N,))
    scores = all_scores(*leaves, **options)
    assert_near(head.log_prob(hidden), scores.log_softmax(1))
    assert_near(head.score(hidden, target), scores[range(N), target])
    assert_near(head.topk(hidden, 3)[0], scores.log_softmax(1).topk(3).values)
    nll = head.nll(hidden, target, reduction="mean")
    assert_same_with_gradients(nll, F.cross_entropy(scores, target), leaves)


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
def test_a_bias_can_be_scaled_and_capped_too(loss):
    head, hidden = whole_head(loss, scale=0.5, softcap=2), torch.randn(N, D, requires_grad=True)
    leaves, target = [hidden, head.weight, head.bias], torch.arange(N)
    expected = F.cross_entropy(2 * (all_scores(*leaves) / 4).tanh(), target)
    scores = head.scores_view()  # as a patched Hugging Face model sets it
    scores.table.transform = dataclasses.replace(scores.table.transform, inner_bias=True)
    call = make_call(scores, hidden, target)
    if isinstance(loss, losses.Softmax):
        found = full_loss(scores, call, loss)
    else:
        found = sampled.sampled_loss(scores, call, head.sampler(target), loss)
    assert_same_with_gradients(found, expected, leaves)


@pytest.mark.parametrize("per_example", [False, True])
def test_zero_and_parallel_vectors_stay_finite(backend, per_example):
    sampler = samplers.Uniform(V, V, per_example=per_example)
    head = Head(D, V, sampler=sampler, cosine=True, scale=30, angular_margin=0.5, backend=backend)
    head.weight.data[0] = 0
    hidden = torch.stack([torch.zeros(D), head.weight[1], -head.weight[2], head.weight[3]])
    hidden = hidden.detach().requires_grad_()
    for value in (head(hidden, torch.tensor([4, 1, 2, 0])), head.log_partition(hidden).sum()):
        for grad in torch.autograd.grad(value, [hidden, head.weight]):
            assert grad.abs().max() < 1000


def test_an_angular_margin_has_no_jump_and_always_favours_a_smaller_angle(backend):
    angles = torch.linspace(0.01, math.pi, 500)
    hidden = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    target, weight = torch.zeros(500).long(), torch.eye(3)[[0, 2]]
    options = {"cosine": True, "scale": 1, "angular_margin": 0.5, "reduction": "none"}
    options["backend"] = backend
    drawn = samplers.Uniform(2, 2)(target)
    values = functional.sampled_loss(
        hidden, weight, target, drawn, loss=losses.SampledSoftmax(), **options
    )
    assert 0 <= values.diff().min() <= values.diff().max() < 0.01


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
def test_smoothing_gives_an_excluded_class_nothing(loss):
    head, hidden, target = whole_head(loss, label_smoothing=0.3), torch.randn(N, D), torch.arange(N)
    log_p = all_scores(hidden, head.weight, head.bias)[:, :-2].log_softmax(1)
    expected = 0.7 * F.nll_loss(log_p, target) - 0.3 / V * log_p.sum(1).mean()
    found = head(hidden, target, exclude=torch.tensor([[V - 2, V - 1]]))
    assert_same_with_gradients(found, expected, [head.weight, head.bias])


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
def test_smoothing_spreads_over_the_live_classes(loss):
    head, hidden, target = whole_head(loss, label_smoothing=0.3), torch.randn(N, D), torch.arange(N)
    head.retire_(torch.tensor([V - 2, V - 1]))
    scores = all_scores(hidden, head.weight, head.bias)[:, :-2]
    assert_near(head(hidden, target), F.cross_entropy(scores, target, label_smoothing=0.3))


def test_the_fused_full_softmax_takes_the_options(monkeypatch):
    monkeypatch.setattr("fewmax._kernels.cpu.backend.MIN_SOFTMAX_SCORES", 0)
    monkeypatch.delattr("fewmax._core.tables.Table.all_scores")
    head, target = whole_head(losses.Softmax(), **OPTIONS[-1]), torch.randint(V, (20,))
    leaves = [torch.randn(20, D, requires_grad=True), head.weight, head.bias]
    scores = all_scores(*leaves, target, **OPTIONS[-1])
    expected = F.cross_entropy(scores, target, label_smoothing=0.1)
    assert_same_with_gradients(head(leaves[0], target), expected, leaves)


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("count", [0, 3])
def test_a_batch_without_targets_has_no_loss(backend, per_example, count):
    sampler = samplers.Uniform(V, 4, per_example=per_example, draw="independent")
    head = Head(D, V, sampler=sampler, backend=backend, **OPTIONS[-1])
    hidden, target = torch.full((count, D), torch.nan), torch.full((count, 2), -100)
    for value in (head(hidden, target[:, 0]), head(hidden, target, target_weights=target.float())):
        assert value == 0
        assert not any(grad.any() for grad in torch.autograd.grad(value, [head.weight, head.bias]))


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
@pytest.mark.parametrize("width", [1, 4])
def test_soft_targets_are_cross_entropy_with_probabilities(loss, width):
    head, hidden = whole_head(loss, reduction="none"), torch.randn(2, 3, D, requires_grad=True)
    weights, target = torch.rand(2, 3, V).bfloat16().topk(width)
    truth = torch.zeros(2, 3, V).double().scatter(2, target, weights.double())
    weights[0, 0], truth[0, 0] = 0, 0
    target[1, 1, 0], weights[1, 1, 0] = -100, torch.nan
    truth[1, 1, truth[1, 1].argmax()] = 0
    scores = all_scores(hidden.view(-1, D), head.weight, head.bias)
    truth = F.normalize(truth.view(-1, V), p=1)
    expected = F.cross_entropy(scores, truth, reduction="none")
    found = head(hidden, target, target_weights=weights)
    assert_near(found, expected.view(2, 3))
    assert_same_with_gradients(found.sum(), expected.sum(), [hidden, head.weight])


def test_two_towers_take_soft_targets_and_smoothing():
    tower, hidden = nn.Embedding(V, D), torch.randn(N, D)
    head = TwoTowerHead(D, V, tower, sampler=samplers.Uniform(V, V), label_smoothing=0.1)
    truth, every = torch.rand(N, V).softmax(1), torch.arange(V).expand(N, V)
    scores = all_scores(hidden, tower.weight, None, cosine=True, scale=10)
    expected = F.cross_entropy(scores, truth.double(), label_smoothing=0.1)
    assert_near(head(hidden, every, target_weights=truth), expected)
    assert_near(head.to_head()(hidden, every, target_weights=truth), expected)
    options = {"loss": head.loss, "ids": every[0], "target_weights": truth}
    found = functional.two_tower_loss(hidden, tower.weight, every, head.sampler(every), **options)
    assert_near(found, F.cross_entropy(scores, truth.double()))


def test_tied_heads_take_the_options_and_a_schedule_may_change_them():
    linear, hidden, target = nn.Linear(D, V), torch.randn(N, D), torch.arange(N)
    head = pickle.loads(pickle.dumps(Head.from_linear(linear, cosine=True, scale=4)))
    head.margin = 0.2
    scores = all_scores(
        hidden, linear.weight, linear.bias, target, cosine=True, scale=4, margin=0.2
    )
    assert_near(head(hidden, target), F.cross_entropy(scores, target))
    assert "scale=4.0, cosine=True, margin=0.2" in repr(head)
    head.scale = -1
    with pytest.raises(ValueError, match="scale must be"):
        head(hidden, target)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": 0}, "scale must be a finite number above 0"),
        ({"scale": torch.ones(())}, "scale must be a number"),
        ({"softcap": math.nan}, "softcap must be"),
        ({"margin": -0.1}, "margin must be"),
        ({"angular_margin": 0.5}, "pass cosine=True"),
        ({"angular_margin": 28.6, "cosine": True}, "radians"),
        ({"label_smoothing": 1.1}, "from 0 to 1"),
        ({"label_smoothing": 0.1, "loss": losses.GBCE()}, "no distribution"),
        ({"label_smoothing": 0.1, "loss": losses.BlackOut()}, "Use one of SampledSoftmax"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Head(D, V, **options)


@pytest.mark.parametrize(
    ("options", "shape", "weights", "message"),
    [
        ({}, (N,), torch.ones(N), "pass weights="),
        ({}, (N, 2), torch.ones(N, 3), "one for each target"),
        ({}, (N, 2), -torch.ones(N, 2), "not their logs"),
        ({"loss": losses.Softmax()}, (N, 2), torch.full((N, 2), math.nan), "finite"),
        ({"loss": losses.FullLogistic()}, (N, 2), torch.ones(N, 2), "every target is true"),
        ({"loss": losses.GBCE(), "margin": 0.1}, (N, 2), None, "sets one target apart"),
    ],
)
def test_bad_lists_of_targets_are_refused(options, shape, weights, message):
    with pytest.raises(ValueError, match=message):
        Head(D, V, **options)(torch.ones(N, D), torch.ones(shape).long(), target_weights=weights)
