"""SASRec (Kang & McAuley 2018): predict a user's next item, ranked over the whole catalogue.

    python examples/sasrec.py Beauty.txt --heads default full

A line of the file is `user item item …` in time order, with items counted from 1. Each user's
last item is the test, and the one before it the validation.
"""

import argparse
import lzma
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fewmax
from fewmax import losses, samplers

DIM, LENGTH, EVENTS_IN_A_BATCH, PADDING = 64, 50, 1024, 0
SCALE, INPUT_DROPOUT, DROPOUT, RATE, WEIGHT_DECAY = 13.5, 0.5, 0.2, 3e-3, 0.3
HEADS = {
    "default": lambda counts: {},
    "dot": lambda counts: {"cosine": False, "scale": 1.0},
    "full": lambda counts: {"loss": losses.Softmax()},
    "shared": lambda counts: {"sampler": samplers.Unigram(counts, 512)},
}


class SASRec(nn.Module):
    def __init__(self, counts: Tensor, head_name: str) -> None:
        super().__init__()
        self.items = nn.Embedding(len(counts), DIM, PADDING, sparse=head_name != "full")
        nn.init.normal_(self.items.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, DIM))
        self.entry = nn.Sequential(nn.LayerNorm(DIM), nn.Dropout(INPUT_DROPOUT))
        layer = nn.TransformerEncoderLayer(
            DIM, 2, 2 * DIM, DROPOUT, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        options = {"cosine": True, "scale": SCALE} | HEADS[head_name](counts)
        self.head = fewmax.Head.from_embedding(self.items, bias=True, **options)

    def forward(self, items: Tensor) -> Tensor:
        length = items.shape[1]
        future = nn.Transformer.generate_square_subsequent_mask(length)
        inputs = self.entry(self.items(items) + self.positions[:length])
        return self.encoder(inputs, future, is_causal=True)


def batches(sequences: list[Tensor]) -> Iterator[Tensor]:
    """Sequences of about one length together, padded on the right, in a random order."""
    lengths = torch.tensor([len(sequence) for sequence in sequences])
    order = (lengths + torch.rand(len(lengths))).argsort()
    sizes = (lengths[order].cumsum(0) // EVENTS_IN_A_BATCH).unique(return_counts=True)[1]
    groups = order.split(sizes.tolist())
    for index in torch.randperm(len(groups)):
        yield pad_sequence([sequences[i] for i in groups[index].tolist()], True, PADDING)


@torch.no_grad()
def ndcg_at_10(model: SASRec, sequences: list[Tensor]) -> float:
    """Of each sequence's last item, among all items that the user has not had before."""
    model.eval()
    total = 0.0
    for items in batches(sequences):
        last = (items != PADDING).sum(1, keepdim=True) - 1
        target, history = items.gather(1, last), items.scatter(1, last, PADDING)
        recent = pad_sequence([row[row != PADDING][-LENGTH:] for row in history], True, PADDING)
        hidden = model(recent)[torch.arange(len(items)), last[:, 0].clamp(max=LENGTH) - 1]
        _, ranked = model.head.topk(hidden, 10, exclude=history)
        total += float(((ranked == target) / torch.arange(2, 12).log2()).sum())
    return total / len(sequences)


def train(users: list[Tensor], head_name: str, epochs: int) -> tuple[SASRec, float]:
    """A model of all but each user's last two items, and the seconds of CPU that it took."""
    training = [items[:-2][-LENGTH - 1 :] for items in users if len(items) > 3]
    counts = torch.cat(training).bincount(minlength=int(torch.cat(users).max()) + 1)
    model = SASRec(counts, head_name)
    optimizer = fewmax.optim.AdamW(model.parameters(), RATE, weight_decay=WEIGHT_DECAY)
    start = time.process_time()
    for epoch in range(epochs):
        steps = list(batches(training))
        for step, items in enumerate(steps):
            progress = (epoch + step / len(steps)) / epochs
            optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - progress))
            inputs, target = items[:, :-1], items[:, 1:]
            optimizer.zero_grad()
            model.head(model(inputs), target, exclude=inputs[:, None]).backward()
            optimizer.step()
    return model, time.process_time() - start


def read_users(path: Path) -> list[Tensor]:
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as file:
        rows = [line.split() for line in file if line.strip()]
    if len({row[0] for row in rows}) < len(rows):  # such as `user item rating time`
        raise SystemExit("a user has several lines; give one line of `user item item …` for each")
    return [torch.tensor([int(item) for item in row[1:]]) for row in rows if len(row) > 3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--heads", nargs="+", choices=HEADS, default=["default"])
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    users = read_users(options.file)
    for name in options.heads:
        torch.manual_seed(0)
        model, seconds = train(users, name, options.epochs)
        validation = ndcg_at_10(model, [items[:-1] for items in users])
        figures = f"test NDCG@10 {ndcg_at_10(model, users):.4f}, validation {validation:.4f}"
        print(f"{name}: {figures}, trained in {seconds:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
