"""The three models: what each may look at, that it learns, and that it comes back from a folder."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import toy_language
from reference import assert_near
from tiny_networks import SETTINGS, WORDS, each_network, random_network

from fewmax import InputError, lm
from fewmax.lm.corpus import read_corpus
from fewmax.lm.job import Job
from fewmax.lm.networks import NETWORKS, transformer
from fewmax.lm.scoring import numpy_scorer
from fewmax.lm.training.plan import fit_to_corpus
from fewmax.lm.training.trainer import Trainer


@each_network
def test_cuts_and_neighbours_change_nothing(settings, monkeypatch):
    network, ids = random_network(settings), torch.randint(10, (20, 3))
    whole, _ = network(ids)
    monkeypatch.setattr(transformer, "STEPS_AT_ONCE", 3)
    state, parts = None, []
    for part in ids[:, 1:2].split([1, 2, 9, 1, 7]):
        hidden, state = network(part, state)
        parts.append(hidden)
    assert_near(torch.cat(parts), whole[:, 1:2])


@each_network
def test_a_state_of_zeros_is_the_start_of_a_line(settings):
    network, ids = random_network(settings), torch.randint(10, (9, 2))
    ids[0] = WORDS.end_id
    fresh, state = network(ids)
    assert_near(network(ids, tuple(0 * part for part in state))[0], fresh)


@pytest.mark.parametrize(("settings", "reach"), [*zip(SETTINGS, (99, 7, 1, 3, 1), strict=True)])
def test_a_token_reaches_as_far_as_stated_and_never_back(settings, reach):
    network, ids = random_network(settings).double(), torch.randint(4, 9, (14, 1))
    changed = ids.index_fill(0, torch.tensor(3), 9)
    differs = (network(ids)[0] - network(changed)[0]).abs().amax((1, 2)) > 1e-12
    assert differs.tolist() == [3 <= time < 3 + reach for time in range(14)]


@pytest.mark.parametrize(("dim", "layers", "streams"), [(1, 1, 1), (37, 2, 5)])
def test_the_lstm_kernels_match_nn_lstm_in_float64(dim, layers, streams):
    network = random_network(lm.Settings(dim=dim, layers=layers))
    twin, ids = copy.deepcopy(network).double(), torch.randint(10, (6, streams))
    state, upstream = torch.randn(2, layers, streams, dim), torch.randn(6, streams, dim)
    results = []
    for each, dtype in ((network, torch.float32), (twin, torch.float64)):
        hidden, last = each(ids, tuple(state.to(dtype)))
        inputs = [each.embedding.weight, *each.lstm.parameters()]
        results.append([hidden, *last, *torch.autograd.grad(hidden, inputs, upstream.to(dtype))])
    assert "LstmLayer" in results[0][0].grad_fn.name()
    for pair in zip(*results, strict=True):
        assert_near(*pair)


def test_dropout_drops_its_share_and_keeps_the_mean():
    dropped = random_network(lm.Settings(dim=1, dropout=0.3)).train()._drop(torch.ones(333, 301))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
    for lane in range(4):  # the quarters of a random number
        assert (dropped.flatten()[lane::4] == 0).float().mean() == pytest.approx(0.3, abs=0.01)


def test_the_log_bilinear_formula():
    network = random_network(SETTINGS[3])
    hidden, _ = network(torch.tensor([[0], [1], [4], [5], [2], [6]]))
    rows, weights = network.embedding.weight, network.context
    assert_near(hidden[3, 0], (weights * rows[[5, 4, 1]]).sum(0))
    assert_near(hidden[5, 0], (weights[:2] * rows[[6, 2]]).sum(0))  # no further than the line


@pytest.mark.parametrize("model", NETWORKS)
@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_model_learns_the_toy_language(toy_text, toy_model, tmp_path, model, tied):
    options = {"dim": 32, "epochs": 2, "learning_rate": 0.02, "dropout": 0.0}
    settings, valid = lm.Settings(model=model, tied=tied, **options), toy_text / "valid.txt"
    trained = lm.train(toy_text / "train.txt", tmp_path, valid=valid, settings=settings)
    opened = lm.load(tmp_path)
    assert opened.evaluate(valid) == trained.evaluate(valid)
    assert opened.evaluate(valid).perplexity < 1.1 * lm.load(toy_model).evaluate(valid).perplexity
    assert (opened._network.head.weight is opened._network.embedding.weight) == tied
    assert opened.generate("the", seed=0).startswith("the ")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shape", [{"model": "log-bilinear", "context": 4}, {"layers": 2}], ids=str)
def test_scores_without_torch_are_the_models(toy_text, tmp_path, fewmax, monkeypatch, shape, tied):
    settings = lm.Settings(dim=8, epochs=1, learning_rate=0.05, tied=tied, **shape)
    model = lm.train(toy_text / "valid.txt", tmp_path, settings=settings)
    monkeypatch.setattr(numpy_scorer, "LINES_AT_ONCE", 7)
    lines = ["", "zebra the", *toy_language.text(20, seed=5).splitlines(), "the noun1 " * 30]
    monkeypatch.setattr(lm, "load", None)
    output = fewmax("lm", "score", tmp_path, "--json", stdin="\n".join(lines)).out
    for printed, line in zip(output.splitlines(), model.score(lines, exact=True), strict=True):
        assert json.loads(printed)["token_scores"] == pytest.approx(line.token_scores, abs=1e-5)
        assert json.loads(printed)["unknown"] == line.unknown


def test_numpy_scores_import_neither_torch_nor_numba(toy_text, tmp_path):
    settings = lm.Settings(model="log-bilinear", dim=4, epochs=1)
    lm.train(toy_text / "valid.txt", tmp_path, settings=settings)
    command = [sys.executable, "-X", "importtime", "-m", "fewmax", "lm", "score", tmp_path]
    result = subprocess.run(command, input="the\n", capture_output=True, text=True, check=True)
    assert float(result.stdout) < 0
    assert not {"torch", "numba"} & {line.split()[-1] for line in result.stderr.splitlines()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "gru"}, "`model` must be one of"),
        ({"context": 3}, "`context` must be left out"),
        ({"model": "log-bilinear", "layers": 2}, "`layers` must be 1"),
        ({"max_vocab": 2}, "`max_vocab` must be from 3"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        lm.Settings(**options)


@pytest.mark.parametrize("model", NETWORKS)
def test_bfloat16_learns_as_float32_does(toy_text, model):
    text, options = toy_text / "valid.txt", {"dim": 16, "epochs": 2, "learning_rate": 0.02}
    plain, narrow = (
        lm.train(text, settings=lm.Settings(model=model, bfloat16=each, dropout=0.0, **options))
        for each in (False, True)
    )
    assert narrow.evaluate(text).perplexity == pytest.approx(plain.evaluate(text).perplexity, 0.05)
    if model != "log-bilinear":  # it has no products of matrices
        assert narrow.score(["the noun1"]) != plain.score(["the noun1"])


def test_a_transformer_warms_up_and_its_layers_take_a_third_of_the_rate(toy_text):
    """Adam's first step moves a weight by the rate."""
    settings = lm.Settings(model="transformer", dim=8, epochs=99, learning_rate=0.6)
    corpus = read_corpus(toy_text / "valid.txt", None, settings)
    trainer = Trainer(corpus, fit_to_corpus(settings, corpus), Job(torch.device("cpu")))
    before = copy.deepcopy(trainer.network)
    next(trainer.epoch())
    for name, expected in {"layers.0.merge.weight": 0.001, "norm.weight": 0.003}.items():
        moved = trainer.network.get_parameter(name) - before.get_parameter(name)
        assert moved.abs().max().item() == pytest.approx(expected, rel=0.01)
    trainer.step = trainer.steps // 10
    assert trainer.learning_rate() == 0.6


def test_cudnns_lstm_never_runs_under_autocast(monkeypatch):
    """CUDA's autocast would run it in float16, whatever type was asked for."""
    network, seen = random_network(SETTINGS[0]).requires_grad_(False), []
    network.lstm.register_forward_pre_hook(
        lambda *_: seen.append(torch.is_autocast_enabled("cuda"))
    )
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    torch.set_autocast_enabled("cuda", True)
    try:
        network(torch.zeros(3, 2, dtype=torch.long))
        seen.append(torch.is_autocast_enabled("cuda"))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert seen == [False, True]
