"""What exclusions, retiring and loading cost a default head, with d = 64 and a batch of 256.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.slow_calls
"""

import functools
import itertools

import torch
from torch import Tensor

import fewmax
from benchmarks.common import describe_machine, print_table, spare_peers_page_faults
from benchmarks.library.serving import least_milliseconds

DIM, BATCH, PADDING = 64, 256, -100


def as_csr(lists: Tensor, size: int) -> Tensor:
    is_item = lists != PADDING
    pairs = torch.stack([is_item.nonzero()[:, 0], lists[is_item]])
    ones, shape = torch.ones(pairs.shape[1]), (len(lists), size)
    return torch.sparse_coo_tensor(pairs, ones, shape, check_invariants=True).to_sparse_csr()


def ratios(size: int) -> dict[str, str]:
    hidden, target = torch.randn(BATCH, DIM, requires_grad=True), torch.randint(size, (BATCH,))
    even, uneven = torch.randint(size, (BATCH, 200)), torch.full((BATCH, 5000), PADDING)
    uneven[:, :200], uneven[0] = even, torch.randperm(size)[:5000]
    head = fewmax.Head(DIM, size, sparse=True)
    full = fewmax.Head(DIM, size, loss=fewmax.losses.Softmax())
    optimizer, linear = fewmax.optim.AdamW(head.parameters()), torch.nn.Linear(DIM, size)

    def step(exclude: Tensor | None) -> None:
        optimizer.zero_grad()
        head(hidden, target, exclude=exclude).backward()
        optimizer.step()

    def full_softmax(exclude: Tensor | None) -> None:
        full.zero_grad()
        full(hidden, target, exclude=exclude).backward()

    exclusions = {
        "a step": None,
        "with 200 excluded, padded": even,
        "with 200 excluded, CSR": as_csr(even, size),
        "with 5,000 for one user, padded": uneven,
        "with 5,000 for one user, CSR": as_csr(uneven, size),
    }
    steps = {name: functools.partial(step, lists) for name, lists in exclusions.items()}
    softmax = {
        "the full softmax": functools.partial(full_softmax, None),
        "the full softmax with 200 excluded": functools.partial(full_softmax, even),
    }
    loading = {
        "nn.Linear's load_state_dict": functools.partial(
            linear.load_state_dict, torch.nn.Linear(DIM, size).state_dict()
        ),
        "load_state_dict": functools.partial(
            fewmax.Head(DIM, size).load_state_dict, fewmax.Head(DIM, size).state_dict()
        ),
    }
    classes = itertools.count()
    retiring = {"retire_ of one class": lambda: head.retire_([next(classes)])}
    cells = {}
    for tasks, rounds in ((steps, 20), (softmax, 3), (loading, 5), (retiring, 5)):
        times = least_milliseconds(tasks, rounds)
        first = next(iter(times.values()))
        cells |= {name: f"{ms:.1f} ms, {ms / first:.2f}×" for name, ms in times.items()}
    return cells


def main() -> None:
    spare_peers_page_faults()
    print(describe_machine(), end="\n\n")
    torch.manual_seed(0)
    columns = {f"V = {size:,}": ratios(size) for size in (50_000, 400_000)}
    names = next(iter(columns.values()))
    print_table(["", *columns], ([name, *(c[name] for c in columns.values())] for name in names))


if __name__ == "__main__":
    main()
