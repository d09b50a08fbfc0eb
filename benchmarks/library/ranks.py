"""Bytes, time and memory of a step on several ranks, beside dense DDP and one process.

    torchrun --standalone --nproc-per-node 4 -m benchmarks.library.ranks [PART...]

It needs Linux, and counts what crosses the loopback interface, which must otherwise be quiet.
"""

import contextlib
import gc
import io
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fewmax
from benchmarks.common import median_seconds, print_table, run_parts
from fewmax.distributed import DataParallel, ShardedHead

EXAMPLES, SAMPLES, DIM, STEPS = 512, 1024, 64, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DENSE, REPLICAS, SHARDS, ALONE = "dense DDP", "DataParallel", "ShardedHead", "one process"


def zipf(num_classes: int) -> fewmax.samplers.Sampler:
    return fewmax.samplers.Unigram(1 / torch.arange(1, num_classes + 1), SAMPLES)


def build(kind: str, sampler: fewmax.samplers.Sampler, updates: bool = True) -> Callable[[], int]:
    """A step of sampled softmax with Adam. It returns the distinct rows that this rank touched."""
    size, options = sampler.num_classes, {"sampler": sampler, "sparse": kind != DENSE}
    model = head = (ShardedHead if kind == SHARDS else fewmax.Head)(DIM, size, **options).to(DEVICE)
    optimizer = fewmax.optim.AdamW(head.parameters())
    if kind == DENSE:  # at its best: no buffers travel, no gradient is copied, and Adam is fused
        head._ddp_params_and_buffers_to_ignore = set(dict(head.named_buffers()))
        model = DistributedDataParallel(head, gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    elif kind == REPLICAS:
        model = DataParallel(head)
    generator = torch.Generator(DEVICE).manual_seed(dist.get_rank())

    def step() -> int:
        hidden = torch.randn(EXAMPLES, DIM, device=DEVICE, requires_grad=True)
        shares = torch.rand(EXAMPLES, device=DEVICE, generator=generator, dtype=torch.float64)
        target = (size**shares).long() - 1
        candidates = sampler(target)
        model(hidden, target, candidates=candidates).backward()
        if updates:
            optimizer.step()
        optimizer.zero_grad()
        return len(torch.cat([target, candidates.ids]).unique())

    return step


def loopback_bytes() -> int:
    dist.barrier()
    count = int(re.search(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[1])
    dist.barrier()
    return count


def traffic() -> None:
    rows = []
    for size in (100_000, 1_000_000, 10_000_000):
        sampler = zipf(size)
        for kind in [REPLICAS, SHARDS] + [DENSE] * (size == 1_000_000):
            step = build(kind, sampler, updates=False)  # an optimizer sends nothing
            step(), step()
            before = loopback_bytes()
            touched = sum(step() for _ in range(STEPS)) / STEPS
            sent = (loopback_bytes() - before) / STEPS / dist.get_world_size()
            figures = (size, touched, sent / 1000, sent / touched)
            rows.append((kind, *(f"{each:,.0f}" for each in figures)))
            del step
            gc.collect()
    print_table(["", "V", "distinct rows", "kB a rank sends", "bytes a row"], rows)


def time() -> None:
    sampler = zipf(1_000_000)
    steps = {kind: build(kind, sampler) for kind in (DENSE, REPLICAS, SHARDS)}
    seconds = median_seconds(steps, rounds=4, burst=5)
    rows = [(name, f"{1000 * s:,.1f}", f"{seconds[DENSE] / s:.1f}") for name, s in seconds.items()]
    print_table(["V = 1M", "ms a step", "speed-up"], rows)


def in_use() -> int:
    gc.collect()
    if DEVICE == "cuda":
        return torch.cuda.memory_allocated()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory() -> None:
    build(SHARDS, zipf(10_000))()  # loads the kernels
    sampler, used = zipf(4_000_000).to(DEVICE), {}
    for kind in (SHARDS, ALONE):
        before = in_use()
        if kind == SHARDS or dist.get_rank() == 0:
            step = build(kind, sampler)
            step(), step()
        dist.all_reduce(most := torch.tensor(in_use() - before, device=DEVICE), dist.ReduceOp.MAX)
        used[kind], step = int(most), None
    share = dist.get_world_size() / used[ALONE]
    rows = [(kind, f"{each / 2**20:,.0f}", f"{each * share:.2f}") for kind, each in used.items()]
    print_table(["table and Adam, V = 4M", "MiB on the fullest rank", "× ranks ÷ one's"], rows)
    held = [*sampler.buffers(), *vars(sampler).values()]  # its alias tables are no buffers
    tables = sum(each.nbytes for each in held if isinstance(each, torch.Tensor))
    print(f"Every rank also has the sampler's tables: {tables / 2**20:,.0f} MiB.")


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    with contextlib.redirect_stdout(io.StringIO()) if dist.get_rank() else contextlib.nullcontext():
        run_parts(__doc__, [traffic, time, memory], DEVICE)
    dist.destroy_process_group()
