"""fastText's models, against what fastText itself answered, and against gensim."""

import gzip
import io
import json
import pickle
import struct
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import toy_topics

from fewmax import InputError, vectors
from fewmax.text import reader
from fewmax.vectors import Settings, Vectors, search

SAMPLES = Path(__file__).parents[1] / "samples" / "fasttext"
RECORDED = json.loads((SAMPLES / "recorded.json").read_text("utf-8"))
MODEL = (SAMPLES / "skipgram.bin").read_bytes()
OFFSETS = {"version": 4, "dim": 8, "buckets": 40, "maxn": 48, "entries": 64, "words": 68}
TABLE = MODEL.index(struct.pack("<2q", 15 + 210, 4))

pytestmark = pytest.mark.filterwarnings("ignore:.*not valid utf-8")


def patched(**numbers):
    content = bytearray(MODEL)
    for name, number in numbers.items():
        struct.pack_into("<i", content, OFFSETS[name], number)
    return bytes(content)


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, **options):
        (tmp_path / "model").write_bytes(content)
        return vectors.load(tmp_path / "model", **options)

    return write_and_load


@pytest.mark.parametrize("name", ["skipgram.bin", "cbow.bin", "fewmax.bin"])
@pytest.mark.parametrize("way", ["read", "mapped", "compressed", "piped", "pickled"])
def test_seen_and_unseen_words_get_fasttexts_vectors(load, monkeypatch, name, way):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 7)
    content = (SAMPLES / name).read_bytes()
    if way == "piped":
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        model = vectors.load("-")
    else:
        packed = gzip.compress(content) if way == "compressed" else content
        model = load(packed, mmap=way in ("mapped", "pickled"))
    model = pickle.loads(pickle.dumps(model)) if way == "pickled" else model
    expected = dict(zip(RECORDED["words"], RECORDED[name]["words"], strict=True))
    if name == "fewmax.bin":
        del expected["caf\\xe9"]  # which stands for bytes that only fastText's models have
    assert model[expected] == pytest.approx(np.array([*expected.values()]), abs=1e-6)
    assert model.matrix[model.index("北京")] == pytest.approx(expected["北京"], abs=1e-6)
    mean = model.get_mean_vector(RECORDED["sentence"])
    assert mean == pytest.approx(RECORDED[name]["sentence"], abs=1e-6)
    assert ("cats" in model, "catsup" in model, "__label__pet" in model) == (True, False, False)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_model_without_ngrams_has_whole_words(mmap):
    with pytest.warns(UserWarning, match=r"1 words that are not valid utf-8, such as caf\\xe9"):
        model = vectors.load(SAMPLES / "words.bin", mmap=mmap)
    expected = np.array(RECORDED["words.bin"]["words"][:9])
    assert (model.ngrams, len(model)) == (None, 15)
    assert model[RECORDED["words"][:9]] == pytest.approx(expected, abs=1e-7)
    assert len(model.near("cat")) == 10
    with pytest.raises(KeyError, match="'catsup' is not among"):
        model["catsup"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_limit_keeps_the_first_words_and_every_ngram(load, pack):
    whole, first = load(MODEL), load(pack(MODEL), limit=3)
    assert first.words == whole.words[:3]
    assert (first.matrix == whole.matrix[:3]).all()
    assert (first["catsup"] == whole["catsup"]).all()


@pytest.mark.parametrize("name", ["skipgram.bin", "cbow.bin", "fewmax.bin"])
def test_a_model_is_saved_as_it_was_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "ROWS_AT_ONCE", 4)
    vectors.save(vectors.load(SAMPLES / name, mmap=True), tmp_path / name)
    expected = (SAMPLES / name).read_bytes()
    if (label := expected.find(b"__label__pet")) > 0:  # labels are dropped
        counts = struct.pack("<3i", 15, 15, 0)
        expected = expected[:64] + counts + expected[76:label] + expected[label + 22 :]
    assert (tmp_path / name).read_bytes() == expected


@pytest.mark.parametrize("kind", ["subwords", "whole words", "plain vectors"])
def test_gensim_opens_what_fewmax_writes(tmp_path, kind):
    peer = pytest.importorskip("gensim.models.fasttext")
    lengths = (2, 4) if kind == "subwords" else None
    settings = Settings(dim=6, subsample=0, epochs=1, ngrams=lengths, buckets=500, window=3)
    model = vectors.train([*toy_topics.lines(99), ["né", "北京"] * 5], settings=settings)
    model = Vectors(model.words, model.matrix) if kind == "plain vectors" else model
    vectors.save(model, tmp_path / "model", format="fasttext")
    theirs = peer.load_facebook_model(str(tmp_path / "model"))
    words = model.words + ["t1w99", "née", "北京人"] * bool(lengths)
    assert theirs.wv.index_to_key == model.words
    assert theirs.wv[words] == pytest.approx(model[words], abs=1e-6)
    assert (vectors.load(tmp_path / "model")[words] == model[words]).all()
    if kind != "plain vectors":
        assert (theirs.sg, theirs.window, theirs.wv.get_vecattr("né", "count")) == (1, 3, 5)
        assert theirs.syn1neg.any(axis=1).all()


def test_fewmax_opens_what_gensim_writes(tmp_path):
    peer = pytest.importorskip("gensim.models.fasttext")
    theirs = peer.FastText(list(toy_topics.lines(50)), vector_size=6, bucket=99, workers=1)
    peer.save_facebook_model(theirs, str(tmp_path / "model"))
    words = ["t1w1", "t1w99", "né"]
    assert vectors.load(tmp_path / "model")[words] == pytest.approx(theirs.wv[words], abs=1e-6)


def test_the_name_chooses_the_format_of_subwords(tmp_path):
    model = vectors.load(SAMPLES / "fewmax.bin")
    vectors.save(model, tmp_path / "a.bin.gz")
    vectors.save(model, tmp_path / "b.bin", format="word2vec")
    with pytest.warns(UserWarning, match="no vectors for unseen words.*end its name in .bin"):
        vectors.save(model, tmp_path / "c.vec")
    with pytest.raises(InputError, match=r"end its name in \.bin"):
        vectors.train([["a", "b"]] * 9, tmp_path / "lost.vec", settings=Settings(ngrams="3"))
    saved = [vectors.load(path) for path in sorted(tmp_path.iterdir())]
    assert [each.ngrams for each in saved] == [(3, 6), None, None]
    assert all((each.matrix == model.matrix).all() for each in saved)
    with pytest.raises(InputError, match="`format` must be one of word2vec, fasttext"):
        vectors.save(model, tmp_path / "d", format="glove")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((SAMPLES / "supervised.bin").read_bytes(), "is a supervised fastText model"),
        ((SAMPLES / "supervised.ftz").read_bytes(), "is a quantised fastText model"),
        (MODEL[8:], "fastText since 2017"),
        (patched(version=13), "version 13"),
        (patched(dim=0), "its dim is 0"),
        (patched(dim=5), "a table is 225 × 4, and its header says 225 × 5"),
        (patched(maxn=65), "past a limit: its maxn is 65, and must be from 0 to 64"),
        (patched(buckets=-1), "number of buckets is -1"),
        (patched(words=14), "entry 15 does not fit"),
        (MODEL + b"\0", "goes on after its last table"),
        (MODEL.replace(b"cat\0", b"the\0"), "'the' twice"),
        (MODEL[: TABLE + 16] + b"\xff" * 4 + MODEL[TABLE + 20 :], "NaN or infinity"),
        (MODEL[:92] + b"x" * 2**21, "word 1 is longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("mmap", [False, True])
def test_a_bad_model_is_explained(load, content, message, mmap):
    with pytest.raises(InputError, match=message):
        load(content, mmap=mmap).near("the")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_model_cut_anywhere_is_noticed(load, pack):
    for size in [*range(4, TABLE + 20), *range(TABLE + 20, len(MODEL), 61), len(MODEL) - 1]:
        with pytest.raises(InputError, match="cut short"):
            load(pack(MODEL[:size]), limit=2)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("buckets", [10**7, 2**31 - 16])
def test_a_header_that_lies_costs_no_memory(load, pack, buckets):
    table = struct.pack("<q", 15 + buckets)
    lies = [
        patched(buckets=buckets)[:TABLE] + table + MODEL[TABLE + 8 :],
        patched(words=buckets - 300, entries=buckets),
    ]
    tracemalloc.start()
    try:
        for content in lies:
            with pytest.raises(InputError, match="header"):
                load(pack(content))
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
