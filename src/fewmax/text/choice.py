"""`--tokenizer auto`: choose by a sample from the whole text, so that its order decides nothing."""

import codecs
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from fewmax._app.activity import tracked
from fewmax._errors import InputError, option
from fewmax.text.reader import CHUNK_BYTES
from fewmax.text.tokenizers import SPACED_PAIR, UNSPACED

PASSAGES, PASSAGE_BYTES = 512, 1024
# Less of the text than this, in lines with or without spaces between words, counts as stray lines.
MIN_SPACED_SHARE, MIN_UNSPACED_SHARE = 0.05, 0.02
_SOUTHEAST_ASIAN = re.compile("[\u0e00-\u17ff]")
_ATTACHED_PUNCTUATION = re.compile(r"[^\W\d_]{2}[.,;:!?]+[\"'”’)]*$")


@contextmanager
def sampled(blocks: Iterable[str]) -> Iterator[tuple[str, Iterator[str]]]:
    """Passages from all over the text, and its blocks again, from a file that has no name."""
    with tempfile.SpooledTemporaryFile(CHUNK_BYTES, prefix="fewmax-text-", buffering=0) as file:
        for block in blocks:
            _write(file, block.encode("utf-8", "surrogatepass"))
        size, passages = file.tell(), []
        step = max(PASSAGE_BYTES, size // PASSAGES)
        for start in range(0, size, step):
            file.seek(start)
            passages.append(file.read(PASSAGE_BYTES))
        sample = (b"" if step == PASSAGE_BYTES else b"\n").join(passages)
        file.seek(0)
        starts = tracked("splitting the text", range(0, size, CHUNK_BYTES))
        chunks = (file.read(CHUNK_BYTES) for _ in starts)
        yield sample.decode("utf-8", "ignore"), codecs.iterdecode(chunks, "utf-8", "surrogatepass")


def _write(file: IO[bytes], content: bytes) -> None:
    try:
        while content:
            content = content[file.write(content) :]
    except OSError as error:
        raise InputError(
            f"cannot keep a copy of the text in {tempfile.gettempdir()}: {error.strerror}. Set "
            f"TMPDIR to a folder with room, or name a {option('tokenizer')}, which needs none"
        ) from None


def choose_tokenizer(sample: str) -> str:
    """The name of the tokenizer that suits text like `sample`."""
    sample, unspaced, spaced_size = unicodedata.normalize("NFC", sample), [], 0
    for line in sample.split("\n"):
        chunks = line.split()
        lengths = [len(chunk) for chunk in chunks if not chunk.isascii() and UNSPACED.search(chunk)]
        # Another script's word counts as three characters, so technical terms decide nothing.
        if 2 * sum(lengths) > 3 * (len(chunks) - len(lengths)):
            unspaced.append(line)
        elif len(chunks) > 1:
            spaced_size += len(line)
    size = spaced_size + (unspaced_size := sum(map(len, unspaced)))
    if unspaced_size > MIN_UNSPACED_SHARE * size and not _is_segmented("\n".join(unspaced)):
        return "mixed" if spaced_size > MIN_SPACED_SHARE * size else "chars"
    # Prose ends about one word in ten with punctuation. Tokenised text has only abbreviations.
    chunks = sample.split()
    attached = sum(
        bool(_ATTACHED_PUNCTUATION.search(chunk[-8:])) for chunk in chunks if not chunk.isalnum()
    )
    return "words" if attached > 0.02 * len(chunks) else "whitespace"


def _is_segmented(text: str) -> bool:
    """Whether text in a script without spaces has been given one after each word."""
    chunks = [chunk for chunk in text.split() if UNSPACED.search(chunk)]
    # Thai, Lao, Burmese and Khmer take about three letters for what one Chinese character says.
    length = sum(len(chunk) / (3 if _SOUTHEAST_ASIAN.search(chunk) else 1) for chunk in chunks)
    return length <= 4 * len(chunks) and length < 8 * len(SPACED_PAIR.findall(text))
