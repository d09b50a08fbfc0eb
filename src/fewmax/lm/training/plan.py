"""Choose a run's batch size and epochs, and check that it fits in memory."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from fewmax._app.system import check_memory
from fewmax._errors import InputError, either, option
from fewmax.lm.corpus import Corpus
from fewmax.lm.job import Job
from fewmax.lm.settings import Settings, context_size, parameter_count

# A small text gets narrower batches and more epochs, or it would see too few steps to learn.
MIN_BATCH_SIZE, MAX_BATCH_SIZE, STEPS_IN_AN_EPOCH = 4, 64, 200
MIN_EPOCHS, MAX_EPOCHS, STEPS_IN_A_RUN = 4, 60, 1200
MIN_ADAPTING_EPOCHS, STEPS_IN_AN_ADAPTATION = 1, 120
MIN_PATIENCE = 3


def fit_to_corpus(settings: Settings, corpus: Corpus, ranks: int = 1) -> Settings:
    """`settings` with every default filled in. Explicit `epochs` turn early stopping off."""
    tokens = len(corpus.train)
    streams = tokens // (settings.sequence_length * STEPS_IN_AN_EPOCH)
    streams = max(MIN_BATCH_SIZE, min(streams, MAX_BATCH_SIZE))
    batch_size = min(settings.batch_size or max(streams, ranks), tokens)
    if batch_size < ranks:
        raise InputError(
            f"{ranks} ranks cannot share {batch_size} streams; "
            f"raise {option('batch_size')}, or use fewer"
        )
    steps = -(-(tokens // batch_size) // settings.sequence_length)
    min_epochs, wanted_steps = MIN_EPOCHS, STEPS_IN_A_RUN
    if corpus.adapts:
        min_epochs, wanted_steps = MIN_ADAPTING_EPOCHS, STEPS_IN_AN_ADAPTATION
    epochs = settings.epochs or max(min_epochs, min(math.ceil(wanted_steps / steps), MAX_EPOCHS))
    patience = 0 if settings.epochs else max(MIN_PATIENCE, epochs // 5)
    return dataclasses.replace(
        settings,
        context=context_size(settings) or None,
        batch_size=batch_size,
        epochs=epochs,
        patience=patience if settings.patience is None else settings.patience,
        min_count=corpus.min_count,
        tokenizer=corpus.tokenizer.name,
    )


def window_bounds(length: int, window: int) -> NDArray[np.int64]:
    """Every fourth window is a token longer, or lines of one length might never start a window."""
    window = min(window, length)
    steps = np.arange(math.ceil(length / window))
    starts = steps * window + steps // 4
    return np.append(starts[starts < length], length)


def check_fits_in_memory(corpus: Corpus, settings: Settings, job: Job) -> None:
    """Refuse at once a model, or a step, that exceeds the machine's memory."""
    assert settings.batch_size is not None
    size = len(corpus.vocabulary)
    parameters = parameter_count(settings, size)
    # The weights and the best epoch's, and on a CPU Adam's state too.
    model_bytes = job.on_this_machine * (16 if job.device.type == "cpu" else 8) * parameters
    smaller = either("dim", "layers", "max_vocab")
    check_memory(model_bytes, f"lower {smaller}, or pass {option('tied', True)}")
    if job.device.type == "cpu":
        tokens = min(settings.batch_size * settings.sequence_length, len(corpus.train))
        tokens = tokens * job.on_this_machine // job.size
        scores = 3 * size if settings.loss == "softmax" else min(settings.samples, size)
        step_bytes = 4 * tokens * (scores + 8 * settings.layers * settings.dim)
        smaller = either("batch_size", "sequence_length", "samples")
        check_memory(model_bytes + step_bytes, f"lower {smaller}")
