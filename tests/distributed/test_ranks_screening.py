"""Screening on several ranks, where each shard scans its own rows."""

from unittest import mock

import pytest
import torch
from rank_pool import DEVICE
from split_model import CLASSES, Model, assert_identical_on_all_ranks, batch, gathered
from torch import distributed as dist

import fewmax
from fewmax import distributed, losses, samplers
from fewmax.distributed import DataParallel, ShardedHead
from fewmax.samplers.hard_negatives import sampler as hard_negatives

pytestmark = pytest.mark.on_ranks
V, D = 3000, 8


def with_clusters(is_wanted=True):
    limit = 1 if is_wanted else 10**9
    return mock.patch.object(hard_negatives, "MIN_CLUSTERED", limit)


@pytest.mark.parametrize("has_clusters", [False, True])
@pytest.mark.parametrize("lists", [False, True])
def test_the_default_sharded_head_estimates_the_cross_entropy(has_clusters, lists):
    with mock.patch.object(hard_negatives, "DEFAULT_MIN_CLUSTERED", 1 if has_clusters else 10**9):
        whole, split = (kind(D, V, device=DEVICE) for kind in (fewmax.Head, ShardedHead))
    whole.weight.data.normal_()
    split.load_state_dict(whole.state_dict())
    for head in (whole, split):
        head.retire_(torch.arange(0, V, 4))
    torch.manual_seed(dist.get_rank())
    count, width = 40 + 9 * dist.get_rank(), 2 + dist.get_rank()
    hidden = torch.randn(count, D).to(DEVICE).requires_grad_()
    target = (torch.randint(V, (count, width) if lists else (count,)) | 1).to(DEVICE)
    target[::7] = -100
    exclude = whole.topk(hidden, width)[1]
    expected = whole.eval()(hidden, target, exclude=exclude)
    torch.testing.assert_close(split.eval()(hidden, target, exclude=exclude), expected)
    torch.testing.assert_close(split(hidden, target), whole(hidden, target))
    found = torch.stack([split.train()(hidden, target, exclude=exclude) for _ in range(64)])
    assert found.std() > 0
    assert abs(found.mean() - expected) < 0.02
    # A rank's gradient is weighted by its share of all ranks' examples.
    own = (target.view(count, -1) != -100).any(1).sum()
    dist.all_reduce(total := own.clone())
    expected = expected * own * dist.get_world_size() / total
    grads = [torch.autograd.grad(each, hidden)[0] for each in (found.mean(), expected)]
    assert (grads[0] - grads[1]).norm() < 0.06 * grads[1].norm()


@pytest.mark.parametrize(
    "options", [{"margin": 0.2, "label_smoothing": 0.1}, {"loss": losses.SampledLogistic()}]
)
def test_eval_mode_with_options_gives_the_loss_and_gradient_of_one_process(options):
    whole, split = (kind(D, V, **options).to(DEVICE).eval() for kind in (fewmax.Head, ShardedHead))
    split.load_state_dict(whole.state_dict())
    torch.manual_seed(rank := dist.get_rank())
    hidden = torch.randn(20, D).to(DEVICE).requires_grad_()
    target = torch.randint(V, (20, 2 + rank)).to(DEVICE)
    exclude = torch.randint(V, (20, 500)).to(DEVICE) if rank else None
    values = [head(hidden, target, exclude=exclude) for head in (split, whole)]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(value, hidden) for value in values))


def test_a_learned_scale_gets_the_mean_gradient_of_all_ranks(tmp_path):
    whole, split = (
        kind(D, V, cosine=True, scale=torch.nn.Parameter(torch.tensor(5.0))).to(DEVICE)
        for kind in (fewmax.Head, ShardedHead)
    )
    split.load_state_dict(whole.state_dict())
    hidden = torch.randn(dist.get_world_size(), 40, D).to(DEVICE)
    target = whole.topk(hidden, 1)[1][..., 0]
    (expected,) = torch.autograd.grad(whole.eval()(hidden, target), whole.scale)
    own = hidden[dist.get_rank()], target[dist.get_rank()]
    torch.testing.assert_close(torch.autograd.grad(split.eval()(*own), split.scale)[0], expected)
    sampled = torch.stack([split.train()(*own) for _ in range(8)]).mean()
    assert abs(torch.autograd.grad(sampled, split.scale)[0] - expected) < 0.02
    with pytest.raises(AttributeError, match="whole table"):
        split.save(tmp_path / "head")


@pytest.mark.parametrize("has_clusters", [False, True])
def test_a_target_gets_the_q_and_the_place_of_its_own_shard(has_clusters):
    class Spy(losses.NCE):
        def __call__(self, target_scores, noise_scores, target, candidates):
            self.drawn = candidates
            return super().__call__(target_scores, noise_scores, target, candidates)

    sampler = samplers.HardNegatives(samplers.Uniform(CLASSES, 4), num_hard=4)
    head = ShardedHead(D, CLASSES, loss=Spy(), sampler=sampler, device=DEVICE)
    with with_clusters(has_clusters):
        head(torch.ones(CLASSES, D, device=DEVICE), torch.arange(CLASSES, device=DEVICE))
    drawn = head.loss.drawn
    kept, places = ~drawn.removed, torch.arange(drawn.ids.shape[1], device=DEVICE)
    assert kept.sum(1).min() == 4 * dist.get_world_size()
    assert (drawn.replaces[drawn.ids] == places)[kept].all()
    torch.testing.assert_close(
        drawn.target_log_q[drawn.ids][kept], drawn.log_q[kept], rtol=0, atol=1e-3
    )


def new_run(kind):
    model = Model(kind, sampler=samplers.HardNegatives(samplers.Uniform(CLASSES, 4)))
    return model, fewmax.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def train(model, optimizer, steps):
    wrapped, values = DataParallel(model), []
    for step in steps:
        torch.manual_seed(step)
        values.append(wrapped(**batch(step, None, lists=step % 2, extras=True, includes=True)[1]))
        values[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(values).detach()


@pytest.mark.parametrize("kind", [fewmax.Head, ShardedHead])
def test_all_ranks_keep_one_tree_and_resume_with_it(kind, tmp_path):
    with with_clusters():
        first, second = new_run(kind), new_run(kind)
        train(*first, range(8))
        assert all(
            (each >= 0).sum() > 40
            for each in gathered(first[0].head.sampler.state_dict()["cluster_slots"])
        )
        assert_identical_on_all_ranks(first[0])
        distributed.save(first[0], tmp_path, first[1])
        distributed.load(second[0], tmp_path, second[1])
        assert torch.equal(train(*first, range(8, 12)), train(*second, range(8, 12)))
