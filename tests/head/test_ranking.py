"""Ranks, masks and retired classes in the exact methods, against all the scores in float64."""

import copy
import math

import pytest
import torch
from allocations import LargestResult
from random_heads import D, N, V, random_head, retire_some
from reference import assert_near
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fewmax import Head, losses
from fewmax._core.exact import blocks, blockwise

OPTIONS = [
    {},
    {"bias": False},
    {"loss": losses.NegativeSampling()},
    {"loss": losses.SampledLogistic()},
    {"loss": losses.NCE("context"), "scale": 2.0},
    {"cosine": True, "scale": 5.0},
    {"softcap": 2.0},
    {"dtype": torch.bfloat16},
    {"dtype": torch.float64},
    {"backend": "torch"},
]
each_head = pytest.mark.parametrize("options", OPTIONS, ids=str)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "CPU_BLOCK", (2, 90))
    monkeypatch.setattr(blocks, "SPAN", 300)


def all_scores(head, hidden):
    """In float64, before the link and log Z."""
    hidden, weight = hidden.double(), head.weight.double()
    if head.cosine:
        hidden, weight = F.normalize(hidden, dim=-1), F.normalize(weight, dim=-1)
    scores = head.scale * hidden @ weight.T
    scores = scores if head.softcap is None else head.softcap * (scores / head.softcap).tanh()
    if head.loss.omits_log_q:
        scores = scores + head.sampler.log_q(torch.arange(head.num_classes))
    return scores if head.bias is None else scores + head.bias


def filters(kind):
    """The arguments, and which classes they leave to each example."""
    if kind.startswith("sparse"):
        seen = (
            torch.rand(1 if kind == "sparse row" else N, V)
            < torch.tensor([[0.6], [0], [0.1], [0.01], [0.3]])[: 1 if kind == "sparse row" else N]
        )
        allowed, matrix = (
            torch.rand(V) < (0.1 if kind == "sparse, few" else 0.9),
            seen.float().to_sparse_csr(),
        )
        matrix.values()[::7] = 0
        return {"exclude": matrix, "allowed": allowed}, (allowed & (matrix.to_dense() == 0)).expand(
            N, V
        )
    exclude = {"lists": torch.randint(V, (N, 40)), "shared": torch.randint(V, (1, 400))}.get(kind)
    allowed = torch.rand(V) < {"lists": 0.1, "mask": 0.7}.get(kind, 0.9)
    is_left = allowed.repeat(N, 1)
    if exclude is not None:
        is_left.scatter_(1, exclude.expand(N, -1), False)
        exclude = F.pad(exclude, (0, 2), value=-100)
    return {"exclude": exclude, "allowed": allowed}, is_left


@each_head
@pytest.mark.parametrize("kind", ["lists", "shared", "mask", "sparse", "sparse, few", "sparse row"])
def test_topk_and_rank_among_the_classes_that_are_left(options, kind):
    head, hidden = random_head(**options), torch.randn(N, D)
    is_live, (arguments, is_left) = retire_some(head), filters(kind)
    scores, is_left = all_scores(head, hidden).detach(), is_left & is_live
    head.weight.data[~is_live] = math.nan
    log_probs = head.loss.link(scores).masked_fill(~is_left, -math.inf).log_softmax(1)
    for k in (1, 7, 120, V):
        best, indices = head.topk(hidden, k, **arguments)
        expected, order = log_probs.topk(k)
        is_found = expected > -math.inf
        assert torch.equal(indices >= 0, is_found)
        assert (best[~is_found] == -math.inf).all()
        assert_near(best[is_found], expected[is_found])
        assert_near(log_probs.gather(1, indices.clamp(min=0))[is_found], expected[is_found])
        assert k > 7 or torch.equal(indices, order)

    target = is_live.double().expand(N, V).multinomial(4)
    target[0, 1], target[1] = -100, -100
    ids = target.clamp(min=0)
    is_ahead = (scores[:, None] >= scores.gather(1, ids)[..., None]) & is_left[:, None]
    expected = (1 + is_ahead.scatter(2, ids[..., None], False).sum(2)) * (target >= 0)
    assert torch.equal(head.rank(hidden, target, **arguments), expected)
    assert torch.equal(head.rank(hidden, target[:, 0], **arguments), expected[:, 0])


@each_head
def test_retired_classes_are_in_no_sum(options):
    head, hidden = random_head(**options), torch.randn(N, D, requires_grad=True)
    is_live, target = retire_some(head), torch.tensor([3, 4, -100, 5, 6])
    log_probs = head.loss.link(all_scores(head, hidden))[:, is_live].log_softmax(1)
    assert_near(head.log_prob(hidden)[:, is_live], log_probs)
    assert (head.log_prob(hidden)[:, ~is_live] == -math.inf).all()
    expected = F.nll_loss(log_probs, torch.tensor([0, 1, -100, 2, 3]), reduction="none")
    with torch.no_grad():
        assert_near(head.nll(hidden, target), expected)
    inputs = [hidden] if options.get("dtype") else [hidden, head.weight]
    grads = [torch.autograd.grad(x.sum(), inputs) for x in (head.nll(hidden, target), expected)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair)
    for method in (head.score, head.nll, head.rank):
        with pytest.raises(ValueError, match="target 100 is a retired class"):
            method(hidden, torch.tensor([3, 4, -100, 100, 6]))
        assert not method(hidden, torch.full((N,), -100)).any()


@each_head
def test_export_gives_the_scores_of_live_classes_or_refuses(options):
    head, hidden = random_head(**options), torch.randn(N, D)
    is_live = retire_some(head)
    if head.softcap:
        with pytest.raises(ValueError, match="softcap"):
            head.export()
        return
    weight, bias = head.export()
    found = (F.normalize(hidden) if head.cosine else hidden).double() @ weight.double().T + bias
    expected = head.score(hidden, is_live.nonzero().T.expand(N, -1))
    assert_near(head.loss.link(found[:, is_live]), expected)
    assert (found[:, ~is_live] == -math.inf).all()
    assert not weight[~is_live].any()


@pytest.mark.parametrize("size", [2, 5, 33, V])
@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_model_ranks_every_target_last(size, count, dtype):
    head = Head(67, size, dtype=dtype)
    head.weight.data[:] = torch.randn(67)
    hidden, target = torch.randn(count, 67), torch.arange(size)[-33:].expand(count, -1)
    assert (head.rank(hidden, target) == size).all()


@pytest.mark.parametrize("count", [7, 50])
def test_many_targets_are_ranked_among_ties_and_masked_classes(count, backend):
    head, hidden = random_head(backend=backend), torch.randn(N, D)
    head.weight.data[300:400], head.bias.data[300:400] = (
        head.weight.data[:100],
        head.bias.data[:100],
    )
    head.bias.data[7], hidden[1] = -1e9, 0
    target = torch.randint(V, (N, count))
    target[2, 3:], target[3, ::2], target[4, 0] = -100, -100, 7
    scores = all_scores(head, hidden).detach().round(decimals=11)
    expected = (scores[:, None] >= scores.gather(1, target.clamp(min=0))[..., None]).sum(2)
    assert torch.equal(head.rank(hidden, target), expected * (target >= 0))


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_sparse_exclude_is_its_padded_lists(is_plain, monkeypatch):
    """Off the CPU, nothing goes through NumPy."""
    head, hidden = random_head(ignore_index=0), torch.randn(2, 3, D)
    head.bias.data[0], lists = 100, head.topk(hidden, 9)[1] * (torch.rand(2, 3, 9) < 0.6)
    matrix = torch.zeros(6, V).scatter(1, lists.flatten(0, 1), 5)
    matrix[:, 0], expected = 0, head.topk(hidden, 8, exclude=lists)
    monkeypatch.setattr("fewmax._core.exact.filters.is_plain_array", lambda tensor: is_plain)
    for exclude in (matrix.to_sparse_csr(), matrix.to_sparse()):
        torch.testing.assert_close(head.topk(hidden, 8, exclude=exclude), expected)
    for_all = head.topk(hidden, 8, exclude=matrix[:1].to_sparse_csr())
    torch.testing.assert_close(for_all, head.topk(hidden, 8, exclude=lists[:1, :1]))
    for wrong in (matrix[:2], matrix[:, 1:]):
        with pytest.raises(ValueError, match=r"expected \(6, 700\)"):
            head.topk(hidden, 8, exclude=wrong.to_sparse_csr())


@each_head
@pytest.mark.parametrize("ignore_index", [-100, 0])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_query_gets_what_it_gets_in_a_batch(options, ignore_index, shape):
    head = random_head(ignore_index=ignore_index, **options)
    hidden = torch.randn(2, D, dtype=head.weight.dtype)
    best, query = head.topk(hidden, V)[1], hidden[0].view(*shape, D)
    some = best[:, :6].where(torch.arange(6) % 2 == 0, ignore_index)
    for exclude in (None, some, best[:, 3:]):
        expected = head.topk(hidden, 5, exclude=exclude)
        found = head.topk(
            query, 5, exclude=None if exclude is None else exclude[0].view(*shape, -1)
        )
        torch.testing.assert_close(found, [part[0].view(*shape, 5) for part in expected])
    for target in (torch.tensor([5, 9]), torch.tensor([5, ignore_index])):
        torch.testing.assert_close(
            head.score(hidden, target), head.score(hidden, target[:, None])[:, 0]
        )
    for wrong in (-3, V):
        with pytest.raises(IndexError, match=f"excluded class {wrong} is out of range"):
            head.topk(query, 5, exclude=torch.full((*shape, 1), wrong))
        with pytest.raises(IndexError, match=f"target {wrong} is out of range"):
            head.score(query, torch.full(shape, wrong))


def test_scores_that_float32_cannot_tell_apart_are_ranked():
    head = Head(1, V)
    head.weight.data[:, 0], head.bias.data[:] = -torch.arange(V) / 2**30, -10
    assert head.rank(torch.ones(1), torch.arange(V)).tolist() == list(range(1, V + 1))


def test_what_is_not_finite_ranks_last():
    head, hidden = random_head(), torch.randn(3, D)
    best, exclude = head.topk(hidden, 1)[1][:, 0], torch.tensor([[0, 0, 1]])
    hidden[0], head.bias.data[[int(best[1]), 2]], head.bias.data[3] = math.nan, -math.inf, math.nan
    assert head.rank(hidden, best, exclude=exclude).tolist() == [V - 2, V - 2, 2]


def test_rank_leaves_out_the_padding_class_as_topk_does():
    head, hidden = random_head(ignore_index=0), torch.randn(2, 3, D)
    head.bias.data[0], history = 100, torch.randint(V, (2, 1, 30))
    indices = head.topk(hidden, 4, exclude=history)[1]
    assert (head.rank(hidden, indices, exclude=history) == torch.arange(1, 5)).all()
    assert head.rank(hidden[:0], indices[:0], exclude=history[:0]).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("allowed", "message"),
    [
        (torch.arange(V), "booleans"),
        ([True] * V, "got list"),
        (torch.ones(N, V).bool(), r"shape \(5, 700\)"),
    ],
)
def test_a_wrong_mask_is_named(allowed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        random_head().topk(torch.randn(N, D), 3, allowed=allowed)


def test_nothing_of_the_tables_length_is_made():
    head, hidden = random_head(3000, loss=losses.GBCE(), dtype=torch.bfloat16), torch.randn(2, D)
    with torch.no_grad(), LargestResult() as results:
        head.topk(hidden, 5), head.rank(hidden, torch.arange(2)), head.nll(hidden, torch.arange(2))
    assert 0 < results.largest < 1000


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_ties_rank_last_where_torch_rounds_its_products(precision):
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ in ("mm", "addmm") and args[-1].dtype == torch.float32:
                args = (*args[:-2], *(factor.bfloat16().float() for factor in args[-2:]))
            return op(*args, **(kwargs or {}))

    head = Head(64, V, backend="torch")
    head.weight.data[:] = torch.randn(64)
    torch.set_float32_matmul_precision(precision)
    try:
        with Rounding():
            assert (head.rank(torch.randn(20, 64), torch.arange(20)) == V).all()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("options", [{}, {"loss": losses.Softmax()}], ids=str)
def test_a_loss_takes_a_sparse_exclude_too(options):
    head, hidden, target = Head(D, V, **options), torch.randn(N, D), torch.arange(N)
    lists = torch.rand(N, V).argsort()[:, :400].sort().values
    found = []
    for exclude in (lists, torch.zeros(N, V).scatter(1, lists, 1).to_sparse_csr(), None):
        torch.manual_seed(1)
        found.append(copy.deepcopy(head)(hidden, target, exclude=exclude))
    assert found[0] == found[1] < found[2]
