"""A decoder's steps, and the tree of prefixes, against whole lines."""

import copy
import random
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_networks import SETTINGS, WORDS, each_network, random_network

from fewmax import lm
from fewmax.lm.scoring import numpy_scorer
from fewmax.lm.scoring.network_scorer import NetworkScorer
from fewmax.lm.storage.folder import read_description

WAYS = [{}, {"exact": True}, {"self_normalized": True}]


def random_model(settings):
    network = random_network(settings)
    network.log_z_mean.fill_(0.7)
    return lm.LanguageModel(network, WORDS, lm.Settings(**vars(settings) | {"tokenizer": "words"}))


@each_network
@pytest.mark.parametrize("options", WAYS, ids=str)
def test_steps_sum_to_the_score_however_states_are_reordered(settings, options):
    model, chance = random_model(settings), random.Random(0)
    state, lines, totals = model.start(2), [[], []], torch.zeros(2)
    for _ in range(9):
        rows = chance.choices(range(len(lines)), k=4)
        tokens = chance.choices([*"abcd", "zebra", "<unk>"], k=4)
        scores, state = model.step(state[torch.tensor(rows)], tokens, **options)
        lines = [[*lines[row], token] for row, token in zip(rows, tokens, strict=True)]
        # A new prefix joins the longer ones.
        state, lines = lm.DecoderState.cat([state, model.start()]), [*lines, []]
        totals = torch.cat([totals[rows] + scores, torch.zeros(1)])
    totals += model.step(copy.deepcopy(state), ["</s>"] * 5, **options)[0]
    whole = model.score([" ".join(line) for line in lines], **options)
    assert totals.tolist() == pytest.approx([line.score for line in whole], abs=1e-4)


@each_network
def test_next_scores_are_those_of_steps_and_change_no_state(settings):
    model, candidates = random_model(settings), ["c", "zebra", "</s>"]
    _, state = model.step(model.start(2), ["a", "b"])
    for options in WAYS:
        table = model.next_scores(state, candidates, **options)
        steps = [model.step(state, [token] * 2, **options)[0] for token in candidates]
        torch.testing.assert_close(table, torch.stack(steps, 1))
    everything = dict(zip(model.tokens, model.next_scores(state[1])[0].exp().tolist(), strict=True))
    assert everything == pytest.approx(dict(model.predict("b", top=99)), rel=1e-4)


def test_an_empty_beam_and_wrong_calls():
    model = random_model(SETTINGS[0])
    nothing = model.start(2)[torch.tensor([False, False])]
    scores, after = model.step(nothing, [], exact=True)
    assert (len(scores), len(after), model.next_scores(nothing, ["a"]).shape) == (0, 0, (0, 1))
    assert len(model.start(3)[[]]) == 0
    with pytest.raises(ValueError, match="1 tokens for a state of 2"):
        model.step(model.start(2), ["a"])
    for tokens in ("a", torch.tensor([0])):
        with pytest.raises(TypeError, match="list of tokens"):
            model.step(model.start(), tokens)


def alike_lines():
    chance = random.Random(0)
    lines = [chance.choices([0, 1, 4], k=chance.randrange(7)) for _ in range(60)]
    ids = [WORDS.end_id, *(token for line in lines for token in (*line, WORDS.end_id))]
    return lines, np.array(ids, np.int32)


@each_network
def test_the_tree_gives_the_scores_of_whole_lines(settings, tmp_path, monkeypatch):
    model, (_, ids) = random_model(settings), alike_lines()
    monkeypatch.setattr(NetworkScorer, "lines_at_once", 25)
    monkeypatch.setattr(numpy_scorer, "LINES_AT_ONCE", 4)
    lm.save(model, tmp_path)
    for exact in (True, False):
        scorers = [model._id_scorer(exact, self_normalized=not exact)]
        if settings.model != "transformer":
            scorers += [numpy_scorer.open_scorer(tmp_path, read_description(tmp_path), not exact)]
        for scorer in scorers:
            assert scorer.score_prefixes(ids) == pytest.approx(
                scorers[0].score_lines(ids), abs=1e-5
            )


def test_each_distinct_prefix_is_run_once():
    network, (lines, ids), sizes = random_network(SETTINGS[0]), alike_lines(), []
    network.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    NetworkScorer(network, "nce", exact=False, self_normalized=True).score_prefixes(ids)
    prefixes = {tuple(line[:length]) for line in lines for length in range(len(line) + 1)}
    assert sum(sizes) == len(prefixes) < len(ids) / 2


def test_the_beam_search_example(toy_model, monkeypatch, capsys):
    """Only the last word tells which noun was meant."""
    monkeypatch.setattr(sys, "argv", ["", str(toy_model), "the noun1|noun2|noun3 verb0|the like2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/beam_search.py"), run_name="__main__")
    scores, lines = zip(
        *(x.split(" ", 1) for x in capsys.readouterr().out.splitlines()), strict=True
    )
    assert (len(lines), lines[0]) == (4, "the noun2 verb0 like2")
    expected = [line.score for line in lm.load(toy_model).score(lines)]
    assert list(map(float, scores)) == pytest.approx(expected, abs=2e-4)
