"""`Head.save` and `Head.load`: the loaded head has the saved one's scores, with no sampler."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fewmax import Head, Index, InputError, TwoTowerHead, losses, samplers
from fewmax._heads.head_file import FILE

D, V = 4, 30
SAMPLE = Path(__file__).parents[1] / "samples" / "head-format-1"


class OwnLoss(losses.NegativeSampling):
    def correction(self, log_q):
        return 0.5 * log_q


def skewed():
    return samplers.LogUniform(V, 8)


HEADS = {
    "default": lambda: Head(D, V),
    "options": lambda: Head(
        D, V, cosine=True, scale=7, softcap=5, margin=0.1, label_smoothing=0.1, ignore_index=0
    ),
    "learned scale": lambda: Head(D, V, cosine=True, scale=nn.Parameter(torch.tensor(3.0))),
    "bfloat16": lambda: Head(D, V, bias=False, sparse=True, dtype=torch.bfloat16),
    "float64": lambda: Head(D, V, loss=losses.Softmax(), reduction="sum", dtype=torch.float64),
    "z penalty": lambda: Head(D, V, loss=losses.SampledSoftmax(0.1, True), sampler=skewed()),
    "fitted log Z": lambda: Head(D, V, loss=losses.NCE(3.5), bias=False),
    "learned log Z": lambda: Head(D, V, loss=losses.NCE("learned")),
    "log Z by context": lambda: Head(D, V, loss=losses.NCE("context")),
    "log Q": lambda: Head(D, V, loss=losses.NegativeSampling(), sampler=skewed(), bias=False),
    "GBCE": lambda: Head(D, V, loss=losses.GBCE(), sampler=skewed(), dtype=torch.bfloat16),
    "logistic": lambda: Head(D, V, loss=losses.FullLogistic()),
    "own loss": lambda: Head(D, V, loss=OwnLoss(), sampler=skewed()),
    "towers": lambda: TwoTowerHead(D, V, nn.Embedding(V, D)).to_head(),
}


@pytest.mark.parametrize("retired", [[], [3, 29]])
@pytest.mark.parametrize("name", HEADS)
def test_a_loaded_head_gives_the_saved_ones_results(name, retired, tmp_path):
    head = HEADS[name]().eval()
    for parameter in head.parameters():
        parameter.data += torch.rand_like(parameter)
    head.retire_(retired).save(tmp_path / "head")
    loaded = Head.load(str(tmp_path / "head"))
    hidden, target = torch.randn(5, D, dtype=head.weight.dtype), torch.tensor([0, 1, 2, 4, 28])

    def results(of):
        found = [of.score(hidden, target), of.log_prob(hidden), of.log_partition(hidden)]
        return [*found, of(hidden, target), *of.topk(hidden, 5), of.rank(hidden, target)]

    torch.testing.assert_close(results(loaded), results(head))
    assert loaded.weight.dtype == head.weight.dtype
    assert (loaded.self_normalized, loaded.sparse) == (head.self_normalized, head.sparse)
    if head.weight.dtype != torch.bfloat16:  # where `restore_` rounds the bias
        scores = [each.restore_(retired).log_prob(hidden) for each in (loaded, head)]
        torch.testing.assert_close(*scores)
    loaded.train()(hidden, target).backward()


@pytest.mark.parametrize("name", ["log Q", "learned scale", "towers"])
def test_an_index_opens_on_the_loaded_head(name, tmp_path):
    pytest.importorskip("faiss")
    head, hidden = HEADS[name]().retire_([5]), torch.randn(3, D)
    head.save(tmp_path / "head")
    (index := head.index()).save(tmp_path / "index")
    loaded = Index.load(tmp_path / "index", Head.load(tmp_path / "head"))
    torch.testing.assert_close(loaded.topk(hidden, 4), index.topk(hidden, 4))


def test_the_sample_of_version_1_opens():
    expected = json.loads((SAMPLE / "expected.json").read_text())
    head = Head.load(SAMPLE / "head")
    scores = head.score(torch.tensor(expected["hidden"]), torch.tensor(expected["target"]))
    torch.testing.assert_close(scores, torch.tensor(expected["scores"]))
    assert head.retired.nonzero()[:, 0].tolist() == expected["retired"]


def test_a_loss_with_its_own_link_is_refused_and_the_old_file_stays(tmp_path):
    class Doubled(losses.NCE):
        def link(self, scores):
            return 2 * scores

    (path := tmp_path / "head").write_text("old")
    with pytest.raises(TypeError, match="state_dict"):
        Head(D, V, loss=Doubled()).save(path)
    assert path.read_text() == "old"


def test_damaged_and_foreign_files_are_named(tmp_path):
    path, good = tmp_path / "head", (SAMPLE / "head").read_bytes()
    settings, arrays = FILE.read(SAMPLE / "head")

    def refused(message):
        with pytest.raises(InputError, match=message):
            Head.load(path)

    refused("no file")
    flipped = good[:-1] + bytes([good[-1] ^ 1])
    for content in (b"", good[:-9], flipped, good.replace(b"softcap", b"softcup")):
        path.write_bytes(content)
        refused("is damaged")
    for name, wrong in [
        ("weight", np.zeros(3, np.float32)),
        ("weight", np.zeros((V, D), np.int64)),
        ("bias", np.zeros(3, np.float32)),
        ("scale", np.ones(3, np.float32)),
        ("retired", np.ones(V, bool)),
    ]:
        FILE.save(path, settings, arrays | {name: wrong})
        refused("is damaged")
    for wrong in ({}, [], settings | {"loss": {"name": "Loss"}}, settings | {"loss": 3}):
        FILE.save(path, wrong, arrays)
        refused("is damaged")
    for write in (torch.save, save_file):
        write(Head(D, V).state_dict(), path)
        refused("no head that fewmax saved")
    dataclasses.replace(FILE, version=FILE.version + 1).save(path, settings, arrays)
    refused("upgrade fewmax")
