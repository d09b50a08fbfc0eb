"""A compiled model follows the eager one through a whole run."""

import copy

import pytest
import torch
from torch import nn

import fewmax
from fewmax import samplers

CLASSES, COMPILER = 300, "aot_eager"


class Model(nn.Module):
    def __init__(self, sampler, sparse):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(CLASSES, 16, sparse=sparse), nn.Linear(16, 16)
        self.head = fewmax.Head.from_embedding(self.embedding, bias=True, sampler=sampler)

    def forward(self, inputs, target):
        return self.head(self.layer(self.embedding(inputs)).tanh(), target)


def train(model, call, steps=300):
    torch.manual_seed(1)
    optimizer, losses = fewmax.optim.AdamW(model.parameters(), 0.02, eps=1e-4), []
    for step in range(steps):
        inputs = torch.randint(60, (32 - step % 3,))  # which makes the shapes dynamic
        losses.append(call(inputs, (5 * inputs).where(inputs > 3, -100)))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.slow
@pytest.mark.parametrize(("sparse", "learns"), [(True, True), (False, False)])
def test_a_compiled_model_trains_as_the_eager_one(sparse, learns):
    torch.compiler.reset()
    counts = torch.arange(1.0, CLASSES + 1) ** -1
    eager = Model(samplers.Online(CLASSES, 20) if learns else samplers.Unigram(counts, 20), sparse)
    compiled = copy.deepcopy(eager)
    expected = train(eager, eager)
    losses = train(compiled, torch.compile(compiled, backend=COMPILER, fullgraph=not sparse))
    assert expected[-20:].mean() < expected[:20].mean() / 10
    torch.testing.assert_close(losses, expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=1e-3)
