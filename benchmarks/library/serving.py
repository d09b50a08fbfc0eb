"""Exact ranking against plain PyTorch. Times are of the CPU, so use one thread.

OMP_NUM_THREADS=1 python -m benchmarks.library.serving [topk] [filters] [histories] [one-query]
    [onnx]
"""

import functools
import tempfile
import time
import timeit
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

import fewmax
from benchmarks.common import print_table, run_parts, spare_peers_page_faults

V, D = 1_000_000, 64


def least_milliseconds(tasks: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Tasks take turns, so that a drifting machine slows them all alike."""
    times = dict.fromkeys(tasks, float("inf"))
    for _ in range(rounds):
        for name, task in tasks.items():
            start = time.process_time()
            task()
            times[name] = min(times[name], 1000 * (time.process_time() - start))
    return times


def random_head(dtype: torch.dtype = torch.float32, size: int = V) -> fewmax.Head:
    head = fewmax.Head(D, size, loss=fewmax.losses.Softmax(), dtype=dtype).requires_grad_(False)
    head.bias.normal_()
    head.topk(torch.zeros(D), 1)  # loads the kernels
    return head


def topk() -> None:
    """The peer writes its product into memory that is ready, and normalises nothing."""
    rows = []
    for dtype, count in [(torch.float32, 1), (torch.float32, 16), (torch.float32, 1024)] + [
        (torch.bfloat16, count) for count in (1, 16)
    ]:
        head, hidden = random_head(dtype), torch.randn(count, D, dtype=dtype)
        scores = torch.zeros(min(count, 128), V, dtype=dtype)
        for k in (10, 1000):

            def plain(head: fewmax.Head = head, hidden: Tensor = hidden, k: int = k) -> None:
                for part in hidden.split(128):
                    torch.addmm(head.bias, part, head.weight.T, out=scores).topk(k)  # noqa: B023

            tasks = {"plain": plain, "own": lambda: head.topk(hidden, k)}  # noqa: B023
            times = least_milliseconds(tasks, 1 if count > 16 else 7)
            figures = (f"{times[name]:,.1f}" for name in tasks)
            rows.append([dtype, count, k, *figures, f"{times['plain'] / times['own']:.2f}×"])
    print_table(["table", "queries", "k", "product and topk, ms", "head.topk, ms", "speed"], rows)


def filters() -> None:
    head, hidden = random_head(), torch.randn(16, D)
    target, histories = torch.randint(V, (16,)), torch.randint(V, (16, 1000))
    blocked, chance = torch.randperm(V)[None, :100_000], torch.rand(V)
    half, few = chance < 0.5, chance < 0.01
    tasks = {
        "topk": lambda: head.topk(hidden, 10),
        "topk, 1,000 excluded for each query": lambda: head.topk(hidden, 10, exclude=histories),
        "topk, 100,000 excluded for all": lambda: head.topk(hidden, 10, exclude=blocked),
        "topk, half allowed": lambda: head.topk(hidden, 10, allowed=half),
        "topk, 1% allowed": lambda: head.topk(hidden, 10, allowed=few),
        "rank": lambda: head.rank(hidden, target),
        "nll": lambda: head.nll(hidden, target),
    }
    times = least_milliseconds(tasks, 5)
    print_table(["16 queries", "ms"], [[name, f"{ms:.0f}"] for name, ms in times.items()])


def histories() -> None:
    """A batch of 256, whose time should not depend on its longest list."""
    rows = []
    for size in (10_000, 400_000):
        head, hidden = random_head(size=size), torch.randn(256, D)
        padded = torch.full((256, 5000), -100)
        padded[:, :50], padded[0] = torch.randint(size, (256, 50)), torch.randperm(size)[:5000]
        seen = torch.zeros(256, size, dtype=torch.bool)
        seen[(padded >= 0).nonzero()[:, 0], padded[padded >= 0]] = True
        targets, topk = torch.randint(size, (256, 50)), functools.partial(head.topk, hidden, 10)
        tasks = {
            "topk": topk,
            "50 excluded, and 5,000 for one: CSR": functools.partial(
                topk, exclude=seen.to_sparse_csr()
            ),
            "the same, padded": functools.partial(topk, exclude=padded),
            "rank": functools.partial(head.rank, hidden, targets[:, 0]),
            "rank, 50 targets": functools.partial(head.rank, hidden, targets),
        }
        rows.append([f"{size:,}", *(f"{ms:.1f}" for ms in least_milliseconds(tasks, 7).values())])
    print_table(["V", *tasks], rows)


def one_query() -> None:
    """Microseconds, for a table so small that a call's checks count."""
    head, hidden, target = random_head(size=10_000), torch.randn(1, D), torch.tensor([7])
    (weight, bias), seen = head.export(), torch.randint(10_000, (1, 50))
    calls = {
        "topk": lambda: head.topk(hidden, 10),
        "topk, 50 excluded": lambda: head.topk(hidden, 10, exclude=seen),
        "plain topk": lambda: torch.addmm(bias, hidden, weight.T).log_softmax(1).topk(10),
        "score": lambda: head.score(hidden, target),
        "plain score": lambda: (hidden * weight[target]).sum(1) + bias[target],
    }
    tasks = {
        name: functools.partial(timeit.timeit, call, number=1000) for name, call in calls.items()
    }
    print_table(list(tasks), [[f"{us:.1f}" for us in least_milliseconds(tasks, 5).values()]])


class Served(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = random_head()

    def forward(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        return *self.head.topk(hidden, 10), self.head.score(hidden, target)


def onnx() -> None:
    """Exported for four queries, and run for other numbers of them."""
    import onnxruntime

    def batch(count: int) -> tuple[Tensor, Tensor]:
        return torch.randn(count, D), torch.randint(V, (count,))

    model, options, rows = Served().eval(), onnxruntime.SessionOptions(), []
    options.intra_op_num_threads, shapes = torch.get_num_threads(), [{0: "batch"}] * 2
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, batch(4), path := f"{folder}/head.onnx", dynamic_shapes=shapes)
        session = onnxruntime.InferenceSession(path, options)
    for hidden, target in map(batch, (1, 16, 100)):
        given = {"hidden": hidden.numpy(), "target": target.numpy()}
        tasks = {
            "onnx": functools.partial(session.run, None, given),
            "eager": functools.partial(model, hidden, target),
        }
        pairs = zip(*(task() for task in tasks.values()), strict=True)
        best, ids, scores = (
            (torch.from_numpy(ours) - theirs).abs().max() for ours, theirs in pairs
        )
        times = (f"{ms:.0f}" for ms in least_milliseconds(tasks, 2).values())
        rows.append([len(hidden), bool(ids == 0), f"{max(best, scores):.0e}", *times])
    print_table(["queries", "the same ids", "largest difference", "ONNX, ms", "eager, ms"], rows)


if __name__ == "__main__":
    spare_peers_page_faults()
    run_parts(__doc__, [topk, filters, histories, one_query, onnx])
