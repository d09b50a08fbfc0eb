"""Two days of a recommender: its catalogue grows and loses items, and it is indexed and served.

    python examples/two_days.py related.txt.xz out/

A line of the file holds the ids of items that go together, and a few of them predict another. A
random tenth of the items arrives on the second day, when one in fifty of the others is withdrawn.
"""

import argparse
import collections
import lzma
import random
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import fewmax
from fewmax import samplers

DIM, CONTEXT, PADDING, HELD_OUT, RATE = 64, 5, 0, 2000, 0.01


class Recommender(nn.Module):
    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        self.items = nn.Embedding(len(counts), DIM, PADDING, sparse=True)
        nn.init.normal_(self.items.weight, std=0.02)
        self.norm, self.out = nn.LayerNorm(DIM), nn.Linear(DIM, DIM)
        self.head = fewmax.Head.from_embedding(self.items, bias=True, sampler=new_sampler(counts))

    def forward(self, context: Tensor) -> Tensor:
        hidden = self.norm(self.items(context).sum(-2))
        return hidden + self.out(hidden)


def new_sampler(counts: Tensor) -> samplers.Sampler:
    return samplers.Unigram(counts + 0.5, 1024)


def read(path: Path, min_count: int) -> tuple[list[list[int]], list[str]]:
    """The lines as classes, and the name of each class. Classes are numbered at random."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        lines = [line.split() for line in file]
    counts = collections.Counter(name for line in lines for name in line)
    names = [name for name, count in counts.items() if count >= min_count]
    random.shuffle(names)
    ids = {name: index for index, name in enumerate(names, 1)}
    return [[ids[name] for name in line if name in ids] for line in lines], ["", *names]


def examples(lines: list[list[int]], is_live: list[bool]) -> tuple[Tensor, Tensor]:
    """Rows of `CONTEXT` items and a target. The last target of a line is held out."""
    flat, ends = [], []
    for line in lines:
        if len(items := [item for item in line if is_live[item]]) > 2:
            flat += [PADDING] * CONTEXT + items
            ends.append(len(flat) - 1 - CONTEXT)
    rows = torch.tensor(flat).unfold(0, CONTEXT + 1, 1)
    is_usable = (rows[:, -2:] != PADDING).all(1)
    is_usable[ends] = False
    return rows[is_usable], rows[random.sample(ends, min(len(ends), HELD_OUT))]


def train(model: Recommender, optimizer: torch.optim.Optimizer, rows: Tensor, epochs: int) -> None:
    size = min(2048, len(rows) // 10 + 1)
    batches = [part for _ in range(epochs) for part in torch.randperm(len(rows)).split(size)]
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / len(batches)))
        context, target = rows[batch, :-1], rows[batch, -1]
        optimizer.zero_grad()
        model.head(model(context), target, exclude=context).backward()
        optimizer.step()


@torch.no_grad()
def evaluate(name: str, model: Recommender, rows: Tensor) -> None:
    ranks = model.head.rank(model(rows[:, :-1]), rows[:, -1], exclude=rows[:, :-1])
    ndcg, mrr = ((ranks <= 10) / (ranks + 1).log2()).mean(), (1 / ranks).mean()
    print(f"{name}: NDCG@10 {ndcg:.3f}, MRR {mrr:.3f}, of {len(rows):,} targets", flush=True)


def first_day(lines: list[list[int]], names: list[str], out: Path, epochs: int) -> None:
    size = len(names) * 9 // 10
    rows, held_out = examples(lines, [item < size for item in range(len(names))])
    model = Recommender(rows[:, -1].bincount(minlength=size))
    optimizer = fewmax.optim.AdamW(model.parameters(), RATE)
    train(model, optimizer, rows, epochs)
    evaluate(f"day 1, {size:,} items", model, held_out)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out / "day-1.pt")


def second_day(lines: list[list[int]], names: list[str], out: Path, epochs: int) -> None:
    saved = torch.load(out / "day-1.pt")
    model = Recommender(torch.ones(size := len(saved["model"]["items.weight"])))
    optimizer = fewmax.optim.AdamW(model.parameters(), RATE)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])

    withdrawn = set(random.sample(range(1, size), size // 50))
    rows, held_out = examples(lines, [item not in withdrawn for item in range(len(names))])
    counts = rows[:, -1].bincount(minlength=len(names))
    model.head.resize_(len(names), optimizer=optimizer, sampler=new_sampler(counts))
    model.head.retire_(sorted(withdrawn))
    train(model, optimizer, rows, epochs)
    evaluate(f"day 2, {len(names):,} items less {len(withdrawn):,}", model, held_out)
    evaluate("day 2, the new items", model, held_out[held_out[:, -1] >= size])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, out / "day-2.pt")

    with torch.no_grad():
        start, queries = time.perf_counter(), model(held_out[1:, :-1])
        model.head.index(queries).save(out / "day-2.index")
        index, seconds = fewmax.Index.load(out / "day-2.index", model.head), time.perf_counter()
        print(f"index: recall@10 {index.recall:.3f}, built in {seconds - start:.0f} s")
        context = held_out[0, :-1]
        _, best = index.topk(model(context), 5, exclude=context)
    asked, found = (" ".join(names[item] for item in each).strip() for each in (context, best))
    print(f"with {asked} go {found}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the checkpoints and the index")
    parser.add_argument("--epochs", type=int, default=1, help="on each day")
    parser.add_argument("--min-count", type=int, default=5, help="rarer items are dropped")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    lines, names = read(options.file, options.min_count)
    if sum(len(line) > 2 for line in lines) < 200:
        parser.error("the file needs 200 lines of three items or more that reach --min-count")
    for line in lines:
        random.shuffle(line)
    options.out.mkdir(parents=True, exist_ok=True)
    first_day(lines, names, options.out, options.epochs)
    second_day(lines, names, options.out, options.epochs)


if __name__ == "__main__":
    main()
