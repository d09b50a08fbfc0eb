"""The sparse optimizers over long runs: against dense AdamW, against their bound, and in bfloat16.

python -m benchmarks.library.idle_rows dense wiki.train.tokens wiki.valid.tokens
python -m benchmarks.library.idle_rows bfloat16 wiki.train.tokens wiki.valid.tokens
python -m benchmarks.library.idle_rows bound
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import fewmax
from fewmax import losses, optim, samplers


def read_ids(*paths: Path) -> list[Tensor]:
    ids: dict[str, int] = {}
    texts = (path.read_text("utf-8").replace("\n", " <eos> ").split() for path in paths)
    return [torch.tensor([ids.setdefault(word, len(ids)) for word in text]) for text in texts]


def bigram_perplexity(
    texts: list[Tensor],
    new_optimizer: Callable[..., torch.optim.Optimizer],
    dtype: torch.dtype = torch.float32,
    steps: int = 3000,
) -> float:
    """Every call starts from the same weights, and sees the same batches and draws."""
    torch.manual_seed(0)
    (train, valid), is_dense = texts, isinstance(new_optimizer([torch.zeros(1)]), torch.optim.AdamW)
    counts = torch.bincount(train, minlength=int(valid.max()) + 1)
    embedding = nn.Embedding(len(counts), 32, sparse=not is_dense)
    head = fewmax.Head(32, len(counts), sampler=samplers.Unigram(counts, 256), sparse=not is_dense)
    optimizer = new_optimizer(nn.ModuleList([embedding, head]).to(dtype).parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        places = torch.randint(len(train) - 1, (512,))
        head(embedding(train[places]), train[places + 1]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return head.nll(embedding(valid[:-1]), valid[1:], reduction="mean").exp().item()


def against_dense(texts: list[Tensor], lr: float, weight_decay: float) -> None:
    for beta2 in (0.9, 0.95, 0.999):
        settings = {"lr": lr, "betas": (0.9, beta2), "weight_decay": weight_decay}
        dense = bigram_perplexity(texts, partial(torch.optim.AdamW, fused=True, **settings))
        sparse = bigram_perplexity(texts, partial(optim.AdamW, **settings))
        print(f"β₂ = {beta2}: {sparse:.1f} against dense {dense:.1f} ({sparse / dense - 1:+.2%})")


def in_bfloat16(texts: list[Tensor], weight_decay: float) -> None:
    for kind, lr in [(optim.AdamW, 0.003), (optim.RowAdagrad, 0.05)]:
        new = partial(kind, lr=lr, weight_decay=weight_decay)
        full, half = (
            bigram_perplexity(texts, new, each) for each in (torch.float32, torch.bfloat16)
        )
        print(f"{kind.__name__}: {half:.1f} against float32's {full:.1f} ({half / full - 1:+.2%})")


def largest_step(dim: int, batch: int, classes: int = 1_000_000, steps: int = 20_000) -> None:
    """At AdamW's default betas, without weight decay, which is no part of the bound."""
    torch.manual_seed(0)
    lr, beta1, beta2 = 1e-3, 0.9, 0.999
    one_step = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
    sampler = samplers.Unigram(1 / torch.arange(1, classes + 1), 1024)
    head = fewmax.Head(dim, classes, loss=losses.NCE(), sampler=sampler, sparse=True)
    optimizer = optim.AdamW(head.parameters(), lr, weight_decay=0)
    last_step, longest, worst_share = torch.zeros(classes), 0.0, 0.0
    for step in range(1, steps + 1):
        head(torch.randn(batch, dim), (classes ** torch.rand(batch)).long() - 1).backward()
        rows = head.weight.grad._indices()[0]
        before = head.weight.detach()[rows]
        optimizer.step()
        optimizer.zero_grad()
        moves = (head.weight.detach()[rows] - before).abs().amax(1) / lr
        longest = max(longest, moves.max().item())
        worst_share = max(worst_share, (moves / (step - last_step[rows])).max().item() / one_step)
        last_step[rows] = step
    print(f"dense Adam's bound: {one_step:.2f} × lr for each step of a gap, and", end=" ")
    print(f"{one_step / (1 - beta1 / math.sqrt(beta2)):.1f} × lr after a row's last gradient")
    print(f"the longest update: {longest:.1f} × lr; at most {worst_share:.0%} of its gap's bound")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["dense", "bfloat16", "bound"])
    parser.add_argument("texts", type=Path, nargs="*")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--weight-decay", type=float, default=0.01)
    parser.add_argument("--dim", type=int, default=256)
    parser.add_argument("--batch", type=int, default=512)
    options = parser.parse_args()
    torch.set_flush_denormal(True)  # dense Adam's idle moments would slow it down
    if options.measure == "bound":
        largest_step(options.dim, options.batch)
    elif options.measure == "dense":
        against_dense(read_ids(*options.texts), options.lr, options.weight_decay)
    else:
        in_bfloat16(read_ids(*options.texts), options.weight_decay)
