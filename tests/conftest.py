import io
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
import toy_language
import toy_topics
from hypothesis import settings

from fewmax import cli, lm

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would report each run

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# The folders that test the commands, and not the library on which they are built.
COMMANDS = ("cli", "io", "lm", "text", "vectors")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in COMMANDS:
            item.add_marker(pytest.mark.commands)
    # By then the kernels are cached, where each rank would compile them.
    items.sort(key=lambda item: item.path.parent.name == "distributed")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _threads(request):
    """Two workers share the cores, so only the tests of the CPU's kernels take two threads."""
    uses_kernels = request.path.stem in ("test_cpu_kernels", "test_sampled_loss", "test_optim")
    torch.set_num_threads(2 if uses_kernels else 1)


@pytest.fixture(autouse=True)
def _keep_to_the_cpu(request, monkeypatch):
    """`device="auto"` would take a GPU, which only `gpu/`, `distributed/` and the docs expect."""
    if request.path.parent.name not in ("gpu", "distributed") and request.path.stem != "test_docs":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(params=["torch", "numba"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def toy_text(tmp_path_factory):
    """Files of the toy language: `train.txt` and `valid.txt`."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "train.txt").write_text(toy_language.text(3000, seed=0))
    (folder / "valid.txt").write_text(toy_language.text(300, seed=1))
    return folder


@pytest.fixture(scope="session")
def toy_model(toy_text):
    """The folder of an NCE model of the toy language."""
    chosen = lm.Settings(dim=64, learning_rate=0.01, dropout=0.0)
    lm.train(
        toy_text / "train.txt",
        toy_text / "model",
        valid=toy_text / "valid.txt",
        settings=chosen,
        device="cpu",
    )
    return toy_text / "model"


@pytest.fixture
def fewmax(monkeypatch, capsys):
    """Runs the command in this process."""

    def run(*arguments, stdin="", status=0):
        monkeypatch.setattr(sys, "argv", ["fewmax", *map(str, arguments)])
        stream = io.BytesIO(stdin.encode())
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=stream))
        with pytest.raises(SystemExit) as ending:
            cli.main()
        output = capsys.readouterr()
        assert ending.value.code == status, output.err
        return output

    return run


@pytest.fixture(scope="session")
def topic_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("topics") / "topics.txt"
    path.write_text("".join(" ".join(line) + "\n" for line in toy_topics.lines(3000)))
    return path
