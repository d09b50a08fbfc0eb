"""`diagnose`, on problems whose bias and noise are known. No test depends on a measured time."""

import copy
import dataclasses
import math

import pytest
import torch
from reference import EVERY_LOSS, batch_losses
from torch.nn import functional as F

import fewmax
from fewmax import Candidates, diagnosis, losses, samplers

N, D, V, HARD_SECONDS = 24, 8, 64, 300


def batch(classes=V):
    return 3 * torch.randn(N, D), torch.randint(classes, (N,))


@pytest.fixture
def clock(monkeypatch):
    """A step takes one second for each class that it scores."""

    def trial(self, sampler, *rest, run=diagnosis.Batch.trial):
        found = run(self, sampler, *rest)
        is_hard = isinstance(sampler, samplers.HardNegatives)
        return dataclasses.replace(found, seconds=found.num_samples + HARD_SECONDS * is_hard)

    monkeypatch.setattr(diagnosis.Batch, "trial", trial)
    monkeypatch.setattr(diagnosis.Batch, "exact_seconds", lambda self: len(self.weight))


def test_bias_and_noise_are_those_of_every_possible_draw():
    sampler = samplers.Uniform(4, 2, draw="independent")
    head, (hidden, target) = fewmax.Head(D, 4, sampler=sampler), batch(4)
    [found] = fewmax.diagnose(head, hidden, target, num_samples=[], draws=1000).trials

    def gradient(ids):
        drawn = Candidates(ids, sampler.log_q(ids), sampler.log_q(target))
        each = batch_losses(head.loss, hidden, head.weight, head.bias, target, drawn)
        return torch.autograd.grad(each.sum(), hidden)[0].flatten()

    logits = F.linear(hidden.requires_grad_(), head.weight, head.bias)
    exact = torch.autograd.grad(F.cross_entropy(logits, target), hidden)[0].flatten()
    grads = torch.stack([gradient(ids) for ids in torch.cartesian_prod(*[torch.arange(4)] * 2)])
    mean = grads.mean(0)
    sine = math.sqrt(1 - F.cosine_similarity(mean, exact, 0) ** 2)
    assert found.bias == pytest.approx(sine, rel=0.1)
    spread = float(grads.var(0, correction=0).sum().sqrt() / mean.norm())
    assert found.noise == pytest.approx(spread, rel=0.05)


@pytest.mark.parametrize(
    "loss", [losses.SampledSoftmax(), losses.Softmax(), losses.GBCE()], ids=repr
)
def test_errors_fall_to_zero_at_every_class(loss):
    head = fewmax.Head(D, V, loss=loss, sampler=samplers.Unigram(torch.rand(V), 8), sparse=True)
    trials = fewmax.diagnose(head, *batch(), num_samples=[2, 32, 1000]).trials
    assert [trial.num_samples for trial in trials] == [2, 8, 32, V]
    assert trials[0].error > trials[1].error > trials[2].error > 0.01 > 1e-4 > trials[3].error


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.Softmax()], ids=repr)
def test_retired_classes_are_in_neither_gradient_and_are_not_missed(loss):
    head = fewmax.Head(D, V, loss=loss).retire_(range(V // 2, V))  # it draws every live class
    found = fewmax.diagnose(head, *batch(V // 2), num_samples=[], draws=2)
    assert found.trials[0].error < 1e-4
    assert found.missed == 0


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=repr)
def test_it_changes_nothing_and_repeats(loss):
    sampler = samplers.Mixed(samplers.InBatch(V, memory=99), samplers.Online(V, 8, memory=99))
    head = fewmax.Head(D, V, loss=loss, sampler=sampler, ignore_index=0)
    hidden, target = torch.randn(3, 4, D), torch.randint(V, (3, 4, 2))
    before, random_state = copy.deepcopy(head.state_dict()), torch.get_rng_state()
    first = fewmax.diagnose(head, hidden, target, num_samples=[17], draws=2)
    with torch.inference_mode():
        second = fewmax.diagnose(head, hidden + 0, target + 0, num_samples=[17], draws=2)
    assert [each.error for each in first.trials] == [each.error for each in second.trials]
    assert len(first.trials) == 2
    assert first.log_z_mean == pytest.approx(head.log_partition(hidden).mean().item(), abs=1e-5)
    torch.testing.assert_close(head.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert sampler.training
    assert all(parameter.grad is None for parameter in head.parameters())


@pytest.mark.parametrize(
    ("classes", "k", "advice"),
    [(4000, 4, "Raise k"), (4000, 1000, "You can lower k"), (8, 8, "Don't sample at V = 8")],
)
def test_advice(clock, classes, k, advice):
    head = fewmax.Head(D, classes, sampler=samplers.Uniform(classes, k))
    found = fewmax.diagnose(head, *batch(classes), num_samples=[8, 256], draws=4)
    assert advice in str(found)
    assert found.recommended == (256 if classes > 8 else None)


def test_a_bias_that_more_candidates_would_cure_is_not_called_the_losss_own(clock, monkeypatch):
    monkeypatch.setattr(diagnosis, "MUCH_MISSED", 1)  # or hard negatives would be the advice
    sampler = samplers.Mixed(samplers.InBatch(50_000), samplers.Uniform(50_000, 16))
    head, (hidden, target) = fewmax.Head(D, 50_000, sampler=sampler), batch(50_000)
    found = fewmax.diagnose(head, 3 * hidden, target, num_samples=[4, 18], draws=4)
    assert found.recommended == found.trials[-1].num_samples
    assert "Try larger sizes" in str(found)


def in_communities(classes, k, loss=None):
    """An example's probability lies on one community of eight classes."""
    head = fewmax.Head(32, classes, loss=loss, sampler=samplers.Uniform(classes, k), bias=False)
    centres, target = torch.randn(classes // 8, 32), torch.randint(classes, (N,))
    head.weight.data = centres.repeat_interleave(8, 0) + 0.2 * torch.randn(classes, 32)
    return head, centres[target // 8], target


def test_what_the_draw_misses_is_the_mass_of_classes_likelier_than_their_q():
    head, hidden, target = in_communities(400, 20)
    hidden, exclude = 0.2 * hidden, (target ^ 1)[:, None]
    chances = (hidden @ head.weight.T).scatter(1, exclude, -torch.inf).softmax(1)
    chances = chances.scatter(1, target[:, None], 0).detach()
    found = fewmax.diagnose(head, hidden, target, exclude=exclude, num_samples=[], draws=2)
    assert 0.1 < found.missed < 0.9
    assert found.missed == pytest.approx(float(chances[chances > 0.05].sum() / chances.sum()))


@pytest.mark.parametrize(("classes", "is_cheaper"), [(4000, True), (400, False)])
def test_hard_negatives_are_advised_where_they_are_the_cheaper_mend(clock, classes, is_cheaper):
    found = fewmax.diagnose(*in_communities(classes, 16), num_samples=[64, 190], draws=8)
    assert found.hard_negatives.error < 0.5 * found.trials[0].error
    assert "The draw misses the targets' competitors" in found.advice[0]
    assert ("Screen it, as samplers.HardNegatives" in str(found)) == is_cheaper
    assert (found.recommended == 16) == is_cheaper


def test_hard_negatives_are_not_tried_where_nothing_is_missed_or_the_loss_refuses():
    head, hidden, target = in_communities(400, 4)
    assert not fewmax.diagnose(head, hidden / 100, target, draws=2).hard_negatives
    refusing = in_communities(400, 4, losses.NegativeSampling())
    assert not fewmax.diagnose(*refusing, draws=2).hard_negatives


@pytest.mark.parametrize(
    ("num_hard", "advice"),
    [
        (None, "it takes the exact loss"),
        (2, "Raise num_hard"),
        (64, "Keep screening: the gradient"),
    ],
)
def test_a_screened_head_is_judged_by_its_own_draw(num_hard, advice):
    head, hidden, target = in_communities(400, 4)
    head.sampler = samplers.HardNegatives(head.sampler, num_hard=num_hard)
    found = fewmax.diagnose(head, hidden, target, draws=4)
    assert len(found.trials) == 1
    assert advice in found.advice[0]


def test_in_batch_is_given_the_size_of_its_draw():
    hidden, target = batch()
    found = fewmax.diagnose(fewmax.Head(D, V, sampler=samplers.InBatch(V)), hidden, target, draws=2)
    assert [trial.num_samples for trial in found.trials] == [len(target) - 1]


def test_a_log_z_from_the_context_counts_in_the_gradient():
    head, given = fewmax.Head(D, V, loss=losses.NCE("context")), batch()
    before = fewmax.diagnose(head, *given, num_samples=[], draws=2).trials[0].bias
    for parameter in (head.weight, head.log_z_weight):  # the same model
        parameter.data += 1
    after = fewmax.diagnose(head, *given, num_samples=[], draws=2).trials[0].bias
    assert after == pytest.approx(before, abs=1e-3)


def test_two_towers_are_not_judged_by_times_without_their_encoder(clock, monkeypatch):
    monkeypatch.setattr(diagnosis.Batch, "exact_seconds", lambda self: 1)
    towers = fewmax.TwoTowerHead(D, 4000, torch.nn.Embedding(4000, D), temperature=1.0)
    assert fewmax.diagnose(towers.to_head(), *batch(4000), draws=2).recommended


def test_mistakes_are_named():
    head, (hidden, target) = fewmax.Head(D, V), batch()
    with pytest.raises(ValueError, match="no targets"):
        fewmax.diagnose(head, hidden, torch.full_like(target, -100))
    with pytest.raises(ValueError, match="not finite"):
        fewmax.diagnose(head, hidden * torch.nan, target)
    with pytest.raises(IndexError, match="out of range"):
        fewmax.diagnose(head, hidden, target + V)
