"""A recommender over a large catalogue, which several benchmarks train: five related items predict
a sixth, through one table that is tied to the head.

The data has a line of related item ids for each item, as in docs/benchmarks.md.
"""

import dataclasses
import lzma
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fewmax

DIM, BATCH, CONTEXT, EPOCHS, RATE, HELD_OUT = 64, 2048, 5, 2, 0.01, 10_000
PADDING = 0


@dataclasses.dataclass
class Data:
    """An example is a row of `CONTEXT` ids and then its target."""

    train: Tensor
    held_out: Tensor
    num_classes: int

    def counts(self) -> Tensor:
        return self.train[:, -1].bincount(minlength=self.num_classes)


def load(path: Path, min_count: int = 5) -> Data:
    """Items with fewer links are dropped. Each line is shuffled, and its last item held out."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
        lines = [line.split() for line in file]
    lengths = np.array([len(line) for line in lines])
    items = np.array([item for line in lines for item in line], np.int64)
    line_of = np.repeat(np.arange(len(lines)), lengths)
    links = np.bincount(np.delete(items, lengths.cumsum() - lengths), minlength=items.max() + 1)
    kept = links[items] >= min_count
    kept &= np.bincount(line_of, kept)[line_of] > 2
    random = np.random.default_rng(0)
    order = np.lexsort((random.random(kept.sum()), line_of[kept]))
    known, items = np.unique(items[kept][order], return_inverse=True)
    # The file's ids follow its clusters, which would be a hint.
    items, line_of = random.permutation(len(known))[items] + 1, line_of[kept][order]

    places = np.arange(len(items))[:, None] + np.arange(-CONTEXT, 1)
    rows = np.where(line_of[places] == line_of[:, None], items[places], PADDING)
    is_last = np.diff(line_of, append=-1) != 0
    train = rows[~is_last & (rows[:, -2] != PADDING)]
    held_out = random.permutation(rows[is_last])[:HELD_OUT]
    size = len(known) if min_count else len(links)  # with no limit, even items in no example
    return Data(torch.from_numpy(train), torch.from_numpy(held_out), size + 1)


class Model(nn.Module):
    def __init__(self, num_classes: int, **head_options: Any) -> None:
        super().__init__()
        self.items = nn.Embedding(num_classes, DIM, PADDING, sparse=True)
        nn.init.normal_(self.items.weight, std=0.02)
        self.head = fewmax.Head.from_embedding(self.items, bias=True, **head_options)
        recency = 0.6 ** torch.arange(CONTEXT - 1.0, -1, -1)
        self.mix = nn.Parameter(recency[:, None].repeat(1, DIM))
        self.norm = nn.Sequential(nn.LayerNorm(DIM), nn.Dropout(0.1))
        self.out = nn.Linear(DIM, DIM)

    def forward(self, context: Tensor) -> Tensor:
        hidden = self.norm((self.items(context) * self.mix).sum(1))
        return hidden + self.out(hidden)


def timed_steps(
    model: Model,
    examples: Tensor,
    optimizer: torch.optim.Optimizer | None = None,
    steps: int | None = None,
) -> Iterator[float]:
    """Trains, and yields each step's seconds of CPU. The rate falls to 0 over the second half."""
    optimizer = optimizer or fewmax.optim.AdamW(model.parameters(), RATE)
    per_epoch, rate = len(examples) // BATCH, optimizer.defaults["lr"]
    steps = steps or EPOCHS * per_epoch
    model.train()
    for step in range(steps):
        began = time.process_time()
        if step % per_epoch == 0:
            batches = iter(torch.randperm(len(examples)).split(BATCH))
        batch = examples[next(batches)]
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
        optimizer.zero_grad()
        context = batch[:, :-1]
        model.head(model(context), batch[:, -1], exclude=context).backward()
        optimizer.step()
        yield time.process_time() - began


def train(*arguments: Any, **options: Any) -> float:
    return sum(timed_steps(*arguments, **options))


@torch.no_grad()
def evaluate(model: Model, examples: Tensor) -> tuple[float, float]:
    """The exact perplexity and NDCG@10, over all classes but those of the context."""
    model.eval()
    weight, bias = (each.float() for each in model.head.export())
    losses, gains = [], []
    buffer = weight.new_empty(128, len(weight))
    for rows in examples.split(len(buffer)):
        scores = torch.addmm(bias, model(rows[:, :-1]).float(), weight.T, out=buffer[: len(rows)])
        own = scores.gather(1, rows[:, -1:])
        scores.scatter_(1, rows[:, :-1], -torch.inf).scatter_(1, rows[:, -1:], own)
        ranks = torch.from_numpy(np.count_nonzero(scores.numpy() > own.numpy(), 1)) + 1
        gains.append((ranks <= 10) / (ranks + 1).log2())
        losses.append(scores.sub_(own).clamp_(-60, 60).exp_().sum(1).log())
    return float(torch.cat(losses).mean().exp()), float(torch.cat(gains).mean())
