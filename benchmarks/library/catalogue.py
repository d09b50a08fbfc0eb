"""What growth, bfloat16 rows and `RowAdam` cost in quality.

    python -m benchmarks.library.catalogue related.txt.xz adamw adamw-grown rowadam

A run names the tables' optimizer, and then any of "bfloat16" and "grown".
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import fewmax
from benchmarks import related
from benchmarks.common import describe_machine, print_table
from benchmarks.related import BATCH, EPOCHS, RATE
from fewmax import optim, samplers

SAMPLES, NEW_SHARE = 1024, 1 / 11


class Optimizers(list[torch.optim.Optimizer]):
    """The run's optimizer for the head and what is tied to it, and `AdamW` for the rest."""

    def __init__(self, model: nn.Module, head: fewmax.Head, run: str, lr: float) -> None:
        tables = list(head.to(torch.bfloat16 if "bfloat16" in run else None).parameters())
        rest = [each for each in model.parameters() if each not in set(tables)]
        kind = optim.RowAdam if "rowadam" in run else optim.AdamW
        own = kind(tables, lr, weight_decay=0.01, stochastic_rounding=True)
        super().__init__([own, optim.AdamW(rest, lr)])

    def step(self, lr: float) -> None:
        for optimizer in self:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()


def recommend(data: related.Data, run: str) -> list[str]:
    """A grown run takes the first half of its steps without the new items, and then all data."""
    first_new = round(data.num_classes * (1 - NEW_SHARE))  # ids are in random order
    steps, counts = EPOCHS * (len(data.train) // BATCH), data.counts()
    old = without_new_items(data.train, first_new)
    first_counts = old[:, -1].bincount(minlength=first_new) if "grown" in run else counts
    model = related.Model(len(first_counts), sampler=samplers.Unigram(first_counts, SAMPLES))
    optimizers = Optimizers(model, model.head, run, RATE)
    if "grown" in run:
        train_at_a_rate(model, old, optimizers, steps // 2, falls=False)
        sampler = samplers.Unigram(counts, SAMPLES)
        model.head.resize_(data.num_classes, optimizer=optimizers[0], sampler=sampler)
    else:
        train_at_a_rate(model, data.train, optimizers, steps // 2, falls=False)
    train_at_a_rate(model, data.train, optimizers, steps - steps // 2, falls=True)
    is_new = data.held_out[:, -1] >= first_new
    parts = (data.held_out, data.held_out[is_new])
    (perplexity, ndcg), (_, new_ndcg) = (related.evaluate(model, part) for part in parts)
    return [run, f"{perplexity:.1f}", f"{ndcg:.4f}", f"{new_ndcg:.4f}"]


def without_new_items(examples: Tensor, first_new: int) -> Tensor:
    """The examples as they were before those items came: contexts close up behind padding."""
    rows = examples[examples[:, -1] < first_new]
    rows = rows.where(rows < first_new, related.PADDING)
    rows = rows.gather(1, (rows != related.PADDING).byte().argsort(stable=True))
    return rows[rows[:, -2] != related.PADDING]


def train_at_a_rate(
    model: related.Model, examples: Tensor, optimizers: Optimizers, steps: int, falls: bool
) -> None:
    """Half of `related.train`'s schedule: a constant rate, or one that falls to zero."""
    batches: list[Tensor] = []
    for step in range(steps):
        batches = batches or list(torch.randperm(len(examples)).split(BATCH)[:-1])
        context, target = (batch := examples[batches.pop()])[:, :-1], batch[:, -1]
        model.head(model(context), target, exclude=context).backward()
        optimizers.step(RATE * (1 - falls * step / steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_flush_denormal(True)
    data = related.load(given.data)

    def run(name: str) -> list[str]:
        torch.manual_seed(given.seed)
        return recommend(data, name)

    print(describe_machine(), end="\n\n")
    header = ["run", "perplexity", "NDCG@10", "of the last eleventh of the items"]
    print_table(header, map(run, given.runs))
