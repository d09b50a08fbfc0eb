"""A language model's text: a vocabulary and streams of ids, with an end token after every line."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewmax._app.files import refuse_inputs
from fewmax._errors import InputError, option
from fewmax.lm.lexicon import Lexicon
from fewmax.lm.settings import Settings
from fewmax.text.reader import Source, name_of
from fewmax.text.sources import list_files, names_of, read_text
from fewmax.text.stream import END_ID, LEFT_OUT, Stream, stream_text
from fewmax.text.tokenizers import Tokenizer
from fewmax.text.vocabulary import Ids, Vocabulary

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_TOKENS = 100_000
MAX_HELD_OUT_PASSAGES = 20
MIN_TOKENS_TO_HOLD_OUT = 20


@dataclass(frozen=True)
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


def encode_file(
    source: Source,
    encoding: str,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    field: str | None = None,
) -> Ids:
    stream = stream_file(source, read_text([source], encoding, field), tokenizer)
    return stream.renumber(vocabulary.encode(stream.tokens))


def read_corpus(
    text: Source | Iterable[Source],
    valid: Source | None,
    settings: Settings,
    encoding: str = "utf-8",
    field: str | None = None,
    outputs: Sequence[Path] = (),
    lexicon: Lexicon | None = None,
) -> Corpus:
    """Read training text. Without `valid`, some is held out, and its words are not counted.

    `valid` and `outputs` are skipped where a folder or pattern includes them.
    """
    sources = [text] if isinstance(text, str | os.PathLike) else list(text)
    if not sources:
        raise InputError("no training files were given")
    valid_files = list_files([valid] if valid else [])
    files = list_files(sources, without=[*outputs, *valid_files])
    refuse_inputs(outputs, files + valid_files)
    names, lexicon = names_of(files), lexicon or Lexicon()
    stream, tokenizer = lexicon.split(read_text(files, encoding, field), settings)
    if stream.counts[END_ID] == len(stream.ids):
        raise InputError(f"there are no words in {names}")
    held_out = _hold_out(stream) if valid is None else np.empty(0, np.int32)
    train_counts = stream.counts - np.bincount(held_out, minlength=len(stream.tokens))
    counts = dict(zip(stream.tokens, train_counts.tolist(), strict=True))
    vocabulary, min_count = lexicon.vocabulary(counts, tokenizer, settings, names)
    new_ids = vocabulary.encode(stream.tokens)
    if valid is not None:
        valid_ids = encode_file(valid, encoding, tokenizer, vocabulary, field)
    elif len(held_out):
        valid_ids = new_ids[held_out]
    else:
        raise InputError(
            f"{names} has only {len(stream.ids)} tokens, too few to hold some out for "
            f"validation; give more text, or pass {option('valid')}"
        )
    train = stream.renumber(np.append(new_ids, np.int32(LEFT_OUT)))
    return Corpus(tokenizer, vocabulary, min_count, train, valid_ids, lexicon.earlier is not None)


def _hold_out(stream: Stream) -> Ids:
    """Remove the validation ids from the stream, leaving `len(stream.tokens)` as a filler."""
    taken, gap = [np.empty(0, np.int32)], len(stream.tokens)
    for passage in [stream.ids[place] for place in _passages_to_hold_out(stream.ids)]:
        taken.append(passage[passage != gap])
        passage[:] = gap
    return np.concatenate(taken)


def _passages_to_hold_out(ids: Ids) -> Iterator[slice]:
    """Passages spread over the text, since its end alone may not be like the rest."""
    total = len(ids)
    if total < MIN_TOKENS_TO_HOLD_OUT:
        return
    size = min(int(total * HELD_OUT_SHARE), MAX_HELD_OUT_TOKENS)
    passages = min(max(1, size // 100), MAX_HELD_OUT_PASSAGES)
    length = size // passages

    def line_start_before(position: int) -> int:
        """Or `position` itself, where lines are much longer than a passage."""
        first = max(0, position - 2 * length)
        ends = np.flatnonzero(ids[first:position] == END_ID)
        return first + int(ends[-1]) + 1 if len(ends) else position

    for passage in range(1, passages + 1):
        end = line_start_before(total * passage // passages)
        yield slice(line_start_before(end - length), end)
