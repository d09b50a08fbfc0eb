"""Find copies of the validation text in the training text, by hashes of passages and of lines.

Short sentences recur by chance, and a model should learn them. So a passage counts only if it is
too long for that, and single lines only if more of them recur than the training text predicts.
"""

import math
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fewmax.text.stream import END_ID, Stream

Hashes = NDArray[np.uint64]
Spans = NDArray[np.intp]  # (spans, 2): each one's start and end

WINDOWS = (32, 64, 128, 256, 512, 1024)  # tokens
MIN_SHARE, FEW_TOKENS = 0.02, 128  # of the validation text
BLOCK_TOKENS, OVERLAP = 1 << 18, WINDOWS[-1]
_BASE = 0x9E3779B97F4A7C15


def copied_passages(text: Stream, valid: Stream) -> Spans:
    """The stretches of `text` that `valid` has too."""
    spans = [np.empty((0, 2), np.intp)]
    if window := _safe_window(valid):
        wanted = _distinct_windows(valid, window)
        for block in _blocks(text):
            starts = np.flatnonzero(_among(block.windows(window), wanted)) + block.start
            spans.append(merged(np.stack([starts, starts + window], 1)))
    return merged(np.concatenate(spans))


def copied_lines(text: Stream, valid: Stream) -> Spans:
    """The lines that `text` has once and `valid` has too, if they are too many for chance.

    By Good and Turing, a fresh line is among those seen once about as often as a line of the text
    is among those seen twice.
    """
    valid_lines = np.concatenate([block.lines()[0] for block in _blocks(valid)])
    lines, counts = np.unique(
        np.concatenate([block.lines()[0] for block in _blocks(text)]), return_counts=True
    )
    shared = np.intersect1d(lines[counts == 1], valid_lines)
    expected = len(valid_lines) * 2 * np.count_nonzero(counts == 2) / max(1, counts.sum())
    if len(shared) <= expected + 4 * math.sqrt(expected) + MIN_SHARE * len(valid_lines):
        return np.empty((0, 2), np.intp)
    found = (block.lines() for block in _blocks(text))
    return np.concatenate([spans[_among(hashes, shared)] for hashes, spans in found])


def merged(spans: Spans) -> Spans:
    """The same tokens, in order and without overlaps."""
    if not len(spans):
        return spans
    starts, ends = spans[np.argsort(spans[:, 0], kind="stable")].T
    ends = np.maximum.accumulate(ends)
    is_gap = starts[1:] > ends[:-1]
    return np.stack([starts[np.append(True, is_gap)], ends[np.append(is_gap, True)]], 1)


def is_leak(copied: int, validation_size: int) -> bool:
    """Whether more tokens are copied than the stock phrases that any two texts share."""
    return copied > max(MIN_SHARE * validation_size, min(FEW_TOKENS, validation_size // 2))


def size_of(spans: Spans) -> int:
    return int(np.diff(spans).sum())


def _safe_window(valid: Stream) -> int | None:
    """Four times the length at which passages stop recurring. None if the text only repeats."""
    for window in WINDOWS:
        distinct, shorter = (len(_distinct_windows(valid, n)) for n in (window, window // 4))
        if distinct and 4 * shorter >= len(valid.ids) and shorter >= 0.9 * distinct:
            return window
    return None


def _distinct_windows(stream: Stream, window: int) -> Hashes:
    return np.unique(np.concatenate([block.windows(window) for block in _blocks(stream)]))


def _among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    return ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes


class _Block:
    """Prefix sums of a polynomial hash, modulo 2⁶⁴. They run on a little into the next block."""

    def __init__(self, stream: Stream, keys: Hashes, powers: Hashes, start: int) -> None:
        self.start, self._ids = start, stream.ids[start : start + BLOCK_TOKENS + OVERLAP]
        self._starts_a_line = not start or stream.ids[start - 1] == END_ID
        self._inverses, terms = powers[1], keys[self._ids] * powers[0, : len(self._ids)]
        self._sums = np.append(np.uint64(0), terms.cumsum())

    def windows(self, length: int) -> Hashes:
        starts = np.arange(min(BLOCK_TOKENS, len(self._ids) - length + 1))
        return self._hashes(starts, starts + length)

    def lines(self) -> tuple[Hashes, Spans]:
        """The hashes and spans of the lines that start in this block, and are not blank."""
        bounds = np.append(0, np.flatnonzero(self._ids == END_ID) + 1)[not self._starts_a_line :]
        spans = np.stack([bounds[:-1], bounds[1:]], 1)
        spans = spans[(spans[:, 0] < BLOCK_TOKENS) & (np.diff(bounds) > 1)]
        return self._hashes(*spans.T), spans + self.start

    def _hashes(self, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> Hashes:
        return (self._sums[ends] - self._sums[starts]) * self._inverses[starts]


def _blocks(stream: Stream) -> Iterator[_Block]:
    """A token's key comes from its spelling in lower case, so two streams agree on it."""
    spellings = (token.lower().encode("utf-8", "surrogatepass") for token in stream.tokens)
    keys = np.fromiter(map(zlib.crc32, spellings), np.uint64)
    bases = np.array([[_BASE], [pow(_BASE, -1, 2**64)]], np.uint64)
    powers = bases.repeat(min(len(stream.ids), BLOCK_TOKENS + OVERLAP), 1).cumprod(1)
    for start in range(0, len(stream.ids), BLOCK_TOKENS):
        yield _Block(stream, keys, powers, start)
