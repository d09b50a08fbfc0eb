"""Word vectors beside gensim and fastText: the time of whole processes, and their quality.

    python -m benchmarks.vectors.words TEXT SET... [--only PART...] [--fasttext PROGRAM] [--seeds 1]

TEXT is uncompressed and split at spaces. Each SET is rated pairs or analogies. It needs
`pip install gensim`, and Linux for the memory figures. `subwords.py` says how to build PROGRAM.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import Run, describe_machine, print_table, run
from fewmax import vectors

SEEDS, THREADS = (1, 2, 3), 2


class Benchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.text, self.sets = options.text, options.sets
        self.peers = {"gensim": "gensim"} | (
            {"fastText": options.fasttext} if options.fasttext else {}
        )
        self.seeds = options.seeds
        self.scratch, self.out = scratch, scratch / "words.bin"

    def fewmax(self, *flags: object, text: Path | None = None, out: Path | None = None) -> Run:
        files = [text or self.text, "--out", out or self.out, "--overwrite"]
        return run(["-m", "fewmax", "vectors", "train", *files, "--threads", THREADS, *flags])

    def quality(self, model: vectors.Vectors) -> list[float]:
        scores = [model.evaluate(path) for path in self.sets]
        return [getattr(score, "spearman", None) or 100 * score.accuracy for score in scores]

    def compare(self, model: str, dim: int, seeds: list[int]) -> None:
        """Means over the seeds. The peers take turns."""
        names = ["fewmax", "fewmax --loss nce", *self.peers]
        results: dict[str, list[list[float]]] = {name: [] for name in names}
        for seed in seeds:
            for name in names:
                if peer := self.peers.get(name):
                    script = Path(__file__).with_name("peers.py")
                    taken = run([script, peer, self.text, self.out, model, dim, THREADS, seed])
                else:
                    flags = ["--model", model, "--dim", dim, "--seed", seed, *name.split()[1:]]
                    taken = self.fewmax(*flags)
                results[name].append([taken.seconds, *self.quality(vectors.load(self.out))])
                print(f"{name}, seed {seed}: {results[name][-1]}", file=sys.stderr, flush=True)
        means = {name: column_means(rows) for name, rows in results.items()}
        print_table(
            [f"{model}, d = {dim}", "seconds", "× gensim's speed", *self.set_names()],
            (
                [name, f"{seconds:.1f}", f"{means['gensim'][0] / seconds:.1f}", *figures(scores)]
                for name, (seconds, *scores) in means.items()
            ),
        )

    def set_names(self) -> list[str]:
        return [path.name.split(".")[0] for path in self.sets]

    def skipgram(self) -> None:
        self.compare("skipgram", 100, self.seeds)

    def cbow(self) -> None:
        self.compare("cbow", 100, self.seeds)

    def wide(self) -> None:
        self.compare("skipgram", 300, self.seeds[:1])

    def threads(self) -> None:
        rounds = [[self.fewmax("--threads", n).seconds for n in (1, THREADS)] for _ in range(11)]
        ratios = sorted(one / many for one, many in rounds)
        medians = [f"{statistics.median(column):.1f}" for column in zip(*rounds, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print_table(["1 thread, s", f"{THREADS} threads, s", "ratio"], [[*medians, spread]])

    def shapes(self) -> None:
        """Medians of three rounds. Ten times the text keeps the vocabulary, by its --min-count."""
        content = self.text.read_bytes()
        words = content.split()
        triples = (b" ".join(words[i : i + 3]) for i in range(0, len(words), 3))
        texts = {"ten": content * 10, "one": b" ".join(words), "three": b"\n".join(triples)}
        for name, text in texts.items():
            (self.scratch / name).write_bytes(text)
        cases = {
            "the text": lambda: self.fewmax(),
            "saved as text": lambda: self.fewmax(out=self.scratch / "words.vec"),
            "as one line": lambda: self.fewmax(text=self.scratch / "one"),
            "in lines of 3 words": lambda: self.fewmax(text=self.scratch / "three"),
            "ten times over": lambda: self.fewmax("--min-count", 50, text=self.scratch / "ten"),
        }
        rounds = [[dataclasses.astuple(case()) for case in cases.values()] for _ in range(3)]
        medians = [
            [statistics.median(column) for column in zip(*runs, strict=True)]
            for runs in zip(*rounds, strict=True)
        ]
        (base_seconds, base_memory), rows = medians[0], []
        for name, (seconds, memory) in zip(cases, medians, strict=True):
            ratios = f"{seconds / base_seconds:.2f}", f"{memory / base_memory:.2f}"
            rows.append([name, f"{seconds:.1f}", ratios[0], f"{memory:.0f}", ratios[1]])
        print_table(["skip-gram on", "seconds", "ratio", "MiB", "ratio"], rows)

    def gpu(self) -> None:
        """Speeds are of the epochs alone: the median of each run, and the mean of the runs."""
        print(describe_machine("cuda"), end="\n\n")
        rows = []
        for model, dim in [("skipgram", 100), ("cbow", 100), ("skipgram", 300)]:
            results = []
            for seed in self.seeds:
                events: list[object] = []
                settings = vectors.Settings(model=model, dim=dim, seed=seed)
                trained = vectors.train(
                    self.text, settings=settings, device="cuda", report=events.append
                )
                speeds = [e.tokens_per_second for e in events if isinstance(e, vectors.Epoch)]
                results.append([statistics.median(speeds), *self.quality(trained)])
            speed, *scores = column_means(results)
            rows.append([f"{model}, d = {dim}", f"{speed / 1e6:.0f}M", *figures(scores)])
        print_table(["on the GPU", "tokens a second", *self.set_names()], rows)


def column_means(rows: list[list[float]]) -> list[float]:
    return [statistics.mean(column) for column in zip(*rows, strict=True)]


def figures(scores: list[float]) -> list[str]:
    """Correlations, and percentages."""
    return [f"{score:.3f}" if abs(score) <= 1 else f"{score:.1f}%" for score in scores]


if __name__ == "__main__":
    parts = ["skipgram", "cbow", "wide", "threads", "shapes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("sets", nargs="*", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*parts, "gpu"], default=parts)
    parser.add_argument("--fasttext", metavar="PROGRAM", help="a second peer")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(arguments, Path(folder))
        benchmark.fewmax("--epochs", 1, out=Path(folder, "warm.vec"))  # compiles the kernels
        for part in arguments.only:
            getattr(benchmark, part)()
