"""One training step of the output layer on a CPU: draw, forward, backward and Adam.

    python -m benchmarks.library.cpu_step [shared] [per-example] [exact] [evaluation] [small-head]

It needs about 17 GB of memory. `steps.py` has the peers.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional as F

from benchmarks.common import median_seconds, print_table, run_parts, spare_peers_page_faults
from benchmarks.library.steps import (
    FULL_SOFTMAXES,
    Task,
    adaptive_softmax_step,
    fewmax_step,
    full_softmax_step,
    hand_written_step,
    three_products,
)
from fewmax import Head, losses

SHARED = Task(batch=2048, dim=256, classes=1_000_000, samples=1024)
PER_EXAMPLE = replace(SHARED, samples=64, per_example=True)
TINY = Task(batch=16, dim=16, classes=1000, samples=16)


def report(title: str, seconds: dict[str, float]) -> None:
    unit_name, unit = next(iter(seconds.items()))
    rows = [(name, f"{1e3 * time:,.1f}", f"{time / unit:,.2f}") for name, time in seconds.items()]
    print_table([title, "ms a step", f"× {unit_name}"], rows)


def shared() -> None:
    steps = {
        "three matrix products": three_products(SHARED),
        "fewmax, sampled softmax": fewmax_step(SHARED),
        "fewmax, NCE": fewmax_step(SHARED, losses.NCE()),
        "fewmax, sampled softmax, V = 100k": fewmax_step(replace(SHARED, classes=100_000)),
        "hand-written sampled softmax, SparseAdam": hand_written_step(SHARED),
        "the same, compiled": hand_written_step(SHARED, compiled=True),
    }
    report("V = 1M, k = 1,024, shared", median_seconds(steps, rounds=15, burst=7))


def per_example() -> None:
    steps = {
        "fewmax": fewmax_step(PER_EXAMPLE),
        "hand-written gather and `bmm`, SparseAdam": hand_written_step(PER_EXAMPLE),
        "the same, compiled": hand_written_step(PER_EXAMPLE, compiled=True),
    }
    report("V = 1M, k = 64 for each example", median_seconds(steps, rounds=8, burst=3))


def exact() -> None:
    """One at a time, since each takes gigabytes. Plain `cross_entropy` would not fit."""
    seconds = median_seconds({"fewmax": fewmax_step(SHARED)}, rounds=1, burst=30)
    peers = {"adaptive softmax, fused Adam": adaptive_softmax_step} | FULL_SOFTMAXES
    for name in [name for name in peers if peers[name] is not full_softmax_step]:
        seconds |= median_seconds({name: peers[name](SHARED)}, rounds=1, warm_up=1)
    report("V = 1M, against exact losses", seconds)


def small_head() -> None:
    """The full softmaxes at the sizes of the small language model that `lm compare` is run on."""
    task = Task(batch=64 * 35, dim=64, classes=33_278, samples=1024)
    steps = {name: make(task) for name, make in FULL_SOFTMAXES.items()}
    report(str(task), median_seconds(steps, rounds=7, warm_up=1))


@torch.no_grad()
def evaluation() -> None:
    size, hidden = 100_000, torch.randn(SHARED.batch, SHARED.dim)
    head, target = Head(SHARED.dim, size), torch.randint(size, (SHARED.batch,))
    scores, parts = torch.empty(SHARED.batch, 2000), head.weight.detach().split(2000)
    tasks = {
        "its matrix product": lambda: [torch.mm(hidden, part.T, out=scores) for part in parts],
        "`nll`": partial(head.nll, hidden, target),
        "`F.cross_entropy`, 256 examples at a time": lambda: [
            F.cross_entropy(F.linear(rows, head.weight, head.bias), classes)
            for rows, classes in zip(hidden.split(256), target.split(256), strict=True)
        ],
    }
    report("exact evaluation at V = 100k", median_seconds(tasks, rounds=5, warm_up=1))


if __name__ == "__main__":
    spare_peers_page_faults()
    run_parts(__doc__, [shared, per_example, exact, evaluation, small_head])
