"""The text to train on: its words, their ids, and the subsampling and noise distributions."""

import functools
import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError, option
from fewmax._kernels.cpu.alias import RANDOM_RANGE, build_alias_tables
from fewmax.text.reader import Source
from fewmax.text.sources import names_of, read_text
from fewmax.text.stream import BLOCK_IDS, END_ID, LEFT_OUT, stream_lines, stream_text
from fewmax.text.user_dict import UserDict
from fewmax.text.vocabulary import Ids, too_few_words
from fewmax.vectors.search import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.store import Store
from fewmax.vectors.terms import Word
from fewmax.vectors.training.cpu.windows import LINE_END

Text = Source | Iterable[Source] | Iterable[Iterable[Word]]
Probabilities = NDArray[np.float64]

SHORT_WINDOW = 16
USUAL_SUBSAMPLE = 1e-3
KEEPING_RATIO = 0.41  # subsampling keeps every use of a word if t/f is this, even after rounding


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """`ids` has LINE_END after each line, and lacks the rare words, which `tokens` counts too."""

    words: list[str]
    counts: NDArray[np.int64]
    ids: Ids
    tokens: int
    rare_words: int
    tokenizer: str
    marks: bool

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256("\n".join(self.words).encode())
        digest.update(self.ids.astype("<i4", copy=False).data)
        return digest.hexdigest()

    def keep_probabilities(self, settings: Settings) -> Probabilities:
        """word2vec's subsampling: √(t/f) + t/f for a word of frequency f, at most 1."""
        if not settings.subsample:
            return np.ones(len(self.counts))
        ratio = settings.subsample * self.counts.sum() / self.counts
        return np.minimum(1, np.sqrt(ratio) + ratio)

    def kept_counts(self, settings: Settings) -> Probabilities:
        return self.counts * self.keep_probabilities(settings)

    def choose_subsample(self, settings: Settings) -> float:
        """The default is gensim's, or more if that would drop uses of a word of typical count."""
        if settings.subsample is None:
            shares = self.counts / self.counts.sum()
            typical_share = np.exp(shares @ np.log(shares))
            return max(USUAL_SUBSAMPLE, float(f"{KEEPING_RATIO * typical_share:.2g}"))
        if (kept := self.kept_counts(settings).sum() / self.counts.sum()) < 0.5:
            warnings.warn(
                f"{option('subsample', settings.subsample)} drops {min(1 - kept, 0.99):.0%} of the "
                f"text, which has {len(self.words):,} distinct words. For item ids or a small "
                "vocabulary, leave that setting out",
                stacklevel=3,
            )
        return settings.subsample

    def context_size(self, window: int) -> float:
        """An upper estimate of the number of context words around a centre."""
        if window <= SHORT_WINDOW:
            return window + 1
        squares, last_end = 0.0, -1
        for start in range(0, len(self.ids), BLOCK_IDS):
            ends = start + np.flatnonzero(self.ids[start : start + BLOCK_IDS] == LINE_END)
            squares += np.square(np.diff(ends, prepend=last_end) - 1.0).sum()
            last_end = ends.max(initial=last_end)
        return min(window + 1, squares / int(self.counts.sum()))

    def noise_probabilities(self, settings: Settings) -> Probabilities:
        weights = self.counts ** float(settings.power)
        return weights / weights.sum()

    def alias_table(self, settings: Settings) -> NDArray[np.uint32]:
        """For each word's slot, a threshold out of 2³², and the word that is drawn above it."""
        probabilities = self.noise_probabilities(settings)
        order = np.argsort(-probabilities, kind="stable")
        thresholds, aliases = build_alias_tables(probabilities[order], np.array([0, len(order)]))
        table = np.empty((len(order), 2), np.uint32)
        table[order, 0] = np.minimum(thresholds // (RANDOM_RANGE >> 32), 2**32 - 1)
        table[order, 1] = order[aliases]
        return table

    def offsets(self, settings: Settings) -> Floats | None:
        """What NCE adds to a dot product: a fixed bias of log p(w), minus log Q(w)."""
        if settings.loss != "nce":
            return None
        kept = self.kept_counts(settings)
        expected = settings.samples * self.noise_probabilities(settings)
        return np.log(kept / kept.sum() / expected).astype(np.float32)


def files_or_lines(text: Text) -> tuple[list[Source], Iterable[Any]]:
    """The files that `text` names, or else its lines. One of the two is empty."""
    if isinstance(text, str | os.PathLike):
        return [text], ()
    items = iter(text)
    for first in items:
        if not isinstance(first, str | os.PathLike):
            return [], chain([first], items)
        files: list[Any] = [first, *items]
        if not all(isinstance(file, str | os.PathLike) for file in files):
            raise InputError("give either files or lists of tokens, and not both")
        if isinstance(first, str) and " " in first and not os.path.lexists(first):
            raise InputError(
                f"there is no file {first!r:.80}. If that is text, give each line as a list of "
                "tokens, such as line.split()"
            )
        return files, ()
    raise InputError("there is no text to train on: give files, or lists of tokens")


def load_corpus(
    files: list[Source],
    lines: Iterable[Iterable[Word]],
    settings: Settings,
    encoding: str,
    *,
    field: str | None = None,
    marks: bool = True,
    user_dict: UserDict = (),
    old: Store | None = None,
) -> Corpus:
    """Any word of `old` is kept, however rare, and all of them count towards `max_vocab`."""
    if files:
        blocks = read_text(files, encoding, field)
        stream, tokenizer = stream_text(blocks, settings.tokenizer, marks, user_dict)
        names, tokenizer_name = names_of(files), tokenizer.name
    else:
        stream, names, tokenizer_name = stream_lines(lines), "the text", settings.tokenizer
    counts = stream.counts.copy()
    counts[END_ID] = 0
    if files and " " in stream.tokens:  # some tokenizers keep spaces, which are not words
        counts[stream.tokens.index(" ")] = 0
    if not counts.any():
        raise InputError(f"there are no words in {names}")
    is_old = np.zeros(len(counts), bool)
    if old:
        is_old = np.array([old.find(token) is not None for token in stream.tokens]) & (counts > 0)
    if counts.max() < settings.min_count and not is_old.any():
        raise too_few_words(names, settings.min_count)
    # By falling count and then by spelling, so that ids never depend on the order of reading.
    frequent = np.flatnonzero((counts >= settings.min_count) | is_old).tolist()
    kept = np.array(sorted(frequent, key=stream.tokens.__getitem__))
    kept = kept[np.argsort(-counts[kept], kind="stable")]
    if settings.max_vocab is not None:
        room = settings.max_vocab - (len(old.words) if old else 0)
        kept = kept[is_old[kept] | ((~is_old[kept]).cumsum() <= room)]
    new_ids = np.full(len(counts), LEFT_OUT, np.int32)
    new_ids[kept], new_ids[END_ID] = np.arange(len(kept)), LINE_END
    ids = stream.renumber(new_ids)
    if not _has_neighbours(ids):
        raise InputError(
            f"no line of {names} has two words that occur {settings.min_count} times or more, so "
            f"there is nothing to learn; check {option('tokenizer')}, "
            f"or lower {option('min_count')}"
        )
    return Corpus(
        words=[stream.tokens[i] for i in kept],
        counts=counts[kept],
        ids=ids,
        tokens=int(counts.sum()),
        rare_words=int(np.count_nonzero(counts)) - len(kept),
        tokenizer=tokenizer_name,
        marks=marks,
    )


def _has_neighbours(ids: Ids) -> bool:
    blocks = (ids[start : start + BLOCK_IDS + 1] for start in range(0, len(ids), BLOCK_IDS))
    return any((np.minimum(block[1:], block[:-1]) != LINE_END).any() for block in blocks)
