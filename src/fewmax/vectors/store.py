"""What a `Vectors` holds. The readers make a `Store`, and the writers and training take one."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from fewmax._app.activity import tracked
from fewmax._app.arrays import all_finite
from fewmax._errors import InputError
from fewmax.text.tokenizers import Tokenizer, make_tokenizer
from fewmax.text.user_dict import UserDict
from fewmax.text.vocabulary import refuse_long_tokens
from fewmax.vectors import search, spellings
from fewmax.vectors.search import Floats
from fewmax.vectors.subwords.ngrams import SubwordTable

KEEP_ALL = 0.999  # stands for a `subsample` of 0, with which fastText would drop every word


@dataclass(frozen=True, kw_only=True)
class History:
    """What a fastText file keeps of training: each word's count and output vector, and settings."""

    counts: NDArray[np.int64]
    outputs: Floats
    tokens: int
    model: str = "skipgram"
    loss: str = "ns"  # fastText's name for it
    window: int = 5
    epochs: int = 5
    min_count: int = 5
    samples: int = 5
    subsample: float = 1e-4


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """How the text of training was split. "auto" means that the caller gave lists of tokens."""

    tokenizer: str = "whitespace"
    user_dict: UserDict = ()

    @property
    def is_default(self) -> bool:
        return self.tokenizer in ("auto", "whitespace")

    @functools.cached_property
    def built(self) -> Tokenizer:
        name = "whitespace" if self.is_default else self.tokenizer
        return make_tokenizer(name, user_dict=self.user_dict)


@dataclass(kw_only=True, eq=False, repr=False)
class Store:
    """Distinct words, and a row of `table` for each. A mapped or subword table makes its rows."""

    words: list[str]
    table: search.Table
    history: History | None = None
    splitting: Splitting = field(default_factory=Splitting)

    def __post_init__(self) -> None:
        self._searched, self._scales = self.table, np.empty(0, np.float32)

    @property
    def dim(self) -> int:
        return self.table.shape[1]

    @property
    def subwords(self) -> SubwordTable | None:
        return self.table if isinstance(self.table, SubwordTable) else None

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.words, range(len(self.words)), strict=True))

    @functools.cached_property
    def matrix(self) -> Floats:
        """All rows. It is read-only, since their lengths are cached."""
        table = self.table
        matrix = table.view() if isinstance(table, np.ndarray) else self.make(len(self.words))
        matrix.flags.writeable = False
        return matrix

    def find(self, word: object) -> int | None:
        """The row of a word or a whole number, in whichever Unicode form the store has it."""
        if not isinstance(word, str | Integral):
            return None
        if (row := self.ids.get(str(word))) is not None:
            return row
        composed = unicodedata.normalize("NFC", str(word))
        return self.ids.get(composed, self._decomposed_ids.get(composed))

    def has_vector(self, word: object) -> bool:
        return isinstance(word, str | Integral) if self.subwords else self.find(word) is not None

    def rows(self, ids: slice | NDArray[np.intp]) -> Floats:
        if isinstance(self.table, np.ndarray) or "matrix" in vars(self):
            return self.matrix[ids]
        return _finite(self.table[ids])

    def make(self, count: int) -> Floats:
        """A new array with the first `count` rows."""
        rows = np.empty((count, self.dim), np.float32)
        for block in tracked("making the vectors", search.blocks(count)):
            rows[block] = self.rows(block)
        return rows

    def look_up(self, words: Sequence[object]) -> Floats:
        """A row for each word. An unseen word gets that of its subwords, or else an error."""
        found = list(map(self.find, words))
        unseen = [word for word, row in zip(words, found, strict=True) if row is None]
        for word in unseen:
            if not self.has_vector(word):
                raise spellings.unknown_word(word, self.words)
        known_rows = self.rows(np.array([row for row in found if row is not None], np.intp))
        if not (self.subwords and unseen):
            return known_rows
        refuse_long_tokens(spelt := list(map(str, unseen)), "the query")
        is_known = np.array([row is not None for row in found])
        rows = np.empty((len(words), self.dim), np.float32)
        rows[is_known], rows[~is_known] = known_rows, _finite(self.subwords.unseen(spelt))
        return rows

    def nearest(
        self, queries: Floats, left_out: list[list[int]], top: int, count: int
    ) -> list[list[tuple[int, float]]]:
        """Each query's `top` rows among the first `count`, with their cosines."""
        if len(self._scales) < count:
            if self.subwords:  # making the vectors anew for each search would take too long
                self._searched = self.matrix if count == len(self.words) else self.make(count)
            blocks = (self._searched[block] for block in search.blocks(count))
            is_unchecked = not isinstance(self._searched, np.ndarray)
            checked = map(_finite, blocks) if is_unchecked else blocks
            self._scales = np.concatenate(list(map(search.inverse_lengths, checked)))
        scales = self._scales[:count]
        return search.nearest(self._searched, scales, queries, left_out, top)

    def split(self, text: str) -> list[str]:
        """The words of a sentence, split as the text of training was."""
        split = self.splitting.built.split
        if not self.splitting.is_default or text.isascii():
            return [word for word in split(text) if word != " "]
        # A word of another tool's file may hold a space that is not ASCII, such as a no-break one.
        words: list[str] = []
        for chunk in re.findall(r"\S+", text, re.ASCII):
            is_whole = not chunk.isascii() and self.find(chunk) is not None
            words += [chunk] if is_whole else split(chunk)
        return words

    @functools.cached_property
    def _decomposed_ids(self) -> dict[str, int]:
        """The rows of the words that are not in NFC, by their NFC."""
        return {
            unicodedata.normalize("NFC", word): row
            for word, row in reversed(self.ids.items())
            if not unicodedata.is_normalized("NFC", word)
        }


def _finite(rows: Floats) -> Floats:
    if not all_finite(rows):
        raise InputError("the vectors hold NaN or infinity, so their file is damaged")
    return rows
