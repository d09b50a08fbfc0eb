"""Answer queries about word vectors, a line of standard input at a time."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import typer

from fewmax import vectors
from fewmax._errors import InputError
from fewmax.cli.output import note, printable
from fewmax.text.reader import STANDARD_INPUT, read_documents, split_lines

Parsed = TypeVar("Parsed")
Query = tuple[list[Any], list[str]]  # the positive terms, and the negative ones


def line_blocks(encoding: str) -> Iterator[list[str]]:
    """Lines as they arrive: one at a time from a person, and thousands from a file."""
    for name, blocks in read_documents(STANDARD_INPUT, encoding):
        yield from split_lines(blocks, name)


def _parsed(
    parse: Callable[[str], Parsed], encoding: str
) -> Iterator[list[tuple[int, str, Parsed | None]]]:
    """A blank or bad line gives None. A bad one is reported, and fails the command at the end."""
    number, has_failed = 0, False
    for lines in line_blocks(encoding):
        block = []
        for line in lines:
            number, parsed = number + 1, None
            try:
                parsed = parse(line) if fields(line) else None
            except InputError as error:
                note(f"fewmax: line {number:,}: {printable(str(error))}")
                has_failed = True
            block.append((number, line, parsed))
        yield block
        sys.stdout.flush()
    if has_failed:
        raise typer.Exit(1)


def print_answers(
    model: "vectors.Vectors",
    words: list[str] | None,
    encoding: str,
    answer: Callable[[list[str]], str],
) -> None:
    """A line without an answer gets an empty one, so that the rest stay aligned."""
    if words:
        return print(answer(words))
    for block in _parsed(lambda line: answer(all_known(fields(line), model)), encoding):
        print(*(text or "" for _, _, text in block), sep="\n")


def print_neighbours(
    model: "vectors.Vectors",
    parse: Callable[[str], Query],
    encoding: str,
    top: int,
    restrict_vocab: int | None,
    is_numbered: bool = False,
) -> None:
    for block in _parsed(parse, encoding):
        good = [(number, line, query) for number, line, query in block if query]
        positive, negative = ([query[side] for _, _, query in good] for side in (0, 1))
        found = model.most_similar_batch(
            positive, negative, topn=top, restrict_vocab=restrict_vocab
        )
        for (number, line, _), words in zip(good, found, strict=True):
            print_words(words, f"{number if is_numbered else printable(' '.join(fields(line)))}\t")


def fields(line: str) -> list[str]:
    return re.findall("[^ \t]+", line)  # any other space may be a part of a word


def exactly(words: list[str], count: int) -> list[str]:
    if len(words) != count:
        raise InputError(f"expected {count} words; got {len(words)}")
    return words


def all_known(words: list[str], model: "vectors.Vectors") -> list[str]:
    """Raise for an unknown word. The model's own error seeks close spellings, which is slow."""
    for word in () if model.ngrams else words:
        if word not in model:
            raise InputError(f"{word!r:.80} is not among the {len(model):,} words")
    return words


def print_words(words: Iterable[tuple[str, float]], start: str = "") -> None:
    for word, cosine in words:
        print(f"{start}{cosine:.4f}\t{printable(word)}")
