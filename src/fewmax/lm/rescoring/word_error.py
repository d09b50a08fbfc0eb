"""Word and character errors, and how far to trust a gain."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fewmax.lm.spelling import MARK, UNSPACED, UNSPACED_CHARACTER
from fewmax.text.tokenizers import Tokenizer

RESAMPLES = 1000
_CHARACTER = re.compile(rf"{MARK.pattern}|\S")
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_prepare = Tokenizer().prepare


def characters_of(text: str) -> list[str]:
    return _CHARACTER.findall(_prepare(text))


def words_of(text: str) -> list[str]:
    """A Chinese character among other words counts as one."""
    return _prepare(text).split() if text.isascii() else _WORD.findall(_prepare(text))


def choose_units(sample: str) -> Callable[[str], list[str]]:
    """Characters for a script without spaces, whose words no two programs divide alike."""
    unspaced = len(UNSPACED_CHARACTER.findall(sample))
    # Letters are counted, and not words, so that the spacing cannot decide.
    others = sum(map(str.isalpha, UNSPACED_CHARACTER.sub("", MARK.sub("", sample))))
    return characters_of if 4 * unspaced > others else words_of


def word_errors(reference: Sequence[str], hypotheses: Sequence[Sequence[str]]) -> list[int]:
    """The edit distance from `reference` to each hypothesis."""
    from rapidfuzz.distance import Levenshtein  # here, since only --references needs it

    return [Levenshtein.distance(reference, hypothesis) for hypothesis in hypotheses]


def gain_interval(gains: NDArray[np.float64], words: NDArray[np.float64]) -> tuple[float, float]:
    """A 95% bootstrap interval for Σ gains / Σ words, over utterances (Bisani & Ney 2004)."""
    generator, rates = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        drawn = generator.integers(len(gains), size=len(gains))
        rates.append(gains[drawn].sum() / max(words[drawn].sum(), 1))
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    return low, high
