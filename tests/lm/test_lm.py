"""Language models from Python."""

import collections
import json
import math

import numpy as np
import pytest
import torch
import toy_language
from marks import slow_where
from reference_shares import log_share
from safetensors.torch import load_file
from torch import nn

from fewmax import InputError, lm
from fewmax.lm.corpus import read_corpus
from fewmax.lm.job import Job
from fewmax.lm.scoring import network_scorer, streams
from fewmax.lm.settings import LOSSES
from fewmax.lm.training.monitor import read_losses
from fewmax.lm.training.trainer import Trainer

LINES = ["the noun1 verb2 like1", "", "the zebra verb0", "the noun3 verb1 like3 " * 9, "like2"]


@pytest.fixture(scope="module")
def model(toy_model):
    return lm.load(toy_model, device="cpu")


def plain_pytorch(folder, tokens):
    """log p and log Z at each token, from the stored files with none of fewmax's code."""
    weights = {
        name: value.double() for name, value in load_file(folder / "model.safetensors").items()
    }
    known = json.loads((folder / "vocabulary.json").read_text())["tokens"]
    ids = torch.tensor([known.index(t if t in known else "<unk>") for t in ["\n", *tokens]])
    lstm = nn.LSTM(64, 64).double().requires_grad_(False)
    lstm.load_state_dict({k[5:]: v for k, v in weights.items() if k.startswith("lstm.")})
    hidden, _ = lstm(weights["embedding.weight"][ids[:-1]])
    scores = hidden @ weights["head.weight"].T + weights["head.bias"]
    return scores.log_softmax(1).gather(1, ids[1:, None])[:, 0], scores.logsumexp(1)


@pytest.mark.parametrize("loss", slow_where(LOSSES, lambda loss: loss != "nce"))
def test_every_loss_learns_the_language(toy_text, loss):
    # The default k exceeds this vocabulary. test_mathematics.py covers draws that are smaller.
    settings = lm.Settings(loss=loss, dim=64, learning_rate=0.01, dropout=0.0)
    model = lm.train(toy_text / "train.txt", settings=settings)
    assert 0.99 < model.evaluate(toy_text / "valid.txt").perplexity / toy_language.PERPLEXITY < 1.03
    assert model.self_normalized == ("softmax" not in loss)
    scores = [line.score for line in model.score(toy_language.text(100, seed=3).splitlines())]
    assert np.mean(scores) == pytest.approx(toy_language.LINE_LOG_PROBABILITY, abs=0.2)


@pytest.mark.slow
def test_the_defaults_suit_a_tiny_text_with_fewer_words_than_samples(tmp_path, toy_text):
    (tmp_path / "tiny.txt").write_text(toy_language.text(300, seed=2))
    model = lm.train(tmp_path / "tiny.txt")
    assert model.evaluate(toy_text / "valid.txt").perplexity < 1.15 * toy_language.PERPLEXITY


def test_evaluation_reads_one_stream(model, toy_model, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "TOKENS_AT_ONCE", 7)
    (tmp_path / "text").write_text("\n".join(LINES))
    log_probs, log_z = plain_pytorch(
        toy_model, [t for line in LINES for t in [*line.split(), "\n"]]
    )
    expected = {
        "perplexity": math.exp(-log_probs.mean()),
        "tokens": 49,
        "unknown": 1,
        "log_z_mean": float(log_z.mean()),
        "log_z_std": float(log_z.std(correction=0)),
    }
    result = model.evaluate(tmp_path / "text")
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"self_normalized": True}], ids=str)
@pytest.mark.parametrize(("tokens", "lines"), [(2048, 256), (6, 3)])
def test_each_line_is_scored_on_its_own(
    model, toy_model, toy_text, monkeypatch, options, tokens, lines
):
    monkeypatch.setattr(network_scorer, "TOKENS_AT_ONCE", tokens)
    monkeypatch.setattr(network_scorer, "LINES_AT_ONCE", lines)
    mean_log_z = model.evaluate(toy_text / "valid.txt").log_z_mean
    for line, result in zip(LINES, model.score(iter(LINES), **options), strict=True):
        log_probs, log_z = plain_pytorch(toy_model, [*line.split(), "\n"])
        expected = log_probs + (log_z - mean_log_z) * ("self_normalized" in options)
        expected[:-1] += torch.tensor([log_share(toy_model, word) for word in line.split()])
        assert result.token_scores == pytest.approx(expected.tolist(), abs=5e-5)
        assert result.score == pytest.approx(float(expected.sum()), abs=5e-4)
        assert result.tokens == [*line.split(), "</s>"]
        assert result.unknown == line.count("zebra")
    assert model.score([]) == []


def test_training_prepares_the_start_state(model):
    """Each line of the language starts with the same word."""
    (line,) = model.score(LINES[:1])
    assert abs(line.token_scores[0]) < 0.05
    assert model.predict("", top=1)[0][1] > 0.99


def test_predict(model):
    assert model.predict("the noun5 verb0")[0][0] == "like5"
    assert model.predict("the noun5 verb0 like5")[0][0] == "</s>"
    assert sum(chance for _, chance in model.predict("zebra", top=999)) == pytest.approx(
        1, abs=1e-5
    )


def test_generate_samples_the_models_distribution(model):
    words = [
        model.generate("the noun2", max_tokens=1, seed=seed).split()[2] for seed in range(1000)
    ]
    counts = collections.Counter(words)
    for word, chance in model.predict("the noun2", top=4):
        assert counts[word] / 1000 == pytest.approx(chance, abs=0.045)
    assert model.generate(seed=3) == model.generate(seed=3)
    likeliest = model.predict("the noun2")[0][0]
    assert model.generate("the noun2", temperature=0) == f"the noun2 {likeliest} like2"
    assert "<unk>" not in "".join(model.generate(temperature=50, seed=seed) for seed in range(10))


def test_a_seed_fixes_the_bytes_and_spares_the_callers_generator(toy_text, tmp_path):
    before, saved = torch.get_rng_state(), []
    for index, seed in enumerate([1, 1, 2]):
        settings = lm.Settings(dim=8, layers=2, samples=4, epochs=1, seed=seed)
        lm.train(toy_text / "valid.txt", tmp_path / str(index), settings=settings)
        assert lm.load(tmp_path / str(index)).score(LINES)[0].score < 0
        saved.append((tmp_path / str(index) / "model.safetensors").read_bytes())
    assert saved[0] == saved[1] != saved[2]
    assert torch.equal(torch.get_rng_state(), before)


def test_an_epoch_trains_on_every_token_once(toy_text):
    path = toy_text / "valid.txt"
    corpus = read_corpus(
        path, toy_text / "train.txt", lm.Settings(tokenizer="whitespace", min_count=1)
    )
    trainer = Trainer(corpus, lm.Settings(dim=4, batch_size=4, epochs=1), Job(torch.device("cpu")))
    targets = []
    trainer.network.head.register_forward_pre_hook(lambda _, inputs: targets.append(inputs[1]))
    assert len(list(trainer.epoch())) == trainer.steps
    assert sorted(torch.cat(targets).flatten().tolist()) == sorted(corpus.train)


def test_the_best_epoch_is_returned_and_saved(tmp_path):
    # The better the training text is learned, the worse this validation text looks.
    (tmp_path / "train").write_text("a b c d\n" * 200)
    (tmp_path / "valid").write_text("a b c d\n" * 30 + "d c b a\n" * 3)
    events, settings = [], lm.Settings(dim=16, epochs=20, learning_rate=0.02)
    model = lm.train(
        tmp_path / "train",
        tmp_path / "model",
        valid=tmp_path / "valid",
        settings=settings,
        report=events.append,
    )
    perplexities = [event.validation.perplexity for event in events if isinstance(event, lm.Epoch)]
    assert min(perplexities) < perplexities[-1]
    for each in (model, lm.load(tmp_path / "model")):
        assert each.evaluate(tmp_path / "valid").perplexity == pytest.approx(min(perplexities))
    assert events[0].unigram_perplexity == pytest.approx(5 * 1000.5 / 1000)  # <unk> counts half
    assert events[0].steps == sum(isinstance(event, lm.Progress) for event in events)


@pytest.mark.parametrize("rate", [100, 1e30])
def test_divergence_is_reported_and_the_old_model_stays(toy_text, tmp_path, rate):
    path = toy_text / "valid.txt"
    lm.train(path, tmp_path, settings=lm.Settings(dim=8, epochs=1))
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(InputError, match=r"diverged.*`learning_rate`"):
        lm.train(path, tmp_path, settings=lm.Settings(dim=8, learning_rate=rate), overwrite=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "setting",
    [
        {"loss": "hinge"},
        {"samples": 0},
        {"dim": 2.5},
        {"epochs": 0},
        {"dropout": 1},
        {"learning_rate": math.nan},
        {"tokenizer": "morphemes"},
        {"seed": -1},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=f"`{next(iter(setting))}` must be"):
        lm.Settings(**setting)


def test_a_model_too_large_for_memory_is_refused(toy_text):
    with pytest.raises(InputError, match=r"needs [\d,]+ GiB"):
        lm.train(toy_text / "valid.txt", settings=lm.Settings(dim=10**7))


def test_losses_that_are_read_together_keep_their_order():
    steps = ((torch.tensor(float(number)), 10 + number) for number in range(20))
    runs = list(read_losses(steps, Job(torch.device("cuda"))))
    assert [len(run) for run in runs] == [1, 16, 3]
    assert [step for run in runs for step in run] == [(number, 10 + number) for number in range(20)]


def test_a_full_gpu_is_named(toy_text, monkeypatch):
    def run_out(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(Trainer, "epoch", run_out)
    with pytest.raises(InputError, match=r"GPU ran out of memory.*`dim`"):
        lm.train(toy_text / "valid.txt", settings=lm.Settings(dim=8))


def test_validation_text_of_unknown_words_is_no_divergence(tmp_path):
    (tmp_path / "train").write_text("a b c d\n" * 2000)
    (tmp_path / "valid").write_text("e f g h\n")
    events, settings = [], lm.Settings(dim=np.int64(4), epochs=1)
    model = lm.train(
        tmp_path / "train", valid=tmp_path / "valid", settings=settings, report=events.append
    )
    assert events[0].valid_unknown == 4
    lm.save(model, tmp_path / "model")
    assert lm.load(tmp_path / "model").score(["a b"]) == model.score(["a b"])
