"""Retiring and growth on several ranks, against one process."""

import copy

import pytest
import torch
from rank_pool import DEVICE
from split_model import (
    CLASSES,
    DIM,
    Model,
    assert_close,
    assert_identical_on_all_ranks,
    gathered,
    new_head,
)
from torch import distributed as dist

import fewmax
from fewmax import losses, samplers
from fewmax.distributed import DataParallel, ShardedHead

pytestmark = pytest.mark.on_ranks
MORE, GONE = CLASSES + 18, list(range(10, 40))


def own_batch(*choices):
    generator = torch.Generator().manual_seed(dist.get_rank())
    places = torch.randint(len(choices), (6,), generator=generator)
    return torch.randn(6, DIM, generator=generator).to(DEVICE), torch.tensor(choices)[places].to(
        DEVICE
    )


def step(head, optimizer, *choices):
    head(*own_batch(*choices)).backward()
    optimizer.step()
    optimizer.zero_grad()


def scores(head):
    return head.score(own_batch(0)[0], torch.arange(40, CLASSES, device=DEVICE).expand(6, -1))


@pytest.mark.parametrize("loss", [losses.Softmax, losses.NCE])
def test_a_sharded_head_leaves_the_retired_out_as_a_whole_one_does(loss):
    whole, split = (new_head(kind, loss()) for kind in (fewmax.Head, ShardedHead))
    split.load_state_dict(whole.retire_(GONE).state_dict())
    hidden, target = own_batch(1, 2, 45)
    drawn = samplers.Uniform(CLASSES, 20).to(DEVICE)(target)
    options = {"candidates": drawn} if loss is losses.NCE else {}
    assert_close(split(hidden, target, **options), whole(hidden, target, **options))


@pytest.mark.parametrize("bias", [True, False])
def test_a_sharded_head_grows_and_loads_its_smaller_checkpoint(bias, tmp_path):
    options = {"loss": losses.NegativeSampling(), "bias": bias, "device": DEVICE}
    head = new_head(ShardedHead, **options)
    step(head, optimizer := fewmax.optim.RowAdam(head.parameters(), 0.1), 1, 2, 45)
    before = scores(head)
    fewmax.distributed.save(head.retire_(GONE), tmp_path, optimizer)
    head.resize_(MORE, optimizer=optimizer)
    assert sorted(torch.cat(gathered(head.class_ids())).tolist()) == list(range(MORE))
    assert_close(scores(head), before)

    large = ShardedHead(DIM, MORE, sampler=samplers.Unigram([1] * MORE, 7), **options)
    fewmax.distributed.load(large, tmp_path, other := fewmax.optim.RowAdam(large.parameters()))
    for pair in ((head, optimizer), (large, other)):
        torch.manual_seed(1)
        step(*pair, 1, CLASSES, MORE - 1)
    assert_close(large.weight, head.weight)
    assert_close(scores(large), scores(head))
    assert large.retired.nonzero()[:, 0].tolist() == GONE


def test_no_rank_changes_if_one_fails_or_they_disagree():
    head, rank = new_head(ShardedHead), dist.get_rank()
    before = copy.deepcopy(head.weight)
    with pytest.raises((ValueError, RuntimeError), match=r"failed on rank 1|live class"):
        head.resize_(3 if rank == 1 else MORE)
    for change in (lambda: head.resize_(MORE + rank), lambda: head.retire_([rank])):
        with pytest.raises(ValueError, match="the same size or ids"):
            change()
    assert head.weight.equal(before)
    assert head.num_classes == CLASSES
    assert not head.retired.any()


def test_replicas_grow_learn_and_round_alike():
    sampler = samplers.Online(CLASSES, 7, memory=99)
    model = Model(sampler=sampler, tied=True).bfloat16()
    wrapped, optimizer = DataParallel(model), fewmax.optim.RowAdam(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())
    for choices in ((1, 2, 45), (1, CLASSES, MORE - 1), (3, MORE - 2)):
        target = own_batch(*choices)[1]
        wrapped(target.roll(1), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        model.head.resize_(MORE, optimizer=optimizer).retire_(GONE)
    assert model.head.sampler.seen == 3 * 6 * dist.get_world_size()
    assert_identical_on_all_ranks(model)


def test_a_dense_table_must_be_wrapped_again():
    model, target = Model(sparse=False), own_batch(1, 2, 45)[1]
    (wrapped := DataParallel(model))(target, target).backward()
    model.head.resize_(MORE)
    with pytest.raises(RuntimeError, match="wrap the model again"):
        wrapped(target, target)
    wrapped = DataParallel(model)
    wrapped(target, target + 20).backward()
    assert all(
        each.equal(model.head.weight.grad.cpu()) for each in gathered(model.head.weight.grad)
    )
