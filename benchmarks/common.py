"""Timing and reporting that the benchmarks share."""

import argparse
import dataclasses
import importlib.metadata
import itertools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numba
import torch

ROOT = Path(__file__).resolve().parent.parent
# fewmax's kernels take huge pages and reuse their memory. These give torch and glibc the same.
NO_PAGE_FAULTS = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
}


def spare_peers_page_faults() -> None:
    """Start this program again with `NO_PAGE_FAULTS`, which are read only at start-up."""
    if NO_PAGE_FAULTS.keys() - os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, NO_PAGE_FAULTS | dict(os.environ))


def describe_machine(device: str = "cpu") -> str:
    if device != "cpu":
        return (
            f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, "
            f"Triton {importlib.metadata.version('triton')}; {describe_machine()}"
        )
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads; Python {platform.python_version()}, "
        f"torch {torch.__version__}, Numba {numba.__version__}"
    )


def median_seconds(
    tasks: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = 3, burst: int = 1
) -> dict[str, float]:
    """Time tasks in turns of `burst` calls, so that a drifting machine slows them all alike."""
    for task in tasks.values():
        for _ in range(warm_up):
            task()
    samples: dict[str, list[float]] = {name: [] for name in tasks}
    for _ in range(rounds):
        for name, task in tasks.items():
            for _ in range(burst):
                start = time.perf_counter()
                task()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def checkouts(other: Path | None) -> dict[str, Path]:
    """Another checkout of fewmax, if there is one, and then this one."""
    if other and not (other / "src/fewmax").is_dir():
        sys.exit(f"{other} has no src/fewmax")
    return ({str(other): other} if other else {}) | {"this": ROOT}


def ask_in_turns(
    module: str, trees: Mapping[str, Path], tasks: Iterable[str], rounds: int
) -> dict[tuple[str, str], list[Any]]:
    """By task and tree, the answers of `module --worker`: a line of JSON for each task's name."""
    answers: dict[tuple[str, str], list[Any]] = {(t, name): [] for t in tasks for name in trees}
    with ExitStack() as stack:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers: dict[str, Any] = {}
        for name, tree in trees.items():
            environment = os.environ | {"PYTHONPATH": str(tree.resolve() / "src")}
            worker = subprocess.Popen(
                [sys.executable, "-m", module, "--worker"], cwd=ROOT, env=environment, **pipes
            )
            workers[name] = stack.enter_context(worker)
        for _ in range(rounds):
            for (task, name), results in answers.items():
                print(task, file=workers[name].stdin, flush=True)
                if not (line := workers[name].stdout.readline()):
                    sys.exit(f"the step failed in {trees[name]}")
                results.append(json.loads(line))
    return answers


@dataclasses.dataclass
class Run:
    seconds: float
    mebibytes: float


def run(command: list[object]) -> Run:
    """Memory is the peak of what is not a mapped file, read twenty times a second."""
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log)
        status = Path(f"/proc/{process.pid}/status")
        while process.poll() is None:
            if status.exists() and (found := re.search(r"RssAnon:\s*(\d+)", status.read_text())):
                peak = max(peak, int(found[1]))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return Run(time.perf_counter() - began, peak / 1024)


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def run_parts(usage: str, functions: list[Callable[[], None]], device: str = "cpu") -> None:
    """Run the functions that the command line names, or all of them."""
    parts = {function.__name__.replace("_", "-"): function for function in functions}
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown part: {', '.join(unknown)}")
    if device != "cpu" and not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    torch.manual_seed(0)
    print(describe_machine(device), end="\n\n")
    for name in chosen:
        parts[name]()
