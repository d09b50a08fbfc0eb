"""The peer for quality: the WikiText-2 recipe under the full softmax, in plain PyTorch.

It shares no code with fewmax. `quality.py` runs it beside the sampled losses.

    python -m benchmarks.language_models.full_softmax_lm TRAIN VALID
"""

import argparse
import json
import math
import sys
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DIM, STREAMS, WINDOW, DROPOUT, LEARNING_RATE = 256, 64, 35, 0.3, 3e-3
State = tuple[Tensor, Tensor]


class Model(nn.Module):
    def __init__(self, counts: Tensor) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(counts), DIM)
        self.lstm = nn.LSTM(DIM, DIM)
        self.dropout = nn.Dropout(DROPOUT)
        self.output = nn.Linear(DIM, len(counts))
        nn.init.normal_(self.embedding.weight, std=0.1)
        nn.init.normal_(self.output.weight, std=0.02)
        self.output.bias.data.copy_((counts / counts.sum()).log())

    def forward(self, ids: Tensor, state: State | None) -> tuple[Tensor, State]:
        hidden, (h, c) = self.lstm(self.dropout(self.embedding(ids)), state)
        return self.output(self.dropout(hidden).flatten(0, 1)), (h.detach(), c.detach())


def step(
    model: Model, optimizer: torch.optim.Adam, inputs: Tensor, target: Tensor, state: State | None
) -> tuple[float, State]:
    logits, state = model(inputs, state)
    loss = F.cross_entropy(logits, target.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item(), state


def read_words(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as lines:
        return [word for line in lines for word in [*line.split(), "\n"]]


@torch.no_grad()
def evaluate(model: Model, stream: Tensor) -> dict[str, float]:
    model.eval()
    state, total, log_zs = None, 0.0, []
    for ids, target in zip(stream[:-1].split(200), stream[1:].split(200), strict=True):
        logits, state = model(ids[:, None], state)
        log_zs.append(logits.logsumexp(1))
        total += float((log_zs[-1] - logits.gather(1, target[:, None])[:, 0]).sum())
    log_z = torch.cat(log_zs)
    return {
        "perplexity": math.exp(total / len(log_z)),
        "log_z_mean": float(log_z.mean()),
        "log_z_std": float(log_z.std()),
    }


def run(train: Path, valid: Path, epochs: int = 4, seed: int = 0) -> dict[str, float]:
    """Train, and return the exact validation figures."""
    torch.manual_seed(seed)
    words = read_words(train)
    ranked = Counter(words).most_common()
    index = {word: position for position, (word, _) in enumerate(ranked)}
    model = Model(torch.tensor([count for _, count in ranked]))
    ids = torch.tensor([index[word] for word in words])
    streams = ids[: len(ids) // STREAMS * STREAMS].view(STREAMS, -1).T
    batches = list(zip(streams[:-1].split(WINDOW), streams[1:].split(WINDOW), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    steps = epochs * len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min(1, 2 * (1 - s / steps)))

    for _ in range(epochs):
        state = None
        for inputs, target in batches:
            loss, state = step(model, optimizer, inputs, target, state)
            schedule.step()
            if schedule.last_epoch % 50 == 0:
                print(f"step {schedule.last_epoch}/{steps}: {loss:.3f}", file=sys.stderr)

    valid_words = ["\n", *read_words(valid)]
    stream = torch.tensor([index[word if word in index else "<unk>"] for word in valid_words])
    return evaluate(model, stream)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(run(**vars(parser.parse_args()))))
