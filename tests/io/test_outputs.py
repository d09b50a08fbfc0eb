"""What every writer may replace, what it leaves behind, and whom it keeps out."""

import dataclasses
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fewmax import InputError, distributed, lm, vectors
from fewmax._io.files import locked
from fewmax.lm.storage import folder as model_files
from fewmax.lm.training import plots

SAMPLE = Path(__file__).parents[1] / "samples/lm-format-3/lstm"
TINY = lm.Settings(dim=8, samples=6, epochs=2, batch_size=8)  # six steps an epoch
OTHER = dataclasses.replace(TINY, dim=4)
WORDS = vectors.Settings(dim=4, epochs=2, subsample=0)
ONE_WORD = vectors.Vectors(["a"], np.ones((1, 2), np.float32))
posix = pytest.mark.skipif(os.name != "posix", reason="needs modes and links")


@pytest.fixture
def text(toy_text):
    return toy_text / "valid.txt"


@pytest.fixture
def writers(text, monkeypatch):
    monkeypatch.setattr(plots, "can_draw", lambda: False)
    one_run = {"settings": TINY, "losses": ["nce"], "samples": [4]}
    return {
        "lm.train": lambda out: lm.train(text, out, settings=TINY, overwrite=True),
        "lm.compare": lambda out: lm.compare(text, out, overwrite=True, **one_run),
        "lm.save": lambda out: lm.save(lm.load(SAMPLE), out, overwrite=True),
        "vectors.train": lambda out: vectors.train(text, out / "v", settings=WORDS, overwrite=True),
        "vectors.save": lambda out: vectors.save(ONE_WORD, out / "v", overwrite=True),
        "distributed.save": lambda out: distributed.save(torch.nn.Linear(2, 2), out),
    }


each_writer = pytest.mark.parametrize(
    "name",
    ["lm.train", "lm.compare", "lm.save", "vectors.train", "vectors.save", "distributed.save"],
)


def contents(folder, pattern="**/*"):
    files = filter(Path.is_file, folder.glob(pattern))
    return {path.relative_to(folder): path.read_bytes() for path in files}


def hidden(folder):
    return {path.name for path in folder.rglob(".*")}


def at_first_fsync(patch, action):
    fsync = os.fsync

    def once(descriptor):
        patch.setattr(os, "fsync", fsync)
        action()

    patch.setattr(os, "fsync", once)


def stopped(text, folder, settings, step, **options):
    def report(event):
        if isinstance(event, lm.Progress) and event.step == step:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        lm.train(text, folder, settings=settings, report=report, **options)


@each_writer
def test_a_second_writer_is_refused_and_no_lock_stays(writers, name, tmp_path, monkeypatch):
    refusals = []

    def second():
        try:
            writers[name](tmp_path)
        except InputError as error:
            refusals.append(str(error))

    at_first_fsync(monkeypatch, second)
    writers[name](tmp_path)
    assert ["another run is writing" in each for each in refusals] == [True]
    assert not hidden(tmp_path)


@each_writer
def test_the_next_writer_clears_what_a_kill_left(writers, name, tmp_path, monkeypatch):
    killed = tmp_path / "killed"
    no_lock = shutil.ignore_patterns("*-lock") if os.name == "nt" else None  # it cannot be read
    at_first_fsync(monkeypatch, lambda: shutil.copytree(tmp_path / "out", killed, ignore=no_lock))
    writers[name](tmp_path / "out")
    assert hidden(killed)
    writers[name](killed)
    assert not hidden(killed)
    assert len(contents(killed)) == len(contents(tmp_path / "out"))


@each_writer
def test_a_users_hidden_files_stay(writers, name, tmp_path):
    for own in (".saved/settings.json", ".saving-x/notes", ".saving-abcdefgh/notes"):
        (tmp_path / own).parent.mkdir()
        (tmp_path / own).write_text("mine")
    before = contents(tmp_path)
    writers[name](tmp_path)
    assert contents(tmp_path, ".*/*") == before


@posix
@each_writer
def test_replaced_files_keep_their_mode(writers, name, tmp_path):
    writers[name](tmp_path)
    for path in contents(tmp_path):
        (tmp_path / path).chmod(0o604)
    writers[name](tmp_path)
    assert {(tmp_path / path).stat().st_mode & 0o777 for path in contents(tmp_path)} == {0o604}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        *[("lm.train", own) for own in model_files.EVERY_FILE if "subwords" not in own],
        ("lm.save", "settings.json"),
        ("lm.compare", "results.json"),
        ("lm.compare", "log-z.png"),
        ("vectors.train", "v.checkpoint"),
        ("distributed.save", "checkpoint.json"),
    ],
)
def test_overwrite_does_not_cover_a_users_file_of_the_same_name(writers, name, own, tmp_path):
    (tmp_path / own).write_text('{"mine": 1}')
    with pytest.raises(InputError, match=own):
        writers[name](tmp_path)
    assert contents(tmp_path) == {Path(own): b'{"mine": 1}'}


@pytest.mark.parametrize("own", model_files.SUBWORD_FILES)
def test_a_model_of_words_leaves_a_users_subwords_alone(writers, own, tmp_path):
    (tmp_path / own).write_text('{"mine": 1}')
    for _ in range(2):
        writers["lm.train"](tmp_path)
    assert (tmp_path / own).read_text() == '{"mine": 1}'


def test_a_lock_holds_after_its_file_was_removed_under_a_waiting_writer(tmp_path, monkeypatch):
    """The second writer opens the lock file, and only then does the first remove it."""
    fcntl = pytest.importorskip("fcntl")
    first, third, flock = locked(tmp_path), locked(tmp_path), fcntl.flock
    first.__enter__()

    def late(descriptor, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        first.__exit__(None, None, None)
        third.__enter__()
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    with pytest.raises(InputError, match="another run"), locked(tmp_path):
        pass
    third.__exit__(None, None, None)


def test_a_refused_run_leaves_no_new_folders(tmp_path):
    with pytest.raises(InputError, match="missing"):
        vectors.train("missing", tmp_path / "a/b/words")
    assert not list(tmp_path.iterdir())


def test_the_longest_name_can_be_written(tmp_path):
    vectors.save(ONE_WORD, tmp_path / ("v" * 255))
    assert vectors.load(tmp_path / ("v" * 255)).words == ["a"]


@posix
def test_links(writers, tmp_path):
    """A link that the user names is followed. One inside a folder may be another model's."""
    (tmp_path / "v").symlink_to("target")
    writers["vectors.save"](tmp_path)
    assert (tmp_path / "v").is_symlink()
    assert vectors.load(tmp_path / "target").words == ["a"]
    with locked(tmp_path, "target"), pytest.raises(InputError, match="another run"):
        writers["vectors.save"](tmp_path)
    original = shutil.copytree(SAMPLE, tmp_path / "original")
    shutil.copytree(original, tmp_path / "links", copy_function=os.symlink)
    writers["lm.train"](tmp_path / "links")
    assert contents(original) == contents(SAMPLE)


@posix
@pytest.mark.parametrize("how", ["second", "folder", "link", "hard link", "dots", "stdin"])
@pytest.mark.parametrize("content", ["a b c\n" * 9, "2 1\n" * 9], ids=["words", "numbers"])
def test_vectors_never_replace_their_text(text, tmp_path, monkeypatch, how, content):
    (own := tmp_path / "own").write_text(content)
    (tmp_path / "link").symlink_to(own)
    (tmp_path / "hard link").hardlink_to(own)
    sources = {"folder": [tmp_path], "stdin": ["-"]}.get(how, [text, own])
    out = tmp_path / {"dots": f"../{tmp_path.name}/own"}.get(how, how if "link" in how else "own")
    with own.open() as file, pytest.raises(InputError, match="is the text to train on"):  # noqa: PT012
        monkeypatch.setattr(sys, "stdin", file)
        vectors.train(sources, out, settings=WORDS, overwrite=True)
    assert out.read_text() == content


def test_a_model_never_replaces_its_validation_text(text, tmp_path):
    lm.train(text, tmp_path, settings=TINY)
    with pytest.raises(InputError, match="is the text to train on"):
        lm.train(text, tmp_path, valid=tmp_path / "vocabulary.json", overwrite=True)


def test_a_file_that_appears_during_a_run_stays_and_so_do_the_vectors(text, tmp_path):
    out, options = tmp_path / "v", {"settings": WORDS, "threads": 1}
    with pytest.raises(InputError, match="something else wrote"):
        vectors.train(text, out, report=lambda event: out.write_text("mine"), **options)
    os.utime(out, (0, 0))
    with pytest.raises(InputError, match="already exists"):
        vectors.train(text, out, resume=True, **options)
    assert out.rename(tmp_path / "moved").read_text() == "mine"
    vectors.train(text, out, resume=True, **options)
    assert np.array_equal(vectors.load(out).matrix, vectors.train(text, **options).matrix)


@pytest.mark.parametrize("again", [False, True])
def test_an_old_model_stays_until_the_new_one_is_validated(text, tmp_path, again):
    folder, events = tmp_path / "model", []
    lm.train(text, folder, settings=OTHER)
    before = contents(folder)
    stopped(text, folder, TINY, 2, overwrite=True)
    stopped(text, folder, TINY, 4, overwrite=again, resume=True)
    assert contents(folder, "*") == before
    lm.train(text, folder, settings=TINY, overwrite=again, resume=True, report=events.append)
    lm.train(text, tmp_path / "whole", settings=TINY)
    assert events[0].step == 4
    assert contents(folder, "*.safetensors") == contents(tmp_path / "whole", "*.safetensors")
    assert not hidden(folder)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines] == [0, 2, 4, 6, 12]


def test_a_diverging_run_with_checkpoints_leaves_the_old_model(text, tmp_path):
    lm.train(text, tmp_path, settings=OTHER)
    before, wild = contents(tmp_path), dataclasses.replace(TINY, learning_rate=100)
    with pytest.raises(InputError, match="diverged"):
        lm.train(text, tmp_path, settings=wild, overwrite=True, checkpoint_minutes=0)
    assert contents(tmp_path, "*") == before


@pytest.mark.parametrize("slip", [TINY, OTHER], ids=["same", "other"])
def test_an_unfinished_run_goes_on_after_a_mistaken_overwrite(text, tmp_path, slip):
    stopped(text, tmp_path, TINY, 7)
    stopped(text, tmp_path, slip, 2, overwrite=True)
    events = []
    lm.train(text, tmp_path, settings=TINY, resume=True, report=events.append)
    assert events[0].step == 7
    assert not hidden(tmp_path)


def test_an_old_comparison_stays_until_the_new_one_is_whole(writers, text, tmp_path):
    def stop(event):
        if isinstance(event, lm.Outcome):
            raise KeyboardInterrupt

    writers["lm.compare"](tmp_path)
    before, options = contents(tmp_path), {"losses": ["nce"], "samples": [2, 3], "overwrite": True}
    with pytest.raises(KeyboardInterrupt):
        lm.compare(text, tmp_path, settings=TINY, report=stop, **options)
    with pytest.raises(InputError, match="every run diverged"):
        lm.compare(text, tmp_path, settings=lm.Settings(epochs=1, learning_rate=1e30), **options)
    assert contents(tmp_path) == before


def test_save_removes_the_replaced_runs_files_and_no_others(writers, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "model")
    writers["lm.save"](folder)
    assert set(map(str, contents(folder))) == set(model_files.FILES)
    (folder / "metrics.jsonl").write_text("mine")
    writers["lm.save"](folder)
    assert (folder / "metrics.jsonl").read_text() == "mine"
