"""`fewmax lm compare`."""

import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest

from fewmax import InputError, lm
from fewmax.cli.recommendation import recommend
from fewmax.lm.training import monitor, plots

SMALL = lm.Settings(dim=16, epochs=1, learning_rate=0.02, dropout=0.0)


@pytest.fixture
def ticking(monkeypatch):
    """Each step takes a second."""
    monkeypatch.setattr(monitor, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_each_run_is_that_of_train_and_only_some_scores_are_probabilities(toy_text):
    files = {"text": toy_text / "train.txt", "valid": toy_text / "valid.txt"}
    full, nce, corrected, raw, sampled = lm.compare(**files, settings=SMALL, samples=[8])
    alone = lm.train(**files, settings=dataclasses.replace(SMALL, samples=8))
    assert vars(nce.validation).items() <= vars(alone.evaluate(files["valid"])).items()
    assert nce.curve[-1][1] == pytest.approx(nce.validation.perplexity)
    assert (full.samples, sampled.samples, full.seconds_to_softmax <= full.seconds) == (
        None,
        8,
        True,
    )
    assert max(abs(each.validation.log_z_mean) for each in (nce, corrected)) < 0.25
    assert min(raw.validation.log_z_mean, sampled.validation.log_z_mean) > 0.5
    assert raw.validation.perplexity > 1.05 * corrected.validation.perplexity


def test_a_budget_of_seconds(toy_text, ticking):
    events, settings = [], dataclasses.replace(SMALL, epochs=None)
    options = {"losses": ["nce", "softmax"], "samples": [999, 4, 99], "seconds": 25}
    outcomes = lm.compare(
        toy_text / "valid.txt", settings=settings, report=events.append, **options
    )
    assert [each.samples for each in outcomes] == [4, events[0].vocabulary_size, None]
    assert sum(isinstance(event, lm.Progress) for event in events) == 3 * 25
    goal = outcomes[-1].curve[-1][1]
    for each in outcomes:
        assert each.seconds == each.curve[-1][0] == 25
        assert each.seconds_to_softmax == min(
            (s for s, at in each.curve if at <= goal), default=None
        )


def test_the_table_the_figures_and_the_pictures(toy_text, tmp_path, fewmax):
    command = (
        "lm",
        "compare",
        toy_text / "valid.txt",
        "--out",
        tmp_path,
        "--epochs",
        1,
        "--dim",
        4,
    )
    output = fewmax(*command, "--samples", "2,4", "--loss", "negative-sampling")
    results = json.loads((tmp_path / "results.json").read_text())
    header, *rows = output.out.splitlines()
    printed = (output.out + output.err).splitlines()
    assert max(len(line) for line in printed if str(tmp_path) not in line) <= 80
    assert "2 runs of 1 epoch" in output.err
    assert "\nRecommendation: train with --loss negative-sampling --samples " in output.err
    assert header.split()[:3] == ["loss", "k", "perplexity"]
    assert ["without log Q" in row for row in rows] == [False, True, False, True]
    for row, outcome in zip(rows, results["outcomes"], strict=True):
        assert f"{outcome['validation']['perplexity']:.1f}" in row
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in plots.PICTURES)
    assert "--overwrite" in fewmax(*command, status=1).err


def test_divergence_and_no_matplotlib(toy_text, tmp_path, fewmax, monkeypatch):
    monkeypatch.setattr(plots, "can_draw", lambda: False)
    options = ("--epochs", 2, "--dim", 4, "--samples", 4, "--learning-rate", 1e30)
    output = fewmax("lm", "compare", toy_text / "valid.txt", "--out", tmp_path, *options)
    assert output.out.count("diverged") == 5
    assert "pip install 'fewmax[plots]'" in output.err
    assert output.err.endswith("lower --learning-rate, since every run diverged.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def outcome(loss, k, perplexity, seconds=60, match=None, best=None, corrected=True, log_z=0.0):
    """`best` is the perplexity halfway, and a `perplexity` of None a run that diverged."""
    figures = {"tokens": 9, "unknown": 0, "log_z_mean": log_z, "log_z_std": abs(log_z)}
    return lm.Outcome(
        loss=loss,
        samples=k,
        corrected=corrected,
        seconds=seconds,
        tokens_per_second=seconds,
        validation=perplexity and lm.Evaluation(perplexity=perplexity, **figures),
        log_z_percentiles=(),
        curve=((seconds / 2, best or 2 * perplexity), (seconds, perplexity)) if perplexity else (),
        seconds_to_softmax=match,
    )


FULL = outcome("softmax", None, 100, match=60)
CASES = {
    "better in the same time": (
        [FULL, outcome("nce", 64, 90, match=20), outcome("nce", 256, 80, match=20)],
        [
            "with --loss nce --samples 256 ",
            "80.0 against 100.0 for --loss softmax, which takes 3.0 t",
        ],
    ),
    "nearly as good, and sooner": (
        [FULL, outcome("nce", 64, 130, 2), outcome("nce", 256, 102, 4)],
        ["with --loss nce --samples 256 ", "102.0 against 100.0", "takes 15.0 times as long"],
    ),
    "no better": (
        [FULL, outcome("nce", 64, 99, match=54)],
        ["with --loss softmax ", "100.0 against 99.0", "about as long. Sampling does not pay"],
    ),
    "worse in the same time": (
        [FULL, outcome("nce", 64, 120)],
        ["with --loss softmax ", "not pay"],
    ),
    "worse, but sooner": (
        [FULL, outcome("nce", 64, 120, 6)],
        ["with --loss softmax ", "100.0 against 120.0", "0.10 times as long. If time matters"],
    ),
    "overfitted": (
        [FULL, outcome("nce", 64, 300, match=6, best=90)],
        ["overfitting", "--loss nce --samples 64 ", "90.0 against 100.0"],
    ),
    "an early match with a poor full softmax does not outweigh perplexity": (
        [FULL, outcome("nce", 64, 51, match=2), outcome("sampled-softmax", 64, 50, match=4)],
        ["--loss sampled-softmax --samples 64 ", "50.0 against 100.0"],
    ),
    "a choice that is not the best says why": (
        [FULL, outcome("nce", 64, 101, 3), outcome("nce", 999, 99, 6, match=6)],
        [
            "with --loss nce --samples 64 ",
            "20.0 times as long",
            "99.0 for --loss nce --samples 999, which takes 2.0",
        ],
    ),
    "no full softmax": (
        [outcome("nce", 64, 120), outcome("sampled-softmax", 64, 110)],
        ["--loss sampled-softmax --samples 64 ", "110.0 against 120.0", "Add softmax"],
    ),
    "a smaller k will do": (
        [outcome("nce", 64, 101, 10), outcome("nce", 999, 100, 20)],
        ["with --loss nce --samples 64 ", "101.0 against 100.0", "2.0 times as long"],
    ),
    "negative sampling is NCE again, or no model of the text": (
        [
            outcome("negative-sampling", 64, 99.99),
            outcome("negative-sampling", 8, 50, corrected=False),
            outcome("nce", 64, 100),
        ],
        ["--loss nce --samples 64 ", "64 Add softmax"],
    ),
    "the full softmax diverged": (
        [outcome("softmax", None, None), outcome("nce", 64, 100)],
        ["--loss nce", "Lower --learning-rate"],
    ),
    "only the full softmax": ([FULL, outcome("nce", 8, None)], ["--loss softmax No sampled run"]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_recommendation_follows_from_the_figures(case):
    outcomes, expected = CASES[case]
    text = " ".join(recommend(outcomes))
    assert [part for part in expected if part not in text] == [], text


@pytest.mark.parametrize("size", [10.0**power - 0.01 for power in (1, 4, 5, 6, 7, 8, 30)])
def test_figures_of_any_size_fit_80_columns(size, fewmax, monkeypatch):
    outcomes = [
        outcome(loss, int(size), size**3, size, size, corrected=corrected, log_z=-size)
        for loss in lm.settings.LOSSES
        for corrected in (True, False)
    ]
    outcomes += [outcome("softmax", None, size, size, size), outcome("nce", 1, size, 0.01)]
    monkeypatch.setattr(lm, "compare", lambda *_, **__: outcomes)
    output = fewmax("lm", "compare", "text", "--out", "out")
    assert len(output.out.splitlines()) == 1 + len(outcomes)
    assert max(map(len, (output.out + output.err).splitlines())) <= 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 5, "settings": SMALL}, "not both"),
        ({"seconds": 0}, "`seconds` must be"),
        ({"losses": ["hinge"]}, "`loss` must be"),
        ({"samples": [0]}, "`samples` must be"),
    ],
)
def test_mistakes_are_refused_before_the_text_is_read(options, message):
    with pytest.raises(InputError, match=message):
        lm.compare("missing.txt", **options)
