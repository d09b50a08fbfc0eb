"""The default log Z of a large vocabulary, against the float64 sum."""

import json
import random

import numpy as np
import pytest
from scipy.special import logsumexp

from fewmax import lm
from fewmax.lm.scoring.normalizer import Normalizer


def table(size, dim, noise):
    """Like a trained one: falling biases, a shared mean, and a few directions that matter most."""
    chance = np.random.default_rng(0)
    directions = chance.normal(size=(8, dim)) / dim**0.5
    weight = 0.5 * chance.normal(size=(size, 8)) @ directions + 3 * directions[0]
    weight += noise * chance.normal(size=(size, dim)) / dim**0.5
    hidden, bias = chance.normal(size=(200, dim)), -np.log(np.arange(1, size + 1))
    return (each.astype(np.float32) for each in (weight, bias, hidden))


def exact(weight, bias, hidden):
    return logsumexp(hidden.astype(float) @ weight.T + bias, axis=1)


@pytest.mark.parametrize(("size", "dim"), [(300, 16), (2049, 1), (9001, 50), (8192, 128)])
@pytest.mark.parametrize("noise", [0, 0.5, 3])
def test_log_z_is_within_a_fiftieth_of_a_nat(size, dim, noise):
    weight, bias, hidden = table(size, dim, noise)
    hidden[0], hidden[1] = 0, 30 * hidden[1]
    hidden[2:9] = 12 * weight[-7:] / (weight[-7:] ** 2).sum(1, keepdims=True)  # rare, but likely
    found = Normalizer(weight, bias)(hidden, threads=1)
    assert found == pytest.approx(exact(weight, bias, hidden), abs=0.02)


def test_equal_scores_and_a_large_offset():
    weight, bias = np.zeros((5000, 8), np.float32), np.full(5000, 300.3, np.float32)
    found = Normalizer(weight, bias)(np.ones((1, 8), np.float32), threads=1)
    assert found == pytest.approx([300.3 + np.log(5000)], abs=1e-3)


def test_a_row_does_not_depend_on_its_batch_or_the_threads():
    weight, bias, hidden = table(5000, 32, 0.5)
    normalizer = Normalizer(weight, bias)
    alone = np.concatenate([normalizer(row[None], threads=1) for row in hidden])
    assert normalizer(hidden, threads=3) == pytest.approx(alone, abs=1e-3)


def test_scores_are_log_probabilities_even_on_junk(tmp_path, fewmax):
    chance, words = random.Random(0), [f"w{number}" for number in range(3000)]
    lines = [" ".join(["on", "the", *chance.sample(words, 2), "now"]) for _ in range(6000)]
    (tmp_path / "text").write_text("\n".join(lines))
    settings = lm.Settings(dim=16, epochs=1, learning_rate=0.05, samples=16)
    model = lm.train(tmp_path / "text", tmp_path / "model", settings=settings)
    lines = [*lines[:20], "now " * 30, "the on " * 30, " ".join(words[:50]), "", "zebra"]
    output = fewmax("lm", "score", tmp_path / "model", "--json", stdin="\n".join(lines)).out
    printed = [score for row in output.splitlines() for score in json.loads(row)["token_scores"]]
    default, truth, unsummed = (
        [score for line in model.score(lines, **options) for score in line.token_scores]
        for options in ({}, {"exact": True}, {"self_normalized": True})
    )
    assert printed == pytest.approx(truth, abs=0.02)
    assert default == pytest.approx(truth, abs=0.02)
    assert max(default + printed) <= 0
    assert unsummed != pytest.approx(truth, abs=0.1)
