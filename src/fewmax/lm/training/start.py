"""`train`: read the text, then start a run or resume one."""

import dataclasses
import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from fewmax._app.arrays import Arrays
from fewmax._app.devices import resolve_device
from fewmax._errors import InputError, option
from fewmax._io import policy
from fewmax._io.files import committed, locked
from fewmax.lm.corpus import Corpus, fingerprint, read_corpus
from fewmax.lm.job import Job
from fewmax.lm.lexicon import Lexicon
from fewmax.lm.model import LanguageModel
from fewmax.lm.networks.base import ModelMismatch
from fewmax.lm.reading import Reading
from fewmax.lm.settings import Settings
from fewmax.lm.storage import folder as model_files
from fewmax.lm.storage import metrics
from fewmax.lm.storage.folder import CHECKPOINT, NEXT, WEIGHTS, Description, Record
from fewmax.lm.training import adaptation
from fewmax.lm.training.plan import check_fits_in_memory, fit_to_corpus
from fewmax.lm.training.run import Report, Run
from fewmax.lm.training.trainer import Trainer, seeded
from fewmax.text.reader import Source


def train(
    text: Source | Iterable[Source],
    out: Source | None = None,
    *,
    valid: Source | None = None,
    settings: Settings | None = None,
    init: Source | None = None,
    vocab: Source | None = None,
    user_dict: Source | None = None,
    encoding: str = "utf-8",
    field: str | None = None,
    ids: bool = False,
    verbatim: bool = False,
    device: str = "auto",
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_minutes: float = 10.0,
    report: Report | None = None,
    distributed: bool = False,
) -> LanguageModel:
    """Train a language model, and return it as it was after its best epoch.

    With `out`, Ctrl-C and SIGTERM take effect once the step has ended and a checkpoint is saved.

    Args:
        text: the training text, a sentence or paragraph to a line: files, folders, or "-".
        out: the model folder. It gets the best model so far, a checkpoint, and the metrics.
        valid: validation text. Without it, 5% of `text` is held out, up to 100,000 tokens.
            Copies of it in `text` are left out.
        settings: the model and its training. The defaults need no tuning.
        init: the folder of a model to train on from, which is left alone. It gives the network,
            the tokenizer and its words, and the new words of `text` are added.
        vocab: a file with the model's words: Kaldi's `words.txt`, or one on each line.
        user_dict: a file of words for the jieba tokenizer.
        encoding: that of the text files.
        field: read JSON Lines or a JSON array, and take the text from this field.
        ids: each line of the text files starts with an id, as in Kaldi's `text`.
        verbatim: read the files as they are. They are neither respelled, nor checked for ids,
            unknown words or copies of the validation text.
        device: "auto" takes a GPU if there is one.
        resume: go on from the checkpoint in `out`, or from the start if nothing is there yet.
        overwrite: replace a model that is already in `out`, unless it is resumed. It stays until
            the first epoch of the new one has been validated.
        checkpoint_minutes: the time between checkpoints, beside the one after each epoch.
        report: called with a `Start`, then with each `Progress` and `Epoch`.
        distributed: share the run with the other processes of `torchrun`, which all make this
            call. Only the first reads the text, reports and saves.

    Raises:
        InputError: a file or setting cannot be used, or training diverged.
    """
    folder, reading = None if out is None else Path(out), Reading(encoding, field, ids, verbatim)
    if not 0 <= checkpoint_minutes <= math.inf:
        raise InputError(
            f"{option('checkpoint_minutes')} must be 0 or more; got {checkpoint_minutes!r}"
        )
    policy.check_can_resume(resume, out)
    earlier = None if init is None else Path(init)
    if earlier and folder and earlier.resolve() in (folder.resolve(), folder.resolve() / NEXT):
        raise InputError(f"{option('init')} is left alone, so choose another {option('out')}")
    with ExitStack() as stack:
        if distributed:
            from fewmax.lm.training.torchrun import join_job
        job = stack.enter_context(join_job(device)) if distributed else Job(resolve_device(device))
        chosen = settings or Settings()

        def prepare() -> tuple[Corpus, Settings, Record, Path | None, bool]:
            runs, place, given = {}, folder, chosen
            if folder:
                stack.enter_context(locked(folder))
                runs = _open_folder(folder, resume, overwrite)
            outputs = policy.paths_in(folder, model_files.EVERY_FILE)
            policy.refuse_inputs(outputs, filter(None, (vocab, user_dict)))
            lexicon = Lexicon.read(vocab, user_dict, encoding)
            if earlier:
                given = adaptation.inherit_settings(earlier, given)
                lexicon = adaptation.inherit_lexicon(earlier, lexicon)
            else:
                lexicon = _as_saved(lexicon, list(runs.values()), given)
            resumed = [saved.record.training_text for saved in runs.values() if saved.record]
            corpus = read_corpus(text, valid, given, reading, outputs, lexicon, resumed=resumed)
            record = Record(fingerprint(corpus.train, corpus.vocabulary), fingerprint(corpus.valid))
            if runs:
                fitted, record, place = _choose_run(runs, given, corpus, record, job.size)
            else:
                fitted = fit_to_corpus(given, corpus, job.size)
                if folder:
                    model_files.check_subwords_replaceable(folder, corpus.vocabulary)
                    place = folder / NEXT if model_files.holds_model(folder) else folder
            check_fits_in_memory(corpus, fitted, job)
            return corpus, fitted, record, place, bool(runs)

        corpus, settings, record, place, is_resumed = job.once(prepare)
        report = report if report and job.is_first else lambda event: None
        with seeded(settings.seed, job.device):
            trainer = Trainer(corpus, settings, job)
            if earlier and not is_resumed:
                inherit = partial(adaptation.inherited_weights, earlier, corpus.vocabulary)
                adaptation.start_from(trainer.network, job.once(inherit))
            best = _restore(trainer, record, place) if place and is_resumed else None
            start = trainer.describe(record)
            report(start)
            seconds = 60 * checkpoint_minutes
            Run(trainer, start, record, best, folder, place, seconds, report).finish()
    return LanguageModel(trainer.network, corpus.vocabulary, settings)


def _open_folder(folder: Path, resume: bool, overwrite: bool) -> dict[Path, Description]:
    """The resumable runs, in order of preference. Raises if `out` may not be replaced."""
    if not metrics.is_own_log(folder):
        policy.refuse_foreign_files([folder / model_files.METRICS])
    if committed(folder, CHECKPOINT).exists() and committed(folder, model_files.SETTINGS).exists():
        policy.check_unfinished(folder, resume=resume, overwrite=overwrite)
    model_files.check_replaceable(folder, overwrite or resume)
    runs = {}
    for place in filter(model_files.holds_model, (folder / NEXT, folder) if resume else ()):
        saved = model_files.read_description(place)
        if saved.record and (saved.record.finished or committed(place, CHECKPOINT).exists()):
            runs[place] = saved
    if resume and not (runs or overwrite) and model_files.holds_model(folder):
        raise InputError(
            f"cannot resume: the model in {folder} has no checkpoint. "
            f"Choose another {option('out')}, or start afresh with {option('overwrite', True)}"
        )
    # If both are unfinished, `overwrite` may have been typed in place of `resume`.
    prefers_older = not overwrite and committed(folder, CHECKPOINT).exists()
    return dict(reversed(runs.items())) if prefers_older else runs


def _as_saved(lexicon: Lexicon, runs: list[Description], given: Settings) -> Lexicon:
    """A resumed run splits its text as it did, whatever its tokenizer's library would learn now."""
    stored = {
        saved.vocabulary.subwords
        for saved in runs
        if (saved.settings.tokenizer, saved.settings.max_vocab)
        == (given.tokenizer, given.max_vocab)
    }
    return dataclasses.replace(
        lexicon,
        marks=all(saved.vocabulary.marks for saved in runs[:1]),
        tokenizer=stored.pop() if len(stored) == 1 else None,
    )


def _choose_run(
    runs: dict[Path, Description], given: Settings, corpus: Corpus, new: Record, ranks: int
) -> tuple[Settings, Record, Path]:
    """The first run that has this text and these settings."""
    refusals = []
    for place, saved in runs.items():
        assert saved.record is not None
        # The default depends on the number of ranks.
        kept = dataclasses.replace(given, batch_size=given.batch_size or saved.settings.batch_size)
        fitted = fit_to_corpus(kept, corpus, ranks)
        if not (changes := _changes(saved, given, fitted, new)):
            return fitted, saved.record, place
        refusals.append(policy.other_run(place, changes))
    raise refusals[0]


def _changes(saved: Description, given: Settings, settings: Settings, new: Record) -> list[str]:
    assert saved.record is not None
    old, changed = saved.record, policy.changed_settings(saved.settings, settings)
    changes = list(changed.values())
    # These settings change the ids, so if the user changed one, the text is not blamed too.
    is_chosen = {
        "max_vocab": True,
        "tokenizer": given.tokenizer != "auto",
        "min_count": given.min_count is not None,
    }
    if not any(map(is_chosen.get, changed)):
        texts = {
            "training": (old.training_text, new.training_text),
            "validation": (old.validation_text, new.validation_text),
        }
        other = [f"another {kind} text ({a}, not {b})" for kind, (a, b) in texts.items() if a != b]
        changes = other[:1] + changes
    return changes


def _restore(trainer: Trainer, record: Record, folder: Path) -> Arrays | None:
    """Restore the trainer from the checkpoint, and return the best weights so far."""
    once = trainer.job.once
    # The noise distribution is rebuilt from the vocabulary, and never taken from a file.
    tables = {key: each for key, each in trainer.network.arrays().items() if ".class_log_" in key}
    weights, name = once(lambda: model_files.read_tensors(folder, WEIGHTS)) | tables, WEIGHTS
    try:
        trainer.network.load_arrays(weights)
        if record.finished:
            once(lambda: (folder / CHECKPOINT).unlink(missing_ok=True))
            trainer.step = record.step
        else:
            name, tables = CHECKPOINT, {f"network.{key}": each for key, each in tables.items()}
            trainer.restore(once(lambda: model_files.read_tensors(folder, CHECKPOINT)) | tables)
    except ModelMismatch:
        raise model_files.mismatch(folder, name) from None
    into_epoch = trainer.step - record.epoch * trainer.steps_in_an_epoch
    if trainer.step != record.step or not 0 <= into_epoch <= trainer.steps_in_an_epoch:
        raise model_files.mismatch(folder, name)
    return weights if record.best else None
