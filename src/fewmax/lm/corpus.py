"""A language model's text: a vocabulary and streams of ids, with an end token after every line."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewmax._errors import InputError, option
from fewmax._io.policy import refuse_inputs
from fewmax.lm import copies
from fewmax.lm.copies import Spans, size_of
from fewmax.lm.lexicon import Lexicon
from fewmax.lm.reading import Reading
from fewmax.lm.settings import Settings
from fewmax.lm.spelling import Spelling, refuse_unknown_text
from fewmax.text.reader import STANDARD_INPUT, Source, name_of, open_files
from fewmax.text.sources import list_files, names_of
from fewmax.text.stream import END_ID, LEFT_OUT, Stream, stream_text
from fewmax.text.tokenizers import Tokenizer
from fewmax.text.vocabulary import Ids, Vocabulary

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 100_000
MAX_HELD_OUT_PASSAGES = 20
MIN_TOKENS_TO_HOLD_OUT = 20
_TRAINING_NAME = re.compile("(?i)(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT_NAME = re.compile("(?i)(?<![a-z])(test|dev|val|valid|validation|eval)(?![a-z])")


@dataclass(frozen=True, kw_only=True)
class Corpus:
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    min_count: int
    train: Ids
    valid: Ids
    adapts: bool = False  # whether training starts from an earlier model


def fingerprint(ids: Ids, vocabulary: Vocabulary | None = None) -> str:
    """A text's length and digest, in a form that a message can show.

    Model folders store it, so its wording is part of their format.
    """
    spellings = "\0".join(vocabulary.tokens if vocabulary else ())
    digest = hashlib.sha256(spellings.encode("utf-8", "surrogatepass"))
    digest.update(ids.astype("<i4", copy=False).data)
    return f"{len(ids):,} tokens with digest {digest.hexdigest()[:16]}"


def stream_file(source: Source, blocks: Iterator[str], tokenizer: Tokenizer) -> Stream:
    """The `blocks` of `source`, which may not be empty."""
    stream, _ = stream_text(blocks, tokenizer)
    if not len(stream.ids):
        raise InputError(f"{name_of(source)} is empty")
    return stream


def read_corpus(
    text: Source | Iterable[Source],
    valid: Source | None,
    settings: Settings,
    reading: Reading | None = None,
    outputs: Sequence[Path] = (),
    lexicon: Lexicon | None = None,
    resumed: Collection[str] = (),
) -> Corpus:
    """Read training text. Without `valid`, some is held out.

    Neither the validation text nor a copy of it is trained on or counted. `outputs` are skipped
    where a folder or pattern includes them. `resumed` has the fingerprints of saved runs' texts.
    """
    reading, lexicon = reading or Reading(), lexicon or Lexicon()
    files = _training_files(text, valid, outputs, reading.verbatim)
    names = names_of(files)
    stream, tokenizer = lexicon.split(reading.blocks(files, lexicon.spelling()), settings)
    if stream.counts[END_ID] == len(stream.ids):
        raise InputError(f"there are no words in {names}")
    if not reading.verbatim:
        lexicon.check_list(stream, tokenizer, names)

    def keeps_copies(tokens: int) -> bool:
        """Whether to train on copies of the validation text, as a resumed run may have done."""
        return reading.verbatim or any(x.startswith(f"{tokens:,} tokens") for x in resumed)

    def vocabulary_without(spans: Spans) -> tuple[Vocabulary, int]:
        counts = stream.counts - np.bincount(_take(stream, spans), minlength=len(stream.tokens))
        by_token = dict(zip(stream.tokens, counts.tolist(), strict=True))
        return lexicon.vocabulary(by_token, tokenizer, settings, names)

    if valid is None:
        held_out, left_out = _hold_out(stream, names, keeps_copies)
        vocabulary, min_count = vocabulary_without(left_out)
        valid_ids = vocabulary.encode(stream.tokens)[_take(stream, held_out)]
    else:
        left_out = np.empty((0, 2), np.intp)
        vocabulary, min_count = vocabulary_without(left_out)
        blocks = reading.blocks([valid], Spelling(tokenizer, vocabulary))
        valid_stream = stream_file(valid, blocks, tokenizer)
        if not keeps_copies(len(stream.ids)):
            refuse_unknown(valid, valid_stream, vocabulary)
            if len(left_out := _copies_of(valid_stream, stream, name_of(valid), names)):
                vocabulary, min_count = vocabulary_without(left_out)
        valid_ids = valid_stream.renumber(vocabulary.encode(valid_stream.tokens))
    for start, end in left_out.tolist():
        stream.ids[start:end] = len(stream.tokens)
    train = stream.renumber(np.append(vocabulary.encode(stream.tokens), np.int32(LEFT_OUT)))
    return Corpus(
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        min_count=min_count,
        train=train,
        valid=valid_ids,
        adapts=lexicon.earlier is not None,
    )


def refuse_unknown(source: Source, stream: Stream, vocabulary: Vocabulary) -> None:
    remedy = (
        "Its perplexity would be that of <unk>. Give text like the model's own, "
        f"or pass {option('verbatim', True)} to measure it all the same"
    )
    refuse_unknown_text(name_of(source), stream.counts_by_token(), vocabulary, remedy)


def _training_files(
    text: Source | Iterable[Source], valid: Source | None, outputs: Sequence[Path], verbatim: bool
) -> list[Source]:
    sources = [text] if isinstance(text, str | os.PathLike) else list(text)
    if not sources:
        raise InputError("no training files were given")
    valid_files = list_files([valid] if valid else [])
    files = list_files(sources, without=outputs)
    refuse_inputs(outputs, files + valid_files)
    held_out = set(map(_identity, valid_files))
    if not (kept := [file for file in files if _identity(file) not in held_out]):
        if verbatim:
            return files
        raise InputError(
            f"{names_of(files)} is the validation text too, which leaves nothing to train on. "
            f"Give {option('valid')} another text, or leave it out to have some held out"
        )
    for source in () if verbatim else sources:
        _refuse_test_sets(source, kept)
    return kept


def _identity(source: Source) -> object:
    """A key that is the same for every name of a file."""
    with suppress(OSError, ValueError):  # the reader will say what is wrong
        if source != STANDARD_INPUT and (status := Path(source).stat()).st_ino:
            return status.st_dev, status.st_ino
    return os.fspath(source)


def _refuse_test_sets(source: Source, files: list[Source]) -> None:
    """A data set often comes as one folder or zip archive, with its training and test parts."""
    if (path := Path(source)).is_dir():
        inside = [str(x.relative_to(path)) for x in map(Path, files) if x.is_relative_to(path)]
    else:  # a pipe can be read only once
        members = open_files(path) if path.is_file() else ()
        inside = [name.removeprefix(f"{path}/") for name, _ in members]
    training = {name for name in inside if _TRAINING_NAME.search(name)}
    held_out = {name for name in inside if _HELD_OUT_NAME.search(name)}
    training, held_out = training - held_out, held_out - training
    # Among many documents, one may be about a train and another about a test.
    if training and held_out and 10 * len(training | held_out) >= len(inside):
        raise InputError(
            f"{source} holds {min(held_out)!r:.80} beside {min(training)!r:.80}, and both would "
            "be trained on. Name the training files alone, unpacked if they are in an archive"
        )


def _take(stream: Stream, spans: Spans) -> Ids:
    return np.concatenate([stream.ids[:0], *(stream.ids[a:b] for a, b in spans.tolist())])


def _copies_of(valid: Stream, text: Stream, valid_name: str, names: str) -> Spans:
    found = (copies.copied_passages(text, valid), copies.copied_lines(text, valid))
    spans = copies.merged(np.concatenate(found))
    if 2 * size_of(spans) > len(text.ids):
        raise InputError(
            f"most of {names} is also in the validation text, {valid_name}. "
            f"Give {option('valid')} another text, or leave it out to have some held out"
        )
    if not copies.is_leak(copied := size_of(spans), len(valid.ids)):
        return spans[:0]
    warnings.warn(
        f"{copied:,} tokens of {names} repeat the validation text, and are left out", stacklevel=2
    )
    return spans


def _hold_out(
    stream: Stream, names: str, keeps_copies: Callable[[int], bool]
) -> tuple[Spans, Spans]:
    """The validation text, and what is not trained on: that text and its copies."""

    def with_copies(spans: Spans) -> Spans:
        valid = Stream(tokens=stream.tokens, counts=stream.counts, ids=_take(stream, spans))
        return copies.merged(np.concatenate([spans, copies.copied_passages(stream, valid)]))

    if (total := len(stream.ids)) < MIN_TOKENS_TO_HOLD_OUT:
        raise InputError(
            f"{names} has only {total} tokens, too few to hold some out for "
            f"validation; give more text, or pass {option('valid')}"
        )
    size = min(int(total * HELD_OUT_SHARE), MAX_HELD_OUT_TOKENS)
    held_out = _passages(stream.ids, size)
    left_out = held_out if keeps_copies(total - size_of(held_out)) else with_copies(held_out)
    if 10 * size_of(left_out) > 9 * total:  # the text only repeats one passage
        return held_out, held_out
    if (excess := size_of(left_out) / (2 * HELD_OUT_SHARE * total)) > 1.5:
        held_out = _passages(stream.ids, int(size / excess))  # the copies would cost too much text
        left_out = with_copies(held_out)
    is_leak = copies.is_leak(size_of(left_out) - size_of(held_out), size_of(held_out))
    return held_out, left_out if is_leak else held_out


def _passages(ids: Ids, size: int) -> Spans:
    """Passages of `size` tokens in all, spread over the text, whose end may be untypical."""
    passages = min(max(1, size // 100), MAX_HELD_OUT_PASSAGES)
    length = max(1, size // passages)

    def line_start_before(position: int) -> int:
        """Or `position` itself, where lines are much longer than a passage."""
        first = max(0, position - 2 * length)
        ends = np.flatnonzero(ids[first:position] == END_ID)
        return first + int(ends[-1]) + 1 if len(ends) else position

    ends = [line_start_before(len(ids) * n // passages) for n in range(1, passages + 1)]
    return copies.merged(np.array([(line_start_before(end - length), end) for end in ends]))
