"""Every command reads a language model's text alike, and validation text is never trained on."""

import gzip
import json
import random
import zipfile

import pytest
import toy_language

from fewmax import InputError, lm
from fewmax.lm import copies
from fewmax.lm.corpus import read_corpus
from fewmax.lm.reading import Reading
from fewmax.text.word_list import read_word_list

TINY = lm.Settings(dim=4, epochs=1)
LINES = toy_language.text(40, seed=7).splitlines()


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def random_lines(count, seed):
    chance, words = random.Random(seed), [a + b for a in "bcdfg" for b in "aeiouy"]
    return [" ".join(chance.choices(words, k=chance.randint(6, 12))) for _ in range(count)]


def lines_of(corpus, ids):
    text = " ".join(corpus.vocabulary.tokens[index] for index in ids)
    return [line.strip() for line in text.split("\n")[:-1]]


TRAIN, VALID = random_lines(500, seed=0), random_lines(40, seed=1)


def linked(folder, valid):
    (folder / "b").hardlink_to(valid)


def compressed(folder, valid):
    (folder / "b.gz").write_bytes(gzip.compress(valid.read_bytes()))


def zipped(folder, valid):
    with zipfile.ZipFile(folder / "b.zip", "w") as archive:
        archive.write(valid, "part")


def appended(folder, valid):
    write(folder / "a", TRAIN + VALID)


def shuffled_in(folder, valid):
    write(folder / "a", sorted(TRAIN + VALID))


@pytest.mark.filterwarnings("ignore:.*repeat the validation text")
@pytest.mark.parametrize("route", [linked, compressed, zipped, appended, shuffled_in])
def test_the_validation_text_is_left_out_by_any_route(tmp_path, monkeypatch, route):
    monkeypatch.setattr(copies, "BLOCK_TOKENS", 700)
    folder = write(tmp_path / "text/a", TRAIN).parent
    route(folder, valid := write(tmp_path / "valid", VALID))
    corpus = read_corpus(folder, valid, TINY)
    trained = lines_of(corpus, corpus.train)
    assert not set(trained) & set(VALID)
    assert len(set(TRAIN) - set(trained)) <= 1  # a passage may begin with the line end before it
    assert sum(corpus.vocabulary.counts) == len(corpus.train)


def test_a_text_that_is_all_validation_text_is_refused(tmp_path):
    text = write(tmp_path / "text", TRAIN)
    for valid in (text, write(tmp_path / "copy", TRAIN)):
        with pytest.raises(InputError, match="validation text"):
            read_corpus(text, valid, TINY)
    assert len(read_corpus(text, text, TINY, Reading(verbatim=True)).train)


def test_copies_of_the_held_out_text_are_left_out_too(tmp_path):
    text = write(tmp_path / "text", TRAIN * 6)
    corpus = read_corpus(text, None, TINY)
    trained, held_out = lines_of(corpus, corpus.train), lines_of(corpus, corpus.valid)
    assert len(trained) > 0.8 * 6 * len(TRAIN)
    assert not set(held_out) & set(trained)


def test_a_run_that_began_with_copies_resumes_with_them(tmp_path):
    text = write(tmp_path / "text", TRAIN * 2)
    first = lm.train(text, tmp_path / "model", settings=TINY, verbatim=True)
    again = lm.train(text, tmp_path / "model", settings=TINY, resume=True)
    assert again.score(VALID) == first.score(VALID)


def test_sentences_that_recur_by_chance_are_kept(toy_text):
    corpus = read_corpus(toy_text / "train.txt", toy_text / "valid.txt", TINY)
    assert len(corpus.train) == 5 * 3000


def test_a_data_set_with_its_test_part_is_refused(tmp_path):
    files = [write(tmp_path / f"set/wiki.{name}", TRAIN) for name in ("train", "test")]
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for file in files:
            archive.write(file, file.name)
    for source in ("set", "set.zip"):
        with pytest.raises(InputError, match=r"holds 'wiki\.test' beside 'wiki\.train'"):
            read_corpus(tmp_path / source, None, TINY)


@pytest.mark.parametrize("name", ["spk{0}_utt{0:04} ", "{0}\t"])
def test_ids_are_refused_and_then_left_out(toy_model, tmp_path, fewmax, name):
    plain = write(tmp_path / "plain", LINES)
    keyed = write(tmp_path / "keyed", (name.format(n) + line for n, line in enumerate(LINES)))
    train = ["--out", tmp_path / "model", "--overwrite", "--dim", 4, "--epochs", 1]
    for before, after in [
        (["train"], train),
        (["eval", toy_model], []),
        (["score", toy_model], []),
    ]:
        assert "pass --ids" in fewmax("lm", *before, keyed, *after, status=1).err
        expected = fewmax("lm", *before, plain, *after).out.splitlines()
        found = fewmax("lm", *before, keyed, *after, "--ids").out.splitlines()
        assert [line.split("\t")[0] for line in found] == expected
    with pytest.raises(InputError, match="not with ids"):
        lm.train(plain, settings=TINY, ids=True)
    table = write(tmp_path / "table", (f"u{n},{line}" for n, line in enumerate(LINES)))
    assert "is a table" in fewmax("lm", "score", toy_model, table, "--ids", status=1).err


def test_sequences_of_item_numbers_have_no_ids(tmp_path):
    chance = random.Random(0)
    for items in (50, 2000, 10**6):
        lines = [" ".join(map(str, chance.sample(range(items), 9))) for _ in range(200)]
        assert "".join(Reading().blocks([write(tmp_path / "text", lines)])).splitlines() == lines


@pytest.mark.parametrize("spell", [str.upper, str.title])
def test_text_is_read_in_the_models_letter_case(toy_model, tmp_path, spell):
    model, lines = lm.load(toy_model), [*LINES, "the zebra <unk>"]
    other = [spell(line).replace(spell("<unk>"), "<unk>") for line in lines]
    assert model.score(other) == model.score(lines)
    assert model.predict(spell("the noun1")) == model.predict("the noun1")
    figures = (vars(model.evaluate(write(tmp_path / "text", each))) for each in (other, lines))
    assert next(figures) == next(figures)
    assert model.score(other[:1], verbatim=True)[0].unknown == 4


def test_a_models_few_capitals_stay(tmp_path):
    text = write(tmp_path / "text", (f"I {line}" for line in LINES * 3))
    assert lm.train(text, settings=TINY).tokenize("I THE Noun1") == ["I", "the", "noun1"]


def test_unknown_text_is_refused_where_its_figures_would_mislead(tmp_path, fewmax):
    lines = [line.replace("noun", "Noun") for line in LINES]
    lm.train(write(tmp_path / "text", lines * 3), model := tmp_path / "model", settings=TINY)
    upper, junk = write(tmp_path / "upper", map(str.upper, lines)), write(tmp_path / "junk", VALID)
    for command in ("eval", "score"):
        assert "letter case differs" in fewmax("lm", command, model, upper, status=1).err
        assert fewmax("lm", command, model, upper, "--verbatim").out
    assert "100% of the words" in fewmax("lm", "eval", model, junk, status=1).err
    with pytest.raises(InputError, match="100% of the words"):
        lm.train(tmp_path / "text", valid=junk, settings=TINY)
    assert "unknown words" in fewmax("lm", "score", model, junk).err  # it filters junk


def test_a_list_of_words_sets_the_letter_case_of_the_text(tmp_path):
    words = write(tmp_path / "words", set(" ".join(LINES * 9).upper().split()))
    model = lm.train(write(tmp_path / "text", LINES), vocab=words, settings=TINY)
    assert model._vocabulary.counts[model._vocabulary.unknown_id] == 0


def test_a_text_of_several_lines_gets_their_sum(toy_model):
    model = lm.load(toy_model)
    lines = model.score(["the noun1", "", "the zebra"])
    for end in ("\n", "\r\n"):
        _, whole, _ = model.score(["the", end.join(["the noun1", "", "the zebra", ""]), ""])
        assert whole.score == pytest.approx(sum(line.score for line in lines), abs=1e-4)
        assert (whole.tokens, whole.unknown) == ([x for line in lines for x in line.tokens], 1)


def test_json_from_a_pipe_is_refused_without_its_field(toy_model, fewmax):
    stdin = json.dumps({"text": LINES[0]}) + "\n"
    assert "--field" in fewmax("lm", "score", toy_model, stdin=stdin, status=1).err


def test_the_limit_on_a_token_holds_everywhere(toy_model, tmp_path):
    model, token = lm.load(toy_model), "é" * (2**19 + 1)
    for read in (model.predict, model.generate, lambda text: model.score([text])):
        with pytest.raises(InputError, match="longer than the limit"):
            read(token)
    with pytest.raises(InputError, match="longer than the limit"):
        read_word_list(write(tmp_path / "words", ["the", token]))


@pytest.mark.parametrize("line", ["{},{}", "{};{}", '"{}"\t{}', '"{}" "{}"'])
def test_a_list_of_words_as_a_table(tmp_path, line):
    rows = [("word", "count"), ("the", 5), ("it's", 2)]
    assert read_word_list(write(tmp_path / "words", (line.format(*x) for x in rows))) == [
        "the",
        "it's",
    ]


def test_sentencepieces_list_leads_to_its_model(toy_text, tmp_path):
    pieces = write(tmp_path / "sp.vocab", ["<unk>\t0", "▁the\t-0", "n\t-1"])
    with pytest.raises(InputError, match=r"\.model file"):
        lm.train(toy_text / "valid.txt", settings=lm.Settings(tokenizer=pieces))
    with pytest.raises(InputError, match=r"\.model file"):
        lm.train(toy_text / "valid.txt", vocab=pieces)
