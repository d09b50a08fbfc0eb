"""An NCE model's self-normalised scores in NumPy.

Measured: `lm score` with the LSTM takes half of torch's time on WikiText-2's validation text.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewmax.lm.results import LineScore
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.lines import Rows, TextScorer, line_bounds
from fewmax.lm.scoring.prefixes import score_prefixes
from fewmax.lm.settings import Settings
from fewmax.lm.storage import folder as model_files
from fewmax.text.vocabulary import Ids

Floats = NDArray[np.float32]
Take = Callable[..., Floats]  # an array of the model, by its name and shape

NUMBERS_AT_ONCE = 1 << 15  # three such blocks fit a second-level cache
LINES_AT_ONCE = 256


def supports(settings: Settings, device: str) -> bool:
    return settings.loss == "nce" and settings.model in _MODELS and device in ("auto", "cpu")


class NumpyScorer:
    def __init__(self, folder: Path, description: model_files.Description) -> None:
        settings, self._vocabulary = description.settings, description.vocabulary
        self._scorer = TextScorer(self._vocabulary.tokenizer(settings.tokenizer), self._vocabulary)
        arrays, size = model_files.read_tensors(folder, model_files.WEIGHTS), len(self._vocabulary)

        def take(name: str, *shape: int) -> Floats:
            if name not in arrays or arrays[name].shape != shape:
                raise model_files.mismatch(folder)
            return arrays.pop(name).astype(np.float32, copy=False)

        self._inputs = take("embedding.weight", size, settings.dim)
        self._outputs = self._inputs if settings.tied else take("head.weight", size, settings.dim)
        self._offsets = take("head.bias", size) - take("log_z_mean")
        self._model = _MODELS[settings.model](take, settings)
        if not all(name.startswith("head.sampler.") for name in arrays):
            raise model_files.mismatch(folder)

    def score(self, lines: Iterable[str]) -> list[LineScore]:
        """As `LanguageModel.score`."""
        return self._scorer.score(lines, self._score_ids)

    def score_prefixes(self, ids: Ids, beam: Beam | None = None) -> Floats:
        """As `prefixes.score_prefixes`."""
        end_id = self._vocabulary.end_id
        if isinstance(self._model, _LogBilinear):  # it has no state that would be worth sharing
            return self._score_ids(ids)
        stepper = _LstmStepper(self._model, self._inputs, self._outputs, self._offsets, end_id)
        return score_prefixes(stepper, end_id, ids, beam)

    def _score_ids(self, ids: Ids) -> Floats:
        products = self._model.products(self._inputs, self._outputs, ids, self._vocabulary.end_id)
        return products + self._offsets[ids[1:]]


class _LogBilinear:
    def __init__(self, take: Take, settings: Settings) -> None:
        self._context = take("context", settings._context_size, settings.dim)

    def products(self, inputs: Floats, outputs: Floats, ids: Ids, end_id: int) -> Floats:
        """Each hidden vector times the output row of the next token."""
        (size, dim), count = self._context.shape, len(ids) - 1
        places = np.arange(count)
        in_line = places - np.maximum.accumulate(places * (ids[:-1] == end_id))
        read, targets = np.pad(ids[:-1], (size - 1, 0)), ids[1:]
        scores, rows = np.empty(count, np.float32), max(16, NUMBERS_AT_ONCE // dim)
        terms, products = np.empty((size, rows), np.float32), np.empty((rows, dim), np.float32)
        distances = np.arange(size)[:, None]
        for start in range(0, count, rows):
            part = slice(start, start + rows)
            following = outputs.take(targets[part], 0)
            vectors, n = inputs.take(read[start : part.stop + size - 1], 0), len(following)
            for distance, weights in enumerate(self._context):
                np.multiply(vectors[size - 1 - distance :][:n], following, out=products[:n])
                np.matmul(products[:n], weights, out=terms[distance, :n])
            scores[part] = terms[:, :n].sum(0, where=distances <= in_line[part])
        return scores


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

    def products(self, inputs: Floats, outputs: Floats, ids: Ids, end_id: int) -> Floats:
        bounds, scores = line_bounds(ids, end_id), np.empty(len(ids) - 1, np.float32)
        longest_first = np.argsort(-np.diff(bounds), kind="stable")
        starts, lengths = bounds[longest_first], np.diff(bounds)[longest_first]
        input_gates, rows = self.input_gates(inputs, ids)
        for first in range(0, len(starts), LINES_AT_ONCE):
            group = slice(first, first + LINES_AT_ONCE)
            state = self.zeros(len(starts[group]))
            for time in range(lengths[first]):
                places = starts[group][lengths[group] > time] + time
                gates = input_gates.take(rows[ids[places]], 0)
                hidden = self.step(gates, state[:, :, : len(places)])
                scores[places] = np.einsum("ij,ij->i", hidden, outputs.take(ids[places + 1], 0))
        return scores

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

    def __init__(
        self, lstm: _Lstm, inputs: Floats, outputs: Floats, offsets: Floats, end_id: int
    ) -> None:
        self._lstm, self._inputs, self._outputs = lstm, inputs, outputs
        self._offsets, self._end_id = offsets, end_id

    def start(self, ids: Ids) -> Floats:
        self._gates, self._gate_rows = self._lstm.input_gates(self._inputs, ids)
        return self.advance(self._lstm.zeros(1), np.array([0]), np.array([self._end_id]))

    def score(self, states: Floats, rows: Rows, tokens: Rows) -> Floats:
        scores = self._offsets[tokens]
        for part in _parts(len(rows)):
            hidden = states[-1, 0].take(rows[part], 0)
            scores[part] += np.einsum("ij,ij->i", hidden, self._outputs.take(tokens[part], 0))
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
