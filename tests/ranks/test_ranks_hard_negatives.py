import copy

import pytest
import torch
from split_model import (
    CLASSES,
    Model,
    assert_close,
    assert_identical_on_all_ranks,
    assert_same_parameters,
    batch,
)

import fewmax
from fewmax import distributed, samplers
from fewmax.distributed import DataParallel, ShardedHead

pytestmark = pytest.mark.on_ranks


def new_model(kind):
    return Model(kind, sampler=samplers.HardNegatives(samplers.Uniform(CLASSES, 4)))


def train(model, optimizer, steps):
    wrapped, values = DataParallel(model), []
    for step in steps:
        torch.manual_seed(step)
        values.append(wrapped(**batch(step, None, lists=step % 2, extras=True, includes=True)[1]))
        values[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(values).detach()


def with_optimizer(model):
    return model, fewmax.optim.AdamW(model.parameters(), 0.01, eps=1e-4)


def test_shards_train_as_replicas_do_and_all_ranks_keep_one_tree():
    whole, split = new_model(fewmax.Head), new_model(ShardedHead)
    DataParallel(whole)
    runs = [(model, torch.optim.SGD(model.parameters(), 0.1)) for model in (split, whole)]
    for step in range(30):
        # Rounding breaks ties between clusters, so each step starts from the same bits.
        split.load_state_dict(copy.deepcopy(whole.state_dict()))
        assert_close(*(train(*run, [step]) for run in runs))
        assert_same_parameters(split, whole)
        assert_close(*(model.head.sampler.state_dict() for model in (split, whole)))
    assert (split.state_dict()["head.sampler.class_slots"] >= 0).sum() > 20
    assert_identical_on_all_ranks(split)
    assert_identical_on_all_ranks(whole)


def test_a_sharded_run_with_hard_negatives_resumes(tmp_path):
    first, second = (with_optimizer(new_model(ShardedHead)) for _ in range(2))
    train(*first, range(12))
    distributed.save(first[0], tmp_path, first[1])
    distributed.load(second[0], tmp_path, second[1])
    assert torch.equal(train(*first, range(12, 16)), train(*second, range(12, 16)))
