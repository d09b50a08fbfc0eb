"""Retired classes take no part in training, and what is left is a head of the live ones."""

import copy
import io
import pickle

import pytest
import torch
from reference import assert_near
from torch.optim import swa_utils

import fewmax
from fewmax import Candidates, Head, losses, samplers
from fewmax.samplers import InBatch, LogUniform, Mixed, Online, Sampler, Uniform, Unigram

V, D, K = 60, 4, 6
CLASSES = torch.arange(V)
COUNTS = [1000 // (1 + 7 * i % V) for i in range(V)]
GONE, LIVE = CLASSES[CLASSES % 5 != 2], CLASSES[CLASSES % 5 == 2]


class Unaware(Sampler):
    """Knows nothing of retiring."""

    def forward(self, target, *, hidden=None, generator=None):
        shape = (len(target), self.num_samples)
        ids = torch.randint(self.num_classes, shape, generator=generator)
        return Candidates(ids, self.log_q(ids), self.log_q(target))

    def log_q(self, ids):
        return torch.full(ids.shape, self.num_samples / self.num_classes).log()


BUILT_IN = {
    "uniform": lambda: Uniform(V, K, per_example=True),
    "unigram": lambda: Unigram(COUNTS, K, per_example=True),
    "independent": lambda: LogUniform(V, K, draw="independent", per_example=True),
    "online": lambda: Online(V, K, memory=100, per_example=True),
    "mixed": lambda: Mixed(
        Online(V, 2, memory=100, per_example=True), Unigram(COUNTS, K - 2, per_example=True)
    ),
}
SAMPLERS = BUILT_IN | {
    "shared": lambda: Unigram(COUNTS, K),
    "in-batch": lambda: Mixed(InBatch(V, memory=100), Uniform(V, K)),
    "own": lambda: Unaware(V, 20),
    "hard": lambda: samplers.HardNegatives(Unigram(COUNTS, K)),
}


def used_head(name="shared", **options):
    head = Head(D, V, sampler=SAMPLERS[name](), **options)
    for _ in range(V if name == "hard" else 3):  # until each class is in a cluster
        head(torch.randn(V, D), CLASSES)
    return head


def draws(head, count=5):
    return head.sampler(LIVE[:1].expand(count), generator=torch.Generator().manual_seed(0))


def scores(head, ids=LIVE):
    return head.score(torch.ones(1, D), ids[None]).detach()


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_whole_draw_goes_to_live_classes_and_follows_q(name):
    head = used_head(name).retire_(GONE).eval()
    drawn, q = draws(head, 4000), head.sampler.log_q(CLASSES).exp()
    counts = drawn.ids.flatten().bincount(minlength=V)
    assert not counts[GONE].any()
    assert q[LIVE].sum() == pytest.approx(K, rel=1e-5) == q.sum()
    assert_near(drawn.log_q.exp(), q[drawn.ids])
    assert ((counts - 4000 * q).abs() < 5 * (4000 * q).sqrt() + 1).all()


@pytest.mark.parametrize("name", SAMPLERS)
def test_no_gradient_names_a_retired_row(name, backend):
    head = used_head(name, sparse=True, backend=backend).retire_(GONE)
    target = torch.stack([LIVE, LIVE.roll(1)], 1).masked_fill(torch.rand(len(LIVE), 2) < 0.3, -100)
    for given, include in ((target[:, 0], None), (target, None), (LIVE, CLASSES[None, :9])):
        head(torch.randn(len(LIVE), D), given, include=include).backward()
    for parameter in head.parameters():
        grad = parameter.grad.coalesce()
        assert torch.isin(grad.indices(), LIVE).all()
        assert grad.values().isfinite().all()


@pytest.mark.parametrize("source", ["sampler", "given", "included", "exhaustive"])
def test_with_every_class_a_candidate_the_loss_is_the_softmax_of_the_live(source, backend):
    loss = losses.Softmax() if source == "exhaustive" else None
    head = Head(D, V, loss=loss, backend="auto" if loss else backend).retire_(GONE)
    hidden, options = torch.randn(len(LIVE), D), {}
    if source in ("given", "included"):
        options["candidates"] = Uniform(V, V if source == "given" else 3)(LIVE)
    if source == "included":
        options["include"] = CLASSES[None]
    logits = (hidden @ head.weight.T + head.bias)[:, LIVE].double()
    expected = -logits.log_softmax(1).diagonal().mean()
    actual = head(hidden, LIVE, **options)
    assert_near(actual, expected)
    assert_near(*(torch.autograd.grad(each, head.weight)[0] for each in (actual, expected)))


def test_a_full_logistic_loss_is_that_of_the_live():
    head, hidden = Head(D, V, loss=losses.FullLogistic(), bias=False), torch.randn(len(LIVE), D)
    logits = hidden @ head.weight[LIVE].T
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.eye(len(LIVE)))
    assert_near(head.retire_(GONE)(hidden, LIVE), len(LIVE) * expected)


@pytest.mark.parametrize("name", ["unigram", "mixed", "own", "hard"])
def test_at_the_distribution_of_the_live_the_mean_gradient_is_zero(name):
    head, p = used_head(name, reduction="none").retire_(GONE).eval(), torch.arange(1.0, 13) / 78
    head.bias.data.fill_(3)[LIVE] = p.log()
    target = LIVE.repeat_interleave(1000 * torch.arange(1, 13))
    head(torch.zeros(len(target), D), target).mean().backward()
    assert (head.bias.grad[LIVE].abs() < 4 * (p / len(target)).sqrt()).all()


@pytest.mark.parametrize("loss", [None, losses.Softmax()])
def test_a_retired_target_is_named_but_padding_may_be_retired(loss):
    head = Head(D, V, loss=loss, ignore_index=0).retire_([0, 9])
    assert head(torch.ones(2, D), torch.tensor([0, 2])).isfinite()
    for target in ([2, 9], [[2, 0], [3, 9]]):
        with pytest.raises(ValueError, match="target 9 is a retired class"):
            head(torch.ones(2, D), torch.tensor(target))
    with pytest.raises(IndexError, match="out of range"):
        head.retire_([V - 1])(torch.ones(1, D), torch.tensor([V]))


@pytest.mark.parametrize("name", ["uniform", "unigram", "independent"])
def test_restoring_gives_the_first_draws_and_state_again(name):
    head = used_head(name)
    state, before = copy.deepcopy(head.state_dict()), draws(head)
    assert head.retire_(GONE).restore_(GONE[:5]).retired.nonzero()[:, 0].equal(GONE[5:])
    torch.testing.assert_close(head.restore_(GONE).state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(vars(draws(head)), vars(before), rtol=0, atol=0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("loss", [losses.NegativeSampling(), losses.GBCE(1.0)])
def test_scores_that_include_log_q_are_kept(loss, bias):
    head, other = (used_head(loss=loss, bias=bias) for _ in range(2))
    before, keys = scores(head, CLASSES), head.state_dict().keys()
    assert_near(scores(head.retire_(GONE[:9]).retire_(GONE)), before[:, LIVE])
    other.load_state_dict(head.state_dict())
    for each in (head, other):
        assert len(list(each.parameters())) == 1 + bias
        assert_near(scores(each.restore_(GONE), CLASSES), before)
        assert each.state_dict().keys() == keys


def through_a_file(head, other, folder):
    torch.save(head.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


def through_a_checkpoint(head, other, folder):
    fewmax.distributed.save(head, folder)
    fewmax.distributed.load(other, folder)
    return other


def assigned_from_meta(head, other, folder):
    other.to("meta").load_state_dict(copy.deepcopy(head.state_dict()), assign=True)
    return other


def averaged(head, other, folder):
    average = swa_utils.AveragedModel(head, avg_fn=lambda a, b, n: a, use_buffers=True)
    average.update_parameters(head)
    return average.module


def pickled(head, other, folder):
    return pickle.loads(pickle.dumps(head)).double().float()


@pytest.mark.parametrize("name", ["unigram", "mixed"])
@pytest.mark.parametrize(
    "store", [through_a_file, through_a_checkpoint, assigned_from_meta, averaged, pickled]
)
@pytest.mark.parametrize("gone", [GONE, GONE[:0]], ids=["some", "none"])
def test_the_stored_classes_are_retired_and_no_others(name, store, gone, tmp_path):
    head = used_head(name).retire_(gone).eval()
    assert ("retired" in head.state_dict()) == bool(len(gone))
    other = store(head, used_head(name).retire_([2]), tmp_path).eval()
    assert other.retired.nonzero()[:, 0].equal(gone)
    torch.testing.assert_close(vars(draws(other)), vars(draws(head)), rtol=0, atol=0)


def test_a_part_of_a_state_leaves_the_retired_alone():
    head = used_head().retire_(GONE)
    head.load_state_dict({}, strict=False)
    head.to("meta").to_empty(device="cpu")
    assert head.retired.nonzero()[:, 0].equal(GONE)
    assert torch.isin(draws(head).ids, LIVE).all()


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([3, V], IndexError, "class 60 is out of range"),
        ([3, -1], IndexError, "class -1 is out of range"),
        ([1.0], TypeError, "must hold integers"),
        (torch.ones(V, dtype=torch.bool), TypeError, "must hold integers"),
        (CLASSES[1:], ValueError, "all 60 classes"),
    ],
)
def test_bad_ids_change_nothing(ids, error, message):
    head = used_head().retire_([0])
    before = draws(head)
    with pytest.raises(error, match=message):
        head.retire_(ids)
    assert head.retired.sum() == 1
    assert draws(head).ids.equal(before.ids)


def test_a_refused_state_leaves_the_live_draw_as_it_was():
    head = used_head("unigram").retire_(set(GONE.tolist()))
    before, other = draws(head), Unigram(COUNTS, K, draw="independent")
    with pytest.raises(RuntimeError, match="not stratified"):
        head.sampler.load_state_dict(other.state_dict())
    torch.testing.assert_close(vars(draws(head)), vars(before), rtol=0, atol=0)


def test_a_compiled_head_follows_each_change():
    head, hidden = Head(D, V, sampler=Uniform(V, V)), torch.randn(len(LIVE), D)
    compiled = torch.compile(head, backend="eager", fullgraph=True)
    for change in (lambda: head.retire_(GONE[:9]), lambda: head.retire_(GONE).resize_(V + 1)):
        change()
        assert_near(compiled(hidden, LIVE), head(hidden, LIVE))


def test_a_part_that_fails_leaves_the_others_as_they_were():
    class Failing(Unaware):
        def observe_retired(self, retired):
            if retired is not None:
                raise MemoryError

    head = Head(D, V, sampler=Mixed(Unigram(COUNTS, K), Failing(V, 1)))
    before = head.sampler.log_q(CLASSES)
    with pytest.raises(MemoryError):
        head.retire_(GONE)
    assert not head.retired.any()
    assert head.sampler.log_q(CLASSES).equal(before)


def test_a_head_that_starts_anew_gives_restored_classes_their_frequencies():
    head = Head(D, V, loss=losses.NegativeSampling(), sampler=Unigram(COUNTS, K)).retire_(GONE)
    head.reset_parameters()
    scores = head.restore_(GONE).score(torch.zeros(D), CLASSES)
    assert_near(scores, (torch.tensor(COUNTS) / sum(COUNTS)).log())


DECAYING = {
    "sparse AdamW": fewmax.optim.AdamW,
    "sparse RowAdam": fewmax.optim.RowAdam,
    "sparse RowAdagrad": fewmax.optim.RowAdagrad,
    "dense AdamW": fewmax.optim.AdamW,
    "torch's AdamW": torch.optim.AdamW,
    "torch's SGD": torch.optim.SGD,
}


@pytest.mark.parametrize("name", DECAYING)
def test_weight_decay_spares_retired_classes(name):
    head = Head(D, V, sampler=Uniform(V, K), sparse="sparse" in name).retire_(GONE)
    head = copy.deepcopy(head)
    optimizer = DECAYING[name](head.parameters(), 0.01, weight_decay=1)
    before = copy.deepcopy(head.state_dict())

    def step(target, factor=1):
        optimizer.zero_grad()
        optimizer.step(lambda: (factor * head(torch.randn(len(target), D), target)).backward())

    for _ in range(48):
        step(LIVE)
    for key in ("weight", "bias"):
        assert getattr(head, key)[GONE].equal(before[key][GONE])
    assert (head.bias[LIVE] > 0.8 * before["bias"][LIVE]).all()
    head.restore_(GONE)
    step(GONE, factor=0)  # they owe the decay of this step alone
    for key in ("weight", "bias"):
        assert_near(getattr(head, key)[GONE], 0.99 * before[key][GONE])


def test_a_retired_class_still_trains_as_an_input():
    embedding = torch.nn.Embedding(V, D)
    head, before = Head.from_embedding(embedding).retire_(GONE), embedding.weight.detach().clone()
    head(embedding(GONE[:1]), LIVE[:1]).backward()
    torch.optim.AdamW(head.parameters()).step()
    assert (head.weight != before).any(1)[GONE].nonzero().tolist() == [[0]]


@pytest.mark.parametrize("size", [V, V + 5])
@pytest.mark.parametrize("loss", [losses.Softmax(), losses.NegativeSampling()])
def test_a_state_that_is_loaded_under_inference_mode_trains(loss, size):
    def build(size):
        head = Head(D, size, loss=loss, sampler=Online(size, K, memory=50), bias=False)
        return head, fewmax.optim.AdamW(head.parameters())

    def step(head, optimizer):
        torch.manual_seed(0)
        head(torch.randn(len(LIVE), D), LIVE).backward()
        optimizer.step()
        return head.state_dict()

    trained, loaded = build(V), [build(size), build(size)]
    step(trained[0].retire_(GONE), trained[1])
    for pair, is_inference in zip(loaded, (False, True), strict=True):
        with torch.inference_mode(is_inference):
            for part, source in zip(pair, trained, strict=True):
                part.load_state_dict(copy.deepcopy(source.state_dict()))
    torch.testing.assert_close(*(step(*pair) for pair in loaded))
    assert not loaded[1][0].restore_(GONE).retired.any()


def test_a_sampler_from_which_another_head_has_retired_classes_is_refused():
    sampler = SAMPLERS["mixed"]()
    first, second = Head(D, V, sampler=sampler).retire_(GONE), Head(D, V, sampler=sampler)
    with pytest.raises(ValueError, match="a sampler of its own"):
        second(torch.ones(1, D), GONE[:1])
    first.restore_(GONE)
    assert second(torch.ones(1, D), GONE[:1]).isfinite()
