"""A language model's default and self-normalised scores beside its exact ones: time and error.

    python -m benchmarks.language_models.speed MODEL TEXT

MODEL is an NCE model's folder. Times are CPU seconds of a whole process, start-up included. The
odd lines are random words of the vocabulary, and a few words said over and over.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import describe_machine, print_table
from fewmax.lm.storage.folder import read_description

FLAGS = ("--exact", "", "--self-normalized")


def score(folder: Path, text: Path, *flags: str) -> tuple[float, list[bytes]]:
    command = [sys.executable, "-m", "fewmax", "lm", "score", folder, text, "--device", "cpu"]
    began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run([*command, *filter(None, flags)], capture_output=True, check=True)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - began
    return seconds, output.stdout.splitlines()


def mean_scores(folder: Path, text: Path, flag: str) -> np.ndarray:
    """In nats a token, for each line."""
    lines = map(json.loads, score(folder, text, flag, "--json")[1])
    return np.array([line["score"] / len(line["tokens"]) for line in lines])


def odd_lines(folder: Path) -> list[str]:
    chance = random.Random(0)
    words = [word for word in read_description(folder).vocabulary.tokens if word.strip()]
    lines = [chance.choices(words, k=chance.randint(1, 20)) for _ in range(500)]
    lines += [10 * chance.choices(words[:2000], k=chance.randint(1, 3)) for _ in range(500)]
    return list(map(" ".join, lines))


def main(folder: Path, text: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (odd := Path(scratch, "odd.txt")).write_text("\n".join(odd_lines(folder)), "utf-8")
        means = {flag: [mean_scores(folder, x, flag) for x in (odd, text)] for flag in FLAGS}
    seconds, rows = {flag: score(folder, text, flag)[0] for flag in FLAGS}, []
    for flag in FLAGS:
        errors = (abs(a - b).max() for a, b in zip(means[flag], means["--exact"], strict=True))
        times = f"{seconds[flag]:.1f}", f"{seconds['--exact'] / seconds[flag]:.1f}"
        rows.append([f"score {flag}", *times, *(f"{error:.3f}" for error in errors)])
    print_table(["", "seconds", "speed-up", "worst odd line, nats a token", "worst line"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    main(arguments.model, arguments.text)
