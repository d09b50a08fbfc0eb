"""Split a line into tokens, and join tokens back into a line."""

import functools
import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

from fewmax._errors import InputError, option
from fewmax.text.user_dict import Segmenter, UserDict

UNKNOWN = "<unk>"
NOTHING = r"[^\s\S]"  # a pattern that never matches
MAX_TOKEN_BYTES = 1 << 20
APOSTROPHES = "['’]"
# A mark is a name in brackets, such as <UNK>, [noise] or {breath}. `[1]` is not a mark.
MAX_MARK_NAME = 32
BRACKETS = (("<", ">"), ("[", "]"), ("{", "}"))
_SENTENCE_MARK = re.compile("</?[sS]>")

# Thai, Lao, Burmese, Khmer, kana and Chinese characters: scripts with no spaces between words.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
SPACED_PAIR = re.compile(rf"{UNSPACED.pattern}[^\S\n]+(?={UNSPACED.pattern})")
_CHARACTER = re.compile(f"{UNKNOWN}|.")
# Chinese characters, kana, and the punctuation that is written among them.
_TAKES_NO_SPACE = re.compile(
    "[\u2014\u2018-\u201d\u2026\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]"
)
_ATTACHED = frozenset(",.;:!?)]%")


@functools.cache
def letter_pattern() -> str:
    """A regular expression for one letter."""
    # `\w` leaves out combining marks, and would cut a Hindi or Arabic word at each vowel.
    characters = map(chr, range(min(sys.maxunicode, 0xFFFF)))
    marks = "".join(c for c in characters if unicodedata.category(c)[0] == "M")
    return rf"[\w{marks}\u200c\u200d]"


@functools.cache
def _word_pattern(letter: str, whole_marks: bool) -> re.Pattern[str]:
    letters = f"{letter}+"
    marks = _mark_pattern(letter) if whole_marks else UNKNOWN
    return re.compile(rf"{marks}|{letters}(?:{APOSTROPHES}{letters})*|\S")


def _mark_pattern(letter: str) -> str:
    name = f"(?![0-9-])(?:{letter}|[/|-]){{1,{MAX_MARK_NAME}}}"
    return "|".join(re.escape(opener) + name + re.escape(closer) for opener, closer in BRACKETS)


@dataclass(frozen=True, kw_only=True)
class ScanRules:
    """How the compiled scanner splits the result of `Tokenizer.prepare`.

    The patterns match one character. Any other character, but a space, is a token by itself.
    """

    letter: str = r"\S"  # a run of these is a token
    apostrophe: str = NOTHING  # joins two runs of letters
    max_mark_name: int = 0
    keeps_spaces: bool = False
    inside_token: str = r"\S"  # raw text is never cut into blocks before one of these


@dataclass(frozen=True)
class Tokenizer:
    """Splits at whitespace, after normalising to NFC. The base class of the other tokenizers.

    A tokenizer that segments text by itself overrides `prepare`, as `Jieba` does.

    Attributes:
        whole_marks: where punctuation is split off, keep every mark whole, and not only `<unk>`.
        drops_sentence_marks: read `<s>` and `</s>` as spaces, since line ends say the same.
    """

    name: ClassVar[str] = "whitespace"
    whole_marks: bool = True
    drops_sentence_marks: bool = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "name" in state:  # a pickle of the first release, which had one class and no marks
            object.__setattr__(self, "__class__", _CLASSES[state["name"]])
            state = {"whole_marks": False, "drops_sentence_marks": False}
        vars(self).update(state)

    def prepare(self, text: str) -> str:
        """The text as it is split. Line ends stay."""
        text = unicodedata.normalize("NFC", text)
        return _SENTENCE_MARK.sub(" ", text) if self.drops_sentence_marks and "<" in text else text

    def split(self, line: str) -> list[str]:
        return self.prepare(line).split()

    def split_all(self, lines: Sequence[str]) -> list[list[str]]:
        return list(map(self.split, lines))

    def split_prefix(self, text: str) -> list[str]:
        """Split the start of a line, such as a prompt."""
        return self.split(text)

    def join(self, tokens: Sequence[str]) -> str:
        return " ".join(tokens)

    def scan_rules(self) -> ScanRules:
        """The rules under which the scanner agrees with `split`."""
        return ScanRules()


class Words(Tokenizer):
    """Also splits off punctuation."""

    name = "words"

    def split(self, line: str) -> list[str]:
        return _word_pattern(self._letter(), self.whole_marks).findall(self.prepare(line))

    def scan_rules(self) -> ScanRules:
        return ScanRules(
            letter=self._letter(),
            apostrophe=APOSTROPHES,
            max_mark_name=MAX_MARK_NAME if self.whole_marks else 0,
            inside_token=f"{self._letter()}|{APOSTROPHES}",
        )

    def _letter(self) -> str:
        return letter_pattern()


class Mixed(Words):
    """`Words`, but each character of a script without spaces is a token."""

    name = "mixed"

    def join(self, tokens: Sequence[str]) -> str:
        return close_up(_join_chinese(tokens))

    def _letter(self) -> str:
        return f"(?:(?!{UNSPACED.pattern}){letter_pattern()})"


class Characters(Tokenizer):
    """Each character is a token, and so is a run of spaces."""

    name = "chars"

    def split(self, line: str) -> list[str]:
        return _CHARACTER.findall(" ".join(super().split(line)))

    def split_prefix(self, text: str) -> list[str]:
        tokens = self.split(text)
        return [*tokens, " "] if tokens and text[-1].isspace() else tokens

    def join(self, tokens: Sequence[str]) -> str:
        return "".join(tokens)

    def scan_rules(self) -> ScanRules:
        return ScanRules(letter=NOTHING, keeps_spaces=True, inside_token=NOTHING)


@dataclass(frozen=True)
class Jieba(Tokenizer):
    """Segments Chinese into words. A mark's name must be ASCII."""

    name: ClassVar[str] = "jieba"
    user_dict: UserDict = ()

    def __post_init__(self) -> None:
        try:
            import rjieba  # noqa: F401
        except ImportError:
            raise InputError(
                "the jieba tokenizer needs the rjieba package: pip install 'fewmax[jieba]'"
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_segmenter"}

    @functools.cached_property
    def _segmenter(self) -> Segmenter:
        return Segmenter(self.user_dict)

    def prepare(self, text: str) -> str:
        text = super().prepare(text).encode("utf-8", "replace").decode()  # Rust takes no surrogates
        marks = _mark_pattern("[A-Za-z0-9_]") if self.whole_marks else UNKNOWN
        parts = re.split(f"({marks})", text)
        parts[::2] = map(self._segmenter.cut, parts[::2])
        return " ".join(parts)

    def join(self, tokens: Sequence[str]) -> str:
        return _join_chinese(tokens)

    def scan_rules(self) -> ScanRules:
        return ScanRules(inside_token=NOTHING)


def _join_chinese(tokens: Sequence[str]) -> str:
    return "".join(tokens[:1]) + "".join(
        new if new in _ATTACHED or _TAKES_NO_SPACE.search(last[-1:] + new[:1]) else f" {new}"
        for last, new in pairwise(tokens)
    )


_CLASSES = {kind.name: kind for kind in (Tokenizer, Words, Characters, Mixed, Jieba)}
TOKENIZERS = tuple(_CLASSES)


def make_tokenizer(
    name: str, whole_marks: bool = True, drops_sentence_marks: bool = True, user_dict: UserDict = ()
) -> Tokenizer:
    """With a `user_dict`, the name must be "jieba", or "auto", which then means the same."""
    if not user_dict:
        return _CLASSES[name](whole_marks, drops_sentence_marks)
    if name not in ("auto", Jieba.name):
        raise InputError(
            f"{option('user_dict')} is for {option('tokenizer', Jieba.name)}, and not {name}"
        )
    return Jieba(whole_marks, drops_sentence_marks, user_dict)


def close_up(text: str) -> str:
    """The text without spaces between the characters of scripts that have none."""
    return SPACED_PAIR.sub(lambda found: found[0][0], text)
