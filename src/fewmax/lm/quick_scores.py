"""The log-bilinear model's self-normalised scores in NumPy.

Importing torch takes as long as this needs for a million words.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fewmax.lm import folder as files
from fewmax.lm.results import LineScore
from fewmax.lm.scoring import score_text
from fewmax.lm.tensors import damaged
from fewmax.text.tokenizers import Tokenizer
from fewmax.text.vocabulary import Ids

NUMBERS_AT_ONCE = 1 << 15  # three such blocks fit a second-level cache


def serves(description: files.Description) -> bool:
    return (description.settings.model, description.settings.loss) == ("log-bilinear", "nce")


class QuickScorer:
    def __init__(self, folder: Path, description: files.Description) -> None:
        settings, self._vocabulary = description.settings, description.vocabulary
        self._tokenizer = Tokenizer(settings.tokenizer)
        arrays, table = (
            files.read_tensors(folder, files.WEIGHTS),
            (len(self._vocabulary), settings.dim),
        )

        def take(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
            if name not in arrays or arrays[name].shape != shape:
                raise damaged(folder / files.WEIGHTS, files.MISMATCH)
            return arrays[name].astype(np.float32, copy=False)

        self._inputs = take("embedding.weight", table)
        self._outputs = self._inputs if settings.tied else take("head.weight", table)
        self._context = take("context", (settings.context_size, settings.dim))
        self._offsets = take("head.bias", table[:1]) - take("log_z_mean", ())

    def score(self, lines: Iterable[str]) -> list[LineScore]:
        """As `LanguageModel.score`."""
        return score_text(lines, self._tokenizer, self._vocabulary, self._score_ids)

    def _score_ids(self, ids: Ids) -> NDArray[np.float32]:
        (size, dim), count, end_id = self._context.shape, len(ids) - 1, self._vocabulary.end_id
        places = np.arange(count)
        in_line = places - np.maximum.accumulate(places * (ids[:-1] == end_id))
        inputs, targets = np.pad(ids[:-1], (size - 1, 0)), ids[1:]
        scores, rows = self._offsets[targets], max(16, NUMBERS_AT_ONCE // dim)
        terms, products = np.empty((size, rows), np.float32), np.empty((rows, dim), np.float32)
        distances = np.arange(size)[:, None]
        for start in range(0, count, rows):
            part = slice(start, start + rows)
            outputs = self._outputs.take(targets[part], 0)
            vectors, n = self._inputs.take(inputs[start : part.stop + size - 1], 0), len(outputs)
            for distance, weights in enumerate(self._context):
                np.multiply(vectors[size - 1 - distance :][:n], outputs, out=products[:n])
                np.matmul(products[:n], weights, out=terms[distance, :n])
            scores[part] += terms[:, :n].sum(0, where=distances <= in_line[part])
        return scores
