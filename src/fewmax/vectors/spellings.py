"""The other spellings of a word: in another case or Unicode form, or mistyped."""

import difflib
import unicodedata

from fewmax._errors import InputError

SUGGESTIONS = 5
MAX_WORDS_TO_COMPARE = 200_000  # files put frequent words first


class UnknownWordError(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError's would put quotes round the message


def fold(word: str) -> str:
    return unicodedata.normalize("NFC", word).casefold()


def unknown_word(word: object, words: list[str]) -> UnknownWordError:
    folded = fold(str(word))
    other_cases = [known for known in words if fold(known) == folded]
    candidates = [known for known in words[:MAX_WORDS_TO_COMPARE] if len(known) < 100]
    close = difflib.get_close_matches(folded[:100], candidates, SUGGESTIONS, cutoff=0.65)
    shown = ", ".join(map(repr, list(dict.fromkeys(other_cases + close))[:SUGGESTIONS]))
    return UnknownWordError(
        f"{word!r} is not among the {len(words):,} words"
        + (f"; close spellings: {shown}" if shown else "")
    )
