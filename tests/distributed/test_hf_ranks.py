"""A patched Hugging Face model under DDP and FSDP2, against an unpatched one on all the batches."""

import pytest
import torch
from hf_models import V, assert_same, batch, build, build_large, error_of, long_batch, step
from rank_pool import DEVICE, SIZE
from split_model import assert_identical_on_all_ranks
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fewmax
from fewmax import hf

pytestmark = pytest.mark.on_ranks


def batch_of(rank):
    return {name: value[rank % 3, None].to(DEVICE) for name, value in batch().items()}


def mean_over_ranks(name):
    results = [step(build(name).to(DEVICE), batch_of(rank)) for rank in range(SIZE)]
    means = {key: sum(each[key] for each in results) / SIZE for key in results[0]}
    return means | {"loss": results[dist.get_rank()]["loss"]}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "phi"])
def test_ddp(name, sparse):
    model, own = hf.patch(build(name).to(DEVICE), V, sparse=sparse), batch_of(dist.get_rank())
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)  # as under Trainer
    actual = {key.removeprefix("module."): value for key, value in step(wrapped, own).items()}
    assert_same(actual, mean_over_ranks(name))
    hf.patch(wrapped, 8, sparse=sparse)
    optimizer = fewmax.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(**own).loss.backward()
        assert model.lm_head.weight.grad.is_sparse == sparse
        optimizer.step()
    assert_identical_on_all_ranks(model)


@pytest.mark.parametrize("sparse", [False, True])
def test_ddp_with_screening(sparse):
    model = build_large("phi").to(DEVICE)
    inputs = {name: value.to(DEVICE) for name, value in long_batch().items()}
    expected = step(model, inputs)
    found = step(DistributedDataParallel(hf.patch(model, sparse=sparse)), inputs)
    found = {name.removeprefix("module."): value for name, value in found.items()}
    assert 1e-3 < error_of(found, expected) < 0.12
    fewmax.optim.AdamW(model.parameters()).step()
    assert_identical_on_all_ranks(model)


def sharded(name, reshards_head, sparse=False):
    """The output layer has a group of its own, as under accelerate."""
    model = hf.patch(build(name).to(DEVICE), V, sparse=sparse)
    mesh, body = init_device_mesh(torch.device(DEVICE).type, (SIZE,)), model.model
    tied = [body.embed_tokens] if model.config.tie_word_embeddings else []
    fully_shard(body.layers[0], mesh=mesh)
    fully_shard([body.norm, *tied, model.lm_head], mesh=mesh, reshard_after_forward=reshards_head)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("name", ["gemma2", "llama"])
def test_fsdp(name):
    model = sharded(name, reshards_head=False)
    for _ in range(2):
        model.zero_grad()
        output = model(**batch_of(dist.get_rank()))
        output.loss.backward()
        grads = {key: parameter.grad.full_tensor() for key, parameter in model.named_parameters()}
        assert output.logits is None
        assert_same(grads | {"loss": output.loss}, mean_over_ranks(name))


def test_fsdp_under_the_head_of_trl():
    trl, results = pytest.importorskip("trl.trainer"), []
    for change in (hf.unpatch, lambda model: model):
        model = change(sharded("gemma2", reshards_head=False))
        trl.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        loss = model(**batch_of(dist.get_rank()), fused_lm_head=True).loss
        loss.backward()
        grads = {key: parameter.grad.full_tensor() for key, parameter in model.named_parameters()}
        results.append(grads | {"loss": loss})
    assert_same(*results)


def test_what_fsdp_cannot_do_is_refused():
    with pytest.raises(ValueError, match="reshard_after_forward=False"):
        sharded("llama", reshards_head=True)(**batch_of(0))
    with pytest.raises(ValueError, match="sparse=False"):
        sharded("llama", reshards_head=False, sparse=True)(**batch_of(0))
    with pytest.raises(ValueError, match="before it is sharded"):
        hf.patch(sharded("llama", reshards_head=False))
