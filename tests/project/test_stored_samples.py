"""What users have stored goes on opening. Never regenerate these samples.

Those of model folders and checkpoints are opened beside the other tests of each.
"""

import dataclasses
import io
import json
import pickle
from pathlib import Path

import pytest
import stored_heads
import torch
from reference import assert_near
from safetensors.torch import load_file

import fewmax
from fewmax import Head, lm, losses, optim, samplers, vectors
from fewmax._legacy.pickles import OLD_CLUSTER_KEYS

SAMPLES = Path(__file__).parents[1] / "samples"
HEADS = {
    "unigram": lambda: Head(
        3, 7, loss=losses.NegativeSampling(), sampler=samplers.Unigram(range(7), 3), sparse=True
    ),
    "learning": lambda: Head(
        3,
        7,
        loss=losses.NCE("context"),
        sampler=samplers.Mixed(samplers.InBatch(7, memory=9), samplers.Online(7, 2, memory=9)),
        sparse=True,
    ),
}
OPTIMIZERS = {"unigram": optim.AdamW, "learning": optim.RowAdagrad}


def under(prefix, tensors):
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


@pytest.mark.parametrize("name", HEADS)
def test_a_heads_and_an_optimizers_state_dict(name):
    saved, head = under(f"{name}.", load_file(SAMPLES / "state-dicts-1.safetensors")), HEADS[name]()
    groups = json.loads((SAMPLES / "state-dicts-1.json").read_text())[name]
    optimizer = OPTIMIZERS[name](head.parameters())
    state = {index: under(f"optimizer.{index}.", saved) for index in groups[0]["params"]}
    head.load_state_dict(under("head.", saved))
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    assert_near(head.log_prob(saved["hidden"]), saved["log_prob"])
    assert_near(head.sampler.log_q(torch.arange(7)), saved["log_q"])
    head.nll(saved["hidden"], torch.arange(4)).sum().backward()
    # AdamW's rule for idle rows was not yet bounded, so its record holds for the others alone.
    rows = (state[0]["last_step"] == state[0]["step"]) | (name != "unigram")
    optimizer.step()
    assert rows.any()
    assert_near(head.weight[rows], saved["next_weight"][rows])


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, version) for name in stored_heads.HEADS for version in (1, 2)]
    + [(name, 3) for name in stored_heads.LATER_HEADS],
)
@pytest.mark.parametrize("stored_as", ["pickle", "state_dict"])
def test_a_head_and_its_optimizer_open_and_train_on(name, stored_as, version):
    saved = torch.load(SAMPLES / f"torch-{version}.pt", weights_only=False)[name]
    head, optimizer, hidden, target = map(saved.get, ["head", "optimizer", "hidden", "target"])
    if stored_as == "state_dict":
        head = (stored_heads.HEADS | stored_heads.LATER_HEADS)[name]()
        optimizer = stored_heads.optimizer_for(name, head)
        head.load_state_dict(saved["head_state"])
        optimizer.load_state_dict(saved["optimizer_state"])
    is_screened = isinstance(head.sampler, samplers.HardNegatives)
    if version == 3:
        assert head.retired.nonzero()[:, 0].tolist() == stored_heads.RETIRED
        assert_near(head.log_prob(hidden).exp(), saved["probabilities"])
        state, expected = head.state_dict(), saved["head_state"]
        state.pop("_score_options", None)  # version 3 has them in its metadata
        # Fixed samplers now save counts, and old clusters say nothing of the model.
        changed = {"class_log_q", "class_log_prior", "frequencies", "settings", *OLD_CLUSTER_KEYS}
        state, expected = (
            {key: each[key] for key in each if key.rpartition(".")[2] not in changed}
            for each in (state, expected)
        )
        torch.testing.assert_close(state, expected)
        torch.testing.assert_close(optimizer.state_dict(), saved["optimizer_state"])
    if "log_prob" in saved:
        assert_near(head.log_prob(hidden), saved["log_prob"])
    if "log_q" in saved and not getattr(head.sampler, "is_default", False):
        assert_near(head.sampler.log_q(torch.arange(head.num_classes)), saved["log_q"])
    torch.manual_seed(1)
    if name == "default" or not is_screened:  # there, both releases give the exact loss
        assert_near(torch.stack([head(hidden, target) for _ in range(3)]), saved["next_losses"])
    before = sum(head(hidden, target).item() for _ in range(20))
    for _ in range(30):
        head(hidden, target).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert sum(head(hidden, target).item() for _ in range(20)) < 0.95 * before


@pytest.mark.parametrize("name", stored_heads.FOURTH_HEADS)
@pytest.mark.parametrize("stored_as", ["pickle", "state_dict"])
def test_a_fourth_version_opens_whole(name, stored_as):
    saved = torch.load(SAMPLES / "torch-4.pt", weights_only=False)[name]
    head, optimizer, hidden, target = map(saved.get, ["head", "optimizer", "hidden", "target"])
    if stored_as == "state_dict":
        head = stored_heads.FOURTH_HEADS[name]()
        optimizer = stored_heads.optimizer_for(name, head)
        head.load_state_dict(saved["head_state"])
        optimizer.load_state_dict(saved["optimizer_state"])
    assert head.retired.nonzero()[:, 0].tolist() == stored_heads.RETIRED
    assert_near(head.log_prob(hidden).exp(), saved["probabilities"])
    torch.testing.assert_close(head.state_dict(), saved["head_state"])
    torch.testing.assert_close(optimizer.state_dict(), saved["optimizer_state"])
    before = head.nll(hidden, target).sum()
    for _ in range(10):
        head(hidden, target).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert head.nll(hidden, target).sum() < before


def test_a_new_pickle_names_only_public_classes(monkeypatch):
    """So private modules can move."""
    monkeypatch.setattr("fewmax.samplers.hard_negatives.sampler.MIN_CLUSTERED", 1)
    hidden, target, table = torch.randn(3, 4), torch.arange(3), torch.nn.Embedding(90, 4)
    hard = samplers.HardNegatives(samplers.Uniform(90, 4))
    heads = [Head(4, 90), Head.from_embedding(table, sampler=hard).retire_([7])]
    heads.append(fewmax.TwoTowerHead(4, 90, torch.nn.Embedding(90, 4)).to_head())
    heads[1](hidden, target)
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("fewmax"):
                named.add(name.partition(".")[0])
            return super().find_class(module, name)

    opened = Watching(io.BytesIO(pickle.dumps(heads))).load()
    assert named <= {*fewmax.__all__, *losses.__all__, *samplers.__all__}
    for head, copy in zip(heads, opened, strict=True):
        torch.testing.assert_close(copy.state_dict(), head.state_dict())
        assert copy.log_prob(hidden).equal(head.log_prob(hidden))


@pytest.mark.parametrize("name", ["words.vec", "words.bin"])
def test_vector_files_open_and_are_still_written_alike(name, tmp_path):
    model = vectors.load(SAMPLES / name)
    assert (model.words, model.matrix.tolist()) == (["the", "茶"], [[0.5, -2], [2**-20, 1024]])
    vectors.save(model, tmp_path / name)
    assert (tmp_path / name).read_bytes() == (SAMPLES / name).read_bytes()


def test_a_comparison_still_has_every_figure(toy_text, tmp_path, monkeypatch):
    monkeypatch.setattr("fewmax.lm.training.plots.can_draw", lambda: False)
    old = json.loads((SAMPLES / "lm-comparison-format-1.json").read_text())
    settings = lm.Settings(**old["settings"])
    lm.compare(toy_text / "valid.txt", tmp_path, settings=settings, losses=["nce"], samples=[4])
    new = json.loads((tmp_path / "results.json").read_text())
    assert (old["format"], old["settings"].keys()) == (new["format"], new["settings"].keys())
    assert old.keys() <= new.keys()
    (stored,), (written,) = old["outcomes"], new["outcomes"]
    assert stored.keys() <= written.keys()
    validation = lm.Evaluation(**stored["validation"])
    assert dataclasses.asdict(lm.Outcome(**stored | {"validation": validation})) == stored


@pytest.mark.parametrize("name", ["subwords", "mapped", "mapped fastText", "user dictionary"])
def test_pickled_vectors_open_whole(name):
    model, words, rows = pickle.loads((SAMPLES / "vectors-1.pickle").read_bytes())[name]
    assert model.get_mean_vector(words).tolist() == pytest.approx(rows, abs=1e-6)


def test_pickled_models_and_their_parts_open_and_work():
    saved = pickle.loads((SAMPLES / "objects-1.pickle").read_bytes())
    for name in ("lstm", "transformer", "log-bilinear"):
        model, lines, scores = saved[name]
        found = model.score(lines, self_normalized=True)
        assert [line.score for line in found] == pytest.approx(scores, abs=1e-4)
        assert not model._vocabulary.marks
    for tokenizer, line, tokens in saved["tokenizers"]:
        assert tokenizer.split(line) == tokens
        assert pickle.loads(pickle.dumps(tokenizer)) == tokenizer
    assert saved["vectors"].near("the") == vectors.load(SAMPLES / "words.vec").near("the")
    settings, line, evaluation = saved["others"]
    assert settings == vectors.Settings(dim=3, subsample=0.001)
    assert (line.score, type(evaluation)) == (scores[0], lm.Evaluation)
