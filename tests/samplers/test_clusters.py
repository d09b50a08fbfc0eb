"""`HardNegatives` on a table that is large enough for clusters."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fewmax
from fewmax import losses, samplers
from fewmax.functional import sampled_loss, two_tower_loss
from fewmax.samplers import HardNegatives
from fewmax.samplers.hard_negatives import cluster_tree, clustered
from fewmax.samplers.hard_negatives import sampler as hard_negatives

D, V, SIZE = 24, 2400, 8
SLOTS = "head.sampler.cluster_slots"


@pytest.fixture(autouse=True)
def _small_tables_have_clusters(monkeypatch):
    monkeypatch.setattr(hard_negatives, "MIN_CLUSTERED", 1)
    monkeypatch.setattr(clustered, "PROBES", 3)


def fitted(base=None, classes=V, **options):
    """A table with groups of SIZE alike rows, and for some targets a hidden vector near theirs."""
    centres, target = torch.randn(classes // SIZE, D), torch.randint(classes, (50,))
    sampler = HardNegatives(base or samplers.Uniform(classes, 16), num_hard=6)
    head = fewmax.Head(D, classes, sampler=sampler, **options)
    head.weight.data.copy_(centres.repeat_interleave(SIZE, 0) + 0.3 * torch.randn(classes, D))
    return head, 0.5 * centres[target // SIZE], target


class Spy(losses.NCE):
    """Keeps the candidates, which a loss of the user's own gets as one list."""

    def __call__(self, target_scores, noise_scores, target, candidates):
        self.drawn = candidates
        return super().__call__(target_scores, noise_scores, target, candidates)


def counts_of(drawn):
    return torch.zeros(len(drawn.ids), V).scatter_add(1, drawn.ids, (~drawn.removed).float())


@pytest.mark.parametrize("per_example", [False, True])
def test_each_class_is_drawn_as_often_as_its_q_says(per_example):
    head, hidden, _ = fitted(samplers.Uniform(V, 60, per_example=per_example), loss=Spy())
    head.sampler.eval()
    total, repeats, hidden = 0, 12, 0.3 * hidden[:1].expand(V, D)
    for _ in range(repeats):
        head(hidden, torch.arange(V))
        total += counts_of(head.loss.drawn).mean(0) / repeats
    drawn = head.loss.drawn
    q = drawn.target_log_q.exp()
    in_pool = (q - 60 / V).abs() > 1e-7
    assert 100 < in_pool.sum() <= 3 * 128
    assert float(q[in_pool].sum()) == pytest.approx(6, rel=1e-4)
    assert ((total - q).abs() < 5 * (q / V / repeats).sqrt() + 1e-4)[in_pool].all()
    assert float(total[~in_pool].mean()) == pytest.approx(60 / V, rel=0.05)
    kept = ~drawn.removed
    torch.testing.assert_close(drawn.log_q[kept], q.log()[drawn.ids[kept]], rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["stratified", "independent"])
@pytest.mark.parametrize("per_example", [False, True])
def test_the_base_draw_and_the_clusters_estimate_z_without_bias(backend, kind, per_example):
    """A shared draw is screened too, and most of its classes come several times."""
    base = samplers.Unigram(torch.rand(V) + 0.5, 400, draw=kind, per_example=per_example)
    head, hidden, target = fitted(base, reduction="none", backend=backend, scale=0.3)
    exclude, head.sampler.training = (target[:, None] + torch.arange(1, 900, 3)) % V, False
    with torch.no_grad():
        found = torch.stack([head(hidden, target, exclude=exclude) for _ in range(40)])
        ratios = (found - head.eval()(hidden, target, exclude=exclude)).exp()
    assert ratios.std() > 0.01
    assert abs(ratios.mean() - 1) < 0.01


@pytest.mark.parametrize(
    "options", [{}, {"cosine": True, "scale": 6.0}, {"softcap": 4.0}], ids=repr
)
def test_the_default_losss_mean_gradient_is_the_cross_entropys(backend, options):
    head, hidden, target = fitted(samplers.Unigram(torch.rand(V) + 0.5, 1024), **options)
    head.retire_(retired := torch.arange(0, V, SIZE))
    hidden, target, head.backend = 0.5 * hidden, target | 1, backend
    head.sampler.num_hard, head.sampler.training, repeats = 32, False, 60
    (exact,) = torch.autograd.grad(
        -head.log_prob(hidden).gather(1, target[:, None]).mean(), head.bias
    )
    for _ in range(repeats):
        (head(hidden, target) / repeats).backward()
    pushes = [
        (grad + target.bincount(minlength=V) / 50).view(-1, SIZE)
        for grad in (head.bias.grad, exact)
    ]
    assert (pushes[0].sum(1) - pushes[1].sum(1)).abs().sum() < 0.06
    assert not head.bias.grad[retired].any()


@pytest.mark.parametrize("draw", ["stratified", "independent"])
@pytest.mark.parametrize(("loss", "k", "m"), [(losses.SampledSoftmax(), 4, 2), (None, 4, 8)])
def test_a_softmax_loss_rests_at_the_true_distribution(loss, k, m, draw):
    """The default's target replaces no candidate, so it is consistent only up to 1 / k."""
    head, hidden, _ = fitted(samplers.Unigram(torch.rand(V) + 0.5, k, draw=draw), loss=loss)
    head.sampler.num_hard, head.reduction = m, "sum"
    hidden = 0.45 * hidden[:1].expand(200, D)
    p = head.log_prob(hidden[0]).detach().exp()
    head(hidden, p.multinomial(200, True))
    head.sampler.eval()
    for _ in range(repeats := 600):  # a batch shares its few draws, which are the noise
        head(hidden, p.multinomial(200, True)).backward()
    order = p.argsort()
    thirds = (3 * p[order].cumsum(0)).long().clamp(max=2)
    pulls = torch.zeros(3).index_add(0, thirds, head.bias.grad[order]) / (repeats * 200 / 3)
    assert pulls.abs().max() < 0.05


@pytest.mark.parametrize("top", [4096, 4])
def test_the_draws_are_the_targets_competitors(top, monkeypatch):
    monkeypatch.setattr(cluster_tree, "MOST_AT_TOP", top)
    head, hidden, target = fitted(samplers.Uniform(16_000, 16), 16_000, loss=Spy())
    head(hidden, target)
    assert len(head.sampler._tree.levels) == (1 if top == 4096 else 3)
    assert (head.loss.drawn.ids[:, 16:] // SIZE == target[:, None] // SIZE).float().mean() > 0.6


@pytest.mark.parametrize("kind", [samplers.Uniform, samplers.Online])
def test_no_draw_depends_on_the_target(kind):
    (head, hidden, target), found = fitted(kind(V, 16), loss=Spy()), []
    for each in (target, (target + V // 2) % V):
        torch.manual_seed(1)
        (twin := copy.deepcopy(head))(hidden, each)
        drawn = twin.loss.drawn
        found.append([part.masked_fill(drawn.removed, 0) for part in (drawn.ids, drawn.log_q)])
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_the_targets_that_the_last_pools_missed_move_to_their_new_clusters_at_once():
    head, hidden, target = fitted()
    head(-hidden, target)
    level = head.sampler._tree.levels[0]
    before = level.node_of(target)
    head.weight.data[target] *= -1
    head(hidden, target)
    assert (level.node_of(target) != before).all()


def test_excluded_and_retired_classes_take_no_draws_and_included_ones_count_once():
    head, hidden, target = fitted(loss=Spy())
    target |= 4
    head.retire_(torch.arange(0, V, SIZE))
    first = (target - target % SIZE)[:, None]
    head(hidden, target, exclude=first + torch.tensor([1, 2]), include=first + torch.tensor([2, 3]))
    counts = counts_of(head.loss.drawn).gather(1, first + torch.arange(SIZE))
    assert counts[:, :4].unique(dim=0).tolist() == [[0, 0, 0, 1]]
    assert counts[:, 4:].sum(1).mean() > 3


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        losses.SampledSoftmax(),
        losses.SampledSoftmax(z_penalty=0.3),
        losses.NCE("context"),
        losses.SampledLogistic(),
    ],
    ids=repr,
)
def test_the_split_loss_is_the_formula_on_the_joined_list(loss, lists):
    head, hidden, target = fitted(loss=loss, sparse=True, scale=0.5)
    if lists:
        target = torch.stack([target, target ^ 1, torch.randint(V, (50,))], 1)
    target[torch.rand(target.shape) < 0.2] = -100
    hidden[(target.view(50, -1) == -100).all(1)] = torch.nan
    options = {"exclude": torch.randint(V, (50, 30)), "include": torch.randint(V, (50, 9))}
    options["weights"] = torch.rand(50)
    # A subclass gets no shortcut: its formula sees one list for each example.
    plain = copy.deepcopy(head)
    plain.loss.__class__, found = type("Plain", (type(loss),), {}), []
    for each in (head, plain):
        torch.manual_seed(1)
        value = each(hidden.requires_grad_(), target, **options)
        grads = torch.autograd.grad(value, (hidden, *each.parameters()))
        found.append([value, *(grad.to_dense() for grad in grads)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", [None, losses.SampledSoftmax()], ids=repr)
@pytest.mark.parametrize("min_clustered", [1, V + 1], ids=["clusters", "scan"])
@pytest.mark.parametrize("exclude", [None, torch.tensor([[7, 3]])], ids=["all", "exclude"])
def test_a_tied_embeddings_padding_is_drawn_only_if_it_may_be_a_target(
    loss, min_clustered, exclude
):
    items, has_grad = nn.Embedding(V, D, padding_idx=3), []
    for options in ({}, {"ignore_index": -100}):
        sampler = HardNegatives(samplers.Uniform(V, V), num_hard=6)
        head = fewmax.Head.from_embedding(items, bias=True, sampler=sampler, loss=loss, **options)
        sampler.min_clustered, head.bias.data[3] = min_clustered, 9
        left_out = exclude if exclude is None or not options else exclude[:, :1]
        value = head(0.1 * torch.randn(50, D), torch.randint(4, V, (50,)), exclude=left_out)
        has_grad.append(bool(torch.autograd.grad(value, items.weight)[0][3].any()))
    assert has_grad == [False, True]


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

    def examples(self, count=512):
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


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, losses.SampledSoftmax(), losses.NCE()], ids=repr)
def test_it_learns_what_a_small_shared_draw_misses(loss):
    hard, plain = (Tied(hard=each, loss=loss).fit(range(400)) for each in (True, False))
    nlls = [each.head.nll(*each.examples(2000), reduction="mean") for each in (hard, plain)]
    assert nlls[0] < nlls[1] - 0.3
    assert_slots_and_members_agree(hard.head.sampler)
    if hard.head.self_normalized:
        assert hard.head.log_partition(hard.examples()[0]).mean().abs() < 0.3


def test_a_resumed_run_equals_an_unbroken_one(monkeypatch):
    monkeypatch.setattr(cluster_tree, "MOST_AT_TOP", 4)
    first, resumed = Tied().fit(range(10)), Tied()
    assert resumed.state_dict().keys() == first.state_dict().keys()
    resumed.load_state_dict(first.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    runs = [first, resumed, pickle.loads(pickle.dumps(first))]
    for each in [run.fit(range(10, 15)).state_dict() for run in runs][1:]:
        torch.testing.assert_close(each, first.state_dict(), rtol=0, atol=0)


def test_eval_mode_moves_nothing_and_inference_mode_spoils_nothing():
    model = Tied()
    with torch.inference_mode():
        model.head(*model.examples())
    before = model.fit(range(2)).eval().state_dict()
    hidden, target = model.examples()
    model.head(hidden, target, candidates=model.head.sampler(target))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_any_slots_load_and_a_state_of_other_shapes_is_refused():
    model = Tied().fit(range(3))
    state, junk = model.state_dict(), lambda size: 9000 * torch.randn(size).abs() - 99
    model.load_state_dict(state | {SLOTS: junk(V), "head.sampler.cluster_queue": junk(4096)})
    assert_slots_and_members_agree(model.fit(range(3)).head.sampler)
    with pytest.raises(RuntimeError, match="clusters are damaged"):
        model.load_state_dict(state | {"head.sampler.cluster_centroids": torch.zeros(3, D)})


def test_the_base_samplers_checkpoint_loads():
    plain, hard = Tied(hard=False), Tied()
    plain.head.sampler = samplers.Unigram(torch.rand(V), 8)
    hard.load_state_dict(plain.state_dict())
    assert torch.equal(hard.head.sampler.log_prior(), plain.head.sampler.log_prior())


@pytest.mark.slow
def test_a_head_that_grows_keeps_its_clusters_and_places_the_new_classes(monkeypatch):
    monkeypatch.setattr(cluster_tree, "MOST_AT_TOP", 30)
    model, larger = Tied().fit(range(5)), Tied(V + 160)
    slots = model.state_dict()[SLOTS]
    larger.load_state_dict(model.state_dict())
    model.head.resize_(V + 160, optimizer=model.optimizer)
    for each in (model, larger):
        assert torch.equal(each.state_dict()[SLOTS][:V], slots)
        assert (each.fit(range(25)).state_dict()[SLOTS][V:] >= 0).sum() > 120
        assert_slots_and_members_agree(each.head.sampler)


@pytest.mark.parametrize("dim", [1, 64, 4096])
def test_the_clusters_take_at_most_d_and_32_bytes_a_class(dim):
    levels = cluster_tree.ClusterTree.empty(100_000, dim, torch.device("cpu")).levels
    tensors = [each for level in levels for each in (level.slots, level.members, level.centroids)]
    assert sum(each.nbytes for each in tensors) <= (dim + 32) * 100_000


@pytest.mark.parametrize("classes", [1, 2, 40])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_tiny_tables_and_batches(backend, classes, count):
    head = fewmax.Head(3, classes, sampler=HardNegatives(samplers.Uniform(classes, 2)))
    head.backend = backend
    for _ in range(3):
        value = head(torch.randn(count, 3), torch.randint(classes, (count,)))
        assert torch.autograd.grad(value, head.weight)[0].isfinite().all()


@pytest.mark.parametrize("loss", [None, Spy()], ids=["default", "own"])
@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"cosine": True, "scale": 9.0, "margin": 0.1}, {"softcap": 20.0}],
    ids=repr,
)
def test_score_options_autocast_and_a_mixed_base(options, loss):
    base = samplers.Mixed(samplers.InBatch(V, memory=200), samplers.Online(V, 8, memory=99))
    head, hidden, target = fitted(base, loss=loss, **options)
    with torch.autocast("cpu"):
        head(hidden.bfloat16(), torch.stack([target, target ^ 1], 1)).backward()
        head(hidden.bfloat16(), target).backward()
    assert head.weight.grad.isfinite().all()
    if loss is not None:
        assert (loss.drawn.ids[:, -6:] // SIZE == target[:, None] // SIZE).float().mean() > 0.5


def test_a_base_that_reads_hidden_gets_its_targets_in_every_draw():
    class Contextual(samplers.Uniform):
        reads_hidden = True

        def forward(self, target, *, hidden=None, generator=None):
            shapes.append((target.shape, hidden.shape[:-1]))
            return super().forward(target, hidden=hidden, generator=generator)

    (head, hidden, target), shapes = fitted(Contextual(V, 16)), []
    head(hidden, target)
    assert shapes == [(target.shape, target.shape)] * clustered.MOST_REPEATS


def test_clusters_need_no_take_which_mps_lacks(monkeypatch):
    head, hidden, target = fitted(backend="torch")
    monkeypatch.setattr(torch.Tensor, "take", None)
    assert head(hidden, target).isfinite()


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
    with pytest.raises(IndexError, match="target 7000"):
        head(hidden, torch.full_like(target, 7000))
