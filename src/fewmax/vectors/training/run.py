"""`train`: check what was asked for, read the text, run the epochs, and save."""

import dataclasses
import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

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
from fewmax.vectors import fasttext, reading, tokenizer_file, writing
from fewmax.vectors.checkpoint import Checkpoint
from fewmax.vectors.corpus import Corpus, Text, files_or_lines, load_corpus
from fewmax.vectors.epochs import Report, Run
from fewmax.vectors.further import Further, adopt_settings
from fewmax.vectors.model import Vectors
from fewmax.vectors.output import Output, check_finished
from fewmax.vectors.results import Start
from fewmax.vectors.settings import Settings
from fewmax.vectors.sharing import Sharing, ngrams_of
from fewmax.vectors.tokenizer_file import Splitting
from fewmax.vectors.training.cpu.trainer import CpuTrainer

if TYPE_CHECKING:
    import torch

    from fewmax.vectors.training.gpu.trainer import GpuTrainer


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
        not_text = [Path(each) for each in (init, user_dict) if isinstance(each, str | os.PathLike)]
        not_text += filter(tokenizer_file.is_ours, list(map(tokenizer_file.beside, not_text)))
        files = output.inputs_among(files, not_text) if output else list_files(files, not_text)
        finished = output.finished_vectors() if output and resume else None
        saved = output.open_checkpoint(resume) if output and not finished else None
        old = init if init is None or isinstance(init, Vectors) else reading.read_mapped(init)
        settings = adopt_settings(settings, old) if old else settings
        settings, entries = _splitting(user_dict, encoding, settings, files, old)
        settings = _as_chosen_before(settings, saved.settings) if saved else settings
        if out is not None:
            if writing.loses_subwords(format, Path(out), bool(settings.ngrams)):
                if not (saved or finished):
                    raise InputError(writing.subwords_advice(Path(out)))
                warnings.warn(writing.subwords_advice(Path(out)), stacklevel=2)
            format = writing.choose_format(format, Path(out), bool(settings.ngrams))
            refuse_inputs([Path(out)], [user_dict] if user_dict else [])
        gpu = None
        if device != "cpu" and not finished:
            from fewmax.vectors.training.gpu.trainer import choose_gpu  # imports torch

            gpu = choose_gpu(device, settings)
        marks = saved.marks if saved else True
        corpus = load_corpus(
            files,
            lines,
            settings,
            encoding,
            threads,
            field,
            marks=marks,
            user_dict=entries,
            old_words=old or (),
        )
        settings = dataclasses.replace(settings, tokenizer=corpus.tokenizer)
        if finished:
            check_finished(finished, corpus, settings, old, entries, out)
            report(_start(corpus, settings, settings.epochs, device, 0, None))
            return finished
        if out is not None:
            _check_writable(Path(out), corpus, old, settings, format)
        settings = dataclasses.replace(settings, subsample=corpus.choose_subsample(settings))

        ngrams = old._subwords.ngrams if old and old._subwords else ngrams_of(settings)
        with doing("setting up the tables"):
            sharing = Sharing.of(corpus.words, ngrams) if ngrams else None
            further = Further(old, corpus, settings, sharing) if old else None
        trainer = _new_trainer(corpus, settings, sharing, threads, gpu)
        state = Checkpoint(
            settings,
            corpus.digest if output else "",
            0,
            corpus.words,
            *trainer.tables(),
            marks=corpus.marks,
            counts=corpus.counts,
            user_dict=entries,
            init_digest=further.digest if further else "",
        )
        if output and saved:
            saved.check_continues(state, output.checkpoint)
        epoch = saved.epoch if saved else 0
        report(_start(corpus, settings, epoch, trainer.device, trainer.threads, further))
        run = Run(trainer, state, corpus.tokens, output, report)
        if saved:
            run.resume(saved)
        else:
            run.begin(further)
        del saved
        state = run.finish()
        del run, trainer
        model = _result(state, corpus, sharing, further)
        if output and format:
            output.save(model, format, threads, state)
    return model


def _splitting(
    file: Source | None, encoding: str, settings: Settings, files: list[Source], old: Vectors | None
) -> tuple[Settings, UserDict]:
    """The settings with any tokenizer of `old`, and the user dictionary."""
    if file is not None:
        if not files:
            raise InputError(
                f"{option('user_dict')} is for files; lists of tokens are split already"
            )
        return settings, read_user_dict(file, encoding)
    stored = old._splitting if old and files else None
    if stored and settings.tokenizer in ("auto", stored.tokenizer):
        return dataclasses.replace(settings, tokenizer=stored.tokenizer), stored.user_dict
    return settings, ()


def _as_chosen_before(settings: Settings, saved: Settings) -> Settings:
    """A resumed run keeps what was chosen for it."""
    if settings.subsample is None:
        settings = dataclasses.replace(settings, subsample=saved.subsample)
    if settings.tokenizer == "auto":
        settings = dataclasses.replace(settings, tokenizer=saved.tokenizer)
    return settings


def _check_writable(
    out: Path, corpus: Corpus, old: Vectors | None, settings: Settings, format: str | None
) -> None:
    writing.check_words(corpus.words)
    if Splitting.of(settings.tokenizer, ()) or (old and old._splitting):
        writing.check_tokenizer_file(out)
    if format == "fasttext":
        count = len(corpus.words) + len(old or ())
        fasttext.check_writable(count, settings.dim, settings.buckets * bool(settings.ngrams))


def _new_trainer(
    corpus: Corpus,
    settings: Settings,
    sharing: Sharing | None,
    threads: int,
    gpu: "torch.device | None",
) -> "CpuTrainer | GpuTrainer":
    rows = 2 * len(corpus.words) + (len(corpus.words) + len(sharing.members) if sharing else 0)
    check_memory(4 * rows * padded(settings.dim), f"lower {either('dim', 'max_vocab')}")
    if not gpu:
        return CpuTrainer(corpus, settings, threads, sharing)
    from fewmax.vectors.training.gpu.trainer import GpuTrainer

    return GpuTrainer(corpus, settings, gpu, sharing)


def _result(
    state: Checkpoint, corpus: Corpus, sharing: Sharing | None, further: Further | None
) -> Vectors:
    """`state` stays as it is, since it may yet become a checkpoint."""
    if sharing:
        start = further.first_rows(state.inputs.shape) if further else None
        inputs = sharing.shrunk(state.inputs[:, : state.settings.dim], corpus.counts, start)
        state = dataclasses.replace(state, inputs=inputs)
        del start
    model = state.vectors(sharing=sharing)
    return further.merge(model) if further else model


def _start(
    corpus: Corpus,
    settings: Settings,
    epoch: int,
    device: str,
    threads: int,
    further: Further | None,
) -> Start:
    old_words, new_words = further.sizes if further else (0, 0)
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
