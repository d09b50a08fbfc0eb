"""An LSTM's and a log-bilinear model's scores in NumPy, which saves importing torch.

Measured: `lm score` with the LSTM takes half of torch's time on WikiText-2's validation text.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewmax._app.system import usable_cores
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import Floats, Rows, line_bounds
from fewmax.lm.scoring.normalizer import LINEAR_LOSSES, Normalizer
from fewmax.lm.scoring.prefixes import score_prefixes
from fewmax.lm.settings import Settings, context_size
from fewmax.lm.storage import folder as model_files
from fewmax.text.vocabulary import Ids

LINES_AT_ONCE, TOKENS_AT_ONCE = 256, 1024


def open_scorer(
    folder: Path, description: model_files.Description, self_normalized: bool = False
) -> "NumpyScorer | None":
    """None for a model that needs torch. `self_normalized` is as in `LanguageModel.score`."""
    settings = description.settings
    kind = {"log-bilinear": LogBilinearScorer, "lstm": LstmScorer}.get(settings.model)
    if kind is None or settings.loss not in LINEAR_LOSSES:
        return None
    return kind(folder, description, self_normalized and settings.loss == "nce")


class NumpyScorer(ABC):
    def __init__(self, folder: Path, description: model_files.Description, skips_sum: bool) -> None:
        settings, self._end_id = description.settings, description.vocabulary.end_id
        self._folder, self._unused = folder, model_files.read_tensors(folder, model_files.WEIGHTS)
        size, dim = len(description.vocabulary), settings.dim
        self._embedding = self._take("embedding.weight", size, dim)
        self._weight = self._embedding if settings.tied else self._take("head.weight", size, dim)
        self._bias, log_z_mean = self._take("head.bias", size), self._take("log_z_mean")
        self._take_layers(settings)
        if not all(name.startswith("head.sampler.") for name in self._unused):
            raise model_files.mismatch(folder)
        self._normalizer = None if skips_sum else Normalizer(self._weight, self._bias)
        if skips_sum:
            self._bias = self._bias - log_z_mean
        limit = os.environ.get("OMP_NUM_THREADS", "")  # NumPy's products follow this too
        self._threads = int(limit) if limit.isdecimal() else usable_cores()

    def score_lines(self, ids: Ids) -> Floats:
        """A `lines.IdScorer`. Steps are pooled, since one has too few rows for the normalizer."""
        scores, places, vectors = np.empty(len(ids) - 1, np.float32), [], []
        waiting, left = 0, len(scores)
        for part, hidden in self._hidden(ids):
            places.append(part)
            vectors.append(hidden)
            if (waiting := waiting + len(part)) >= min(TOKENS_AT_ONCE, left):
                pooled = np.concatenate(places)
                scores[pooled] = self._log_probs(np.concatenate(vectors), ids[pooled + 1])
                places, vectors, waiting, left = [], [], 0, left - waiting
        return scores

    def score_prefixes(self, ids: Ids, beam: Beam | None = None) -> Floats:
        """A model without a recurrent state gains nothing from shared prefixes or a beam."""
        return self.score_lines(ids)

    @abstractmethod
    def _take_layers(self, settings: Settings) -> None:
        """Take the arrays between the embedding and the head."""

    @abstractmethod
    def _hidden(self, ids: Ids) -> Iterator[tuple[Rows, Floats]]:
        """Positions in `ids`, and the hidden vector after each."""

    def _take(self, name: str, *shape: int) -> Floats:
        if name not in self._unused or self._unused[name].shape != shape:
            raise model_files.mismatch(self._folder)
        return self._unused.pop(name).astype(np.float32, copy=False)

    def _log_probs(self, hidden: Floats, tokens: Ids | Rows) -> Floats:
        scores = np.einsum("ij,ij->i", hidden, self._weight.take(tokens, 0)) + self._bias[tokens]
        if self._normalizer is None:
            return scores
        return np.minimum(scores - self._normalizer(hidden, self._threads), 0)


class LogBilinearScorer(NumpyScorer):
    def _take_layers(self, settings: Settings) -> None:
        self._context = self._take("context", context_size(settings), settings.dim)

    def _hidden(self, ids: Ids) -> Iterator[tuple[Rows, Floats]]:
        places, distances = np.arange(len(ids) - 1), np.arange(len(self._context))[:, None]
        into_line = places - np.maximum.accumulate(places * (ids[:-1] == self._end_id))
        for part in _slices(len(places), LINES_AT_ONCE):
            vectors = self._embedding.take(ids[np.maximum(places[part] - distances, 0)], 0)
            vectors[distances > into_line[part]] = 0
            yield places[part], np.einsum("tij,tj->ij", vectors, self._context)


class LstmScorer(NumpyScorer):
    """A `prefixes.Stepper`, whose states are (layers, output or cell, lines, dim).

    σ(x) is (1 + tanh(x / 2)) / 2, so with halved weights one tanh computes all four gates.
    """

    lines_at_once = 1 << 14

    def _take_layers(self, settings: Settings) -> None:
        dim, self._layers = settings.dim, []
        scales = np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(dim)
        for layer in range(settings.layers):
            parts = [f"{kind}_l{layer}" for kind in ("ih", "hh")]
            weights = [self._take(f"lstm.weight_{part}", 4 * dim, dim).T * scales for part in parts]
            biases = [self._take(f"lstm.bias_{part}", 4 * dim) * scales for part in parts]
            self._layers.append((*map(np.ascontiguousarray, weights), biases[0] + biases[1]))

    def _hidden(self, ids: Ids) -> Iterator[tuple[Rows, Floats]]:
        bounds = line_bounds(ids, self._end_id)
        longest_first = np.argsort(-np.diff(bounds), kind="stable")
        starts, lengths = bounds[longest_first], np.diff(bounds)[longest_first]
        self._project_inputs(ids)
        for group in _slices(len(starts), LINES_AT_ONCE):
            states = self._zeros(len(starts[group]))
            for time in range(lengths[group.start]):
                places = starts[group][lengths[group] > time] + time
                yield places, self._step(ids[places], states[:, :, : len(places)]).copy()

    def score_prefixes(self, ids: Ids, beam: Beam | None = None) -> Floats:
        self._project_inputs(ids)
        self._step(np.array([self._end_id]), start := self._zeros(1))
        return score_prefixes(self, start, self._end_id, ids, beam)

    def score(self, states: Floats, rows: Rows, tokens: Rows) -> Floats:
        scores = np.empty(len(rows), np.float32)
        for part in _slices(len(rows), LINES_AT_ONCE):
            scores[part] = self._log_probs(states[-1, 0].take(rows[part], 0), tokens[part])
        return scores

    def advance(self, states: Floats, rows: Rows, tokens: Rows) -> Floats:
        after = states.take(rows, 2)
        for part in _slices(len(rows), LINES_AT_ONCE):
            self._step(tokens[part], after[:, :, part], np.diff(rows[part], prepend=-1) > 0)
        return after

    def _project_inputs(self, ids: Ids) -> None:
        """Compute the first layer's input gates once for each distinct token in `ids`."""
        is_used, (input_weight, _, bias) = np.bincount(ids) > 0, self._layers[0]
        self._input_gates = self._embedding[np.flatnonzero(is_used)] @ input_weight
        self._input_gates += bias
        self._gate_rows = is_used.cumsum() - 1

    def _zeros(self, lines: int) -> Floats:
        return np.zeros((len(self._layers), 2, lines, self._embedding.shape[1]), np.float32)

    def _step(
        self, tokens: Ids | Rows, states: Floats, is_new: NDArray[np.bool_] | None = None
    ) -> Floats:
        """Advance `states` by one token, in place, and return the last layer's output.

        A state that is not `is_new` equals the one before it, and shares its matrix product.
        """
        gates = self._input_gates.take(self._gate_rows[tokens], 0)
        for layer, (input_weight, output_weight, bias) in enumerate(self._layers):
            hidden, cell = states[layer]
            if layer:
                gates = states[layer - 1, 0] @ input_weight + bias
            if is_new is None:
                gates += hidden @ output_weight
            else:
                gates += (hidden[is_new] @ output_weight).take(is_new.cumsum() - 1, 0)
            i, f, g, o = np.tanh(gates, out=gates).reshape(len(gates), 4, -1).transpose(1, 0, 2)
            cell *= 1 + f
            cell += (1 + i) * g
            cell *= 0.5
            np.tanh(cell, out=hidden)
            hidden *= 1 + o
            hidden *= 0.5
        return hidden


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))
