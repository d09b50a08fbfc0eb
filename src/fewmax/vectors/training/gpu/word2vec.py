"""Skip-gram and CBOW by SGD, a tile of text at a time, with atomic updates.

A tile's inputs are TILE words in a row. Its outputs are TILE centres and TILE noise words, and one
product scores all against all. Every example meets all of the noise words, each with a weight of
samples / TILE: the expected gradient is word2vec's, at a fraction of its reads and writes.

Many tiles are under way at once, and their changes to a frequent word add up unseen by each other.
That would overshoot, so a row's rate is capped at 1 / its load, which is proportional to the number
of concurrent examples that are expected to use the row.

Tables and sums are float32. Factors are float16, which is as exact as TensorFloat-32 and takes half
the shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import exp, load_each, log1p_unit, store_rows, within
from fewmax._kernels.gpu.launch import launch

TILE = 64
_TILE, _COLUMNS = tl.constexpr(TILE), tl.constexpr(64)
WARPS, REGISTERS = 8, 255


class Model(NamedTuple):
    """`noise` is (V, 2): a threshold and an alias."""

    inputs: Tensor
    outputs: Tensor
    input_loads: Tensor
    output_loads: Tensor
    offsets: Tensor | None
    noise: Tensor


class Text(NamedTuple):
    """For each word that subsampling kept: its id, its line, and how far its window reaches."""

    words: Tensor
    lines: Tensor
    reaches: Tensor


class Plan(NamedTuple):
    """Turn i takes the `centres` words of tile (first_tile + i·stride) mod tiles.

    Their windows lie within `margin` words. A tile meets `rounds` sets of noise. A launch takes
    the turns from `first_turn` to `last_turn`, or to the end.
    """

    tiles: int
    centres: int
    margin: int
    samples: float
    first_rate: float
    last_rate: float
    first_tile: int = 0
    stride: int = 1
    rounds: int = 1
    first_draw: int = 0
    first_turn: int = 0
    last_turn: int = 2**31 - 1


@triton.jit
def _current_rows(
    table: tl.tensor, rows: tl.tensor, columns: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Zeros for row −1. It reads past the first-level cache, which atomic additions leave stale."""
    places = rows.to(tl.int64)[:, None] * DIM + columns[None, :]
    inside = (rows >= 0)[:, None] & (columns < DIM)[None, :]
    return tl.load(table + places, inside, other=0, cache_modifier=".cg").to(tl.float16)


@triton.jit
def _draw_outputs(
    targets: tl.tensor, noise: tl.tensor, size: tl.tensor, draw: tl.tensor
) -> tl.tensor:
    """TILE targets, then TILE noise words. Steps of the plastic ratio cover the table evenly."""
    places = tl.arange(0, 2 * _TILE)
    numbers = draw * _TILE + places & 0x7FFFFFFF
    slots = (numbers * 0xC13FA9A9 & 0xFFFFFFFF) * size >> 32
    keeps_slot = (numbers * 0x91E10DA5 & 0xFFFFFFFF) < tl.load(noise + 2 * slots)
    drawn = tl.where(keeps_slot, slots, tl.load(noise + 2 * slots + 1))
    return tl.where(places < _TILE, targets, drawn.to(tl.int32))


@triton.jit
def _context(
    text: tl.tuple, start: tl.tensor, count: tl.tensor, first: tl.tensor, SLOTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """TILE words from `first` on, and a 1 for each in the window of a centre from `start` on."""
    words, lines, reaches, length = text
    places, centres = first + tl.arange(0, _TILE), start + tl.arange(0, SLOTS)
    exists, is_centre = within(places, length), centres < start + count
    distances = tl.abs(places[:, None] - centres[None, :])
    centre_lines = tl.load(lines + centres, is_centre, other=-2)
    is_pair = tl.load(lines + places, exists, other=-1)[:, None] == centre_lines[None, :]
    is_pair &= distances <= tl.load(reaches + centres, is_centre, other=0)[None, :]
    return tl.load(words + places, exists, other=-1), (is_pair & (distances > 0)).to(tl.float16)


@triton.jit
def _scores(model: tl.tuple, ids: tl.tensor, output_ids: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    inputs, outputs, _, _ = model
    scores = tl.zeros((_TILE, 2 * _TILE), tl.float32)
    for start in range(0, DIM, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)
        right = tl.trans(_current_rows(outputs, output_ids, columns, DIM))
        scores = tl.dot(_current_rows(inputs, ids, columns, DIM), right, scores)
    return scores


@triton.jit
def _score_grads(
    scores: tl.tensor, weights: tl.tensor, offsets: tl.tensor, output_ids: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """weight·sign·σ(−z) for z = sign·(score + offset), and each row's sum of −weight·log σ(z)."""
    signs = tl.where(tl.arange(0, 2 * _TILE) < _TILE, 1.0, -1.0)[None, :]
    z = signs * (scores + load_each(offsets, output_ids, output_ids >= 0)[None, :])
    small = exp(-tl.abs(z))
    losses = tl.sum(weights * (0.5 * (tl.abs(z) - z) + log1p_unit(small)), 1)
    return (weights * signs * tl.where(z > 0, small, 1) / (1 + small)).to(tl.float16), losses


@triton.jit
def _capped(rate: tl.tensor, loads: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return (rate / tl.maximum(1, rate * load_each(loads, ids, ids >= 0)))[:, None]


@triton.jit
def _update(
    model: tl.tuple,
    ids: tl.tensor,
    output_ids: tl.tensor,
    input_grads: tl.tensor,
    output_grads: tl.tensor,
    rate: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Both gradients by the scores are (inputs, outputs)."""
    inputs, outputs, input_loads, output_loads = model
    input_rates = _capped(rate, input_loads, ids)
    output_rates = _capped(rate, output_loads, output_ids)
    for start in range(0, DIM, _COLUMNS):
        columns = start + tl.arange(0, _COLUMNS)
        to_inputs = tl.dot(input_grads, _current_rows(outputs, output_ids, columns, DIM))
        to_outputs = tl.dot(tl.trans(output_grads), _current_rows(inputs, ids, columns, DIM))
        to_inputs, to_outputs = input_rates * to_inputs, output_rates * to_outputs
        store_rows(inputs, ids, ids >= 0, columns, to_inputs, DIM, ADDS=True)
        store_rows(outputs, output_ids, output_ids >= 0, columns, to_outputs, DIM, ADDS=True)


@triton.jit
def _skipgram(
    model: tl.tuple,
    offsets: tl.tensor,
    text: tl.tuple,
    tile: tl.tuple,
    output_ids: tl.tensor,
    target_weight: tl.tensor,
    noise_weights: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the losses and the examples, in TILE parts each."""
    start, count, margin, rate = tile
    losses, examples = tl.zeros((_TILE,), tl.float32), tl.zeros((_TILE,), tl.float32)
    for first in range(start - margin, start + count + margin, _TILE):
        ids, pairs = _context(text, start, count, first, 2 * _TILE)
        uses = tl.sum(pairs.to(tl.float32), 1)
        weights = pairs.to(tl.float32) * target_weight + uses[:, None] * noise_weights[None, :]
        scores = _scores(model, ids, output_ids, DIM)
        grads, more = _score_grads(scores, weights, offsets, output_ids)
        _update(model, ids, output_ids, grads, grads, rate, DIM)
        losses, examples = losses + more, examples + uses
    return losses, examples


@triton.jit
def _cbow(
    model: tl.tuple,
    offsets: tl.tensor,
    text: tl.tuple,
    tile: tl.tuple,
    output_ids: tl.tensor,
    target_weight: tl.tensor,
    noise_weights: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A mean's score is the mean of its words' scores, so no mean is ever built."""
    start, count, margin, rate = tile
    sums, sizes = tl.zeros((_TILE, 2 * _TILE), tl.float32), tl.zeros((_TILE,), tl.float32)
    for first in range(start - margin, start + count + margin, _TILE):
        ids, pairs = _context(text, start, count, first, _TILE)
        sums = tl.dot(tl.trans(pairs), _scores(model, ids, output_ids, DIM).to(tl.float16), sums)
        sizes += tl.sum(pairs.to(tl.float32), 0)
    examples, shares = tl.minimum(sizes, 1), 1 / tl.maximum(sizes, 1)[:, None]
    is_target = tl.arange(0, _TILE)[:, None] == tl.arange(0, 2 * _TILE)[None, :]
    weights = tl.where(is_target, target_weight, noise_weights[None, :]) * examples[:, None]
    grads, losses = _score_grads(sums * shares, weights, offsets, output_ids)
    for first in range(start - margin, start + count + margin, _TILE):
        ids, pairs = _context(text, start, count, first, _TILE)
        # As in word2vec, every word of a context gets the whole of the mean's change.
        whole = tl.dot(pairs, grads).to(tl.float16)
        shared = tl.dot(pairs, (grads * shares).to(tl.float16)).to(tl.float16)
        _update(model, ids, output_ids, whole, shared, rate, DIM)
    return losses, examples


@triton.jit(do_not_specialize=["size", "length", *Plan._fields])
def _train_tiles(
    inputs: tl.tensor,
    outputs: tl.tensor,
    input_loads: tl.tensor,
    output_loads: tl.tensor,
    offsets: tl.tensor,
    noise: tl.tensor,
    words: tl.tensor,
    lines: tl.tensor,
    reaches: tl.tensor,
    totals: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    tiles: tl.tensor,
    centres: tl.tensor,
    margin: tl.tensor,
    samples: tl.tensor,
    first_rate: tl.tensor,
    last_rate: tl.tensor,
    first_tile: tl.tensor,
    stride: tl.tensor,
    rounds: tl.tensor,
    first_draw: tl.tensor,
    first_turn: tl.tensor,
    last_turn: tl.tensor,
    IS_CBOW: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    model, text = (inputs, outputs, input_loads, output_loads), (words, lines, reaches, length)
    slots = tl.arange(0, 2 * _TILE)
    noise_weights = tl.where(slots < _TILE, 0, samples / (_TILE * rounds))
    losses, examples = tl.zeros((_TILE,), tl.float64), tl.zeros((_TILE,), tl.float64)
    end = tl.minimum(tiles, last_turn)
    for turn in range(first_turn + tl.program_id(0), end, tl.num_programs(0)):
        number = tl.cast(turn, tl.int64)
        start = ((first_tile + number * stride) % tiles * centres).to(tl.int32)
        count = tl.minimum(centres, length - start)
        rate = first_rate + (last_rate - first_rate) * ((number.to(tl.float32) + 0.5) / tiles)
        tile = (start, count, margin, rate)
        targets = tl.load(words + start + slots, slots < count, other=-1)
        for repeat in range(rounds):
            weight = tl.where(repeat == 0, 1.0, 0.0)  # later rounds are for noise alone
            ids = _draw_outputs(targets, noise, size, first_draw + number * rounds + repeat)
            if IS_CBOW:
                more, new = _cbow(model, offsets, text, tile, ids, weight, noise_weights, DIM)
            else:
                more, new = _skipgram(model, offsets, text, tile, ids, weight, noise_weights, DIM)
            losses += more.to(tl.float64)
            examples += (weight * new).to(tl.float64)
    tl.atomic_add(totals, tl.sum(losses), sem="relaxed")
    tl.atomic_add(totals + 1, tl.sum(examples), sem="relaxed")


def train_tiles(
    model: Model, text: Text, plan: Plan, totals: Tensor, is_cbow: bool, programs: int
) -> None:
    """Train on all of `text`, and add the loss and the examples to float64 `totals`."""
    size, dim = model.inputs.shape
    tensors, numbers = (*model, *text, totals), (size, len(text.words), *plan)
    launch(_train_tiles, (programs,), tensors, numbers, (is_cbow, dim), REGISTERS, WARPS)
