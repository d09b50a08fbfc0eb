"""Carry the changes of words' vectors over to their n-grams' rows, and back again.

`training/sweeps.py` has the method. Word w has the entries from `starts[w]` to `starts[w + 1]`.
Σ share·row is its vector, and adding step·x to each of its rows adds x to that.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.jit import Floats, Ints, inlined, serial
from fewmax._kernels.cpu.vector import dot, f32, prefetch_row
from fewmax.vectors.training.cpu.group import add_row
from fewmax.vectors.training.cpu.windows import Words


class Model(NamedTuple):
    """word2vec's kernel trains `vectors`. `before` is what they were after the last sweep."""

    table: Floats
    vectors: Floats
    before: Floats
    starts: Ints
    rows: Words
    shares: Floats
    steps: Floats


@inlined
def _compose(model: Model, word: int, upcoming: int, vector: Floats) -> None:
    """Each row's wait for memory overlaps with that for a row of the `upcoming` word."""
    vector[:] = 0
    ahead, last = model.starts[upcoming], model.starts[upcoming + 1]
    for entry in range(model.starts[word], model.starts[word + 1]):
        if ahead < last:
            prefetch_row(model.table, model.rows[ahead])
            ahead += 1
        add_row(vector, model.shares[entry], model.table[model.rows[entry]], len(vector))
    for entry in range(ahead, last):
        prefetch_row(model.table, model.rows[entry])


@serial
def compose(model: Model, first: int, last: int) -> None:
    """Make the vectors of the words from `first` to `last` anew, from their rows."""
    for word in range(first, last):
        vector, before = model.vectors[word], model.before[word]
        _compose(model, word, min(word + 1, last - 1), vector)
        for column in range(len(vector)):
            before[column] = vector[column]


@serial
def find_changed(model: Model, first: int, last: int, is_changed: NDArray[np.bool_]) -> None:
    for word in range(first, last):
        vector, before, column = model.vectors[word], model.before[word], 0
        while column < len(vector) and vector[column] == before[column]:
            column += 1
        is_changed[word] = column < len(vector)


@serial
def spread(model: Model, words: Ints, overlaps: Floats, direction: Floats, shift: Floats) -> None:
    """Add each word's change to its rows, less a part of the `shift` that others have given it.

    `overlaps[word]` has that part along the unit vector `direction`, and then across it. The
    change counts twice where the first is 0, and once where it is 1.
    """
    width = len(shift)
    for index, word in enumerate(words):
        later = words[min(index + 2, len(words) - 1)]
        prefetch_row(model.before, later)
        prefetch_row(model.vectors, later)
        _compose(model, word, words[min(index + 1, len(words) - 1)], shift)
        change, before = model.vectors[word], model.before[word]
        along, across = overlaps[word, 0], overlaps[word, 1]
        add_row(shift, f32(-1), before, width)
        add_row(change, f32(-1), before, width)
        add_row(change, f32(1) - along, change, width)
        add_row(change, -across, shift, width)
        add_row(change, (across - along) * dot(shift, direction), direction, width)
        for entry in range(model.starts[word], model.starts[word + 1]):
            add_row(model.table[model.rows[entry]], model.steps[entry], change, width)
