"""Tokens and their ids."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from fewmax._errors import InputError, option
from fewmax.text.subwords import Subwords
from fewmax.text.tokenizers import BRACKETS, MAX_TOKEN_BYTES, UNKNOWN, Tokenizer, make_tokenizer
from fewmax.text.user_dict import UserDict

Ids = NDArray[np.int32]

# No tokenizer can produce this, so it never collides with a word.
END_OF_LINE = "\n"


def too_few_words(source: str, min_count: int) -> InputError:
    return InputError(
        f"no word occurs {min_count} times or more in {source}; "
        f"give more text, or lower {option('min_count')}"
    )


def refuse_long_tokens(tokens: Iterable[str], place: str) -> None:
    """Apply the scanner's limit to tokens that do not pass through it."""
    for token in tokens:
        may_pass = 4 * len(token) > MAX_TOKEN_BYTES
        if may_pass and len(token.encode("utf-8", "surrogatepass")) > MAX_TOKEN_BYTES:
            raise InputError(
                f"a token in {place} is longer than the limit of {MAX_TOKEN_BYTES:,} bytes: "
                f"it starts {token[:20]!r}"
            )


class Vocabulary:
    """Tokens in the order of their ids, with their counts in the training text.

    It always has END_OF_LINE and UNKNOWN. Without `marks`, its text was split as if marks such as
    `<s>` and `[noise]` were ordinary text. `user_dict` and `subwords` are for its tokenizer.
    """

    marks = False  # for pickles of the first release
    user_dict: UserDict = ()
    subwords: Subwords | None = None

    def __init__(self, tokens: Sequence[str], counts: Sequence[int], marks: bool = True) -> None:
        self.marks = marks
        self.tokens = list(tokens)
        self.counts = list(counts)
        self._ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.end_id = self._ids[END_OF_LINE]
        self.unknown_id = self._ids[UNKNOWN]

    @classmethod
    def from_counts(
        cls,
        counts: dict[str, int],
        min_count: float,
        max_size: int | None = None,
        marks: bool = True,
        always: Iterable[str] = (),
    ) -> "Vocabulary":
        """Ids by falling count, then by spelling. Tokens left out count towards UNKNOWN.

        The words in `always` need not reach `min_count`, or have a count.
        """
        special, frequent = (END_OF_LINE, UNKNOWN), (w for w, n in counts.items() if n >= min_count)
        words = [word for word in dict.fromkeys(chain(always, frequent)) if word not in special]
        counts = dict.fromkeys(words, 0) | counts
        if max_size is not None:
            words = sorted(words, key=lambda word: (-counts[word], word))[: max_size - len(special)]
        kept = {word: counts[word] for word in words} | {END_OF_LINE: counts.get(END_OF_LINE, 0)}
        kept[UNKNOWN] = sum(counts.values()) - sum(kept.values())
        tokens = sorted(kept, key=lambda token: (-kept[token], token))
        return cls(tokens, [kept[token] for token in tokens], marks)

    def __len__(self) -> int:
        return len(self.tokens)

    def tokenizer(self, name: str) -> Tokenizer:
        """The tokenizer for new text. If an older model learned marks as text, they stay text."""
        if self.subwords:
            return self.subwords
        if self.marks:
            return make_tokenizer(name, user_dict=self.user_dict)

        def count(*tokens: str) -> int:
            return min(self.counts[self._ids[t]] if t in self._ids else 0 for t in tokens)

        marked_lines = max(*map(count, ("<s>", "</s>", "<S>", "</S>")), count("<", "/", ">"))
        return make_tokenizer(
            name,
            whole_marks=not any(count(*pair) for pair in BRACKETS),
            drops_sentence_marks=4 * marked_lines < count(END_OF_LINE),
            user_dict=self.user_dict,
        )

    def encode(self, tokens: Iterable[str]) -> Ids:
        return np.fromiter(map(self._ids.get, tokens, repeat(self.unknown_id)), np.int32)
