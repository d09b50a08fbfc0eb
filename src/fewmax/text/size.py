"""The size of a text in units that no tokenizer changes."""

import re
from collections.abc import Iterable, Iterator

from fewmax.text.scanner import cut_between_tokens
from fewmax.text.tokenizers import NOTHING, Tokenizer

_BLANK_LINE = re.compile(r"\n[^\S\n]*(?=\n)")


class TextSize:
    """Counts the text in NFC, without sentence marks, and with one space between its words.

    Attributes:
        words: what stands between spaces, and one more for each line.
        bytes: in UTF-8, with one for each line end.
    """

    def __init__(self) -> None:
        self.words = self.bytes = 0

    def count(self, blocks: Iterable[str]) -> Iterator[str]:
        """Yield the same text, and count it on the way."""
        prepare = Tokenizer().prepare
        before = "\n"  # stands for the end of the last block: a line end, a word, or a space
        for block in cut_between_tokens(blocks, re.compile(NOTHING)):
            yield block
            text = before + prepare(block)
            words, carried = text.split(), before != "\n"
            count, letters = len(words) - carried, "".join(words).encode("utf-8", "surrogatepass")
            self.words += count + block.count("\n")
            self.bytes += len(letters) - carried + count + len(_BLANK_LINE.findall(text))
            line = text.rpartition("\n")[2]
            before = "\n" if not line.strip() else "x " if line[-1].isspace() else "x"
