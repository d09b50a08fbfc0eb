"""Score lines of text, given a function that scores ids."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from fewmax.lm.results import END_OF_LINE_LABEL, LineScore
from fewmax.lm.spelling import Spelling
from fewmax.text.tokenizers import UNKNOWN, Tokenizer
from fewmax.text.vocabulary import END_OF_LINE, Ids, Vocabulary, refuse_long_tokens

Rows = NDArray[np.intp]
Floats = NDArray[np.float32]
# Takes an end token and then lines that each close with one. Scores every id but the first.
IdScorer = Callable[[Ids], Floats]

MAX_LOG_SHARE = math.log(1e-7)
PSEUDOCOUNT = 0.1
_LINE_END = re.compile("\r\n?|\n")


class TextScorer:
    """Respells and splits text for a model, and adds the unknown words' shares to its scores."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self.unknown_words = UnknownWords(vocabulary)
        self.spelling = Spelling(tokenizer, vocabulary)

    def score(
        self, texts: Iterable[str], score_ids: IdScorer, verbatim: bool = False
    ) -> list[LineScore]:
        """A text of several lines gets the sum of their scores."""
        is_text, texts = isinstance(texts, str), list(texts)
        if is_text or not all(isinstance(text, str) for text in texts):
            raise TypeError("score takes a list of lines, each a string: use score([line])")
        if not texts:
            return []
        grouped = list(map(_lines_of, texts))
        lines = [line if verbatim else self.spelling(line) for group in grouped for line in group]
        split = self._tokenizer.split_all(lines)
        ids, shares, bounds = self.encode_lines(split)
        bounds = bounds[np.cumsum([0, *map(len, grouped)])]
        scores, is_unknown = score_ids(ids) + shares, ids[1:] == self._vocabulary.unknown_id
        totals = np.add.reduceat(scores, bounds[:-1]).tolist()
        unknown = np.add.reduceat(is_unknown, bounds[:-1], dtype=int).tolist()
        tokens = list(chain.from_iterable((*line, END_OF_LINE_LABEL) for line in split))
        token_scores, spans = scores.tolist(), starmap(slice, pairwise(bounds.tolist()))
        return [
            LineScore(score=total, tokens=tokens[span], token_scores=token_scores[span], unknown=n)
            for total, span, n in zip(totals, spans, unknown, strict=True)
        ]

    def encode(self, tokens: Sequence[str]) -> tuple[Ids, NDArray[np.float64]]:
        """The ids, and what each token adds to its id's score: 0, unless it is unknown."""
        ids = self._vocabulary.encode(tokens)
        unknown, shares = np.flatnonzero(ids == self._vocabulary.unknown_id), np.zeros(len(ids))
        words = [tokens[place] for place in unknown.tolist()]
        refuse_long_tokens(words, "the text")
        shares[unknown] = self.unknown_words.log_shares(words)
        return ids, shares

    def encode_lines(self, split: list[list[str]]) -> tuple[Ids, NDArray[np.float64], Rows]:
        """The ids for an `IdScorer`, what each but the first adds, and their `line_bounds`."""
        tokens = [END_OF_LINE]
        for line in split:
            tokens += line
            tokens.append(END_OF_LINE)
        ids, shares = self.encode(tokens)
        return ids, shares[1:], line_bounds(ids, self._vocabulary.end_id)


def _lines_of(text: str) -> list[str]:
    lines = _LINE_END.split(text)
    return lines if lines[-1] or len(lines) == 1 else lines[:-1]


def line_bounds(ids: Ids, end_id: int) -> Rows:
    """Line i is predicted from `ids[bounds[i] : bounds[i + 1]]`."""
    return np.flatnonzero(ids == end_id)


class UnknownWords:
    """Divides the probability of `<unk>` among unknown words, by that of their spellings.

    Spellings follow a byte bigram model of the vocabulary, so the shares sum to at most 1. With
    equal shares, one long string of junk would outscore a sentence.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def log_shares(self, words: list[str]) -> NDArray[np.float64]:
        """`<unk>` itself has no spelling, and gets the largest share."""
        if not words:
            return np.empty(0)
        pairs = _byte_pairs(word.replace(END_OF_LINE, " ") for word in words)
        starts = np.flatnonzero(pairs >> 8 == ord(END_OF_LINE))
        spelled = np.add.reduceat(self._log_probs[pairs], starts)
        spelled[[word == UNKNOWN for word in words]] = 0
        return np.minimum(spelled, MAX_LOG_SHARE)

    @functools.cached_property
    def _log_probs(self) -> NDArray[np.float64]:
        """log p(second byte | first byte), for each pair."""
        words = (word for word in self._vocabulary.tokens if word not in (END_OF_LINE, UNKNOWN))
        counts = np.bincount(_byte_pairs(words), minlength=1 << 16).reshape(256, 256) + PSEUDOCOUNT
        return np.log(counts / counts.sum(1, keepdims=True)).reshape(-1)


def _byte_pairs(words: Iterable[str]) -> NDArray[np.uint16]:
    """Each two neighbouring bytes as one number, with END_OF_LINE before and after every word."""
    text = END_OF_LINE.join(["", *words, ""]).encode("utf-8", "surrogatepass")
    codes = np.frombuffer(text, np.uint8).astype(np.uint16)
    return codes[:-1] * np.uint16(256) + codes[1:]
