"""Spell new text as a model's own was: its letter case, whole words, and spaces in Chinese."""

import functools
import math
import re
from collections.abc import Callable, Mapping

from fewmax._errors import InputError
from fewmax.text.subwords import Subwords
from fewmax.text.tokenizers import UNKNOWN, Characters, Jieba, Tokenizer
from fewmax.text.vocabulary import END_OF_LINE, Vocabulary

# A model has one letter case if the other is in few of its tokens, or in little of its text.
FEW_TOKENS, FEW_TOKENS_SHARE, LITTLE_TEXT_SHARE = 3, 0.01, 0.005
MAX_LOG_ODDS = math.log(100)  # a known word is folded only if that makes it this much likelier
UNSEEN_COUNT = 1e-3
NO_SPACES_SHARE, FEW_SPACES_SHARE = 0.001, 0.1  # of a model's tokens
MAX_REMEMBERED_WORDS = 1 << 18
MIN_WORDS_TO_REFUSE = 10
MAX_WORD_CHARACTERS = 8  # when Chinese is segmented into a model's words

# Thai, Lao, Burmese, Khmer, kana, Chinese characters, and their punctuation.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u2fdf\u3001-\u312f\u31f0-\u9fff"
    "\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"
)
MARK = re.compile(r"[<\[{][^\s<>\[\]{}]{1,32}[>\]}]")
UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
_WORD = re.compile(rf"({UNKNOWN}|</?s>)|(?:(?!{UNKNOWN}|</?s>)[^\s{UNSPACED}])++")
_SPACE_BESIDE_UNSPACED = re.compile(rf"(?<=[{UNSPACED}])\s++|(?<!\s)\s++(?=[{UNSPACED}])")
_SPACE_OUTSIDE_LATIN = re.compile(r"(?<![A-Za-z\s])\s++|(?<!\s)\s++(?![A-Za-z])")
_UNBREAKABLE = re.compile(rf"{MARK.pattern}|[A-Za-z]+|[0-9]+|\S")
_JOINT = re.compile(r"(?<=\S)@@(?: |$)|(?<=\S) ##(?=\w)")


class Spelling:
    """Respells a line by itself, so that its score does not depend on its neighbours.

    Args:
        respaces: ignore all of the spacing of Chinese, which a recogniser chooses freely.
        restores_case: read each word in its likeliest letter case, even if the model has both.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        respaces: bool = False,
        restores_case: bool = False,
    ) -> None:
        self._tokenizer, self._respaces, self._restores_case = tokenizer, respaces, restores_case
        pairs = zip(vocabulary.tokens, vocabulary.counts, strict=True)
        self._counts = {token: count for token, count in pairs if count}
        self._total = max(1, sum(vocabulary.counts))
        self._recased: dict[str, str] = {}

    def __call__(self, line: str) -> str:
        line = self.whole_words(line)
        if self._restores_case or (self._fold and self._fold(line) != line):
            line = _WORD.sub(lambda found: found[1] or self._recase(found[0]), line)
        is_unspaced = not line.isascii() and UNSPACED_CHARACTER.search(line) and self._is_unspaced
        return self._respaced(line) if is_unspaced else line

    def whole_words(self, line: str) -> str:
        """Pieces are joined, unless the model's own text was in pieces."""
        joined = join_pieces(line)
        return line if joined == line or self._has_pieces else joined

    def knows(self, token: str) -> bool:
        return token in self._counts

    def _respaced(self, line: str) -> str:
        tokenizer = self._tokenizer
        if isinstance(tokenizer, Characters | Subwords):
            if not self._respaces:
                is_unspaced = self._space_share < NO_SPACES_SHARE
                return _SPACE_BESIDE_UNSPACED.sub("", line) if is_unspaced else line
            if self._space_share >= FEW_SPACES_SHARE:
                return line
            if isinstance(tokenizer, Characters):
                return "".join(line.split())
            return _SPACE_OUTSIDE_LATIN.sub("", line)
        if not self._respaces:
            return line
        line = _SPACE_OUTSIDE_LATIN.sub("", line)
        return (
            line if isinstance(tokenizer, Jieba) else " ".join(map(self._segmented, line.split()))
        )

    def _segmented(self, text: str) -> str:
        """The likeliest words under the unigram model, by Viterbi's algorithm."""
        parts, unseen = _UNBREAKABLE.findall(text), math.log(UNSEEN_COUNT / self._total)
        best = [(0.0, 0)]  # for each prefix, its log-probability and the start of its last word
        for end in range(1, len(parts) + 1):
            choices = [(best[-1][0] + unseen, end - 1)]
            for start in range(max(0, end - MAX_WORD_CHARACTERS), end):
                if count := self._counts.get("".join(parts[start:end])):
                    choices.append((best[start][0] + math.log(count / self._total), start))
            best.append(max(choices))
        words, end = [], len(parts)
        while end:
            words.append("".join(parts[best[end][1] : end]))
            end = best[end][1]
        return " ".join(reversed(words))

    def _share(self, is_counted: Callable[[str], object]) -> float:
        return sum(n for token, n in self._counts.items() if is_counted(token)) / self._total

    @functools.cached_property
    def _has_pieces(self) -> bool:
        def is_marked(token: str) -> bool:  # the tokenizer `words` splits the marks off
            return token.endswith("@@") or token.startswith(("▁", "##")) or token in ("@", "#")

        return not isinstance(self._tokenizer, Subwords) and self._share(is_marked) > 0.001

    @functools.cached_property
    def _space_share(self) -> float:
        """The share of spaces among the tokens of a model of characters or subwords."""
        if isinstance(self._tokenizer, Characters):
            return self._share(" ".__eq__)
        # Subwords put a space at the start of each line too.
        return self._share(re.compile("[▁Ġ]").match) - self._share(END_OF_LINE.__eq__)

    @functools.cached_property
    def _is_unspaced(self) -> bool:
        """Whether the model's script has no spaces. A piece may be a part of a character."""
        is_counted = re.compile(f"[{UNSPACED}\ufffd]").match
        return 4 * sum(n for text, n in self._texts if is_counted(text)) > self._total

    @functools.cached_property
    def _texts(self) -> list[tuple[str, int]]:
        """What each token but a mark spells, and its count."""
        seen = ((token, n) for token, n in self._counts.items() if not MARK.fullmatch(token))
        return [(self._tokenizer.join([token]), n) for token, n in seen]

    @functools.cached_property
    def _fold(self) -> Callable[[str], str] | None:
        """`str.lower` or `str.upper`, if the model has one letter case."""
        cased = [(token, n) for token, n in self._texts if token.lower() != token.upper()]
        few = max(FEW_TOKENS, FEW_TOKENS_SHARE * len(cased))
        total = sum(n for _, n in cased)
        for fold in (str.lower, str.upper):
            others = [n for token, n in cased if fold(token) != token]
            is_few = len(others) <= few and 2 * len(others) < len(cased)
            if is_few or sum(others) < LITTLE_TEXT_SHARE * total:
                return fold
        return None

    def _recase(self, word: str) -> str:
        if (recased := self._recased.get(word)) is None:
            recased = self._fold(word) if self._fold else word
            if self._restores_case:
                spellings = (recased, word, word.lower(), word.capitalize(), word.upper())
                recased = max(dict.fromkeys(spellings), key=self._log_probability)
            elif recased != word and all(map(self.knows, self._tokenizer.split(word))):
                # The model's few capitals, such as `I`, stay.
                odds = self._log_probability(recased) - self._log_probability(word)
                recased = recased if odds > MAX_LOG_ODDS else word
            if len(self._recased) >= MAX_REMEMBERED_WORDS:
                self._recased.clear()
            self._recased[word] = recased
        return recased

    def _log_probability(self, word: str) -> float:
        """The word's log-probability under the unigram model."""
        tokens = self._tokenizer.split(word)
        counts = (UNSEEN_COUNT if t == UNKNOWN else self._counts.get(t) for t in tokens)
        return sum(math.log((count or UNSEEN_COUNT) / self._total) for count in counts)


def join_pieces(line: str) -> str:
    """Words in place of the pieces of subword-nmt, SentencePiece or WordPiece."""
    if "▁" in line and " ▁" in f" {line}":
        return " ".join("".join(line.split()).replace("▁", " ").split())
    return _JOINT.sub("", line) if "@@" in line or "##" in line else line


def has_one_case(text: str) -> bool:
    """Whether `text` is all in lower or upper case, apart from marks such as `<unk>`."""
    letters = MARK.sub("", text)
    return letters.islower() or letters.isupper()


def refuse_unknown_text(
    name: str,
    counts: Mapping[str, int],
    vocabulary: Vocabulary,
    remedy: str,
    any_cause: bool = True,
) -> None:
    """Raise if most of the tokens are unknown. Without `any_cause`, only for their letter case."""
    words = {token: n for token, n in counts.items() if token not in (END_OF_LINE, UNKNOWN)}
    known = set(vocabulary.tokens)
    total, unknown = sum(words.values()), [word for word in words if word not in known]
    share = sum(words[word] for word in unknown) / max(1, total)
    # A small vocabulary leaves much of its own text unknown.
    usual = vocabulary.counts[vocabulary.unknown_id] / max(1, sum(vocabulary.counts))
    if total < MIN_WORDS_TO_REFUSE or 2 * share <= 1 + usual:
        return
    folded = set(map(str.lower, known))
    is_case = 2 * sum(n for word, n in words.items() if word.lower() in folded) > total
    if is_case or any_cause:
        cause = "their letter case differs" if is_case else "check its language and its spelling"
        commonest = sorted(unknown, key=lambda word: -words[word])[:3]
        raise InputError(
            f"{share:.0%} of the words in {name} are not in the vocabulary, such as "
            f"{', '.join(f'{word!r:.30}' for word in commonest)}: {cause}. {remedy}"
        )
