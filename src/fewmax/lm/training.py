"""From text files to the best model by validation."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import torch

from fewmax._devices import naming_full_memory, resolve_device
from fewmax._errors import InputError
from fewmax.lm import storage
from fewmax.lm.inference import evaluate_stream, perplexity
from fewmax.lm.model import LanguageModel
from fewmax.lm.network import check_fits_in_memory
from fewmax.lm.results import Epoch, Progress, Start
from fewmax.lm.settings import Settings
from fewmax.lm.trainer import Trainer, fit_to_corpus
from fewmax.text.corpus import Corpus, load_corpus
from fewmax.text.reader import Source

Report = Callable[[Start | Progress | Epoch], object]

# Even a badly overfitted model is not this much worse than both uniform and unigram guesses.
DIVERGED_PERPLEXITY_RATIO = 100
STEPS_BETWEEN_DEVICE_READS = 16


def train(
    files: Source | Iterable[Source],
    out: Source | None = None,
    *,
    valid: Source | None = None,
    settings: Settings | None = None,
    encoding: str = "utf-8",
    device: str = "auto",
    overwrite: bool = False,
    report: Report | None = None,
) -> LanguageModel:
    """Train an LSTM language model, and return it as it was after its best epoch.

    Args:
        files: the training text, a sentence or paragraph to a line.
        out: the model folder, saved whenever an epoch is the best so far.
        valid: validation text. Without it, 5% of `files` is held out, up to 100,000 tokens.
        settings: the model and its training. The defaults need no tuning.
        encoding: that of the text files.
        device: "auto" takes a GPU if there is one.
        overwrite: replace a model that is already in `out`.
        report: called with a `Start`, then with each `Progress` and `Epoch`.

    Raises:
        InputError: a file or setting cannot be used, or training diverged.
    """
    sources = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not sources:
        raise InputError("no training files were given")
    settings, where = settings or Settings(), resolve_device(device)
    folder = None if out is None else Path(out)
    if folder is not None:
        storage.check_writable(folder, overwrite)
    corpus = load_corpus(
        sources,
        valid,
        tokenizer_name=settings.tokenizer,
        min_count=settings.min_count,
        encoding=encoding,
    )
    report = report or (lambda event: None)
    settings = fit_to_corpus(settings, corpus)
    check_fits_in_memory(len(corpus.vocabulary), settings)
    with (
        torch.random.fork_rng(devices=[where] if where.type == "cuda" else []),
        naming_full_memory("lower --dim, --batch-size or --samples"),
    ):
        torch.manual_seed(settings.seed)
        trainer = Trainer(corpus, settings, where)
        start = Start(
            settings=settings,
            vocabulary_size=len(corpus.vocabulary),
            train_tokens=len(corpus.train),
            valid_tokens=len(corpus.valid),
            valid_unknown=int((corpus.valid == corpus.vocabulary.unknown_id).sum()),
            unigram_perplexity=_unigram_perplexity(trainer, corpus),
            steps=trainer.steps,
            device=str(where),
        )
        report(start)
        _run_epochs(trainer, corpus, start, folder, report)
    return LanguageModel(trainer.network, corpus.vocabulary, settings)


def _run_epochs(
    trainer: Trainer, corpus: Corpus, start: Start, folder: Path | None, report: Report
) -> None:
    """Train to the end, and leave the network with the weights of its best epoch."""
    network, vocabulary, clock = trainer.network, corpus.vocabulary, _Clock(trainer)
    settings, best = start.settings, math.inf
    limit = DIVERGED_PERPLEXITY_RATIO * max(len(vocabulary), start.unigram_perplexity)
    best_weights: dict[str, torch.Tensor] = {}
    steps_between_reads = 1 if network.device.type == "cpu" else STEPS_BETWEEN_DEVICE_READS

    def diverged(symptom: str) -> InputError:
        kept = f" The best model so far is still in {folder}." if folder and best_weights else ""
        return InputError(
            f"training diverged at step {clock.step}: {symptom}. "
            f"Use a --learning-rate below {settings.learning_rate:g}.{kept}"
        )

    for epoch in range(1, trainer.epochs + 1):
        for loss, tokens in _read_losses(trainer.epoch(), steps_between_reads):
            if not math.isfinite(loss):
                raise diverged(f"the loss is {loss}")
            clock.count_step(tokens)
            report(Progress(epoch, clock.step, loss, clock.speed(), clock.seconds_left(epoch)))
        validation = evaluate_stream(network.eval(), corpus.valid, vocabulary.unknown_id)
        if not validation.perplexity < limit:
            raise diverged(f"the validation perplexity is {validation.perplexity:.3g}")
        if is_best := validation.perplexity < best:
            best = validation.perplexity
            network.log_z_mean.fill_(validation.log_z_mean)
            best_weights = network.snapshot()
            if folder is not None:
                storage.write(folder, best_weights, vocabulary, settings)
        report(Epoch(epoch, validation, clock.speed(), is_best))
        clock.end_epoch()
    network.load_state_dict(best_weights)


def _read_losses(
    steps: Iterator[tuple[torch.Tensor, int]], together: int
) -> Iterator[tuple[float, int]]:
    """Reading a loss waits for its device. The first is read alone, so that it is timed alone."""
    size = 1
    while run := list(islice(steps, size)):
        losses, tokens = zip(*run, strict=True)
        yield from zip(torch.stack(losses).tolist(), tokens, strict=True)
        size = together


def _unigram_perplexity(trainer: Trainer, corpus: Corpus) -> float:
    assert trainer.network.head.sampler is not None
    log_prior = trainer.network.head.sampler.log_prior().cpu().numpy()
    return perplexity(-float(log_prior[corpus.valid].mean(dtype=float)))


class _Clock:
    """Times steps apart from validation. The first step compiles kernels, so it is left out."""

    def __init__(self, trainer: Trainer) -> None:
        self.step = 0
        self._steps, self._epochs = trainer.steps, trainer.epochs
        self._tokens, self._seconds, self._validation_seconds = 0, 0.0, 0.0
        self._last = time.perf_counter()

    def count_step(self, tokens: int) -> None:
        self.step += 1
        if self.step == 2:
            self._tokens, self._seconds = 0, 0.0
        self._tokens += tokens
        self._seconds += self._lap()

    def end_epoch(self) -> None:
        self._validation_seconds = self._lap()

    def speed(self) -> float:
        return self._tokens / self._seconds

    def seconds_left(self, epoch: int) -> float:
        training = (self._steps - self.step) * self._seconds / max(1, self.step - 1)
        return training + (self._epochs - epoch + 1) * self._validation_seconds

    def _lap(self) -> float:
        previous, self._last = self._last, time.perf_counter()
        return self._last - previous
