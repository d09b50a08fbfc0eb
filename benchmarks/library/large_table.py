"""The peak memory of a bfloat16 table's whole life, and its step beside that of 1M classes.

    python -m benchmarks.library.large_table 100_000_000

It needs Linux, and room in the temporary folder for a checkpoint of about 160 bytes a class.
"""

import argparse
import functools
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fewmax
from benchmarks.common import describe_machine, print_table
from fewmax import samplers

DIM, BATCH, SAMPLES, SMALL, STEPS = 64, 2048, 1024, 1_000_000, 100
STAGES = ("start", "build", "train", "save", "build again", "load", "train on")
SAMPLERS: dict[str, Callable[[int], samplers.Sampler | None]] = {
    "default": lambda size: None,
    # A long tail. The second head gets other counts, so that loading derives the tables anew.
    "unigram": lambda size: samplers.Unigram(
        torch.rand(size).add_(1e-7).pow_(-1).floor_(), SAMPLES
    ),
    "online": lambda size: samplers.Online(size, SAMPLES),
}


def build(size: int, sampler: str) -> tuple[fewmax.Head, torch.optim.Optimizer]:
    options = {"sampler": SAMPLERS[sampler](size), "sparse": True, "dtype": torch.bfloat16}
    head = fewmax.Head(DIM, size, **options)
    return head, fewmax.optim.RowAdam(head.parameters(), 0.01)


def step(head: fewmax.Head, optimizer: torch.optim.Optimizer) -> float:
    """Seconds of CPU. Uniform targets are the worst case for the caches."""
    hidden = torch.randn(BATCH, DIM, dtype=torch.bfloat16, requires_grad=True)
    target, began = torch.randint(head.num_classes, (BATCH,)), time.process_time()
    head(hidden, target).backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.process_time() - began


def live(size: int, sampler: str, path: Path | None, stage: Any, results: Any) -> None:
    def enter(name: str) -> None:
        time.sleep(0.1)  # so that the stage before is seen
        stage.value = STAGES.index(name) if name else -1

    def train(name: str) -> None:
        enter(name)
        for _ in range(STEPS):
            step(head, optimizer)

    torch.manual_seed(0)
    step(*build(10_000, sampler))  # compiles the kernels
    enter("build")
    head, optimizer = build(size, sampler)
    train("train")
    if path is not None:
        enter("save")
        torch.save({"head": head.state_dict(), "optimizer": optimizer.state_dict()}, path)
        last_row = head.weight[-1].tolist()
        del head, optimizer
        enter("build again")
        head, optimizer = build(size, sampler)
        enter("load")
        saved = torch.load(path, mmap=True)
        head.load_state_dict(saved["head"])
        optimizer.load_state_dict(saved["optimizer"])
        del saved
        assert head.weight[-1].tolist() == last_row
        train("train on")
    enter("")
    steps = [functools.partial(step, *each) for each in (build(SMALL, sampler), (head, optimizer))]
    seconds = zip(*([each() for each in steps] for _ in range(STEPS)), strict=True)
    results[:] = [1e3 * statistics.median(each) for each in seconds]


def measure(size: int, sampler: str, saves: bool) -> list[str]:
    """Memory is what is not a mapped file, read every 20 ms."""
    context, peaks = multiprocessing.get_context("spawn"), [0.0] * len(STAGES)
    stage, results = context.Value("i", 0), context.Array("d", 2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (
            size,
            sampler,
            Path(folder, "checkpoint.pt") if saves else None,
            stage,
            results,
        )
        (process := context.Process(target=live, args=arguments)).start()
        while process.is_alive():
            now, status = stage.value, Path(f"/proc/{process.pid}/status").read_text()
            if now >= 0 and (found := re.search(r"RssAnon:\s*(\d+)", status)):
                peaks[now] = max(peaks[now], int(found[1]) * 1024 / 1e9)
            time.sleep(0.02)
    if process.exitcode:
        sys.exit(f"the run with the {sampler} sampler ended with status {process.exitcode}")
    figures = (*peaks, *results, results[1] / results[0])
    return [sampler, *(f"{each:.2f}" if each else "" for each in figures)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", type=int)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["unigram"])
    parser.add_argument("--train-only", action="store_true", help="do not save and load")
    given = parser.parse_args()
    print(f"{describe_machine()}\nV = {given.classes:,}, d = {DIM}; the peak in GB at each stage\n")
    print_table(
        ["sampler", *STAGES, "ms a step at V = 1M", "ms a step", "ratio"],
        (measure(given.classes, sampler, not given.train_only) for sampler in given.samplers),
    )
