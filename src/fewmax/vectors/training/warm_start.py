"""`--init`: start from earlier vectors, and merge the result with them.

SGD on new text forgets the old, and moves the words that it meets away from those that it does not.
So the result is first mapped back onto the old space, by the rotation, scale and shift that fit the
words they share. Then each of those words keeps a part of its old vector.
"""

import dataclasses
import functools
import hashlib
from typing import cast

import numpy as np

from fewmax._app.activity import doing
from fewmax._errors import InputError, option
from fewmax.vectors import search
from fewmax.vectors.search import Floats
from fewmax.vectors.settings import Settings
from fewmax.vectors.store import History, Store
from fewmax.vectors.subwords.ngrams import Ids, SubwordTable
from fewmax.vectors.subwords.sharing import Sharing
from fewmax.vectors.training.corpus import Corpus
from fewmax.vectors.training.sweeps import Sweeper

OLD_SHARE = 0.25
# The lengths of word2vec's vectors lie in about this range, which its learning rates suit.
USUAL_LENGTHS = 2.0, 4.0
# A rotation is fitted only to this many shared words for each dimension, or more.
MIN_WORDS_PER_DIMENSION = 4
FITTING_SWEEPS = 4
MAX_NUMBER = 1e30


def adopt_settings(settings: Settings, old: Store) -> Settings:
    """The shape is the old model's. A setting that was changed from its default must agree."""
    fixed = {"dim": old.dim} | (old.subwords.ngrams.as_settings() if old.subwords else {})
    for name, value in fixed.items():
        if getattr(settings, name) not in (value, getattr(Settings, name)):
            raise InputError(
                f"the model of {option('init')} has {option(name, value)}, and not "
                f"{getattr(settings, name)}; leave that setting out"
            )
    return dataclasses.replace(settings, **fixed)  # type: ignore[arg-type]


class WarmStart:
    """A run that starts from `old`. Word `_known[i]` of the text is word `_old_ids[i]` of `old`."""

    def __init__(
        self, old: Store, corpus: Corpus, settings: Settings, sharing: Sharing | None
    ) -> None:
        self._old, self._corpus, self._settings, self._sharing = old, corpus, settings, sharing
        found = np.array([-1 if (i := old.find(word)) is None else i for word in corpus.words])
        # Two spellings can find one old word. The later of them is then new.
        old_ids, firsts = np.unique(found, return_index=True)
        self._old_ids, self._known = old_ids[old_ids >= 0], firsts[old_ids >= 0]
        self._new = np.setdiff1d(np.arange(len(found)), self._known)
        self._vectors = old.rows(self._old_ids)
        if not len(self._known) and not old.subwords:
            raise InputError(
                f"the text has none of the words of {option('init')}, so nothing would tie the "
                f"two together; check its case and {option('tokenizer')}"
            )
        history = old.history
        self._outputs = None
        if history and (history.loss, history.model) == ("ns", settings.model):
            outputs = history.outputs[self._old_ids]
            self._outputs = outputs if outputs.any() else None
        self._weights = np.sqrt(corpus.kept_counts(settings)[self._known])
        self._scale = 1.0
        if self.lacks_outputs and self._vectors.any():
            lengths = np.linalg.norm(self._vectors.astype(float), axis=1)
            length = np.average(lengths, weights=self._weights)
            self._scale = float(np.clip(length, *USUAL_LENGTHS) / length)

    @property
    def lacks_outputs(self) -> bool:
        return self._outputs is None

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of old words, and of new ones."""
        return len(self._old.words), len(self._new)

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256("\n".join(self._old.words).encode("utf-8", "surrogatepass"))
        digest.update(self._vectors.astype("<f4").round(3).tobytes())
        return digest.hexdigest()

    def fill(self, inputs: Floats, outputs: Floats) -> None:
        """Put what the old model knows over the tables of a fresh run."""
        if self._outputs is not None:
            outputs[self._known, : self._old.dim] = self._outputs
        self._fill_inputs(inputs)

    def first_rows(self, shape: tuple[int, ...]) -> Floats:
        """The input table that the run started from, without its random numbers or padding."""
        self._fill_inputs(inputs := np.zeros(shape, np.float32))
        return inputs[:, : self._old.dim]

    def _fill_inputs(self, inputs: Floats) -> None:
        dim = self._old.dim
        if not self._sharing:
            inputs[self._known, :dim] = self._vectors * self._scale
        elif self._old.subwords:
            inputs[:, :dim] = self._old_rows(self._old.subwords, self._sharing) * self._scale
        else:
            self._fit_rows(self._sharing, inputs)

    def _old_rows(self, old: SubwordTable, sharing: Sharing) -> Floats:
        """The mean of each row's members."""
        totals = np.zeros((len(sharing.members), old.shape[1]), np.float32)
        totals[self._known] = old.word_rows[self._old_ids]
        for block in search.blocks(len(sharing.buckets)):
            rows = _without_junk(old.bucket_rows(sharing.buckets[block]))
            np.add.at(totals, sharing.bucket_rows[block], rows)
        totals /= sharing.members[:, None].astype(np.float32)
        return totals

    def _fit_rows(self, sharing: Sharing, table: Floats) -> None:
        """Give whole words subwords, by Kaczmarz's method: each word in turn is made to fit."""
        vectors = np.zeros((len(self._corpus.words), table.shape[1]), np.float32)
        sweeper = Sweeper(sharing, self._corpus, self._settings, vectors, threads=1)
        random = np.random.default_rng(0)
        whole, wanted = np.ones((len(vectors), 2), np.float32), self._vectors * self._scale
        for _ in range(FITTING_SWEEPS):
            vectors[self._known, : self._old.dim] = wanted
            sweeper.spread(random.permutation(len(vectors)), whole, 0 * vectors[0])
        table[:] = sweeper.table
        errors = wanted - vectors[self._known, : self._old.dim]
        table[self._known, : self._old.dim] += (
            errors / sharing.shares[sharing.starts[self._known], None]
        )

    @doing("merging with the old vectors")
    def merge(self, trained: Store) -> Store:
        """The old words in their order, and then the new. An absent word keeps its vector."""
        old, new, history = self._old, self._new, cast(History, trained.history)
        words = old.words + [trained.words[i] for i in new]
        rotation, scale, shift = self._alignment(trained.rows(self._known))

        def aligned(rows: Floats) -> Floats:
            return rows @ (rotation * scale) + shift

        matrix = np.empty((len(words), old.dim), np.float32)
        for block in search.blocks(len(old.words)):
            matrix[block] = old.rows(block)
        places = np.empty(len(trained.words), np.intp)
        places[self._known], places[new] = self._old_ids, np.arange(len(old.words), len(words))
        matrix[places] = aligned(trained.matrix)
        matrix[self._old_ids] += OLD_SHARE * (self._vectors - matrix[self._old_ids])

        counts, outputs = np.zeros(len(words), np.int64), np.zeros_like(matrix)
        if old.history:
            counts[: len(old.words)] = np.minimum(old.history.counts, 2**62)
            if not self.lacks_outputs:
                outputs[: len(old.words)] = old.history.outputs
        counts[places] += history.counts
        outputs[places] = history.outputs @ (rotation / scale)
        tokens = history.tokens + (min(old.history.tokens, 2**62) if old.history else 0)
        history = dataclasses.replace(
            history, counts=np.maximum(1, counts), outputs=outputs, tokens=tokens
        )
        table: search.Table = matrix
        if self._sharing and trained.subwords:
            shared, bucket_places = self._merge_buckets(
                self._sharing, aligned(trained.subwords.shared)
            )
            table = SubwordTable(
                ngrams=self._sharing.ngrams,
                words=words,
                word_rows=matrix,
                shared=shared,
                places=bucket_places,
            )
            for block in search.blocks(len(words)):  # a word's row makes up the rest of its vector
                sums = np.zeros_like(rows := matrix[block])
                rows[:] = rows * (table.add_ngrams(words[block], sums) + 1) - sums
        were_lists = self._corpus.tokenizer == "auto"
        splitting = old.splitting if were_lists else trained.splitting
        return Store(words=words, table=table, history=history, splitting=splitting)

    def _merge_buckets(self, sharing: Sharing, rows: Floats) -> tuple[Floats, Ids | None]:
        """Each bucket in use gets the change of its row. Returns `shared` and `places`."""
        if not (old := self._old.subwords):
            return rows, sharing.subwords(self._corpus.words, rows).places
        # Most buckets of fewmax's own models are zeros, which take no memory.
        blocks = search.blocks(old.ngrams.buckets)
        is_kept = np.concatenate([_without_junk(old.bucket_rows(b)).any(axis=1) for b in blocks])
        is_kept[sharing.buckets] = True
        kept, places = np.flatnonzero(is_kept), np.full(len(is_kept), -1, np.int32)
        places[kept] = np.arange(len(kept))
        shared = np.empty((len(kept), rows.shape[1]), np.float32)
        for block in search.blocks(len(kept)):
            shared[block] = _without_junk(old.bucket_rows(kept[block]))
        rows -= self._old_rows(old, sharing)
        for block in search.blocks(len(sharing.buckets)):
            shared[places[sharing.buckets[block]]] += rows[sharing.bucket_rows[block]]
        return shared, places

    def _alignment(self, new: Floats) -> tuple[Floats, np.float32, Floats]:
        """Procrustes: the rotation, scale and shift that take the known words nearest the old."""
        dim = self._old.dim
        rotation, scale, shift = np.eye(dim), 1 / self._scale, np.zeros(dim)
        if len(new) >= MIN_WORDS_PER_DIMENSION * dim:
            weights = self._weights / self._weights.sum()
            means = [weights @ rows for rows in (new, self._vectors)]
            centred_new, centred_old = (
                (rows - mean.astype(np.float32)) * np.sqrt(weights, dtype=np.float32)[:, None]
                for rows, mean in zip((new, self._vectors), means, strict=True)
            )
            if centred_new.any() and centred_old.any():
                left, _, right = np.linalg.svd(centred_new.T @ centred_old)
                rotation = left @ right
                scale = float(np.linalg.norm(centred_old) / np.linalg.norm(centred_new))
                shift = means[1] - means[0] @ rotation * scale
        return rotation.astype(np.float32), np.float32(scale), shift.astype(np.float32)


def _without_junk(buckets: Floats) -> Floats:
    """fastText can leave a bucket that no word has uninitialised. Such junk becomes zeros."""
    if not buckets.size or -MAX_NUMBER < buckets.min() <= buckets.max() < MAX_NUMBER:
        return buckets
    return np.where((abs(buckets) < MAX_NUMBER).all(axis=1, keepdims=True), buckets, np.float32(0))
