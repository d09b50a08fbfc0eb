import copy
import gc
import io
from unittest import mock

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
    gathered,
    new_head,
    random_ids,
    train_side_by_side,
)
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fewmax
from fewmax import losses, samplers
from fewmax.distributed import DataParallel

pytestmark = pytest.mark.on_ranks

MODELS = {
    "nce": dict,
    "log Z from the context": lambda: {"loss": losses.NCE("context")},
    "softmax, plain PyTorch": lambda: {"loss": losses.SampledSoftmax(), "backend": "torch"},
    "a draw for each": lambda: {"sampler": samplers.Uniform(CLASSES, 4, per_example=True)},
    "exhaustive": lambda: {"loss": losses.Softmax()},
    "dense": lambda: {"sparse": False, "sparse_input": False},
    "tied": lambda: {"tied": True},
    "tied to a dense head": lambda: {"tied": True, "sparse": False},
}


def pair(**options):
    whole = Model(**options)
    split = copy.deepcopy(whole)
    return whole, split, DataParallel(split)


@pytest.mark.parametrize("name", MODELS)
def test_ten_steps_match_one_process(name):
    train_side_by_side(*pair(**MODELS[name]()))


def test_accumulation_target_lists_weights_and_adagrad():
    models = pair(loss=losses.SampledSoftmax())
    adagrad = lambda parameters: fewmax.optim.RowAdagrad(parameters, eps=1e-4)  # noqa: E731
    train_side_by_side(*models, adagrad, parts=3, lists=True, extras=True)


def test_only_touched_rows_travel_and_none_without_sync():
    def bytes_of_two_passes(num_classes):
        sampler = samplers.Uniform(num_classes, 8)
        head = fewmax.Head(64, num_classes, sampler=sampler, sparse=True, device=DEVICE)
        model = DataParallel(head)
        hidden, target = torch.randn(5, 64, device=DEVICE), random_ids(5)
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy:
            with model.no_sync():
                model(hidden, target).backward()
            unsynced = sum(call.args[1].nbytes for call in spy.call_args_list)
            model(hidden, target).backward()
        assert head.weight.grad.is_sparse
        return unsynced, sum(call.args[1].nbytes for call in spy.call_args_list)

    for unsynced, total in map(bytes_of_two_passes, (1000, 100_000)):
        assert unsynced == 4
        assert 16 * 64 * 4 < total < 21 * (64 * 4 + 20) + 200


@pytest.mark.parametrize("kind", ["unigram", "online", "tensorflow"])
def test_ranks_with_one_seed_draw_independently_from_the_right_distribution(kind):
    counts, target = torch.tensor([4.0, 2, 1, 1]), torch.zeros(1, dtype=torch.long)
    if kind == "tensorflow":
        draw = fewmax.tf_compat.uniform_candidate_sampler(target[None], 1, 20_000, False, 4)[0]
    elif kind == "online":
        draw = samplers.Online(4, 20_000)(target).ids
    else:
        draw = samplers.Unigram(counts, 20_000, power=1, draw="independent")(target).ids
    q = counts / 8 if kind == "unigram" else torch.full((4,), 0.25)
    draws = gathered(draw)
    assert (draw.bincount() / 20_000 - q).abs().max() < 0.015
    for other in draws[: dist.get_rank()]:
        together = (4 * draw + other).bincount(minlength=16).view(4, 4) / 20_000
        assert (together - torch.outer(q, q)).abs().max() < 0.015


def test_replicas_start_and_stay_identical_and_samplers_learn_from_all_ranks():
    def mixture():
        return samplers.Mixed(samplers.InBatch(CLASSES), samplers.Online(CLASSES, 5, memory=30))

    torch.manual_seed(dist.get_rank())
    model, alone = Model(loss=losses.NegativeSampling(), sampler=mixture()), mixture().to(DEVICE)
    wrapped, optimizer = DataParallel(model), fewmax.optim.AdamW(model.parameters(), 0.1)
    for step in range(8):
        torch.manual_seed(step)
        everything, own = batch(step, None)
        alone(everything["target"])
        wrapped(**own).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_identical_on_all_ranks(model)
    for learned, expected in zip(model.head.sampler.parts, alone.parts, strict=True):
        assert torch.equal(learned.counts, expected.counts)


@pytest.mark.parametrize("learns", [False, True])
def test_a_dense_head_works_under_plain_ddp(learns):
    sampler = samplers.Online(CLASSES, 5) if learns else None
    model = Model(loss=losses.NCE("context"), sampler=sampler, sparse=False, sparse_input=False)
    wrapped = DistributedDataParallel(model)
    for step in range(5):
        everything, own = batch(step, model.head.sampler if not learns else None)
        twin = copy.deepcopy(model)
        twin.zero_grad()
        model.zero_grad()
        model.head.reduction = twin.head.reduction = "sum"
        wrapped(**own).backward()
        if not learns:
            (twin(**everything) / SIZE).backward()
            assert_same_parameters(model, twin, lambda parameter: parameter.grad)
        assert all(
            torch.equal(g, model.head.bias.grad.cpu()) for g in gathered(model.head.bias.grad)
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_table_that_one_rank_skips_and_one_of_the_users_own(reentrant):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(9, 2, device=DEVICE))
            self.unused = nn.Embedding(9, 2, sparse=True, device=DEVICE)
            self.bag = nn.EmbeddingBag(9, 2, mode="sum", sparse=True, device=DEVICE)
            self.scale = nn.Parameter(torch.ones((), device=DEVICE))

        def forward(self, ids):
            total = nn.functional.embedding(ids, self.table, sparse=True).sum()
            total = total + (self.bag(ids[None]).sum() if dist.get_rank() == 0 else 0)
            return checkpoint(lambda x: x * self.scale, total, use_reentrant=reentrant)

    model, rank = Own(), dist.get_rank()
    wrapped = DataParallel(model, sparse_parameters=[model.table])
    for passes in (1, 2):
        wrapped(torch.tensor([rank, rank], device=DEVICE)).backward()
        expected = torch.zeros(9, 2, device=DEVICE)
        expected[:SIZE] = passes * 2 / SIZE
        assert_close(model.table.grad.to_dense(), expected)
        expected[1:] = 0
        assert_close(model.bag.weight.grad.to_dense(), expected)
    assert model.unused.weight.grad is None


def test_one_rank_can_evaluate_or_train_a_copy_alone():
    model = Model(sampler=samplers.Online(CLASSES, 5))
    wrapped, (everything, own) = DataParallel(model), batch(0, None)
    wrapped(**own).backward()
    if dist.get_rank() == 0:
        model.eval()(**everything)
        fewmax.diagnose(model.head, torch.randn(9, DIM, device=DEVICE), random_ids(9), draws=2)
        copy.deepcopy(model).train()(**everything).backward()
        torch.save(model, io.BytesIO())
        with pytest.raises(TypeError, match=r"take its \.module"):
            copy.deepcopy(wrapped)
    del wrapped
    gc.collect()
    if dist.get_rank() == 0:
        model.train()(**everything).backward()
    assert gathered("in step") == ["in step"] * SIZE


def test_mistakes_are_named():
    head = new_head(fewmax.Head)
    with pytest.raises(ValueError, match="parameters of the module"):
        DataParallel(head, sparse_parameters=[nn.Parameter(torch.ones(2))])
    wrapped = DataParallel(Model())
    with pytest.raises(NotImplementedError, match="all ignore_index"), wrapped.join():
        wrapped()
    if SIZE > 1:
        with pytest.raises(ValueError, match="weight must have one size on all ranks"):
            DataParallel(nn.Embedding(5 + dist.get_rank(), 2, sparse=True, device=DEVICE))


def test_a_two_tower_heads_mean_is_that_of_the_whole_batch():
    whole = fewmax.TwoTowerHead(DIM, CLASSES, nn.Embedding(CLASSES, DIM)).to(DEVICE)
    wrapped = DataParallel(copy.deepcopy(whole))
    hidden, target = torch.randn(SIZE + 3, DIM, device=DEVICE), random_ids(SIZE + 3)
    rank = dist.get_rank()
    own = slice(rank, None if rank == SIZE - 1 else rank + 1)  # the last rank has four examples
    for head, rows in ((whole, slice(None)), (wrapped, own)):
        drawn = whole.sampler(target[rows], generator=torch.Generator(DEVICE).manual_seed(0))
        head(hidden[rows], target[rows], candidates=drawn).backward()
    assert_close(*(next(head.parameters()).grad for head in (wrapped, whole)))


def test_a_sparse_table_may_lie_on_another_kind_of_device_than_the_body():
    """DDP compares the devices of all parameters that it has not been told to ignore."""
    model = nn.ModuleList([nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4, device="meta")])
    seen = []

    def note_ignored(ddp, module, **_):
        seen.extend(module._ddp_params_and_buffers_to_ignore)
        raise InterruptedError

    with (
        mock.patch.object(nn.parallel.DistributedDataParallel, "__init__", note_ignored),
        pytest.raises(InterruptedError),
    ):
        DataParallel(model)
    assert "0.weight" in seen
    assert "1.weight" not in seen
