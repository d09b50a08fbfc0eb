"""Training on from a model, with new text and new words."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import toy_language
from lm_runs import ctrl_c_at, saved

from fewmax import InputError, lm

SAMPLES = Path(__file__).parents[1] / "samples"
FROZEN = lm.Settings(epochs=1, learning_rate=1e-12)


def other_text(lines, seed):
    """The toy language with only two of its nouns' lines, and two new verbs."""
    text = toy_language.text(4 * lines, seed).replace("verb2", "bakes").replace("verb3", "sells")
    return "".join(line for line in text.splitlines(True) if "noun1" in line or "noun2" in line)


@pytest.fixture
def other(tmp_path):
    (tmp_path / "other.txt").write_text(other_text(400, seed=2))
    return tmp_path / "other.txt"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_learns_the_new_text_and_stays_normalised(toy_model, other, tmp_path, fewmax):
    before, test = files(toy_model), tmp_path / "test.txt"
    test.write_text(other_text(100, seed=3))
    options = ["--learning-rate", 0.01, "--dropout", 0]
    fewmax("lm", "train", other, "--out", tmp_path / "new", "--init", toy_model, *options)
    assert files(toy_model) == before
    new = lm.load(tmp_path / "new")
    assert set(new.tokens) == {*lm.load(toy_model).tokens, "bakes", "sells"}
    result = new.evaluate(test)
    assert result.perplexity == pytest.approx(8 ** (1 / 5), rel=0.06)
    lines = test.read_text().splitlines()
    for fast, exact in zip(new.score(lines), new.score(lines, exact=True), strict=True):
        assert fast.score == pytest.approx(exact.score, abs=0.4)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"loss": "negative-sampling", "samples": 5}),
        ({"loss": "negative-sampling", "tied": True, "samples": 7}, {}),
        ({"model": "transformer", "hard_negatives": True}, {"loss": "softmax"}),
    ],
    ids=str,
)
def test_it_starts_from_the_old_probabilities(toy_text, other, tmp_path, old, new):
    """Whatever the noise. New words take theirs from `<unk>`."""
    settings = lm.Settings(dim=8, epochs=2, learning_rate=0.05, max_vocab=20, **old)
    first = lm.train(toy_text / "valid.txt", tmp_path / "old", settings=settings)
    second = lm.train(other, init=tmp_path / "old", settings=dataclasses.replace(FROZEN, **new))
    prefix = "the " + next(token for token in first.tokens if token.startswith("noun"))
    before, after = (dict(each.predict(prefix, top=99)) for each in (first, second))
    assert {"bakes", "sells"} <= after.keys() - before.keys()
    for word in after.keys() - before.keys():
        after["<unk>"] += after.pop(word)
    assert after == pytest.approx(before, rel=1e-4)


def test_words_that_a_list_drops_go_to_unk(toy_model, other, tmp_path):
    (tmp_path / "words").write_text("\n".join(other.read_text().split()))
    model = lm.train(other, init=toy_model, vocab=tmp_path / "words", settings=FROZEN)
    assert set(model.tokens) == {*other.read_text().split(), "</s>", "<unk>"}


@pytest.mark.parametrize(
    "folder",
    sorted(SAMPLES.glob("lm-format-*/**/settings.json")),
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
@pytest.mark.filterwarnings("ignore:.*unfinished run")
def test_every_stored_version_is_a_start(folder, other, tmp_path):
    old, before = lm.load(folder.parent), files(folder.parent)
    lm.train(other, tmp_path / "new", init=folder.parent, settings=FROZEN)
    new = lm.load(tmp_path / "new")
    assert files(folder.parent) == before
    assert old.settings.tokenizer == "sentencepiece" or not new.unknown_words("bakes")
    likeliest, probability = next(each for each in old.predict("") if each[0] != "<unk>")
    assert dict(new.predict("", top=999))[likeliest] == pytest.approx(probability, rel=1e-4)


def test_it_resumes_to_the_same_bytes(toy_model, other, tmp_path):
    options = {"init": toy_model, "settings": lm.Settings(epochs=2), "resume": True}
    lm.train(other, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        lm.train(other, tmp_path / "broken", report=ctrl_c_at(3), **options)
    with pytest.raises(InputError, match="cannot resume"):
        lm.train(other, tmp_path / "broken", **options | {"init": None})
    lm.train(other, tmp_path / "broken", **options)
    assert saved(tmp_path / "broken") == saved(tmp_path / "whole")


def test_mistakes_are_named_and_lose_nothing(toy_model, other, tmp_path, fewmax):
    folder = shutil.copytree(toy_model, tmp_path / "model")
    (tmp_path / "link").symlink_to(folder)
    before, new = files(folder), ["--out", tmp_path / "new"]
    for options, message in [
        (["--init", folder, "--out", tmp_path / "link", "--overwrite"], "choose another --out"),
        (["--init", folder, *new, "--dim", 256], "has --dim 64, and not 256"),
        (["--init", folder, *new, "--tokenizer", "bpe"], "has --tokenizer whitespace"),
        (["--init", tmp_path, *new], "is not a model"),
    ]:
        assert message in fewmax("lm", "train", other, *options, status=1).err
    assert files(folder) == before
    assert not (tmp_path / "new").exists()
