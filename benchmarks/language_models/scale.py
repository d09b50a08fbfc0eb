"""`fewmax lm train` on ten times the text, and on several ranks.

    python -m benchmarks.language_models.scale TRAIN VALID [--only text|ranks]

Each is one epoch of a small model, timed as a whole process.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.common import Run, describe_machine, print_table, run

MODEL = ["--dim", 64, "--dropout", 0, "--learning-rate", 0.01, "--epochs", 1, "--batch-size", 64]


def train(texts: list[Path], valid: Path, *flags: object, ranks: int = 1) -> tuple[Run, float]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*torchrun, "--nproc-per-node", ranks] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as out:
        options = ["--valid", valid, "--out", out, "--device", "cpu", *MODEL, *flags]
        taken = run([*launcher, "-m", "fewmax", "lm", "train", *texts, *options])
        record = json.loads(Path(out, "settings.json").read_text())["training"]
    return taken, record["best"]["perplexity"]


def text(training: Path, valid: Path) -> None:
    runs = {n: train([training] * n, valid, "--samples", 64)[0] for n in (1, 10)}
    rows = [(n, f"{each.seconds:.0f}", f"{each.mebibytes:.0f}") for n, each in runs.items()]
    print_table(["copies of the text", "seconds", "MiB"], rows)


def ranks(training: Path, valid: Path) -> None:
    runs = {n: train([training], valid, ranks=n) for n in (1, 2, 4)}
    rows = [(n, f"{found:.1f}", f"{each.seconds:.0f}") for n, (each, found) in runs.items()]
    print_table(["ranks", "perplexity", "seconds"], rows)


if __name__ == "__main__":
    parts = {"text": text, "ranks": ranks}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    print(describe_machine(), end="\n\n")
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.train, arguments.valid)
