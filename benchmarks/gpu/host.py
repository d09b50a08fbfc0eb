"""The host's share of a GPU step, with launches stubbed. It needs no GPU, and times none.

    python -m benchmarks.gpu.host [--against OTHER_CHECKOUT] [--rounds 20]

A step is a shared draw, sampled softmax under autocast, the backward pass and sparse AdamW. Tiny
CPU tensors pose as a GPU's, so a torch operation costs little more than its dispatch. Kernels are
built for sm_90 and take Triton's real Python path, up to its launcher. That and cuBLAS's products
do nothing. On a GPU, their calls and the driver's come on top.

Each checkout runs in a process of its own. They take turns, so a drifting machine slows both.
A time is the median, over the turns, of each turn's fastest step.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import ask_in_turns, checkouts, describe_machine, print_table

SIZE, CLASSES = 16, 64  # N = d = k = SIZE; the host's work does not depend on them
STEPS = {  # has a bias, clips
    "shared draw, no bias": (False, False),
    "with a bias": (True, False),
    "with a bias and clipping": (True, True),
}
STEPS_IN_A_TURN = 30

counts: Counter[str] = Counter()


class CountOperations(TorchDispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        counts["operations"] += 1
        return function(*args, **(kwargs or {}))


def pose_as_gpu() -> None:
    """For the rest of this process."""
    import triton
    from triton.backends.compiler import GPUTarget

    def launch(*arguments: object) -> None:
        counts["launches"] += 1

    def product(*factors: object, out: torch.Tensor, **options: object) -> torch.Tensor:
        counts["operations"] += 1
        return out

    utilities = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
        load_binary=lambda *arguments: (0, 0, 0, 0, 1024),  # the last is the most threads
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda source, metadata: launch,
        utils=utilities,
    )
    triton.runtime.driver.set_active(driver)
    torch.Tensor.is_cuda, torch.Tensor.is_cpu, torch.mm = True, False, product
    torch.cuda.current_device = lambda: -1  # what `get_device` gives on a CPU
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    # The one private name of fewmax: kernels that never run would fail their first-use check.
    name = "self_check" if importlib.util.find_spec("fewmax._kernels.gpu.self_check") else "trial"
    mock.patch(f"fewmax._kernels.gpu.{name}.find_fault", return_value="").start()


def make_step(bias: bool, clips: bool) -> Callable[[], None]:
    import fewmax

    sampler = fewmax.samplers.Unigram(torch.arange(1.0, CLASSES + 1), SIZE)
    head = fewmax.Head(SIZE, CLASSES, sampler=sampler, bias=bias, sparse=True)
    optimizer = fewmax.optim.AdamW(head.parameters())
    hidden, target = torch.randn(SIZE, SIZE, requires_grad=True), torch.randint(CLASSES, (SIZE,))

    def step() -> None:
        head(hidden, target).backward()
        if clips:
            fewmax.optim.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        hidden.grad = None

    return step


def answer() -> None:
    """Answers each step's name on standard input with a line of its counts and times."""
    os.environ.pop("TRITON_INTERPRET", None)
    warnings.filterwarnings("error", "fewmax takes its slower")  # the kernels' path is timed
    torch.set_num_threads(1)
    torch.manual_seed(0)
    steps = {name: make_step(*options) for name, options in STEPS.items()}
    pose_as_gpu()
    for line in sys.stdin:
        step, seconds = steps[line.strip()], []
        for _ in range(STEPS_IN_A_TURN):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        counts.clear()
        with CountOperations():
            step()
        if not counts["launches"]:
            sys.exit("no kernel was launched")
        print(json.dumps({"seconds": min(seconds), **counts}), flush=True)


def compare(trees: dict[str, Path], rounds: int) -> None:
    turns = ask_in_turns(__spec__.name, trees, STEPS, rounds)
    rows = []
    for (step, name), results in turns.items():
        pairs = zip(results, turns[step, next(iter(trees))], strict=True)
        ratio = statistics.median(own["seconds"] / first["seconds"] for own, first in pairs)
        micros = 1e6 * statistics.median(each["seconds"] for each in results)
        sizes = (results[-1]["launches"], results[-1]["operations"])
        rows.append((step, name, *sizes, f"{micros:,.0f}", f"{ratio:.2f}"))
    titles = ["Triton launches", "other torch operations", "host µs", "× the first"]
    print_table(["step, with launches stubbed", "checkout", *titles], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of fewmax")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        answer()
        sys.exit()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    torch.set_num_threads(1)
    print(f"No GPU. {describe_machine()}, Triton {importlib.metadata.version('triton')}\n")
    compare(checkouts(arguments.against), arguments.rounds)
