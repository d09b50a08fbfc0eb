"""Training on from earlier vectors, a user's dictionary, and a run that has finished."""

import dataclasses
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import toy_topics
from vector_runs import SAMPLES, SMALL, changed, events_of, interrupt

from fewmax import InputError, vectors
from fewmax.vectors import Settings, Vectors
from fewmax.vectors.search import unit

SUBWORDS = {"ngrams": "3-6", "buckets": 20_000}
NAMES = ["".join(random.Random(n).choices("abcdefghijklmnop", k=6)) for n in range(120)]
TOPICS = [NAMES[start::12] for start in range(12)]
CHINESE = "我们喜欢深度学习框架。\n他们也用深度学习框架。\n" * 9


def text(topics, words, seed):
    chance = random.Random(seed)
    return [chance.choices(topic[words], k=8) for topic in chance.choices(topics, k=3000)]


# The second text lacks two topics and each topic's first words, and has new last words.
FIRST, SECOND = text(TOPICS, slice(0, 8), 0), text(TOPICS[2:], slice(2, 10), 1)


@pytest.mark.parametrize(
    ("before", "after", "name", "scale"),
    [
        ({}, {}, None, 1),
        ({}, {}, "old.vec", 1),
        ({}, {"model": "cbow"}, "old.bin.gz", 1000),
        ({}, SUBWORDS, "old.bin", 0.001),
        (SUBWORDS, {}, None, 1),
        (SUBWORDS, {}, "old.bin", 1),
    ],
    ids=str,
)
def test_new_words_join_the_old_space(tmp_path, before, after, name, scale):
    init = old = vectors.train(FIRST, settings=changed(**before), threads=1)
    if name:
        old = old if scale == 1 else Vectors(old.words, old.matrix * scale)
        vectors.save(old, init := tmp_path / name)
    events, settings = [], Settings(epochs=3, subsample=0, **after)
    model = vectors.train(SECOND, settings=settings, init=init, threads=1, report=events.append)
    assert (model.words[:96], len(model), model.dim) == (old.words, 116, 12)
    assert (events[0].old_words, events[0].new_words) == (96, 20)
    absent = TOPICS[0][:8] + [topic[0] for topic in TOPICS]
    assert model[absent] == pytest.approx(old[absent], abs=1e-5 * scale)
    assert (unit(model[old.words]) * unit(old.matrix)).sum(1).min() > 0.95
    for topic in TOPICS[2:]:
        assert {word for word, _ in model.near(topic[9], top=9)} == set(topic[:9])
        assert old.near(model[topic[9]], top=1)[0][0] in topic
        if model.ngrams:
            assert model.near(topic[3] + "s", top=1)[0][0] in topic
    vectors.save(model, tmp_path / "new.bin")
    assert (vectors.load(tmp_path / "new.bin").matrix == model.matrix).all()


@pytest.mark.parametrize("before", [{}, SUBWORDS], ids=str)
def test_shrinking_takes_nothing_from_the_old_rows(before):
    """Too few words for an alignment, which would scale a shrunken model back."""
    old = vectors.train(FIRST, settings=changed(**before), threads=1)
    words, still = TOPICS[0][:8], changed(learning_rate=1e-9, **SUBWORDS)
    model = vectors.train([words], settings=still, init=old)
    assert model[words] == pytest.approx(old[words], abs=1e-4)


def test_old_words_learn_from_the_new_text():
    old, (mover, *_), home = vectors.train(FIRST, settings=SMALL), TOPICS[0], TOPICS[1]
    moved = [[*line, mover] if line[0] in home else line for line in FIRST if mover not in line]
    assert vectors.train(moved, settings=SMALL, init=old).near(mover, top=1)[0][0] in home


@pytest.mark.filterwarnings("ignore:.*not valid utf-8")
@pytest.mark.parametrize("name", ["skipgram.bin", "cbow.bin"])
def test_a_fasttext_model_is_trained_on_in_place(tmp_path, name):
    path = shutil.copy(SAMPLES / "fasttext" / name, tmp_path)
    old, settings = vectors.load(path), Settings(subsample=0)
    lines = [["cat", "kitten"] * 5, ["the", "rare"]]
    vectors.train(lines, path, settings=settings, init=path, overwrite=True)
    new = vectors.load(path)
    assert (new.words, new.ngrams) == ([*old.words, "kitten"], old.ngrams)
    assert new[["мир", "caf\\xe9"]] == pytest.approx(old[["мир", "caf\\xe9"]], abs=1e-5)
    assert (
        new.store.history.counts[new.index("the")] == old.store.history.counts[old.index("the")] + 1
    )


@pytest.mark.parametrize("junk", [np.nan, 3e38])
def test_junk_in_unused_buckets_does_not_spoil_training_on(tmp_path, junk):
    """With under ten threads, fastText initialises only a part of its table."""
    old = vectors.train(FIRST, path := tmp_path / "old.bin", settings=changed(**SUBWORDS))
    clean = vectors.train(SECOND, settings=SMALL, init=path, threads=1)
    assert len(clean.store.subwords.shared) < 3000
    content = bytearray(path.read_bytes())
    end = len(content) - 17 - old.matrix.nbytes
    buckets = np.frombuffer(content, "<f4", 20_000 * 12, end - 20_000 * 48).reshape(-1, 12)
    buckets[old.store.subwords.places < 0] = junk
    path.write_bytes(content)
    model = vectors.train(SECOND, tmp_path / "new.bin", settings=SMALL, init=path, threads=1)
    assert (model[[*NAMES, "unseen"]] == clean[[*NAMES, "unseen"]]).all()


def test_old_vectors_in_the_texts_folder_are_not_text(tmp_path):
    vectors.train(FIRST, tmp_path / "old.vec", settings=SMALL)
    (tmp_path / "text").write_text("".join(" ".join(line) + "\n" for line in SECOND))
    [start], _, _ = events_of(tmp_path, settings=SMALL, init=tmp_path / "old.vec")
    assert start.train_tokens == 24_000


def test_max_vocab_limits_only_the_new_words():
    old = vectors.train(FIRST, settings=SMALL)
    sizes = [len(vectors.train(SECOND, settings=changed(max_vocab=n), init=old)) for n in (5, 99)]
    assert sizes == [96, 99]


def test_a_start_that_does_not_fit_is_refused():
    old = vectors.train(FIRST, settings=changed(**SUBWORDS))
    for init, options, message in [
        (old, {"dim": 5}, "has `dim=12`, and not 5"),
        (old, {"ngrams": "2-3"}, "has `ngrams='3-6'`, and not 2-3"),
        (Vectors("xy", np.ones((2, 12))), {}, "none of the words of `init`"),
    ]:
        with pytest.raises(InputError, match=message):
            vectors.train(SECOND, settings=changed(**options), init=init)


@pytest.mark.parametrize("options", [{}, SUBWORDS], ids=str)
def test_training_on_resumes_to_the_same_bytes(tmp_path, options):
    old, out, settings = tmp_path / "old", tmp_path / "out.bin", changed(**options)
    other = vectors.train(FIRST, old, settings=SMALL)
    vectors.train(SECOND, tmp_path / "whole.bin", settings=settings, init=old, threads=1)
    interrupt(SECOND, out, 1, settings, init=old)
    for init in (None, Vectors(other.words, -other.matrix)):
        with pytest.raises(InputError, match="trained with another `init`"):
            vectors.train(SECOND, out, settings=settings, init=init, resume=True)
    for _ in range(2):
        vectors.train(SECOND, out, settings=settings, init=old, threads=1, resume=True)
        assert out.read_bytes() == (tmp_path / "whole.bin").read_bytes()


@pytest.mark.parametrize("options", [{}, SUBWORDS], ids=str)
def test_resuming_a_finished_run_does_nothing(topic_text, tmp_path, options):
    out, settings = tmp_path / "out.bin", changed(**options)
    model, written = vectors.train(topic_text, out, settings=settings), out.stat().st_mtime_ns
    [start], progress, _ = events_of(topic_text, out=out, settings=settings, resume=True)
    assert (start.epoch, progress) == (3, [])
    again = vectors.train(topic_text, out, settings=settings, resume=True)
    assert (again.matrix == model.matrix).all()
    cases = [(topic_text, {"dim": 5}, "`dim` 12, not 5"), (FIRST, {}, "another text")]
    for name, value in [("epochs", 9), ("subsample", 0.5), ("buckets", 9)] * bool(options):
        cases.append((topic_text, {name: value}, f"`{name}` .*, not {value}"))
    for lines, other, message in cases:
        with pytest.raises(InputError, match=f"cannot resume.*{message}"):
            vectors.train(lines, out, settings=dataclasses.replace(settings, **other), resume=True)
    assert (list(tmp_path.iterdir()), out.stat().st_mtime_ns) == ([out], written)


def test_the_start_is_not_taken_for_a_finished_run(tmp_path):
    vectors.train(FIRST, old := tmp_path / "old.bin", settings=SMALL)
    for out in (old, shutil.copy(old, tmp_path / "copy.bin")):
        with pytest.raises(InputError, match="cannot tell whether this run has finished"):
            vectors.train(FIRST[::-1], out, settings=SMALL, init=old, resume=True)


def test_a_user_dictionary_stays_with_its_vectors(tmp_path):
    pytest.importorskip("rjieba")
    (source := tmp_path / "text").write_text(CHINESE, "utf-8")
    (words := tmp_path / "dict").write_text("深度学习框架 100 n\n", "utf-8")
    out, stored = tmp_path / "out", tmp_path / "out.tokenizer.json"
    stored.write_text("precious")
    with pytest.raises(InputError, match=r"already holds out\.tokenizer\.json"):
        vectors.train(source, out, settings=SMALL, user_dict=words)
    stored.unlink()
    interrupt(source, out, user_dict=words)
    with pytest.raises(InputError, match="another `user_dict`"):
        vectors.train(source, out, settings=changed(tokenizer="jieba"), resume=True)
    vectors.train(source, out, settings=SMALL, user_dict=words, resume=True)
    words.unlink()
    model = vectors.load(out)
    expected = model.get_mean_vector(["喜欢", "深度学习框架"])
    assert (model.get_mean_vector("喜欢深度学习框架") == expected).all()
    assert vectors.train(source, settings=SMALL, init=out).words == model.words
    assert "深度学习框架" in model
    vectors.train(source, out, settings=changed(tokenizer="jieba"), overwrite=True)
    assert "深度学习框架" not in vectors.load(out)
    vectors.train(FIRST, out, settings=SMALL, overwrite=True)
    assert not stored.exists()


@pytest.mark.parametrize(("version", "text"), [(1, "深度学习框架"), (2, "(tea),")])
def test_a_stored_tokenizer_opens(version, text):
    pytest.importorskip("rjieba")
    model = vectors.load(SAMPLES / f"vectors-tokenizer-format-{version}" / "words.vec")
    assert model.get_mean_vector(text, pre_normalize=False).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("tokenizer", "tokens"),
    [("auto", ["tea", ",", "茶叶", "."]), ("chars", "tea,茶叶."), ("mixed", ["tea", *",茶叶."])],
)
def test_new_text_is_split_as_the_text_of_training_was(tokenizer, tokens, tmp_path):
    (text := tmp_path / "text").write_text("we drink tea, 茶叶. and more\n" * 20, "utf-8")
    vectors.train(text, tmp_path / "old", settings=changed(tokenizer=tokenizer))
    text.write_text("drink 茶叶 and 茶叶\n" * 20, "utf-8")
    old = vectors.load(tmp_path / "old")
    for number, more in enumerate([text, [list(tokens)] * 9]):
        vectors.train(more, tmp_path / str(number), settings=SMALL, init=tmp_path / "old")
        model = vectors.load(tmp_path / str(number))
        assert model.words == old.words
        assert (model.get_mean_vector("tea, 茶叶.") == model.get_mean_vector(list(tokens))).all()


@pytest.mark.parametrize("renames", [0, 1, 2])
@pytest.mark.parametrize(("old", "new"), [("words", "chars"), ("chars", "whitespace")])
def test_a_kill_never_parts_vectors_from_their_tokenizer(renames, old, new, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text("ab, ba a b\n" * 20)
    models = [vectors.train(text, settings=changed(tokenizer=name)) for name in (old, new)]
    vectors.save(models[0], out := tmp_path / "out")
    replace, done = Path.replace, []

    def replace_or_die(source, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(target)
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_die)
        with pytest.raises(KeyboardInterrupt):
            vectors.save(models[1], out, overwrite=True)
    expected = models[renames == 2].get_mean_vector("ab, ba")
    for _ in range(2):
        assert (vectors.load(out).get_mean_vector("ab, ba") == expected).all()
        with pytest.raises(InputError, match="already exists"):  # its lock tidies up
            vectors.save(models[0], out)
    assert not list(tmp_path.glob(".*"))


def test_a_word_of_another_tool_may_hold_a_no_break_space():
    model = vectors.Vectors(["a\u00a0b", "a", "b"], np.eye(3))
    assert model.get_mean_vector("a\u00a0b  b\u2003b\tc").tolist() == pytest.approx(
        [1 / 3, 0, 2 / 3]
    )


@pytest.mark.parametrize("name", ["out.vec", "out.bin"])
def test_old_words_that_no_file_can_hold_are_kept_with_escapes(name, tmp_path):
    words = ["\t", ". . .", "", "\\x09", FIRST[0][0]]
    old, out = vectors.Vectors(words, np.arange(60).reshape(5, 12)), tmp_path / name
    with pytest.warns(UserWarning, match="3 words of `init`"):
        model = vectors.train(FIRST, out, settings=SMALL, init=old)
    saved = vectors.train(FIRST, out, settings=SMALL, init=old, resume=True)
    assert saved.words[:4] == ["\\x09_", ".\\x20.\\x20.", "\\x00", "\\x09"]
    assert model.words[:5] == words
    assert (saved.matrix[:4] == old.matrix[:4]).all()


def test_the_default_subsampling_follows_the_vocabulary():
    random, starts = np.random.default_rng(0), []
    sessions = 5 * random.integers(20, size=(2000, 1)) + random.integers(5, size=(2000, 3))
    model = vectors.train(sessions.tolist(), threads=1)
    pairs = [(word, near) for word in model for near, _ in model.near(word, top=4)]
    assert np.mean([int(a) // 5 == int(b) // 5 for a, b in pairs]) > 0.9
    zipf = 1 / np.arange(3, 10_000)
    text = random.choice(len(zipf), (5000, 20), p=zipf / zipf.sum())
    vectors.train(text.tolist(), settings=Settings(dim=2, epochs=1), report=starts.append)
    assert starts[0].settings.subsample == 0.001


def test_subsampling_that_drops_most_of_the_text_is_named(recwarn):
    vectors.train(toy_topics.lines(300), settings=changed(subsample=0.01))
    assert not recwarn
    with pytest.warns(
        UserWarning, match="drops 73% of the text, which has 48 .*leave that setting out"
    ):
        vectors.train(toy_topics.lines(300), settings=changed(subsample=0.001))
