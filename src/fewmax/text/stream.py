"""Count and number tokens in one pass, so that pipes work. The ids go to a mapped file."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from fewmax._app.arrays import concatenate_on_disk
from fewmax._errors import InputError
from fewmax.text.choice import choose_tokenizer
from fewmax.text.reader import split_lines
from fewmax.text.scanner import Scanner
from fewmax.text.spool import Spool
from fewmax.text.subwords import Subwords
from fewmax.text.tokenizers import Tokenizer, make_tokenizer
from fewmax.text.user_dict import UserDict
from fewmax.text.vocabulary import END_OF_LINE, Ids

END_ID = 0
LEFT_OUT = np.iinfo(np.int32).min
BLOCK_IDS = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Distinct tokens in the order of their first use, their counts, and the text as their ids.

    END_ID follows every line.
    """

    tokens: list[str]
    counts: NDArray[np.int64]
    ids: Ids

    def counts_by_token(self) -> dict[str, int]:
        return dict(zip(self.tokens, self.counts.tolist(), strict=True))

    def renumber(self, new_ids: Ids) -> Ids:
        """Overwrite `ids` with `new_ids[ids]`, dropping any LEFT_OUT, and return the result."""
        size = 0
        for start in range(0, len(self.ids), BLOCK_IDS):
            block = new_ids.take(self.ids[start : start + BLOCK_IDS])
            block = block[block != LEFT_OUT]
            self.ids[size : size + len(block)] = block
            size += len(block)
        return self.ids[:size]


def stream_text(
    blocks: Iterator[str], tokenizer: Tokenizer | str, marks: bool = True, user_dict: UserDict = ()
) -> tuple[Stream, Tokenizer]:
    """The numbered text, and its tokenizer. A named one is made with `marks` and `user_dict`."""
    if isinstance(tokenizer, Subwords):
        return _stream_subwords(blocks, tokenizer), tokenizer
    if tokenizer == "auto" and not user_dict:
        spool = Spool(blocks)  # to sample all of the text, so that its order decides nothing
        blocks = spool.blocks()
        tokenizer = choose_tokenizer(Tokenizer(drops_sentence_marks=marks).prepare(spool.sample()))
    if isinstance(tokenizer, str):
        tokenizer = make_tokenizer(tokenizer, marks, marks, user_dict)
    scanner = Scanner(tokenizer)
    ids = concatenate_on_disk(scanner.encode(blocks), np.int32)
    return Stream(tokens=scanner.tokens(), counts=scanner.counts(), ids=ids), tokenizer


def _stream_subwords(blocks: Iterator[str], tokenizer: Subwords) -> Stream:
    tokens = list(dict.fromkeys([END_OF_LINE, *tokenizer.pieces]))
    numbers = {token: index for index, token in enumerate(tokens)}
    new_ids = np.array([*map(numbers.get, tokenizer.pieces), END_ID], np.int32)
    encoded = (
        new_ids[[index for line in tokenizer.encode(lines) for index in (*line, -1)]]
        for lines in split_lines(blocks, "the text")
    )
    return _counted(concatenate_on_disk(encoded, np.int32), tokens)


def _counted(ids: Ids, tokens: list[str]) -> Stream:
    counts = np.zeros(len(tokens), np.int64)
    np.add.at(counts, ids, 1)  # `bincount` would copy the mapped ids
    return Stream(tokens=tokens, counts=counts, ids=ids)


class _Numbers(dict[object, int]):
    """Each token's id. The number 7 and the string "7" are one token."""

    def __init__(self) -> None:
        self.spellings: dict[str, int] = {}

    def __missing__(self, token: object) -> int:
        if not isinstance(token, str | Integral):
            raise TypeError
        self[token] = self.spellings.setdefault(str(token), len(self.spellings) + 1)
        return self[token]


def stream_lines(lines: Iterable[Iterable[str | int]]) -> Stream:
    """Lines that are already split. A whole number is the token that `str` makes of it."""
    numbers = _Numbers()

    def blocks() -> Iterator[Ids]:
        block = array("i")
        for index, line in enumerate(lines):
            if isinstance(line, str | bytes) or not isinstance(line, Iterable):
                raise InputError(f"line {index} must be a list of tokens; got {line!r:.60}")
            tokens = line if isinstance(line, list) else list(line)
            try:
                block.extend(map(numbers.__getitem__, tokens))
            except TypeError:
                raise InputError(
                    f"line {index}: a token must be a string or a whole number; got {tokens!r:.60}"
                ) from None
            block.append(END_ID)
            if len(block) >= BLOCK_IDS:
                yield np.frombuffer(block, np.int32)
                block = array("i")
        yield np.frombuffer(block, np.int32)

    return _counted(concatenate_on_disk(blocks(), np.int32), [END_OF_LINE, *numbers.spellings])
