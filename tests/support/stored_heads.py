"""The heads and optimizers of `samples/torch-*.pt`, which have a pickle and a state of each."""

import torch
from torch import nn

from fewmax import Head, TwoTowerHead, losses, optim, samplers

CLASSES, DIM = 23, 4
COUNTS = [(7 * i) % 11 for i in range(CLASSES)]


def _head(loss, sampler, **options):
    return lambda: Head(DIM, CLASSES, loss=loss, sampler=sampler(), sparse=True, **options)


HEADS = {
    "default": lambda: Head(DIM, CLASSES),
    "softmax": lambda: Head(DIM, CLASSES, loss=losses.Softmax()),
    "unigram": _head(losses.NCE(), lambda: samplers.Unigram(COUNTS, 5)),
    "independent": _head(
        losses.NegativeSampling(),
        lambda: samplers.Unigram(COUNTS, 4, power=0.5, draw="independent", per_example=True),
    ),
    "log-uniform": _head(losses.BlackOut(), lambda: samplers.LogUniform(CLASSES, 6), bias=False),
    "uniform": _head(losses.GBCE(), lambda: samplers.Uniform(CLASSES, 3)),
    "online": _head(losses.NCE("context"), lambda: samplers.Online(CLASSES, 4, memory=40)),
    "mixed": _head(
        losses.SampledSoftmax(z_penalty=0.1),
        lambda: samplers.Mixed(samplers.InBatch(CLASSES, memory=500), samplers.Uniform(CLASSES, 2)),
    ),
    "two-tower": lambda: TwoTowerHead(
        DIM, CLASSES, nn.Embedding(CLASSES, DIM, sparse=True), sampler=samplers.Uniform(CLASSES, 4)
    ),
}
# From `torch-3.pt` on. The stored ones have these classes retired.
RETIRED = [1, 12]
LATER_HEADS = {
    "fixed-bias": _head(losses.NegativeSampling(), lambda: samplers.Unigram(COUNTS, 5), bias=False),
    "options": _head(
        None, lambda: None, cosine=True, scale=4.0, softcap=9.0, margin=0.1, label_smoothing=0.1
    ),
    "bfloat16": _head(None, lambda: samplers.Online(CLASSES, 4, memory=40), dtype=torch.bfloat16),
    "tied": lambda: Head.from_embedding(nn.Embedding(CLASSES, DIM, sparse=True), bias=True),
    "hard": _head(None, lambda: samplers.HardNegatives(samplers.Uniform(CLASSES, 4))),
}


def _clustered():
    sampler = samplers.HardNegatives(samplers.Online(300, 8, memory=40), num_hard=4)
    sampler.min_clustered = 1
    return Head(DIM, 300, sampler=sampler, sparse=True)


# Those of `torch-4.pt`, with the same classes retired.
FOURTH_HEADS = {name: HEADS[name] for name in ("default", "unigram", "independent", "mixed")} | {
    "options": LATER_HEADS["options"],
    "learned-scale": lambda: Head(DIM, CLASSES, cosine=True, scale=nn.Parameter(torch.tensor(4.0))),
    "clustered": _clustered,
}


def optimizer_for(name, head):
    if name in ("fixed-bias", "bfloat16"):
        return optim.RowAdam(head.parameters(), lr=0.02, weight_decay=0.3)
    kind = optim.RowAdagrad if name in ("uniform", "online") else optim.AdamW
    return kind(head.parameters(), lr=0.02, weight_decay=0.3)
