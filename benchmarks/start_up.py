"""What a user waits for before any work is done, as whole processes.

    python benchmarks/start_up.py

The first run of each starts with an empty cache of kernels. Later ones are the median of five.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, print_table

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


def seconds(arguments: list[str], folder: str) -> float:
    environment, start = os.environ | {"NUMBA_CACHE_DIR": folder}, time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    rows = []
    for name, arguments in COMMANDS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "text.txt").write_text("the cat sat on the mat\n" * 200)
            first, *later = (seconds(arguments, folder) for _ in range(6))
        rows.append((name, f"{first:.2f}", f"{statistics.median(later):.2f}"))
    print_table(["seconds", "first run", "later"], rows)
