"""A language model's scores in NumPy.

Measured: `lm score` with the LSTM takes half of torch's time on WikiText-2's validation text.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._app.system import usable_cores
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import Rows, line_bounds
from fewmax.lm.scoring.normalizer import PLAIN_LOSSES, Floats, Normalizer
from fewmax.lm.scoring.prefixes import score_prefixes
from fewmax.lm.settings import Settings
from fewmax.lm.storage import folder as model_files
from fewmax.text.vocabulary import Ids

Take = Callable[..., Floats]  # an array of the model, by its name and shape
Hidden = Iterator[tuple[Rows, Floats]]  # places in the ids, and the hidden vector after each

LINES_AT_ONCE, TOKENS_AT_ONCE = 256, 1024


def supports(settings: Settings, device: str) -> bool:
    return settings.loss in PLAIN_LOSSES and settings.model in _MODELS and device in ("auto", "cpu")


class NumpyScorer:
    """With `self_normalized`, an NCE model takes log Z to be its mean on the validation text."""

    def __init__(
        self, folder: Path, description: model_files.Description, self_normalized: bool = False
    ) -> None:
        settings, self._end_id = description.settings, description.vocabulary.end_id
        arrays = model_files.read_tensors(folder, model_files.WEIGHTS)
        size, dim = len(description.vocabulary), settings.dim

        def take(name: str, *shape: int) -> Floats:
            if name not in arrays or arrays[name].shape != shape:
                raise model_files.mismatch(folder)
            return arrays.pop(name).astype(np.float32, copy=False)

        self._inputs = take("embedding.weight", size, dim)
        outputs = self._inputs if settings.tied else take("head.weight", size, dim)
        bias, mean = take("head.bias", size), take("log_z_mean")
        self._model = _MODELS[settings.model](take, settings)
        if not all(name.startswith("head.sampler.") for name in arrays):
            raise model_files.mismatch(folder)
        if self_normalized and settings.loss == "nce":
            self._head = _Head(outputs, bias - mean, None)
        else:
            self._head = _Head(outputs, bias, Normalizer(outputs, bias))

    def score_lines(self, ids: Ids) -> Floats:
        """A `lines.IdScorer`."""
        scores = np.empty(len(ids) - 1, np.float32)
        for places, hidden in _in_batches(self._model.hidden(self._inputs, ids, self._end_id)):
            scores[places] = self._head.score(hidden, ids[places + 1])
        return scores

    def score_prefixes(self, ids: Ids, beam: Beam | None = None) -> Floats:
        """As `prefixes.score_prefixes`."""
        if isinstance(self._model, _LogBilinear):  # it has no state that would be worth sharing
            return self.score_lines(ids)
        stepper = _LstmStepper(self._model, self._inputs, self._head, self._end_id)
        return score_prefixes(stepper, self._end_id, ids, beam)


class _Head(NamedTuple):
    weight: Floats
    bias: Floats
    normalizer: Normalizer | None

    def score(self, hidden: Floats, tokens: Ids | Rows) -> Floats:
        scores = np.einsum("ij,ij->i", hidden, self.weight.take(tokens, 0)) + self.bias[tokens]
        if self.normalizer is None:
            return scores
        return np.minimum(scores - self.normalizer(hidden, _threads()), 0)


def _threads() -> int:
    """As many as NumPy's products take."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return int(limit) if limit.isdecimal() else usable_cores()


def _in_batches(parts: Hidden) -> Hidden:
    """One step's vectors are too few for the normalizer's threads."""
    places, vectors, size = [], [], 0
    for part, hidden in parts:
        places.append(part)
        vectors.append(hidden)
        if (size := size + len(part)) >= TOKENS_AT_ONCE:
            yield np.concatenate(places), np.concatenate(vectors)
            places, vectors, size = [], [], 0
    if places:
        yield np.concatenate(places), np.concatenate(vectors)


class _LogBilinear:
    def __init__(self, take: Take, settings: Settings) -> None:
        self._context = take("context", settings._context_size, settings.dim)

    def hidden(self, inputs: Floats, ids: Ids, end_id: int) -> Hidden:
        places, size = np.arange(len(ids) - 1), len(self._context)
        in_line = places - np.maximum.accumulate(places * (ids[:-1] == end_id))
        for part in _parts(len(places)):
            vectors = inputs.take(ids[np.maximum(places[part] - np.arange(size)[:, None], 0)], 0)
            vectors[np.arange(size)[:, None] > in_line[part]] = 0
            yield places[part], np.einsum("tij,tj->ij", vectors, self._context)


class _Lstm:
    """σ(x) is (1 + tanh(x / 2)) / 2, so with halved weights one tanh computes all four gates."""

    def __init__(self, take: Take, settings: Settings) -> None:
        dim, self._layers = settings.dim, []
        scales = np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(dim)
        for layer in range(settings.layers):
            parts = [f"{kind}_l{layer}" for kind in ("ih", "hh")]
            weights = [take(f"lstm.weight_{part}", 4 * dim, dim).T * scales for part in parts]
            biases = [take(f"lstm.bias_{part}", 4 * dim) * scales for part in parts]
            self._layers.append((*map(np.ascontiguousarray, weights), biases[0] + biases[1]))

    def hidden(self, inputs: Floats, ids: Ids, end_id: int) -> Hidden:
        bounds = line_bounds(ids, end_id)
        longest_first = np.argsort(-np.diff(bounds), kind="stable")
        starts, lengths = bounds[longest_first], np.diff(bounds)[longest_first]
        input_gates, rows = self.input_gates(inputs, ids)
        for first in range(0, len(starts), LINES_AT_ONCE):
            group = slice(first, first + LINES_AT_ONCE)
            state = self.zeros(len(starts[group]))
            for time in range(lengths[first]):
                places = starts[group][lengths[group] > time] + time
                gates = input_gates.take(rows[ids[places]], 0)
                yield places, self.step(gates, state[:, :, : len(places)]).copy()

    def input_gates(self, inputs: Floats, ids: Ids) -> tuple[Floats, Rows]:
        """The first layer's input projection, once for each distinct id, and each id's row."""
        is_used = np.bincount(ids) > 0
        gates = inputs[np.flatnonzero(is_used)] @ self._layers[0][0]
        gates += self._layers[0][2]
        return gates, is_used.cumsum() - 1

    def zeros(self, lines: int) -> Floats:
        return np.zeros((len(self._layers), 2, lines, len(self._layers[0][0])), np.float32)

    def step(self, gates: Floats, state: Floats, is_new: NDArray[np.bool_] | None = None) -> Floats:
        """Advance each layer's state by one token, in place, and return the last layer's output.

        A state that is not `is_new` equals the one before it, and shares its product.
        """
        for layer, (input_weight, output_weight, bias) in enumerate(self._layers):
            hidden, cell = state[layer]
            if layer:
                gates = state[layer - 1, 0] @ input_weight + bias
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


class _LstmStepper:
    """A `prefixes.Stepper`."""

    lines_at_once = 1 << 14

    def __init__(self, lstm: _Lstm, inputs: Floats, head: _Head, end_id: int) -> None:
        self._lstm, self._inputs, self._head, self._end_id = lstm, inputs, head, end_id

    def start(self, ids: Ids) -> Floats:
        self._gates, self._gate_rows = self._lstm.input_gates(self._inputs, ids)
        return self.advance(self._lstm.zeros(1), np.array([0]), np.array([self._end_id]))

    def score(self, states: Floats, rows: Rows, tokens: Rows) -> Floats:
        scores = np.empty(len(rows), np.float32)
        for part in _parts(len(rows)):
            scores[part] = self._head.score(states[-1, 0].take(rows[part], 0), tokens[part])
        return scores

    def advance(self, states: Floats, rows: Rows, tokens: Rows) -> Floats:
        after = states.take(rows, 2)
        for part in _parts(len(rows)):
            gates = self._gates.take(self._gate_rows[tokens[part]], 0)
            self._lstm.step(gates, after[:, :, part], np.diff(rows[part], prepend=-1) > 0)
        return after


def _parts(count: int) -> Iterator[slice]:
    return (slice(first, first + LINES_AT_ONCE) for first in range(0, count, LINES_AT_ONCE))


_MODELS: dict[str, type[_LogBilinear | _Lstm]] = {"log-bilinear": _LogBilinear, "lstm": _Lstm}
