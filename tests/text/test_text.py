"""Reading, splitting and numbering text."""

import bz2
import gzip
import lzma
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewmax import InputError
from fewmax.lm import Settings
from fewmax.lm.corpus import read_corpus
from fewmax.text import reader
from fewmax.text.choice import choose_tokenizer
from fewmax.text.reader import read_lines
from fewmax.text.sources import read_text
from fewmax.text.stream import stream_text
from fewmax.text.tokenizers import TOKENIZERS, make_tokenizer
from fewmax.text.vocabulary import Vocabulary

CLEAN = "the café is open\n\nnaïve 猫 sat\n"
FORMS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "doubled spaces": CLEAN.replace(" ", "  ").encode(),
    "NFD": unicodedata.normalize("NFD", CLEAN).encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz of UTF-16": lzma.compress(CLEAN.encode("utf-16")),
}


def write(folder, content, name="text"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def corpus_of(path, valid=None, min_count=None):
    return read_corpus(path, valid, Settings(min_count=min_count))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_every_form_gives_the_clean_tokens(tmp_path, monkeypatch, form, tokenizer, chunk_bytes):
    monkeypatch.setattr(reader, "CHUNK_BYTES", chunk_bytes)
    split = make_tokenizer(tokenizer).split
    path, clean = write(tmp_path, FORMS[form]), list(map(split, CLEAN.splitlines()))
    assert list(map(split, read_lines(path))) == clean
    stream, _ = stream_text(read_text([path], "utf-8", None), tokenizer)
    assert [stream.tokens[i] for i in stream.ids] == [t for line in clean for t in [*line, "\n"]]


def test_only_line_ends_end_lines(tmp_path):
    line = "BZh is a word\x0c\x1c\x85\u2028and so on"
    assert list(read_lines(write(tmp_path, line))) == [line]


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "café"), ("gb18030", "你好")])
def test_another_encoding_is_refused_with_its_place_or_read_on_request(tmp_path, encoding, word):
    path = write(tmp_path, f"one\r\ntwo\r\n{word} x\r\n".encode(encoding))
    with pytest.raises(InputError, match=r"text, line 3: .*`encoding`"):
        list(read_lines(path))
    assert list(read_lines(path, encoding))[2] == f"{word} x"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FORMS["gzip"][:-9], "cut short"),
        (FORMS["bzip2"][:-9], "cut short"),
        (FORMS["xz of UTF-16"][:40], "cut short"),
        ("plain words".encode("utf-16-le"), "not plain text in utf-8"),
        (b"", "no words"),
        (b" \n\n", "no words"),
        (" ".join("abcdefghijklmnopqrstuvwxyz"), "no word occurs 2 times"),
        (b"one one\n", "pass `valid`"),
    ],
)
def test_unusable_text_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        corpus_of(write(tmp_path, content))


@pytest.mark.parametrize("encoding", ["utf-9", "hex"])
def test_an_unknown_encoding_is_named(tmp_path, encoding):
    with pytest.raises(InputError, match=f"'{encoding}' is not a text encoding"):
        list(read_lines(write(tmp_path, "a"), encoding))


@pytest.mark.parametrize(
    ("name", "line", "tokens"),
    [
        ("whitespace", " Hi, <unk> you! ", ["Hi,", "<unk>", "you!"]),
        ("words", "Hi, don't (<unk>)!", ["Hi", ",", "don't", "(", "<unk>", ")", "!"]),
        ("words", "हिन्दी भाषा।", ["हिन्दी", "भाषा", "।"]),
        ("chars", "猫 \t a<unk> ", ["猫", " ", "a", "<unk>"]),
    ],
)
def test_tokenizers(name, line, tokens):
    assert make_tokenizer(name).split(line) == tokens


@given(st.text(), st.sampled_from(TOKENIZERS))
def test_tokenizers_drop_nothing_but_spaces_and_sentence_marks(line, name):
    tokens = make_tokenizer(name).split(line)
    kept = re.sub("</?[sS]>", "", unicodedata.normalize("NFC", line))
    assert "".join("".join(tokens).split()) == "".join(kept.split())
    assert not {"", "\n"} & set(tokens)


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        ("the U.S. army , it said , left in 1 @.@ 5 days .", "whitespace"),
        ("It rained, so we stayed in. Then it stopped.", "words"),
        ("天下大势，分久必合，合久必分。", "chars"),
        ("天下 大势 ， 分 久 必 合 。", "whitespace"),
        ("我们使用PyTorch训练Transformer模型，在WikiText上评估perplexity。", "chars"),
        ("我们使用 PyTorch 训练 Transformer 模型", "chars"),
        ("你好\n在吗\n好的\n谢谢你\n", "chars"),
        ("The town ( 北京 ) lies in the north of the country .", "whitespace"),
        ("นักเรียน อ่าน หนังสือ ที่ โรงเรียน\nវា ជា សៀវភៅ របស់ ខ្ញុំ", "whitespace"),
        ("นักเรียนอ่านหนังสือที่โรงเรียน วันนี้อาหารของประเทศอร่อยมาก", "chars"),
        ("It rained, so we stayed in.\n天下大势，分久必合，合久必分。", "mixed"),
        ("it rained , so we stayed in .\n天下 大势 ， 分 久 必 合 。", "whitespace"),
    ],
)
def test_the_tokenizer_is_chosen_by_the_text(sample, name):
    assert choose_tokenizer(sample) == name


@pytest.mark.parametrize("order", [1, -1])
def test_words_and_characters_are_found_whichever_text_comes_first(order, tmp_path):
    (tmp_path / "en").write_text("It isn't far, 𠀀.\n" * 20_000, "utf-8")
    (tmp_path / "zh").write_text(
        "天下用PyTorch。\n" * 80_000 + "分久必合合久必分\n" * 80_000, "utf-8"
    )
    stream, tokenizer = stream_text(
        read_text([tmp_path / "en", tmp_path / "zh"][::order], "utf-8", None), "auto"
    )
    assert set(stream.tokens) == {"It", "isn't", "far", "PyTorch", *"\n,.𠀀天下用。分久必合"}
    assert stream.counts[stream.tokens.index("合")] == 160_000
    assert tokenizer.join(tokenizer.split("It is 天下, ไทย.")) == "It is天下, ไทย."


def test_ids_go_by_count_and_then_by_spelling():
    vocabulary = Vocabulary.from_counts({"b": 3, "a": 3, "\n": 1, "c": 9, "x": 1, "y": 1}, 2)
    assert vocabulary.tokens == ["c", "a", "b", "<unk>", "\n"]
    assert vocabulary.counts == [9, 3, 3, 2, 1]
    assert vocabulary.encode(["b", "x", "</s>"]).tolist() == [2, 3, 3]


def test_a_text_with_its_own_unknown_word_keeps_every_word(tmp_path):
    path = write(tmp_path, "a a b <unk>\n\n")
    corpus = corpus_of(path, valid=write(tmp_path, "b a\n", "valid"))
    assert [corpus.vocabulary.tokens[i] for i in corpus.train] == [*"aab", "<unk>", "\n", "\n"]


def test_held_out_text_is_whole_lines_from_all_over_and_is_not_counted(tmp_path):
    path = write(tmp_path, "".join(f"of line{n} part{n // 500}\n" for n in range(2000)))
    corpus = corpus_of(path, min_count=1)
    assert len(corpus.train) + len(corpus.valid) == 8000
    assert len(corpus.valid) == pytest.approx(400, rel=0.1)
    lines = corpus.valid.reshape(-1, 4)
    assert (lines[:, 1] == corpus.vocabulary.unknown_id).all()
    assert (lines[:, 3] == corpus.vocabulary.end_id).all()
    assert len(set(lines[:, 2])) == 4
    assert np.bincount(corpus.train).tolist() == [n for n in corpus.vocabulary.counts if n]


def test_one_line_of_a_million_words_is_kept_whole(tmp_path):
    corpus = corpus_of(write(tmp_path, "a b c d " * 250_000))
    assert len(corpus.train) + len(corpus.valid) == 1_000_001
    assert len(corpus.valid) == pytest.approx(50_000, rel=0.01)


@given(st.lists(st.integers(0, 400), min_size=1, max_size=30))
def test_some_text_is_always_held_out_and_most_is_kept(tmp_path_factory, lengths):
    # No passage recurs, since a copy of the held-out text would be left out.
    lines = (" ".join(f"w{n}x{i}" for i in range(size)) for n, size in enumerate([30, *lengths]))
    corpus = corpus_of(write(tmp_path_factory.mktemp("text"), "\n".join(lines) + "\n"), None, 1)
    assert len(corpus.train) + len(corpus.valid) == sum(lengths) + len(lengths) + 31
    assert 0 < len(corpus.valid) < len(corpus.train) / 5
