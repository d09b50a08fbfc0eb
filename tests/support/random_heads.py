"""Heads with random weights, for the tests of the exact methods."""

import torch
from torch import nn

from fewmax import Head, samplers

V, D, N = 700, 6, 5


def random_head(size=V, **options):
    head = Head(D, size, sampler=samplers.Unigram(torch.arange(1.0, size + 1), 9), **options)
    for parameter in head.parameters():
        nn.init.normal_(parameter)
    return head


def retire_some(head):
    """Whole blocks among them. Gives the live classes."""
    is_live = torch.rand(V) < 0.8
    is_live[90:270], is_live[:3], is_live[3:20] = False, False, True
    head.retire_((~is_live).nonzero())
    return is_live
