"""The core's seams: back ends, weighted lists and computed tables."""

import pytest
import torch
from reference import assert_near
from torch import nn

from fewmax import Candidates, Head, TwoTowerHead, losses, samplers
from fewmax._kernels import backends
from fewmax._kernels.reference.backend import Backend

V, D, N = 11, 5, 6


@pytest.mark.parametrize("name", backends.NAMES)
def test_no_back_end_has_a_method_of_its_own(name):
    assert {each for each in dir(backends.select(torch.ones(1), name)) if each[0] != "_"} == {
        each for each in dir(Backend()) if each[0] != "_"
    }


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NCE(), losses.BlackOut()])
def test_weighted_targets_give_the_weighted_mean_of_their_own_losses(backend, loss):
    head = Head(D, V, loss=loss, sampler=samplers.LogUniform(V, 4), reduction="none")
    hidden, target, weights = torch.randn(N, D), torch.randint(V, (N, 3)), torch.rand(N, 3)
    target[1, 0], target[2], weights[1, 0] = -100, -100, torch.nan
    drawn = head.sampler(target, hidden=hidden)
    head.backend = backend
    found = head(hidden, target, candidates=drawn, target_weights=weights)
    head.double().backend = "torch"
    columns = zip(target.T, drawn.target_log_q.T, drawn.replaces.T, strict=True)
    own = [
        head(hidden.double(), ids, candidates=Candidates(drawn.ids, drawn.log_q, *fields))
        for ids, *fields in columns
    ]
    shares = weights.where(target != -100, 0)
    assert_near(found, (torch.stack(own, 1) * shares).sum(1) / shares.sum(1).clamp(min=1e-9))


def test_a_users_loss_sees_classes_and_not_rows_of_a_computed_table():
    seen = []

    class Watching(losses.SampledSoftmax):
        def __call__(self, target_scores, noise_scores, target, candidates):
            seen.extend([target.tolist(), candidates.ids.tolist()])
            return super().__call__(target_scores, noise_scores, target, candidates)

    drawn = Candidates(torch.tensor([9, 4]), torch.zeros(2), torch.zeros(3))
    head = TwoTowerHead(D, V, nn.Embedding(V, D), loss=Watching())
    head(torch.randn(3, D), torch.tensor([7, -100, 10]), candidates=drawn)
    assert seen == [[7, 10], [9, 4]]
