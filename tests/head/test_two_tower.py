"""Losses without a table, against the float64 formulas on the table that the encoder implies."""

import pytest
import torch
from reference import EVERY_LOSS, SAMPLED_LOSSES, assert_near, batch_losses, excluded_by
from torch import nn
from torch.nn import functional as F

import fewmax
from fewmax import losses, samplers
from fewmax.functional import two_tower_loss

N, D, V = 7, 5, 20


def new_encoder():
    return nn.Sequential(nn.Embedding(V, 3), nn.Linear(3, D))


@pytest.mark.parametrize("loss", SAMPLED_LOSSES, ids=repr)
@pytest.mark.parametrize("cosine", [True, False])
def test_loss_and_gradients(backend, loss, cosine):
    encoder, temperature = new_encoder(), nn.Parameter(torch.tensor(0.5))
    sampler = samplers.Mixed(samplers.InBatch(V), samplers.Uniform(V, 4, per_example=cosine))
    options = {"cosine": cosine, "temperature": temperature, "backend": backend}
    head = fewmax.TwoTowerHead(D, V, encoder, loss=loss, sampler=sampler, **options)
    hidden, target = torch.randn(N, D).requires_grad_(), torch.tensor([3, 3, -100, 0, 9, 3, 19])
    drawn, exclude = sampler(target), torch.randint(V, (N, 5))
    actual = head(hidden, target, candidates=drawn, exclude=exclude)

    scale = F.normalize if cosine else torch.clone
    table = scale(encoder(torch.arange(V)).double()) / temperature
    drawn = excluded_by(drawn, exclude, target)
    expected = batch_losses(loss, scale(hidden.double()), table, None, target, drawn).sum() / 6
    assert_near(actual, expected)
    leaves = [hidden, *head.parameters()]
    assert any(leaf is temperature for leaf in leaves)
    grads = [torch.autograd.grad(value, leaves) for value in (actual, expected)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair)


def test_in_batch_vectors_give_the_usual_contrastive_loss():
    hidden, vectors, ids = torch.randn(N, D), torch.randn(N, D), torch.randperm(10**6)[:N]
    drawn = samplers.InBatch(10**6)(ids)
    actual = two_tower_loss(hidden, vectors, ids, drawn, loss=losses.SampledSoftmax())
    logits = F.cosine_similarity(hidden[:, None], vectors[None], dim=2) / 0.1
    assert_near(actual, F.cross_entropy(logits, torch.arange(N)))


def test_each_class_in_play_is_encoded_once_and_no_other():
    seen, encoder = [], nn.Embedding(1000, D, sparse=True)
    encoder.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0].tolist()))
    head = fewmax.TwoTowerHead(D, 1000, encoder, sampler=samplers.InBatch(1000), ignore_index=0)
    head(torch.randn(3, D), torch.tensor([[7, 500], [7, 0], [0, 0]])).backward()
    assert seen == [[7, 500]]
    assert encoder.weight.grad.is_sparse


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=repr)
def test_the_frozen_head_has_the_same_loss(loss):
    head = fewmax.TwoTowerHead(D, V, new_encoder(), loss=loss)
    for parameter in head.parameters():
        nn.init.normal_(parameter)
    hidden, target = 3 * torch.randn(2, 3, D), torch.randint(V, (2, 3, 2))
    assert_near(head.to_head(batch_size=7).train()(hidden, target), head(hidden, target))
    assert_near(head.to_head()(hidden, target), head.eval()(hidden, target))
    assert head(hidden, torch.full((2, 3), -100)) == 0
    assert head(hidden[:0], target[:0]) == 0


def test_the_frozen_head_is_exact_and_leaves_training_alone():
    encoder = nn.Sequential(new_encoder(), nn.Dropout(0.5))
    head, hidden = fewmax.TwoTowerHead(D, V, encoder, temperature=0.2), 3 * torch.randn(N, D)
    frozen = head.to_head()
    assert all(module.training for module in head.modules())
    vectors = encoder[0](torch.arange(V))
    expected = (F.cosine_similarity(hidden[:, None], vectors[None], dim=2) / 0.2).log_softmax(1)
    assert_near(frozen.log_prob(hidden), expected)
    assert_near(frozen.nll(hidden, torch.arange(N)), -expected.diagonal())
    assert torch.equal(frozen.topk(hidden, 3)[1], expected.topk(3).indices)


@pytest.mark.parametrize("count", [0, 3])
def test_a_batch_without_targets(count):
    head = fewmax.TwoTowerHead(D, V, new_encoder(), sampler=samplers.InBatch(V))
    hidden, target = torch.randn(count, D).requires_grad_(), torch.full((count,), -100)
    head(hidden, target).backward()
    assert not hidden.grad.any()
    assert two_tower_loss(hidden, hidden, target, head.sampler(target), loss=head.loss) == 0


def test_mistakes_are_named():
    hidden, target, loss = torch.randn(2, D), torch.tensor([1, 2]), losses.NCE()
    with pytest.raises(ValueError, match=r"candidate \d+ has no vector"):
        two_tower_loss(hidden, hidden, target, samplers.Uniform(V, 5)(target), loss=loss)
    with pytest.raises(ValueError, match="a vector for each of ids"):
        two_tower_loss(hidden, hidden[:1], target, samplers.InBatch(V)(target), loss=loss)
    with pytest.raises(ValueError, match="temperature must be"):
        fewmax.TwoTowerHead(D, V, new_encoder(), temperature=0)
    with pytest.raises(ValueError, match=r"the encoder gave \(20, 5\)"):
        fewmax.TwoTowerHead(D + 1, V, new_encoder())(torch.randn(2, D + 1), target)
    with pytest.raises(IndexError, match="target 20 is out of range"):
        fewmax.TwoTowerHead(D, V, new_encoder())(hidden, target + 18)


def test_zero_vectors_and_a_temperature_that_has_passed_zero_do_no_harm():
    encoder, hidden = nn.Embedding(V, D), torch.randn(N, D)
    encoder.weight.data[0] = hidden[0] = 0
    learned = fewmax.TwoTowerHead(D, V, encoder, temperature=nn.Parameter(torch.tensor(0.1)))
    learned.temperature.data.fill_(-0.003)
    target = torch.randint(V, (N,))
    loss = learned(hidden.requires_grad_(), target)
    floor = fewmax.TwoTowerHead(D, V, encoder, temperature=0.01)
    torch.testing.assert_close(loss, floor(hidden, target))
    loss.backward()
    assert max(hidden.grad.abs().max(), encoder.weight.grad.abs().max()) < 200
