"""`HardNegatives`: its draws, its clusters, and how it fits the rest."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewmax
from fewmax import Candidates, losses, samplers
from fewmax._core import hard_negatives
from fewmax._kernels import backends
from fewmax._kernels.problem import Factors
from fewmax.functional import sampled_loss, two_tower_loss
from fewmax.samplers import HardNegatives, cluster_tree

D, V, SIZE = 24, 640, 8


def communities(classes=V):
    """A table with groups of SIZE alike rows, and for some targets a hidden vector near theirs."""
    centres, target = torch.randn(classes // SIZE, D), torch.randint(classes, (50,))
    table = centres.repeat_interleave(SIZE, 0) + 0.3 * torch.randn(classes, D)
    return table, 0.5 * centres[target // SIZE], target


def fitted(base=None, classes=V, **options):
    table, hidden, target = communities(classes)
    sampler = HardNegatives(base or samplers.Uniform(classes, 16))
    head = fewmax.Head(D, classes, sampler=sampler, **options)
    head.weight.data.copy_(table)
    hard_negatives.fit_clusters(sampler, head._table(), backends.select(table))
    return head, hidden, target


class Spy(losses.NCE):
    """Keeps the candidates, which a loss of the user's own gets as one list."""

    def __call__(self, target_scores, noise_scores, target, candidates):
        self.drawn = candidates
        return super().__call__(target_scores, noise_scores, target, candidates)


def counts_of(drawn, classes=V):
    counts = torch.zeros(len(drawn.ids), classes)
    return counts.scatter_add(1, drawn.ids, (~drawn.removed).float())


class Given(samplers.Sampler):
    def __init__(self, like, drawn):
        super().__init__(like.num_classes, like.num_samples)
        self.like, self.drawn = like, drawn

    def forward(self, target, *, hidden=None, generator=None):
        return self.drawn

    def log_q(self, ids):
        return self.like.log_q(ids)


def expected_gradient(loss, draw, monkeypatch, lists=False, **options):
    """At the true distribution, over every target, every base draw and every two hard draws."""
    p = torch.tensor([0.3, 0.05, 0.2, 0.1, 0.15, 0.12, 0.08], dtype=torch.float64)
    pool, classes = torch.tensor([0, 2, 5]), torch.arange(7)
    base = samplers.Unigram([1, 2, 3, 4, 5, 6, 7], 2, draw=draw)
    known, bias, total = base(classes), p.log().requires_grad_(), 0
    log_q, strata = known.target_log_q.double(), known.replaces
    # The documented proposal, and for each class of the pool a random number that picks it.
    shares = 7 / 8 * p[pool] / p[pool].sum() + 1 / 8 / 3
    numbers = ((shares.cumsum(0) - shares / 2) * 2**62).long()
    pairs = torch.cartesian_prod(*[torch.arange(3)] * 2)
    target = torch.cartesian_prod(classes, classes) if lists else classes
    chances = p[target].view(len(target), -1).prod(1).outer(shares[pairs].prod(1)).flatten()
    random, target = numbers[pairs].repeat(len(target), 1), target.repeat_interleave(len(pairs), 0)
    monkeypatch.setattr(hard_negatives, "random_integers", lambda *_: random)
    slots = torch.full((7,), -1).index_put((pool,), torch.tensor([0, 3, 4]))
    zeros = torch.zeros(len(target), 1, dtype=torch.float64)
    for ids in map(torch.tensor, itertools.product(range(7), repeat=2)):
        if strata is None or strata[ids].tolist() == [0, 1]:
            replaces = None if strata is None else strata[target]
            drawn = Candidates(ids, log_q[ids], log_q[target], replaces)
            sampler = HardNegatives(Given(base, drawn), num_hard=2).eval()
            sampler._set_state(slots, slots[:0], torch.ones(1, 1), torch.tensor(0))
            given = (zeros, zeros[:7], target, sampler(target))
            each = sampled_loss(*given, loss=loss, bias=bias, reduction="none", **options)
            total += log_q[ids].sum().exp() / (4 if strata is None else 1) * chances @ each
    assert total > 0.1
    return torch.autograd.grad(total, bias)[0].abs().max()


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.SampledSoftmax(), {}),
        (losses.SampledSoftmax(), {"lists": True}),
        (losses.SampledSoftmax(), {"include": torch.tensor([[1, 3]])}),
        (losses.NCE(), {}),
        (losses.NCE(), {"lists": True}),
        (losses.BlackOut(), {}),
    ],
    ids=repr,
)
def test_the_true_distribution_minimises_the_expected_loss(loss, options, draw, monkeypatch):
    assert expected_gradient(loss, draw, monkeypatch, **options) < 1e-6


def test_the_enumeration_shows_the_bias_of_importance_sampling(monkeypatch):
    assert expected_gradient(losses.ImportanceSampling(), "stratified", monkeypatch) > 1e-3


@pytest.mark.parametrize("per_example", [False, True])
def test_each_class_is_drawn_as_often_as_its_q_says(backend, per_example):
    base = samplers.Uniform(V, 160, per_example=per_example)
    head, hidden, _ = fitted(base, loss=Spy())
    head.backend = backend.replace("numba", "auto")  # by name it takes no loss of a user's
    total, repeats, hidden = 0, 30, 0.3 * hidden[:1].expand(V, D)
    for _ in range(repeats):
        head.eval()(hidden, torch.arange(V), exclude=torch.tensor([[-100]]))
        total += counts_of(head.loss.drawn).mean(0) / repeats
    q = head.loss.drawn.target_log_q.exp()
    in_pool = (q - 0.25).abs() > 1e-6
    assert 30 < in_pool.sum() < 100
    assert float(q[in_pool].sum()) == pytest.approx(6, rel=1e-4)
    assert ((total - q).abs() < 5 * (q / V / repeats).sqrt())[in_pool].all()
    assert float(total[~in_pool].mean()) == pytest.approx(0.25, rel=0.03)
    drawn = head.loss.drawn
    torch.testing.assert_close(drawn.log_q[~drawn.removed], q.log()[drawn.ids[~drawn.removed]])


@pytest.mark.parametrize("top", [512, 4])
def test_the_draws_are_the_targets_competitors(top, monkeypatch):
    monkeypatch.setattr(cluster_tree, "MOST_AT_TOP", top)
    head, hidden, target = fitted(samplers.Uniform(8000, 16), 8000, loss=Spy())
    assert len(head.sampler._tree.levels) == (1 if top == 512 else 3)
    head(hidden, target)
    assert (head.loss.drawn.ids[:, 16:] // SIZE == target[:, None] // SIZE).float().mean() > 0.6


def test_no_draw_depends_on_the_target():
    (head, hidden, target), found = fitted(loss=Spy()), []
    for each in (target, target.flip(0)):
        torch.manual_seed(1)
        (twin := copy.deepcopy(head))(hidden, each)
        found.append((twin.loss.drawn.ids, twin.loss.drawn.log_q, twin.state_dict()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_base_that_learns_does_not_lead_the_pool_to_the_targets_that_it_has_just_counted():
    (head, hidden, target), found = fitted(samplers.Online(V, 16), loss=Spy()), []
    before = head.state_dict()["sampler.centroids"]
    for each in (target, (target + V // 2) % V):
        torch.manual_seed(1)
        (twin := copy.deepcopy(head))(hidden, each)
        found.append((twin.loss.drawn.ids, twin.loss.drawn.log_q))
        assert not torch.equal(twin.state_dict()["sampler.centroids"], before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_centroid_weighs_its_rows_by_their_length_and_q():
    counts = torch.arange(1.0, 17) ** 2  # one cluster
    head, _, _ = fitted(samplers.Unigram(counts, 1, power=1), 16)
    rows = head.weight.detach().double()
    expected = counts.double() @ (rows - rows.mean(0))
    actual = head.state_dict()["sampler.centroids"][0]
    torch.testing.assert_close(actual, (expected / expected.norm()).float())


def test_excluded_and_retired_classes_take_no_draws_and_included_ones_count_once():
    head, hidden, target = fitted(loss=Spy())
    target |= 4
    head.retire_(torch.arange(0, V, SIZE))
    first = (target - target % SIZE)[:, None]
    head(hidden, target, exclude=first + torch.tensor([1, 2]), include=first + torch.tensor([2, 3]))
    counts = counts_of(head.loss.drawn).gather(1, first + torch.arange(SIZE))
    assert counts[:, :4].unique(dim=0).tolist() == [[0, 0, 0, 1]]
    assert counts[:, 4:].sum(1).mean() > 3.75
    assert not head.loss.drawn.removed[:, -6:].any()


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        losses.SampledSoftmax(),
        losses.SampledSoftmax(z_penalty=0.3),
        losses.ImportanceSampling(),
        losses.NCE("context"),
        losses.SampledLogistic(),
    ],
    ids=repr,
)
def test_the_split_loss_is_the_formula_on_the_joined_list(backend, loss, lists):
    head, hidden, target = fitted(loss=loss, backend=backend, sparse=True, scale=0.5)
    if lists:
        target = torch.stack([target, target ^ 1, torch.randint(V, (50,))], 1)
    target[torch.rand(target.shape) < 0.2] = -100
    hidden[(target.view(50, -1) == -100).all(1)] = torch.nan
    options = {"exclude": torch.randint(V, (50, 30)), "include": torch.randint(V, (50, 9))}
    options["weights"] = torch.rand(50)
    # A subclass gets no shortcut: its formula sees one list for each example.
    plain = copy.deepcopy(head)
    plain.loss.__class__, found = type("Plain", (type(loss),), {}), []
    plain.backend = backend.replace("numba", "auto")
    for each in (head, plain):
        torch.manual_seed(1)
        value = each.eval()(hidden.requires_grad_(), target, **options)
        grads = torch.autograd.grad(value, (hidden, *each.parameters()))
        found.append([value, *(grad.to_dense() for grad in grads)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dim", [5, 16, 41])
def test_the_kernels_agree_with_plain_torch(dim):
    queries, weight, bias = torch.randn(37, dim), torch.randn(90, dim), torch.randn(90)
    members = torch.randint(-30, 90, (11, 24)).clamp(min=-1).int()
    members[-1], nodes = -1, torch.randint(-1, 10, (37, 3))
    nodes[0], random, found = -1, torch.rand(37, 6), []
    for name in ("numba", "torch"):
        backend = backends.select(weight, name)
        with torch.no_grad():
            scores = backend.member_scores(Factors(queries, weight, bias), members, nodes)
        best = scores.gather(1, backend.best_places(scores, 5))
        shares, picks = backend.draw_by_scores(scores.clone(), random, 0.1)
        marks = backend.mark_listed(members[0].long(), nodes * 9)
        found.append((scores, best, backend.best_rows(queries, weight, 4), shares, picks, marks))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert torch.equal(marks, (members[0][None, :, None] == 9 * nodes[:, None]).any(2))


def assert_slots_and_members_agree(sampler):
    for level in sampler._tree.levels:
        members, placed = level.members.flatten(), (level.slots >= 0).nonzero()[:, 0]
        assert torch.equal(members[level.slots[placed]], placed.int())
        assert (members >= 0).sum() == len(placed)


class Tied(nn.Module):
    def __init__(self, classes=V, hard=True, **options):
        super().__init__()
        self.items = nn.Embedding(classes, D, sparse=True)
        nn.init.normal_(self.items.weight, std=0.1)
        base = samplers.Uniform(classes, 8)
        sampler = HardNegatives(base) if hard else base
        self.head = fewmax.Head.from_embedding(self.items, bias=True, sampler=sampler, **options)
        self.optimizer = fewmax.optim.AdamW(self.parameters(), 0.02)

    def examples(self, count=256):
        """The target is one of the next three classes in the context's group of sixteen."""
        context = torch.randint(self.head.num_classes, (count,))
        target = context - context % 16 + (context + torch.randint(1, 4, (count,))) % 16
        return 4 * self.items(context).roll(1, 1), target

    def fit(self, steps):
        for step in steps:
            torch.manual_seed(step)
            self.head(*self.examples()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


@pytest.mark.parametrize("loss", [losses.SampledSoftmax(), losses.NCE()], ids=repr)
def test_it_learns_what_a_small_shared_draw_misses(loss):
    hard, plain = (Tied(hard=each, loss=loss).fit(range(300)) for each in (True, False))
    nlls = [each.head.nll(*each.examples(2000), reduction="mean") for each in (hard, plain)]
    assert nlls[0] < nlls[1] - 0.3
    assert_slots_and_members_agree(hard.head.sampler)
    if loss.self_normalized:
        assert hard.head.log_partition(hard.examples()[0]).mean().abs() < 0.3


def test_a_resumed_run_equals_an_unbroken_one(monkeypatch):
    monkeypatch.setattr(cluster_tree, "MOST_AT_TOP", 4)
    first, resumed = Tied().fit(range(30)), Tied()
    assert resumed.state_dict().keys() == first.state_dict().keys()
    resumed.load_state_dict(first.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    runs = [first, resumed, pickle.loads(pickle.dumps(first))]
    for each in [run.fit(range(30, 45)).state_dict() for run in runs][1:]:
        torch.testing.assert_close(each, first.state_dict(), rtol=0, atol=0)


def test_eval_mode_moves_nothing_and_inference_mode_spoils_nothing():
    model = Tied()
    with torch.inference_mode():
        model.head(*model.examples())
    before = model.fit(range(2)).eval().state_dict()
    model.head(*model.examples())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_any_slots_load_and_a_state_of_other_shapes_is_refused():
    model = Tied().fit(range(3))
    state = model.state_dict()
    model.load_state_dict(state | {"head.sampler.class_slots": 2000 * torch.randn(V).abs() - 99})
    assert_slots_and_members_agree(model.fit(range(3)).head.sampler)
    with pytest.raises(RuntimeError, match="clusters are damaged"):
        model.load_state_dict(state | {"head.sampler.centroids": torch.zeros(3, D)})


def test_the_base_samplers_checkpoint_loads():
    plain, hard = Tied(hard=False), Tied()
    plain.head.sampler = samplers.Unigram(torch.rand(V), 8)
    hard.load_state_dict(plain.state_dict())
    assert torch.equal(hard.head.sampler.log_prior(), plain.head.sampler.log_prior())


def test_a_head_that_grows_keeps_its_clusters_and_places_the_new_classes(monkeypatch):
    monkeypatch.setattr(cluster_tree, "MOST_AT_TOP", 40)
    model, larger = Tied().fit(range(70)), Tied(V + 160)
    slots = model.state_dict()["head.sampler.class_slots"]
    larger.load_state_dict(model.state_dict())
    model.head.resize_(V + 160, optimizer=model.optimizer)
    for each in (model, larger):
        assert torch.equal(each.state_dict()["head.sampler.class_slots"][:V], slots)
        assert (each.fit(range(130)).state_dict()["head.sampler.class_slots"] >= 0).sum() > V + 120
        assert_slots_and_members_agree(each.head.sampler)


@pytest.mark.parametrize("dim", [1, 64, 80, 300, 4096])
def test_the_clusters_take_at_most_32_bytes_a_class(dim):
    levels = cluster_tree.ClusterTree.empty(100_000, dim, torch.device("cpu")).levels
    tensors = [each for level in levels for each in (level.slots, level.members, level.centroids)]
    assert sum(each.nbytes for each in tensors) <= 32 * 100_000


@pytest.mark.parametrize("classes", [1, 2, 40])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_tiny_tables_and_batches(backend, classes, count):
    head = fewmax.Head(3, classes, sampler=HardNegatives(samplers.Uniform(classes, 2)))
    head.backend = backend
    for _ in range(3):
        value = head(torch.randn(count, 3), torch.randint(classes, (count,)))
        assert torch.autograd.grad(value, head.weight)[0].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"cosine": True, "scale": 9.0, "margin": 0.1}, {"softcap": 20.0}],
    ids=repr,
)
def test_score_options_autocast_and_a_mixed_base(options):
    base = samplers.Mixed(samplers.InBatch(V, memory=99), samplers.Online(V, 8, memory=99))
    head, hidden, target = fitted(base, loss=Spy(), **options)
    with torch.autocast("cpu"):
        head(hidden.bfloat16(), target).backward()
    assert head.weight.grad.isfinite().all()
    assert (head.loss.drawn.ids[:, -6:] // SIZE == target[:, None] // SIZE).float().mean() > 0.5


def test_what_is_unsound_is_refused_with_the_reason():
    (head, hidden, target), base = fitted(), samplers.Uniform(V, 4)
    for loss, reason in [
        (losses.NegativeSampling(), "a Q that all examples share"),
        (losses.GBCE(), "a Q that all examples share"),
        (losses.SampledSoftmax(remove_hits=True), "often draws the target"),
    ]:
        with pytest.raises(ValueError, match=reason):
            fewmax.Head(D, V, loss=loss, sampler=head.sampler)
        with pytest.raises(ValueError, match=reason):
            sampled_loss(hidden, head.weight, target, head.sampler(target), loss=loss)
    with pytest.raises(TypeError, match="a tower would have to encode"):
        fewmax.TwoTowerHead(D, V, nn.Embedding(V, D), sampler=head.sampler)
    with pytest.raises(TypeError, match="a tower would have to encode"):
        two_tower_loss(hidden, hidden, target, head.sampler(target), loss=losses.NCE())
    with pytest.raises(TypeError, match="goes around a mixture"):
        samplers.Mixed(head.sampler, base)
    with pytest.raises(TypeError, match="wraps another sampler"):
        HardNegatives(head.sampler)
    with pytest.raises(ValueError, match="at least 2"):
        HardNegatives(base, num_hard=1)
    with pytest.raises(IndexError, match="target 700"):
        head(hidden, torch.full_like(target, 700))
    with pytest.raises(RuntimeError, match="checkpointed function"):
        checkpoint(head, hidden, target, use_reentrant=False).backward()
