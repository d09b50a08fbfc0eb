"""A fixed list of words: Kaldi's `words.txt`, or a word on each line."""

import re
import unicodedata

from fewmax._errors import InputError, option
from fewmax.text.reader import Source, name_of, read_lines
from fewmax.text.tokenizers import UNKNOWN

_NO_WORD = re.compile(rf"</?[sS]>|<eps>|{UNKNOWN}")
_DISAMBIGUATION = re.compile("#[0-9]+")  # Kaldi's symbols for its graphs


def read_word_list(source: Source, encoding: str = "utf-8") -> list[str]:
    """Each word once. A number after it, such as an id or a count, is ignored."""
    words: dict[str, None] = {}
    for number, line in enumerate(read_lines(source, encoding), 1):
        match unicodedata.normalize("NFC", line).split():
            case []:
                continue
            case [word]:
                words[word] = None
            case [word, index] if index.isdecimal():
                if not _DISAMBIGUATION.fullmatch(word):
                    words[word] = None
            case _:
                raise InputError(
                    f"{name_of(source)}, line {number:,}: {option('vocab')} takes a word on each "
                    f"line, and perhaps a whole number after it; got {line!r:.60}"
                )
    if not (listed := [word for word in words if not _NO_WORD.fullmatch(word)]):
        raise InputError(f"there are no words in {name_of(source)}")
    return listed
