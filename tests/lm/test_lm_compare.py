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


def outcome(loss, k, perplexity, seconds=60, match=None, best=None, corrected=True):
    """`best` is the perplexity halfway, and a `perplexity` of None a run that diverged."""
    figures = {"tokens": 9, "unknown": 0, "log_z_mean": 0, "log_z_std": 0}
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
        "nce --samples 256",
    ),
    "nearly as good, and sooner": (
        [FULL, outcome("nce", 64, 130, 2), outcome("nce", 256, 102, 4)],
        "nce --samples 256",
    ),
    "no better": ([FULL, outcome("nce", 64, 99, match=54)], "softmax"),
    "worse in the same time": ([FULL, outcome("nce", 64, 120)], "softmax"),
    "worse, but sooner": ([FULL, outcome("nce", 64, 120, 6)], "softmax"),
    "overfitted": ([FULL, outcome("nce", 64, 300, match=6, best=90)], "nce --samples 64"),
    "an early match with a poor full softmax does not outweigh perplexity": (
        [FULL, outcome("nce", 64, 51, match=2), outcome("sampled-softmax", 64, 50, match=4)],
        "sampled-softmax --samples 64",
    ),
    "a smaller k will do": (
        [FULL, outcome("nce", 64, 101, 3), outcome("nce", 999, 99, 6, match=6)],
        "nce --samples 64",
    ),
    "no full softmax": (
        [outcome("nce", 64, 120), outcome("sampled-softmax", 64, 110)],
        "sampled-softmax --samples 64",
    ),
    "negative sampling is NCE again, or no model of the text": (
        [
            outcome("negative-sampling", 64, 99.99),
            outcome("negative-sampling", 8, 50, corrected=False),
            outcome("nce", 64, 100),
        ],
        "nce --samples 64",
    ),
    "the full softmax diverged": (
        [outcome("softmax", None, None), outcome("nce", 64, 100)],
        "nce --samples 64",
    ),
    "only the full softmax": ([FULL, outcome("nce", 8, None)], "softmax"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_recommendation_follows_from_the_figures(case):
    outcomes, flags = CASES[case]
    assert f"train with --loss {flags}\n" in recommend(outcomes)
    assert ("overfitting" in recommend(outcomes)) == (case == "overfitted")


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
