"""A head grows with its sampler, its optimizer and its tied layers, whole or not at all."""

import copy

import pytest
import torch
from reference import assert_near
from torch import nn

import fewmax
from fewmax import Candidates, Head, losses, optim
from fewmax.optim.growth import SECOND_MOMENTS
from fewmax.samplers import (
    HardNegatives,
    InBatch,
    LogUniform,
    Mixed,
    Online,
    Sampler,
    Uniform,
    Unigram,
)

V, MORE, D, K = 30, 41, 4, 6
HIDDEN = torch.linspace(-1, 1, 3 * D).view(3, D)


class Fixed(Sampler):
    def __init__(self, num_classes):
        super().__init__(num_classes, K)
        self.register_buffer("counts", torch.arange(1.0, num_classes + 1))

    def forward(self, target, *, hidden=None, generator=None):
        ids = self.counts.multinomial(K, True, generator=generator)
        return Candidates(ids, self.log_q(ids), self.log_q(target.clamp(min=0)))

    def log_q(self, ids):
        return (K * self.counts[ids] / self.counts.sum()).log()


class Growing(Fixed):
    def with_num_classes(self, num_classes):
        (grown := Growing(num_classes)).counts[: self.num_classes] = self.counts
        return grown


SAMPLERS = {
    "default": lambda size: None,
    "unigram": lambda size: Unigram([100 // (1 + 7 * i % V) for i in range(size)], K),
    "log-uniform": lambda size: LogUniform(size, K, draw="independent"),
    "online": lambda size: Online(size, K, memory=50),
    "mixed": lambda size: Mixed(InBatch(size, memory=50), Uniform(size, K)),
    "own": Growing,
}


def new_sampler(name, size):
    return HardNegatives(SAMPLERS["unigram"](size)) if name == "hard" else SAMPLERS[name](size)


class Model(nn.Module):
    def __init__(self, size, name="unigram", sparse=True, bias=True, dtype=None, **options):
        super().__init__()
        self.embedding = nn.Embedding(size, D, sparse=sparse, dtype=dtype)
        sampler = new_sampler(name, size)
        self.head = Head.from_embedding(self.embedding, bias=bias, sampler=sampler, **options)

    def forward(self, ids, **options):
        return self.head(self.embedding(ids), ids.roll(1), **options)


def train(model, optimizer, steps=3, limit=V):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(torch.randint(limit, (8,)))).backward()
        optimizer.step()
    return loss


def trained(*arguments, **options):
    model = Model(V, *arguments, **options)
    train(model, optimizer := optim.AdamW(model.parameters(), 0.05))
    return model, optimizer


def scores(head, size=V):
    return head.score(HIDDEN, torch.arange(size).expand(3, -1)).detach()


# Scores that include log Q ask the most of a change of sampler. `HardNegatives` has none such.
each_sampler = pytest.mark.parametrize(
    ("name", "loss", "bias"),
    [("hard", None, True), ("default", None, True)]
    + [(name, losses.NegativeSampling(), bias) for name in SAMPLERS for bias in (True, False)],
)


@each_sampler
def test_old_classes_keep_their_scores_and_new_ones_train(name, loss, bias):
    model, optimizer = trained(name, loss=loss, bias=bias)
    weight = model.head.weight
    held = train(model, optimizer, 1)  # its graph holds the accumulators of the old shape
    before = scores(model.head)
    model.head.resize_(MORE, optimizer=optimizer)
    assert model.embedding.weight is weight is model.head.weight
    assert model.embedding.num_embeddings == model.head.num_classes == len(weight) == MORE
    after = scores(model.head, MORE)
    assert_near(after[:, :V], before)
    assert ((after[:, V:] - before.mean(1, keepdim=True)).abs() < 0.5 * before.std()).all()
    assert len(after[0, V:].unique()) == MORE - V
    start = weight[V:].clone()
    train(model, optimizer, 40)  # no new class is a target or an input, so it was drawn
    assert (weight[V:] != start).any(1).float().mean() > 0.7
    assert train(model, optimizer, limit=MORE).isfinite()
    assert held.isfinite()
    (fresh := Model(MORE, name, loss=loss, bias=bias)).load_state_dict(model.state_dict())
    assert torch.equal(scores(fresh.head, MORE), scores(model.head, MORE))


OPTIMIZERS = {
    "AdamW": lambda each: optim.AdamW(each, 0.05, weight_decay=0.5),
    "RowAdam": lambda each: optim.RowAdam(each, 0.05, weight_decay=0.5),
    "RowAdagrad": lambda each: optim.RowAdagrad(each, 0.05, initial_accumulator_value=0.3),
    "SparseAdam": lambda each: torch.optim.SparseAdam(list(each), 0.05),
    "SGD": lambda each: torch.optim.SGD(each, 0.05, momentum=0.9),
    "Adagrad": lambda each: torch.optim.Adagrad(each, 0.05, initial_accumulator_value=0.3),
    "dense Adam": lambda each: torch.optim.Adam(each, 0.05, amsgrad=True),
    "dense Rprop": lambda each: torch.optim.Rprop(each, 0.05),
    "dense AdamW": lambda each: optim.AdamW(each, 0.05),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_if_the_new_rows_had_been_there_and_idle(name):
    small, large = (Model(size, sparse="dense" not in name) for size in (V, MORE))
    large.load_state_dict(small.state_dict())
    pairs = [(model, OPTIMIZERS[name](model.parameters())) for model in (small, large)]
    for step in range(8):
        size = V if step < 4 else MORE
        drawn = Uniform(size, K)((ids := torch.randint(size, (8,))).roll(1))
        for model, _ in pairs:
            model(ids, candidates=drawn).backward()
        if step == 3:  # with gradients in flight
            small.head.resize_(MORE, optimizer=pairs[0][1])
        for _, optimizer in pairs:
            optimizer.step()
            optimizer.zero_grad()
        if step == 3:  # but for their second moments, and the decay that they have missed
            for ours, theirs in zip(small.parameters(), large.parameters(), strict=True):
                theirs.data[V:], state = ours.data[V:], pairs[1][1].state[theirs]
                for key in state.keys() & {*SECOND_MOMENTS, "last_step"}:
                    state[key][V:] = pairs[0][1].state[ours][key][V:]
                if "last_decay" in state and "dense" not in name:
                    marks = pairs[0][1].state[ours]["last_decay"]
                    assert (marks[V:] > 0).all()
                    state["last_decay"][V:] = marks[V:]
    for ours, theirs in zip(small.parameters(), large.parameters(), strict=True):
        assert_near(ours, theirs)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RowAdam, torch.optim.Adam])
def test_late_in_a_run_a_new_row_takes_about_the_step_of_an_old_one(kind):
    head = Head(D, V, bias=False)
    optimizer = kind(head.parameters(), 0.001, weight_decay=0)
    for number in range(300):
        if number == 299:
            head.resize_(MORE, optimizer=optimizer)
        before, head.weight.grad = head.weight.detach().clone(), torch.ones_like(head.weight)
        optimizer.step()
    moves = before - head.weight
    assert 0 < moves[V:].min() <= moves[V:].max() < 1.5 * moves[:V].min()


def by_state(model, optimizer, large, its_optimizer, folder):
    large.load_state_dict(copy.deepcopy(model.state_dict()))
    its_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def by_checkpoint(model, optimizer, large, its_optimizer, folder):
    fewmax.distributed.save(model, folder, optimizer)
    fewmax.distributed.load(large, folder, its_optimizer)


@pytest.mark.parametrize("load", [by_state, by_checkpoint])
@each_sampler
def test_to_load_a_smaller_checkpoint_is_to_load_and_resize(load, name, loss, bias, tmp_path):
    options = {"loss": loss, "bias": bias}
    (model, optimizer), large = trained(name, **options), Model(MORE, name, **options)
    model.head.retire_([V - 1] if name in ("unigram", "online", "hard") else [])
    before, its_optimizer = scores(model.head, V - 1), optim.AdamW(large.parameters())
    load(model, optimizer, large, its_optimizer, tmp_path)
    assert_near(scores(large.head, V - 1), before)
    todays = new_sampler(name, MORE) if name in ("unigram", "hard") else None
    model.head.resize_(MORE, optimizer=optimizer, sampler=todays)
    torch.testing.assert_close(large.state_dict(), model.state_dict())
    torch.testing.assert_close(*(each.state_dict()["state"] for each in (optimizer, its_optimizer)))


def test_a_smaller_state_leaves_todays_counts_and_brings_those_that_were_learned():
    def build(counts):
        parts = Unigram(counts, K), Online(len(counts), K, memory=50)
        return Head(D, len(counts), sampler=Mixed(*parts))

    small, large = build(torch.ones(V)), build(todays := torch.arange(1.0, MORE + 1))
    small(HIDDEN, torch.tensor([4, 4, 9]))
    large.load_state_dict(small.state_dict())
    assert_near(large.sampler.parts[0].log_prior().exp(), todays / todays.sum())
    assert large.sampler.parts[1].counts[[4, 9]].tolist() == [2, 1]


def new_share(head, hidden, old):
    """The new classes' mean probability, as a multiple of their share of the live classes."""
    probabilities = head.log_prob(hidden).detach().exp()
    new = head.num_classes - old
    return probabilities[:, old:].sum(1).mean() / (new / (probabilities[0] > 1e-12).sum())


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NegativeSampling()])
@pytest.mark.parametrize("count", [1, 900])
@pytest.mark.parametrize("mask", [-100, -1e4, torch.finfo().min, -torch.inf, "retired"])
def test_masked_classes_do_not_change_how_new_ones_start(mask, count, loss):
    small, large = (Head(D, size, loss=loss, sampler=Uniform(size, K)) for size in (1000, 1020))
    small.weight.data[:count] = 9
    if mask == "retired":
        small.retire_(range(count))
    else:
        small.bias.data[:count] = mask
    large.load_state_dict(small.state_dict())
    for grown in (large, small.resize_(1020)):
        assert 0.7 < new_share(grown, HIDDEN / 4, 1000) < 1.1


def test_a_new_rows_second_moment_ignores_rows_that_never_had_a_gradient():
    head = Head(D, V, bias=False)
    optimizer = torch.optim.Adam(head.parameters())
    head.weight.grad = (torch.arange(V) >= V - 3)[:, None] * torch.ones(V, D)
    optimizer.step()
    head.resize_(MORE, optimizer=optimizer)
    moments = optimizer.state[head.weight]["exp_avg_sq"]
    assert_near(moments[V:], moments[V - 1].expand(MORE - V, D) / 2)


@pytest.mark.parametrize("order", [("head", "embedding"), ("embedding", "head")])
@pytest.mark.parametrize("scale", [10, 40])
def test_new_classes_of_a_cosine_head_take_no_more_than_their_share(scale, order):
    def build(size):
        parts = {"embedding": nn.Embedding(size, 32)}
        parts["head"] = Head.from_embedding(parts["embedding"], cosine=True, scale=scale)
        return nn.ModuleDict({name: parts[name] for name in order})

    small, large, common = build(2000), build(2200), torch.randn(32)
    small.head.weight.data += 0.3 * common  # as in training, queries lean toward the mean row
    hidden = torch.randn(300, 32) + common
    large.load_state_dict(small.state_dict())
    for grown in (large.head, small.head.resize_(2200)):
        assert grown.log_prob(hidden).exp()[:, 2000:].sum(1).mean() < 1.3 * 200 / 2200


def test_a_smaller_state_can_be_assigned_and_a_sampler_that_cannot_grow_stays():
    small = Head(D, V, loss=losses.GBCE(), sampler=Fixed(V))
    large = Head(D, MORE, loss=losses.GBCE(), sampler=Fixed(MORE), device="meta")
    large.load_state_dict(small.state_dict(), assign=True)
    assert_near(scores(large), scores(small))
    assert large.sampler.counts.equal(Fixed(MORE).counts)
    with pytest.raises(RuntimeError, match="size mismatch"):
        small.load_state_dict(large.state_dict())


def test_the_smaller_state_of_a_torch_optimizer_is_fitted_by_resize():
    small, large = (Model(size, sparse=False) for size in (V, MORE))
    saved, optimizer = (torch.optim.Adam(model.parameters()) for model in (small, large))
    train(small, saved)
    by_state(small, saved, large, optimizer, None)
    large.head.resize_(MORE, optimizer=optimizer)
    moments = optimizer.state[large.head.weight]["exp_avg"]
    assert moments[:V].equal(saved.state[small.head.weight]["exp_avg"])
    assert not moments[V:].any()
    assert train(large, optimizer, limit=MORE).isfinite()


def test_a_default_memory_grows_and_keeps_the_order_of_its_targets(monkeypatch):
    monkeypatch.setattr("fewmax.samplers.counting.MIN_MEMORY", 1)
    (sampler := Online(2, K))(torch.tensor([1, 1, 0, 0, 0, 0, 0, 0]))
    sampler(torch.tensor([1, 1, 1]))
    (grown := sampler.with_num_classes(3))(torch.full((6,), 2))
    assert grown.counts[:3].tolist() == [3, 3, 6]
    Online(3, K).load_state_dict(grown.state_dict())


def test_a_linear_layer_and_a_second_head_grow_too():
    linear = nn.Linear(D, V, dtype=torch.bfloat16)
    heads = [Head.from_linear(linear, loss=loss) for loss in (losses.Softmax(), None)]
    before = linear(HIDDEN.bfloat16())
    for head in heads:
        assert head.resize_(MORE)(HIDDEN.bfloat16(), torch.tensor([0, V, MORE - 1])).isfinite()
    assert linear.out_features == len(linear.bias) == MORE
    assert linear(HIDDEN.bfloat16())[:, :V].equal(before)


@pytest.mark.parametrize("name", ["unigram", "mixed", "online", "hard"])
def test_retired_classes_stay_retired_and_those_at_the_end_can_go(name):
    model, optimizer = trained(name)
    head = model.head.retire_([20]).resize_(MORE, optimizer=optimizer)
    assert head.retired.nonzero().tolist() == [[20]]
    model(torch.arange(V, MORE)).backward()
    before = scores(head, 20)
    head.retire_(range(20, MORE)).resize_(20, optimizer=optimizer)
    assert scores(head, 20).equal(before)
    assert "retired" not in head.state_dict()
    optimizer.step()
    assert train(model, optimizer, limit=20).isfinite()


def test_a_new_sampler_may_be_given():
    head = Head(D, V, loss=losses.NegativeSampling(), sampler=Fixed(V)).retire_([V - 1]).eval()
    before = scores(head, V - 1)
    with pytest.raises(NotImplementedError, match="sampler="):
        head.resize_(MORE)
    head.resize_(MORE, sampler=(sampler := Uniform(MORE, K)))
    assert head.sampler is sampler
    assert not sampler.training
    assert sampler.log_q(torch.tensor(V - 1)) < -80
    assert_near(scores(head, V - 1), before)


def test_new_hard_negatives_take_over_the_clusters_and_need_a_loss_that_suits(monkeypatch):
    monkeypatch.setattr("fewmax.samplers.hard_negatives.sampler.MIN_CLUSTERED", 1)
    head = trained("hard")[0].head
    grown = copy.deepcopy(head).resize_(MORE).sampler.state_dict()
    given = head.resize_(MORE, sampler=HardNegatives(Uniform(MORE, K))).sampler.state_dict()
    assert (grown["cluster_slots"] >= 0).any()
    assert all(given[key].equal(grown[key]) for key in grown if not key.startswith("base."))
    with pytest.raises(ValueError, match="under an adaptive sampler"):
        (head := Head(D, V, loss=losses.GBCE())).resize_(MORE, sampler=new_sampler("hard", MORE))
    assert head.num_classes == len(head.weight) == V


def failing(*arguments):
    raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda head, own: {"num_classes": V - 2}, ValueError, "the live class 28"),
        (lambda head, own: {"num_classes": 0}, ValueError, "at least 1"),
        (lambda head, own: {"num_classes": 40.0}, TypeError, "an integer"),
        (lambda head, own: {"num_classes": 10**13}, MemoryError, "GB more memory"),
        (
            lambda head, own: {"optimizer": optim.AdamW([nn.Parameter(HIDDEN)])},
            ValueError,
            "holds none",
        ),
        (
            lambda head, own: {"optimizer": optim.AdamW([head.bias])},
            ValueError,
            "the head's weight",
        ),
        (lambda head, own: {"optimizer": torch.optim.LBFGS([head.weight])}, ValueError, "by row"),
        (lambda head, own: {"optimizer": [own, "adam"]}, TypeError, "must be an optimizer"),
        (lambda head, own: {"sampler": Uniform(V, K)}, ValueError, "the head needs 41"),
        (lambda head, own: vars(head).update(ignore_index=V), ValueError, "ignore_index is 30"),
        (
            lambda head, own: vars(head.sampler).update(with_num_classes=failing),
            RuntimeError,
            "out of memory",
        ),
    ],
)
def test_bad_input_changes_nothing(change, error, message):
    model, optimizer = trained()
    head = model.head.retire_([V - 1])

    def everything():
        return model.state_dict(), optimizer.state_dict()["state"], head.weight.grad.to_dense()

    before = copy.deepcopy(everything())
    with pytest.raises(error, match=message):
        head.resize_(
            **{"num_classes": MORE, "optimizer": optimizer} | (change(head, optimizer) or {})
        )
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert head.num_classes == head.sampler.num_classes == model.embedding.num_embeddings == V
