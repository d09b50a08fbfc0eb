"""CPU steps in this checkout and in another, which take turns.

    python -m benchmarks.library.against OTHER_CHECKOUT

Each runs in a process of its own. It needs about 14 GB of memory.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from benchmarks.common import ask_in_turns, checkouts, describe_machine, median_seconds, print_table
from benchmarks.library.cpu_step import PER_EXAMPLE, SHARED, TINY
from benchmarks.library.steps import fewmax_step, three_products

STEPS = {  # how each is made, and its calls in a turn
    "three products": (lambda: three_products(SHARED), 5),
    "shared": (lambda: fewmax_step(SHARED), 5),
    "per-example": (lambda: fewmax_step(PER_EXAMPLE), 3),
    "tiny": (lambda: fewmax_step(TINY), 100),
}


def answer() -> None:
    steps = {name: make() for name, (make, _) in STEPS.items()}
    for name in map(str.strip, sys.stdin):
        seconds = median_seconds({name: steps[name]}, 1, warm_up=1, burst=STEPS[name][1])
        time.sleep(0.02)  # idle threads spin for a while, which would slow the other process
        print(json.dumps(seconds[name]), flush=True)


def compare(other: Path) -> None:
    turns = ask_in_turns(__spec__.name, trees := checkouts(other), STEPS, rounds=25)
    for tree in trees:
        pairs = zip(turns["shared", tree], turns["three products", tree], strict=True)
        turns["shared, beyond its products", tree] = [step - floor for step, floor in pairs]
    rows = []
    for name in dict.fromkeys(name for name, _ in turns):
        theirs, ours = (1e3 * statistics.median(turns[name, tree]) for tree in trees)
        rows.append((name, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}"))
    print_table(["ms a step", *trees, "ratio"], rows)


if __name__ == "__main__":
    if sys.argv[1:] == ["--worker"]:
        sys.exit(answer())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another checkout of fewmax")
    other = parser.parse_args().other
    print(describe_machine(), end="\n\n")
    compare(other)
