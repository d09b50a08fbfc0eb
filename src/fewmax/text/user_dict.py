"""A user's words for the Chinese segmenter, in jieba's format: `word [frequency] [tag]`."""

import re
import unicodedata
import warnings
from typing import Any

from fewmax._errors import InputError, option
from fewmax.text.reader import Source, name_of, read_lines

# Words in the file's order, each with its frequency or None. JSON stores it as a list of pairs.
UserDict = tuple[tuple[str, int | None], ...]

MAX_FREQUENCY = 2**40
_ENTRY = re.compile(r"(.+?)(?:\s+([0-9]+))?(?:\s+[A-Za-z]+)?")
_JOINED_BY_JIEBA = re.compile(r"[\u4e00-\u9fd5A-Za-z0-9+#&._%-]+")
_SEPARATOR = re.compile(r"[\s,，。]")  # a long text is cut into blocks at these


def read_user_dict(source: Source, encoding: str = "utf-8") -> UserDict:
    entries, skipped = [], []
    for number, line in enumerate(read_lines(source, encoding), 1):
        if found := _ENTRY.fullmatch(unicodedata.normalize("NFC", line).strip()):
            word, digits = found.groups()
            if _SEPARATOR.search(word):
                skipped.append(f"line {number:,}: {line!r:.60}")
            else:
                entries.append((word, min(int(digits[:20]), MAX_FREQUENCY) if digits else None))
    form = "a line is a word, and then perhaps a whole frequency and a tag, with spaces between"
    if len(skipped) >= len(entries):
        problem = f", {skipped[0]}" if skipped else " has no words"
        raise InputError(f"{name_of(source)}{problem}; in {option('user_dict')}, {form}")
    if skipped:
        warnings.warn(
            f"{name_of(source)}, {skipped[0]}: a word cannot hold a space, a comma or 。; "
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
    """rjieba's, with a dictionary of its own."""

    def __init__(self, user_dict: UserDict) -> None:
        import rjieba

        self._jieba: Any = rjieba
        if user_dict:
            if not hasattr(getattr(rjieba, "Jieba", None), "add_word"):
                raise InputError("a user dictionary needs rjieba 0.2.2: pip install -U rjieba")
            self._jieba = rjieba.Jieba()
        for word, frequency in user_dict:
            self._jieba.add_word(word, frequency, None)
        # jieba cuts at `·`, `/` or a Greek letter before it consults its dictionary.
        whole = [
            word
            for word, frequency in dict(user_dict).items()
            if frequency != 0 and not _JOINED_BY_JIEBA.fullmatch(word)
        ]
        choices = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        self._whole = re.compile(f"({choices})") if whole else None

    def cut(self, text: str) -> str:
        """The text with spaces between its words."""
        parts = self._whole.split(text) if self._whole else [text]
        parts[::2] = [" ".join(self._jieba.cut(part)) for part in parts[::2]]
        return " ".join(parts)
