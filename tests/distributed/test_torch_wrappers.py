"""Heads under PyTorch's own FSDP and DDP."""

import copy

import pytest
import torch
from rank_pool import DEVICE, SIZE
from split_model import assert_close, gathered
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fewmax import Head, losses, samplers
from fewmax.distributed import DataParallel, ShardedHead

pytestmark = pytest.mark.on_ranks


@pytest.mark.parametrize("lists", [(), (2,)], ids=str)
def test_fully_shard_gives_the_whole_batchs_gradients(lists):
    whole = Head(4, 30, loss=losses.NCE("learned"), device=DEVICE)  # it draws every class
    head = copy.deepcopy(whole)
    mesh = init_device_mesh(DEVICE, (SIZE,))
    fully_shard(head, mesh=mesh, reshard_after_forward=True, ignored_params={head.log_z_bias})
    for _ in range(2):
        hidden = torch.randn(SIZE, 5, 4, device=DEVICE)
        target = torch.randint(30, (SIZE, 5, *lists), device=DEVICE)
        whole(hidden, target).backward()
        head(hidden[dist.get_rank()], target[dist.get_rank()]).backward()
    assert_close(head.weight.grad.full_tensor(), whole.weight.grad)
    assert_close(head.bias.grad.full_tensor(), whole.bias.grad)


def test_fully_shard_refuses_a_sharded_head():
    model = nn.Sequential(ShardedHead(4, 8 * SIZE, sparse=False, device=DEVICE))
    with pytest.raises(RuntimeError, match="ShardedHead is already split"):
        fully_shard(model, mesh=init_device_mesh(DEVICE, (SIZE,)))


@pytest.mark.parametrize("wrap", [DistributedDataParallel, DataParallel])
def test_samplers_follow_the_first_ranks_buffers(wrap):
    counts, classes = [1 + i * dist.get_rank() for i in range(9)], torch.arange(9, device=DEVICE)
    sampler = samplers.Mixed(samplers.Unigram(counts, 3), samplers.Online(9, 3, memory=20))
    model = wrap(Head(2, 9, sampler=sampler, device=DEVICE))
    for training in (True, True, False):
        target = classes[dist.get_rank() :][:4]
        sampler.train(training)
        model(torch.ones(4, 2, device=DEVICE), target).backward()
    first, *others = gathered(sampler.log_q(classes))
    assert all(torch.equal(first, each) for each in others)
    assert first.exp().sum() == pytest.approx(6)
