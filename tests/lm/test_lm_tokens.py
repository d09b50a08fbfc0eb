"""A language model's tokens: subwords, a list, a user's dictionary; and figures across them."""

import io
import json
import math
import pickle
import sys

import pytest
import sentencepiece
import tokenizers
import toy_language
from hypothesis import given
from hypothesis import strategies as st

from fewmax import InputError, lm
from fewmax.text import subwords
from fewmax.text.size import TextSize
from fewmax.text.word_list import read_word_list

ODD = "the 马 zebra😀 <unk> [/red]"


def train(text, out=None, *, vocab=None, user_dict=None, overwrite=False, **options):
    settings = lm.Settings(**{"dim": 8, "epochs": 1} | options)
    return lm.train(
        text, out, settings=settings, vocab=vocab, user_dict=user_dict, overwrite=overwrite
    )


def hugging_face_file(path):
    """As BERT's: it adds marks, pads and truncates."""
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.decoder = tokenizers.decoders.WordPiece()
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=45, special_tokens=["[UNK]", "[CLS]"], show_progress=False
    )
    model.train_from_iterator(toy_language.text(50, seed=0).splitlines(), trainer)
    plain = tokenizers.Tokenizer.from_str(model.to_str())
    model.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A", special_tokens=[("[CLS]", 1)]
    )
    model.enable_truncation(3)
    model.enable_padding(length=30)
    model.save(str(path))
    return lambda line: [piece.replace("[UNK]", "<unk>") for piece in plain.encode(line).tokens]


def sentencepiece_file(path):
    lines, content = iter(toy_language.text(50, seed=0).splitlines()), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=content, vocab_size=25, minloglevel=2, num_threads=1
    )
    path.write_bytes(content.getvalue())
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return lambda line: model.id_to_piece(model.encode(line))


@pytest.mark.parametrize("write", [hugging_face_file, sentencepiece_file])
def test_a_tokenizers_file_splits_as_its_library_does(toy_text, tmp_path, fewmax, write):
    split, text = write(tmp_path / "pieces"), toy_text / "valid.txt"
    command = ["lm", "train", text, "--out", tmp_path / "model", "--dim", 8, "--epochs", 1]
    fewmax(*command, "--tokenizer", tmp_path / "pieces")
    fewmax(*command, "--tokenizer", tmp_path / "pieces", "--resume")
    (tmp_path / "pieces").unlink()
    model, line = lm.load(tmp_path / "model"), "the noun1 verb2 马 like1"
    assert model.tokenize(line) == split(line)
    assert model.unknown_words(line) == ["<unk>"]
    lines = text.read_text().splitlines()
    assert model.evaluate(text).tokens == sum(len(split(each)) + 1 for each in lines)
    printed = json.loads(fewmax("lm", "score", tmp_path / "model", "--json", stdin=line).out)
    assert printed["score"] == pytest.approx(model.score([line])[0].score, abs=1e-4)
    assert model.generate("the noun1 verb2", seed=0).startswith("the noun1 verb2")
    assert pickle.loads(pickle.dumps(model)).score([line]) == model.score([line])


def test_bpe_learns_from_a_pipe_and_knows_every_text(toy_text, tmp_path, fewmax):
    options = ["--tokenizer", "bpe", "--max-vocab", 270, "--dim", 8, "--epochs", 1]
    text = (toy_text / "valid.txt").read_text()
    fewmax("lm", "train", "-", "--out", tmp_path, *options, stdin=text)
    model = lm.load(tmp_path)
    assert len(model.tokens) == 270
    assert len(model.tokenize("the noun1")) < 5
    assert model.score([ODD])[0].unknown == 0
    assert model.generate(ODD, max_tokens=1, seed=0).startswith(ODD)
    shared = tokenizers.Tokenizer.from_file(str(tmp_path / "subwords.json"))
    assert model.tokenize(f"<s>  {ODD}\t</s>") == shared.encode(ODD).tokens


def test_a_long_line_is_split_in_parts_to_the_same_pieces():
    line = toy_language.text(3000, seed=0).replace("\n", " ").strip()
    tokenizer, blocks = subwords.learn_bpe([line, "\n"], 300)
    assert "".join(blocks) == line + "\n"
    assert len(tokenizer.parts(line)) > 3
    assert tokenizer.split(line) == tokenizer._model.encode(line).tokens


def test_the_tokenizers_copy_is_checked_replaced_and_never_a_users(toy_text, tmp_path):
    text, folder = toy_text / "valid.txt", tmp_path / "model"
    lm.save(train(text, folder, tokenizer="bpe"), tmp_path / "copy")
    (tmp_path / "copy" / "subwords.json").write_text("{}")
    with pytest.raises(InputError, match=r"subwords\.json is damaged"):
        lm.load(tmp_path / "copy")
    train(text, folder, tokenizer="bpe", max_vocab=260, overwrite=True)
    assert len(lm.load(folder).tokens) == 260
    train(text, folder, overwrite=True)
    assert not (folder / "subwords.json").exists()
    (folder / "subwords.json").write_text("mine")
    with pytest.raises(InputError, match=r"already holds subwords\.json"):
        train(text, folder, tokenizer="bpe", overwrite=True)
    train(text, folder, overwrite=True)
    assert (folder / "subwords.json").read_text() == "mine"


def test_mistakes_with_subwords_are_named(toy_text, tmp_path, monkeypatch):
    text = toy_text / "valid.txt"
    (tmp_path / "vocab.json").write_text('{"the": 0}')
    (tmp_path / "words").write_text("the\n")
    for options, message in [
        ({"tokenizer": text}, "neither a tokenizer.json nor a SentencePiece model"),
        ({"tokenizer": tmp_path / "vocab.json"}, "neither a tokenizer.json"),
        ({"tokenizer": tmp_path / "absent.json"}, "or the path of a tokenizer's file"),
        ({"tokenizer": "sentencepiece"}, "the path of the sentencepiece file"),
        ({"tokenizer": "bpe", "max_vocab": 100}, "must be from 258"),
        ({"tokenizer": "bpe", "min_count": 3}, "leave out `min_count`"),
        ({"tokenizer": "bpe", "vocab": tmp_path / "words"}, "leave out `vocab`"),
        ({"max_vocab": 9, "vocab": tmp_path / "words"}, "leave out `max_vocab`"),
    ]:
        with pytest.raises(InputError, match=message):
            train(text, **options)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"pip install 'fewmax\[subwords\]"):
        train(text, tokenizer="bpe")


@pytest.mark.parametrize(
    "content",
    [
        "<eps> 0\n<UNK> 1\nthe 2\ncafé 3\n#0 4\n<s> 5\n</s> 6\n",
        "\ufeff<UNK>\r\n the\r\n\r\ncafe\u0301\r\nthe\r\n<unk>",
    ],
)
def test_kaldis_list_and_a_plain_one(tmp_path, content):
    (tmp_path / "words").write_bytes(content.encode())
    assert read_word_list(tmp_path / "words") == ["<UNK>", "the", "café"]


def test_a_fixed_list_is_the_vocabulary(toy_text, tmp_path, fewmax):
    words = {*toy_language.text(200, seed=0).split(), "zebra"} - {"verb3"}
    (tmp_path / "words.txt").write_text("".join(f"{w} {i}\n" for i, w in enumerate(sorted(words))))
    options = ["--vocab", tmp_path / "words.txt", "--dim", 8, "--epochs", 2]
    fewmax("lm", "train", toy_text / "valid.txt", "--out", tmp_path / "model", *options)
    model = lm.load(tmp_path / "model")
    assert set(model.tokens) == words | {"</s>", "<unk>"}
    assert model.unknown_words("zebra verb3") == ["verb3"]
    unseen, seen = model.score(["the zebra", "the noun1"], exact=True)
    assert -20 < unseen.token_scores[1] < seen.token_scores[1] - 2


def test_a_list_that_does_not_suit_the_text_is_pointed_out(toy_text, tmp_path):
    text, words = toy_text / "valid.txt", tmp_path / "words"
    for content, message in [
        ("der\ndie\ndas\n", "100% of the words.*not in the vocabulary"),
        ("the DH AH\n", "line 1: `vocab` takes a word on each line"),
        ("<eps> 0\n", "no words"),
    ]:
        words.write_text(content)
        with pytest.raises(InputError, match=message):
            train(text, vocab=words)
    words.write_text("\n".join([*text.read_text().split(), "u.s."]))
    with pytest.warns(UserWarning, match="splits some words.*'u.s.'"):
        train(text, vocab=words, tokenizer="words")


def test_a_list_of_characters_keeps_the_space(tmp_path):
    (tmp_path / "text").write_text("ab ba c\n" * 20)
    (tmp_path / "letters").write_text("a\nb\n")
    model = train(tmp_path / "text", vocab=tmp_path / "letters", tokenizer="chars")
    assert model.unknown_words("ab c") == ["c"]


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_tokenizer_without_an_unknown_piece_drops_no_character(tmp_path, byte_fallback):
    model = tokenizers.models.BPE({"a": 0}, [], byte_fallback=byte_fallback)
    tokenizers.Tokenizer(model).save(str(path := tmp_path / "tokenizer.json"))
    assert subwords.read_subwords(path).split("aΩa") == ["a", "<unk>", "a"]
    learned, text = subwords.learn_bpe(["a\n"], 256)
    assert (list(text), learned.with_unknown_piece()) == (["a\n"], learned)


def test_a_tokenizer_with_a_piece_for_each_byte_drops_nothing():
    pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
    read = subwords.HuggingFace(content=model.to_str().encode())
    assert (read.split("Ω"), read.with_unknown_piece()) == (["<0xCE>", "<0xA9>"], read)


def test_a_release_of_tokenizers_without_trainers_is_named(toy_text, monkeypatch):
    stored = subwords.Bpe(content=b"{}")
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    for use in (lambda: train(toy_text / "valid.txt", tokenizer="bpe"), lambda: stored.split("a")):
        with pytest.raises(InputError, match=r"^this tokenizer cannot use tokenizers 1\.0\.1: pip"):
            use()


def test_a_users_dictionary_stays_with_the_model(tmp_path, fewmax):
    (tmp_path / "text").write_text("我们喜欢云计算\n他们研究哈利·波特\n" * 40, "utf-8")
    (tmp_path / "words").write_text("云计算 5 n\n哈利·波特\n", "utf-8")
    options = ["--user-dict", tmp_path / "words", "--dim", 4, "--epochs", 1]
    log = fewmax("lm", "train", tmp_path / "text", "--out", tmp_path / "model", *options).err
    assert "chose the tokenizer jieba" in log
    (tmp_path / "words").write_text("喜欢云\n", "utf-8")
    printed = fewmax("lm", "score", tmp_path / "model", "--json", stdin="研究云计算").out
    assert json.loads(printed)["tokens"] == ["研究", "云计算", "</s>"]
    options += ["--init", tmp_path / "model"]
    fewmax("lm", "train", tmp_path / "text", "--out", tmp_path / "more", *options)
    assert lm.load(tmp_path / "more").tokenize("喜欢云哈利·波特") == ["喜欢云", "哈利·波特"]


@given(st.lists(st.sampled_from(["a", "é", "马", "，", ",", " ", "\t", "\n", " <s> "])), st.data())
def test_a_texts_size_does_not_depend_on_its_blocks(pieces, data):
    text, size = "".join(pieces) + "\n", TextSize()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    blocks = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    assert "".join(size.count(blocks)) == text
    lines = [line.replace("<s>", "").split() for line in text.split("\n")[:-1]]
    assert size.words == sum(len(words) + 1 for words in lines)
    assert size.bytes == sum(len(" ".join(words).encode()) + 1 for words in lines)


@pytest.mark.parametrize("tokenizer", ["whitespace", "chars", "bpe"])
def test_bits_per_byte_and_perplexity_per_word(toy_text, tmp_path, fewmax, tokenizer):
    """One line is one stream, so its exact score has all that the figures need."""
    line = "the noun1 zébra like1"
    (tmp_path / "test").write_text(line + "\n", "utf-8")
    model = train(toy_text / "valid.txt", tmp_path / "model", tokenizer=tokenizer)
    nats = -model.score([line], exact=True)[0].score
    result = json.loads(fewmax("lm", "eval", tmp_path / "model", tmp_path / "test", "--json").out)
    assert (result["words"], result["bytes"]) == (5, 23)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / 23, rel=1e-5)
    assert result["word_perplexity"] == pytest.approx(math.exp(nats / 5), rel=1e-4)


def test_a_texts_own_unk_is_no_spelling(toy_model, tmp_path):
    (tmp_path / "test").write_text("the <unk> verb1\n\n")
    result = lm.load(toy_model).evaluate(tmp_path / "test")
    assert result.word_perplexity == pytest.approx(result.perplexity)


def test_perplexity_for_each_line(toy_model, fewmax):
    lines = "a the noun1 verb2 like1\nb like1 the the\n"
    output = fewmax("lm", "score", toy_model, "--perplexity", "--ids", stdin=lines).out.split()
    assert output[1::2] == ["a", "b"]
    assert float(output[0]) == pytest.approx(toy_language.PERPLEXITY, rel=0.15)
    record = json.loads(fewmax("lm", "score", toy_model, "--json", stdin="like1 the the").out)
    assert record["perplexity"] == pytest.approx(math.exp(-record["score"] / 4), rel=1e-4)
    assert record["perplexity"] == pytest.approx(float(output[2]), rel=1e-4)
