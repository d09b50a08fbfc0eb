"""Look-up, neighbours, analogies and evaluation, against gensim and worked examples."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

from fewmax import InputError, vectors
from fewmax.vectors import Vectors, search

ROYALS = Vectors(
    ["man", "woman", "king", "queen", "café", "Paris", "nothing", "7"],
    [[1, 0, 0], [0, 2, 0], [3, 0, 3], [0, 1, 1], [-1, 0, 0], [-1, -1, 0], [0, 0, 0], [0, 0, -1]],
)
PAIRS = "man woman 2.5\nman king 7.5\nking queen 7.5\nman CAFÉ 1.5\nman zebra 9.5\n"


@pytest.fixture
def evaluate(tmp_path):
    def write_and_evaluate(content, model=ROYALS):
        (tmp_path / "set").write_text(content, encoding="utf-8")
        return model.evaluate(tmp_path / "set")

    return write_and_evaluate


@pytest.fixture
def twins():
    """The same random vectors in fewmax and in gensim. Some words differ only in case."""
    words = [f"w{n}" for n in range(20)] + [f"W{n}" for n in range(12, 26)]
    matrix = np.random.default_rng(0).normal(size=(len(words), 4)).astype(np.float32)
    peer = pytest.importorskip("gensim.models").KeyedVectors(4)
    peer.add_vectors(words, matrix)
    return Vectors(words, matrix), peer


def test_look_up():
    assert (len(ROYALS), ROYALS.dim, ROYALS.index("king")) == (8, 3, 2)
    assert ROYALS["king"].tolist() == [3, 0, 3]
    assert ROYALS[["cafe\u0301", 7]].tolist() == [[-1, 0, 0], [0, 0, -1]]
    assert [word in ROYALS for word in ("man", "Man", None)] == [True, False, False]
    ROYALS["man"][0] = 5
    assert ROYALS["man"][0] == 1


def test_a_word_is_found_in_either_unicode_form(evaluate):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    model = Vectors([decomposed, "tea", "milk"], [[1, 0], [1, 1], [0, 1]])
    assert composed in model
    assert model.near(composed)[0][0] == "tea"
    assert model.analogy("milk", "milk", composed)[0][0] == "tea"
    assert evaluate(f"{composed} tea 2\n{composed} milk 1\n", model).covered == 2
    both = Vectors([decomposed, composed], [[1], [2]])
    assert [both.index(decomposed), both.index(composed)] == [0, 1]


def test_neighbours_and_analogies():
    assert ROYALS.near("man", top=1) == [("king", pytest.approx(0.5**0.5))]
    assert ROYALS.near([0, 5, 0], top=1) == [("woman", 1)]
    assert ROYALS.analogy("man", "king", "woman")[0][0] == "queen"
    assert len(ROYALS.analogy("man", "king", "man", top=99)) == 6
    assert ROYALS.similarity("man", "café") == -1
    assert {cosine for _, cosine in ROYALS.near("nothing")} == {0}


@pytest.mark.parametrize(
    ("word", "message"),
    [("qeen", "spellings: 'queen'$"), ("PARIS", "spellings: 'Paris'"), ("zebra", "the 8 words$")],
)
def test_an_unknown_word_gets_close_spellings(word, message):
    for kind in (KeyError, InputError):
        with pytest.raises(kind, match=f"^'{word}' is not among.*{message}"):
            ROYALS.near(word)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Vectors("ab", [[1]]), "a row for each of 2 words"),
        (lambda: Vectors("aba", np.ones((3, 1))), "'a' is repeated"),
        (lambda: ROYALS.near([1, 2]), "3 finite numbers"),
        (lambda: ROYALS.near(["man", "king", "queen"]), "give one word"),
        (lambda: ROYALS.near("man", top=2.5), "`top`"),
        (lambda: ROYALS.near("man", top=0), "`top`"),
        (lambda: ROYALS.most_similar(), "at least one word"),
        (lambda: ROYALS.most_similar("man", restrict_vocab=0), "`restrict_vocab`"),
        (lambda: ROYALS.most_similar_batch("man"), "not one word"),
        (lambda: ROYALS.most_similar_batch(["man"], []), "1 queries, and `negative` 0"),
        (lambda: ROYALS.doesnt_match("man woman king"), "a list of two or more"),
        (lambda: ROYALS.get_mean_vector(["man"], [1, 2]), "for each of 1 words"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


@pytest.mark.parametrize("rows_at_once", [3, 1000])
def test_answers_are_gensims(twins, monkeypatch, rows_at_once):
    monkeypatch.setattr(search, "ROWS_AT_ONCE", rows_at_once)
    (model, peer), vector, first = twins, np.array([1, 2, 0, -1.0]), {"restrict_vocab": 7}
    terms = ["w1", ("w2", 3), vector], ["w3", "w4"]
    for ours, theirs in [
        (model.near("w3"), peer.most_similar("w3")),
        (model.most_similar(*terms, 99), peer.most_similar(*terms, 99)),
        (model.most_similar("W20", **first), peer.most_similar("W20", **first)),
        (model.similar_by_vector(vector, 3), peer.similar_by_vector(vector, 3)),
        (model.most_similar(negative=vector), peer.most_similar(negative=[vector])),
        (model.analogy("w1", "w2", "w3"), peer.most_similar(["w2", "w3"], ["w1"])),
    ]:
        assert ours == [(word, pytest.approx(cosine, abs=1e-6)) for word, cosine in theirs]


def test_means_and_the_odd_one_out_are_gensims(twins):
    (model, peer), words = twins, ["w1", "zebra", "w2", "W13", "w1"]
    for options in [{}, {"pre_normalize": False}, {"weights": np.array([1, 5, -2, 3, 1.0])}]:
        for whole in (options, {**options, "post_normalize": True}):
            expected = peer.get_mean_vector(words, **whole)
            assert model.get_mean_vector(words, **whole) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(KeyError):
        model.get_mean_vector(words, ignore_missing=False)
    groups = [model.words[start : start + 4] for start in range(30)]
    assert list(map(model.doesnt_match, groups)) == list(map(peer.doesnt_match, groups))


def test_a_batch_gives_the_answers_of_a_loop(twins, monkeypatch):
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 2)
    model, _ = twins
    positive, negative = ["w1", ["w2", "w3"], model["w4"], None], [None, "w5", [], "w6"]
    for found, *terms in zip(
        model.most_similar_batch(positive, negative), positive, negative, strict=True
    ):
        assert found == [(w, pytest.approx(c, abs=1e-6)) for w, c in model.most_similar(*terms)]
    assert [word for [(word, _)] in model.most_similar_batch(model.matrix, topn=1)] == model.words
    assert model.most_similar_batch([]) == []


def test_equal_cosines_come_in_the_order_of_the_file(monkeypatch):
    monkeypatch.setattr(search, "ROWS_AT_ONCE", 4)
    model = Vectors(map(str, range(20)), np.eye(2)[np.arange(20) % 2])
    assert [word for word, _ in model.most_similar([2, 4], topn=5)] == ["0", "6", "8", "10", "12"]


def test_subwords_cover_every_rated_pair(tmp_path):
    model = vectors.load(Path(__file__).parents[1] / "samples" / "fasttext" / "fewmax.bin")
    (path := tmp_path / "set").write_text("cat cats 3\ncat catsup 2\nthe banana 1\n")
    cosines = [model.similarity(*line.split()[:2]) for line in path.read_text().splitlines()]
    assert model.evaluate(path).spearman == pytest.approx(spearmanr(cosines, [3, 2, 1])[0])
    assert model.evaluate(path, subwords=False).covered == 2
    assert model.evaluate(path, subwords=False, restrict_vocab=1).covered == 0


def test_an_unseen_word_is_rated_in_its_own_letters(evaluate):
    lines = [["straße", "weg"] * 4, ["λόγος", "λέξη"] * 4]
    settings = vectors.Settings(dim=8, subsample=0, min_count=1, ngrams="2-4", buckets=999)
    model = vectors.train(lines, settings=settings, threads=1)
    pairs = [(a, b) for a in model.words for b in ("maß", "πώς")]  # one n-gram in common
    rated = "".join(f"{a} {b.title()} {model.similarity(a, b):.7f}\n" for a, b in pairs)
    assert evaluate(rated, model).spearman == pytest.approx(1)


def test_scores_are_gensims(twins, evaluate, tmp_path, monkeypatch):
    (model, peer), random = twins, np.random.default_rng(1)
    monkeypatch.setattr(search, "ROWS_AT_ONCE", 5)
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 70)
    rows = [random.choice(28, 4, replace=False) for _ in range(600)]
    score = evaluate("".join(f"w{a}\tW{b}\t{c % 9}\n" for a, b, c, _ in rows), model)
    _, (spearman, _), unknown_percent = peer.evaluate_word_pairs(tmp_path / "set")
    assert score.spearman == pytest.approx(spearman, abs=1e-5)
    assert 100 * (1 - score.covered / score.total) == pytest.approx(unknown_percent)

    lines = ["w{} w{} W{} w{}\n".format(*row) for row in rows]
    score = evaluate("".join([": one\n", *lines[:200], ": two\n", *lines[200:]]), model)
    accuracy, parts = peer.evaluate_word_analogies(str(tmp_path / "set"))
    assert score.accuracy == accuracy > 0
    for ours, theirs in zip([*score.sections.values(), score], parts, strict=True):
        assert ours.covered == len(theirs["correct"]) + len(theirs["incorrect"]) < ours.total
        assert ours.accuracy == len(theirs["correct"]) / ours.covered


@pytest.mark.parametrize(
    "content",
    [
        PAIRS,
        "# a comment\n\n" + PAIRS.replace(" ", "\t"),
        "Word 1,Word 2,Human (mean)\n" + PAIRS.replace(" ", ",") + ",,\n",
        PAIRS.replace("\n", " checked\n"),
        ",word1,word2,similarity\n" + re.sub("(.+)", r"0,\1", PAIRS.replace(" ", ",")),
        PAIRS.replace("man zebra", "#zebra #zoo"),
        PAIRS.replace(" ", ";").replace(".", ","),
        PAIRS.replace(" ", ",").replace("king", '"king"'),
        "a b POS rating spread\n" + re.sub(r"(\S+)\n", r"N \1 0\n", PAIRS),
    ],
)
def test_rated_pairs_in_any_layout(evaluate, content):
    # The cosines rank 2, 4, 3, 1, and the ratings 2, 3.5, 3.5, 1.
    assert evaluate(content) == vectors.PairEvaluation(
        spearman=pytest.approx(0.9**0.5), covered=4, total=5
    )


def test_a_set_that_is_not_covered_has_no_score(evaluate):
    assert evaluate("a b 1\nman king 2\n") == vectors.PairEvaluation(
        spearman=None, covered=1, total=2
    )
    assert evaluate("a b 1\n") == vectors.PairEvaluation(spearman=None, covered=0, total=1)
    assert evaluate("a b c d\none 1 two 2\n") == vectors.AnalogyEvaluation(
        accuracy=None, covered=0, total=2, sections={}
    )
    assert evaluate("1 2 3 4\n") == vectors.AnalogyEvaluation(
        accuracy=None, covered=0, total=1, sections={}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", "has no questions"),
        ("just two\n", "line 1: expected two words and a rating, or"),
        ("a b 1\na b high\na b 2\n", "line 2: expected two words and a rating; got 'a b high'"),
        ("a b n/a\na b 2\n", "line 1: expected two words and a rating"),
        (": s\na b c d\na b c\n", "line 3: expected the four words"),
    ],
)
def test_a_bad_set_is_explained(evaluate, content, message):
    with pytest.raises(InputError, match=message):
        evaluate(content)
