"""`fewmax lm rescore`: the lists of each tool, word errors, tuning, and what it points out."""

import csv
import json
import random
import re

import numpy as np
import pytest
import toy_language
from hypothesis import given
from hypothesis import strategies as st

from fewmax import lm
from fewmax.lm.rescoring import rescorer
from fewmax.lm.rescoring.choice import Hypotheses, cautious_weight, tune
from fewmax.lm.rescoring.lists import Utterance, read_nbest
from fewmax.lm.rescoring.word_error import gain_interval, word_errors
from fewmax.lm.scoring.beam import Beam
from fewmax.lm.scoring.prefixes import score_prefixes

# The first pass is right only in the second utterance. The third has an empty hypothesis.
LISTS = {
    "0": [(-1.0, "the noun1 verb2 like3"), (-1.5, "the noun1 verb2 like1"), (-4.0, "the noun1")],
    "1": [(-0.5, "the noun2 verb0 like2")],
    "2": [(-2.0, ""), (-2.25, "the noun5 verb1 like5")],
}
TRUTH = {"0": "the noun1 verb2 like1", "1": "the noun2 verb0 like2", "2": "the noun5 verb1 like5"}
BEST = "".join(f"{name}\t{text}\n" for name, text in TRUTH.items())
WEIGHTS = ("--weight", 1, "--word-penalty", -1)


def rows(lists=LISTS):
    return [(name, n, *each) for name in lists for n, each in enumerate(lists[name], 1)]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def table(folder, lists=LISTS):
    return write(folder / "list.tsv", ("\t".join(map(str, row)) for row in rows(lists)))


def spreadsheet(folder):
    lines = ["utterance\trank\tscore\ttext", *table(folder).read_text().splitlines(), ""]
    (folder / "list.tsv").write_text("\r\n".join(map(str.strip, lines)), "utf-16", newline="")
    return folder / "list.tsv"


def data_frame(folder):
    lines = (
        f"{n},{text},{score},{name},x,{rank}," for n, (name, rank, score, text) in enumerate(rows())
    )
    return write(folder / "list.csv", [",Text,score,utterance,speaker,rank,", *lines])


def moses(folder):
    line = "{0} ||| {3} |0-1|  ||| LM0= -36.1 WordPenalty0= -7 ||| {2} ||| 0-0 1-1"
    return write(folder / "nbest", (line.format(*row) for row in rows()))


def marian(folder):
    line = "{0}||| {3} ||| 0-0 1-1 ||| WordScores= -1 -2 ||| F0= -9 ||| {2}"
    return write(folder / "nbest", (line.format(*row) for row in rows()))


def saved_by_csv(delimiter, quoting):
    def form(folder, lists=LISTS):
        with (folder / "list.csv").open("w", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
            writer.writerows([("id", "rank", "score", "text"), *rows(lists), [""] * 4])
        return folder / "list.csv"

    return form


TABLES = [saved_by_csv(x, way) for x in "\t,;" for way in (csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC)]


def kaldi(folder):
    for name, rank, score, text in rows():
        job = folder / f"archives.{9 + (name == '2')}"
        job.mkdir(exist_ok=True)
        fields = {"words_text": text, "acwt": -10 * score - 70 * rank, "lmwt.withlm": 7 * rank}
        for file, value in fields.items():
            with (job / file).open("a") as archive:
                archive.write(f"{name}-{rank} {value} \n")
    return folder


def espnet(folder):
    for name, rank, score, text in rows():
        job = folder / "logdir" / f"output.{9 + (name == '2')}" / f"{rank}best_recog"
        job.mkdir(parents=True, exist_ok=True)
        tensor = [f"tensor({score})", f"tensor({score}, device='cuda:0')", score][int(name)]
        for file, value in {"text": text, "score": tensor}.items():
            with (job / file).open("a") as archive:
                archive.write(f"{name} {value}\n")
    return folder


def espnet_1(folder):
    def output(score, text):
        return {"rec_text": "▁" + text.replace(" ", "▁") + "<eos>", "score": score}

    results = {name: {"output": [output(*each) for each in LISTS[name]]} for name in LISTS}
    return write(folder / "data.json", [json.dumps({"utts": results}, indent=4)])


@pytest.mark.parametrize(
    "form", [table, spreadsheet, data_frame, moses, marian, kaldi, espnet, espnet_1, *TABLES]
)
def test_each_tools_list_gives_the_same(toy_model, tmp_path, fewmax, form):
    source = form(tmp_path)
    for utterance in read_nbest(source, "utf-8", None):
        scores, texts = zip(*LISTS[utterance.name], strict=True)
        assert [" ".join(text.split()) for text in utterance.texts] == list(texts)
        assert utterance.scores == pytest.approx(scores)
    assert fewmax("lm", "rescore", toy_model, source, *WEIGHTS) == (BEST, "")


@pytest.mark.parametrize("form", [table, *TABLES])
def test_a_hypothesis_keeps_its_own_quotes(tmp_path, form):
    texts = ["yes, sir; no", '"go" she said', '"go away"', '"open', 'a 5" disk']
    [read] = read_nbest(form(tmp_path, {"u": [(-1, text) for text in texts]}), "utf-8", None)
    assert read.texts == texts


def test_the_quotes_that_r_escapes(tmp_path):
    [read] = read_nbest(write(tmp_path / "list", ['"u"\t1\t-1\t"say \\"go\\""']), "utf-8", None)
    assert (read.name, read.texts) == ("u", ['say "go"'])


def test_kaldis_acoustic_scale_and_its_text_file_as_the_list(tmp_path):
    first, _ = read_nbest(kaldi(tmp_path) / "archives.9" / "words_text", "utf-8", 1.0)
    assert first.scores == [-(10 - 70 + 7), -(15 - 140 + 14), -(40 - 210 + 21)]


@pytest.mark.parametrize("options", [[], ["--beam", "inf"], ["--exact"]])
def test_the_choice_follows_the_formula(toy_model, tmp_path, fewmax, monkeypatch, options):
    chance, model = random.Random(0), lm.load(toy_model)
    words = ["the", "noun1", "verb2", "like1", "zebra"]
    lists = {
        f"u{n}": [
            (-rank - chance.random(), " ".join(chance.choices(words, k=chance.randrange(5))))
            for rank in range(6)
        ]
        for n in range(30)
    }

    def total(hypothesis):
        score, text = hypothesis
        [line] = model.score([text], self_normalized="--exact" not in options)
        return score + 0.4 * line.score + 3 * len(text.split())

    monkeypatch.setattr(rescorer, "CHARACTERS_AT_ONCE", 900)
    weights = ["--weight", 0.4, "--word-penalty", -3]
    output = fewmax("lm", "rescore", toy_model, table(tmp_path, lists), *weights, *options).out
    assert output == "".join(f"{name}\t{max(lists[name], key=total)[1]}\n" for name in lists)


def test_a_beam_gives_up_what_only_a_later_word_would_save(toy_model, tmp_path, fewmax):
    """Only the last word tells which noun was meant."""
    wrong, right = "the noun2 verb2 like1", "the noun1 verb2 like1"
    behind, ahead = (line.token_scores for line in lm.load(toy_model).score([wrong, right]))
    early, late = sum(ahead[:3]) - sum(behind[:3]), sum(ahead[3:]) - sum(behind[3:])
    assert late > 2
    # After the verb, the right one is 1 behind.
    path = table(tmp_path, {"u": [(-early - 1, right), (0.0, wrong)][:: 1 if early < -1 else -1]})
    command = ["lm", "rescore", toy_model, path, "--weight", 1, "--word-penalty", 0]
    assert fewmax(*command, "--beam", 0.9).out == f"u\t{wrong}\n"
    assert fewmax(*command, "--beam", 1.1).out == f"u\t{right}\n"
    references = ["--references", write(tmp_path / "text", [f"u {right}"])]
    assert fewmax(*command, *references, "--beam", 0.9).out == f"u\t{wrong}\n"
    assert fewmax(*command[:-2], *references, "--beam", 0.9).out == f"u\t{right}\n"  # it tunes
    assert "--beam must be" in fewmax(*command, "--beam", "nan", status=1).err


START = np.zeros((1, 2), int)


class TableStepper:
    """A state is the last two tokens, and a table has the scores that follow them."""

    lines_at_once = 7

    def __init__(self, table):
        self.table, self.steps = table, 0

    def score(self, states, rows, tokens):
        return self.table[(*states[rows].T, tokens)]

    def advance(self, states, rows, tokens):
        self.steps += len(rows)
        return np.stack([states[rows, 1], tokens], 1)


@pytest.mark.parametrize("is_bigram", [True, False])
def test_a_beam_of_0_is_exact_for_a_bigram_and_always_leaves_a_line(is_bigram):
    chance = np.random.default_rng(0)
    lines = [[*chance.integers(1, 4, chance.integers(6)), 0] for _ in range(1500)]
    ids, utterances = np.concatenate([[0], *lines]), np.arange(300).repeat(5)
    table = -chance.exponential(2, (1 if is_bigram else 4, 4, 4))
    bounds, leads = np.flatnonzero(ids == 0), chance.normal(size=1500)
    whole, pruned = (TableStepper(np.broadcast_to(table, (4, 4, 4))) for _ in range(2))
    beam = Beam(ids, bounds, utterances, leads, 0.0)
    expected, found = (
        leads + np.add.reduceat(score_prefixes(stepper, START, 0, ids, each), bounds[:-1])
        for stepper, each in ((whole, None), (pruned, beam))
    )
    assert pruned.steps < whole.steps
    assert 0 < beam.is_dropped.reshape(-1, 5).sum(1).max() < 5
    found[beam.is_dropped] = -np.inf
    agree = found.reshape(-1, 5).argmax(1) == expected.reshape(-1, 5).argmax(1)
    assert agree.all() == is_bigram


def test_lines_that_are_each_behind_the_other_both_stay():
    ids, bounds = np.array([0, 1, 2, 3, 0, 2, 3, 0]), np.array([0, 4, 7])
    beam, lines = Beam(ids, bounds, np.zeros(2, int), np.zeros(2), 1.0), np.arange(2)
    # The second has no first word. It is ahead after the 2, and behind after the 3.
    assert beam.undecided(lines[:1], np.array([0]), np.array([0.0])).all()
    beam.undecided(lines[:1], np.array([1]), np.array([-5.0]))
    beam.undecided(lines[1:], np.array([4]), np.array([0.0]))
    assert beam.undecided(lines, np.array([2, 5]), np.array([0.0, -9.0])).all()
    assert not beam.is_dropped.any()


def test_a_beam_never_leaves_the_choice_to_a_hopeless_line():
    """Two lines end alike and swap the lead. The third has nothing in common with them."""
    chance = np.random.default_rng(0)
    starts = [chance.integers(1, 4, (2, 3)) for _ in range(300)]
    lines = [line for a, b in starts for line in ([*a, 1, 2, 3, 0], [*b[1:], 1, 2, 3, 0], [4, 0])]
    ids, leads = np.concatenate([[0], *lines]), np.tile([0.0, 0.0, -1000.0], 300)
    bounds, stepper = np.flatnonzero(ids == 0), TableStepper(-chance.exponential(5, (5, 5, 5)))
    beam = Beam(ids, bounds, np.arange(300).repeat(3), leads, 1.0)
    totals = leads + np.add.reduceat(score_prefixes(stepper, START, 0, ids, beam), bounds[:-1])
    totals[beam.is_dropped] = -np.inf
    assert set(totals.reshape(-1, 3).argmax(1)) == {0, 1}


def test_it_answers_before_the_list_has_ended(toy_model, tmp_path, fewmax, monkeypatch):
    monkeypatch.setattr(rescorer, "CHARACTERS_AT_ONCE", 500)
    lines = [f"u{n}\t1\t-1\tthe noun1" for n in range(300)]
    result = fewmax("lm", "rescore", toy_model, "-", stdin="\n".join([*lines, "x"]), status=1)
    assert len(result.out.splitlines()) > 250
    assert "standard input, line 301" in result.err


@pytest.mark.parametrize("plain", [False, True])
def test_references_give_the_rates_and_tune(toy_model, tmp_path, fewmax, monkeypatch, plain):
    monkeypatch.setattr(rescorer, "CHARACTERS_AT_ONCE", 1)
    truth = TRUTH | {"1": "the noun2 verb3 like2 too"}
    lines = truth.values() if plain else [f"{name} {text}" for name, text in truth.items()][::-1]
    command = ["lm", "rescore", toy_model, moses(tmp_path)]
    references = ["--references", write(tmp_path / "text", lines)]
    output, log = fewmax(*command, *references)
    assert output == BEST
    assert re.findall(r"(?m)^(\w+) +([\d.]+)%", log) == [
        ("before", f"{700 / 13:.2f}"),
        ("after", f"{200 / 13:.2f}"),
        ("oracle", f"{200 / 13:.2f}"),
    ]
    assert fewmax(*command, *log.split()[-4:]).out == BEST
    log = fewmax(*command, *references, "--weight", 0, "--word-penalty", 0).err
    assert f"after    {700 / 13:.2f}%" in log
    assert "tuned" not in log


def test_tuning_finds_a_planted_weight_at_any_scale():
    generator = np.random.default_rng(0)
    first, model, words = generator.normal(size=(3, 5000))
    for scale in (0.1, 1, 20):
        hypotheses = Hypotheses(
            first_pass=scale * first, model=model, words=words, starts=np.arange(0, 5000, 10)
        )
        errors = np.ones(5000)
        errors[hypotheses.best(0.5 * scale, -scale)] = 0
        planted = pytest.approx((0.5 * scale, -scale), rel=0.05)
        assert tune(hypotheses, errors, None, None) == planted
        assert tune(hypotheses, errors, 0.5 * scale, None) == planted
        assert tune(hypotheses, errors, None, -scale) == planted


def test_the_default_weight_follows_the_scale_and_is_0_for_a_useless_model():
    """Both passes see the truth through noise, the model through much more."""
    truth, noise, more_noise = np.random.default_rng(0).normal(size=(3, 20_000))
    starts, first = np.arange(0, 20_000, 10), truth + noise
    order = (np.argsort(-first.reshape(-1, 10)) + starts[:, None]).ravel()
    truth, first, more_noise = truth[order], first[order], more_noise[order]
    weights = []
    for scale in (1, 100):
        hypotheses = Hypotheses(
            first_pass=scale * first, model=truth + 4 * more_noise, words=0 * first, starts=starts
        )
        weights.append(weight := cautious_weight(hypotheses))
        assert truth[hypotheses.best(weight, 0)].mean() > truth[starts].mean()
    assert weights[1] == pytest.approx(100 * weights[0], rel=0.01)
    assert (
        cautious_weight(
            Hypotheses(first_pass=first, model=more_noise, words=0 * first, starts=starts)
        )
        < weights[0] / 5
    )
    assert (
        cautious_weight(Hypotheses(first_pass=first, model=-first, words=0 * first, starts=starts))
        == 0
    )


@given(*[st.lists(st.sampled_from("abc"), max_size=80)] * 2)
def test_word_errors_are_levenshteins(reference, hypothesis):
    row = list(range(len(reference) + 1))
    for word in hypothesis:
        above, row = row, [row[0] + 1]
        for place, truth in enumerate(reference):
            row.append(min(above[place] + (word != truth), above[place + 1] + 1, row[-1] + 1))
    assert word_errors(reference, [hypothesis]) == [row[-1]]


def test_the_interval_is_that_of_a_mean():
    gains = np.random.default_rng(1).normal(0.5, 2, 4000)
    half = 1.96 * gains.std() / 4000**0.5
    expected = (gains.mean() - half) / 10, (gains.mean() + half) / 10
    assert gain_interval(gains, np.full(4000, 10.0)) == pytest.approx(expected, abs=half / 50)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "is empty"),
        (["the cat sat"], "line 1: an n-best list has"),
        (["a\t1\t-1\tthe", "", "a\t2\tnan\tthe"], "line 3: the score 'nan' is not a finite"),
        (["a\t1\t-1,5\tthe"], "line 1: the score '-1,5'"),
        (["a\t-1.5\t1\tthe"], "line 1: the rank '-1.5'"),
        (["a\t1\t-1\t-2\tthe"], "line 1: there are more than the four fields"),
        (["id\tcost\trank\ttext"], "line 1: the columns must have"),
        (["id\trank\tscore\ttext"], "has no hypotheses"),
        (["a\t1\t-1\tthe", "b\t1\t-1\tthe", "a\t2\t-2\tthe"], "line 3: 'a' has no rank 1"),
        (["a\t0\t-1\tthe", "b\t0\t-1\tthe", "a\t1\t-2\tthe"], "has 'a' in two places"),
        (["a\t1\t-1\t" + "17 203 5 " * 4], "100% of the words in the hypotheses"),
        (["a\t1\t-1\t" + "é" * 600_000], "longer than the limit of 1,048,576 bytes"),
        (["a\t1\t-1\tthe", "a\t1\t-2\tthe"], "line 2: 'a' has rank 1 twice"),
        (["a\t1\t1.5\tthe", "a\t2\t2.5\tthe"], "as costs do"),
        (["0 ||| the ||| -1"], "line 1: expected `number |||"),
        (["1 ||| a ||| f= 1 ||| -1", "0 ||| a ||| f= 1 ||| -1"], "line 2: the sentences must"),
        (["a-1 the", "a-2 the"], "have no scores"),
        (['{"text": "the"}'], "not ESPnet's results: it lacks 'utts'"),
    ],
)
def test_a_malformed_list_is_named(toy_model, tmp_path, fewmax, lines, message):
    source = write(tmp_path / "list", lines)
    assert message in fewmax("lm", "rescore", toy_model, source, status=1).err


@pytest.mark.parametrize(
    ("form", "file", "lines", "message"),
    [
        (kaldi, "archives.9/acwt", ["0-1 3", "0-3 4"], "acwt, line 2: expected '0-2'"),
        (kaldi, "archives.9/acwt", ["0-1 3"], "acwt ends before this line"),
        (espnet, "logdir/output.9/2best_recog/score", ["1 -3"], "must list the same utterances"),
        (espnet, "logdir/output.9/2best_recog/score", ["0 tensor(nan)"], "score, line 1: the sc"),
    ],
)
def test_files_that_disagree_are_named(toy_model, tmp_path, fewmax, form, file, lines, message):
    write(form(tmp_path) / file, lines)
    assert message in fewmax("lm", "rescore", toy_model, tmp_path, status=1).err


def test_references_that_do_not_match_are_named(toy_model, tmp_path, fewmax):
    command = ["lm", "rescore", toy_model, table(tmp_path), "--references", tmp_path / "text"]
    for lines, status, message in [
        (["0 the", "1 the"], 1, "no line that starts with the id '2'"),
        (["0 the", "0 the"], 1, "line 2: '0' comes twice"),
        (["0", "1", "2"], 1, "has no words"),
        ([f"{n} the" for n in range(7)], 1, "no hypotheses for 4 of the 7 utterances"),
        (["0\tthe noun1\tspeaker"], 1, "more fields than an id and a text"),
        (["0 " + "a" * 2**20 + "a"], 1, "longer than the limit"),
    ]:
        write(tmp_path / "text", lines)
        assert message in fewmax(*command, status=status).err


def rates(log):
    return [float(rate) for rate in re.findall(r"(?m)^\w+ +([\d.]+)%", log)]


@pytest.mark.parametrize(
    "line",
    ["{} {}", "{}\t{}", "{},{}", "{};{}", '"{}","{}"', '"{}"\t"{}"', '{}\t"{}"', '"{}" "{}"'],
)
def test_references_in_a_table_or_another_case(toy_model, tmp_path, fewmax, line):
    titled = {"id": "text"} | {name: text.upper() for name, text in TRUTH.items()}
    references = write(tmp_path / "text", (line.format(*row) for row in titled.items()))
    output, log = fewmax("lm", "rescore", toy_model, table(tmp_path), "--references", references)
    assert (output, rates(log)) == (BEST, [round(500 / 12, 2), 0, 0])


def test_a_reference_without_hypotheses_counts_as_deleted(toy_model, tmp_path, fewmax):
    lines = [*(f"{name} {text}" for name, text in TRUTH.items()), "3 a b c d"]
    references = write(tmp_path / "text", lines)
    log = fewmax("lm", "rescore", toy_model, table(tmp_path), "--references", references).err
    assert rates(log) == [56.25, 25, 25]


@pytest.mark.parametrize("tokenizer", ["whitespace", "bpe"])
@pytest.mark.parametrize("has_capitals", [False, True])
def test_a_list_in_another_case_is_scored_in_the_models(tmp_path, tokenizer, has_capitals):
    text = toy_language.text(300, seed=0).replace("noun", "Noun" if has_capitals else "noun")
    (tmp_path / "text").write_text(text)
    settings = lm.Settings(tokenizer=tokenizer, dim=4, epochs=1)
    model, lines = lm.train(tmp_path / "text", settings=settings), text.splitlines()[:9]
    score_ids = model._id_scorer(exact=True, self_normalized=False).score_prefixes
    for spell, fold_case in [(str.upper, False), (str.lower, False), (str.title, True)]:
        batch = [Utterance(name="u", texts=list(map(spell, lines)), scores=[0.0] * 9)]
        chooser = rescorer.Rescorer(
            batch, model._vocabulary, model._tokenizer, score_ids, fold_case
        )
        expected = [line.score for line in model.score(lines)]
        assert chooser.score(batch).model == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "cut",
    [
        lambda word: word.replace("noun", "no@@ un"),
        lambda word: "▁" + word.replace("noun", "no un"),
        lambda word: word.replace("noun", "no ##un"),
    ],
)
def test_pieces_are_joined(toy_model, tmp_path, fewmax, cut):
    lists = {n: [(s, " ".join(map(cut, text.split()))) for s, text in LISTS[n]] for n in LISTS}
    references = write(tmp_path / "text", (f"{name} {text}" for name, text in TRUTH.items()))
    command = ["lm", "rescore", toy_model, table(tmp_path, lists), *WEIGHTS]
    output, log = fewmax(*command, "--references", references)
    assert (output, rates(log)) == (BEST, [round(500 / 12, 2), 0, 0])


@pytest.mark.parametrize("tokenizer", ["chars", "jieba", "bpe", "whitespace"])
def test_the_spacing_of_chinese_changes_nothing(tmp_path, fewmax, tokenizer):
    right, wrong = "我们 喜欢 研究 ： “ 语言 。 ”", "我们 喜欢 研 ： “ 语言 。 ”"
    spacings = [str, lambda x: x.replace(" ", ""), lambda x: " ".join(x.replace(" ", ""))]
    text = write(tmp_path / "text", [spacings[tokenizer != "whitespace"](right)] * 200)
    settings = lm.Settings(dim=8, epochs=8, learning_rate=0.03, tokenizer=tokenizer)
    lm.train(text, tmp_path / "model", settings=settings)
    logs = set()
    for space, space_truth in zip(spacings, [*spacings[1:], str], strict=True):
        source = table(tmp_path, {"u": [(0.0, space(wrong)), (-1.0, space(right))]})
        references = write(tmp_path / "references", [f"u {space_truth(right)}"])
        output, log = fewmax(
            "lm", "rescore", tmp_path / "model", source, "--references", references
        )
        assert (output, rates(log)) == (f"u\t{space(right)}\n", [round(100 / 12, 2), 0, 0])
        logs.add(log)
    assert len(logs) == 1
    assert "character error rate, on 12 characters" in log


def test_a_hypothesis_stays_text_in_a_terminal(toy_model, fewmax):
    output = fewmax("lm", "rescore", toy_model, "-", stdin="a\x1b[0m\t1\t0\tthe \x1b[2J").out
    assert output == "a\\x1b[0m\tthe \\x1b[2J\n"


def test_score_refuses_a_list(toy_model, tmp_path, fewmax):
    words = kaldi(tmp_path) / "archives.9" / "words_text"
    for source in (table(tmp_path), moses(tmp_path), espnet(tmp_path / "espnet")):
        assert "fewmax lm rescore" in fewmax("lm", "score", toy_model, source, status=1).err
    assert not fewmax("lm", "score", toy_model, table(tmp_path), "--verbatim").err
    assert not fewmax("lm", "score", toy_model, words, "--ids").err
    assert not fewmax("lm", "score", toy_model, stdin=toy_language.text(9, seed=0)).err
