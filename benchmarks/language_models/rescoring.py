"""Rescore speech: word error and speed, beside n-gram models that KenLM queries.

    python -m benchmarks.language_models.rescoring MODEL DEV REFERENCES [--test LIST REFERENCES]
        [--arpa FILE...] [--only memory errors speed exact]

The weight and the word penalty are tuned on DEV. Two `--arpa` files are also interpolated, in the
proportion that is best on DEV. They need `pip install kenlm`. Times are CPU seconds.
"""

import argparse
import functools
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import describe_machine, print_table, run
from fewmax.lm.rescoring.choice import Hypotheses, tune
from fewmax.lm.rescoring.lists import read_nbest
from fewmax.lm.rescoring.references import References
from fewmax.lm.rescoring.rescorer import Rescorer
from fewmax.lm.rescoring.word_error import gain_interval, word_errors
from fewmax.lm.scoring.lines import MAX_LOG_SHARE, UnknownWords
from fewmax.lm.scoring.numpy_scorer import open_scorer
from fewmax.lm.storage.folder import read_description

ROUNDS, COPIES = 3, (1, 2, 6)


class Lists:
    def __init__(self, nbest: str, references: str) -> None:
        self.path = nbest
        self.utterances = list(read_nbest(nbest, "utf-8", None))
        known = References(references, "utf-8", self.utterances[0].name)
        truths = [known.take(each.name).split() for each in self.utterances]
        self.texts = [text for each in self.utterances for text in each.texts]
        self.lengths = np.array(list(map(len, truths)), float)
        self.starts = np.cumsum([0, *(len(each.texts) for each in self.utterances[:-1])])
        pairs = zip(truths, self.utterances, strict=True)
        self.errors = np.concatenate(
            [word_errors(truth, [text.split() for text in each.texts]) for truth, each in pairs]
        ).astype(float)

    def with_scores(self, scores: np.ndarray) -> Hypotheses:
        first = np.concatenate([each.scores for each in self.utterances])
        words = np.array([len(text.split()) for text in self.texts], float)
        return Hypotheses(first_pass=first, model=scores, words=words, starts=self.starts)

    def rate(self, errors: np.ndarray) -> str:
        return f"{100 * errors.sum() / self.lengths.sum():.2f}"

    def gain(self, before: np.ndarray, after: np.ndarray) -> str:
        low, high = gain_interval(before - after, self.lengths)
        return f"{self.rate(before - after)} ({100 * low:.2f} to {100 * high:.2f})"


def command(*arguments: object) -> tuple[float, str]:
    """The CPU seconds of a whole process, and what it printed."""
    began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    words = [sys.executable, "-m", "fewmax", "lm", *map(str, arguments)]
    output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - began, output


def rescore(folder: Path, lists: Lists, *flags: str) -> tuple[float, np.ndarray]:
    """The command's seconds, and the errors of its choices."""
    seconds, output = command("rescore", folder, lists.path, *flags)
    best = [line.split("\t")[1] for line in output.splitlines()]
    ranks = [each.texts.index(text) for each, text in zip(lists.utterances, best, strict=True)]
    return seconds, lists.errors[lists.starts + ranks]


@functools.cache
def tuned_flags(folder: Path, lists: Lists) -> tuple[str, ...]:
    description = read_description(folder)
    tokenizer = description.vocabulary.tokenizer(description.settings.tokenizer)
    score_ids = open_scorer(folder, description, self_normalized=True).score_prefixes
    rescorer = Rescorer(lists.utterances, description.vocabulary, tokenizer, score_ids)
    weight, penalty = tune(rescorer.score(lists.utterances), lists.errors, None, None)
    return "--weight", str(weight), "--word-penalty", str(penalty)


def ngram_scores(model: object, lists: Lists, words: UnknownWords) -> dict[str, np.ndarray]:
    """Each token's score, under both ways to divide `<unk>` among the unknown words."""
    tokens = [token for text in lists.texts for token in (*text.split(), "</s>")]
    scored = np.array([each for text in lists.texts for each in model.full_scores(text)])
    scores, unknown = math.log(10) * scored[:, 0], np.flatnonzero(scored[:, 2])
    equal, spelled = scores.copy(), scores.copy()
    equal[unknown] += MAX_LOG_SHARE
    spelled[unknown] += words.log_shares([tokens[place] for place in unknown])
    return {"equal shares": equal, "shares by spelling": spelled}


def errors(folder: Path, sets: list[Lists], ngrams: dict[str, object]) -> None:
    words, systems = UnknownWords(read_description(folder).vocabulary), {}
    starts = [np.cumsum([0, *(len(text.split()) + 1 for text in x.texts[:-1])]) for x in sets]
    by_token = {name: [ngram_scores(each, x, words) for x in sets] for name, each in ngrams.items()}
    for name, scores in by_token.items():
        systems[name] = {
            way: [np.add.reduceat(x[way], at) for x, at in zip(scores, starts, strict=True)]
            for way in scores[0]
        }
    if len(ngrams) == 2:
        systems["both n-gram models"] = {
            f"{way}, {share} of the second": [
                np.add.reduceat(
                    np.logaddexp(a[way] + math.log(1 - share), b[way] + math.log(share)), at
                )
                for a, b, at in zip(*by_token.values(), starts, strict=True)
            ]
            for way in scores[0]
            for share in (0.3, 0.5, 0.7)
        }
    before = [x.errors[x.starts] for x in sets]
    flags = tuned_flags(folder, sets[0])
    ours = [rescore(folder, x, *flags)[1] for x in sets]
    rows, chosen = [["the first pass", *map(Lists.rate, sets, before), "", ""]], {}
    gain = sets[-1].gain(before[-1], ours[-1])
    rows.append(["fewmax", *map(Lists.rate, sets, ours), gain, " ".join(flags)])
    for name, variants in systems.items():
        results = []
        for variant, scores in variants.items():
            hypotheses = list(map(Lists.with_scores, sets, scores))
            tuned = tune(hypotheses[0], sets[0].errors, None, None)
            after = [x.errors[h.best(*tuned)] for x, h in zip(sets, hypotheses, strict=True)]
            results.append((after, f"{tuned} {variant}"))
        chosen[name], choices = min(results, key=lambda result: result[0][0].sum())
        gain = sets[-1].gain(before[-1], chosen[name][-1])
        rows.append([name, *map(Lists.rate, sets, chosen[name]), gain, choices])
    rows.append(["the oracle", *(x.rate(np.minimum.reduceat(x.errors, x.starts)) for x in sets)])
    print_table(["word error, %", *["dev", "test"][: len(sets)], "gain", "chosen on dev"], rows)
    for name in systems:
        print(f"fewmax's gain over {name}: {sets[-1].gain(chosen[name][-1], ours[-1])}")


def speed(folder: Path, lists: Lists, ngrams: dict[str, object]) -> None:
    flags, words = tuned_flags(folder, lists), sum(len(x.split()) + 1 for x in lists.texts)

    def query(ngram: object) -> tuple[float, None]:
        began = time.process_time()
        list(map(ngram.score, lists.texts))
        return time.process_time() - began, None

    with tempfile.TemporaryDirectory() as scratch:
        (plain := Path(scratch, "hypotheses.txt")).write_text("\n".join(lists.texts) + "\n")
        tasks = {
            "`lm rescore`": lambda: rescore(folder, lists, *flags),
            "with `--beam inf`": lambda: rescore(folder, lists, *flags, "--beam", "inf"),
            "`lm score --self-normalized`": lambda: (
                command("score", folder, plain, "--self-normalized")[0],
                None,
            ),
        }
        for name, ngram in ngrams.items():
            tasks[f"KenLM on {name}, once loaded"] = functools.partial(query, ngram)
        rounds, rows = [[task() for task in tasks.values()] for _ in range(ROUNDS)], []
    for name, results in zip(tasks, zip(*rounds, strict=True), strict=True):
        seconds, errors = statistics.median(each[0] for each in results), results[0][1]
        rate = "" if errors is None else lists.rate(errors)
        rows.append([name, f"{seconds:.2f}", f"{words / seconds:,.0f}", rate])
    print_table([f"{words:,} words", "seconds", "words a second", "word error, %"], rows)


def exact(folder: Path, lists: Lists) -> None:
    """Both take the weight and the penalty that suit the self-normalised scores."""
    rows = []
    for flags in ([], ["--exact"]):
        seconds, errors = rescore(folder, lists, *tuned_flags(folder, lists), *flags)
        rows.append([" ".join(["lm rescore", *flags]), f"{seconds:.1f}", lists.rate(errors)])
    print_table(["", "seconds", "word error on dev, %"], rows)


def memory(folder: Path, nbest: str) -> None:
    """The list is one file, and is repeated under new ids."""
    rows, lines = [], Path(nbest).read_bytes().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as scratch:
        for copies in COPIES:
            repeated = (b"%d" % copy + line for copy in range(copies) for line in lines)
            (path := Path(scratch, "list")).write_bytes(b"".join(repeated))
            peak = run(["-m", "fewmax", "lm", "rescore", folder, path]).mebibytes
            rows.append([f"{path.stat().st_size / 1e6:.1f}", f"{peak:.0f}"])
    print_table(["the list, MB", "peak memory, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("dev", nargs=2)
    parser.add_argument("--test", nargs=2)
    parser.add_argument("--arpa", nargs="+", default=[])
    parser.add_argument("--only", nargs="+", default=["memory", "errors", "speed", "exact"])
    arguments, ngrams = parser.parse_args(), {}
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    print(describe_machine(), end="\n\n")
    if "memory" in arguments.only:
        memory(arguments.model, arguments.dev[0])
    for path in arguments.arpa:
        import kenlm

        ngrams[Path(path).name] = kenlm.Model(path)
    sets = [Lists(*pair) for pair in (arguments.dev, arguments.test) if pair]
    if "errors" in arguments.only:
        errors(arguments.model, sets, ngrams)
    if "speed" in arguments.only:
        speed(arguments.model, sets[0], ngrams)
    if "exact" in arguments.only:
        exact(arguments.model, sets[0])


if __name__ == "__main__":
    main()
