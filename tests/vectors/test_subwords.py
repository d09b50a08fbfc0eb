"""Subword training: the shared rows and the sweeps against plain formulas, and what it learns."""

import dataclasses
import random

import numpy as np
import pytest
import toy_topics
from reference_vectors import bucket_list, swept
from vector_runs import events_of, interrupt

from fewmax import InputError, vectors
from fewmax.vectors import Settings
from fewmax.vectors.subwords.ngrams import Ngrams
from fewmax.vectors.subwords.sharing import Sharing
from fewmax.vectors.training import sweeps
from fewmax.vectors.training.corpus import load_corpus

WORDS = ["a", "banana", "bandana", "play", "plays", "playing", "saying", "aaaaaaa", "北京", "né"]
SMALL = Settings(dim=12, epochs=3, subsample=0, ngrams="3-6", buckets=50_000)


@pytest.mark.parametrize(
    "ngrams",
    [
        Ngrams(shortest=3, longest=6, buckets=2_000_000),
        Ngrams(shortest=1, longest=2, buckets=7),
        Ngrams(shortest=9, longest=9, buckets=5),
    ],
)
def test_merged_rows_give_fasttexts_means(ngrams):
    sharing = Sharing.of(WORDS, ngrams)
    table = np.random.default_rng(0).normal(size=(len(sharing.members), 3)).astype(np.float32)
    row_of = dict(zip(sharing.buckets, sharing.bucket_rows, strict=True))
    users = {bucket: [] for bucket in row_of}
    for index, word in enumerate(WORDS):
        buckets = bucket_list(word, ngrams.shortest, ngrams.longest, ngrams.buckets)
        expected = table[[index, *map(row_of.get, buckets)]].mean(0)
        own = slice(*sharing.starts[index : index + 2])
        assert sharing.shares[own] @ table[sharing.rows[own]] == pytest.approx(expected, abs=1e-6)
        assert sharing.shares[own] @ sharing.steps[own] == pytest.approx(1)
        assert sharing.subwords(WORDS, table)[:][index] == pytest.approx(expected, abs=1e-6)
        for bucket in buckets:
            users[bucket].append(index)
    kinds = {tuple(each) for each in users.values()} | {(index,) for index in range(len(WORDS))}
    assert len(sharing.members) == len(kinds)


def test_rows_shrink_by_how_rarely_the_text_used_them():
    sharing, counts = (
        Sharing.of(["plays", "played"], Ngrams(shortest=3, longest=6, buckets=99_999)),
        np.array([1000, 3000]),
    )
    table, start = np.full((2, 3, 1), [[[10]], [[5]]], np.float32)  # own, own, shared
    assert sharing.shrunk(table, counts, None)[:, 0] == pytest.approx([8, 9, 9.2])
    assert sharing.shrunk(table, counts, start)[:, 0] == pytest.approx([9, 9.5, 9.6])
    assert (table == 10).all()


def test_a_result_that_had_to_wait_in_its_checkpoint_is_the_same(topic_text, tmp_path):
    out, options = tmp_path / "out.bin", {"settings": SMALL, "threads": 1}
    with pytest.raises(InputError, match="something else wrote"):
        vectors.train(topic_text, out, report=lambda _: out.write_text("other"), **options)
    out.unlink()
    waiting = vectors.load(f"{out}.checkpoint")
    resumed = vectors.train(topic_text, out, resume=True, **options)
    assert np.linalg.norm(resumed.matrix) < 0.99 * np.linalg.norm(waiting.matrix)
    assert (resumed.matrix == vectors.train(topic_text, **options).matrix).all()


def test_a_sweep_follows_its_formula():
    chance, sharing = (
        np.random.default_rng(0),
        Sharing.of(WORDS, Ngrams(shortest=2, longest=4, buckets=40)),
    )
    trained = np.zeros((len(WORDS), 32), np.float32)
    corpus = load_corpus([], [WORDS] * 5, SMALL, "utf-8")
    sweeper = sweeps.Sweeper(sharing, corpus, SMALL, trained, threads=1)
    order = chance.permutation(len(WORDS))
    sweeper.table[:] = chance.normal(size=sweeper.table.shape)
    changes, overlaps = chance.normal(size=trained.shape), chance.random((len(WORDS), 2), "f")
    changes[3], changes[4, :-1], direction = 0, 0, np.full(32, 32**-0.5, np.float32)
    expected = swept(sharing, sweeper.table, changes, order, overlaps, direction)
    sweeper.compose()
    trained += changes
    sweeper.spread(order, overlaps, direction)
    assert sweeper.table == pytest.approx(expected[0], abs=1e-5)
    assert trained == pytest.approx(expected[1], abs=1e-5)


def test_overlaps_follow_the_outputs_two_largest_eigenvalues():
    corpus = load_corpus([], [["a", "b"] * 1400, list("cdefgh") * 5], SMALL, "utf-8")
    sharing = Sharing.of(corpus.words, Ngrams(shortest=3, longest=6, buckets=99_999))
    plan = sweeps.Sweeper(sharing, corpus, SMALL, np.zeros((8, 16), np.float32), threads=1)
    outputs = np.diag([1, 6, 0.5, 3]).astype(np.float32)
    overlaps, direction = plan.overlaps(outputs, 0.001)
    uses = 1400 / plan.count
    assert abs(direction) == pytest.approx([0, 1, 0, 0], abs=1e-5)
    assert overlaps[0] == pytest.approx([1, uses * 6 * 0.001 * sweeps.CURVATURE * 9 / 4], rel=1e-4)
    assert overlaps[2, 0] == pytest.approx(4 * overlaps[2, 1], rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"model": "cbow"}, {"loss": "nce", "dim": 40}], ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_an_unseen_form_joins_the_topic_of_its_stem(options, threads):
    """A stem's topic does not show in its spelling, so the unseen word's neighbours are learned."""
    chance, endings = random.Random(0), ["", "s", "ing", "ed"]
    stems = [["".join(chance.choices("abcdefghij", k=7)) for _ in range(3)] for _ in range(6)]
    lines = [
        [chance.choice(topic) + chance.choice(endings) for _ in range(10)]
        for topic in chance.choices(stems, k=20_000)
    ]
    events, settings = [], dataclasses.replace(SMALL, window=1, **options)
    model = vectors.train(lines, settings=settings, threads=threads, report=events.append)
    assert events[-1].examples == 20_000 * (10 if options.get("model") else 18)
    for topic in stems:
        assert {word[:7] for word, _ in model.near(topic[0] + "ly", top=12)} == set(topic)


@pytest.mark.parametrize("model", ["skipgram", "cbow"])
def test_ids_that_share_most_of_their_ngrams_train_stably(model, monkeypatch):
    chance = np.random.default_rng(0)
    baskets = chance.permutation(2000).reshape(100, 20)[chance.integers(100, size=5000)]
    lines = [[f"product_{n:07}" for n in basket] for basket in chance.permuted(baskets, axis=1)]
    settings = dataclasses.replace(SMALL, model=model, epochs=5, dim=32, learning_rate=0.05)
    losses = [epoch.loss for epoch in events_of(lines, settings=settings, threads=2)[2]]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.75 * -(np.log(1 / 6) + 5 * np.log(5 / 6))  # the best without context
    monkeypatch.setattr(sweeps, "CURVATURE", 0)
    with pytest.raises(InputError, match="diverged"):
        vectors.train(lines, settings=settings)


def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(topic_text, tmp_path):
    out = tmp_path / "out.bin"
    whole = vectors.train(topic_text, tmp_path / "whole.bin", settings=SMALL, threads=1)
    saved = vectors.load(interrupt(topic_text, out, 2, SMALL))
    assert toy_topics.knows_the_topics(saved)
    assert saved["t1w9"] @ whole["t1w9"] > 0
    with pytest.raises(InputError, match="`ngrams` 3-6, not 3-5"):
        vectors.train(
            topic_text, out, settings=dataclasses.replace(SMALL, ngrams=(3, 5)), resume=True
        )
    vectors.train(topic_text, out, settings=SMALL, threads=1, resume=True)
    assert out.read_bytes() == (tmp_path / "whole.bin").read_bytes()


def test_divergence_is_named(topic_text):
    with pytest.raises(InputError, match="diverged in epoch 1"):
        vectors.train(topic_text, settings=dataclasses.replace(SMALL, learning_rate=100))


def test_lengths_may_be_spelt_three_ways():
    assert {Settings(ngrams=each).ngrams for each in ("4-4", "4", (4, 4), [4, 4])} == {"4-4"}
    for bad in ("6-3", "0-3", "3-65", "3,6", "", (3, 4, 5), True):
        with pytest.raises(InputError, match=r"`ngrams` must be .* as in 3-6"):
            Settings(ngrams=bad)
