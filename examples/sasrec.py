"""SASRec (Kang & McAuley 2018): predict a user's next item, ranked over the whole catalogue.

    python examples/sasrec.py Beauty.txt --losses full hard-negatives uniform

A line of the file is `user item item …` in time order, with items counted from 1. Each user's
last item is the test, and the one before it chooses the best epoch.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fewmax
from fewmax import losses, samplers

DIM, LENGTH, EVENTS_IN_A_BATCH, PADDING = 64, 50, 512, 0
LOSSES = {
    "full": losses.Softmax(),  # its sampler only sets the first bias
    "hard-negatives": losses.ImportanceSampling(),
    "importance": losses.ImportanceSampling(),
    "sampled-softmax": losses.SampledSoftmax(),
    # What is usually written by hand: binary cross-entropy on uniform negatives, with no log Q.
    "uniform": losses.NegativeSampling(),
}


def new_sampler(counts: Tensor, loss_name: str, k: int) -> samplers.Sampler:
    sampler = samplers.Unigram(counts, k, power=0 if loss_name == "uniform" else 0.75)
    return samplers.HardNegatives(sampler) if loss_name == "hard-negatives" else sampler


class SASRec(nn.Module):
    def __init__(self, counts: Tensor, loss_name: str, k: int) -> None:
        super().__init__()
        self.items = nn.Embedding(len(counts), DIM, PADDING, sparse=loss_name != "full")
        nn.init.normal_(self.items.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, DIM))
        self.entry = nn.Sequential(nn.LayerNorm(DIM), nn.Dropout(0.5))
        layer = nn.TransformerEncoderLayer(DIM, 2, 2 * DIM, 0.5, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        loss, sampler = LOSSES[loss_name], new_sampler(counts, loss_name, k)
        self.head = fewmax.Head.from_embedding(self.items, bias=True, loss=loss, sampler=sampler)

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


def train(users: list[Tensor], loss_name: str, options: argparse.Namespace) -> tuple[float, float]:
    """The test NDCG@10, and the seconds of CPU spent on training steps."""
    training = [items[:-2][-LENGTH - 1 :] for items in users if len(items) > 3]
    counts = torch.cat(training).bincount(minlength=int(torch.cat(users).max()) + 1)
    model = SASRec(counts, loss_name, options.samples)
    optimizer = fewmax.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    seconds, best, best_state = 0.0, -1.0, {}
    for epoch in range(1, options.epochs + 1):
        start = time.process_time()
        model.train()
        for items in batches(training):
            inputs, target = items[:, :-1], items[:, 1:]
            optimizer.zero_grad()
            model.head(model(inputs), target).backward()
            optimizer.step()
        seconds += time.process_time() - start
        schedule.step()
        if epoch % 5 == 0 or epoch == options.epochs:
            ndcg = ndcg_at_10(model, [items[:-1] for items in users])
            print(f"  epoch {epoch}: validation NDCG@10 {ndcg:.4f}", flush=True)
            if ndcg > best:
                best, best_state = ndcg, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return ndcg_at_10(model, users), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--samples", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = [line.split() for line in options.file.read_text().splitlines() if line.strip()]
    if len({row[0] for row in rows}) < len(rows):  # such as `user item rating time`
        parser.error("a user has several lines; give one line of `user item item …` for each")
    lines = [row[1:] for row in rows]
    users = [torch.tensor([int(item) for item in line]) for line in lines if len(line) >= 3]
    for name in options.losses:
        torch.manual_seed(options.seed)
        ndcg, seconds = train(users, name, options)
        print(f"{name}: test NDCG@10 {ndcg:.4f}, trained in {seconds:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
