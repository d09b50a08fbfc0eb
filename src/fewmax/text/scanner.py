"""Tokenise, count and number a text in blocks, with compiled kernels."""

import functools
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import filterfalse

import numpy as np

from fewmax._app.system import usable_memory
from fewmax._errors import InputError, option
from fewmax._kernels.cpu.jit import Ints
from fewmax.text import kernels
from fewmax.text.tokenizers import MAX_MARK_NAME, MAX_TOKEN_BYTES, UNKNOWN, ScanRules, Tokenizer
from fewmax.text.vocabulary import END_OF_LINE, Ids

INITIAL_CAPACITY = 1 << 14
MAX_DISTINCT = 1 << 28
BYTES_PER_DISTINCT = 200  # in the hash table, and later as a Python string
_OPEN_MARK = re.compile(r"[<\[{][^\s<>\[\]{}]*\Z")


class Scanner:
    """Numbers tokens in the order of their first use. END_OF_LINE is 0."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._slots = np.zeros((2 * INITIAL_CAPACITY, 2), np.uint64)
        self._entries = np.zeros((INITIAL_CAPACITY, 2), np.int64)
        self._spellings = np.zeros(0, np.uint8)
        self._distinct = 0
        self._number(_padded(END_OF_LINE), np.array([[0, 1]]))
        self._entries[0, 1] = 0

    def encode(self, blocks: Iterable[str]) -> Iterator[Ids]:
        tokenizer, state = self._tokenizer, kernels.AFTER_LINE_END
        rules, spans = tokenizer.scan_rules(), np.empty((0, 2), np.int64)
        unbroken = _padded(UNKNOWN)[: len(UNKNOWN)]
        for block in cut_between_tokens(blocks, re.compile(rules.inside_token)):
            text = _padded(block := tokenizer.prepare(block))
            kinds = _kinds(rules, 128 if block.isascii() else sys.maxunicode + 1)
            if len(spans) < len(text):
                spans = np.empty((2 * len(text), 2), np.int64)
            count, state = kernels.split(
                text, kinds, unbroken, rules.max_mark_name, rules.keeps_spaces, state, spans
            )
            if len(text) > MAX_TOKEN_BYTES and count:
                start, end = spans[(spans[:count, 1] - spans[:count, 0]).argmax()]
                if end - start > MAX_TOKEN_BYTES:
                    raise _too_long(text[start : start + 60].tobytes().decode("utf-8", "ignore"))
            yield self._number(text, spans[:count])

    def tokens(self) -> list[str]:
        size = self._entries[self._distinct, 0] - 1
        return self._spellings[:size].tobytes().decode("utf-8", "surrogatepass").split("\0")

    def counts(self) -> Ints:
        return self._entries[: self._distinct, 1].copy()

    def _number(self, text: kernels.Bytes, spans: Ints) -> Ids:
        ids, done = np.empty(len(spans), np.int32), 0
        room = self._entries[self._distinct, 0] + len(text) + len(spans)
        if len(self._spellings) < room:
            self._spellings = np.pad(self._spellings, (0, room))
        chunks: kernels.Chunks = np.ndarray(len(text) - 7, np.uint64, text, strides=(1,))
        while True:
            table = (self._slots, self._spellings, self._entries, self._distinct)
            count, self._distinct = kernels.number(text, chunks, spans[done:], *table, ids[done:])
            done += count
            if done == len(spans):
                return ids
            if self._distinct + 1 >= min(MAX_DISTINCT, usable_memory() // BYTES_PER_DISTINCT):
                raise InputError(
                    f"the text has more than {self._distinct:,} distinct tokens, the limit on "
                    f"this machine; check that it is text, or try another {option('tokenizer')}"
                )
            self._entries = np.pad(self._entries, ((0, len(self._entries)), (0, 0)))
            old, self._slots = self._slots, np.zeros((2 * len(self._entries), 2), np.uint64)
            kernels.move_slots(old, self._slots)


def _padded(text: str) -> kernels.Bytes:
    return np.frombuffer(text.encode("utf-8", "surrogatepass") + b" " * kernels.PADDING, np.uint8)


def _too_long(opening: str) -> InputError:
    return InputError(
        f"a token is longer than the limit of {MAX_TOKEN_BYTES:,} bytes: it starts "
        f"{opening.strip()[:20]!r}. For text without spaces, "
        f"use {option('tokenizer', 'chars')}"
    )


def cut_between_tokens(blocks: Iterable[str], inside_token: re.Pattern[str]) -> Iterator[str]:
    """The same text, cut only before characters that neither join a token nor compose."""
    boundaries = [*" \t\n", *filterfalse(inside_token.match, ",，。")]
    unfinished: list[str] = []
    length = 0
    for block in blocks:
        cut = max(map(block.rfind, boundaries))
        if cut < 0 and length + len(block) > MAX_TOKEN_BYTES + 1:
            block, unfinished, length = "".join([*unfinished, block]), [], 0
            cut = _last_boundary(block, inside_token)
            if len(block) - cut > MAX_TOKEN_BYTES + 1:
                raise _too_long(block[cut + 1 : cut + 60])
        if cut >= 0:
            yield "".join([*unfinished, block[:cut]])
            unfinished, length = [], 0
        unfinished.append(block[max(cut, 0) :])
        length += len(unfinished[-1])
    yield "".join(unfinished)


def _last_boundary(text: str, inside_token: re.Pattern[str]) -> int:
    """The last safe cut in a long stretch without the usual separators, or 0."""
    for position in range(len(text) - 1, 0, -1):
        character = text[position]
        if character.isspace():
            return position
        composes = unicodedata.category(character)[0] == "M" or "\u1160" <= character <= "\u11ff"
        if not composes and not inside_token.match(character):
            mark = _OPEN_MARK.search(text, max(0, position - MAX_MARK_NAME - 1), position)
            return mark.start() if mark else position
    return 0


@functools.cache
def _kinds(rules: ScanRules, size: int) -> kernels.Bytes:
    """The character class of each of the first `size` code points."""
    characters = np.arange(size, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    kinds = np.full(size, kernels.SINGLE, np.uint8)
    patterns = {r"\s+": kernels.SPACE, END_OF_LINE: kernels.LINE_END}
    patterns |= {f"{rules.letter}+": kernels.LETTER, rules.apostrophe: kernels.APOSTROPHE}
    for pattern, kind in patterns.items():
        for run in re.finditer(pattern, characters):
            kinds[run.start() : run.end()] = kind
    return kinds
