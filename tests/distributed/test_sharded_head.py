import copy
import itertools

import pytest
import torch
from marks import slow_where
from rank_pool import DEVICE, SIZE
from split_model import (
    CLASSES,
    DIM,
    assert_close,
    batch,
    gathered,
    new_head,
    pair,
    random_ids,
    shares,
    train_side_by_side,
)
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fewmax
from fewmax import losses, samplers
from fewmax.distributed import DataParallel, ShardedHead

pytestmark = pytest.mark.on_ranks


class ByClass(losses.NCE):
    def __call__(self, target_scores, noise_scores, target, candidates):
        noise_scores = noise_scores + candidates.ids / CLASSES
        return super().__call__(target_scores, noise_scores, target, candidates) * (1 + target % 2)


LOSSES = {
    "nce": losses.NCE,
    "log Z from the context": lambda: losses.NCE("context"),
    "negative sampling": losses.NegativeSampling,
    "sampled softmax": losses.SampledSoftmax,
    "hits removed, z penalty": lambda: losses.SampledSoftmax(0.1, remove_hits=True),
    "sampled logistic": losses.SampledLogistic,
    "blackout": losses.BlackOut,
    "gbce": losses.GBCE,
    "importance": losses.ImportanceSampling,
    "softmax": losses.Softmax,
    "full logistic": losses.FullLogistic,
    "the user's own": ByClass,
}


@pytest.mark.parametrize(
    ("name", "lists"),
    slow_where(
        itertools.product(LOSSES, [False, True]),
        lambda name, lists: lists and name not in ("nce", "sampled softmax", "full logistic"),
    ),
)
def test_ten_steps_match_one_process(name, lists):
    train_side_by_side(*pair(loss=LOSSES[name]()), lists=lists, extras=lists)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_draw_for_each_example_and_accumulation(sparse):
    sampler = samplers.Uniform(CLASSES, 4, per_example=True)
    train_side_by_side(
        *pair(sampler=sampler, sparse=sparse, bias=sparse), parts=2, extras=True, includes=True
    )


@pytest.mark.parametrize("name", ["log Z from the context", "negative sampling", "full logistic"])
@pytest.mark.parametrize("step", [0, 5])
def test_exact_methods_and_their_gradients_match_a_plain_head(name, step):
    whole, split = (model.head for model in pair(loss=LOSSES[name]())[:2])
    count, own = shares(step)[-1].stop, shares(step)[dist.get_rank()]
    hidden = torch.randn(count, DIM).to(DEVICE).requires_grad_()
    target, mine = random_ids(count, 2), hidden.detach()[own].requires_grad_()
    target[0, 1] = -100
    assert_close(split.log_prob(mine), whole.log_prob(hidden)[own])
    assert_close(split.score(mine, target[own]), whole.score(hidden, target)[own])
    for k, exclude in [(3, None), (CLASSES, None), (CLASSES - 1, random_ids(count, 5))]:
        expected = whole.topk(hidden, k, exclude=exclude)
        found = split.topk(mine, k, exclude=None if exclude is None else exclude[own])
        assert_close(found, tuple(each[own] for each in expected))
    assert_close(split.export(), tuple(each[split.class_ids()] for each in whole.export()))

    expected, found = whole.nll(hidden, target), split.nll(mine, target[own])
    assert_close(found, expected[own])
    expected.sum().backward()
    found.sum().backward()
    assert_close(mine.grad, hidden.grad[own])
    for name in ("weight", "bias"):
        full = getattr(whole, name).grad.to_dense()[split.class_ids()]
        assert_close(getattr(split, name).grad.to_dense() * SIZE, full)


def test_it_needs_no_wrapper_and_works_as_an_embedding():
    whole, split = (model.head for model in pair(loss=losses.NCE("learned"))[:2])
    split = copy.deepcopy(split)
    everything, own = batch(0, whole.sampler)
    inputs = torch.nn.functional.embedding(everything.pop("inputs"), whole.weight, sparse=True)
    whole(inputs, **everything).backward()
    split(split.embed(own.pop("inputs")), **own).backward()
    assert_close(split.log_z_bias.grad, whole.log_z_bias.grad)
    assert_close(split.weight.grad.to_dense(), whole.weight.grad.to_dense()[split.class_ids()])
    for order in (1, 2, torch.inf):
        norms = (fewmax.optim.clip_grad_norm_(h.parameters(), 9, order) for h in (split, whole))
        assert_close(*norms)
    assert not split.embed(torch.tensor([-100], device=DEVICE)).any()


def test_a_rank_may_bring_an_empty_batch_that_needs_no_gradient():
    whole, split = (model.head for model in pair(loss=losses.Softmax())[:2])
    hidden, target = torch.randn(3, DIM).to(DEVICE).requires_grad_(), random_ids(3)
    whole(hidden, target).backward()
    own = (hidden.detach()[:0], target[:0]) if dist.get_rank() else (hidden, target)
    split(*own).backward()
    assert_close(split.weight.grad, whole.weight.grad[split.class_ids()])


def test_each_class_is_on_one_rank_and_no_pattern_of_ids_lands_on_one():
    head = ShardedHead(2, 10_001, device=DEVICE)
    ids = head.class_ids()
    assert torch.cat(gathered(ids)).sort().values.tolist() == list(range(10_001))
    assert len(head.weight) <= 10_001 // SIZE + 1
    for stride in (1, 2, 4, 8, 10, 64):
        frequent = torch.arange(150, device=DEVICE) * stride
        assert abs(int(torch.isin(frequent, ids).sum()) - 150 / SIZE) < 20
    assert len({tuple(rows[0].tolist()) for rows in gathered(head.weight)}) == SIZE


def test_the_initial_bias_and_a_learning_sampler_are_a_plain_heads():
    whole, split = (new_head(k, losses.NegativeSampling()) for k in (fewmax.Head, ShardedHead))
    assert_close(split.bias, whole.bias[split.class_ids()])
    split = new_head(ShardedHead, sampler=samplers.InBatch(CLASSES))
    for step in range(6):
        torch.manual_seed(step)
        everything, own = batch(step, None)
        before = split.sampler.counts[:CLASSES].clone()
        split(torch.randn(len(own["target"]), DIM, device=DEVICE), own["target"]).backward()
        new = everything["target"][everything["target"] >= 0].bincount(minlength=CLASSES)
        assert torch.equal(split.sampler.counts[:CLASSES] - before, new)


@pytest.mark.parametrize("name", ["sampled softmax", "log Z from the context", "softmax"])
def test_nan_in_a_padded_row_has_no_effect(name):
    head, results = new_head(ShardedHead, LOSSES[name]()), []
    clean, target = torch.randn(4, DIM).to(DEVICE), random_ids(4)
    target[: 1 + 3 * dist.get_rank()] = -100  # only the first rank has any target
    for filler in (0, torch.nan):
        torch.manual_seed(1)
        hidden = clean.masked_fill(target[:, None] < 0, filler).requires_grad_()
        values = head(hidden, target), head.nll(hidden, target)
        grads = torch.autograd.grad(values[0] + values[1].sum(), [hidden, *head.parameters()])
        results.append([*values, *(grad.to_dense() for grad in grads)])
    assert all(each.isfinite().all() for each in results[1])
    assert_close(*results)


class Observer(samplers.Uniform):
    def observe_table(self, weight, bias, class_ids):
        self.shown = (weight, bias, class_ids)


def test_a_sampler_sees_its_ranks_rows_and_their_classes():
    whole, split = (model.head for model in pair(sampler=Observer(CLASSES, 3))[:2])
    split(torch.ones(2, DIM, device=DEVICE), random_ids(2))
    weight, bias, ids = split.sampler.shown
    assert torch.cat(gathered(ids)).sort().values.tolist() == list(range(CLASSES))
    assert_close((weight, bias), (whole.weight[ids], whole.bias[ids]))


def test_mistakes_are_named():
    head, hidden = new_head(ShardedHead), torch.zeros(1, DIM, device=DEVICE)
    if DEVICE == "cpu":
        with pytest.raises(IndexError, match="target 53 is out of range"):
            head(hidden, torch.tensor([CLASSES]))
    with pytest.raises(AttributeError, match="embed"):
        ShardedHead.from_linear(torch.nn.Linear(2, 9))
    with pytest.raises(RuntimeError, match=r"shape \(99, 6\); expected \(53, 6\)"):
        head.load_state_dict({"weight": torch.zeros(99, DIM)}, strict=False)
    even = ShardedHead(DIM, 8 * SIZE, sparse=False, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"use fewmax\.distributed\.DataParallel"):
        DistributedDataParallel(even)(hidden, random_ids(1) * 0)
    if SIZE > 1:
        alone = ShardedHead(2, 9, process_group=dist.new_subgroups(1)[0])
        with pytest.raises(ValueError, match="same process_group"):
            DataParallel(alone)
        with pytest.raises(ValueError, match="1 classes cannot be split"):
            ShardedHead(2, 1)
        with pytest.raises(TypeError, match="whole table"):
            fewmax.diagnose(head, hidden, random_ids(1))
