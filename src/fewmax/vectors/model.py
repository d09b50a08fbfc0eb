"""Words and their vectors: look-up, neighbours and analogies."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fewmax._app.settings import check_count
from fewmax._errors import InputError
from fewmax.text.reader import Source
from fewmax.vectors.evaluation.questions import Pairs, read_questions
from fewmax.vectors.evaluation.scores import score_analogies, score_pairs
from fewmax.vectors.old_pickles import store_of_old_pickle
from fewmax.vectors.results import AnalogyEvaluation, PairEvaluation
from fewmax.vectors.search import Floats, unit
from fewmax.vectors.spellings import unknown_word
from fewmax.vectors.store import Store
from fewmax.vectors.terms import Terms, Word, as_vector, weighted


class Vectors:
    """Word vectors, with queries by cosine similarity. `matrix[i]` is the vector of `words[i]`.

    A whole number stands for the word that `str` makes of it. A model with subwords makes a vector
    for any other word, though that word is not `in` it. Otherwise an unknown word raises an error
    that suggests close spellings, and is both an `InputError` and a `KeyError`.
    """

    def __init__(self, words: Iterable[str], matrix: ArrayLike) -> None:
        spelt, table = [str(word) for word in words], np.asarray(matrix, np.float32)
        if table.ndim != 2 or len(table) != len(spelt) or not table.size:
            raise InputError(
                f"the matrix needs a row for each of {len(spelt)} words, and cannot be "
                f"empty; its shape is {table.shape}"
            )
        self.store = Store(words=spelt, table=table)  # for fewmax's own modules, and not public
        if len(self.store.ids) < len(spelt):
            raise InputError(f"the word {Counter(spelt).most_common(1)[0][0]!r} is repeated")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.store = state["store"] if "store" in state else store_of_old_pickle(state)

    @property
    def words(self) -> list[str]:
        """The words, in the order of their rows."""
        return self.store.words

    @property
    def matrix(self) -> Floats:
        """All vectors, read-only. A mapped or subword model makes them when first asked."""
        return self.store.matrix

    @property
    def dim(self) -> int:
        """The size of a vector."""
        return self.store.dim

    @property
    def ngrams(self) -> tuple[int, int] | None:
        """The least and the most characters of a subword, or None without subwords."""
        subwords = self.store.subwords
        return (subwords.ngrams.shortest, subwords.ngrams.longest) if subwords else None

    def __len__(self) -> int:
        return len(self.words)

    def __iter__(self) -> Iterator[str]:
        return iter(self.words)

    def __contains__(self, word: object) -> bool:
        return self.store.find(word) is not None

    def __getitem__(self, words: Word | Iterable[Word]) -> Floats:
        """A word's vector, or a row for each of several words."""
        if isinstance(words, Iterable) and not isinstance(words, str):
            return self.store.look_up(list(words))
        return self.store.look_up([words])[0]

    def __repr__(self) -> str:
        ngrams = ", ngrams {}-{}".format(*self.ngrams) if self.ngrams else ""
        return f"<Vectors: {len(self):,} words, dim {self.dim}{ngrams}>"

    def index(self, word: Word) -> int:
        """The row of `word` in `matrix`."""
        if (index := self.store.find(word)) is None:
            raise unknown_word(word, self.words)
        return index

    def similarity(self, first: Word, second: Word) -> float:
        """The cosine similarity of two words."""
        one, other = unit(self.store.look_up([first, second]))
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
        return self.most_similar_batch(
            [positive], [negative], topn=topn, restrict_vocab=restrict_vocab
        )[0]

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
        subtracted = [None] * len(added) if negative is None else list(negative)
        if len(added) != len(subtracted):
            raise InputError(
                f"`positive` has {len(added)} queries, and `negative` {len(subtracted)}"
            )
        queries = np.empty((len(added), self.dim), np.float32)
        left_out = list(map(self._sum_terms, added, subtracted, queries))
        found = self.store.nearest(queries, left_out, int(topn), self._count(restrict_vocab))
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
        units = unit(self.store.look_up(given))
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
        words: list[Word] = [*(self.store.split(keys) if isinstance(keys, str) else keys)]
        factors = np.ones(len(words)) if weights is None else np.asarray(weights, float)
        if factors.shape != (len(words),) or not np.isfinite(factors).all():
            raise InputError(f"`weights` needs a finite number for each of {len(words)} words")
        has_vector = self.store.has_vector
        kept = [i for i, word in enumerate(words) if has_vector(word) or not ignore_missing]
        rows, factors = self.store.look_up([words[i] for i in kept]), factors[kept]
        if pre_normalize:
            rows, factors = unit(rows), factors * rows.any(axis=1)
        mean = (factors @ rows / (abs(factors).sum() or 1)).astype(np.float32)
        return unit(mean[None])[0] if post_normalize else mean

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
        count = self._count(restrict_vocab)
        if isinstance(questions, Pairs):
            return score_pairs(self.store, questions, count, subwords)
        return score_analogies(self.store, questions, count)

    def _sum_terms(self, positive: Terms | None, negative: Terms | None, out: Floats) -> list[int]:
        """Write a query's vector to `out`. Returns the rows of its words."""
        total, given = np.zeros(self.dim), []
        for key, weight in weighted(positive, negative):
            if isinstance(key, str | Integral):
                given.append(self.store.find(key))
                key = unit(self.store.look_up([str(key)]))[0]
            total += as_vector(key, self.dim) * np.float64(weight)
        out[:] = as_vector(total, self.dim)
        return [index for index in given if index is not None]

    def _count(self, restrict_vocab: int | None) -> int:
        if restrict_vocab is not None:
            check_count("restrict_vocab", restrict_vocab)
        return min(len(self), int(restrict_vocab or len(self)))


def wrap(store: Store) -> Vectors:
    model = Vectors.__new__(Vectors)
    model.store = store
    return model
