"""The demo's text, and its comparison of three heads."""

import dataclasses
import random
import statistics
import sysconfig
import tokenize
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch

from fewmax._errors import InputError
from fewmax.head import Head
from fewmax.lm.corpus import read_corpus
from fewmax.lm.job import Job
from fewmax.lm.model import load_network
from fewmax.lm.settings import Settings
from fewmax.lm.storage.folder import read_description
from fewmax.lm.training.monitor import Monitor
from fewmax.lm.training.trainer import Trainer, seeded

SETTINGS = Settings(
    dim=128, samples=512, dropout=0.0, epochs=2, learning_rate=0.01, tokenizer="words"
)
PROMPTS = ("def __init__ (", "for i in", "raise", "import", "except")
FULL, SCREENED, NCE = "the full softmax", "fewmax.Head(d, V)", "NCE, as trained"
TIMED_STEPS = {FULL: 4, SCREENED: 6, NCE: 20}
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def write_standard_library(path: Path, characters: int) -> None:
    """Write about `characters` of Python's own source, without its blank lines."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(
        file
        for file in root.rglob("*.py")
        if _NOT_THE_LIBRARY.isdisjoint(file.relative_to(root).parts)
    )
    if not files:
        raise InputError(f"there is no Python source in {root}; try `fewmax lm train FILE`")
    random.Random(0).shuffle(files)
    with path.open("w", encoding="utf-8") as text:
        for file in files:
            with tokenize.open(file) as source:
                for line in filter(None, map(str.strip, source)):
                    characters -= text.write(line + "\n")
                    if characters <= 0:
                        return


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """A head's training speed, and its mean training loss on batches that all heads get."""

    name: str
    tokens_per_second: float
    loss: float


def try_heads(text: Path, folder: Path, device: torch.device) -> Iterator[Trial]:
    """Train the model in `folder` for a few steps with each head, too slowly to change it."""
    description = read_description(folder)
    corpus = read_corpus(text, None, description.settings)
    for name, steps in TIMED_STEPS.items():
        loss = "nce" if name == NCE else "softmax"
        settings = dataclasses.replace(description.settings, loss=loss, learning_rate=1e-12)
        network = load_network(folder, dataclasses.replace(description, settings=settings))
        if name == SCREENED:
            network.head = Head.from_linear(network.head)  # type: ignore[arg-type]
        with seeded(settings.seed, device):
            trainer = Trainer(corpus, settings, Job(device), network=network)
            events = list(Monitor(trainer).watch(islice(trainer.epoch(), steps)))
        mean_loss = statistics.fmean(event.loss for event in events[: TIMED_STEPS[FULL]])
        yield Trial(name=name, tokens_per_second=events[-1].tokens_per_second, loss=mean_loss)
