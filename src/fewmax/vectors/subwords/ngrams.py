"""fastText's subwords: a word's vector is the mean of its own row and its n-grams' rows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewmax.vectors.search import Floats

Ids = NDArray[np.int32]
Starts = NDArray[np.int64]

END_OF_SENTENCE = "</s>"  # fastText gives it no n-grams


@dataclass(frozen=True, kw_only=True)
class Ngrams:
    """The lengths of n-grams, in characters, and the number of buckets that they hash into.

    `misspelt` has the bytes of any word that is not valid in `encoding`.
    """

    shortest: int
    longest: int
    buckets: int
    encoding: str = "utf-8"
    misspelt: dict[str, bytes] = dataclasses.field(default_factory=dict)

    def as_settings(self) -> dict[str, object]:
        return {"ngrams": f"{self.shortest}-{self.longest}", "buckets": self.buckets}

    def spell(self, word: str) -> bytes:
        return self.misspelt.get(word) or word.encode(self.encoding, "backslashreplace")

    def hash(self, words: Sequence[str]) -> tuple[Starts, Ids]:
        """Returns `starts, found`: word i has the buckets `found[starts[i]:starts[i + 1]]`."""
        from fewmax.vectors.subwords.kernels import hash_ngrams

        spelt = [b"" if word == END_OF_SENTENCE else b"<%b>" % self.spell(word) for word in words]
        bounds = np.append(0, np.fromiter(map(len, spelt), np.int64, len(spelt)).cumsum())
        text, starts = np.frombuffer(b"".join(spelt), np.int8), np.zeros_like(bounds)
        found = np.empty(len(text) * (self.longest - self.shortest + 1), np.int32)
        hash_ngrams(text, bounds, (self.shortest, self.longest), self.buckets, starts, found)
        return starts, found[: starts[-1]]


@dataclass(frozen=True, kw_only=True)
class SubwordTable:
    """Indexing gives the vectors of `words`, as an array would. `unseen` gives any other word's.

    Word i has the row `word_rows[i]`. Bucket b has the row `shared[places[b]]`, or zeros at
    place −1. Without `places`, it has the row `shared[b]`.
    """

    ngrams: Ngrams
    words: list[str]
    word_rows: Floats
    shared: Floats
    places: Ids | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.word_rows.shape

    def __getitem__(self, ids: slice | NDArray[np.intp]) -> Floats:
        words = self.words[ids] if isinstance(ids, slice) else [self.words[i] for i in ids]
        vectors = np.array(self.word_rows[ids], order="C")
        vectors /= self.add_ngrams(words, vectors) + 1
        return vectors

    def unseen(self, words: Sequence[str]) -> Floats:
        """The means of the n-grams alone. As in fastText, a word too short for any gets zeros."""
        vectors = np.zeros((len(words), self.shape[1]), np.float32)
        vectors /= np.maximum(1, self.add_ngrams(words, vectors))
        return vectors

    def add_ngrams(self, words: Sequence[str], totals: Floats) -> Floats:
        """Add each word's n-grams to its row of `totals`. Returns their numbers, as a column."""
        from fewmax.vectors.subwords.kernels import add_rows

        (starts, found), table = self.ngrams.hash(words), self.shared.view()
        table.flags.writeable = False  # as a mapped one is, so that one kernel serves both
        add_rows(table, starts, found if self.places is None else self.places[found], totals)
        return np.diff(starts).astype(np.float32)[:, None]

    def bucket_rows(self, buckets: Any) -> Floats:
        if self.places is None:
            return self.shared[buckets]
        places = self.places[buckets]
        rows = np.zeros((len(places), self.shape[1]), np.float32)
        rows[places >= 0] = self.shared[places[places >= 0]]
        return rows
