"""Choosing and checking a GPU, on a pretended machine with two, of which the second is current."""

from types import SimpleNamespace

import pytest
import torch
from torch.cuda._utils import _get_device_index

from fewmax import InputError
from fewmax._app.devices import resolve_device
from fewmax._kernels.gpu import self_check
from fewmax.lm.training import torchrun
from fewmax.vectors import Settings
from fewmax.vectors.training.gpu.device import choose_gpu

SPELLINGS = [
    *((name, 0) for name in ("cuda:0", 0, "0", torch.device("cuda", 0))),
    *((name, 1) for name in ("auto", "cuda", "cuda:1", 1, torch.device("cuda"))),
]


@pytest.fixture
def machine(monkeypatch):
    """Records the GPUs that got a tensor, that were made current, and that were checked."""
    seen = SimpleNamespace(opened=set(), set=[], checked=[], capability=(9, 0))

    def on_the_cpu(make):
        def allocate(*shape, device=None, **options):
            if device is not None and (device := torch.device(device)).type == "cuda":
                if (index := 1 if device.index is None else device.index) > 1:
                    raise torch.AcceleratorError("CUDA error: invalid device ordinal\nand advice")
                seen.opened.add(index)
            return make(*shape, **options)

        return allocate

    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 1,
        "set_device": lambda device: seen.set.append(_get_device_index(device)),  # as torch's does
        "get_device_capability": lambda device: seen.capability,
        "get_sync_debug_mode": lambda: 0,
        "synchronize": lambda device: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(
        "fewmax.vectors.training.gpu.known_answers.word2vec",
        lambda device, **_: seen.checked.append(device),
    )
    for name in ("zeros", "empty"):
        monkeypatch.setattr(torch, name, on_the_cpu(getattr(torch, name)))
    monkeypatch.setattr(
        "fewmax.vectors.training.gpu.device.is_gpu", lambda tensor: bool(seen.opened)
    )
    return seen


@pytest.mark.parametrize(("name", "index"), SPELLINGS, ids=repr)
def test_every_spelling_names_one_gpu(machine, name, index):
    expected = torch.device("cuda", index)
    assert resolve_device(name) == choose_gpu(name, Settings()) == expected
    assert (machine.opened, machine.set, machine.checked) == ({index}, [index], [expected])


@pytest.mark.parametrize("name", ["cpu", torch.device("cpu")], ids=repr)
def test_the_cpu_opens_no_gpu(machine, name):
    assert resolve_device(name) == torch.device("cpu")
    assert choose_gpu(name, Settings()) is None
    assert not machine.opened


@pytest.mark.parametrize("name", ["cuda:2", 2, -1, "gpu", "", "cuda:x", None, 1.5, True], ids=repr)
def test_a_device_that_is_not_there_is_refused_in_one_line(machine, name):
    with pytest.raises(InputError, match=f"^device '{name}' cannot be used .*cpu'`$"):
        resolve_device(name)


def test_a_check_runs_on_its_callers_current_gpu(machine):
    assert not self_check.find_fault(
        "word2vec", torch.device("cuda"), {}, package="fewmax.vectors.training.gpu"
    )
    assert machine.set == [1]


def test_only_an_error_that_the_gpu_survives_is_a_reason_to_fall_back(machine, monkeypatch):
    def fail(device):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("fewmax._kernels.gpu.known_answers.merge", fail)
    assert "kernels failed" in self_check.find_fault("merge", torch.device("cuda:0"), {})
    monkeypatch.setattr(torch.cuda, "synchronize", fail)  # as every call does after a sticky error
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        self_check.find_fault("merge", torch.device("cuda:0"), {})


def test_word_vectors_refuse_an_old_gpu_before_any_build(machine):
    machine.capability, cause = (7, 5), "compute capability 8.0 or later, and it has 7.5"
    with pytest.raises(InputError, match=cause):
        choose_gpu("cuda", Settings())
    with pytest.warns(RuntimeWarning, match=f"training on the CPU.*{cause}"):
        assert choose_gpu("auto", Settings()) is None
    assert not machine.checked
    machine.capability = (8, 0)
    assert choose_gpu("auto", Settings()) == torch.device("cuda:1")


@pytest.mark.parametrize("name", ["auto", "cuda", torch.device("cuda")], ids=repr)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_opens_only_its_own_gpu(machine, monkeypatch, name, rank):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert torchrun._rank_device(name) == torch.device("cuda", rank)
    assert machine.opened == {rank}


@pytest.mark.parametrize(
    ("name", "ranks", "message"),
    [("cuda:0", 2, "cannot share"), (1, 2, "cannot share"), ("cuda", 3, "need a GPU each")],
)
def test_ranks_that_would_share_a_gpu_are_refused(machine, monkeypatch, name, ranks, message):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    with pytest.raises(InputError, match=message):
        torchrun._rank_device(name)
    assert not machine.opened
