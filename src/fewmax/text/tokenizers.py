"""Split a line into tokens, and join tokens back into a line."""

import functools
import re
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

UNKNOWN = "<unk>"
TOKENIZERS = ("whitespace", "words", "chars")
APOSTROPHES = "['’]"

# Thai, Lao, Burmese, Khmer, kana and Chinese characters: scripts with no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_ATTACHED_PUNCTUATION = re.compile(r"[^\W\d_]{2}[.,;:!?]+[\"'”’)]*$")
_CHARACTER = re.compile(f"{UNKNOWN}|.")


@functools.cache
def letter_pattern() -> str:
    # `\w` leaves out combining marks, and would cut a Hindi or Arabic word at each vowel.
    characters = map(chr, range(min(sys.maxunicode, 0xFFFF)))
    marks = "".join(c for c in characters if unicodedata.category(c)[0] == "M")
    return rf"[\w{marks}\u200c\u200d]+"


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    letters = letter_pattern()
    return re.compile(rf"{UNKNOWN}|{letters}(?:{APOSTROPHES}{letters})*|\S")


@dataclass(frozen=True)
class Tokenizer:
    """One of TOKENIZERS. Text is first brought to Unicode's composed form, NFC.

    "whitespace" splits at spaces only. "words" also splits off punctuation. "chars" makes a token
    of each character, with a run of spaces as one.
    """

    name: str

    def split(self, line: str) -> list[str]:
        line = unicodedata.normalize("NFC", line)
        if self.name == "whitespace":
            return line.split()
        if self.name == "words":
            return _word_pattern().findall(line)
        return _CHARACTER.findall(" ".join(line.split()))

    def join(self, tokens: Iterable[str]) -> str:
        return ("" if self.name == "chars" else " ").join(tokens)


def choose_tokenizer(sample: str) -> str:
    """The tokenizer that suits text like `sample`."""
    chunks = unicodedata.normalize("NFC", sample).split()
    length = sum(map(len, chunks))
    if len(_UNSPACED.findall(sample)) > length / 3 and length > 4 * len(chunks):
        return "chars"
    # Prose ends about one word in ten with punctuation. Tokenised text has only abbreviations.
    attached = sum(bool(_ATTACHED_PUNCTUATION.search(chunk[-8:])) for chunk in chunks)
    return "words" if attached > 0.02 * len(chunks) else "whitespace"
