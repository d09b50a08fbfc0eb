"""The Numba word2vec kernel, against the formulas in float64 and against known distributions."""

import numba
import numpy as np
import pytest
from reference_vectors import gradients
from scipy import stats

from fewmax._kernels.cpu import lanes
from fewmax._kernels.cpu.aligned import padded
from fewmax.vectors import Settings
from fewmax.vectors.training.corpus import load_corpus
from fewmax.vectors.training.cpu import windows, word2vec
from fewmax.vectors.training.cpu.trainer import CpuTrainer
from fewmax.vectors.training.schedule import Schedule, even_stride

SIZE, NOISE_WORD = 12, 3


def corpus_of(lines, **options):
    settings = Settings(**{"min_count": 1, **options})
    return load_corpus([], lines, settings, "utf-8"), settings


def text_of(ids, window, keep=1.0):
    chances = np.append(np.broadcast_to(keep, SIZE), 1) * (2**32 - 1)
    return windows.Text(np.array(ids, np.int32), chances.astype(np.uint32), window, np.uint64(5))


def kept_of(text):
    words, reaches = np.zeros((2, len(text.ids) + 3), np.int32)
    first, last, _ = windows.subsample(text, 0, len(text.ids), words, reaches)
    return words[first:last], reaches[first:last]


def run(text, tables, rate, *, dim, samples, is_cbow, offsets=None, chunk=1000):
    """Every negative is NOISE_WORD."""
    model = word2vec.Model(
        *tables,
        np.empty(0, np.float32) if offsets is None else offsets,
        np.array([[0, NOISE_WORD]] * SIZE, np.uint32),
        word2vec.signs_for(samples),
        dim + -dim % lanes.ROW_LANES,
        is_cbow,
    )
    worker = word2vec.new_worker(model, chunk, min(text.window, len(text.ids)), 0, 0)
    starts = np.arange(0, len(text.ids), chunk)
    rates = np.full(len(starts), rate, np.float32)
    return word2vec.train_chunks(text, starts, chunk, rates, 0, model, worker)


def random_tables(random, dim, scale):
    tables = np.zeros((2, SIZE, padded(dim)), np.float32)
    tables[:, :, :dim] = random.normal(0, scale, (2, SIZE, dim))
    return tables


@pytest.mark.parametrize("is_cbow", [False, True])
@pytest.mark.parametrize(
    ("dim", "window", "samples", "chunk", "has_offsets"),
    [
        (100, 5, 5, 1000, False),
        (100, 5, 5, 7, True),
        (1, 1, 1, 1, False),
        (8, 2, 6, 3, True),
        (301, 13, 11, 16, False),
        (17, 10**9, 12, 5, True),
    ],
)
def test_a_pass_follows_the_float64_gradient(is_cbow, dim, window, samples, chunk, has_offsets):
    """The rate is too small to move any score, so changes show only where a table held zero."""
    random = np.random.default_rng(dim)
    ids = np.append(random.integers(SIZE, size=90), -1)
    ids[[0, 2, 5, 6, 20]] = -1
    text = text_of(ids, window, keep=0.7)
    offsets = random.normal(0, 2, SIZE).astype(np.float32) if has_offsets else None
    words, reaches = kept_of(text)
    tables = random_tables(random, dim, dim**-0.25)
    tables *= random.random(tables.shape) < 0.6
    before, rate = tables.astype(float), 2.0**-50
    options = {"samples": samples, "is_cbow": is_cbow, "offsets": offsets}
    loss, examples = run(text, tables, rate, dim=dim, chunk=chunk, **options)
    noise = np.eye(SIZE)[NOISE_WORD]
    expected = gradients(*before, words, (words < 0).cumsum(), reaches, noise, **options)
    assert (loss, examples) == (pytest.approx(expected.loss, rel=1e-6), expected.examples)
    errors = abs(-tables / rate - expected.tables) * (before == 0) / abs(expected.tables).max()
    # The noise word's row is a float32 sum with a term for every negative.
    assert errors[1, NOISE_WORD].max() < examples * samples * 2.0**-24
    errors[1, NOISE_WORD] = 0
    assert errors.max() < 1e-5


@pytest.mark.parametrize("is_cbow", [False, True])
@pytest.mark.parametrize("scale", [0.01, 0.5, 100])
def test_the_loss_is_exact_for_small_and_huge_scores(is_cbow, scale):
    random = np.random.default_rng(0)
    text = text_of([*random.integers(SIZE, size=200), -1], 5)
    tables = random_tables(random, 20, scale)
    loss, _ = run(text, tables, 0, dim=20, samples=5, is_cbow=is_cbow)
    words, reaches = kept_of(text)
    noise, lines = np.eye(SIZE)[NOISE_WORD], (words < 0).cumsum()
    expected = gradients(*tables.astype(float), words, lines, reaches, noise, 5, is_cbow, None)
    assert loss == pytest.approx(expected.loss, rel=1e-6)


def test_a_loss_total_past_two_to_the_27_is_still_right():
    text = text_of([1, 2] * 100_000 + [-1], 1)
    tables = np.zeros((2, SIZE, 16), np.float32)
    loss, examples = run(text, tables, 0, dim=1, samples=500, is_cbow=False)
    assert loss > 2**27
    assert (loss, examples) == (pytest.approx(examples * 501 * np.log(2), rel=1e-6), 399_998)


def test_words_are_kept_by_their_chances_and_windows_shrink_evenly():
    chances = np.linspace(0.05, 1, SIZE)
    words, reaches = kept_of(text_of(np.arange(120_000) % SIZE, 7, chances))
    spread = np.sqrt(10_000 * chances * (1 - chances))
    assert (abs(np.bincount(words) - 10_000 * chances) <= 4 * spread).all()
    assert set(reaches) == set(range(1, 8))
    assert stats.chisquare(np.bincount(reaches)[1:]).pvalue > 1e-3


def test_subsampling_is_gensims():
    gensim = pytest.importorskip("gensim.models")
    lines = [[f"w{n}"] * (5000 // n**2) for n in range(1, 40)]
    peer = gensim.Word2Vec()
    corpus, settings = corpus_of(lines, min_count=5, subsample=peer.sample)
    peer.build_vocab(lines)
    expected = [peer.wv.get_vecattr(word, "sample_int") / 2**32 for word in corpus.words]
    assert len(corpus.words) == len(peer.wv)
    assert corpus.keep_probabilities(settings) == pytest.approx(expected, abs=1e-6)


def test_the_defaults_are_gensims():
    peer, ours = pytest.importorskip("gensim.models").Word2Vec(), Settings()
    names = {"dim": "vector_size", "samples": "negative", "power": "ns_exponent"}
    names |= {"learning_rate": "alpha"}
    for name in [*names, "window", "min_count", "epochs", "seed"]:
        assert getattr(ours, name) == getattr(peer, names.get(name, name))
    rates = [
        Schedule.of_epoch(epoch, ours).rate(done) for epoch, done in [(1, 0), (3, 0.5), (5, 1)]
    ]
    assert rates == pytest.approx([peer.alpha, (peer.alpha + peer.min_alpha) / 2, peer.min_alpha])


def test_a_wide_window_is_sized_by_the_lines_that_most_words_are_in(monkeypatch):
    monkeypatch.setattr("fewmax.vectors.training.corpus.BLOCK_IDS", 7)
    corpus, _ = corpus_of([["a"] * 90, *[[]] * 50, *[["b"]] * 10])
    assert [corpus.context_size(window) for window in (5, 20, 1000)] == [6, 21, (90**2 + 10) / 100]


@pytest.mark.parametrize("power", [0.75, 0, -0.5])
def test_noise_follows_the_counts_to_the_power(power):
    counts = np.array([900, 300, 40, 40, 7, 1])
    corpus, settings = corpus_of([[n] * count for n, count in enumerate(counts)], power=power)
    table = corpus.alias_table(settings)
    draw = numba.njit(lambda table, number: windows.draw_noise(table, number))
    drawn = [draw(table, np.uint64(2**62 + n)) for n in range(20_000)]
    assert np.bincount(drawn) / 20_000 == pytest.approx(
        counts**power / (counts**power).sum(), abs=1e-3
    )


@pytest.mark.parametrize("count", [1, 2, 3, 10, 144, 1000, 26_000])
def test_an_epoch_visits_every_chunk_once(count):
    assert sorted(np.arange(count) * even_stride(count) % count) == list(range(count))


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("model", ["skipgram", "cbow"])
@pytest.mark.parametrize(("loss", "samples"), [("negative-sampling", 5), ("nce", 2), ("nce", 8)])
def test_scores_converge_to_what_the_theory_says(threads, model, loss, samples):
    """In lines of two words, each is the other's whole context."""
    joint = np.array([[30, 10, 4, 1], [10, 4, 6, 2], [4, 6, 1, 3], [1, 2, 3, 1]]) / 88
    cells = np.random.default_rng(0).choice(16, 150_000, p=joint.flatten())
    lines = np.stack(np.divmod(cells, 4), axis=1).tolist()
    options = {"model": model, "loss": loss, "samples": samples, "dim": 8, "subsample": 0}
    corpus, settings = corpus_of(lines, epochs=10, learning_rate=0.005, **options)
    assert corpus.words == ["0", "1", "2", "3"]
    trainer = CpuTrainer(corpus, settings, threads)
    inputs, outputs = trainer.tables()
    inputs[:] = np.eye(4, 16)
    for epoch in range(1, 11):
        list(trainer.epoch(Schedule.of_epoch(epoch, settings)))
    unigram = joint.sum(1)
    factor = unigram if loss == "nce" else samples * unigram**0.75 / (unigram**0.75).sum()
    assert np.exp(inputs @ outputs.T) * factor == pytest.approx(joint / unigram[:, None], rel=0.08)
