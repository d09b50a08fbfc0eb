"""Subword vectors beside fastText and gensim, training on, and loading a million words.

    python benchmarks/subwords.py TEXT SET... --fasttext PROGRAM [--only PART...] [--threads 1]

TEXT is uncompressed and split at spaces. Each SET is rated pairs or analogies. PROGRAM is
fastText's own, built from its `src/` for this CPU:

    g++ -std=c++17 -O3 -march=native -funroll-loops -ffast-math -DNDEBUG -pthread *.cc -o fasttext

Times are of whole processes. It needs Linux, `pip install gensim`, and 4 GB in TMPDIR.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import describe_machine, print_table

from fewmax import vectors

# fastText's defaults, as each program takes them.
FLAGS = ["--ngrams", "3-6", "--subsample", 1e-4, "--learning-rate", 0.05, "--power", 0.5]
GENSIM = """
import sys
from gensim.models.fasttext import FastText, save_facebook_model
text, out, model, threads, epochs = sys.argv[1:]
options = dict(sg=int(model == "skipgram"), workers=int(threads), epochs=int(epochs))
save_facebook_model(FastText(corpus_file=text, sample=1e-4, alpha=0.05, ns_exponent=0.5, **options), out)
"""  # noqa: E501
LOADERS = {
    "fewmax": "from fewmax import vectors; m = vectors.load({0!r})",
    "mapped": "from fewmax import vectors; m = vectors.load({0!r}, mmap=True)",
    "word2vec": "from gensim.models import KeyedVectors as K; "
    "m = K.load_word2vec_format({0!r}, binary={0!r}.endswith('.bin'))",
    "fasttext": "from gensim.models.fasttext import load_facebook_vectors as load; m = load({0!r})",
}
COSTS = ["seconds", "CPU seconds", "MiB"]


def measure(*command: object) -> list[float]:
    """The `COSTS`. Memory includes the mapped pages that were touched."""
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        # A small parent in between, since a child's peak memory starts at its parent's.
        code = "import os, sys; _, s, u = os.wait4(os.spawnvp(1, sys.argv[1], sys.argv[1:]), 0); "
        code += "print('\\n', u.ru_utime + u.ru_stime, u.ru_maxrss / 1024); sys.exit(s > 0)"
        arguments = [sys.executable, "-c", code, *map(str, command)]
        status = subprocess.run(arguments, stdout=log, stderr=log, check=False).returncode
        log.seek(0)
        if status:
            sys.exit(log.read())
        return [time.perf_counter() - began, *map(float, log.read().split()[-2:])]


def shown(costs: list[float]) -> list[str]:
    return [f"{costs[0]:.1f}", f"{costs[1]:.1f}", f"{costs[2]:.0f}"]


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.out = options, scratch, scratch / "words.bin"
        self.names = [path.name.split(".")[0] for path in options.sets]

    def fewmax(self, text: Path, *flags: object) -> list[float]:
        files = [text, "--out", self.out, "--overwrite", "--threads", self.options.threads]
        return measure(sys.executable, "-m", "fewmax", "vectors", "train", *files, *flags)

    def quality(self) -> list[str]:
        """In brackets, a correlation on all pairs, those of unseen words included."""
        model, figures = vectors.load(self.out, mmap=True), []
        for path in self.options.sets:
            score = model.evaluate(path, subwords=False)
            if isinstance(score, vectors.AnalogyEvaluation):
                figures.append(f"{score.accuracy:.1%}")
            else:
                whole = f" ({model.evaluate(path).spearman:.3f})" if model.ngrams else ""
                figures.append(f"{score.spearman:.3f}{whole}")
        return figures

    def training(self) -> None:
        o, rows = self.options, []
        runs = {
            "fewmax": lambda: self.fewmax(o.text, *FLAGS, "--model", o.model, "--epochs", o.epochs),
            "fastText": lambda: measure(
                *[o.fasttext, o.model, "-input", o.text, "-output", self.out.with_suffix("")],
                *["-thread", o.threads, "-epoch", o.epochs],
            ),
            "gensim": lambda: measure(
                sys.executable, "-c", GENSIM, o.text, self.out, o.model, o.threads, o.epochs
            ),
        }
        for name in o.programs:
            rows.append([name, *shown(runs[name]()), *self.quality()])
            print(rows[-1], file=sys.stderr, flush=True)
        print_table([f"{o.model} with subwords", *COSTS, *self.names], rows)

    def halves(self) -> None:
        lines, rows = self.options.text.read_bytes().splitlines(keepends=True), []
        first, second, old = (self.scratch / name for name in ("first", "second", "old.bin"))
        first.write_bytes(b"".join(lines[: len(lines) // 2]))
        second.write_bytes(b"".join(lines[len(lines) // 2 :]))
        for kind, flags in [("whole words", []), ("subwords", FLAGS)]:
            self.fewmax(self.options.text, *flags)
            rows.append([f"{kind}, all at once", *self.quality()])
            self.fewmax(first, *flags)
            rows.append([f"{kind}, the first half", *self.quality()])
            self.fewmax(second, *flags, "--init", self.out.replace(old))
            rows.append([f"{kind}, then the second", *self.quality()])
        print_table(["trained on", *self.names], rows)

    def loading(self) -> None:
        """Each process loads a million random words, and finds the neighbours of one."""
        random, rows = np.random.default_rng(0), []
        letters = random.integers(ord("a"), ord("z") + 1, (1_100_000, 10), np.uint8)
        lengths = random.integers(5, 11, len(letters)).tolist()
        spelt = (row.tobytes()[:n].decode() for row, n in zip(letters, lengths, strict=True))
        words = list(dict.fromkeys(spelt))[:1_000_000]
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
                print(rows[-1], file=sys.stderr, flush=True)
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
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments, Path(folder))
        (warm := Path(folder, "warm")).write_text("compile the kernels\n" * 99)
        benchmark.fewmax(warm, "--ngrams", "3-6", "--buckets", 9, "--subsample", 0)
        for part in arguments.only:
            getattr(benchmark, part)()
