"""Samplers that are written on the documented methods alone: they learn, mix, look and grow."""

import pytest
import torch
from reference import assert_near
from torch import nn

import fewmax
from fewmax import Candidates, Head, TwoTowerHead
from fewmax.samplers import InBatch, LogUniform, Mixed, Online, Sampler, Uniform, Unigram

V = 4
CLASSES = torch.arange(V)


class Running(Sampler):
    """q follows all targets so far, each class starting with one."""

    def __init__(self, num_classes, num_samples):
        super().__init__(num_classes, num_samples)
        self.register_buffer("counts", torch.ones(num_classes))

    def log_q(self, ids):
        return (self.num_samples * self.counts[ids] / self.counts.sum()).log()

    def draw_before_update(self, target, hidden, generator):
        ids = self.counts.multinomial(self.num_samples, True, generator=generator)
        return Candidates(ids, self.log_q(ids), self.log_q(target))

    def update_after_draw(self, target, hidden):
        if self.training:
            self.counts += target.bincount(minlength=self.num_classes)

    def with_num_classes(self, num_classes):
        grown = Running(num_classes, self.num_samples)
        grown.counts[: self.num_classes] = self.counts
        return grown


class FromModel(Sampler):
    """Each example draws from the softmax of its own scores."""

    table = None

    def observe_table(self, weight, bias, class_ids):
        self.table = (weight, bias, class_ids)

    def forward(self, target, *, hidden=None, generator=None):
        ids = self.log_p(hidden).exp().multinomial(1, generator=generator)
        own = self.log_q_in_draw(target.view(len(hidden), -1), target, hidden)
        return Candidates(ids, self.log_q_in_draw(ids, target, hidden), own.view(target.shape))

    def log_p(self, hidden):
        if self.table is None:
            return self.log_q(CLASSES).expand(len(hidden), V)
        return nn.functional.linear(hidden.detach(), *self.table[:2]).log_softmax(1)

    def log_q_in_draw(self, ids, target, hidden):
        return self.log_p(hidden).gather(1, ids)

    def log_q(self, ids):
        return torch.full(ids.shape, 1 / V).log()


def test_a_learning_sampler_updates_once_and_after_the_mixtures_draw():
    own, target = Running(V, 3), torch.tensor([0, 0, 0, 1])
    mixed = Mixed(Mixed(own), Uniform(V, 2))
    for steps, sampler in enumerate([mixed, own, mixed, mixed]):
        counts = 1 + steps * target.bincount(minlength=V)
        q = 3 * counts / counts.sum() + (sampler is mixed) * 2 / V
        drawn = sampler(target)
        assert_near(drawn.log_q.exp(), q[drawn.ids])
        assert_near(drawn.target_log_q.exp(), q[target])
    mixed.eval()(target)
    assert own.counts.tolist() == [13, 5, 1, 1]


@pytest.mark.parametrize("lists", [(), (2,)], ids=str)
def test_a_mixture_has_each_examples_own_q(lists):
    head = Head(2, V, sampler=Mixed(FromModel(V, 1), Uniform(V, 2)))
    hidden, target = 3 * torch.randn(5, 2), torch.randint(V, (5, *lists))
    head(hidden, target)
    drawn, q = head.sampler(target, hidden=hidden), head.log_prob(hidden).exp() + 2 / V
    assert_near(drawn.log_q.exp(), q.gather(1, drawn.ids))
    assert_near(drawn.target_log_q.exp().view(5, -1), q.gather(1, target.view(5, -1)))


def test_a_mixture_that_adapts_to_the_context_has_no_gradient_at_the_true_distribution():
    p = torch.tensor([[0.7, 0.1, 0.1, 0.1], [0.1, 0.2, 0.3, 0.4]])
    noise = Unigram([1, 1, 1, 9], 1, draw="independent", per_example=True)
    head = Head(2, V, sampler=Mixed(FromModel(V, 1), noise), bias=False, backend="torch")
    head.weight.data = p.log().T.contiguous()
    cases = torch.arange(2 * V).repeat_interleave((50_000 * p.flatten()).round().long())
    head(torch.eye(2)[cases // V], cases % V).backward()
    assert head.weight.grad.abs().max() < 0.003


def test_the_table_is_shown_detached_before_each_training_draw():
    sampler, hidden = FromModel(V, 1), torch.randn(V, 2)
    head = Head(2, V, sampler=Mixed(Mixed(Online(V, 2, memory=9), sampler)))
    head.eval()(hidden, CLASSES)
    head.train()(hidden, CLASSES, candidates=Uniform(V, 2)(CLASSES))
    TwoTowerHead(2, V, nn.Embedding(V, 2), sampler=sampler)(hidden, CLASSES)
    assert sampler.table is None
    for _ in range(2):
        head.weight = nn.Parameter(torch.randn(V, 2))
        head(hidden, CLASSES)
        torch.testing.assert_close(sampler.table, (head.weight, head.bias, None))
    assert not any(each.requires_grad for each in sampler.table[:2])


def test_a_sampler_that_does_not_look_is_shown_nothing(monkeypatch):
    heads = [Head(2, V, sampler=s) for s in (Running(V, 2), Mixed(Uniform(V, 2), Running(V, 2)))]
    monkeypatch.setattr("fewmax._core.tables.Table.shard_classes", None)
    for head in heads:
        assert head(torch.ones(V, 2), CLASSES).isfinite()


INDEPENDENT = {"draw": "independent", "per_example": True}
GROWN = {  # each after the targets 0, 0, 0 and 1, and its Q for six classes
    "own": (lambda: Running(V, 5), [2, 1, 0.5, 0.5, 0.5, 0.5]),
    "uniform": (lambda: Uniform(V, 3, per_example=True), [0.5] * 6),
    "unigram": (lambda: Unigram([8, 4, 2, 2], 5, power=1, **INDEPENDENT), [2, 1] + [0.5] * 4),
    "log-uniform": (
        lambda: LogUniform(V, 1, **INDEPENDENT),
        (torch.arange(1.0, 8).log().diff() / torch.tensor(7).log()).tolist(),
    ),
    "online": (lambda: Online(V, 48, memory=9, per_example=True), [29, 11, 2, 2, 2, 2]),
    "mixed": (lambda: Mixed(Running(V, 5), Uniform(V, 3)), [2.5, 1.5, 1, 1, 1, 1]),
}


@pytest.mark.parametrize("name", GROWN)
def test_a_resized_sampler_draws_the_new_classes_and_leaves_the_old_sampler_alone(name):
    sampler, q = GROWN[name][0](), torch.tensor(GROWN[name][1]).float()
    sampler(torch.tensor([0, 0, 0, 1]))
    before, grown = sampler.log_q(CLASSES), sampler.with_num_classes(6).eval()
    assert_near(grown.log_q(torch.arange(6)).exp(), q)
    ids = torch.stack([grown(torch.full((10,), 5)).ids for _ in range(200)])
    draws = ids[..., 0].numel()
    assert ((ids.flatten().bincount() - draws * q).abs() < 5 * (draws * q).sqrt()).all()
    grown.train()(torch.tensor([5]))
    (other := GROWN[name][0]().with_num_classes(6)).load_state_dict(grown.state_dict())
    assert torch.equal(other.log_q(torch.arange(6)), grown.log_q(torch.arange(6)))
    assert torch.equal(sampler.log_q(CLASSES), before)


def test_a_resized_in_batch_sampler_counts_a_new_class():
    (sampler := InBatch(V, memory=9))(torch.tensor([0, -100, 1]))
    assert_near(sampler.with_num_classes(6)(torch.tensor([V, V])).log_q.exp(), torch.ones(2) / 2)


def test_a_subclass_may_use_the_obvious_names_for_something_else():
    class Older(FromModel):
        observe_table = Sampler.observe_table
        draw = sample = update = learn = observe = resize = resize_ = "not a method"

    head = Head(2, V, sampler=Mixed(Older(V, 1), Uniform(V, 2)))
    assert head(torch.ones(V, 2), CLASSES).isfinite()


def test_mistakes_are_named():
    class Undrawn(Running):
        draw_before_update = Sampler.draw_before_update

    class NeverUpdated(FromModel):
        update_after_draw = Running.update_after_draw

    for kind in (Undrawn, NeverUpdated):
        with pytest.raises(TypeError, match=f"{kind.__name__} must define forward or, if it"):
            kind(V, 1)
    with pytest.raises(NotImplementedError, match="FromModel cannot be resized"):
        Mixed(Uniform(V, 2), FromModel(V, 1)).with_num_classes(9)
    with pytest.raises(ValueError, match="expected 4 or more"):
        Uniform(V, 2).with_num_classes(3)
    with pytest.raises(ValueError, match="the limit is 2147483647"):
        Online(V, 2, memory=9).with_num_classes(2**31)


class Adaptive(fewmax.samplers.Uniform):
    reads_hidden = True

    def draw_from_scores(self, scores, hidden, target, generator=None):
        self.log_p = scores.log_prob(hidden)
        return self(target, generator=generator)


def test_an_adaptive_sampler_sees_the_heads_own_probabilities_and_has_the_limits_of_screening():
    scale, hidden = torch.nn.Parameter(torch.tensor(3.0)), torch.randn(2, 4)
    head = fewmax.Head(4, 9, sampler=Adaptive(9, 3), cosine=True, scale=scale).retire_([5])
    head(hidden, torch.tensor([1, 2]))
    scores = 3 * torch.cosine_similarity(hidden[:, None], head.weight, 2) + head.bias
    expected = scores.index_fill(1, torch.tensor([5]), -torch.inf).log_softmax(1)
    torch.testing.assert_close(head.sampler.log_p, expected)
    with pytest.raises(ValueError, match="a Q that all examples share"):
        fewmax.Head(4, 9, sampler=Adaptive(9, 3), loss=fewmax.losses.NegativeSampling())
    with pytest.raises(TypeError, match="goes around a mixture"):
        fewmax.samplers.Mixed(Adaptive(9, 3))
