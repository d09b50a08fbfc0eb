"""`include=`: candidates that an example meets for certain."""

import itertools

import pytest
import torch
from torch import nn

import fewmax
from fewmax import Candidates, losses, samplers
from fewmax.functional import sampled_loss

D, V = 3, 6


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(
    ("loss", "exhaustive"),
    [
        (losses.SampledSoftmax(), losses.Softmax()),
        (losses.ImportanceSampling(), losses.Softmax()),
        (losses.SampledLogistic(), losses.FullLogistic()),
    ],
    ids=repr,
)
def test_with_every_class_included_the_loss_is_exact(backend, loss, exhaustive, lists, draw):
    sampler = samplers.Unigram(torch.rand(V), 3, draw=draw)
    head = fewmax.Head(D, V, loss=loss, sampler=sampler, backend=backend)
    exact = fewmax.Head.from_linear(head, loss=exhaustive)
    hidden = torch.randn(4, D)
    target = torch.tensor([[0, 2], [5, -100], [-100, -100], [3, 1]])
    target = target if lists else target[:, 0]
    options = {"include": torch.tensor([[5, -100, 0, 1, 2, 2, 3, 4]])}
    options["exclude"] = torch.randint(V, (4, 1))
    values = [each(hidden, target, **options) for each in (head, exact)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, head.weight) for value in values))


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NCE()], ids=repr)
@pytest.mark.parametrize("draw", ["stratified", "independent"])
def test_the_expected_gradient_is_zero_at_the_true_distribution(loss, draw):
    p = torch.tensor([0.4, 0.05, 0.2, 0.1, 0.15, 0.1], dtype=torch.float64)
    sampler, target = samplers.Unigram([1, 2, 3, 4, 5, 6], 2, draw=draw), torch.arange(V)
    drawn, bias = sampler(target), p.log().requires_grad_()
    log_q, strata, total = drawn.target_log_q.double(), drawn.replaces, 0
    zeros = torch.zeros(V, 1, dtype=torch.float64)
    for ids in map(torch.tensor, itertools.product(range(V), repeat=2)):
        if strata is None or strata[ids].tolist() == [0, 1]:
            chance = log_q[ids].sum().exp() / (4 if strata is None else 1)
            options = {"include": torch.tensor([[0, 4]]), "reduction": "none", "bias": bias}
            candidates = Candidates(ids, log_q[ids], log_q, strata)
            total += (
                chance * p @ sampled_loss(zeros, zeros, target, candidates, loss=loss, **options)
            )
    assert total > 0.1
    assert torch.autograd.grad(total, bias)[0].abs().max() < 1e-6


def test_two_towers_encode_what_is_included():
    options = {"encoder": nn.Embedding(V, D), "sampler": samplers.Uniform(V, 1)}
    sampled = fewmax.TwoTowerHead(D, V, **options)
    exact = fewmax.TwoTowerHead(D, V, loss=losses.Softmax(), **options)
    given, every = (torch.randn(2, D), torch.tensor([1, 1])), torch.tensor([[-100, *range(V)]])
    torch.testing.assert_close(sampled(*given, include=every), exact(*given))


def test_mistakes_are_named():
    given = (torch.randn(2, D), torch.tensor([1, 1]))
    with pytest.raises(IndexError, match="included class 6"):
        fewmax.Head(D, V)(*given, include=torch.tensor([[V]]))
    with pytest.raises(ValueError, match="include has shape"):
        fewmax.Head(D, V)(*given, include=torch.tensor([1]))
    with pytest.raises(ValueError, match="takes no include"):
        fewmax.Head(D, V, loss=losses.GBCE())(*given, include=torch.tensor([[1]]))
