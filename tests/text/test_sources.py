"""Ordinary text in both commands: folders, JSON Lines, Chinese, and the limits."""

import gzip
import json
import random
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewmax import InputError, lm, vectors
from fewmax.lm.corpus import read_corpus
from fewmax.text import reader, scanner
from fewmax.text.scanner import Scanner
from fewmax.text.sources import read_text
from fewmax.text.tokenizers import TOKENIZERS, make_tokenizer
from fewmax.text.vocabulary import Vocabulary

PHRASES = ["我们喜欢北京", "他们学习中文", "今天天气很好", "老师在图书馆"]


def chinese(lines):
    chance = random.Random(0)
    return "".join("，".join(chance.choices(PHRASES, k=3)) + "。\n" for _ in range(lines))


def text_of(*sources, field=None):
    return "".join(read_text(sources, "utf-8", field))


def test_a_folder_is_its_files_in_order(tmp_path):
    for name in ("b.txt", "a/z.txt", "a/.hidden", ".git/config", "c"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert text_of(tmp_path) == "a/z.txt\nb.txt\nc\n"
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="no files to read"):
        text_of(tmp_path / "empty")


def test_json_lines(tmp_path):
    records = [{"a": {"b": "one\r\ntwo\n"}}, {"a.b": "三 \ud83d"}, {"a": {"b": ""}}]
    content = "\n\n".join(map(json.dumps, records)).encode()
    (tmp_path / "1.jsonl.gz").write_bytes(gzip.compress(content))
    (tmp_path / "2.txt").write_text("plain")
    assert text_of(tmp_path, field="a.b") == "one\ntwo\n三 \ufffd\n\nplain\n"
    with pytest.raises(InputError, match="`field='text'`"):
        text_of(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"body": "a"}', r"no field 'text'; there are \['body'\]"),
        ('["text"]', "no field 'text'"),
        ('{"text": null}', "not a string"),
        (r'{"text": "\u0000"}', "NUL"),
    ],
    ids=["cut", "deep", "other", "list", "null", "nul"],
)
def test_a_bad_record_is_placed(tmp_path, line, message):
    (tmp_path / "data").write_text('{"text": "fine"}\n\n' + line)
    with pytest.raises(InputError, match=f"data, line 3: .*{message}"):
        text_of(tmp_path / "data", field="text")


@pytest.mark.parametrize("command", ["lm", "vectors"])
def test_every_kind_of_source_gives_the_same_model(toy_text, tmp_path, fewmax, command):
    text = (toy_text / "valid.txt").read_text()
    lines, folder = text.splitlines(keepends=True), tmp_path / "folder"
    folder.mkdir()
    (folder / "1").write_text("".join(lines[:100]))
    (folder / "2").write_text("".join(lines[100:]))
    records = "".join(json.dumps({"id": 1, "text": line.strip()}) + "\n" for line in lines)
    options = ["--dim", 4, "--epochs", 1, "--overwrite", "--out", folder / "out"]
    options += ["--threads", 1] if command == "vectors" else []
    results = set()
    for sources, stdin in [
        ([folder / "1", folder / "2"], ""),
        ([folder], ""),  # which now holds the output too
        (["-"], text),
        (["-", "--field", "text"], records),
    ]:
        fewmax(command, "train", *sources, *options, stdin=stdin)
        results.add((folder / ("out/model.safetensors" if command == "lm" else "out")).read_bytes())
    assert len(results) == 1


def test_eval_and_score_read_records(toy_model, fewmax):
    records = '{"t": "the noun1"}\n{"t": "the\\nzebra"}\n'
    scored = fewmax("lm", "score", toy_model, "--field", "t", stdin=records)
    first, *others = fewmax("lm", "score", toy_model, stdin="the noun1\nthe\nzebra\n").out.split()
    expected = [float(first), sum(map(float, others))]
    assert list(map(float, scored.out.split())) == pytest.approx(expected, abs=2e-4)
    output = fewmax("lm", "eval", toy_model, "-", "--field", "t", "--json", stdin=records).out
    assert (json.loads(output)["tokens"], json.loads(output)["unknown"]) == (7, 1)


def test_max_vocab_keeps_the_most_frequent(tmp_path):
    counts = {"\n": 1, "<unk>": 2, "c": 5, "b": 5, "a": 9, "d": 3}
    capped = Vocabulary.from_counts(counts, 1, 4)
    assert dict(zip(capped.tokens, capped.counts, strict=True)) == {
        "<unk>": 10,
        "a": 9,
        "b": 5,
        "\n": 1,
    }
    (tmp_path / "text").write_text("a a a b b c\n" * 50)
    model = lm.train(tmp_path / "text", settings=lm.Settings(dim=4, epochs=1, max_vocab=3))
    assert model.unknown_words("a b c") == ["b", "c"]
    settings = vectors.Settings(dim=4, max_vocab=2, subsample=0)
    assert vectors.train(tmp_path / "text", settings=settings).words == ["a", "b"]


@pytest.mark.parametrize(("tokenizer", "after"), [("auto", "喜"), ("jieba", "喜欢")])
def test_chinese(tmp_path, fewmax, tokenizer, after):
    (tmp_path / "text").write_bytes(chinese(300).encode("gb18030"))
    options = ["--out", tmp_path / "model", "--tokenizer", tokenizer, "--dim", 16, "--epochs", 6]
    options += ["--learning-rate", 0.03]
    assert "gb18030" in fewmax("lm", "train", tmp_path / "text", *options, status=1).err
    log = fewmax("lm", "train", tmp_path / "text", *options, "--encoding", "gb18030").err
    assert ("chose the tokenizer chars" in log) == (tokenizer == "auto")
    assert fewmax("lm", "predict", tmp_path / "model", "我们").out.split()[1] == after
    generated = fewmax("lm", "generate", tmp_path / "model", "我们", "--temperature", 0).out
    assert generated.startswith("我们喜欢北京")
    assert " " not in generated


def test_jieba_keeps_latin_words_apart_and_unknown_whole():
    tokenizer, line = make_tokenizer("jieba"), "我们喜欢New York和<unk>。Yes, we do."
    assert tokenizer.split(line)[:7] == ["我们", "喜欢", "New", "York", "和", "<unk>", "。"]
    assert tokenizer.join(tokenizer.split(line)) == line


def test_jieba_without_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "rjieba", None)
    with pytest.raises(InputError, match=r"pip install 'fewmax\[jieba\]"):
        make_tokenizer("jieba")


def scanned(name, blocks):
    machine = Scanner(make_tokenizer(name))
    ids = [index for block in machine.encode(blocks) for index in block]
    return [machine.tokens()[index] for index in ids]


@given(
    st.sampled_from(TOKENIZERS[:3]),
    st.lists(
        st.sampled_from(["a\u3000", "e\u0301\xa0", "<unk>\x0c", "b'c\u2003", "\u1100\u1161\xa0"])
    ),
    st.integers(1, 9),
)
def test_a_long_stretch_without_plain_spaces_is_cut_safely(name, pieces, size):
    line = "".join(pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanner, "MAX_TOKEN_BYTES", 12)
        blocks = [*(line[start : start + size] for start in range(0, len(line), size)), "\n"]
        assert scanned(name, blocks) == [*make_tokenizer(name).split(line), "\n"]


@pytest.mark.parametrize("name", ["words", "chars"])
@pytest.mark.parametrize("size", [1, 7])
def test_a_long_stretch_is_not_cut_inside_a_mark(monkeypatch, name, size):
    monkeypatch.setattr(scanner, "MAX_TOKEN_BYTES", 12)
    line = "a</s>[b-c]+<unk><s>" * 20
    blocks = [*(line[start : start + size] for start in range(0, len(line), size)), "\n"]
    assert scanned(name, blocks) == [*make_tokenizer(name).split(line), "\n"]


@pytest.mark.parametrize("name", ["whitespace", "words"])
def test_an_endless_token_is_refused_at_once(name):
    with pytest.raises(InputError, match=r"limit of 1,048,576 bytes.*'aaa"):
        scanned(name, iter(lambda: "a" * 100_000, None))
    with pytest.raises(InputError, match="limit of 1,048,576 bytes"):
        scanned(name, ["b " + "字" * 400_000 + " b\n"])


def test_the_other_limits(monkeypatch):
    with pytest.raises(InputError, match="file, line 2: it is longer than"):
        list(reader.split_lines(["a\n", *["a" * 2**20] * 65], "file"))
    monkeypatch.setattr(scanner, "MAX_DISTINCT", scanner.INITIAL_CAPACITY)
    with pytest.raises(InputError, match="more than 16,383 distinct tokens"):
        scanned("whitespace", [" ".join(map(str, range(20_000)))])


def test_records_are_known_by_their_first_line(tmp_path):
    for name in ("a.json", "a.txt"):
        (tmp_path / name).write_text('{"text": "one"}\n{"text": "two"}\n')
    with pytest.raises(InputError, match=r"a\.json is JSON Lines"):
        list(read_text([tmp_path / "a.json"], "utf-8", None))
    assert "".join(read_text([tmp_path / "a.txt"], "utf-8", "text")) == "one\ntwo\n"
    assert "".join(read_text([tmp_path / "a.txt"], "utf-8", None)).startswith("{")


def test_a_byte_order_mark_is_dropped_at_the_start_of_any_line(tmp_path):
    (tmp_path / "a").write_bytes("café naïve über\n".encode() + "the".encode("utf-8-sig"))
    assert text_of(tmp_path / "a") == "café naïve über\nthe\n"
    (tmp_path / "a").write_text("a \ufeff b", "utf-8")
    assert text_of(tmp_path / "a") == "a \ufeff b\n"


def test_neither_the_validation_text_nor_the_model_is_trained_on(tmp_path):
    (tmp_path / "a.txt").write_text("one two\n" * 20)
    (tmp_path / "valid.txt").write_text("two one\n" * 5)
    options = {"valid": tmp_path / "valid.txt", "settings": lm.Settings(dim=4, epochs=1)}
    for files in (sorted(tmp_path.iterdir()), tmp_path):
        events = []
        lm.train(files, tmp_path, resume=True, report=events.append, **options)
        assert events[0].train_tokens == 60


def test_a_prompts_last_space_counts_among_characters(tmp_path):
    (tmp_path / "a.txt").write_text("ab cd\n" * 200)
    settings = lm.Settings(
        dim=16, epochs=2, tokenizer="chars", learning_rate=0.03, sequence_length=6
    )
    model = lm.train(tmp_path / "a.txt", settings=settings)
    assert [model.predict(text, top=1)[0][0] for text in ("ab", "ab ")] == [" ", "c"]


def test_a_validation_folder_stays_out_of_the_text_when_its_files_are_named(tmp_path):
    (tmp_path / "valid").mkdir()
    (held := tmp_path / "valid/held.txt").write_text("b b b\n")
    (text := tmp_path / "text.txt").write_text("a a a\n")
    corpus = read_corpus([text, held], tmp_path / "valid", lm.Settings())
    assert "b" not in corpus.vocabulary.tokens


def test_score_refuses_records_without_a_field_and_counts_unknown_words(
    fewmax, toy_model, tmp_path, monkeypatch
):
    (records := tmp_path / "records.json").write_text('{"t": "the"}\n')
    assert "--field" in fewmax("lm", "score", toy_model, records, status=1).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "<unk>: 2." in fewmax("lm", "score", toy_model, stdin="the zebra\nyak\n").err


def test_text_in_place_of_files_is_explained():
    with pytest.raises(InputError, match="must come from a file"):
        lm.train([["the", "cat"]])
    with pytest.raises(InputError, match=r"line\.split"):
        vectors.train(["the cat sat", "the dog ran"])
