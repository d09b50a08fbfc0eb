"""References, word errors, and how far to trust a gain."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError, option
from fewmax.text.reader import Source, name_of, read_lines
from fewmax.text.tokenizers import Tokenizer

RESAMPLES = 1000
words_of = Tokenizer().split


class References:
    """Lines of `utterance words`. For numbered utterances, as Moses's, also plain lines."""

    def __init__(self, source: Source, encoding: str, first_utterance: str) -> None:
        self.name, self._used = name_of(source), set[str]()
        lines = list(read_lines(source, encoding))
        numbered = ((n, [*line.split(maxsplit=1), ""]) for n, line in enumerate(lines, 1))
        keyed = [(number, fields[0], fields[1]) for number, fields in numbered if fields[0]]
        if first_utterance.isdecimal() and 2 * sum(x[1].isdecimal() for x in keyed) <= len(keyed):
            if first_utterance != "0":
                raise InputError(f"the list does not start at 0, so {self.name} needs its ids")
            keyed = [(index + 1, str(index), line) for index, line in enumerate(lines)]
        self._texts: dict[str, str] = {}
        for number, key, text in keyed:
            if (key := unicodedata.normalize("NFC", key)) in self._texts:
                raise InputError(
                    f"{self.name}, line {number:,}: {key!r:.60} comes twice. A line of "
                    f"{option('references')} is an utterance's id and then its words"
                )
            self._texts[key] = text

    def __len__(self) -> int:
        """The references that have not been taken."""
        return len(self._texts)

    def take(self, name: str) -> str:
        if (name := unicodedata.normalize("NFC", name)) in self._used:
            raise InputError(f"the list has the utterance {name!r:.60} in two places")
        if name not in self._texts:
            raise InputError(f"{self.name} has no line that starts with the id {name!r:.60}")
        self._used.add(name)
        return self._texts.pop(name)


def word_errors(reference: Sequence[str], hypotheses: Sequence[Sequence[str]]) -> list[int]:
    """The edit distance of each, by Myers's bit vectors (1999): a table's column is one int."""
    if not reference:
        return list(map(len, hypotheses))
    places: dict[str, int] = {}
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    every, distances = (1 << len(reference)) - 1, []
    for hypothesis in hypotheses:
        rises, falls = every, 0  # where the distance changes down the column
        for word in hypothesis:
            same = places.get(word, 0) | falls
            diagonal = (((same & rises) + rises) ^ rises) | same
            right_rises = (falls | ~(diagonal | rises)) << 1 | 1
            right_falls = (rises & diagonal) << 1
            rises = (right_falls | ~(diagonal | right_rises)) & every
            falls = right_rises & diagonal & every
        distances.append(len(hypothesis) + rises.bit_count() - falls.bit_count())
    return distances


def gain_interval(gains: NDArray[np.float64], words: NDArray[np.float64]) -> tuple[float, float]:
    """A 95% bootstrap interval for Σ gains / Σ words, over utterances (Bisani & Ney 2004)."""
    generator, rates = np.random.default_rng(0), []
    for _ in range(RESAMPLES):
        drawn = generator.integers(len(gains), size=len(gains))
        rates.append(gains[drawn].sum() / max(words[drawn].sum(), 1))
    low, high = np.percentile(rates, [2.5, 97.5]).tolist()
    return low, high
