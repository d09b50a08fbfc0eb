"""`--tokenizer auto`: choose a tokenizer by the scripts and punctuation in a sample."""

import re
import unicodedata

from fewmax.text.tokenizers import SPACED_PAIR, UNSPACED

# Lines with spaces between words, or without, are ignored if they are less of the text than this.
MIN_SPACED_SHARE, MIN_UNSPACED_SHARE = 0.05, 0.02
_SOUTHEAST_ASIAN = re.compile("[\u0e00-\u17ff]")
_ATTACHED_PUNCTUATION = re.compile(r"[^\W\d_]{2}[.,;:!?]+[\"'”’)]*$")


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
