"""Skip-gram and CBOW by SGD, on tables that threads share without locks.

As in word2vec, a window's words are the inputs, and its centre is the target. The window shares
its negatives, which makes a step two small matrix products. A step draws just one new noise word.
The others were new GAP, 2·GAP, ... steps ago, so their rows are still in the cache. Every negative
is still a draw from the noise, and the expected gradient is word2vec's.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewmax._kernels.cpu.aligned import aligned_zeros
from fewmax._kernels.cpu.jit import Floats, Ints, inlined, serial
from fewmax._kernels.cpu.lanes import LANES
from fewmax._kernels.cpu.vector import f32, prefetch_row_to_write
from fewmax.vectors.training.cpu import group
from fewmax.vectors.training.cpu.group import GROUP
from fewmax.vectors.training.cpu.windows import LINE_END, Text, Words, draw_noise, subsample

# The most inputs that share negatives, since a negative gets all their gradients in one update.
# At a high learning rate there are fewer, so that their rates sum to at most MAX_TOTAL_RATE.
MAX_SHARING, MAX_TOTAL_RATE = 10, 0.3
# Wider than a step's inputs: a word that met the same negative again and again would learn less.
GAP = 16
# A noise word's row is prefetched this many steps before its first use.
LEAD = 2
# Draws are made a batch at a time, so that their reads of the alias table overlap.
BATCH = 32
RING = 128  # at least BATCH + LEAD + (GROUP − 1)·GAP


class Model(NamedTuple):
    """Rows are zero from the dimension on. `offsets` are added to scores, and may be empty.

    `signs` has a row for each GROUP of a target and its negatives: +1, −1, or 0 for no word.
    """

    inputs: Floats
    outputs: Floats
    offsets: Floats
    noise: NDArray[np.uint32]
    signs: Floats
    width: int
    is_cbow: bool


class Worker(NamedTuple):
    """One thread's buffers. It keeps copies of the first `private_rows` rows at `private_start`."""

    words: Words
    reaches: Words
    ring: Words
    chosen: Words
    offsets: Floats
    scores: Floats
    hidden: Floats
    private_rows: int
    private_start: int


def signs_for(samples: int) -> Floats:
    signs = np.zeros((samples // GROUP + 1, LANES), np.float32)
    signs[:, :GROUP].flat[: samples + 1] = -1
    signs[0, 0] = 1
    return signs


def new_worker(
    model: Model, chunk: int, reach: int, private_rows: int, private_start: int
) -> Worker:
    """For chunks of up to `chunk` ids, and windows that find up to `reach` words on each side."""
    size = chunk + 2 * reach + 2 * MAX_SHARING  # prefetching reads past the last word
    return Worker(
        words=np.zeros(size, np.int32),
        reaches=np.zeros(size, np.int32),
        ring=np.zeros(RING, np.int32),
        chosen=np.zeros(2 * LANES, np.int32),
        offsets=aligned_zeros(LANES),
        scores=aligned_zeros(MAX_SHARING, LANES),
        hidden=aligned_zeros(2, model.inputs.shape[1]),
        private_rows=private_rows,
        private_start=private_start,
    )


@inlined
def _row(word: int, worker: Worker) -> int:
    """The word's row: the thread's private copy if it has one, and otherwise the shared row."""
    return word + worker.private_start * ((word >= 0) & (word < worker.private_rows))


@inlined
def _draw_batch(first: int, model: Model, worker: Worker) -> None:
    for number in range(first, first + BATCH):
        worker.ring[number & RING - 1] = _row(draw_noise(model.noise, np.uint64(number)), worker)


@inlined
def _train_target(
    inputs: Floats,
    ids: Words,
    updated: Floats,
    target: int,
    rate: f32,
    draws: int,
    model: Model,
    worker: Worker,
) -> float:
    """Train `inputs[ids]` on a target and its negatives. It takes a draw for each row of signs."""
    chosen, scores, loss = worker.chosen, worker.scores[: len(ids)], 0.0
    for part in range(len(model.signs)):
        if (draws + part) % BATCH == 0:
            _draw_batch(draws + part, model, worker)
        newest = draws + part - LEAD
        for lane in range(1, GROUP):
            chosen[lane] = worker.ring[newest - (lane - 1) * GAP & RING - 1]
        chosen[0] = worker.ring[newest - (GROUP - 1) * GAP & RING - 1] if part else target
        if len(model.offsets):
            for lane in range(GROUP):
                worker.offsets[lane] = model.offsets[chosen[lane]]
        group.score(inputs, ids, model.outputs, chosen, model.width, scores)
        prefetch_row_to_write(model.outputs, worker.ring[newest + LEAD & RING - 1])
        loss += group.scores_to_gradients(scores, model.signs[part], worker.offsets, rate)
        group.update(inputs, ids, model.outputs, chosen, model.width, scores, updated)
    return loss


@inlined
def _train_cbow(
    context: Words, target: int, rate: f32, draws: int, model: Model, worker: Worker
) -> float:
    """CBOW. As in word2vec, every word of the context gets the whole of the mean's change."""
    mean, change, first_row = worker.hidden[:1], worker.hidden[1:], worker.chosen[-1:]
    worker.hidden[:] = 0
    for word in context:
        group.add_row(mean[0], f32(1) / f32(len(context)), model.inputs[word], model.width)
    loss = _train_target(mean, first_row, change, target, rate, draws, model, worker)
    for word in context:
        group.add_row(model.inputs[word], 1, change[0], model.width)
    return loss


@inlined
def _train_windows(
    first: int, last: int, window: int, rate: f32, draws: int, model: Model, worker: Worker
) -> tuple[float, int, int]:
    """Train on the centres `words[first:last]`. Returns the loss, the examples, and `draws`."""
    words, loss, examples = worker.words, 0.0, 0
    sharing = max(1, int(min(MAX_SHARING, MAX_TOTAL_RATE / float(rate))))
    line_start = line_end = first
    while words[line_start - 1] != LINE_END:
        line_start -= 1
    for centre in range(first, last):
        target = words[centre]
        if target == LINE_END:
            line_start = line_end = centre + 1
            continue
        while words[line_end] != LINE_END:
            line_end += 1
        low = max(line_start, centre - worker.reaches[centre])
        high = min(line_end - 1, centre + worker.reaches[centre])
        words[centre] = words[high]  # temporarily, so that the context is words[low:high]
        prefetch_row_to_write(model.outputs, max(0, words[centre + 2]))
        if not model.is_cbow:
            for start in range(low, high, sharing):
                ids = words[start : min(high, start + sharing)]
                loss += _train_target(
                    model.inputs, ids, model.inputs, target, rate, draws, model, worker
                )
                draws += len(model.signs)
            examples += high - low
        elif low < high:
            loss += _train_cbow(words[low:high], target, rate, draws, model, worker)
            draws += len(model.signs)
            examples += 1
        prefetch_row_to_write(model.inputs, max(0, words[centre + min(window, MAX_SHARING) + 2]))
        words[centre] = target
    return loss, examples, draws


@serial
def train_chunks(
    text: Text, starts: Ints, chunk: int, rates: Floats, draws: int, model: Model, worker: Worker
) -> tuple[float, int]:
    """Train on `chunk` ids from each start, with noise from draw number `draws` on.

    Returns the summed loss, and the number of examples.
    """
    for back in range(0, RING, BATCH):
        _draw_batch(draws // BATCH * BATCH - back, model, worker)
    loss, examples = 0.0, 0
    for index in range(len(starts)):
        end = min(starts[index] + chunk, len(text.ids))
        first, last, size = subsample(text, starts[index], end, worker.words, worker.reaches)
        for position in range(size):
            worker.words[position] = _row(worker.words[position], worker)
        more, new, draws = _train_windows(
            first, last, text.window, rates[index], draws, model, worker
        )
        loss += more
        examples += new
    return loss, examples
