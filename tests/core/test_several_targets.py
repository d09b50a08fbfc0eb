"""Lists of targets, against the float64 formulas taken one target at a time."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import EVERY_LOSS, SAMPLED_LOSSES, assert_near, list_losses
from torch.nn import functional as F

import fewmax
from fewmax import losses, samplers
from fewmax.functional import sampled_loss

N, D, V = 6, 5, 12


def ragged(count=N, width=4):
    target = torch.rand(count, V).argsort(1)[:, :width]
    target[0, 0] = target[1] = target[2, 1:] = -100
    return target


def assert_matches(loss, leaves, target, drawn, known=None, tolerance=2e-5, **options):
    hidden, weight, bias = leaves
    options = {"loss": loss, "bias": bias, "reduction": "none"} | options
    actual = sampled_loss(hidden, weight, target, drawn, **options)
    expected = list_losses(loss, *leaves, target, known or drawn)
    assert_near(actual, expected, tolerance)
    upstream = torch.randn(len(target)).double()
    grads = [torch.autograd.grad(each.double() @ upstream, leaves) for each in (actual, expected)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair, tolerance)
    return grads[0]


def new_leaves(count=N, dtype=None):
    return [torch.randn(shape, dtype=dtype).requires_grad_() for shape in [(count, D), (V, D), V]]


@pytest.mark.parametrize("loss", SAMPLED_LOSSES, ids=repr)
@pytest.mark.parametrize(("draw", "per_example"), [("stratified", False), ("independent", True)])
def test_loss_and_gradients(backend, loss, draw, per_example):
    leaves, target = new_leaves(), ragged()
    sampler = samplers.Unigram(torch.rand(V) + 0.1, 5, draw=draw, per_example=per_example)
    drawn = sampler(target, hidden=leaves[0])
    grads = assert_matches(loss, leaves, target, drawn, backend=backend, sparse=True)
    touched = {*target[target >= 0].tolist(), *drawn.ids.flatten().tolist()}
    assert set(grads[1].coalesce().indices()[0].tolist()) <= touched


@given(st.integers(0, 10**6), st.sampled_from(SAMPLED_LOSSES), st.integers(1, 14), st.booleans())
def test_any_lists_and_exclusions(seed, loss, k, per_example):
    """Repeated targets, targets of one stratum, and a draw that is all replaced."""
    torch.manual_seed(seed)
    leaves, target = new_leaves(3, torch.float64), torch.randint(V, (3, 5))
    target[torch.rand(3, 5) < 0.3], exclude = -100, torch.randint(V, (3, 2))
    drawn = samplers.Uniform(V, k, per_example=per_example)(target, hidden=leaves[0])
    ids = drawn.ids.expand(3, -1)[:, :, None]
    removed = (ids == exclude[:, None]).any(2) & ~(ids == target[:, None]).any(2)
    known = dataclasses.replace(drawn, removed=removed)
    assert_matches(loss, leaves, target, drawn, known, 1e-9, exclude=exclude)


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NCE()], ids=repr)
@pytest.mark.parametrize("span", [40, 1e4])
def test_targets_far_above_and_below_their_rivals(backend, loss, span):
    leaves, target = new_leaves(), ragged()
    leaves[2] = torch.linspace(-span, span, V)[torch.randperm(V)].requires_grad_()
    drawn = samplers.Uniform(V, 7)(target)
    assert_matches(loss, leaves, target, drawn, backend=backend, tolerance=2e-5 + 1e-7 * span)


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=repr)
def test_padding_changes_nothing(loss):
    head, hidden, target = fewmax.Head(D, V, loss=loss), torch.randn(2, 3, D), torch.arange(6)
    target = target.view(2, 3, 1)
    expected = head(hidden, target[..., 0])
    assert_near(head(hidden, target), expected)
    assert_near(head(hidden, F.pad(target, (1, 2), value=-100)), expected)
    assert head(hidden, target[..., :0]) == 0
    assert head(hidden, torch.full((2, 3, 4), -100)) == 0
    assert head(hidden[:0], target[:0].expand(0, 3, 2)) == 0


class OwnSoftmax(losses.Softmax):
    pass


class OwnSampledSoftmax(losses.SampledSoftmax):
    pass


@pytest.mark.parametrize(
    "loss",
    [
        losses.Softmax(),
        OwnSoftmax(),
        losses.SampledSoftmax(),
        OwnSampledSoftmax(),
        losses.FullLogistic(),
        losses.SampledLogistic(),
    ],
    ids=repr,
)
def test_with_every_class_drawn_it_is_pytorchs_loss(loss):
    head, hidden, target = fewmax.Head(D, V, loss=loss), torch.randn(N, D), ragged()
    labels = (target[:, :, None] == torch.arange(V)).any(1).float()
    logits, weights = F.linear(hidden, head.weight, head.bias), torch.rand(N)
    if loss.multi_label:
        each = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1)
    else:
        each = F.cross_entropy(logits, F.normalize(labels, p=1), reduction="none")
    counted = weights * labels.any(1)
    actual, expected = head(hidden, target, weights=weights), each @ counted / counted.sum()
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(value, head.weight)[0] for value in (actual, expected)))


@pytest.mark.parametrize("loss", [losses.SampledLogistic(), losses.GBCE()], ids=repr)
def test_a_multi_label_loss_learns_each_labels_own_chance(loss):
    chances = torch.tensor([1.0, 0.7, 0.5, 0.3, 0.1, 0.05])
    sampler = samplers.Unigram([3, 1, 1, 4, 2, 1], 3, per_example=True)
    head, hidden = fewmax.Head(1, 6, loss=loss, sampler=sampler), torch.zeros(2048, 1)
    optimizer = torch.optim.Adam([head.bias], 0.3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 120)
    for _ in range(120):
        optimizer.zero_grad()
        head(hidden, torch.where(torch.rand(2048, 6) < chances, torch.arange(6), -100)).backward()
        optimizer.step()
        schedule.step()
    assert_near(head.score(hidden[:1], torch.arange(6)[None])[0].exp(), chances, 0.02)


@pytest.mark.parametrize("shows_hidden", [False, True])
def test_in_batch_rivals_are_the_other_examples_targets(shows_hidden):
    leaves, target = new_leaves(), ragged()
    sampler = samplers.Mixed(samplers.InBatch(V), samplers.Online(V, 3, per_example=True))
    drawn = sampler(target, hidden=leaves[0] if shows_hidden else None)
    own = torch.block_diag(*torch.ones(N, 1, 4)).bool()
    removed, step = F.pad(own | (target < 0).flatten(), (0, 3)), 1 if shows_hidden else 4
    rows = {"ids": drawn.ids[::step], "log_q": drawn.log_q[::step], "removed": removed}
    assert_matches(
        losses.SampledSoftmax(), leaves, target, drawn, dataclasses.replace(drawn, **rows)
    )


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
def test_bad_lists_are_named(loss):
    head, hidden = fewmax.Head(D, V, loss=loss), torch.randn(2, D)
    with pytest.raises(IndexError, match="target 12 is out of range"):
        head(hidden, torch.tensor([[1, 12], [2, -100]]))
    with pytest.raises(ValueError, match=r"shape \(3, 2\); expected \(2,\)"):
        head(hidden, torch.zeros(3, 2).long())
