"""The `fewmax` command."""

import json
import re
import select
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from fewmax import lm

COMMAND = [sys.executable, "-m", "fewmax"]
HOSTILE = "\x1b[2Jwipe"


def test_train_reports_progress_and_eval_agrees(fewmax, toy_text, tmp_path):
    valid = toy_text / "valid.txt"
    options = ["--out", tmp_path, "--valid", valid, "--dim", 16, "--epochs", 2]
    trained = fewmax("lm", "train", toy_text / "train.txt", valid, *options)
    assert "15,000 training and 1,500 validation tokens" in trained.err
    assert len(re.findall(r"validation perplexity [\d.]+, log Z [-+][\d.]+ ± ", trained.err)) == 2

    result = json.loads(fewmax("lm", "eval", tmp_path, valid, "--json").out)
    assert list(result) == [
        "perplexity",
        "tokens",
        "unknown",
        "log_z_mean",
        "log_z_std",
        "word_perplexity",
        "bits_per_byte",
        "words",
        "bytes",
    ]
    assert (result["tokens"], result["unknown"]) == (1500, 0)
    assert f"perplexity {result['perplexity']:.2f}" in trained.out
    assert f"{result['perplexity']:.2f}" in fewmax("lm", "eval", tmp_path, valid).out


@pytest.mark.parametrize("flags", [[], ["--exact"]])
def test_score_prints_a_line_for_each_line(fewmax, toy_model, flags):
    lines = ["the noun1 verb2 like1", "", "a zebra"]
    expected = [line.score for line in lm.load(toy_model).score(lines, exact=bool(flags))]
    output = fewmax("lm", "score", toy_model, *flags, stdin="\n".join(lines))
    assert list(map(float, output.out.splitlines())) == pytest.approx(expected, abs=1e-4)
    assert not output.err
    assert not fewmax("lm", "score", toy_model, *flags).out


def test_score_passes_ids_through(fewmax, toy_model):
    plain = fewmax("lm", "score", toy_model, stdin="the zebra\n\n\n").out.splitlines()
    stdin = "utt-1\tthe zebra\nutt-2\n\n"
    rows = [
        row.split("\t")
        for row in fewmax("lm", "score", toy_model, "--ids", stdin=stdin).out.splitlines()
    ]
    assert rows == [[plain[0], "utt-1"], [plain[1], "utt-2"], [plain[2], ""]]

    output = fewmax("lm", "score", toy_model, "--ids", "--json", stdin=stdin).out
    record = json.loads(output.splitlines()[0])
    assert (record["id"], record["unknown"]) == ("utt-1", 1)
    assert record["tokens"] == ["the", "zebra", "</s>"]
    assert sum(record["token_scores"]) == pytest.approx(record["score"], abs=1e-5)


def test_a_model_that_does_not_normalise_itself_always_gets_its_sum(fewmax, toy_text, tmp_path):
    text = toy_text / "valid.txt"
    lm.train(text, tmp_path, settings=lm.Settings(loss="sampled-softmax", dim=8, epochs=1))
    default, exact, unsummed = (
        list(map(float, fewmax("lm", "score", tmp_path, text, *flags).out.split()))
        for flags in ([], ["--exact"], ["--self-normalized"])
    )
    assert default == unsummed == pytest.approx(exact, abs=2e-4)


def test_score_answers_each_line_before_the_next_arrives(toy_model):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "lm", "score", toy_model], bufsize=0, **pipes) as process:
        for line in (b"a\n", b"the noun1\n"):
            process.stdin.write(line)
            assert select.select([process.stdout], [], [], 120)[0], "no answer"
            assert float(process.stdout.readline()) < 0
        process.stdout.close()  # as `| head` does
        process.stdin.write(b"one more\n")
        process.stdin.close()
        assert process.stderr.read() == b""


def test_predict_and_generate(fewmax, toy_model):
    rows = fewmax("lm", "predict", toy_model, "the noun4 verb1", "--top", 2).out.splitlines()
    assert len(rows) == 2
    assert rows[0].endswith("\tlike4")
    assert "zebra" in fewmax("lm", "predict", toy_model, "the zebra").err
    arguments = ("lm", "generate", toy_model, "the", "--lines", 5, "--seed", 1)
    lines = fewmax(*arguments).out.splitlines()
    assert lines == fewmax(*arguments).out.splitlines()
    assert len(lines) == 5
    assert len(set(lines)) > 1
    assert all(re.fullmatch(r"the noun(\d) verb\d like\1", line) for line in lines)


def test_users_words_stay_text(fewmax, tmp_path):
    (tmp_path / "text").write_text(f"[/red] {HOSTILE}\n" * 50)
    model = tmp_path / "[/red]"
    outputs = [
        fewmax("lm", "train", tmp_path / "text", "--out", model, "--dim", 8, "--epochs", 1),
        fewmax("lm", "predict", model, f"[/red] new{HOSTILE}"),
        fewmax("lm", "generate", model, HOSTILE),
        fewmax("lm", "score", model, "--ids", stdin=f"{HOSTILE} x"),
        fewmax("lm", "score", model, "--json", stdin=HOSTILE),
        fewmax("lm", "eval", model, HOSTILE, status=1),
    ]
    assert not any("\x1b" in output.out + output.err for output in outputs)
    assert "\t[/red]\n" in outputs[1].out
    assert "\t\\x1b[2Jwipe\n" in outputs[1].out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.txt --out new", "cannot read missing.txt: No such file"),
        ("train . --out new", "2 times or more in empty.txt, two.txt"),
        ("train empty.txt --out new", "no words in empty.txt"),
        ("train two.txt --out new --min-count 5", "lower --min-count"),
        ("train two.txt --out new --valid empty.txt --min-count 1", "empty.txt is empty"),
        ("train two.txt --out new --loss hinge", "--loss must be one of nce,"),
        ("train two.txt --out new --device abacus", "device 'abacus' cannot be used"),
        ("train two.txt --out two.txt", "cannot write to two.txt"),
        ("eval nowhere two.txt", "no such folder"),
        ("eval MODEL empty.txt", "empty.txt is empty"),
        ("predict MODEL the --top 0", "--top must be"),
        ("generate MODEL --temperature -1", "--temperature must be"),
    ],
)
def test_a_mistake_gets_one_line(fewmax, toy_model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "two.txt").write_text("two words" + "\n" * 20)
    words = [toy_model if word == "MODEL" else word for word in arguments.split()]
    output = fewmax("lm", *words, status=1)
    assert not output.out
    assert len(output.err.splitlines()) == 1
    assert message in output.err
    assert not (tmp_path / "new").exists()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "lm", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--samples" in result.stdout
    assert "fewmax.cli" in result.stderr
    assert not re.search(r"\| +(torch|numba)$", result.stderr, re.MULTILINE)


@pytest.mark.slow
def test_the_demo_beats_the_unigram_model(fewmax, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = fewmax("demo", "--characters", 150_000, "--out", "a demo").out
    model, unigram = re.search(
        r"perplexity +([\d.]+) \(the unigram model: ([\d.]+)", output
    ).groups()
    assert float(model) < 0.8 * float(unigram)
    assert all(label in output for label in ("log Z", "def __init__ ("))
    full, screened, nce = map(float, re.findall(r"× +([\d.]+)$", output, re.M))
    assert screened == pytest.approx(full, abs=0.05)
    assert nce > full
    assert max(map(len, output.splitlines())) <= 80
    suggested = [shlex.split(line) for line in re.findall(r"^  fewmax (.*)", output, re.M)]
    assert [words[1] for words in suggested] == ["predict", "generate", "train", "compare"]
    assert all(fewmax(*words).out for words in suggested[:2])


def test_the_demo_suggests_only_flags_that_it_has(fewmax, tmp_path):
    unfinished = Path(__file__).parents[1] / "samples/lm-format-4/lstm"
    shutil.copytree(unfinished, tmp_path, dirs_exist_ok=True)
    message = fewmax("demo", "--out", tmp_path, status=1).err
    assert re.findall(r"--\w+", message) == ["--out", "--overwrite"]


@pytest.mark.filterwarnings("always:first")
def test_a_warning_is_one_plain_line(fewmax, toy_model, monkeypatch):
    def predict(*arguments, **options):
        warnings.warn(f"first\n{HOSTILE}", RuntimeWarning, stacklevel=1)
        return []

    monkeypatch.setattr(lm.LanguageModel, "predict", predict)
    assert fewmax("lm", "predict", toy_model, "the").err == "fewmax: warning: first \\x1b[2Jwipe\n"
