"""The training loop: truncated backpropagation over parallel streams."""

import dataclasses
import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fewmax import optim
from fewmax.lm.network import Network, State
from fewmax.lm.settings import Settings
from fewmax.text.corpus import Corpus

MAX_GRADIENT_NORM = 1.0
# A small text gets narrower batches and more epochs, or it would see too few steps to learn.
MIN_BATCH_SIZE, MAX_BATCH_SIZE, STEPS_IN_AN_EPOCH = 4, 64, 200
MIN_EPOCHS, MAX_EPOCHS, STEPS_IN_A_RUN = 4, 60, 1200


def fit_to_corpus(settings: Settings, corpus: Corpus) -> Settings:
    """`settings` with every open choice made."""
    tokens = len(corpus.train)
    batch_size = settings.batch_size or _clamp(
        tokens // (settings.window * STEPS_IN_AN_EPOCH), MIN_BATCH_SIZE, MAX_BATCH_SIZE
    )
    batch_size = min(batch_size, tokens)
    steps = -(-(tokens // batch_size) // settings.window)
    return dataclasses.replace(
        settings,
        batch_size=batch_size,
        epochs=settings.epochs or _clamp(math.ceil(STEPS_IN_A_RUN / steps), MIN_EPOCHS, MAX_EPOCHS),
        min_count=corpus.min_count,
        tokenizer=corpus.tokenizer.name,
    )


def _clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


def _window_bounds(length: int, window: int) -> list[int]:
    """Every fourth window is a token longer, or lines of one length might never open a window."""
    steps = np.arange(math.ceil(length / window))
    starts = steps * window + steps // 4
    return [*starts[starts < length].tolist(), length]


class Trainer:
    """A new network with Adam, at a rate that holds for half of the run and then falls to zero."""

    def __init__(self, corpus: Corpus, settings: Settings, device: torch.device) -> None:
        assert settings.batch_size is not None
        assert settings.epochs is not None
        self.network = Network(corpus.vocabulary, settings).to(device)
        self._ids = corpus.train
        stream_length = len(corpus.train) // settings.batch_size
        self._stream_starts = np.arange(settings.batch_size) * stream_length
        self._bounds = _window_bounds(stream_length, min(settings.window, stream_length))
        self.epochs = settings.epochs
        self.steps = steps = self.epochs * (len(self._bounds) - 1)
        self._optimizer = optim.AdamW(
            self.network.parameters(), settings.learning_rate, weight_decay=0.0
        )
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min(1.0, 2 * (1 - step / steps))
        )

    def epoch(self) -> Iterator[tuple[Tensor, int]]:
        """Train on the whole text once, and yield each step's loss and number of tokens."""
        network = self.network.train()
        state: State | None = None
        for ids in self._windows():
            if state is not None:
                # A window that opens on a new line starts afresh. This prepares the model for
                # scoring lines on their own, and costs one line in `window` its context.
                carried = (ids[0] != network.end_id)[:, None]
                state = (state[0] * carried, state[1] * carried)
            hidden, state = network(ids[:-1], state)
            loss = network.head(hidden, ids[1:])
            loss.backward()
            optim.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._schedule.step()
            yield loss.detach(), ids[1:].numel()

    def _windows(self) -> Iterator[Tensor]:
        """(window + 1, streams) ids. The text is a ring, entered at a new place each epoch."""
        device = self.network.device
        starts = self._stream_starts + int(torch.randint(len(self._ids), ()))
        for first, last in pairwise(self._bounds):
            times = np.arange(first, last + 1)
            ids = self._ids[(starts + times[:, None]) % len(self._ids)]
            yield torch.from_numpy(ids).to(device, torch.long, non_blocking=device.type == "cuda")
