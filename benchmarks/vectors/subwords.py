"""Subword vectors beside fastText and gensim, training on, and loading a million words.

    python -m benchmarks.vectors.subwords TEXT SET... --fasttext PROGRAM [--only PART...]
        [--threads 1] [--programs fewmax fastText gensim] [--model cbow] [--seeds 1 2 3]

TEXT is uncompressed and split at spaces. Each SET is rated pairs or analogies. PROGRAM is
fastText's own, built from its `src/` for this CPU:

    g++ -std=c++17 -O3 -march=native -funroll-loops -ffast-math -DNDEBUG -pthread *.cc -o fasttext

Times are of whole processes. It needs Linux, `pip install gensim`, and 4 GB in TMPDIR.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.common import describe_machine, print_table
from fewmax import vectors

# fastText's defaults, as each program takes them.
FLAGS = ["--ngrams", "3-6", "--subsample", 1e-4, "--learning-rate", 0.05, "--power", 0.5]
GENSIM = """
import sys
from gensim.models.fasttext import FastText, save_facebook_model
text, out, model, *numbers = sys.argv[1:]
options = dict(zip(["workers", "epochs", "seed"], map(int, numbers)), sg=int(model == "skipgram"))
trained = FastText(corpus_file=text, sample=1e-4, alpha=0.05, ns_exponent=0.5, **options)
save_facebook_model(trained, out)
"""
LOADERS = {
    "fewmax": "from fewmax import vectors; m = vectors.load({0!r})",
    "mapped": "from fewmax import vectors; m = vectors.load({0!r}, mmap=True)",
    "word2vec": "from gensim.models import KeyedVectors as K; "
    "m = K.load_word2vec_format({0!r}, binary={0!r}.endswith('.bin'))",
    "fasttext": "from gensim.models.fasttext import load_facebook_vectors as load; m = load({0!r})",
}
COSTS = ["seconds", "CPU seconds", "MiB"]
Scores = list[list[float | None]]


def measure(*command: object) -> list[float]:
    """The `COSTS`. Memory includes the mapped pages that were touched."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        # A small parent in between, since a child's peak memory starts at its parent's.
        code = "import os, sys; _, s, u = os.wait4(os.spawnvp(1, sys.argv[1], sys.argv[1:]), 0); "
        code += "print('\\n', u.ru_utime + u.ru_stime, u.ru_maxrss / 1024); sys.exit(s > 0)"
        arguments = [sys.executable, "-c", code, *map(str, command)]
        status = subprocess.run(arguments, stdout=output, stderr=output, check=False).returncode
        output.seek(0)
        if status:
            sys.exit(output.read())
        return [time.perf_counter() - began, *map(float, output.read().split()[-2:])]


def shown(costs: list[float]) -> list[str]:
    return [f"{costs[0]:.1f}", f"{costs[1]:.1f}", f"{costs[2]:.0f}"]


def mean_scores(runs: list[Scores]) -> list[str]:
    """In brackets, a correlation on all pairs, those of unseen words included."""
    return [
        f"{known:.1%}" if np.isnan(whole) else f"{known:.3f} ({whole:.3f})"
        for known, whole in np.array(runs, float).mean(0)
    ]


def log(*fields: object) -> None:
    print(*fields, sep=", ", file=sys.stderr, flush=True)


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.out = options, scratch, scratch / "words.bin"
        self.names = [path.name.split(".")[0] for path in options.sets]

    def fewmax(self, text: Path, *flags: object) -> list[float]:
        files = [text, "--out", self.out, "--overwrite", "--threads", self.options.threads]
        command = ["-m", "fewmax", "vectors", "train", "--tokenizer", "whitespace"]
        return measure(sys.executable, *command, *files, *flags)

    def quality(self) -> Scores:
        """Two figures for a set of pairs: on the vocabulary, and on all of its pairs."""
        model, figures = vectors.load(self.out, mmap=True), []
        for path in self.options.sets:
            score = model.evaluate(path, subwords=False)
            if isinstance(score, vectors.AnalogyEvaluation):
                figures.append([score.accuracy, None])
            else:
                figures.append([score.spearman, model.evaluate(path).spearman])
        return figures

    def train(self, program: str, seed: int) -> list[float]:
        o = self.options
        if program == "fewmax":
            flags = ["--model", o.model, "--epochs", o.epochs, "--seed", seed]
            return self.fewmax(o.text, *FLAGS, *flags)
        self.out.unlink(missing_ok=True)
        if program == "gensim":
            numbers = [o.threads, o.epochs, seed]
            return measure(sys.executable, "-c", GENSIM, o.text, self.out, o.model, *numbers)
        files = ["-input", o.text, "-output", self.out.with_suffix("")]
        numbers = ["-thread", o.threads, "-epoch", o.epochs, "-seed", seed]
        return measure(o.fasttext, o.model, *files, *numbers)

    def training(self) -> None:
        """Means over the seeds. The programs take turns."""
        costs, scores = defaultdict(list), defaultdict(list)
        for seed, name in product(self.options.seeds, self.options.programs):
            costs[name].append(self.train(name, seed))
            scores[name].append(self.quality())
            log(name, seed, *shown(costs[name][-1]), *mean_scores(scores[name][-1:]))
        print_table(
            [f"{self.options.model} with subwords", *COSTS, *self.names],
            ([name, *shown(np.mean(costs[name], 0)), *mean_scores(scores[name])] for name in costs),
        )

    def halves(self) -> None:
        lines, scores = self.options.text.read_bytes().splitlines(keepends=True), defaultdict(list)
        first, second, old = (self.scratch / name for name in ("first", "second", "old.bin"))
        first.write_bytes(b"".join(lines[: len(lines) // 2]))
        second.write_bytes(b"".join(lines[len(lines) // 2 :]))
        steps = {
            "all at once": self.options.text,
            "the first half": first,
            "then the second": second,
        }
        kinds = {"whole words": [], "subwords": FLAGS}
        for seed, kind, step in product(self.options.seeds, kinds, steps):
            init = ["--init", self.out.replace(old)] if steps[step] == second else []
            costs = self.fewmax(steps[step], *kinds[kind], *init, "--seed", seed)
            scores[name := f"{kind}, {step}"].append(self.quality())
            log(name, seed, *shown(costs), *mean_scores(scores[name][-1:]))
        print_table(["trained on", *self.names], ([n, *mean_scores(s)] for n, s in scores.items()))

    def loading(self) -> None:
        """Each process loads `--words` random words, and finds the neighbours of one."""
        random, rows = np.random.default_rng(0), []
        letters = random.integers(
            ord("a"), ord("z") + 1, (self.options.words * 11 // 10, 10), np.uint8
        )
        lengths = random.integers(5, 11, len(letters)).tolist()
        spelt = (row.tobytes()[:n].decode() for row, n in zip(letters, lengths, strict=True))
        words = list(dict.fromkeys(spelt))[: self.options.words]
        model = vectors.Vectors(words, random.standard_normal((len(words), 100), np.float32))
        small = vectors.Settings(ngrams="3-6", min_count=1, epochs=1, subsample=0)
        for name in ("words.bin", "words.vec", "fasttext.bin"):
            if name == "fasttext.bin":
                model = vectors.train([words[:9]], settings=small, init=model)
            vectors.save(model, path := self.scratch / name, overwrite=True)
            peer = "fasttext" if model.ngrams else "word2vec"
            for loader in ["fewmax", *["mapped"] * name.endswith(".bin"), peer]:
                code = LOADERS[loader].format(str(path)) + f"; m.most_similar({words[0]!r})"
                if loader == "fewmax":
                    measure(sys.executable, "-c", code)  # compiles the kernels
                who = "gensim" if loader == peer else loader
                rows.append([name, who, *shown(measure(sys.executable, "-c", code))])
                log(*rows[-1])
            path.unlink()
        print_table(["file", "loaded by", *COSTS], rows)


if __name__ == "__main__":
    parts, programs = ["training", "halves", "loading"], ["fewmax", "fastText", "gensim"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("sets", nargs="*", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--programs", nargs="+", choices=programs, default=programs)
    parser.add_argument("--fasttext", default="fasttext", metavar="PROGRAM")
    parser.add_argument("--model", choices=["skipgram", "cbow"], default="skipgram")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--words", type=int, default=1_000_000, help="for the part `loading`")
    arguments = parser.parse_args()
    needs_fasttext = "training" in arguments.only and "fastText" in arguments.programs
    if needs_fasttext and not shutil.which(arguments.fasttext):
        parser.error(f"there is no program {arguments.fasttext}; see --fasttext and --programs")
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments, Path(folder))
        (warm := Path(folder, "warm")).write_text("compile the kernels\n" * 99)
        benchmark.fewmax(warm, "--ngrams", "3-6", "--buckets", 9, "--subsample", 0)
        for part in arguments.only:
            getattr(benchmark, part)()
