"""A small problem with a known answer, which the kernel must solve on a GPU before it is used."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax.vectors.training.gpu import word2vec as tiles

WORDS, PAIRS, TOLERANCE = 11, 6, 0.03


def word2vec(device: torch.device, dim: int, is_cbow: bool, has_offsets: bool) -> None:
    """Lines of two words, on which skip-gram and CBOW agree. Every negative is word 0."""
    random, samples, rate = torch.Generator().manual_seed(0), 3.0, 0.5
    tables = torch.randn(2, WORDS, dim, generator=random, dtype=torch.float32) / dim**0.5
    offsets = torch.randn(WORDS, generator=random, dtype=torch.float32) * has_offsets
    words = torch.randint(WORDS, (2 * PAIRS,), generator=random)
    inputs, outputs = exact = tables.double().requires_grad_()
    scores = inputs[words.view(-1, 2).flip(1).flatten()] @ outputs.T + offsets
    target_scores = scores.gather(1, words[:, None])[:, 0]
    loss = (F.softplus(-target_scores) + samples * F.softplus(scores[:, 0])).sum()
    (gradients,) = torch.autograd.grad(loss, exact)

    no_limits = torch.zeros(WORDS, dtype=torch.float32, device=device)
    model = tiles.Model(
        inputs=tables[0].to(device, copy=True),
        outputs=tables[1].to(device, copy=True),
        input_loads=no_limits,
        output_loads=no_limits,
        offsets=offsets.to(device) if has_offsets else None,
        noise=words.new_zeros(WORDS, 2).to(device),
    )
    text = tiles.Text(
        words=words.to(device, torch.int32),
        lines=torch.arange(len(words), dtype=torch.int32, device=device) // 2,
        reaches=torch.ones(len(words), dtype=torch.int32, device=device),
    )
    plan = tiles.Plan(
        tiles=1, centres=len(words), margin=1, samples=samples, first_rate=rate, last_rate=rate
    )
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    tiles.train_tiles(model, text, plan, totals, is_cbow, programs=1)
    _compare(totals, torch.tensor([loss.item(), len(words)]))
    _compare(tables[0] - model.inputs.cpu(), rate * gradients[0])
    _compare(tables[1] - model.outputs.cpu(), rate * gradients[1])


def _compare(actual: Tensor, expected: Tensor) -> None:
    if not (actual.cpu().double() - expected).norm() <= TOLERANCE * max(1, expected.norm()):
        raise ArithmeticError("a known problem got a wrong answer")
