"""Sentence marks and other marks, in new models and in those that were stored without them."""

import json
import signal
from importlib import import_module

import pytest
import toy_language

from fewmax import lm, vectors
from fewmax.lm.corpus import read_corpus
from fewmax.lm.lexicon import Lexicon
from fewmax.text.tokenizers import TOKENIZERS, make_tokenizer
from fewmax.text.vocabulary import Vocabulary

PLAIN = toy_language.text(60, seed=0)
MARKED = "".join(f"<s> {line} </s>\n" for line in PLAIN.splitlines())


@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("form", ["<s> {} </s>", "<s>{}</s>", "<S>\t{} </S> ", "{} </s>"])
def test_sentence_marks_are_no_tokens(name, form):
    split = make_tokenizer(name).split
    assert split(form.format("we bake 面包")) == split("we bake 面包")


@pytest.mark.parametrize("name", ["words", "jieba"])
def test_other_marks_are_one_token_each(name):
    marks = ["<UNK>", "<unk>", "[noise]", "[vocalized-noise]", "{NOISE2}", "<|endoftext|>", "</p>"]
    assert make_tokenizer(name).split("a" + "".join(marks) + ",") == ["a", *marks, ","]
    assert " ".join(make_tokenizer(name).split("[1] [a b] <a] <>")) == "[ 1 ] [ a b ] < a ] < >"


@pytest.mark.parametrize("tokenizer", ["auto", "words", "chars"])
def test_marked_text_gives_the_plain_texts_results(tmp_path, tokenizer):
    results = []
    for name, text, start in (("plain", PLAIN, "the"), ("marked", MARKED, "<s> the")):
        (path := tmp_path / f"{name}.txt").write_text(text)
        lm.train(path, tmp_path / name, settings=lm.Settings(dim=4, epochs=1, tokenizer=tokenizer))
        model = lm.load(tmp_path / name)
        scores = model.evaluate(path), model.score(text.splitlines())
        results.append((*scores, model.predict(start), model.generate(start, seed=0)))
        assert model._tokenizer == make_tokenizer(model.settings.tokenizer)
    assert results[0] == results[1]


def test_sentence_marks_do_not_sway_the_choice_of_tokenizer(tmp_path):
    (path := tmp_path / "text").write_text("<s> 你好 </s>\n" * 30, "utf-8")
    corpus = read_corpus(path, None, lm.Settings(min_count=1))
    assert corpus.tokenizer.name == "chars"


@pytest.mark.parametrize(
    ("name", "learned", "expected"),
    [
        ("whitespace", "a", "a [b]"),
        ("whitespace", "<s> a </s>", "<s> a [b] </s>"),
        ("words", "a", "a [b]"),
        ("words", "a [ b ]", "a [ b ]"),
        ("words", "< s > a /", "< s > a [ b ] < / s >"),
    ],
)
def test_an_earlier_model_gets_marks_as_it_learned_them(name, learned, expected):
    vocabulary = Vocabulary.from_counts(dict.fromkeys([*learned.split(), "\n"], 9), 1, marks=False)
    assert vocabulary.tokenizer(name).split("<s> a [b] </s>") == expected.split()


def test_an_earlier_folder_with_marks_for_words_keeps_them(tmp_path):
    (path := tmp_path / "text.txt").write_text(MARKED.replace("<s>", "A").replace("</s>", "Z"))
    model = lm.train(path, tmp_path / "old", settings=lm.Settings(dim=4, epochs=1))
    expected = model.evaluate(path).perplexity, model.score(["A the Z"])[0].score
    stored = json.loads((file := tmp_path / "old/vocabulary.json").read_text())
    tokens = [{"A": "<s>", "Z": "</s>"}.get(token, token) for token in stored["tokens"]]
    file.write_text(json.dumps({"tokens": tokens, "counts": stored["counts"]}))
    lm.save(lm.load(tmp_path / "old"), tmp_path / "copy")
    path.write_text(MARKED)
    model = lm.load(tmp_path / "copy")
    assert (model.evaluate(path).perplexity, model.score(["<s> the </s>"])[0].score) == expected


@pytest.mark.parametrize(("package", "reader"), [(lm, "read_corpus"), (vectors, "load_corpus")])
def test_a_run_that_began_without_marks_resumes_without(tmp_path, monkeypatch, package, reader):
    (path := tmp_path / "text.txt").write_text(MARKED.replace("the", "[noise] the"))
    settings, events = package.Settings(dim=4, epochs=3, tokenizer="words"), []

    def train(**options):
        package.train(path, tmp_path / "out", settings=settings, resume=True, **options)

    def interrupt(event):
        if isinstance(event, package.Progress) and event.epoch == 2:
            signal.raise_signal(signal.SIGINT)

    training = import_module(package.train.__module__)
    read = getattr(training, reader)
    with monkeypatch.context() as patch:
        if package is lm:
            patch.setattr(
                training, reader, lambda *given, **_: read(*given[:-1], Lexicon(marks=False))
            )
        else:
            patch.setattr(training, reader, lambda *given, **_: read(*given, marks=False))
        with pytest.raises(KeyboardInterrupt):
            train(report=interrupt)
    train(report=events.append)
    epochs = [event.epoch for event in events if isinstance(event, package.Epoch)]
    assert 1 not in epochs
    assert epochs[-1] == 3
