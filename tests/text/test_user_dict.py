"""A user's words for the Chinese segmenter."""

import json
import pickle

import pytest

from fewmax import InputError
from fewmax.text.sources import read_text
from fewmax.text.stream import stream_text
from fewmax.text.tokenizers import make_tokenizer
from fewmax.text.user_dict import read_user_dict, user_dict_from_json

LINE = "哈利·波特初试云计算和β受体"
WORDS = ["哈利·波特", "初试", "云计算", "和", "β受体"]
ENTRIES = (("云计算", 5), ("哈利·波特", None), ("β受体", None))


@pytest.mark.parametrize(
    "content",
    [
        "云计算 5\n哈利·波特\nβ受体\n".encode(),
        "云计算\t 5 n\r\n\r\n 哈利·波特 nr\r\nβ受体".encode("utf-8-sig"),
        "云计算\u30005\n哈利·波特\nβ受体 n\n".encode("utf-16"),
        'Our terms,\n"word","freq"\n"云计算",5.0\n"哈利·波特",\n,\n"β受体",\n'.encode(),
        "云计算;5;n\n哈利·波特;;nr\nβ受体;;\n".encode(),
        '"云计算"\t"5"\n"哈利·波特"\t\n"β受体"\t\n'.encode(),
    ],
)
def test_frequencies_and_tags_are_optional(tmp_path, content):
    (tmp_path / "words").write_bytes(content)
    assert read_user_dict(tmp_path / "words") == ENTRIES


def test_the_words_stay_whole_and_other_tokenizers_are_untouched(tmp_path):
    (tmp_path / "text").write_text(LINE, "utf-8")
    stream, tokenizer = stream_text(
        read_text([tmp_path / "text"], "utf-8", None), "auto", user_dict=ENTRIES
    )
    assert stream.tokens[1:] == tokenizer.split(LINE) == WORDS
    assert pickle.loads(pickle.dumps(tokenizer)).split(LINE) == WORDS
    assert not {word for word, _ in ENTRIES} & set(make_tokenizer("jieba").split(LINE))


def test_the_longest_of_names_that_overlap_stays_whole():
    names = [("甲·乙", None), ("甲·乙·丙", None), ("乙·丁", None), ("丙·丁", 0)]
    split = make_tokenizer("jieba", user_dict=tuple(names)).split
    assert split("甲·乙·丙甲·乙·丁丙·丁") == ["甲·乙·丙", "甲·乙", "·", "丁丙", "·", "丁"]


def test_a_frequency_of_zero_splits_a_word():
    assert make_tokenizer("jieba").split("贾宝玉") == ["贾宝玉"]
    assert make_tokenizer("jieba", user_dict=(("贾宝玉", 0),)).split("贾宝玉") == ["贾", "宝玉"]


def test_mistakes_are_named(tmp_path):
    path = tmp_path / "words"
    for text, message in (
        ("\n", "has no words"),
        ("云计算，5\n", "line 1: '云计算，5'"),
        ("·" * 257, "limit of 256"),
        ("甲\n乙\n云计算 1,200 n\n", "line 3.*plain digits"),
    ):
        path.write_text(text, "utf-8")
        with pytest.raises(InputError, match=message):
            read_user_dict(path)
    path.write_text("云计算\n八一双鹿 3 nz\nEdu Trust认证 2000\n", "utf-8")
    with pytest.warns(UserWarning, match=r"line 3.*cannot hold a space"):
        assert read_user_dict(path) == (("云计算", None), ("八一双鹿", 3))
    with pytest.raises(InputError, match=r"jieba.*not chars"):
        make_tokenizer("chars", user_dict=ENTRIES)


def test_json_gives_it_back_or_an_error():
    assert user_dict_from_json(json.loads(json.dumps(ENTRIES))) == ENTRIES
    for damaged in (
        {},
        ["ab"],
        [["a", -1]],
        [["a b", 1]],
        [["", 1]],
        [["\ud800", 1]],
        [["a", "1"]],
    ):
        with pytest.raises(ValueError, match="user dictionary"):
            user_dict_from_json(damaged)
