"""A `scale` that is an `nn.Parameter`. test_default_head.py has its gradient on each route."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fewmax import Head, losses, samplers

D, V = 8, 200
OPTIONS = [{}, {"cosine": True}, {"cosine": True, "softcap": 4.0}, {"loss": losses.Softmax()}]


def learned(value=3.0, size=V, **options):
    return Head(D, size, scale=nn.Parameter(torch.tensor(value)), **options)


def scores_of(head, hidden):
    unit = F.normalize if head.cosine else lambda vectors: vectors
    scores = head.scale * unit(hidden) @ unit(head.weight).T
    scores = scores if head.softcap is None else head.softcap * (scores / head.softcap).tanh()
    return scores + head.bias


@pytest.mark.parametrize("options", OPTIONS, ids=repr)
def test_the_exact_methods_and_their_gradients_follow_the_scale(options):
    head, hidden, target = learned(**options).eval(), torch.randn(6, D), torch.arange(6)
    head.scale.data.fill_(5.0)
    scores = scores_of(head, hidden)
    expected = F.cross_entropy(scores, target)
    (wanted,) = torch.autograd.grad(expected, head.scale)
    padded = torch.cat([hidden, torch.full((1, D), torch.nan)]), F.pad(target, (0, 1), value=-100)
    for loss in (
        head(*padded),
        head(*padded, exclude=target[:0, None].new_full((1, 1), -100)),
        head.nll(*padded, reduction="mean"),
        F.nll_loss(head.log_prob(hidden), target),
        head.train()(*padded),
    ):
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(torch.autograd.grad(loss, head.scale)[0], wanted)
    torch.testing.assert_close(head.topk(hidden, 5), tuple(scores.log_softmax(1).topk(5)))
    assert head.rank(hidden, target).equal((scores >= scores.diagonal()[:, None]).sum(1))


@pytest.mark.parametrize("options", [{}, {"cosine": True}, {"loss": losses.NCE("context")}])
def test_exported_vectors_give_the_scores(options):
    head, hidden = learned(**options), torch.randn(6, D)
    for parameter in head.parameters():
        parameter.data += torch.rand_like(parameter)
    weight, bias = head.export()
    found = (F.normalize(hidden) if head.cosine else hidden) @ weight.T + bias
    expected = head.score(hidden, torch.arange(V).expand(6, V))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("cosine", [False, True])
def test_an_index_reads_the_scale_at_each_search(cosine):
    pytest.importorskip("faiss")
    head, hidden = learned(size=20_000, cosine=cosine), torch.randn(50, D)
    index = head.index()
    head.scale.data.fill_(4.0)
    scores, best = index.topk(hidden, 10)
    torch.testing.assert_close(scores, scores_of(head, hidden).gather(1, best))
    assert index.measure_recall(hidden) > 0.85


def test_a_shared_draw_gives_the_loss_of_the_same_fixed_scale():
    sampler, hidden, target = samplers.Uniform(V, 20), torch.randn(6, D), torch.arange(6)
    fixed = Head(D, V, cosine=True, scale=3.0, sampler=sampler, dtype=torch.float64)
    head, drawn = copy.deepcopy(fixed), sampler(target)
    head.scale = nn.Parameter(torch.tensor(3.0, dtype=torch.float64))
    (loss := head(hidden.double(), target, candidates=drawn)).backward()
    torch.testing.assert_close(loss, fixed(hidden.double(), target, candidates=drawn))
    fixed.scale += 1e-6
    slope = (fixed(hidden.double(), target, candidates=drawn) - loss) / 1e-6
    torch.testing.assert_close(head.scale.grad, slope, atol=1e-5, rtol=0)


@pytest.mark.parametrize("cosine", [False, True])
def test_states_go_between_learned_and_fixed_scales(cosine):
    trained, fixed, hidden = learned(cosine=cosine), Head(D, V, cosine=cosine), torch.randn(6, D)
    trained.scale.data.fill_(5.0)
    resumed, again = learned(cosine=cosine), learned(cosine=cosine)
    for head, source in ((resumed, trained), (fixed, trained), (again, fixed)):
        head.load_state_dict(source.state_dict())
    for head in (resumed, fixed, again, pickle.loads(pickle.dumps(trained))):
        torch.testing.assert_close(head.log_prob(hidden), trained.log_prob(hidden))
    with pytest.raises(RuntimeError, match=r"scale=5\.0"):
        Head(D, V, cosine=cosine, scale=2.0).load_state_dict(trained.state_dict())
    trained.reset_parameters()
    assert trained.scale == 3


def test_what_a_learned_scale_cannot_do_is_refused():
    with pytest.raises(ValueError, match="a margin needs a fixed scale"):
        learned(cosine=True, margin=0.2)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        learned([1.0, 2.0])
    with pytest.raises(ValueError, match="above 0"):
        learned(0.0)


def test_a_traced_head_reads_the_scale_at_each_call():
    head, hidden, target = learned(cosine=True), torch.randn(6, D), torch.arange(6)
    compiled = torch.compile(head, fullgraph=True, backend="eager")
    for value in (3.0, 6.0):
        head.scale.data.fill_(value)
        expected = F.cross_entropy(scores_of(head, hidden), target)
        torch.testing.assert_close(compiled(hidden, target), expected)
