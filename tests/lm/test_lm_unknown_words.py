"""Unknown words share the probability of `<unk>`, so junk ranks below real sentences."""

import itertools
import json
import math
import random
import string

import numpy as np
import pytest
import toy_language
from reference_shares import log_share

from fewmax import lm
from fewmax.lm.scoring import lines as scoring
from fewmax.lm.storage.folder import read_description
from fewmax.text.vocabulary import Vocabulary


def test_shares_follow_the_formula(toy_model):
    words = ["<unk>", "noun", "zebra", "猫", "x" * 5000]
    shares = scoring.UnknownWords(read_description(toy_model).vocabulary).log_shares(words)
    assert shares.tolist() == pytest.approx([log_share(toy_model, word) for word in words])


def test_shares_sum_to_at_most_one_even_without_their_cap(monkeypatch):
    """The vocabulary's spellings are so alike that these words have most of the probability."""
    monkeypatch.setattr(scoring, "MAX_LOG_SHARE", 0)
    words = ["".join(each) for n in range(1, 15) for each in itertools.product("ab", repeat=n)]
    vocabulary = Vocabulary(["\n", "<unk>", *words[:254]], [1] * 256)
    assert 0.7 < np.exp(scoring.UnknownWords(vocabulary).log_shares(words)).sum() < 1


@pytest.mark.parametrize("has_rare_words", [True, False])
@pytest.mark.parametrize(
    ("model", "tokenizer"),
    [("lstm", "chars"), ("lstm", "jieba"), ("transformer", "words"), ("log-bilinear", "auto")],
)
def test_real_sentences_beat_junk(tmp_path, fewmax, model, tokenizer, has_rare_words):
    """With rare words, `<unk>` is the likeliest token of all. Without, it is never seen."""
    chance, text = random.Random(0), toy_language.text(300, seed=0)

    def letters(count):
        return "".join(chance.choices(string.ascii_lowercase, k=count))

    if has_rare_words:
        rare = [chr(0xAC00 + n) for n in range(1500)]
        text += "".join(" ".join(rare[n::300]) + "\n" for n in range(300))
    (tmp_path / "text").write_text(text, "utf-8")
    options = {"dim": 8, "epochs": 3, "learning_rate": 0.05, "batch_size": 8, "samples": 32}
    settings = lm.Settings(model=model, tokenizer=tokenizer, **options)
    trained = lm.train(tmp_path / "text", tmp_path / "model", settings=settings)
    assert (trained._vocabulary.counts[trained._vocabulary.unknown_id] > 0) == has_rare_words
    lines = []
    for line in toy_language.text(20, seed=1).splitlines():
        words, mojibake = line.split(), line.encode().decode("utf-16-le", "ignore")
        lines += [line, "xq " * len(words), "<unk> " * len(words), mojibake, letters(len(line))]
        lines.append(" ".join(letters(len(word)) for word in words))
    output = fewmax("lm", "score", tmp_path / "model", "--json", stdin="\n".join(lines)).out
    printed = [json.loads(row)["score"] for row in output.splitlines()]
    for scores in (printed, [line.score for line in trained.score(lines, exact=True)]):
        assert all(map(math.isfinite, scores))
        assert not np.reshape(scores, (20, -1)).argmax(1).any()


def test_eval_gives_an_unknown_word_the_whole_of_unk(toy_model, tmp_path):
    (tmp_path / "text").write_text("the zebra\n")
    model = lm.load(toy_model)
    total = -3 * math.log(model.evaluate(tmp_path / "text").perplexity)
    (line,) = model.score(["the zebra"], exact=True)
    assert line.score == pytest.approx(total + log_share(toy_model, "zebra"), abs=1e-4)
