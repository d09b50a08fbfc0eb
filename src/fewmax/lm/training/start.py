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
    folder, earlier = None if out is None else Path(out), None if init is None else Path(init)
    reading = Reading(encoding=encoding, field=field, ids=ids, verbatim=verbatim)
    if not 0 <= checkpoint_minutes <= math.inf:
        raise InputError(
            f"{option('checkpoint_minutes')} must be 0 or more; got {checkpoint_minutes!r}"
        )
    policy.check_can_resume(resume, out)
    if earlier and folder and earlier.resolve() in (folder.resolve(), folder.resolve() / NEXT):
        raise InputError(f"{option('init')} is left alone, so choose another {option('out')}")
    with ExitStack() as stack:
        if distributed:
            from fewmax.lm.training.torchrun import join_job
        job = stack.enter_context(join_job(device)) if distributed else Job(resolve_device(device))

        def prepare() -> _Plan:
            runs, given = {}, settings or Settings()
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
            plan = _plan(corpus, given, folder, runs, job.size)
            check_fits_in_memory(corpus, plan.settings, job)
            return plan

        plan = job.once(prepare)
        with seeded(plan.settings.seed, job.device):
            trainer, best_weights = Trainer(plan.corpus, plan.settings, job), None
            if plan.place and plan.is_resumed:
                best_weights = _restore(trainer, plan.record, plan.place)
            elif earlier:
                inherit = partial(adaptation.inherited_weights, earlier, plan.corpus.vocabulary)
                adaptation.start_from(trainer.network, job.once(inherit))
            Run(
                trainer=trainer,
                record=plan.record,
                best_weights=best_weights,
                folder=folder,
                first_folder=plan.place,
                checkpoint_seconds=60 * checkpoint_minutes,
                report=report if report and job.is_first else lambda _: None,
            ).finish()
    return LanguageModel(trainer.network, plan.corpus.vocabulary, plan.settings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan:
    """A run to start or resume. `place` is the folder of its saves, until its first validation."""

    corpus: Corpus
    settings: Settings
    record: Record
    place: Path | None
    is_resumed: bool = False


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


def _plan(
    corpus: Corpus, given: Settings, folder: Path | None, runs: dict[Path, Description], ranks: int
) -> _Plan:
    """The first of `runs` that has this text and these settings, or without any, a new run."""
    training_text, refusals = fingerprint(corpus.train, corpus.vocabulary), []
    new = Record(training_text=training_text, validation_text=fingerprint(corpus.valid))
    for place, saved in runs.items():
        assert saved.record is not None
        # The default batch size depends on the number of ranks, which may have changed.
        kept = dataclasses.replace(given, batch_size=given.batch_size or saved.settings.batch_size)
        settings = fit_to_corpus(kept, corpus, ranks)
        if not (changes := _changes(saved, given, settings, new)):
            return _Plan(
                corpus=corpus, settings=settings, record=saved.record, place=place, is_resumed=True
            )
        refusals.append(policy.other_run(place, changes))
    if refusals:
        raise refusals[0]
    if folder:
        model_files.check_subwords_replaceable(folder, corpus.vocabulary)
        folder = folder / NEXT if model_files.holds_model(folder) else folder
    settings = fit_to_corpus(given, corpus, ranks)
    return _Plan(corpus=corpus, settings=settings, record=new, place=folder)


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
    tables = {key: row for key, row in trainer.network.arrays().items() if ".class_log_" in key}
    weights, name = once(lambda: model_files.read_tensors(folder, WEIGHTS)) | tables, WEIGHTS
    try:
        trainer.network.load_arrays(weights)
        if record.finished:
            once(lambda: (folder / CHECKPOINT).unlink(missing_ok=True))
            trainer.step = record.step
        else:
            name, tables = CHECKPOINT, {f"network.{key}": row for key, row in tables.items()}
            trainer.restore(once(lambda: model_files.read_tensors(folder, CHECKPOINT)) | tables)
    except ModelMismatch:
        raise model_files.mismatch(folder, name) from None
    into_epoch = trainer.step - record.epoch * trainer.steps_in_an_epoch
    if trainer.step != record.step or not 0 <= into_epoch <= trainer.steps_in_an_epoch:
        raise model_files.mismatch(folder, name)
    return weights if record.best else None
