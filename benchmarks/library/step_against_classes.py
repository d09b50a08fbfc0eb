"""Draw a step's time against V, for fewmax and its peers.

    python -m benchmarks.library.step_against_classes PICTURE [--device cuda]

Each point is the best of two sweeps over V, since a machine's speed drifts in the course of one.
A peer stops where a step would take five seconds or does not fit. It needs about 12 GB of memory.
"""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.common import describe_machine, median_seconds, print_table, spare_peers_page_faults
from benchmarks.gpu.step import SHARED as GPU_TASK
from benchmarks.gpu.step import seconds_a_call
from benchmarks.library.cpu_step import SHARED as CPU_TASK
from benchmarks.library.steps import FULL_SOFTMAXES, Step, Task, fewmax_step, hand_written_step

CLASSES = [1024, 2048, 4096, 8192, 16_384, 32_768, 100_000, 300_000, 1_000_000]
SWEEPS, LONGEST_SECONDS = 2, 5
PEERS = {
    **FULL_SOFTMAXES,
    "hand-written sampled softmax, dense Adam": partial(hand_written_step, sparse=False),
    "hand-written sampled softmax, SparseAdam": hand_written_step,
    "fewmax": fewmax_step,
}
COLOURS = ["#555555", "#e69f00", "#009e73", "#0072b2"]
Curves = dict[str, dict[int, float]]


def time_steps(task: Task, names: list[str]) -> dict[str, float]:
    if task.device == "cpu":
        steps: dict[str, Step] = {name: PEERS[name](task) for name in names}
        return median_seconds(steps, rounds=6 if task.classes < 10_000 else 2, warm_up=2)
    seconds = {}
    for name in names:
        try:
            seconds[name] = seconds_a_call(PEERS[name](task))
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
    return seconds


def sweep(task: Task, curves: Curves) -> None:
    names, sizes = list(PEERS), CLASSES if task.device == "cpu" else [*CLASSES, 3_000_000]
    for classes, following in zip(sizes, [*sizes[1:], 0], strict=True):
        seconds = time_steps(replace(task, classes=classes), names)
        for name, time in seconds.items():
            curves[name][classes] = min(1e3 * time, curves[name].get(classes, math.inf))
        names = [name for name in seconds if seconds[name] * following / classes < LONGEST_SECONDS]


def draw(curves: Curves, task: Task, picture: Path) -> None:
    exact = [curves[name] for name in FULL_SOFTMAXES]
    sizes = sorted({size for curve in exact for size in curve})
    fastest = {size: min(curve.get(size, math.inf) for curve in exact) for size in sizes}
    sampled = {name: curve for name, curve in curves.items() if name not in FULL_SOFTMAXES}
    curves = {"the fastest full softmax": fastest} | sampled
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=True):
        width = 2.5 if name == "fewmax" else 1.3
        axes.loglog(curve.keys(), curve.values(), ".-", label=name, color=colour, linewidth=width)
    where = f"{torch.get_num_threads()} CPU cores"
    where = where if task.device == "cpu" else torch.cuda.get_device_name()
    shape = f"N = {task.batch:,}, d = {task.dim}, k = {task.samples:,}"
    axes.set(xlabel="classes, V", ylabel="ms a step", title=f"{shape}, on {where}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    figure.savefig(picture, dpi=130, metadata={"Software": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="a PNG file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    spare_peers_page_faults()
    task = CPU_TASK if arguments.device == "cpu" else GPU_TASK
    torch.manual_seed(0)
    print(describe_machine(task.device), end="\n\n")
    curves: Curves = {name: {} for name in PEERS}
    for _ in range(SWEEPS):
        sweep(task, curves)
    rows = [
        [
            f"{size:,}",
            *(f"{curve[size]:,.2f}" if size in curve else "" for curve in curves.values()),
        ]
        for size in curves["fewmax"]
    ]
    print_table(["V", *curves], rows)
    draw(curves, task, arguments.picture)
