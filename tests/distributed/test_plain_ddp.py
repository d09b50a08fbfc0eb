"""A sparse head under PyTorch's own DDP, against one process on the whole batch."""

import contextlib
import copy

import pytest
import torch
from rank_pool import DEVICE, SIZE
from split_model import (
    CLASSES,
    DIM,
    Model,
    assert_close,
    assert_identical_on_all_ranks,
    assert_same_parameters,
    batch,
    new_head,
    random_ids,
)
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fewmax
from fewmax import samplers
from fewmax.distributed import ShardedHead

pytestmark = pytest.mark.on_ranks


def train_side_by_side(whole, wrapped, steps=4, parts=2):
    """Each sums its loss, so DDP's mean over the ranks is the whole batch's, divided by SIZE."""
    models = whole, wrapped.module
    optimizers = [fewmax.optim.AdamW(model.parameters(), 0.01, eps=1e-4) for model in models]
    for step in range(steps):
        for index in range(parts):
            everything, own = batch(step + index, whole.head.sampler)
            (whole(**everything) / SIZE).backward()
            with wrapped.no_sync() if index < parts - 1 and step else contextlib.nullcontext():
                wrapped(**own).backward()
        assert wrapped.module.head.weight.grad.layout == whole.head.weight.grad.layout
        assert_close(*(nn.utils.clip_grad_norm_(model.parameters(), 0.5) for model in models))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same_parameters(wrapped.module, whole)
    assert_identical_on_all_ranks(wrapped.module)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({"tied": True}, {"gradient_as_bucket_view": True}),
        ({"tied": True, "sparse_input": False}, {"find_unused_parameters": True}),
        ({"sparse_input": False}, {"static_graph": True}),
    ],
    ids=["untied", "tied", "tied to a dense input", "static"],
)
@pytest.mark.parametrize("has_dense", [True, False])
def test_accumulated_steps_match_one_process(model, options, has_dense):
    whole = Model(reduction="sum", **model)
    whole.layer.requires_grad_(has_dense)
    split = copy.deepcopy(whole)
    split.head.weight.data += dist.get_rank()  # DDP starts from the first rank's
    train_side_by_side(whole, DistributedDataParallel(split, **options))


def test_ddp_itself_gets_no_table_and_no_samplers_buffer():
    """NCCL could not reduce a sparse gradient, and a buffer has V entries."""
    sent, wrapped = [], DistributedDataParallel(Model())

    def note(state, bucket):
        sent.extend(bucket.parameters())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    wrapped.register_comm_hook(None, note)
    wrapped(random_ids(3), random_ids(3)).backward()
    assert set(sent) == set(wrapped.module.layer.parameters())
    assert not wrapped.modules_buffers


@pytest.mark.parametrize("kind", [samplers.Online, samplers.InBatch])
def test_a_sampler_learns_from_all_ranks(kind):
    alone, sampler = (kind(CLASSES, *[5] * (kind is samplers.Online)).to(DEVICE) for _ in range(2))
    wrapped = DistributedDataParallel(new_head(fewmax.Head, sampler=sampler))
    for step in range(3):
        if step == 2:  # a resized head has a new sampler
            alone = alone.with_num_classes(CLASSES + 1)
            wrapped.zero_grad()
            sampler = wrapped.module.resize_(CLASSES + 1).sampler
        target = random_ids(SIZE, 4)
        alone(target.flatten())
        wrapped(torch.ones(4, DIM, device=DEVICE), target[dist.get_rank()]).backward()
    assert_close(sampler.counts, alone.counts)


def test_a_copy_and_a_second_wrapper_train_too():
    whole = Model(reduction="sum")
    first = DistributedDataParallel(copy.deepcopy(whole))
    second = copy.deepcopy(first)
    train_side_by_side(copy.deepcopy(whole), second, steps=2)
    del second
    train_side_by_side(whole, DistributedDataParallel(first.module), steps=2)


def test_what_is_not_sound_is_refused_and_loses_nothing():
    before = new_head(ShardedHead)
    rows = before.weight.clone()
    DistributedDataParallel(before)
    assert torch.equal(before.weight, rows)
    wrapped = DistributedDataParallel(Model())
    with pytest.raises(NotImplementedError, match="all ignore_index"), wrapped.join():
        wrapped(random_ids(3), random_ids(3))
