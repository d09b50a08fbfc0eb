"""The `fewmax vectors` commands."""

import json
import re
import signal
import subprocess
import sys

import pytest
import toy_topics

from fewmax import vectors

HOSTILE = "\x1b[2J[/red]"


@pytest.fixture
def file(tmp_path):
    rows = {"man": [1, 0, 0], "woman": [0, 1, 0], "king": [1, 0, 1], HOSTILE: [0, 1, 1]}
    vectors.save(vectors.Vectors(rows, list(rows.values())), tmp_path / "words")
    return tmp_path / "words"


@pytest.mark.parametrize("name", ["words.vec", "new/words.bin"])
def test_train_reports_as_it_goes_and_saves(fewmax, topic_text, tmp_path, name):
    options = ["--out", tmp_path / name, "--dim", 10, "--subsample", 0, "--epochs", 2]
    output = fewmax("vectors", "train", topic_text, "-", *options, stdin="rare words words")
    assert "30,003 tokens; vocabulary 48 " in output.err
    assert "leaves out 2 words" in output.err
    assert len(re.findall(r"epoch \d: loss \d\.\d{4}", output.err)) == 2
    assert output.out.startswith("saved 48 vectors of 10 numbers")
    assert toy_topics.knows_the_topics(vectors.load(tmp_path / name))
    assert (tmp_path / name).read_bytes().isascii() == name.endswith(".vec")
    again = fewmax("vectors", "train", topic_text, *options, status=1)
    assert "--overwrite" in again.err


def test_every_setting_has_its_flag(fewmax, monkeypatch):
    given = []
    model = vectors.Vectors("a", [[1]])
    monkeypatch.setattr(vectors, "train", lambda *_, **options: given.append(options) or model)
    chosen = {"model": "cbow", "loss": "nce", "tokenizer": "chars", "subsample": 0.5, "power": 1}
    chosen["ngrams"] = "2-5"
    settings = {name: chosen.get(name, 20 + n) for n, name in enumerate(vars(vectors.Settings()))}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    fewmax("vectors", "train", "text", "--out", "out", "--threads", 3, *flags)
    assert (given[0]["settings"], given[0]["threads"]) == (vectors.Settings(**settings), 3)


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_resumes(fewmax, topic_text, tmp_path, how):
    arguments = ["vectors", "train", topic_text, "--threads=1", "--epochs=100", "--dim=8", "--out"]
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from fewmax.cli import main; main()"
    )
    command = [sys.executable, "-c", code, *arguments, tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2:"))
        process.send_signal(getattr(signal, how))
        rest = process.stderr.read()
    assert "Traceback" not in rest
    assert ("--resume" in rest) == (how == "SIGINT")
    assert "resuming after epoch" in fewmax(*arguments, tmp_path / "out", "--resume").err
    assert "no checkpoint" in fewmax(*arguments, tmp_path / "whole", "--resume").err
    assert (tmp_path / "out").read_bytes() == (tmp_path / "whole").read_bytes()


def test_near_and_analogy_print_words_as_text(fewmax, file):
    assert fewmax("vectors", "near", file, "man", "--top", 1).out == "0.7071\tking\n"
    assert fewmax("vectors", "near", file, "man", "--limit", 2).out == "0.0000\twoman\n"
    answer = fewmax("vectors", "analogy", file, "man", "king", "woman").out
    assert answer.endswith("\t\\x1b[2J[/red]\n")
    assert "close spellings: 'woman'" in fewmax("vectors", "near", file, "womn", status=1).err
    assert "\x1b" not in fewmax("vectors", "near", file, HOSTILE + "x", status=1).err


@pytest.mark.filterwarnings("always:standard input")
def test_a_readers_warning_is_one_plain_line(fewmax):
    output = fewmax("vectors", "near", "-", "a", stdin="a 1 0\nb 1 1\na 0 1\n")
    assert re.fullmatch("fewmax: warning: standard input has .* repeat a word.*\n", output.err)


def test_eval_shows_coverage(fewmax, file, tmp_path):
    (pairs := tmp_path / "pairs").write_text("man king 9\nman woman 1\nman zebra 5\n")
    (questions := tmp_path / "questions").write_text(
        f": {HOSTILE}\nman king woman {HOSTILE}\n: zoo\nman king zebra lion\n"
    )
    lines = fewmax("vectors", "eval", file, pairs, questions, "--sections").out.splitlines()
    assert [line.split() for line in lines] == [
        ["Spearman", "1.000", "coverage", "66.7%", "(2", "of", "3)", str(pairs)],
        ["accuracy", "100.0%", "coverage", "50.0%", "(1", "of", "2)", str(questions)],
        ["accuracy", "100.0%", "coverage", "100.0%", "(1", "of", "1)", "\\x1b[2J[/red]"],
        ["accuracy", "-", "coverage", "0.0%", "(0", "of", "1)", "zoo"],
    ]
    assert lines[0] in fewmax("vectors", "eval", file, pairs, "--columns", "2,1,3").out
    assert "such as 1,2,4" in fewmax("vectors", "eval", file, pairs, "--columns", "a", status=1).err
    scores = json.loads(fewmax("vectors", "eval", file, pairs, questions, "--json").out)
    assert scores[str(pairs)] == {"spearman": pytest.approx(1), "covered": 2, "total": 3}
    assert scores[str(questions)]["sections"]["zoo"]["accuracy"] is None


def test_subwords_are_trained_served_and_trained_on(fewmax, topic_text, tmp_path):
    train = ["vectors", "train", topic_text, "--subsample", 0, "--epochs", 1, "--out"]
    first = [*train, tmp_path / "a", "--dim", 8, "--ngrams", "3-6", "--buckets", 9999]
    assert "skipgram with ngrams 3-6" in fewmax(*first, "--format", "fasttext").err
    again = fewmax(*first, "--format", "fasttext", "--resume")
    assert ("already finished" in again.err, again.out[:8]) == (True, "found 48")
    more = fewmax(*train, tmp_path / "b.bin", "-", "--init", tmp_path / "a", stdin="t1w1 new " * 9)
    assert "starting from 48 vectors of 8 numbers, and adding 1 word" in more.err
    assert "\tt3w" in fewmax("vectors", "near", tmp_path / "b.bin", "t3w9", "--top=1", "--mmap").out


def test_near_adds_and_subtracts_words(fewmax, file):
    near = ["vectors", "near", file, "--top", 1]
    assert fewmax(*near, "king", "woman", "--negative", "man").out.startswith("0.9586\t\\x1b")
    assert fewmax(*near, "man", "--restrict-vocab", 2).out == "0.0000\twoman\n"
    assert fewmax(*near, "--by-vector", stdin="0 2 0\n[1, 0, 1]").out == (
        "1\t1.0000\twoman\n2\t1.0000\tking\n"
    )
    assert "expected 3 finite" in fewmax(*near, "--by-vector", stdin="1 nan 0", status=1).err
    assert "both" in fewmax("vectors", "near", "-", stdin="a 1", status=1).err


@pytest.mark.parametrize(
    ("command", "lines", "expected"),
    [
        ("near", ["man", "king  -woman"], "man\t0.7071\tking\nking -woman\t0.5000\tman\n"),
        ("analogy", ["king man king"] * 2, "king man king\t0.0000\twoman\n" * 2),
        ("similarity", ["man king", "man\twoman"], "0.7071\n\n\n0.0000\n"),
        ("odd-one-out", ["man woman king", "woman woman man"], "woman\n\n\nman\n"),
        ("lookup", ["king", "man woman"], "king 1 0 1\n\n\nman 1 0 0\nwoman 0 1 0\n"),
    ],
)
def test_queries_come_from_standard_input(fewmax, file, command, lines, expected):
    arguments = ["vectors", command, file, *["--top=1"] * (command in ("near", "analogy"))]
    stdin = f"{lines[0]}\r\n\nman {HOSTILE}x king\n{lines[1]}"
    output = fewmax(*arguments, stdin=stdin, status=1)
    assert output.out == expected
    assert re.fullmatch(r"fewmax: line 3: '\\x1b.* is not among the 4 words\n", output.err)
    assert fewmax(*arguments, *lines[0].split()).out in expected


def test_embed_gives_a_vector_for_every_line(fewmax, file):
    output = fewmax("vectors", "embed", file, stdin="man zebra woman\n\nman, woman\nzebra\n")
    assert output.out == "0.5 0.5 0\n0 0 0\n0 1 0\n0 0 0\n"
    assert "which get zeros: 1" in output.err
    assert fewmax("vectors", "embed", file, "man, woman", "--tokenizer=words").out == "0.5 0.5 0\n"
