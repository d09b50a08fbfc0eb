"""Words and their vectors: look-up, neighbours and analogies."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fewmax._app.activity import tracked
from fewmax._app.arrays import all_finite
from fewmax._app.settings import check_count
from fewmax._errors import InputError
from fewmax.text.reader import Source
from fewmax.text.tokenizers import Tokenizer, make_tokenizer
from fewmax.text.vocabulary import refuse_long_tokens
from fewmax.vectors import search, spellings
from fewmax.vectors.evaluation import evaluate
from fewmax.vectors.history import History
from fewmax.vectors.ngrams import Floats, Subwords
from fewmax.vectors.questions.reading import read_questions
from fewmax.vectors.results import AnalogyEvaluation, PairEvaluation
from fewmax.vectors.terms import Terms, Word, as_vector, weighted
from fewmax.vectors.tokenizer_file import Splitting


class Vectors:
    """Word vectors, with queries by cosine similarity. `matrix[i]` is the vector of `words[i]`.

    A whole number stands for the word that `str` makes of it. A model with subwords makes a vector
    for any other word, though that word is not `in` it. Otherwise an unknown word raises an error
    that suggests close spellings, and is both an `InputError` and a `KeyError`.
    """

    _table: search.Table | None = None  # makes the rows of a mapped or subword model
    _history: History | None = None
    _splitting: Splitting | None = None
    _searched: tuple[search.Table, Floats] | None = None

    def __init__(self, words: Iterable[str], matrix: ArrayLike) -> None:
        self.words = [str(word) for word in words]
        self.matrix = np.asarray(matrix, np.float32).view()
        self.matrix.flags.writeable = False  # the rows' lengths are cached
        if self.matrix.ndim != 2 or len(self.matrix) != len(self.words) or not self.matrix.size:
            raise InputError(
                f"the matrix needs a row for each of {len(self.words)} words, and cannot be "
                f"empty; its shape is {self.matrix.shape}"
            )
        self._ids = ids_of(self.words)
        if len(self._ids) < len(self.words):
            raise InputError(f"the word {Counter(self.words).most_common(1)[0][0]!r} is repeated")

    @classmethod
    def _of(
        cls,
        words: list[str],
        table: search.Table,
        history: History | None = None,
        ids: dict[str, int] | None = None,
    ) -> Self:
        """Without the checks: the words are distinct, and the table has a row for each."""
        model = cls.__new__(cls)
        model.words, model._ids, model._history = words, ids or ids_of(words), history
        if isinstance(table, np.ndarray):
            model.matrix = table.view()
            model.matrix.flags.writeable = False
        else:
            model._table = table
        return model

    @functools.cached_property
    def matrix(self) -> Floats:
        """All vectors, read-only. A mapped or subword model makes them when first asked."""
        matrix = self._first_rows(len(self))
        matrix.flags.writeable = False
        return matrix

    @property
    def dim(self) -> int:
        """The size of a vector."""
        return (self._table or self.matrix).shape[1]

    @property
    def ngrams(self) -> tuple[int, int] | None:
        """The least and the most characters of a subword, or None without subwords."""
        subwords = self._subwords
        return (subwords.ngrams.shortest, subwords.ngrams.longest) if subwords else None

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return self._find(word) is not None

    def __getitem__(self, words: Word | Iterable[Word]) -> Floats:
        """A word's vector, or a row for each of several words."""
        if isinstance(words, Iterable) and not isinstance(words, str):
            return self._look_up(list(words))
        return self._look_up([words])[0]

    def __repr__(self) -> str:
        ngrams = ", ngrams {}-{}".format(*self.ngrams) if self.ngrams else ""
        return f"<Vectors: {len(self):,} words, dim {self.dim}{ngrams}>"

    def index(self, word: Word) -> int:
        """The row of `word` in `matrix`."""
        if (index := self._find(word)) is None:
            raise spellings.unknown_word(word, self.words)
        return index

    def similarity(self, first: Word, second: Word) -> float:
        """The cosine similarity of two words."""
        one, other = search.unit(self._look_up([first, second]))
        return float(one @ other)

    def near(self, word: Word | ArrayLike, *, top: int = 10) -> list[tuple[str, float]]:
        """The words closest to another word, or to a vector, with their cosines."""
        check_count("top", top)
        return self.most_similar([word], topn=top)

    def analogy(self, a: Word, b: Word, c: Word, *, top: int = 10) -> list[tuple[str, float]]:
        """Answers to "a is to b as c is to ?": the words closest to b − a + c, as unit vectors."""
        check_count("top", top)
        return self.most_similar([b, c], [a], topn=top)

    def most_similar(
        self,
        positive: Terms | None = None,
        negative: Terms | None = None,
        topn: int = 10,
        *,
        restrict_vocab: int | None = None,
    ) -> list[tuple[str, float]]:
        """The words closest to the sum of `positive` less that of `negative`, with their cosines.

        Args:
            positive: a word, a vector, or a list of them. A word counts as its unit vector, and
                is left out of the answer. A pair `(word, weight)` scales it.
            negative: the same.
            topn: how many words.
            restrict_vocab: answer from this many first words, which are the most frequent.
        """
        options: dict[str, Any] = {"topn": topn, "restrict_vocab": restrict_vocab}
        return self.most_similar_batch([positive], [negative], **options)[0]

    def most_similar_batch(
        self,
        positive: Iterable[Terms | None],
        negative: Iterable[Terms | None] | None = None,
        *,
        topn: int = 10,
        restrict_vocab: int | None = None,
    ) -> list[list[tuple[str, float]]]:
        """`most_similar` for each item of `positive` and `negative`, many times as fast as a loop.

        `positive` may be a list of words, or a matrix with a query in each row.
        """
        check_count("topn", topn)
        if isinstance(positive, str) or isinstance(negative, str):
            raise InputError("give a list with an item for each query, and not one word")
        added = list(positive)
        taken = [None] * len(added) if negative is None else list(negative)
        if len(added) != len(taken):
            raise InputError(f"`positive` has {len(added)} queries, and `negative` {len(taken)}")
        queries = np.empty((len(added), self.dim), np.float32)
        left_out = list(map(self._sum_terms, added, taken, queries))
        found = self._nearest(queries, left_out, int(topn), restrict_vocab)
        return [[(self.words[index], cosine) for index, cosine in best] for best in found]

    def similar_by_vector(
        self, vector: ArrayLike, topn: int = 10, *, restrict_vocab: int | None = None
    ) -> list[tuple[str, float]]:
        """The words closest to a vector, with their cosines."""
        query = as_vector(vector, self.dim)
        return self.most_similar([query], topn=topn, restrict_vocab=restrict_vocab)

    def doesnt_match(self, words: Iterable[Word]) -> str:
        """The odd one out: the word that is furthest from the mean of their unit vectors."""
        if isinstance(words, str) or len(given := list(words)) < 2:
            raise InputError("give a list of two or more words")
        units = search.unit(self._look_up(given))
        return str(given[int((units @ units.mean(0)).argmin())])

    def get_mean_vector(
        self,
        keys: str | Iterable[Word],
        weights: ArrayLike | None = None,
        *,
        pre_normalize: bool = True,
        post_normalize: bool = False,
        ignore_missing: bool = True,
    ) -> Floats:
        """A sentence's mean vector. It is zeros if none of its words has a vector.

        Args:
            keys: its words. A string is split as the text of training was, or else at whitespace.
            weights: a number for each word.
            pre_normalize: take the mean of unit vectors, as fastText does.
            post_normalize: scale the mean to length 1.
            ignore_missing: leave out unknown words, which otherwise raise an error.
        """
        words: list[Word] = [*(self._split(keys) if isinstance(keys, str) else keys)]
        factors = np.ones(len(words)) if weights is None else np.asarray(weights, float)
        if factors.shape != (len(words),) or not np.isfinite(factors).all():
            raise InputError(f"`weights` needs a finite number for each of {len(words)} words")
        kept = [i for i, word in enumerate(words) if self._serves(word) or not ignore_missing]
        rows, factors = self._look_up([words[i] for i in kept]), factors[kept]
        if pre_normalize:
            rows, factors = search.unit(rows), factors * rows.any(axis=1)
        mean = (factors @ rows / (abs(factors).sum() or 1)).astype(np.float32)
        return search.unit(mean[None])[0] if post_normalize else mean

    def evaluate(
        self,
        file: Source,
        *,
        encoding: str = "utf-8",
        restrict_vocab: int | None = None,
        subwords: bool = True,
        columns: Sequence[int] | None = None,
    ) -> PairEvaluation | AnalogyEvaluation:
        """Score the vectors on a file of `word word rating` lines, or of `a b c answer` lines.

        Case is ignored. A line with an unknown word is left out, and is not counted as covered.
        Words past the first `restrict_vocab` are unknown. A model with subwords covers every rated
        pair, unless `subwords` is false. `columns` numbers those of the words and the rating, or of
        the four words, from 1. A file with titles or a common layout needs none.
        """
        questions = read_questions(file, encoding, columns)
        return evaluate(self, questions, self._count(restrict_vocab), subwords)

    @property
    def _subwords(self) -> Subwords | None:
        return self._table if isinstance(self._table, Subwords) else None

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        name, user_dict = self._splitting or Splitting("whitespace")
        return make_tokenizer(name, user_dict=user_dict)

    def _split(self, text: str) -> list[str]:
        if self._splitting or text.isascii():
            return [word for word in self._tokenizer.split(text) if word != " "]
        # A word of another tool's file may hold a space that is not ASCII, such as a no-break one.
        words: list[str] = []
        for field in re.findall(r"\S+", text, re.ASCII):
            words += (
                [field] if not field.isascii() and field in self else self._tokenizer.split(field)
            )
        return words

    def _serves(self, word: object) -> bool:
        return word in self or bool(self._subwords and isinstance(word, str | Integral))

    def _find(self, word: object) -> int | None:
        if not isinstance(word, str | Integral):
            return None
        if (index := self._ids.get(str(word))) is not None:
            return index
        composed = unicodedata.normalize("NFC", str(word))
        return self._ids.get(composed, self._decomposed_ids.get(composed))

    @functools.cached_property
    def _decomposed_ids(self) -> dict[str, int]:
        return spellings.decomposed_ids(self._ids)

    def _rows(self, ids: Any) -> Floats:
        if self._table is None or "matrix" in vars(self):
            return self.matrix[ids]
        return _finite(self._table[ids])

    def _first_rows(self, count: int) -> Floats:
        rows = np.empty((count, self.dim), np.float32)
        for block in tracked("making the vectors", search.blocks(count)):
            rows[block] = self._rows(block)
        return rows

    def _look_up(self, words: Sequence[Word]) -> Floats:
        found = [self._find(word) if self._serves(word) else self.index(word) for word in words]
        ids = np.array([index for index in found if index is not None], np.intp)
        if not self._subwords or len(ids) == len(words):
            return self._rows(ids)
        is_known = np.array([index is not None for index in found])
        rows = np.empty((len(words), self.dim), np.float32)
        rows[is_known] = self._rows(ids)
        unseen = [str(word) for word, known in zip(words, is_known, strict=True) if not known]
        refuse_long_tokens(unseen, "the query")
        rows[~is_known] = _finite(self._subwords.unseen(unseen))
        return rows

    def _sum_terms(self, positive: Terms | None, negative: Terms | None, out: Floats) -> list[int]:
        """Write a query's vector to `out`. Returns the rows of its words."""
        total, given = np.zeros(self.dim), []
        for key, weight in weighted(positive, negative):
            if isinstance(key, str | Integral):
                given.append(self._find(key))
                key = search.unit(self._look_up([str(key)]))[0]
            total += as_vector(key, self.dim) * np.float64(weight)
        out[:] = as_vector(total, self.dim)
        return [index for index in given if index is not None]

    def _count(self, restrict_vocab: int | None) -> int:
        if restrict_vocab is not None:
            check_count("restrict_vocab", restrict_vocab)
        return min(len(self), int(restrict_vocab or len(self)))

    def _nearest(
        self, queries: Floats, left_out: list[list[int]], top: int, restrict_vocab: int | None
    ) -> list[list[tuple[int, float]]]:
        count, searched = self._count(restrict_vocab), self._searched
        if searched is None or len(searched[1]) < count:
            table = self._table or self.matrix
            if self._subwords:  # making the vectors anew for each search would take too long
                table = self.matrix if count == len(self) else self._first_rows(count)
            blocks = (_finite(table[b]) if self._table else table[b] for b in search.blocks(count))
            scales = list(map(search.inverse_lengths, blocks))
            searched = self._searched = table, np.concatenate(scales)
        return search.nearest(searched[0], searched[1][:count], queries, left_out, top)


def ids_of(words: list[str]) -> dict[str, int]:
    return dict(zip(words, range(len(words)), strict=True))


def _finite(rows: Floats) -> Floats:
    if not all_finite(rows):
        raise InputError("the vectors hold NaN or infinity, so their file is damaged")
    return rows
