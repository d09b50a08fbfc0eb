"""The input rows that subword training keeps, and which words share each.

Buckets that occur in exactly the same words always get the same update. They are trained as one
row, which holds their mean. The n-grams that only one word has join its own row in the same way,
and a bucket that no word has takes no memory.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fewmax.vectors.search import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.subwords.ngrams import Ids, Ngrams, Starts, SubwordTable

# A row with few uses is mostly noise, so in the end it loses up to SHRINKAGE of what it learned,
# and half as much at HALFWAY_USES. That favours the endings and stems that many words share.
SHRINKAGE, HALFWAY_USES = 0.4, 1000


def ngrams_of(settings: Settings) -> Ngrams | None:
    if settings.ngrams is None:
        return None
    shortest, longest = map(int, str(settings.ngrams).split("-"))
    return Ngrams(shortest=shortest, longest=longest, buckets=settings.buckets)


@dataclass(frozen=True, kw_only=True)
class Sharing:
    """A sparse matrix in CSR form, from the trained rows to the words' vectors.

    Word w has the entries from `starts[w]` to `starts[w + 1]`, and Σ share·row is its vector.
    Adding step·x to each of its rows adds x to that vector. Row w belongs to word w alone.
    `buckets` are those in use, and `bucket_rows` are their rows. `members` counts the rows of
    fastText's table that each row stands for.
    """

    ngrams: Ngrams
    starts: Starts
    rows: Ids
    shares: Floats
    steps: Floats
    buckets: Ids
    bucket_rows: Ids
    members: NDArray[np.intp]

    @classmethod
    def of(cls, words: list[str], ngrams: Ngrams) -> Self:
        starts, found = ngrams.hash(words)
        word_ids, counts = np.arange(len(words)), np.diff(starts)
        owners = np.repeat(word_ids, counts)
        buckets, uses = np.unique(found, return_inverse=True)
        # Hash each bucket's set of words, as the sum of a random number for each word.
        keys = np.random.default_rng(0).integers(2**64, size=len(words), dtype=np.uint64)
        sums = np.zeros(len(buckets), np.uint64)
        np.add.at(sums, uses, keys[owners])
        _, firsts, kinds = np.unique(np.append(keys, sums), return_index=True, return_inverse=True)
        row_of = firsts.argsort().argsort()[kinds]  # by first member, whatever the random numbers
        bucket_rows, members = row_of[len(words) :], np.bincount(row_of)
        # One member stands for each row. It is there as often as the word repeats the n-gram.
        is_first = np.zeros(len(row_of), bool)
        is_first[firsts] = True
        kept = is_first[len(words) :][uses]
        owners, rows = (
            np.append(word_ids, owners[kept]),
            np.append(word_ids, bucket_rows[uses[kept]]),
        )
        entries, repeats = np.unique(owners * len(members) + rows, return_counts=True)
        owners, rows = np.divmod(entries, len(members))
        shares = repeats * members[rows] / (counts + 1)[owners]
        steps = repeats / np.bincount(owners, shares * repeats)[owners]  # 1, but for repeats
        return cls(
            ngrams=ngrams,
            starts=np.append(0, np.bincount(owners).cumsum()),
            rows=rows.astype(np.int32),
            shares=shares.astype(np.float32),
            steps=steps.astype(np.float32),
            buckets=buckets,
            bucket_rows=bucket_rows.astype(np.int32),
            members=members,
        )

    def largest_overlap(self) -> float:
        """The mean fraction of a random word's change that reaches a word, at its largest."""
        steps = np.bincount(self.rows, self.steps) / (len(self.starts) - 1)
        return float(np.add.reduceat(self.shares * steps[self.rows], self.starts[:-1]).max())

    def shrunk(self, table: Floats, counts: NDArray[np.int64], start: Floats | None) -> Floats:
        """A copy of `table`, with its rarely used rows moved back towards `start`, or zeros."""
        uses = np.bincount(self.rows, counts.repeat(np.diff(self.starts)))
        losses = (SHRINKAGE / (1 + uses / HALFWAY_USES)).astype(np.float32)[:, None]
        rows = table * (1 - losses)
        if start is not None:
            rows += start * losses
        return rows

    def subwords(self, words: list[str], table: Floats) -> SubwordTable:
        """The model in which every member of a row equals it."""
        places = np.full(self.ngrams.buckets, -1, np.int32)
        places[self.buckets] = self.bucket_rows
        return SubwordTable(
            ngrams=self.ngrams,
            words=words,
            word_rows=table[: len(words)],
            shared=table,
            places=places,
        )
