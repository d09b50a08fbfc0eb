"""`vectors.train`: what it learns, what it refuses, and what it never loses."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import toy_topics
from vector_runs import SAMPLES, SMALL, changed, events_of, interrupt

from fewmax import InputError, vectors
from fewmax.vectors import Epoch, Settings
from fewmax.vectors.formats import checkpoint


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "cbow"},
        {"loss": "nce"},
        {"model": "cbow", "loss": "nce", "samples": 14},
        {"dim": 301, "window": 10**6, "samples": 1},
        {"subsample": 1e-2, "window": 1, "power": 0},
    ],
    ids=str,
)
def test_words_of_one_topic_end_up_close(topic_text, options):
    assert toy_topics.knows_the_topics(vectors.train(topic_text, settings=changed(**options)))


@pytest.mark.parametrize("threads", [2, 5, 1000])
def test_many_threads_learn_and_miss_no_example(threads):
    lines = list(toy_topics.lines(30_000))
    events = []
    model = vectors.train(lines, settings=changed(window=1), threads=threads, report=events.append)
    assert toy_topics.knows_the_topics(model)
    assert [each.examples for each in events if isinstance(each, Epoch)] == [30_000 * 18] * 3


def test_files_and_lists_of_tokens_give_the_same_vectors(topic_text, tmp_path):
    lines = topic_text.read_text().splitlines(keepends=True)
    (tmp_path / "one").write_text("".join(lines[:1000]))
    (tmp_path / "two").write_text("".join(lines[1000:]))
    whole = vectors.train(topic_text, settings=SMALL, threads=1)
    for text in (sorted(tmp_path.iterdir()), toy_topics.lines(3000)):
        model = vectors.train(text, settings=SMALL, threads=1)
        assert model.words == whole.words
        assert (model.matrix == whole.matrix).all()
    assert (vectors.train(topic_text, settings=changed(seed=2)).matrix != whole.matrix).all()


def test_items_may_be_numbers_in_an_array():
    walks = np.random.default_rng(0).integers(5, size=(2000, 6)) + np.arange(2000)[:, None] % 2 * 5
    model = vectors.train(walks, settings=SMALL)
    assert {word for word, _ in model.near(7, top=4)} == {"5", "6", "8", "9"}


def test_events_give_a_true_loss_and_the_time_left():
    lines = [*toy_topics.lines(3000), ["rare", "words", "words"]]
    [start], progress, epochs = events_of(lines, settings=changed(epochs=20))
    assert (start.vocabulary_size, start.train_tokens) == (48, 30_003)
    assert (start.rare_words, start.rare_tokens, start.epoch) == (2, 3, 0)
    assert [each.done for each in progress] == sorted(each.done for each in progress)
    assert (progress[-1].done, progress[-1].seconds_left) == pytest.approx((1, 0))
    assert progress[0].seconds_left > 0
    # A context makes its topic's words 8 times as likely as noise does, so the odds are 8 to 5.
    best = -np.log(8 / 13) - 5 / 8 * np.log(5 / 13)
    assert epochs[0].loss > epochs[-1].loss == pytest.approx(best, rel=0.03)


def test_every_word_of_one_line_of_a_million_is_trained_on(tmp_path):
    (tmp_path / "text8").write_text("a b c d " * 249_990 + "x y " * 20)
    settings = changed(window=1, epochs=1, dim=4)
    [start], _, [epoch] = events_of(tmp_path / "text8", settings=settings)
    assert (start.train_tokens, start.vocabulary_size, epoch.examples) == (10**6, 6, 2 * 10**6 - 2)


def test_the_same_seed_gives_the_same_bytes_in_any_process_and_needs_no_torch(tmp_path):
    (tmp_path / "tied").write_text("the same counts for every single word\n" * 50)
    code = "import sys; sys.modules['torch'] = None; from fewmax.cli import main; main()"
    for seed in "12":
        options = ["tied", "--out", seed, "--threads", "1", "--subsample", "0"]
        command = [sys.executable, "-c", code, "vectors", "train", *options]
        subprocess.run(
            command, cwd=tmp_path, env={**os.environ, "PYTHONHASHSEED": seed}, check=True
        )
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    subprocess.run([*command[:4], "near", "1", "word"], cwd=tmp_path, check=True)
    assert vectors.load(tmp_path / "1").words[:3] == ["counts", "every", "for"]


def test_a_space_is_no_word_among_characters(tmp_path):
    (tmp_path / "text").write_text("天下大势，分久必合，合久必分 再说\n" * 9, encoding="utf-8")
    model = vectors.train(tmp_path / "text", tmp_path / "out", settings=SMALL)
    assert set(model) == set("天下大势，分久必合再说")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "there are no words in .*text"),
        ("two words", {}, "no word occurs 5 times or more .* lower `min_count`"),
        ("alone\n" * 9, {}, "no line .* has two words"),
        ("a b\n" * 9, {"subsample": 1e-30}, "nothing was learned.*`subsample=0`"),
        ("a b\n" * 9, {"dim": 10**14}, "GiB to train.*`dim`"),
    ],
)
def test_a_text_that_teaches_nothing_is_explained(tmp_path, content, options, message):
    (tmp_path / "text").write_text(content)
    with pytest.raises(InputError, match=message):
        vectors.train(tmp_path / "text", tmp_path / "out", settings=changed(**options))
    assert list(tmp_path.iterdir()) == [tmp_path / "text"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("model", "glove"), ("loss", "softmax"), ("tokenizer", "bpe"), ("dim", 0), ("dim", 2.0)],
        *[("window", 0), ("window", 2**40), ("samples", 0), ("min_count", -1), ("epochs", -1)],
        *[("subsample", 1), ("power", float("nan")), ("learning_rate", 0), ("seed", -1)],
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(InputError, match=f"`{name}` must be .*{value}"):
        Settings(**{name: value})


def test_mistakes_are_refused_before_the_text_is_read(tmp_path):
    (tmp_path / "taken").write_text("precious")
    for text, out, options, message in [
        ("missing", tmp_path / "taken", {}, "already exists.*`overwrite=True`"),
        ("missing", tmp_path, {"overwrite": True}, "ordinary file"),
        ("missing", tmp_path / "taken/below", {}, "cannot write to"),
        (tmp_path / "taken", tmp_path / "taken", {"overwrite": True}, "is the text to train on"),
        ("missing", None, {"resume": True}, "resuming needs"),
        ("missing", None, {"threads": 0}, "`threads`"),
        ("missing", None, {"device": "abacus"}, "device 'abacus' cannot be used"),
        ([], None, {}, "no text"),
        (["file", ["token"]], None, {}, "not both"),
    ]:
        with pytest.raises(InputError, match=message):
            vectors.train(text, out, **options)
    assert (tmp_path / "taken").read_text() == "precious"


def test_a_word_that_no_file_can_hold_is_refused_before_training(tmp_path):
    lines, events = [["New York", "city"]] * 9, []
    with pytest.raises(InputError, match="'New York' cannot be saved"):
        vectors.train(lines, tmp_path / "out", settings=SMALL, report=events.append)
    assert not events
    assert "New York" in vectors.train(lines, settings=SMALL, device="auto")


@pytest.mark.parametrize("model", ["skipgram", "cbow"])
@pytest.mark.parametrize("rate", [100, 1e60])
def test_divergence_is_named_and_the_last_good_model_stays(topic_text, tmp_path, model, rate):
    out = tmp_path / "out"
    vectors.train(topic_text, out, settings=SMALL)
    good = out.read_bytes()
    with pytest.raises(InputError, match=r"diverged in epoch 1.*`learning_rate` below"):
        vectors.train(
            topic_text, out, settings=changed(model=model, learning_rate=rate), overwrite=True
        )
    assert out.read_bytes() == good
    assert list(tmp_path.iterdir()) == [out]


def test_a_high_rate_survives_words_that_repeat_within_a_window():
    lines = [[pair, pair + 1] * 20 for pair in range(0, 100, 2)] * 20
    _, _, epochs = events_of(lines, settings=changed(dim=100, window=10, learning_rate=0.1))
    assert epochs[-1].loss < 0.6


@pytest.mark.parametrize("after", [1, 2])
def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(topic_text, tmp_path, after):
    settings, out, threads = changed(subsample=0.01), tmp_path / "out", threading.active_count()
    vectors.train(topic_text, tmp_path / "whole", settings=settings, threads=1, resume=True)
    saved = interrupt(topic_text, out, after, settings)
    assert threading.active_count() == threads
    assert not out.exists()
    assert toy_topics.knows_the_topics(vectors.load(saved))
    [start], _, epochs = events_of(topic_text, out=out, settings=settings, threads=1, resume=True)
    assert (start.epoch, len(epochs)) == (after, 3 - after)
    assert out.read_bytes() == (tmp_path / "whole").read_bytes()
    assert sorted(tmp_path.iterdir()) == [out, tmp_path / "whole"]


def test_a_run_that_replaces_a_file_resumes_without_being_told_again(topic_text, tmp_path):
    (out := tmp_path / "out").write_text("old")
    interrupt(topic_text, out, overwrite=True)
    assert out.read_text() == "old"
    vectors.train(topic_text, out, settings=SMALL, resume=True)
    assert len(vectors.load(out)) == 48


def test_resuming_leaves_alone_a_file_that_came_later(topic_text, tmp_path):
    os.utime(interrupt(topic_text, out := tmp_path / "out"), (0, 0))
    out.write_text("precious")
    with pytest.raises(InputError, match="already exists"):
        vectors.train(topic_text, out, settings=SMALL, resume=True)


def test_a_checkpoint_is_neither_misused_nor_lost(topic_text, tmp_path):
    saved = interrupt(topic_text, out := tmp_path / "out")
    content, lines = saved.read_bytes(), topic_text.read_text().splitlines(keepends=True)
    (tmp_path / "reordered").write_text("".join(lines[::-1]))
    for text, options, message in [
        (topic_text, {"settings": SMALL}, "pass `resume=True`"),
        (topic_text, {"settings": changed(dim=5), "resume": True}, "`dim` 12, not 5"),
        (tmp_path / "reordered", {"settings": SMALL, "resume": True}, "another text"),
    ]:
        with pytest.raises(InputError, match=message):
            vectors.train(text, out, **options)
    assert saved.read_bytes() == content
    assert vectors.train(topic_text, out, settings=changed(dim=5), overwrite=True).dim == 5


def test_a_failed_save_keeps_the_last_checkpoint(topic_text, tmp_path, monkeypatch):
    saved = interrupt(topic_text, tmp_path / "out", after=1)
    content = saved.read_bytes()

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="No space left"):
        vectors.train(topic_text, tmp_path / "out", settings=SMALL, resume=True)
    assert list(tmp_path.iterdir()) == [saved]
    assert saved.read_bytes() == content


@pytest.mark.parametrize(
    ("description", "tensors", "message"),
    [
        ({"version": 6}, {}, "format version 6.*upgrade fewmax"),
        ({"version": "x"}, {}, "damaged"),
        ({"epoch": 9}, {}, "its epoch is 9"),
        ({"settings": {"dim": -1}}, {}, "damaged.*`dim`"),
        ({"settings": [1]}, {}, "damaged"),
        ({}, {"outputs": np.zeros((3, 16), np.float32)}, "do not match"),
        ({}, {"counts": np.ones(3, np.int64)}, "counts do not match"),
        ({}, {"inputs": np.zeros(3, np.float32)}, "damaged"),
        ({}, {"inputs": np.full((48, 16), np.nan, np.float32)}, "NaN"),
        (None, {}, "damaged"),
    ],
)
def test_a_damaged_checkpoint_is_named(topic_text, tmp_path, description, tensors, message):
    saved = interrupt(topic_text, tmp_path / "out")
    if description is None:
        saved.write_bytes(saved.read_bytes()[:-10])
    else:
        fields, arrays = checkpoint.FORMAT.read(saved)
        written = dataclasses.replace(checkpoint.FORMAT, version=description.get("version", 5))
        written.save(saved, fields | description, arrays | tensors)
    with pytest.raises(InputError, match=message):
        vectors.train(topic_text, tmp_path / "out", settings=SMALL, resume=True)


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_each_format_version_opens_and_resumes(tmp_path, version):
    sample = SAMPLES / f"vectors-checkpoint-format-{version}"
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    expected = json.loads((sample / "expected.json").read_text("utf-8"))
    model = vectors.load(tmp_path / "words.vec.checkpoint")
    assert model.words == expected["words"]
    error = 1e-6 if model.ngrams else 0  # a mean is rounded
    assert model.matrix == pytest.approx(np.array(expected["matrix"]), rel=0, abs=error)
    options = {"out": tmp_path / "words.vec", "settings": Settings(**expected["settings"])}
    [start], _, _ = events_of(tmp_path / "text.txt", resume=True, **options)
    assert start.epoch == 2
    assert vectors.load(tmp_path / "words.vec").near("café", top=1)[0][0] == "tea"
