"""A user's words for the Chinese segmenter, in jieba's format: `word [frequency] [tag]`."""

import re
import unicodedata
import warnings
from itertools import compress, count
from typing import Any

from fewmax._app.delimited import split_fields
from fewmax._errors import InputError, option
from fewmax.text.reader import Source, name_of, read_lines

# Words in the file's order, each with its frequency or None. JSON stores it as a list of pairs.
UserDict = tuple[tuple[str, int | None], ...]

MAX_FREQUENCY, MAX_WORD_CHARACTERS, MAX_CAPTIONS = 2**40, 256, 4
# What follows the word. A spreadsheet may have made 5 into 5.0.
_DETAILS = re.compile(r"(?:(\d+)(?:\.0?)?(?: |$))?[A-Za-z]*")
_OTHER_NUMBER = re.compile(r"-?\d[-+.,\dE]*( \d{3})*( [A-Za-z]+)?", re.IGNORECASE)
_FORM = "a line is a word, and then perhaps a whole frequency and a tag"
_TITLES = re.compile(r"(?i)(word|term|token)s?( freq(uency)?| count)?( tag| pos)?")
_JOINED_BY_JIEBA = re.compile(r"[\u4e00-\u9fd5A-Za-z0-9+#&._%-]+")
_SEPARATOR = re.compile("[,，。]")  # a long text is cut into blocks at these


def read_user_dict(source: Source, encoding: str = "utf-8") -> UserDict:
    name, entries, skipped = name_of(source), list[tuple[str, int | None]](), list[str]()
    lines = {n: line for n, line in enumerate(read_lines(source, encoding), 1) if line.strip()}
    separator = next((sign for sign in ",;|" if all(sign in line for line in lines.values())), " ")
    for number, line in lines.items():
        tidy = " ".join(unicodedata.normalize("NFC", line).split())
        if not (fields := " ".join(split_fields(tidy, separator)).split()):
            continue
        word, details = fields[0], _DETAILS.fullmatch(" ".join(fields[1:]))
        if len(word) > MAX_WORD_CHARACTERS:
            raise InputError(
                f"{name}, line {number:,}: a word of {option('user_dict')} is longer than the "
                f"limit of {MAX_WORD_CHARACTERS} characters; it starts {word[:20]!r}"
            )
        if len(entries) < MAX_CAPTIONS and len(fields) > 1 and _TITLES.fullmatch(" ".join(fields)):
            entries, skipped = [], []  # what stands above the titles is a caption
        elif (
            not details
            and _OTHER_NUMBER.fullmatch(" ".join(fields[1:]))
            and (separator != " " or not fields[1].isdecimal())
        ):
            raise InputError(
                f"{name}, line {number:,}: {line!r:.60}; write its frequency in plain digits"
            )
        elif not details or _SEPARATOR.search(word):
            skipped.append(f"line {number:,}: {line!r:.60}")
        else:
            digits = details[1] and (details[1].lstrip("0")[:20] or "0")
            entries.append((word, min(int(digits), MAX_FREQUENCY) if digits else None))
    if len(skipped) >= len(entries):
        problem = f", {skipped[0]}" if skipped else " has no words"
        raise InputError(f"{name}{problem}; in {option('user_dict')}, {_FORM}")
    if skipped:
        warnings.warn(
            f"{name}, {skipped[0]}: {_FORM}, and a word cannot hold a space, a comma or 。; "
            f"lines skipped for that: {len(skipped):,}",
            stacklevel=2,
        )
    return tuple(entries)


def user_dict_from_json(pairs: object) -> UserDict:
    """Raises `ValueError` unless `pairs` is what JSON made of a `UserDict`."""
    if not isinstance(pairs, list) or not all(map(_is_entry, pairs)):
        raise ValueError("its user dictionary must be pairs of a word and a frequency")
    return tuple(map(tuple, pairs))


def _is_entry(pair: object) -> bool:
    match pair:
        case [str(word), int() | None as frequency]:
            is_word = word.encode("utf-8", "replace").decode() == word and word.split() == [word]
            return is_word and 0 <= (frequency or 0) <= MAX_FREQUENCY
    return False


class Segmenter:
    """Cuts Chinese into words with rjieba, to which it adds a user's dictionary."""

    def __init__(self, user_dict: UserDict) -> None:
        import rjieba

        self._jieba: Any = rjieba.Jieba() if user_dict else rjieba
        for word, frequency in user_dict:
            self._jieba.add_word(word, frequency, None)
        # jieba cuts at `·`, `/` or a Greek letter before it consults its dictionary, so words that
        # hold such characters are found first, with a trie.
        self._trie: dict[str, Any] = {}
        for word, frequency in dict(user_dict).items():
            if frequency != 0 and not _JOINED_BY_JIEBA.fullmatch(word):
                node = self._trie
                for character in word:
                    node = node.setdefault(character, {})
                node[""] = None  # a word ends here

    def cut(self, text: str) -> str:
        """The text with spaces between its words."""
        words, done = [], 0
        for start in compress(count(), map(self._trie.__contains__, text)) if self._trie else ():
            if start >= done and (end := self._end_of_word(text, start)) > start:
                words += [*self._jieba.cut(text[done:start]), text[start:end]]
                done = end
        return " ".join([*words, *self._jieba.cut(text[done:])])

    def _end_of_word(self, text: str, start: int) -> int:
        """Where the longest word of the trie ends, or `start` if none begins there."""
        node, end = self._trie, start
        for place in range(start, len(text)):
            if text[place] not in node:
                break
            node = node[text[place]]
            end = place + 1 if "" in node else end
        return end
