"""The compiled scanner against `Tokenizer.split`, and the mapped file of ids."""

import errno
import io
import mmap
import sys
import tempfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fewmax import InputError
from fewmax.text import stream as streams
from fewmax.text.scanner import Scanner
from fewmax.text.sources import read_text
from fewmax.text.stream import LEFT_OUT, stream_lines, stream_text
from fewmax.text.tokenizers import TOKENIZERS, make_tokenizer

PIECES = [
    *"ab e'’_,.，。<>\n\t\u00a0\u3000\u2000\x1c\x85\u0301\u200d猫😀é\u1100\u1161",
    "<unk>",
    "<un",
    *"[]{}/|-1",
    *["<s>", "</S>", "[a", "é]", "{a-1}", "<" + "a" * 31],
]


def scanned(name, blocks, marks=True):
    scanner = Scanner(make_tokenizer(name, marks, marks))
    ids = np.concatenate(list(scanner.encode(blocks)))
    tokens = scanner.tokens()
    assert scanner.counts().tolist() == np.bincount(ids, minlength=len(tokens)).tolist()
    assert len(set(tokens)) == len(tokens)
    return [tokens[i] for i in ids]


def split(name, text, marks=True):
    tokenizer = make_tokenizer(name, marks, marks)
    return [token for line in text.split("\n") for token in [*tokenizer.split(line), "\n"]]


@pytest.mark.parametrize("marks", [True, False])
@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from(PIECES)).map("".join)), st.sampled_from(TOKENIZERS))
def test_the_scanner_splits_as_the_tokenizer_does_wherever_blocks_end(marks, blocks, name):
    assert scanned(name, [*blocks, "\n"], marks) == split(name, "".join(blocks), marks)


def test_the_scanner_agrees_on_what_is_a_mark():
    names = ["", "1", "-", "a", "a1", "/a", "a b", "a'b", "é" * 32, "é" * 33, "猫|-"]
    text = "".join(a + name + b for a in "<[{(" for b in ">]})" for name in names)
    assert scanned("words", [text, "\n"]) == split("words", text)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_scanner_agrees_on_characters_from_every_plane(name):
    codes = [*range(1, 0x3100), *range(0x3100, sys.maxunicode + 1, 97), sys.maxunicode]
    text = "a".join(map(chr, codes))
    assert scanned(name, [text, "\n"]) == split(name, text)


def test_words_with_the_same_hash_stay_apart():
    """Among so many words, about 29 pairs share all 32 bits, and their first 8 bytes."""
    words = [f"same-start-{number}" for number in range(500_000)]
    assert scanned("whitespace", [" ".join(words), f" {words[7]}\n"]) == [*words, words[7], "\n"]


def test_a_word_is_not_taken_for_one_that_starts_with_it():
    words = ["a" * length for length in [*range(300, 0, -1), 100_000]]
    assert scanned("whitespace", [" ".join(words * 2) + "\n"]) == [*words, *words, "\n"]


def test_ids_lie_in_a_mapped_file_that_leaves_nothing_behind(tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text("a b a\nc")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(streams, "BLOCK_IDS", 4)
    stream, _ = stream_text(read_text([text, text], "utf-8", None), "auto")
    assert stream.ids.tolist() == [1, 2, 1, 0, 3, 0] * 2
    assert isinstance(stream.ids.base.base, mmap.mmap)
    assert stream.renumber(np.array([7, LEFT_OUT, 8, 9], np.int32)).tolist() == [8, 7, 9, 7] * 2
    if sys.platform != "win32":
        assert list(tmp_path.iterdir()) == [text]


def test_a_full_disk_names_the_folder_and_the_mend(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: Full())
    with pytest.raises(InputError, match=r"No space left.*TMPDIR"):
        stream_lines([["a"]])


@given(st.lists(st.lists(st.sampled_from(["a", "7", 7, np.int64(8), "New York", "\n", ""]))))
def test_lists_of_tokens_are_taken_as_they_are(lines):
    stream = stream_lines(iter(line) for line in lines)
    spelled = [stream.tokens[i] if i else None for i in stream.ids]
    assert spelled == [token for line in lines for token in [*map(str, line), None]]
    counts = Counter(str(token) for line in lines for token in line)
    assert dict(zip(stream.tokens[1:], stream.counts[1:], strict=True)) == counts


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([["a"], "b c"], "line 1 must be a list of tokens; got 'b c'"),
        ([3], "line 0 must be a list"),
        ([[1.5]], r"a string or a whole number; got \[1.5"),
        ([[b"a"]], "a string or a whole number"),
        ([[["a"]]], "line 0: .* a string or a whole number"),
    ],
)
def test_anything_else_is_refused(lines, message):
    with pytest.raises(InputError, match=message):
        stream_lines(lines)
