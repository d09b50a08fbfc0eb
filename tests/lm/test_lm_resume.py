"""Long runs: stopping in every way, and going on to the same weights."""

import dataclasses
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lm_runs import ctrl_c_at, saved

from fewmax import InputError, lm
from fewmax._io import archive
from fewmax.lm.scoring import streams
from fewmax.lm.storage.folder import CHECKPOINT, FILES
from fewmax.lm.training import run

TINY = lm.Settings(dim=8, samples=6, epochs=3, batch_size=8)  # five steps an epoch


class Killed(BaseException):
    pass


@pytest.fixture
def train(toy_text):
    def call(folder, settings=TINY, **options):
        return lm.train(toy_text / "valid.txt", folder, settings=settings, **options)

    return call


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "options",
    [
        {"layers": 2},
        {"model": "transformer", "tied": True, "loss": "sampled-softmax"},
        {"model": "log-bilinear", "loss": "softmax"},
        {"tokenizer": "bpe", "bfloat16": True, "batch_size": 16},
    ],
    ids=str,
)
def test_ctrl_c_at_any_step_ends_with_the_same_bytes(train, tmp_path, options):
    settings, folder = dataclasses.replace(TINY, **options), tmp_path / "broken"
    events = []
    train(tmp_path / "whole", settings, report=events.append)
    for step in range(1, events[0].steps + 1):
        with pytest.raises(KeyboardInterrupt):
            train(folder, settings, resume=True, report=ctrl_c_at(step))
        assert json.loads((folder / "settings.json").read_text())["training"]["step"] == step
    assert lm.load(folder).score(["the"])[0].score < 0
    train(folder, settings, resume=True)
    assert saved(folder) == saved(tmp_path / "whole")
    assert {path.name for path in folder.iterdir()} - {"subwords.json"} == {*FILES, "metrics.jsonl"}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_hard_negatives_resume_with_their_clusters(tmp_path):
    """The vocabulary is far larger than the shared draw, so the clusters decide what is drawn."""
    chance = random.Random(0)
    words = [f"w{int(3000 ** chance.random())}" + "\n" * (n % 9 == 0) for n in range(3000)]
    (text := tmp_path / "text").write_text(" ".join(words))
    settings = dataclasses.replace(TINY, hard_negatives=True, min_count=1, epochs=2, batch_size=16)
    lm.train(text, tmp_path / "whole", settings=settings)
    for step in (1, 4, 8):
        with pytest.raises(KeyboardInterrupt):
            lm.train(text, tmp_path / "b", settings=settings, resume=True, report=ctrl_c_at(step))
    resumed = lm.train(text, tmp_path / "b", settings=settings, resume=True)
    assert saved(tmp_path / "b") == saved(tmp_path / "whole")
    plain = lm.train(text, settings=dataclasses.replace(settings, hard_negatives=False))
    assert plain.score(["w1 w2"]) != resumed.score(["w1 w2"])


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_model(train, tmp_path, monkeypatch):
    """A copy of the folder before each operation on a file is what a kill there would leave."""
    folder, copies, busy = tmp_path / "model", [], []
    train(folder, dataclasses.replace(TINY, dim=4, min_count=45))

    def copying_first(operation):
        def call(*arguments, **options):
            if not busy:
                busy.append(True)
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
                busy.clear()
            return operation(*arguments, **options)

        return call

    settings = dataclasses.replace(TINY, epochs=2)
    with monkeypatch.context() as patch:
        for name in ("replace", "rmdir", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        train(folder, settings, overwrite=True)
    dims = [lm.load(copy).settings.dim for copy in copies]
    assert dims == sorted(dims)
    assert dims.count(4) > 0
    assert dims.count(8) > 8
    for copy in copies[dims.index(8) :]:
        train(copy, settings, resume=True)
        assert saved(copy) == saved(folder)
        assert len(list(copy.iterdir())) == 4


def test_a_checkpoint_by_time_and_the_metrics_after_it(train, tmp_path, monkeypatch):
    def kill(event):
        if isinstance(event, lm.Progress) and event.step == 9:
            raise Killed

    monkeypatch.setattr(run, "STEPS_BETWEEN_METRICS", 1)
    with pytest.raises(Killed):
        train(tmp_path, checkpoint_minutes=0, report=kill)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"event": "st')
    events = []
    train(tmp_path, resume=True, report=events.append)
    assert (events[0].step, events[0].best.epoch, events[1].step) == (8, 1, 9)
    records = metrics(tmp_path)
    steps = [record["step"] for record in records if record["event"] == "steps"]
    assert steps == list(range(1, events[0].steps + 1))
    epochs = [record for record in records if record["event"] == "epoch"]
    assert [record["epoch"] for record in epochs] == [1, 2, 3]
    assert epochs[-1]["perplexity"] == events[-1].validation.perplexity


def test_ctrl_c_does_not_wait_for_a_long_validation(train, tmp_path, monkeypatch):
    parts = itertools.count()

    def interrupted(*arguments):
        for part in streams.score_stream(*arguments):
            next(parts)
            signal.raise_signal(signal.SIGINT)
            yield part

    monkeypatch.setattr(streams, "TOKENS_AT_ONCE", 5)
    with monkeypatch.context() as patch:
        patch.setattr(run, "score_stream", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken")
    assert next(parts) == 1
    train(tmp_path / "broken", resume=True)
    train(tmp_path / "whole")
    assert saved(tmp_path / "broken") == saved(tmp_path / "whole")


def test_a_full_disk_in_a_later_save_loses_nothing(train, tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    def after_an_epoch(event):
        if isinstance(event, lm.Epoch):
            patch.setattr(archive, "save_file", fill_the_disk)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        train(tmp_path / "broken", report=after_an_epoch)
    train(tmp_path / "broken", resume=True)
    train(tmp_path / "whole")
    assert saved(tmp_path / "broken") == saved(tmp_path / "whole")


def test_sigterm_saves_and_says_how_to_go_on(toy_text, tmp_path, fewmax):
    arguments = ["lm", "train", toy_text / "valid.txt", "--out", tmp_path, "--dim", "4"]
    command = [sys.executable, "-m", "fewmax", *arguments, "--epochs", "1000000"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stderr if line.startswith("epoch 1:"))
        assert "another run is writing" in fewmax(*arguments, "--overwrite", status=1).err
        process.terminate()
        rest = process.stderr.read()
    assert process.returncode == 143
    assert "--resume" in rest
    assert "Traceback" not in rest
    assert "unfinished run" in fewmax("lm", "predict", tmp_path, "the").err
    assert "pass --resume" in fewmax(*arguments, status=1).err


@pytest.fixture
def stopped(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "model", report=ctrl_c_at(7))
    return tmp_path / "model"


def test_other_settings_or_text_are_refused_by_name(train, stopped, toy_text):
    before = {path.name: path.read_bytes() for path in stopped.iterdir()}
    with pytest.raises(InputError, match="`dim` 8, not 4 and `tied` off, not on"):
        train(stopped, dataclasses.replace(TINY, dim=4, tied=True), resume=True)
    with pytest.raises(InputError, match=r"another training text \(1,\d+ tokens"):
        lm.train(toy_text / "train.txt", stopped, settings=TINY, resume=True)
    assert {path.name: path.read_bytes() for path in stopped.iterdir()} == before


def test_another_validation_text_is_named(train, tmp_path):
    (tmp_path / "first").write_text("the noun2 verb2 like2\n")
    train(tmp_path, valid=tmp_path / "first")
    (tmp_path / "other").write_text("the noun1 verb2 like1\n")
    with pytest.raises(InputError, match="another validation text"):
        train(tmp_path, valid=tmp_path / "other", resume=True)


@pytest.mark.parametrize("harm", ["cut", "another model's", "missing"])
def test_a_bad_checkpoint_is_named_and_the_model_still_opens(train, stopped, harm):
    path = stopped / CHECKPOINT
    if harm == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-9] if harm == "cut" else saved(stopped)[FILES[0]])
    with pytest.raises(InputError, match=r"checkpoint.safetensors is damaged|has no checkpoint"):
        train(stopped, resume=True)
    assert lm.load(stopped).settings.dim == 8


def test_resuming_a_finished_run_changes_nothing(toy_text, tmp_path, fewmax):
    arguments = ("lm", "train", toy_text / "valid.txt", "--out", tmp_path, "--resume")
    first = fewmax(*arguments, "--dim", 4, "--epochs", 1)
    before = saved(tmp_path), metrics(tmp_path)
    second = fewmax(*arguments, "--dim", 4, "--epochs", 1)
    assert "no checkpoint" in first.err
    assert "already finished" in second.err
    assert (second.out, saved(tmp_path), metrics(tmp_path)) == (first.out, *before)


def test_it_stops_early_with_the_best_model(tmp_path, fewmax):
    (tmp_path / "train").write_text("a b c d\n" * 200)
    (tmp_path / "valid").write_text("a b c d\n" * 30 + "d c b a\n" * 3)
    files = (tmp_path / "train", "--valid", tmp_path / "valid", "--out", tmp_path / "model")
    output = fewmax("lm", "train", *files, "--dim", 16, "--learning-rate", 0.02, "--patience", 2)
    curve = [each["perplexity"] for each in metrics(tmp_path / "model") if each["event"] == "epoch"]
    assert curve[-3] == min(curve)
    assert "stopping early" in output.err
    assert lm.load(tmp_path / "model").evaluate(tmp_path / "valid").perplexity == min(curve)


def test_a_diverging_run_saves_no_model_and_can_be_tried_again(train, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train(tmp_path, dataclasses.replace(TINY, learning_rate=100))
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]
    train(tmp_path)
    assert [record["event"] for record in metrics(tmp_path)].count("start") == 1


def test_a_users_own_metrics_file_is_kept(train, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"mine": 1}\n')
    with pytest.raises(InputError, match=r"already holds metrics\.jsonl"):
        train(tmp_path)
