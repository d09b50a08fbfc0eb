"""What `Head(d, V)` promises: the cross-entropy and its gradient, by whichever route it takes."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fewmax
from fewmax import Head, losses, samplers
from fewmax.samplers.hard_negatives import routes
from fewmax.samplers.hard_negatives import sampler as hard_negatives

N, D, V = 96, 16, 3000


@pytest.fixture(params=["exact", "whole", "clusters"])
def route(request, monkeypatch):
    if request.param != "exact":
        monkeypatch.setattr(routes, "MIN_CPU_WORK", 0)
    if request.param == "clusters":
        monkeypatch.setattr(hard_negatives, "DEFAULT_MIN_CLUSTERED", V)
    return request.param


def trained_like(**options):
    """A head whose classes form groups, and examples that each point at their target's."""
    head, centres = Head(D, V, **options), F.normalize(torch.randn(V // 10, D))
    head.weight.data.copy_(centres.repeat_interleave(10, 0) + 0.1 * torch.randn(V, D))
    head.bias.data.normal_()
    target = torch.randint(V, (N,))
    return head, (8 * centres[target // 10] + torch.randn(N, D)).requires_grad_(), target


def cross_entropy(head, hidden, target, weights=None, exclude=None, target_weights=None, **_):
    """The documented loss, in float64."""
    targets = target.view(N, -1)
    is_real = targets != -100
    hidden, weight = (
        hidden.masked_fill(~is_real.any(1, keepdim=True), 0).double(),
        head.weight.double(),
    )
    products = F.normalize(hidden) @ F.normalize(weight).T if head.cosine else hidden @ weight.T
    is_gone = head.retired.repeat(N, 1)
    if exclude is not None:
        is_gone |= (exclude[..., None] == torch.arange(V)).any(1)
        is_gone &= ~(targets[..., None] == torch.arange(V)).any(1)
    shares = is_real * (1.0 if target_weights is None else target_weights.double())
    total = 0
    for column, share in zip(targets.clamp(min=0).T, shares.T, strict=True):
        scores = head.scale * (products - head.margin * F.one_hot(column, V))
        scores = scores if head.softcap is None else head.softcap * (scores / head.softcap).tanh()
        log_p = (scores + head.bias).masked_fill(is_gone, -math.inf).log_softmax(1)
        uniform = log_p.masked_fill(is_gone, 0).sum(1) / (~head.retired).sum()
        uniform = uniform if head.label_smoothing else 0  # a masked bias makes it infinite
        own, smoothing = log_p.gather(1, column[:, None])[:, 0], head.label_smoothing
        total -= share * ((1 - smoothing) * own + smoothing * uniform).where(share > 0, 0)
    weights = is_real.any(1) * (1.0 if weights is None else weights)
    return (weights * total / shares.sum(1).clamp(min=1e-9)).sum() / weights.sum()


def with_gradients(value, head, hidden):
    grads = torch.autograd.grad(value, (hidden, *head.parameters()))
    return [value.detach().double(), *(each.to_dense().double() for each in grads)]


def case(name):
    options = {
        "cosine": {"cosine": True, "scale": 10.0},
        "softcap": {"softcap": 6.0, "scale": 1.5},
        "margin": {"margin": 0.8},
        "scale": {"scale": nn.Parameter(torch.tensor(1.5))},
        "cosine-scale": {"cosine": True, "scale": nn.Parameter(torch.tensor(10.0))},
        "smoothing": {"label_smoothing": 0.2},
        "everything": {"label_smoothing": 0.2, "margin": 0.8, "softcap": 20.0, "sparse": True},
        "bfloat16": {"dtype": torch.bfloat16},
    }.get(name, {})
    (head, hidden, target), given = trained_like(**options), {}
    target |= 2
    first = (target - target % 10)[:, None]
    if name in ("exclude", "everything"):
        given["exclude"] = torch.cat([first + torch.arange(6), torch.full((N, 1), -100)], 1)
    if name in ("include", "everything"):
        given["include"] = first + torch.tensor([5, 6, 6, 7])
    if name in ("retired", "everything"):
        head.retire_(torch.arange(0, V, 4))
    if name in ("lists", "soft", "everything"):
        target = torch.stack([target, target ^ 1, torch.randint(V, (N,)) | 2, target], 1)
        target[torch.rand(target.shape) < 0.3] = -100
    if name in ("soft", "everything"):
        given["target_weights"] = torch.rand(target.shape)
    if name in ("padding", "everything"):
        target[::5], hidden.data[::5], given["weights"] = -100, math.nan, torch.rand(N)
    return head, hidden, target, given


CASES = "plain cosine softcap margin smoothing bfloat16 exclude include retired lists soft padding"
each_case = pytest.mark.parametrize("name", [*CASES.split(), "scale", "cosine-scale", "everything"])


@each_case
def test_the_mean_of_the_training_loss_and_its_gradients_is_the_cross_entropys(route, name):
    head, hidden, target, given = case(name)
    expected = with_gradients(cross_entropy(head, hidden, target, **given), head, hidden)
    repeats = {"exact": 1, "whole": 64, "clusters": 128}[route]
    runs = [with_gradients(head(hidden, target, **given), head, hidden) for _ in range(repeats)]
    value, *grads = (torch.stack(each).mean(0) for each in zip(*runs, strict=True))
    is_exact = route == "exact" and name != "bfloat16"
    assert abs(value - expected[0]) < (1e-4 if is_exact else 0.02)
    for found, wanted in zip(grads, expected[1:], strict=True):
        assert (found - wanted).norm() < (1e-4 if is_exact else 0.06) * wanted.norm()
    if route != "exact":  # so it did sample
        assert not torch.equal(runs[0][1], runs[1][1])


@each_case
def test_eval_mode_gives_the_exact_loss(route, name):
    head, hidden, target, given = case(name)
    expected = with_gradients(cross_entropy(head, hidden, target, **given), head, hidden)
    found = with_gradients(head.eval()(hidden, target, **given), head, hidden)
    torch.testing.assert_close(
        found, expected, rtol=1e-2 if name == "bfloat16" else 1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    "loss", [losses.NCE("context"), losses.NegativeSampling(), losses.BlackOut()], ids=repr
)
def test_eval_mode_is_exact_after_any_loss_unless_candidates_are_given(loss):
    head, hidden, target = trained_like(loss=loss, sampler=samplers.Unigram(torch.rand(V), 20))
    drawn, exclude = head.sampler(target), (target[:, None] + torch.arange(1, 4)) % V
    sampled, log_p = head(hidden, target, candidates=drawn), head.log_prob(hidden)
    assert head.eval()(hidden, target, candidates=drawn) == sampled
    torch.testing.assert_close(head(hidden, target), F.nll_loss(log_p, target))
    expected = F.cross_entropy(log_p.scatter(1, exclude, -math.inf), target)
    torch.testing.assert_close(head(hidden, target, exclude=exclude), expected)


def test_eval_mode_gives_the_full_logistic_loss_for_several_labels():
    head, hidden, target = trained_like(loss=losses.SampledLogistic())
    target = torch.stack([target, (target + 1) % V], 1)
    labels, scores = F.one_hot(target, V).sum(1).float(), F.linear(hidden, head.weight, head.bias)
    expected = F.binary_cross_entropy_with_logits(scores, labels, reduction="sum") / N
    torch.testing.assert_close(head.eval()(hidden, target), expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_small_head_is_torchs_own_cross_entropy_but_for_what_padding_holds(reduction):
    head, hidden = Head(4, 10, reduction=reduction), torch.randn(2, 3, 4)
    target = torch.tensor([[1, -100, 3], [4, 5, 9]])
    scores = F.linear(hidden, head.weight, head.bias)
    expected = F.cross_entropy(scores.transpose(1, 2), target, reduction=reduction)
    torch.testing.assert_close(head(hidden, target), expected)
    hidden[0, 1] = math.nan
    torch.testing.assert_close(found := head(hidden, target), expected)
    assert torch.autograd.grad(found.sum(), head.weight)[0].isfinite().all()
    assert not head(hidden, torch.full_like(target, -100)).any()


@pytest.mark.parametrize("loss", [losses.NCE(), losses.SampledSoftmax()], ids=repr)
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_the_true_distribution_is_where_other_losses_without_a_sampler_rest(route, loss, smoothing):
    """For NCE that includes its level, so it stays self-normalised."""
    p = (2 * torch.randn(V)).softmax(0).sort().values
    wanted = (1 - smoothing) * p + smoothing / V
    head = Head(1, V, loss=loss, label_smoothing=smoothing, reduction="sum")
    head.bias.data.copy_(wanted.log())
    head.sampler(p.multinomial(50_000, True))  # for a base that counts its targets
    for _ in range(repeats := 50):
        head(torch.zeros(512, 1), p.multinomial(512, True)).backward()
    fifths = (5 * wanted.cumsum(0)).long().clamp(max=4)
    pulls = torch.zeros(5).index_add(0, fifths, head.bias.grad) / (repeats * 512 / 5)
    assert pulls.abs().max() < 0.05


def test_scores_of_ten_thousand_are_safe(route):
    head, hidden, target = trained_like()
    head.bias.data[::3] = -math.inf
    hidden, target = (1000 * hidden).detach().requires_grad_(), target // 3 * 3 + 1
    expected = cross_entropy(head, hidden, target)
    found = with_gradients(head(hidden, target), head, hidden)
    assert all(each.isfinite().all() for each in found)
    assert abs(found[0] - expected) < 0.02 * expected


def test_a_linear_layers_state_loads_strictly_and_so_does_any_samplers(route):
    linear, head = nn.Linear(D, V), Head(D, V)
    for other in (Head(D, V, sampler=samplers.Online(V, 4, memory=9)), linear):
        head.load_state_dict(other.state_dict())
        assert torch.equal(head.weight, other.weight)
        assert head(torch.randn(N, D), torch.arange(N)).isfinite()
    if route != "clusters":
        linear.load_state_dict(head.state_dict())


def train(head, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        head(torch.randn(N, D), torch.randint(V, (N,))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return head.state_dict()


def test_a_resumed_run_equals_an_unbroken_one(route):
    first, second = (
        (head, fewmax.optim.AdamW(head.parameters(), 0.05)) for head in (Head(D, V), Head(D, V))
    )
    assert train(*first, range(6)).keys() == second[0].state_dict().keys()
    for saved, new in zip(first, second, strict=True):
        new.load_state_dict(copy.deepcopy(saved.state_dict()))
    found = [
        train(*run, range(6, 10)) for run in (pickle.loads(pickle.dumps(first)), second, first)
    ]
    torch.testing.assert_close(found[:2], found[2:] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("loss", [None, losses.NCE()], ids=repr)
def test_checkpointed_calls_give_the_gradients_and_the_state_of_plain_ones(route, loss):
    (head, hidden, target), found = trained_like(loss=loss), []
    for call in (lambda *inputs: checkpoint(*inputs, use_reentrant=False), lambda f, *a: f(*a)):
        twin = copy.deepcopy(head)
        torch.manual_seed(1)
        value = sum(call(twin, hidden[part], target[part]) for part in torch.arange(N).split(32))
        found.append((with_gradients(value, twin, hidden), twin.state_dict()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    checkpoint(head, hidden, target, use_reentrant=True).backward()
    assert head.weight.grad.isfinite().all()


def test_autocast_and_a_tied_table(route):
    embedding = nn.Embedding(V, D)
    head, ids = Head.from_embedding(embedding, scale=0.2), torch.randint(V, (2, N))
    expected = F.cross_entropy(0.2 * embedding(ids[0]) @ embedding.weight.T, ids[1])
    with torch.autocast("cpu"):
        found = head(embedding(ids[0]).bfloat16(), ids[1])
    assert found.dtype == torch.float32
    assert abs(found - expected) < 0.03


def test_a_head_that_grows_past_the_size_for_clusters_gets_them(monkeypatch):
    monkeypatch.setattr(hard_negatives, "DEFAULT_MIN_CLUSTERED", V)
    head = Head(D, V - 1, sparse=True)
    assert list(head.state_dict()) == ["weight", "bias"]
    smaller, larger = copy.deepcopy(head.state_dict()), Head(D, V, sparse=True)
    larger.load_state_dict(smaller)
    for each in (head.resize_(V), larger):
        each(torch.randn(N, D), torch.arange(N))
        assert (each.state_dict()["sampler.cluster_slots"] >= 0).float().mean() > 0.9


@pytest.mark.slow
def test_a_compiled_head_screens_inside_one_graph(route):
    head, hidden, target = trained_like()
    compiled = torch.compile(head, fullgraph=True, backend="aot_eager")
    mean = torch.stack([compiled(hidden, target) for _ in range(4)]).mean()  # one draw is 17% off
    found = with_gradients(mean, head, hidden)
    expected = with_gradients(cross_entropy(head, hidden, target), head, hidden)
    assert abs(found[0] - expected[0]) < 0.02
    assert (found[1] - expected[1]).norm() < 0.15 * expected[1].norm()


def test_a_default_loss_that_is_put_back_estimates_the_cross_entropy_again():
    head = fewmax.Head(
        8, 3000, sampler=samplers.HardNegatives(samplers.Uniform(3000, 8), num_hard=32)
    )
    hidden, target, own = 5 * torch.randn(64, 8), torch.randint(3000, (64,)), head.loss
    head.loss = losses.NCE()
    head.loss = own
    assert abs(head(hidden, target) - head.nll(hidden, target, reduction="mean")) < 0.05
