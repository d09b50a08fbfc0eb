"""`compare`: train one model under several losses and sample counts, on the same budget."""

import dataclasses
import math
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from fewmax import losses as loss_objects
from fewmax._app.activity import doing, tracked
from fewmax._app.devices import resolve_device
from fewmax._errors import InputError, either, option
from fewmax._io.archive import Format
from fewmax._io.files import locked, saving, staging
from fewmax._io.policy import check_replaceable, paths_in, refuse_foreign_files
from fewmax.lm.corpus import Corpus, read_corpus
from fewmax.lm.job import Job
from fewmax.lm.lexicon import Lexicon
from fewmax.lm.networks import Network
from fewmax.lm.reading import Reading
from fewmax.lm.results import Outcome, Progress, Start, lowest_perplexity
from fewmax.lm.scoring.streams import score_stream, summarize
from fewmax.lm.settings import COMPARED_LOSSES, COMPARED_SAMPLES, Settings
from fewmax.lm.training import plots
from fewmax.lm.training.monitor import Diverged, Monitor, validation_diverged
from fewmax.lm.training.plan import check_fits_in_memory, fit_to_corpus
from fewmax.lm.training.trainer import Trainer, seeded
from fewmax.text.reader import Source
from fewmax.text.vocabulary import Ids

Report = Callable[[Start | Progress | Outcome], object]

FORMAT = Format(name="fewmax-lm-comparison", version=1, content="comparison")
RESULTS = "results.json"
FILES = (RESULTS, *plots.PICTURES)
DEFAULT_SECONDS = 60.0
# The fractions of the budget at which perplexity is measured, on a sample of the validation text.
CURVE_POINTS = (0.02, 0.04, 0.07, 0.1, 0.14, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
PASSAGES, PASSAGE_TOKENS = 16, 512
PERCENTILES = (5, 25, 50, 75, 95)
NOT_SHARED = ("loss", "samples", "hard_negatives", "bfloat16", "patience")


def compare(
    text: Source | Iterable[Source],
    out: Source | None = None,
    *,
    valid: Source | None = None,
    settings: Settings | None = None,
    vocab: Source | None = None,
    user_dict: Source | None = None,
    losses: Sequence[str] = COMPARED_LOSSES,
    samples: Sequence[int] = COMPARED_SAMPLES,
    seconds: float | None = None,
    encoding: str = "utf-8",
    field: str | None = None,
    ids: bool = False,
    verbatim: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    report: Report | None = None,
) -> list[Outcome]:
    """Train the same model under each of `losses`, and each sampled one at each of `samples`.

    Each run gets `settings.epochs`, or else `seconds` of training, 60 by default. Negative
    sampling has two outcomes: with log Q added back to its scores, and without.

    Args:
        out: a folder for the figures as JSON and, with matplotlib, three pictures.
        overwrite: replace a comparison in `out`. It stays until the last run has ended.
        report: called with each run's `Start`, its `Progress`, and its `Outcome`.

    The other arguments are those of `train`.
    """
    settings, where = settings or Settings(), resolve_device(device)
    for name in ("hard_negatives", "bfloat16"):
        if getattr(settings, name):
            raise InputError(f"a comparison takes no {option(name, True)}; train with it")
    seconds = _budget(settings, seconds)
    if not losses or not samples:
        raise InputError(f"give at least one loss and one value of {option('samples')}")
    _plan_runs(settings, losses, samples, max(samples))  # a mistake raises before any reading
    folder, report = None if out is None else Path(out), report or (lambda _: None)
    with locked(folder) if folder else nullcontext():
        is_replacing = folder is not None and _holds_comparison(folder, overwrite)
        lexicon, outputs = Lexicon.read(vocab, user_dict, encoding), paths_in(folder, FILES)
        reading = Reading(encoding=encoding, field=field, ids=ids, verbatim=verbatim)
        corpus = read_corpus(text, valid, settings, reading, outputs, lexicon)
        settings = fit_to_corpus(settings, corpus)
        runs = _plan_runs(settings, losses, samples, len(corpus.vocabulary))
        for run in runs:
            check_fits_in_memory(corpus, run, Job(where))
        outcomes: list[Outcome] = []
        for run in tracked(f"{len(runs)} runs", runs):
            new = _run(corpus, run, where, seconds, report)
            outcomes = _with_times_to_softmax([*outcomes, *new])
            if folder and not is_replacing:  # after every run, so that stopping loses only one
                _write(folder, settings, seconds, outcomes)
            for outcome in outcomes[-len(new) :]:
                report(outcome)
        if folder and is_replacing:
            if not any(outcome.validation for outcome in outcomes):
                raise InputError(
                    f"every run diverged, so the comparison in {folder} stays. "
                    f"Use a {option('learning_rate')} below {settings.learning_rate:g}"
                )
            _write(folder, settings, seconds, outcomes)
    return outcomes


def _plan_runs(
    settings: Settings, losses: Sequence[str], samples: Sequence[int], size: int
) -> list[Settings]:
    """The settings of each loss at each k. No k exceeds `size`, the number of words."""
    return [
        dataclasses.replace(run, samples=k)
        for run in (dataclasses.replace(settings, loss=loss) for loss in dict.fromkeys(losses))
        for k in (sorted({min(k, size) for k in samples}) if run.loss != "softmax" else [size])
    ]


def _budget(settings: Settings, seconds: float | None) -> float | None:
    if seconds is None:
        return None if settings.epochs else DEFAULT_SECONDS
    if settings.epochs:
        raise InputError(f"give the budget as either {either('seconds', 'epochs')}, and not both")
    if not 0 < seconds < math.inf:
        raise InputError(f"{option('seconds')} must be above 0; got {seconds!r}")
    return float(seconds)


def _holds_comparison(folder: Path, overwrite: bool) -> bool:
    """Whether `folder` holds one. Raises if its files may not be replaced."""
    if not FORMAT.recognises(folder / RESULTS):
        refuse_foreign_files(folder / name for name in FILES)
        return False
    check_replaceable(folder / RESULTS, overwrite)
    return True


def _run(
    corpus: Corpus, settings: Settings, device: torch.device, seconds: float | None, report: Report
) -> list[Outcome]:
    with doing("warming up"), seeded(settings.seed, device):  # a step compiles the kernels
        next(Trainer(corpus, settings, Job(device)).epoch())[0].item()
    curves: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
    with seeded(settings.seed, device):
        trainer = Trainer(corpus, settings, Job(device))
        network, monitor = trainer.network, Monitor(trainer, is_warm=True)
        if seconds is not None:
            trainer.fraction_done = lambda: monitor.seconds / seconds
        report(start := trainer.describe())
        passages, points, has_diverged = _passages(corpus.valid), 0, False
        try:
            for progress in monitor.watch(trainer.run()):
                report(progress)
                if (due := bisect(CURVE_POINTS, progress.done)) > points:
                    points = due
                    for corrected in _each_correction(network):
                        parts = (part for ids in passages for part in score_stream(network, ids))
                        curves[corrected].append((monitor.seconds, summarize(parts, -1).perplexity))
        except Diverged:
            has_diverged = True

    outcomes = []
    for corrected in _each_correction(network):
        validation, percentiles = None, ()
        if not has_diverged:
            scored = list(score_stream(network, corpus.valid))
            validation = summarize(scored, corpus.vocabulary.unknown_id)
            has_diverged = corrected and validation_diverged(validation, start)
            if math.isfinite(validation.perplexity) and not has_diverged:
                log_z = torch.cat([part.log_z for part in scored]).numpy()
                percentiles = tuple(np.percentile(log_z, PERCENTILES).tolist())
        outcomes.append(
            Outcome(
                loss=settings.loss,
                samples=None if settings.loss == "softmax" else settings.samples,
                corrected=corrected,
                seconds=monitor.seconds,
                tokens_per_second=monitor.speed(),
                validation=validation if percentiles else None,
                log_z_percentiles=percentiles,
                curve=tuple(point for point in curves[corrected] if math.isfinite(point[1])),
            )
        )
    return outcomes


def _passages(ids: Ids) -> list[Ids]:
    if len(ids) <= PASSAGES * PASSAGE_TOKENS:
        return [ids]
    return [part[:PASSAGE_TOKENS] for part in np.array_split(ids, PASSAGES)]


def _each_correction(network: Network) -> Iterator[bool]:
    """Yields True, and for negative sampling then False while the head leaves out log Q."""
    head, loss = network.eval().head, network.head.loss
    yield True
    if loss.omits_log_q:
        head.loss = loss_objects.Softmax()
        yield False
        head.loss = loss


def _with_times_to_softmax(outcomes: list[Outcome]) -> list[Outcome]:
    full = next((run for run in outcomes if run.loss == "softmax" and run.validation), None)
    if full is None or not full.curve:
        return outcomes
    goal = lowest_perplexity(full)
    times = (next((when for when, value in run.curve if value <= goal), None) for run in outcomes)
    return [
        dataclasses.replace(run, seconds_to_softmax=when)
        for run, when in zip(outcomes, times, strict=True)
    ]


def _write(
    folder: Path, settings: Settings, seconds: float | None, outcomes: list[Outcome]
) -> None:
    shared = dataclasses.asdict(settings) | ({} if seconds is None else {"epochs": None})
    document = {
        "settings": {name: shared[name] for name in shared if name not in NOT_SHARED},
        "seconds": seconds,
        "outcomes": [dataclasses.asdict(outcome) for outcome in outcomes],
    }
    with saving(f"the comparison in {folder}"):
        with staging(folder) as place:
            FORMAT.write_json(place / RESULTS, document)
            if plots.can_draw():
                plots.draw(outcomes, place)
        for name in () if plots.can_draw() else plots.PICTURES:  # they show the last comparison
            (folder / name).unlink(missing_ok=True)
