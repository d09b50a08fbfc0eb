"""What the published tables share: their files, their schedule, and a report over seeds."""

import argparse
import lzma
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from benchmarks.common import describe_machine

Figures = dict[str, float]


def new_parser(usage: str, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="leave the test data alone")
    return parser


def read_split(folder: Path, name: str) -> list[list[str]]:
    """The fields of each line of NAME.txt, or of NAME.txt.xz."""
    path = folder / f"{name}.txt"
    data = path.read_bytes() if path.exists() else lzma.decompress(Path(f"{path}.xz").read_bytes())
    return [line.split() for line in data.decode().splitlines() if line.strip()]


def set_rate(optimizer: torch.optim.Optimizer, progress: float) -> None:
    """The rate is constant for half of the run, and then falls to 0."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * min(1, 2 * (1 - progress))


def show(name: str, figures: Figures) -> None:
    print(
        f"{name}: {', '.join(f'{key} {value:.4g}' for key, value in figures.items())}", flush=True
    )


def report(run: Callable[[], Figures], seeds: Iterable[int]) -> None:
    print(describe_machine(), flush=True)
    results = []
    for seed in seeds:
        torch.manual_seed(seed)
        results.append(run())
        show(f"seed {seed}", results[-1])
    show("mean", {key: statistics.mean(each[key] for each in results) for key in results[0]})
