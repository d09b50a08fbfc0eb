"""`exclude=` and `weights=`, against the float64 formulas on the candidates that are left."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import SAMPLED_LOSSES, assert_near, batch_losses, excluded_by
from torch.nn import functional as F

import fewmax
from fewmax import losses, samplers
from fewmax._core.exact import blockwise
from fewmax.functional import sampled_loss

N, D, V = 7, 5, 12


def problem(**options):
    leaves = [torch.randn(shape).requires_grad_() for shape in [(N, D), (V, D), (V,)]]
    target, exclude = torch.randint(V, (N,)), torch.randint(V, (N, 4))
    target[2], exclude[0], exclude[1, 0], exclude[3, 1:] = -100, -100, target[1], -100
    return leaves, target, exclude, samplers.Unigram(torch.rand(V) + 0.1, 9, **options)(target)


@pytest.mark.parametrize("loss", SAMPLED_LOSSES, ids=repr)
@pytest.mark.parametrize(
    ("draw", "per_example"), [("stratified", False), ("independent", True), ("independent", False)]
)
def test_excluded_classes_are_no_rivals(backend, loss, draw, per_example):
    (hidden, weight, bias), target, exclude, drawn = problem(draw=draw, per_example=per_example)
    weights, options = torch.rand(N), {"loss": loss, "bias": bias, "backend": backend}
    actual = sampled_loss(
        hidden, weight, target, drawn, weights=weights, exclude=exclude, **options
    )
    each = batch_losses(loss, hidden, weight, bias, target, excluded_by(drawn, exclude, target))
    expected = each @ weights.double() / weights[target >= 0].sum()
    assert_near(actual, expected)
    grads = [torch.autograd.grad(value, (hidden, weight, bias)) for value in (actual, expected)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("loss", [losses.Softmax(), losses.SampledSoftmax()], ids=repr)
def test_with_every_class_drawn_it_is_cross_entropy_over_the_rest(loss, reduction):
    head = fewmax.Head(D, V, loss=loss, ignore_index=0, reduction=reduction)
    hidden, weights = torch.randn(2, 3, D), torch.rand(2, 3)
    target, history = torch.tensor([[3, 5, 0], [7, 8, 9]]), torch.tensor([[[3, 4, 0]], [[1, 2, 9]]])
    weights[0, 2] = torch.nan
    logits = F.linear(hidden, head.weight, head.bias)
    logits[0, 1:, 3] = logits[0, :, 4] = logits[1, :, 1:3] = logits[1, :2, 9] = -torch.inf
    known = weights.nan_to_num()
    each = known * F.cross_entropy(logits.mT, target, ignore_index=0, reduction="none")
    expected = {"none": each, "sum": each.sum(), "mean": each.sum() / known.sum()}[reduction]
    assert_near(head(hidden, target, weights=weights, exclude=history), expected)


@pytest.mark.parametrize("min_clustered", [1, 10_000], ids=["clusters", "every class"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_screening_never_draws_from_histories_of_any_length(backend, min_clustered, is_sparse):
    size, lengths = 3000, torch.tensor([2000, 0, 1, 40])
    sampler = samplers.HardNegatives(samplers.Uniform(size, 64), num_hard=16)
    sampler.min_clustered = min_clustered
    head = fewmax.Head(D, size, sampler=sampler, backend=backend, reduction="none")
    hidden, target = 5 * torch.randn(4, D), torch.randint(size, (4,))
    best = head.topk(hidden, 2000)[1]
    # Padding may stand anywhere in a list.
    history = best.masked_fill(torch.arange(2000) >= lengths[:, None], -100)[
        :, torch.randperm(2000)
    ]
    is_seen = torch.zeros(4, size + 100).scatter(1, history % (size + 100), 1)[:, :size]
    losses = head(hidden, target, exclude=is_seen.to_sparse_csr() if is_sparse else history)
    for n, loss in enumerate(losses):
        is_used = torch.autograd.grad(loss, head.bias, retain_graph=True)[0] != 0
        assert is_used.sum() > 8
        assert set((is_used & is_seen[n].bool()).nonzero()[:, 0].tolist()) <= {int(target[n])}


def test_no_weight_and_no_exclusion():
    head, hidden, target = fewmax.Head(D, V), torch.randn(N, D), torch.arange(N)
    assert head(hidden, target, weights=torch.zeros(N)) == 0
    assert_near(head(hidden, target, exclude=target.new_empty(N, 0)), head(hidden, target))
    assert head(hidden[:0], target[:0], exclude=target.new_empty(0, 3)) == 0
    assert head(hidden, target, exclude=torch.arange(V)[None]) == 0


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(1, 30), st.integers(0, 60))
def test_topk_ranks_the_classes_that_are_left(seed, k, width):
    torch.manual_seed(seed)
    head, hidden = fewmax.Head(D, 30, loss=losses.SampledLogistic()), torch.randn(3, D)
    exclude = torch.randint(-1, 30, (3, width)).apply_(lambda w: -100 if w < 0 else w)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "CPU_BLOCK", (2, 7))
        log_probs, indices = head.topk(hidden, k, exclude=exclude)
    for n, scores in enumerate(head.log_prob(hidden).detach()):
        left = [w for w in scores.argsort(descending=True).tolist() if w not in exclude[n]]
        assert indices[n].tolist() == (left + [-100] * k)[:k]
        assert_near(log_probs[n, : len(left)], scores[left].log_softmax(0)[:k])
        assert (log_probs[n, len(left) :] == -torch.inf).all()


def test_topk_never_gives_the_padding_class_under_exclude():
    head = fewmax.Head(D, 4, ignore_index=0)
    log_probs, indices = head.topk(torch.randn(D), 3, exclude=torch.tensor([2]))
    assert (set(indices[:2].tolist()), log_probs[2]) == ({1, 3}, -torch.inf)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": torch.arange(N)}, r"exclude has shape \(7,\)"),
        ({"exclude": torch.zeros(3, 2).long()}, r"exclude has shape \(3, 2\)"),
        ({"exclude": torch.full((N, 1), V)}, "excluded class 12 is out of range"),
        ({"exclude": torch.zeros(N, 1)}, "exclude must hold integers"),
        ({"weights": torch.ones(V)}, r"weights must be a tensor of shape \(7,\)"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fewmax.Head(D, V)(torch.ones(N, D), torch.arange(N), **options)
