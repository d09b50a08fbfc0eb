"""`train`: check what was asked for, read the text, run the epochs, and save."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from fewmax._app.activity import doing
from fewmax._app.settings import check_count
from fewmax._app.system import check_memory, usable_cores
from fewmax._errors import InputError, either, option
from fewmax._io.files import locked_file
from fewmax._io.policy import check_can_resume, refuse_inputs
from fewmax._kernels.cpu.aligned import padded
from fewmax.text.reader import Source
from fewmax.text.sources import list_files
from fewmax.text.user_dict import UserDict, read_user_dict
from fewmax.vectors.formats import fasttext, loading, saving, tokenizer_file
from fewmax.vectors.formats.checkpoint import Checkpoint
from fewmax.vectors.model import Vectors, wrap
from fewmax.vectors.results import Start
from fewmax.vectors.settings import Settings
from fewmax.vectors.store import Splitting, Store
from fewmax.vectors.subwords.sharing import Sharing, ngrams_of
from fewmax.vectors.training.corpus import Corpus, Text, files_or_lines, load_corpus
from fewmax.vectors.training.cpu.trainer import CpuTrainer
from fewmax.vectors.training.epochs import EpochLoop, Report, Trainer
from fewmax.vectors.training.output import Output
from fewmax.vectors.training.warm_start import WarmStart, adopt_settings

if TYPE_CHECKING:
    import torch


def train(
    text: Text,
    out: Source | None = None,
    *,
    settings: Settings | None = None,
    format: str | None = None,
    init: Source | Vectors | None = None,
    user_dict: Source | None = None,
    threads: int | None = None,
    encoding: str = "utf-8",
    field: str | None = None,
    device: str = "cpu",
    resume: bool = False,
    overwrite: bool = False,
    report: Report | None = None,
) -> Vectors:
    """Train word vectors by skip-gram or CBOW.

    Args:
        text: files or folders, or any iterable of lists of tokens. It is read once. A token
            is a string or a whole number, and no window crosses the end of a line or list.
        out: where to save the vectors, as `save` does. A checkpoint is kept beside it until then.
        settings: the model and its training.
        format: "word2vec" or "fasttext", as for `save`.
        init: a model or its file, to train on from. The result has all its words, and then the
            new ones. Its `dim`, and any `ngrams` and `buckets`, hold for the run, and its
            tokenizer is the default.
        user_dict: a file of words for the jieba tokenizer. By default, that of `init`.
        threads: all cores by default. With one, the same seed gives the same bytes.
        encoding: that of the files.
        field: read JSON Lines or a JSON array, and take the text from this field.
        device: "cpu", or a GPU such as "cuda". "auto" takes a GPU if there is one.
        resume: go on from the checkpoint of `out`, or from the start if there is none. If the
            run has finished, its vectors are read and returned.
        overwrite: replace a file at `out`, and without `resume` its checkpoint too.
        report: called with a `Start`, then with each `Progress` and `Epoch`.

    Raises:
        InputError: the text or a setting cannot be used, or training diverged.
    """
    settings, threads = settings or Settings(), usable_cores() if threads is None else threads
    check_count("threads", threads)
    threads, (files, lines) = int(threads), files_or_lines(text)
    check_can_resume(resume, out)
    if format is not None and out is None:
        raise InputError(f"{option('format')} needs {option('out')}")
    report = report or (lambda event: None)
    with nullcontext() if out is None else locked_file(Path(out)):
        output = None if out is None else Output(Path(out), overwrite)
        not_text = _not_text(init, user_dict, out)
        files = output.inputs_among(files, not_text) if output else list_files(files, not_text)
        saved = output.earlier_run(resume) if output else None
        old = None
        if init is not None:
            old = init.store if isinstance(init, Vectors) else loading.read(init)
        settings = adopt_settings(settings, old) if old else settings
        settings, entries = _choose_splitting(user_dict, encoding, settings, files, old)
        if isinstance(saved, Checkpoint):
            settings = _keep_earlier_choices(settings, saved.settings)
        if output:
            format = saving.choose_format(format, output.path, bool(settings.ngrams), not saved)
            refuse_inputs([output.path], [user_dict] if user_dict else [])
        gpu = None
        if device != "cpu" and not isinstance(saved, Store):
            from fewmax.vectors.training.gpu.device import choose_gpu  # imports torch

            gpu = choose_gpu(device, settings)

        corpus = load_corpus(
            files,
            lines,
            settings,
            encoding,
            field=field,
            marks=saved.marks if isinstance(saved, Checkpoint) else True,
            user_dict=entries,
            old=old,
        )
        settings = replace(settings, tokenizer=corpus.tokenizer)
        if isinstance(saved, Store):
            cast(Output, output).check_finished(saved, corpus.words, settings, old, entries)
            report(_start(corpus, settings, settings.epochs, device, 0, None))
            return wrap(saved)
        if output:
            _check_writable(output.path, corpus, old, settings, format)
        settings = replace(settings, subsample=corpus.choose_subsample(settings))

        ngrams = old.subwords.ngrams if old and old.subwords else ngrams_of(settings)
        with doing("setting up the tables"):
            sharing = Sharing.of(corpus.words, ngrams) if ngrams else None
            warm_start = WarmStart(old, corpus, settings, sharing) if old else None
        trainer = _new_trainer(corpus, settings, sharing, threads, gpu)
        inputs, outputs = trainer.tables()
        state = Checkpoint(
            settings=settings,
            text_digest=corpus.digest if output else "",
            epoch=saved.epoch if saved else 0,
            words=corpus.words,
            inputs=inputs,
            outputs=outputs,
            counts=corpus.counts,
            marks=corpus.marks,
            user_dict=entries,
            init_digest=warm_start.digest if warm_start else "",
        )
        if output and saved:
            output.check_unfinished(saved, state)
        report(_start(corpus, settings, state.epoch, trainer.device, trainer.threads, warm_start))
        loop = EpochLoop(trainer, state, corpus.tokens, output, report)
        if saved:
            loop.restore(saved)
        else:
            loop.initialise(warm_start)
        del saved  # here and below, to keep the peak of memory low
        state = loop.run()
        del loop, trainer
        store = _result(state, sharing, warm_start)
        if output and format:
            output.save(store, format, threads, state)
    return wrap(store)


def _not_text(init: object, user_dict: Source | None, out: Source | None) -> list[Path]:
    """The run's other files, which may lie in the text's folder."""
    paths = [Path(file) for file in (init, user_dict) if isinstance(file, str | os.PathLike)]
    beside = [tokenizer_file.beside(file) for file in (*paths, out) if file]
    return [*paths, *filter(tokenizer_file.FORMAT.recognises, beside)]


def _choose_splitting(
    file: Source | None, encoding: str, settings: Settings, files: list[Source], old: Store | None
) -> tuple[Settings, UserDict]:
    """The settings, and the user dictionary in `file`. By default, text is split as for `old`."""
    if file is not None and not files:
        raise InputError(f"{option('user_dict')} is for files; lists of tokens are split already")
    if file is not None:
        return settings, read_user_dict(file, encoding)
    stored = old.splitting if old and files else Splitting()
    if not stored.is_default and settings.tokenizer in ("auto", stored.tokenizer):
        return replace(settings, tokenizer=stored.tokenizer), stored.user_dict
    return settings, ()


def _keep_earlier_choices(settings: Settings, saved: Settings) -> Settings:
    """A resumed run keeps the settings that were chosen automatically when it began."""
    if settings.subsample is None:
        settings = replace(settings, subsample=saved.subsample)
    if settings.tokenizer == "auto":
        settings = replace(settings, tokenizer=saved.tokenizer)
    return settings


def _check_writable(
    out: Path, corpus: Corpus, old: Store | None, settings: Settings, format: str | None
) -> None:
    """Refuse before training what could not be saved after it."""
    saving.check_words(corpus.words)
    splitting = Splitting(tokenizer=settings.tokenizer)
    if not splitting.is_default or (old and not old.splitting.is_default):
        tokenizer_file.check_replaceable(out)
    if format == "fasttext":
        count = len(corpus.words) + (len(old.words) if old else 0)
        fasttext.check_writable(count, settings.dim, settings.buckets * bool(settings.ngrams))


def _new_trainer(
    corpus: Corpus,
    settings: Settings,
    sharing: Sharing | None,
    threads: int,
    gpu: "torch.device | None",
) -> Trainer:
    rows = 2 * len(corpus.words) + (len(corpus.words) + len(sharing.members) if sharing else 0)
    check_memory(4 * rows * padded(settings.dim), f"lower {either('dim', 'max_vocab')}")
    if not gpu:
        return CpuTrainer(corpus, settings, threads, sharing)
    from fewmax.vectors.training.gpu.trainer import GpuTrainer

    return GpuTrainer(corpus, settings, gpu, threads, sharing)


def _result(state: Checkpoint, sharing: Sharing | None, warm_start: WarmStart | None) -> Store:
    """The tables of `state` stay as they are, since it may yet become a checkpoint."""
    if sharing:
        start = warm_start.first_rows(state.inputs.shape) if warm_start else None
        inputs = sharing.shrunk(state.inputs[:, : state.settings.dim], state.counts, start)
        state = replace(state, inputs=inputs)
        del start
    store = state.to_store(sharing=sharing)
    return warm_start.merge(store) if warm_start else store


def _start(
    corpus: Corpus,
    settings: Settings,
    epoch: int,
    device: str,
    threads: int,
    warm_start: WarmStart | None,
) -> Start:
    old_words, new_words = warm_start.sizes if warm_start else (0, 0)
    return Start(
        settings=settings,
        vocabulary_size=len(corpus.words),
        train_tokens=corpus.tokens,
        rare_words=corpus.rare_words,
        rare_tokens=corpus.tokens - int(corpus.counts.sum()),
        epoch=epoch,
        device=device,
        threads=threads,
        old_words=old_words,
        new_words=new_words,
    )
