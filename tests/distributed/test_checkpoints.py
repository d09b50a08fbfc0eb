import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from marks import slow_where
from rank_pool import DEVICE
from split_model import CLASSES, Model, assert_close, assert_same_parameters, batch, new_head
from torch import distributed as dist
from torch.distributed import checkpoint as dcp

import fewmax
from fewmax import InputError, losses, samplers
from fewmax.distributed import DataParallel, ShardedHead, blocks, load, save

SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-format-1"
KINDS = {"plain": fewmax.Head, "sharded": ShardedHead}
OPTIMIZERS = {
    "adamw": lambda model: fewmax.optim.AdamW(model.parameters(), 0.05),
    "adagrad": lambda model: fewmax.optim.RowAdagrad(model.parameters(), 0.05),
    "torch's": lambda model: torch.optim.SparseAdam([model.head.weight, model.head.bias], 0.05),
}


def shared(path):
    dist.barrier()
    return path / "checkpoint"


@pytest.mark.on_ranks
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("optimizer_name", slow_where(OPTIMIZERS, lambda name: name != "adamw"))
def test_two_steps_and_two_more_are_four(tmp_path, kind, optimizer_name):
    def begin():
        sampler = samplers.Online(CLASSES, 5, memory=20)
        model = Model(KINDS[kind], losses.NCE("learned"), sampler, tied=kind == "plain")
        return DataParallel(model), OPTIMIZERS[optimizer_name](model)

    def train(model, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            model.zero_grad()
            model(**batch(step, None)[1]).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9

    unbroken, folder = begin(), shared(tmp_path)
    with mock.patch.object(blocks, "NUMBERS_AT_ONCE", 20):
        for step in range(2):
            train(*unbroken, [step])
            save(unbroken[0], folder, unbroken[1], extra={"step": step + 1})
        train(*unbroken, [2, 4])
        resumed = begin()
        resumed[0](**batch(0, None)[1]).backward()  # DDP sums in another order on its first pass
        assert load(resumed[0], folder, resumed[1]) == {"step": 2}
    train(*resumed, [2, 4])
    for ours, theirs in zip(resumed[0].parameters(), unbroken[0].parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6 * (DEVICE != "cpu"))
    assert len(list(folder.iterdir())) == 2


@pytest.mark.on_ranks
def test_a_sharded_head_and_a_plain_one_open_each_others(tmp_path):
    whole, split, folder = Model(), Model(ShardedHead), shared(tmp_path)
    save(split, folder)
    load(whole, folder)
    assert_same_parameters(split, whole)
    save(whole := Model(), folder)
    load(split, folder)
    assert_same_parameters(split, whole)


@pytest.mark.on_ranks
def test_the_state_dict_suits_torchs_own_save_and_load(tmp_path):
    first, second, whole = Model(ShardedHead), Model(ShardedHead), Model()
    dcp.save(first.state_dict(), checkpoint_id=shared(tmp_path))
    for model in (second, whole):
        dcp.load(state := model.state_dict(), checkpoint_id=shared(tmp_path))
        model.load_state_dict(state)
    assert_same_parameters(first, whole)
    assert_same_parameters(second, whole)


@pytest.mark.on_ranks
def test_a_rank_that_cannot_write_fails_all_and_keeps_the_last_checkpoint(tmp_path):
    model, folder = Model(ShardedHead), shared(tmp_path)
    save(model, folder, extra="kept")
    is_last = dist.get_rank() == dist.get_world_size() - 1
    full = mock.patch("safetensors.torch.save", side_effect=OSError("No space left on device"))
    with full if is_last else torch.no_grad(), pytest.raises(InputError, match="No space left"):
        save(Model(ShardedHead), folder, extra="lost")
    assert load(again := Model(ShardedHead), folder) == "kept"
    assert torch.equal(again.head.weight, model.head.weight)


def check_sample(kind):
    """It was saved on 4 ranks, after two steps of AdamW."""
    expected = json.loads((SAMPLE.parent / "checkpoint-format-1.json").read_text())
    head = new_head(kind)
    optimizer = fewmax.optim.AdamW(head.parameters())
    assert load(head, SAMPLE, optimizer, prefix="head.") == {"step": 2}
    rows = head.class_ids().cpu() if kind is ShardedHead else slice(None)
    found = {"weight": head.weight.detach(), **optimizer.state[head.weight]}
    assert found.pop("step") == 2
    assert found.keys() >= expected.keys()
    for name, values in expected.items():
        assert_close(found[name].cpu(), torch.tensor(values)[rows])
    assert optimizer.param_groups[0]["lr"] == 0.05


@pytest.mark.on_ranks
def test_format_1_opens_on_other_ranks():
    check_sample(ShardedHead)


def test_format_1_opens_in_one_process_without_unpickling():
    Model()  # Numba's own cache is a pickle
    refuse = mock.Mock(side_effect=AssertionError)
    with mock.patch("pickle.load", refuse), mock.patch("torch.load", refuse):
        check_sample(fewmax.Head)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "upgrade fewmax"),
        ({"format": "other"}, "no checkpoint that fewmax saved"),
        ({"tensors": "../elsewhere"}, "damaged"),
        ({"model": [1]}, "damaged"),
        ({"optimizers": []}, "holds 0 optimizers"),
        ({"optimizers": [{"kind": "SGD"}]}, "is SGD, not AdamW"),
        ({"optimizers": [{"kind": "AdamW"}]}, "damaged"),
        ("cut", "cut short"),
        ("missing", "is missing"),
        ("overwritten", "damaged"),
        ("other model", r"head.weight is \(53, 6\) there and \(53, 7\) here"),
    ],
    ids=str,
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(tmp_path, change, message):
    folder, model = Path(shutil.copytree(SAMPLE, tmp_path / "copy")), Model()
    file = max(folder.glob("*/*.safetensors"))
    if change == "missing":
        file.unlink()
    elif change in ("cut", "overwritten"):
        file.write_bytes(file.read_bytes()[:-1] if change == "cut" else b"x" * file.stat().st_size)
    elif change == "other model":
        model.head.weight = torch.nn.Parameter(torch.zeros(CLASSES, 7))
    else:
        index = folder / "checkpoint.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | change))
    before = model.head.bias.clone()
    with pytest.raises(InputError, match=message):
        load(model, folder, fewmax.optim.AdamW(model.parameters()))
    assert torch.equal(model.head.bias, before)


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedHead(2, 9)


@pytest.mark.slow
@pytest.mark.on_ranks
@pytest.mark.parametrize("kind", KINDS)
def test_without_a_shared_disk_a_save_is_whole_or_refused(tmp_path, kind):
    (own := tmp_path / str(dist.get_rank())).mkdir()
    with contextlib.chdir(own):
        if kind == "sharded" and dist.get_world_size() > 1:
            with pytest.raises(InputError, match="must share one"):
                save(Model(ShardedHead), "checkpoint")
            return
        save(Model(), "checkpoint", extra="whole")
    assert load(Model(), tmp_path / "0/checkpoint") == "whole"


def test_a_schedule_a_tied_head_and_strided_weights_come_back(tmp_path):
    model = Model(tied=True)
    model.layer.weight.data = model.layer.weight.data.T
    optimizer = fewmax.optim.AdamW(model.parameters())
    model(torch.tensor([1], device=DEVICE), torch.tensor([2], device=DEVICE)).backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict()
    save(model, tmp_path, optimizer, extra=schedule)
    head = new_head(fewmax.Head)
    again = fewmax.optim.AdamW(head.parameters())
    assert load(head, tmp_path, again, prefix="head.") == schedule
    assert_close(again.state[head.weight], optimizer.state[model.head.weight])


@pytest.mark.on_ranks
@pytest.mark.parametrize("kind", [fewmax.optim.AdamW, fewmax.optim.RowAdam])
def test_a_bfloat16_head_resumes_with_the_bits_that_its_optimizer_keeps(tmp_path, kind):
    heads = [new_head(ShardedHead, dtype=torch.bfloat16) for _ in range(2)]
    saved, resumed = (kind(head.parameters(), 0.01) for head in heads)
    hidden = torch.randn(CLASSES, heads[0].in_features).to(DEVICE, torch.bfloat16)
    heads[0](hidden, torch.arange(CLASSES, device=DEVICE)).backward()
    saved.step()
    save(heads[0], shared(tmp_path), saved)
    load(heads[1], shared(tmp_path), resumed)
    assert saved.state[heads[0].bias]["low_bits"].any()
    torch.testing.assert_close(resumed.state_dict()["state"], saved.state_dict()["state"])
