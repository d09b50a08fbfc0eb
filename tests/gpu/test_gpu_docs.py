"""The manual's GPU examples run: as they are on a card, and otherwise small, with stand-ins.

The stand-ins show that the calls are right, and that a captured step never synchronises with the
host. They cannot show that CUDA accepts the capture, or what a replay computes.
"""

import contextlib
from unittest import mock

import doc_examples
import pytest
import torch

SMALL = {"cuda": "cpu", 512: 16, 1_000_000: 300, 8192: 8}


@pytest.mark.parametrize("name", doc_examples.for_a_gpu())
def test_example_runs(name, device, refusing_syncs, monkeypatch):
    if device.type == "cpu":
        for kind in ("Stream", "CUDAGraph"):
            monkeypatch.setattr(torch.cuda, kind, mock.create_autospec(getattr(torch.cuda, kind)))
        monkeypatch.setattr(
            "fewmax.samplers.hard_negatives.routes.is_exact_cheaper", lambda *sizes: False
        )
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: torch.cuda.Stream())
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph: refusing_syncs())
    code = doc_examples.for_a_gpu()[name]
    names = doc_examples.run(code, constants=SMALL if device.type == "cpu" else None)
    assert names["head"].weight.isfinite().all()
