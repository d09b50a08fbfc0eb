"""A language model's self-normalised scores beside its exact ones: their speed, and their error.

    python benchmarks/lm_speed.py MODEL TEXT

MODEL is an NCE model's folder. `score` is timed as a whole process, start-up included.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import describe_machine, print_table


def scoring(folder: Path, text: Path) -> None:
    def run(*flags: str) -> tuple[float, list[bytes]]:
        command = [sys.executable, "-m", "fewmax", "lm", "score", folder, text, *flags]
        command += ["--device", "cpu"]
        start = time.perf_counter()
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return time.perf_counter() - start, output.splitlines()

    def token_scores(*flags: str) -> list[np.ndarray]:
        return [np.array(json.loads(line)["token_scores"]) for line in run("--json", *flags)[1]]

    exact, fast = token_scores("--exact"), token_scores()
    exact_seconds, seconds = run("--exact")[0], statistics.median(run()[0] for _ in range(5))
    tokens = sum(map(len, exact))
    print_table(
        [f"scoring {tokens:,} tokens", "seconds", "speed-up"],
        [
            ("`score --exact`", f"{exact_seconds:.1f}", "1.0"),
            ("`score`", f"{seconds:.2f}", f"{exact_seconds / seconds:.1f}"),
        ],
    )
    errors = [ours - truth for ours, truth in zip(fast, exact, strict=True)]
    rows = []
    for name, shortest, longest in [("2 to 20 tokens", 2, 20), ("longer", 21, tokens)]:
        if chosen := [line for line in errors if shortest <= len(line) <= longest]:
            each = np.concatenate(chosen)
            rows.append((name, f"{each.mean():+.3f}", f"{each.std():.3f}"))
    print_table(["lines", "mean error of `score`, nats a token", "spread"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    scoring(arguments.model, arguments.text)
