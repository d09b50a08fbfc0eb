"""`fewmax lm train` in several processes."""

import json
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from marks import slow_where
from rank_pool import DEVICE, SIZE
from split_model import gathered
from torch import distributed as dist

from fewmax import InputError, lm
from fewmax.lm.job import Job
from fewmax.lm.training import start
from fewmax.lm.training.torchrun import TorchrunJob

pytestmark = pytest.mark.commands

QUICK = {"dim": 32, "learning_rate": 0.02, "epochs": 1, "batch_size": 31, "samples": 16}


def train(text, out, model="lstm", *, distributed=True, loss="nce", **options):
    settings = lm.Settings(model=model, loss=loss, **QUICK)
    options |= {"valid": text / "valid.txt", "device": DEVICE, "distributed": distributed}
    return lm.train(text / "train.txt", out, settings=settings, **options)


@pytest.mark.on_ranks
@pytest.mark.parametrize("loss", ["nce", pytest.param("softmax", marks=pytest.mark.slow)])
def test_the_first_rank_reads_and_reports_and_the_result_is_that_of_one(toy_text, tmp_path, loss):
    events, certain = [], mock.patch.dict(QUICK, samples=1024, dropout=0.0, epochs=2)
    with certain, mock.patch.object(start, "read_corpus", wraps=start.read_corpus) as reads:
        model = train(toy_text, tmp_path, loss=loss, report=events.append)
    assert gathered((reads.call_count, bool(events))) == [(1, True)] + [(0, False)] * (SIZE - 1)
    found = model.evaluate(toy_text / "valid.txt").perplexity
    assert len(set(gathered(found))) == 1
    if dist.get_rank() == 0:
        assert events[-1].validation.perplexity == pytest.approx(found, rel=1e-5)
        assert lm.load(tmp_path).evaluate(toy_text / "valid.txt").perplexity == pytest.approx(found)
        # With every word drawn and no dropout, only the place where an epoch opens is random.
        with certain, mock.patch.object(Job, "seed_step", TorchrunJob.seed_step):
            alone = train(toy_text, None, loss=loss, distributed=False)
        assert found == pytest.approx(alone.evaluate(toy_text / "valid.txt").perplexity, rel=1e-3)


@pytest.mark.on_ranks
@pytest.mark.parametrize(
    "model", slow_where(["lstm", "transformer", "log-bilinear"], lambda model: model != "lstm")
)
def test_a_signal_to_one_rank_stops_all_and_resuming_gives_the_same_bytes(
    toy_text, tmp_path, model
):
    def interrupt(event):
        if isinstance(event, lm.Progress) and event.step == 9:
            signal.raise_signal(signal.SIGINT)

    with mock.patch.dict(QUICK, dim=8):
        train(toy_text, tmp_path / "whole", model)
        with pytest.raises(KeyboardInterrupt):
            train(toy_text, tmp_path / "broken", model, report=interrupt)
        with pytest.raises(InputError, match="`loss`"):
            train(toy_text, tmp_path / "broken", model, loss="softmax", resume=True)
        train(toy_text, tmp_path / "broken", model, resume=True)
    weights = {(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}
    assert len(weights) == 1 or DEVICE != "cpu"


def test_it_needs_torchrun(toy_text):
    with pytest.raises(InputError, match="started by torchrun"):
        train(toy_text, None)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_under_torchrun_a_dead_rank_ends_the_job_and_one_process_resumes(
    toy_text, tmp_path, fewmax
):
    arguments = ["lm", "train", toy_text / "train.txt", "--out", tmp_path, "--dim", "16"]
    arguments += ["--epochs", "1", "--device", "cpu", "--checkpoint-minutes", "0"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    torchrun += ["--local-addr=127.0.0.1", "-m", "fewmax"]
    with subprocess.Popen([*torchrun, *arguments], stderr=subprocess.PIPE, text=True) as job:
        while not (tmp_path / "settings.json").exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.01)
        with open(f"/proc/{job.pid}/task/{job.pid}/children") as file:  # noqa: PTH123
            os.kill(max(map(int, file.read().split())), signal.SIGKILL)
        log = job.communicate(timeout=180)[1]
    assert job.returncode == 1
    assert log.count("on cpu in 2 ranks") == log.count("validation tokens") == 1
    assert torch.tensor(lm.load(tmp_path).score(["a"])[0].score).isfinite()
    assert "resuming after step" in fewmax(*arguments[:-2], "--resume").err
    assert json.loads((tmp_path / "settings.json").read_text())["training"]["finished"]
