"""A `Head` under FSDP2, and a `ShardedHead` beside it, against one process on the whole batch."""

import copy

import pytest
import torch
from marks import slow_where
from rank_pool import DEVICE, SIZE
from split_model import (
    CLASSES,
    DIM,
    Model,
    assert_close,
    batch,
    gathered,
    new_head,
    random_ids,
    whole_state,
)
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fewmax
from fewmax import losses, samplers
from fewmax.distributed import DataParallel, ShardedHead, load, save
from fewmax.optim import AdamW, RowAdagrad, clip_grad_norm_

pytestmark = pytest.mark.on_ranks


def shard(module, ignored=(), shape=(SIZE,), **options):
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    scalars = {parameter for parameter in module.parameters() if not parameter.dim()}
    return fully_shard(module, mesh=mesh, ignored_params=scalars | set(ignored), **options)


def step_side_by_side(models, optimizers, step, scale=1):
    for index in range(2):
        everything, own = batch(step + index, models[0].head.sampler)
        (models[0](**everything) * scale).backward()
        models[1](**own).backward()
    assert_close(*(plain(clip_grad_norm_(model.parameters(), 0.5)) for model in models))
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    assert_close(*map(whole_state, models))


def plain(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@pytest.mark.parametrize(
    ("layout", "kind"),
    [("with the model", AdamW), ("on its own", RowAdagrad), ("tied", AdamW), ("replicated", AdamW)],
)
def test_a_head_trains_and_evaluates_as_in_one_process(layout, kind):
    options = {"loss": losses.NCE("context"), "tied": layout == "tied", "reduction": "sum"}
    whole = Model(sparse=False, sparse_input=False, **options)
    split = copy.deepcopy(whole)
    split.head.sparse = True  # FSDP reduces only dense gradients
    if layout == "on its own":
        shard(split.head)
    shard(split, shape=(SIZE, 1) if layout == "replicated" else (SIZE,))
    models = whole, split
    optimizers = [kind(model.parameters(), 0.01, eps=1e-4) for model in models]
    for step in range(3):
        step_side_by_side(models, optimizers, step, 1 / SIZE)

    hidden, target = torch.randn(SIZE, 3, DIM).to(DEVICE), random_ids(SIZE, 3)
    own = hidden[dist.get_rank()], target[dist.get_rank()]
    calls = {"log_prob": own[:1], "topk": (own[0], 4), "rank": own, "export": ()}
    for method, arguments in calls.items():
        assert_close(*(getattr(model.head, method)(*arguments) for model in models))
    whole.head.nll(hidden, target).mean().backward()
    split.head.nll(*own).mean().backward()
    for ours, theirs in zip(split.head.parameters(), whole.head.parameters(), strict=True):
        assert_close(plain(ours.grad), theirs.grad)


def test_a_head_that_was_tied_to_a_layer_follows_its_shards():
    layer = nn.Linear(DIM, CLASSES, device=DEVICE)
    whole = fewmax.Head.from_linear(copy.deepcopy(layer))  # it draws every class
    head = fewmax.Head.from_linear(layer)
    shard(layer)
    hidden, target = torch.randn(SIZE, 3, DIM).to(DEVICE), random_ids(SIZE, 3)
    whole(hidden, target).backward()
    head(hidden[dist.get_rank()], target[dist.get_rank()]).backward()
    assert_close(layer.weight.grad.full_tensor(), whole.weight.grad)


def test_a_copy_of_a_head_still_gathers_its_shards():
    head = fewmax.Head(DIM, CLASSES, device=DEVICE)
    hidden, target = torch.randn(3, DIM).to(DEVICE), random_ids(3)
    expected = head.nll(hidden, target)
    shard(nn.Sequential(head))
    assert_close(copy.deepcopy(head).nll(hidden, target), expected)


def test_a_head_starts_on_the_meta_device_and_takes_bfloat16():
    expected, head = new_head(fewmax.Head), new_head(fewmax.Head, device="meta")
    shard(head, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    head.to_empty(device=DEVICE).reset_parameters()
    weight = head.weight.full_tensor()
    assert_close(head.bias.full_tensor(), expected.bias)
    assert len(weight.unique(dim=0)) == CLASSES
    assert weight.abs().max() <= DIM**-0.5
    expected.weight.data.copy_(weight)
    inputs = torch.randn(4, DIM).to(DEVICE), random_ids(4)
    candidates = expected.sampler(inputs[1])
    results = [each(*inputs, candidates=candidates) for each in (head, expected)]
    torch.testing.assert_close(*results, rtol=0.03, atol=0)
    results[0].backward()
    assert head.weight.grad.dtype == torch.float32


def test_a_sampler_learns_from_all_ranks():
    head = shard(new_head(fewmax.Head, sampler=samplers.Online(CLASSES, 5)))
    target = random_ids(SIZE, 4)
    head(torch.ones(4, DIM, device=DEVICE), target[dist.get_rank()]).backward()
    assert_close(
        head.sampler.counts[:CLASSES], target.flatten().bincount(minlength=CLASSES).float()
    )


@pytest.mark.parametrize(
    ("sparse", "kind"),
    slow_where(
        [(True, AdamW), (False, AdamW), (True, RowAdagrad)], lambda *case: case != (True, AdamW)
    ),
)
def test_a_sharded_head_beside_fsdp_clips_and_resumes(sparse, kind, tmp_path):
    def start(head):
        model = Model(head, losses.NCE("learned"), sparse=sparse, sparse_input=False)
        if head is ShardedHead:
            shard(model, model.head.parameters())
        return model, kind(model.parameters(), 0.01, eps=1e-4)

    def resumed(head):
        model, optimizer = start(head)
        load(model, tmp_path, optimizer)
        return model, optimizer

    whole, optimizer = start(fewmax.Head)
    save(whole, tmp_path, optimizer)
    split, own_optimizer = resumed(ShardedHead)
    for step in range(2):
        step_side_by_side((whole, split), (optimizer, own_optimizer), step)
    with torch.no_grad():  # which leaves FSDP's root gathered
        split(random_ids(2), random_ids(2))
    save(split, tmp_path, own_optimizer)
    # Each kind of model opens it, and goes on as the other one does without a break.
    for pair in (
        ((whole, optimizer), resumed(ShardedHead)),
        (resumed(fewmax.Head), (split, own_optimizer)),
    ):
        models, optimizers = zip(*pair, strict=True)
        for step in (2, 3):
            step_side_by_side(models, optimizers, step)


def test_stock_clipping_beside_fsdp_raises():
    model = Model(ShardedHead, sparse_input=False)
    shard(model, model.head.parameters())(random_ids(2), random_ids(2)).backward()
    with pytest.raises(RuntimeError, match="Tensor and DTensor"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def test_a_sparse_head_under_data_parallel_beside_fsdp():
    whole = Model(sparse_input=False)
    split = copy.deepcopy(whole)
    shard(split.embedding), shard(split.layer)
    wrapper = DataParallel(split.head)
    split.forward = lambda inputs, **rest: wrapper(
        split.layer(split.embedding(inputs)).tanh(), **rest
    )
    optimizers = [AdamW(model.parameters(), 0.01, eps=1e-4) for model in (whole, split)]
    for step in range(3):
        step_side_by_side((whole, split), optimizers, step)
    assert all(torch.equal(each, split.head.weight.cpu()) for each in gathered(split.head.weight))


@pytest.mark.parametrize("kind", [AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("table", [fewmax.Head, ShardedHead])
def test_weight_decay_spares_retired_classes_on_every_rank(table, kind):
    head, gone = new_head(table, sparse=False).retire_(range(5, 40)), slice(5, 40)
    before = copy.deepcopy(whole_state(head if table is ShardedHead else shard(head)))
    head(torch.ones(2, DIM, device=DEVICE), torch.arange(2, device=DEVICE)).backward()
    kind(head.parameters(), 0.1, weight_decay=1).step()
    for name in ("weight", "bias"):
        is_same = (whole_state(head)[name] == before[name]).view(CLASSES, -1).all(1)
        assert is_same[gone].all()
        assert is_same.sum() == 35
