"""Choose a language model's tokens: from its text, a list, a tokenizer or an earlier model."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from fewmax._errors import InputError, option
from fewmax.lm.settings import Settings
from fewmax.lm.spelling import Spelling, refuse_unknown_text
from fewmax.text.reader import Source
from fewmax.text.stream import Stream, stream_text
from fewmax.text.subwords import SUBWORDS, Bpe, Subwords, learn_bpe, read_subwords
from fewmax.text.tokenizers import TOKENIZERS, UNKNOWN, Tokenizer
from fewmax.text.user_dict import UserDict, read_user_dict
from fewmax.text.vocabulary import END_OF_LINE, Vocabulary, too_few_words
from fewmax.text.word_list import read_word_list

BPE_TOKENS = 8000
SPECIAL = (END_OF_LINE, UNKNOWN)
MAX_COUNT_TOTAL = 2**40


@dataclass(frozen=True, kw_only=True)
class Lexicon:
    """What is settled about the tokens before the text is read.

    Attributes:
        marks: a resumed run passes its vocabulary's, to get the same ids again.
        tokenizer: a stored one, which replaces the one that the settings name.
        words: a fixed list.
        earlier: the vocabulary of the model that `init` names.
    """

    marks: bool = True
    user_dict: UserDict = ()
    tokenizer: Tokenizer | None = None
    words: list[str] | None = None
    earlier: Vocabulary | None = None

    @classmethod
    def read(cls, vocab: Source | None, user_dict: Source | None, encoding: str) -> "Lexicon":
        return cls(
            words=None if vocab is None else read_word_list(vocab, encoding),
            user_dict=() if user_dict is None else read_user_dict(user_dict, encoding),
        )

    def spelling(self) -> Spelling | None:
        """The spelling that the text must follow: that of the list of words, or of `earlier`."""
        if self.words is not None:
            return Spelling(Tokenizer(), Vocabulary.from_counts(dict.fromkeys(self.words, 1), 1))
        return Spelling(self.tokenizer, self.earlier) if self.tokenizer and self.earlier else None

    def split(self, blocks: Iterator[str], settings: Settings) -> tuple[Stream, Tokenizer]:
        self._refuse_conflicts(settings)
        tokenizer: Tokenizer | str = self.tokenizer or settings.tokenizer
        if tokenizer == Bpe.name:
            tokenizer, blocks = learn_bpe(blocks, (settings.max_vocab or BPE_TOKENS) - len(SPECIAL))
        elif tokenizer in SUBWORDS:
            raise InputError(f"give {option('tokenizer')} the path of the {tokenizer} file")
        elif isinstance(tokenizer, str) and _has_subwords(settings):
            tokenizer = read_subwords(tokenizer)
        return stream_text(blocks, tokenizer, marks=self.marks, user_dict=self.user_dict)

    def _refuse_conflicts(self, settings: Settings) -> None:
        """Subwords or a list of words fix the vocabulary, so other options for it are mistakes."""
        has_subwords = _has_subwords(settings)
        if not has_subwords and self.words is None:
            return
        fixed = option("tokenizer", settings.tokenizer) if has_subwords else option("vocab")
        conflicts = {
            "min_count": (settings.min_count or 1) > 1,
            "max_vocab": settings.max_vocab and (self.earlier or settings.tokenizer != Bpe.name),
            "vocab": has_subwords and self.words,
            "user_dict": has_subwords and self.user_dict,
        }
        for name in filter(conflicts.get, conflicts):
            raise InputError(f"{fixed} settles the vocabulary, so leave out {option(name)}")

    def vocabulary(
        self, counts: dict[str, int], tokenizer: Tokenizer, settings: Settings, names: str
    ) -> tuple[Vocabulary, int]:
        """The vocabulary for a text with these counts, and the `min_count` that was applied."""
        min_count, max_size = settings.min_count, settings.max_vocab
        if isinstance(tokenizer, Subwords):
            words, min_count, max_size = tokenizer.pieces, 1, None
        elif self.words is not None:
            words, min_count = self.words, 1
            if " " in counts:  # a token under `chars`, which no list can spell
                words = [*words, " "]
        else:
            if min_count is None:  # words seen once train UNKNOWN, unless the text already has it
                min_count = 1 if counts.get(UNKNOWN) else 2
            words = [word for word, count in counts.items() if count >= min_count]
            words += self.earlier.tokens if self.earlier else []
        if self.earlier:
            counts = _blend(self.earlier, counts)
        vocabulary = Vocabulary.from_counts(counts, math.inf, max_size, self.marks, words)
        if len(vocabulary) == len(SPECIAL):
            raise too_few_words(names, min_count)
        vocabulary.user_dict = getattr(tokenizer, "user_dict", ())
        vocabulary.subwords = tokenizer if isinstance(tokenizer, Subwords) else None
        return vocabulary, min_count

    def check_list(self, stream: Stream, tokenizer: Tokenizer, names: str) -> None:
        """Refuse a list that was made for another letter case, language or tokenizer."""
        if self.words is None:
            return
        listed = Vocabulary.from_counts(dict.fromkeys([*self.words, " "], 1), 1)
        remedy = (
            f"Give a {option('vocab')} of this text's words, and a {option('tokenizer')} that "
            f"splits it into them; or pass {option('verbatim', True)} to train all the same"
        )
        refuse_unknown_text(names, stream.counts_by_token(), listed, remedy)
        seen = set(stream.tokens)
        unseen = (word for word in self.words if word not in seen)
        if split := list(islice((word for word in unseen if tokenizer.split(word) != [word]), 3)):
            warnings.warn(
                f"the tokenizer {tokenizer.name} splits some words in "
                f"{option('vocab')}, such as {', '.join(map(repr, split)):.100}; "
                f"{option('tokenizer', 'whitespace')} keeps them whole",
                stacklevel=2,
            )


def _has_subwords(settings: Settings) -> bool:
    return settings.tokenizer not in ("auto", *TOKENIZERS)


def _blend(earlier: Vocabulary, counts: dict[str, int]) -> dict[str, int]:
    """The counts of both texts, with the smaller scaled up to the larger.

    They give the noise. It has to cover the new text's words, and also those that the model
    already finds likely, or nothing would keep its scores normalised.
    """
    texts = (dict(zip(earlier.tokens, earlier.counts, strict=True)), counts)
    totals = [sum(text.values()) for text in texts]
    blended: dict[str, int] = {}
    for text, total in zip(texts, totals, strict=True):
        scale = min(max(totals), MAX_COUNT_TOTAL) / total
        for token, count in text.items():
            blended[token] = blended.get(token, 0) + round(count * scale)
    return blended
