"""What a user waits for before any work is done, as whole processes.

    python -m benchmarks.library.start_up [OTHER_CHECKOUT]

The first run of each starts with an empty cache of kernels. Later ones are the median of three.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import checkouts, describe_machine, print_table

STEP = """
import torch, fewmax
head = fewmax.Head(64, 10_000, sparse=True)
head(torch.randn(64, 64), torch.arange(64)).backward()
fewmax.optim.AdamW(head.parameters()).step()
"""
TRAIN = ["train", "text.txt", "--out", "out", "--overwrite", "--dim", "16", "--epochs", "1"]
COMMANDS = {
    "`fewmax --help`": ["-m", "fewmax", "--help"],
    "`import torch` alone": ["-c", "import torch"],
    "a head's first step": ["-c", STEP],
    "`fewmax lm train` on a tiny text": ["-m", "fewmax", "lm", *TRAIN],
    "`fewmax vectors train` on it": ["-m", "fewmax", "vectors", *TRAIN],
}


def seconds(arguments: list[str], folder: str, tree: Path) -> float:
    environment = os.environ | {"NUMBA_CACHE_DIR": folder, "PYTHONPATH": str(tree / "src")}
    command, start = [sys.executable, *arguments], time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    rows, trees = [], checkouts(Path(sys.argv[1]).resolve() if sys.argv[1:] else None)
    for (name, arguments), tree in itertools.product(COMMANDS.items(), trees):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text.txt").write_text("the cat sat on the mat\n" * 200)
            first, *later = (seconds(arguments, folder, trees[tree]) for _ in range(4))
        rows.append((name, tree, f"{first:.2f}", f"{statistics.median(later):.2f}"))
    print_table(["seconds", "checkout", "first run", "later"], rows)
