"""A fixed list of words: Kaldi's `words.txt`, or a word on each line."""

import re
import unicodedata

from fewmax._app.delimited import split_fields
from fewmax._errors import InputError, option
from fewmax.text.reader import Source, name_of, read_lines
from fewmax.text.tokenizers import UNKNOWN
from fewmax.text.vocabulary import refuse_long_tokens

_NO_WORD = re.compile(rf"</?[sS]>|<eps>|{UNKNOWN}")
_DISAMBIGUATION = re.compile("#[0-9]+")  # Kaldi's symbols for its graphs
_TITLES = re.compile(r"(?i)(word|token|symbol)s? (id|index|count|freq|frequency)")


def read_word_list(source: Source, encoding: str = "utf-8") -> list[str]:
    """Each word once. A number after it, such as an id or a count, is ignored."""
    name, lines = name_of(source), enumerate(read_lines(source, encoding), 1)
    filled = {number: unicodedata.normalize("NFC", line) for number, line in lines if line.strip()}
    words: dict[str, None] = {}
    for (number, line), row in zip(filled.items(), _rows(list(filled.values())), strict=True):
        match row:
            case [word]:
                words[word] = None
            case [word, index] if index.isdecimal():
                if not _DISAMBIGUATION.fullmatch(word):
                    words[word] = None
            case _ if row and (words or not _TITLES.fullmatch(" ".join(row))):
                advice = f". For SentencePiece, give its .model file as {option('tokenizer')}"
                raise InputError(
                    f"{name}, line {number:,}: {option('vocab')} takes a word on each line, and "
                    f"perhaps a whole number after it; got {line!r:.60}"
                    + (advice if name.endswith(".vocab") else "")
                )
    refuse_long_tokens(words, name)
    if not (listed := [word for word in words if not _NO_WORD.fullmatch(word)]):
        raise InputError(f"there are no words in {name}")
    return listed


def _rows(lines: list[str]) -> list[list[str]]:
    """Commas, semicolons and quotes can be parts of words, unless every line has them."""
    for separator in "\t,;":
        if all(separator in line for line in lines):
            return [" ".join(split_fields(line, separator)).split() for line in lines]
    if all(line.startswith('"') for line in lines):
        return [" ".join(split_fields(line.strip(), " ")).split() for line in lines]
    return [line.split() for line in lines]
