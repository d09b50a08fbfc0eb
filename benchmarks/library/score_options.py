"""What the score options, soft targets and a bfloat16 table add to a loss and its gradients.

    python -m benchmarks.library.score_options

One CPU thread, by process time. The variants take turns, and each figure is a median.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import fewmax
from fewmax import samplers

BATCH, DIM, CLASSES, SAMPLES, ROUNDS = 2048, 128, 100_000, 1024, 15
VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "scale": {"scale": 0.5},
    "softcap": {"softcap": 30},
    "cosine": {"cosine": True, "scale": 20},
    "ArcFace": {"cosine": True, "scale": 20, "angular_margin": 0.5},
    "label smoothing": {"label_smoothing": 0.1},
    "bfloat16": {"dtype": torch.bfloat16},
    "32 targets": {"width": 32},
    "32 soft targets": {"width": 32, "is_soft": True},
}


def make_step(
    backend: str, width: int = 1, is_soft: bool = False, **options: Any
) -> Callable[[], float]:
    sampler = samplers.LogUniform(CLASSES, SAMPLES)
    head = fewmax.Head(DIM, CLASSES, sampler=sampler, sparse=True, backend=backend, **options)
    hidden, target = (
        torch.randn(BATCH, DIM, requires_grad=True),
        torch.randint(CLASSES, (BATCH, width)),
    )
    weights = torch.rand(BATCH, width).softmax(1) if is_soft else None

    def step() -> float:
        start = time.process_time()
        torch.autograd.grad(
            head(hidden, target, target_weights=weights), [hidden, *head.parameters()]
        )
        return time.process_time() - start

    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    steps = {
        (name, backend): make_step(backend, **options)
        for name, options in VARIANTS.items()
        for backend in ("numba", "torch")
    }
    rounds = [{key: step() for key, step in steps.items()} for _ in range(1 + ROUNDS)][1:]
    print("| variant | numba, ms | torch, ms |\n|---|---|---|")
    for name in VARIANTS:
        times = [
            statistics.median(each[name, how] for each in rounds) for how in ("numba", "torch")
        ]
        print(f"| {name} | {1000 * times[0]:.1f} | {1000 * times[1]:.1f} |")
