"""One training step of the output layer on a GPU, beside its peers, and where its time goes.

    python -m benchmarks.gpu.step [default] [scaling] [per-example] [shared] [profile] [exact]

The sizes are for a card of 80 GB: a contender that does not fit is reported as such. `steps.py` has
the contenders. cut-cross-entropy takes part if it is installed.
"""

import gc
import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fewmax
from benchmarks.common import median_seconds, print_table, run_parts
from benchmarks.library.steps import (
    Step,
    Task,
    adaptive_softmax_step,
    default_head_step,
    exact_step,
    fewmax_step,
    full_softmax_step,
    hand_written_step,
    three_products,
)
from fewmax import losses

SHARED = Task(8192, 512, 1_000_000, 8192, bias=False, device="cuda")
PER_EXAMPLE = Task(25_600, 128, 1_000_000, 256, per_example=True, bias=False, device="cuda")
SECONDS_IN_A_BURST, GIB = 0.05, 2**30
Run = Callable[[], object]


def seconds_a_call(run: Run) -> float:
    """The median over bursts, each synchronised. So the host's time counts where it lags."""

    def burst(calls: int) -> None:
        for _ in range(calls):
            run()
        torch.cuda.synchronize()

    first = median_seconds({"call": partial(burst, 1)}, rounds=1)["call"]
    calls = max(1, round(SECONDS_IN_A_BURST / first))
    return median_seconds({"burst": partial(burst, calls)}, rounds=9, warm_up=1)["burst"] / calls


def in_a_graph(step: Step) -> Run:
    target, graph, side = next(step.targets).clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(target)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step(target)

    def replay() -> None:
        target.copy_(next(step.targets))
        graph.replay()

    return replay


def without_updates(step: Step) -> Step:
    step.updates = False
    return step


def cut_cross_entropy_step(task: Task) -> Step:
    from cut_cross_entropy import linear_cross_entropy

    def loss(layer: nn.Linear, hidden: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(hidden.bfloat16(), layer.weight.bfloat16(), target)

    return exact_step(task, loss)


def measure(build: Callable[[], Run]) -> tuple[float, str]:
    """Seconds a step, and the peak GiB beyond weights and optimizer state. They take turns."""
    gc.collect()
    torch.cuda.empty_cache()
    run = build()
    seconds = seconds_a_call(run)
    if not isinstance(run, Step):
        return seconds, ""
    torch.cuda.reset_peak_memory_stats()
    run()
    return seconds, f"{(torch.cuda.max_memory_allocated() - run.model_bytes()) / GIB:.2f}"


def report(title: object, contenders: dict[str, Callable[[], Run]]) -> None:
    """The first contender is the unit. Each row is printed as soon as it is measured."""

    def rows() -> Iterator[tuple[str, ...]]:
        unit = None
        for name, build in contenders.items():
            try:
                seconds, memory = measure(build)
            except torch.OutOfMemoryError:
                yield name, "out of memory", "", ""
            else:
                unit = unit or seconds
                yield name, f"{1e3 * seconds:,.3f}", f"{seconds / unit:,.2f}", memory

    print_table([str(title), "ms a step", "× the first", "extra GiB"], rows())


def default() -> None:
    """The head with no sampler, which screens every class."""
    sizes = [(1024, 64, 1_000_000), (8192, 512, 1_000_000), (8192, 2048, 131_072)]
    for task in (Task(*size, samples=32, per_example=True, device="cuda") for size in sizes):
        sparse = partial(default_head_step, task)
        contenders = {
            "fewmax": sparse,
            "fewmax, dense gradients": partial(default_head_step, task, sparse=False),
            "full softmax": partial(full_softmax_step, task),
            "fewmax, CUDA graph": lambda build=sparse: in_a_graph(build()),
        }
        report(task, contenders)


def scaling() -> None:
    small = replace(SHARED, dim=256)
    large = replace(small, classes=10 * small.classes)
    contenders = {f"V = {task.classes:,}": partial(fewmax_step, task) for task in (small, large)}
    report("fewmax, d = 256", contenders)


def per_example() -> None:
    contenders = {
        "fewmax": partial(fewmax_step, PER_EXAMPLE),
        "gather and `bmm`, SparseAdam": partial(hand_written_step, PER_EXAMPLE),
        "the same, compiled": partial(hand_written_step, PER_EXAMPLE, compiled=True),
    }
    report(PER_EXAMPLE, contenders)
    bare = {
        name: lambda build=build: without_updates(build()) for name, build in contenders.items()
    }
    report("without the optimizer", bare)


def shared() -> None:
    contenders = {"three matrix products": partial(three_products, SHARED)}
    for name, build in {
        "fewmax": partial(fewmax_step, SHARED),
        "fewmax, with a bias": partial(fewmax_step, replace(SHARED, bias=True)),
        "fewmax, NCE": partial(fewmax_step, SHARED, losses.NCE()),
    }.items():
        contenders |= {name: build, f"{name}, CUDA graph": lambda build=build: in_a_graph(build())}
    for optimizer, sparse in [("SparseAdam", True), ("dense fused Adam", False)]:
        name = f"hand-written sampled softmax, {optimizer}"
        contenders[name] = partial(hand_written_step, SHARED, sparse)
        contenders[f"{name}, compiled"] = partial(hand_written_step, SHARED, sparse, compiled=True)
    contenders["adaptive softmax"] = partial(adaptive_softmax_step, SHARED)
    contenders["full softmax"] = partial(full_softmax_step, SHARED)
    if importlib.util.find_spec("cut_cross_entropy"):
        contenders["cut-cross-entropy"] = partial(cut_cross_entropy_step, SHARED)
    else:
        print("cut-cross-entropy is not installed, and is left out.\n")
    report(SHARED, contenders)


def profile() -> None:
    """The device's time in each kernel, and the host's time to launch them all."""
    steps = 10
    screened = (replace(SHARED, samples=32, per_example=True), default_head_step)
    for task, build in ((SHARED, fewmax_step), (PER_EXAMPLE, fewmax_step), screened):
        step = build(task)
        seconds_a_call(step)
        start = time.perf_counter()
        for _ in range(steps):
            step()
        host = time.perf_counter() - start
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            for _ in range(steps):
                step()
            torch.cuda.synchronize()
        kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
        rows = [
            (kernel.key[:60], f"{kernel.count / steps:g}", f"{micros / steps:.1f}")
            for kernel in kernels
            if (micros := kernel.self_device_time_total)
        ]
        rows.append(("the host", "", f"{1e6 * host / steps:.1f}"))
        print_table([str(task), "launches", "µs a step"], rows)


@torch.no_grad()
def exact() -> None:
    head = fewmax.Head(SHARED.dim, SHARED.classes, device=SHARED.device)
    hidden = torch.randn(SHARED.batch, SHARED.dim, device=SHARED.device)
    target = torch.randint(SHARED.classes, (SHARED.batch,), device=SHARED.device)

    def in_chunks(finish: Callable[[Tensor, Tensor], object]) -> None:
        for vectors, classes in zip(hidden.split(512), target.split(512), strict=True):
            finish(F.linear(vectors, head.weight, head.bias), classes)

    rows = []
    for name, run in {
        "`nll`": partial(head.nll, hidden, target),
        "`cross_entropy`, 512 examples at a time": partial(in_chunks, F.cross_entropy),
        "`topk`, k = 10": partial(head.topk, hidden, 10),
        "`log_softmax` and `topk`, likewise": partial(
            in_chunks, lambda logits, _: logits.log_softmax(1).topk(10)
        ),
    }.items():
        torch.cuda.reset_peak_memory_stats()
        before, seconds = torch.cuda.memory_allocated(), seconds_a_call(run)
        memory = (torch.cuda.max_memory_allocated() - before) / GIB
        rows.append((name, f"{1e3 * seconds:,.1f}", f"{memory:.2f}"))
    print_table(["exact, in float32", "ms", "extra GiB"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("error", "fewmax takes its slower")  # the kernels are what is timed
    # Memory is measured first: each stream that a graph is captured on keeps a cuBLAS workspace.
    run_parts(__doc__, [default, scaling, per_example, shared, profile, exact], device="cuda")
