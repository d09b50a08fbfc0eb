"""Small problems with known answers, which the kernels must solve on a GPU before it is used."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax.vectors.training.gpu import subwords as sweeps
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


def subwords(device: torch.device, dim: int) -> None:
    """Two words. Each has its own row, and they share all the others."""
    random, shared = torch.Generator().manual_seed(0), sweeps.MAX_ENTRIES + 3

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, dtype=torch.float32)

    table, changes, direction = normal(2 + shared, dim), normal(2, dim), normal(dim)
    direction /= direction.norm()
    rows = torch.tensor([[word, *range(2, 2 + shared)] for word in (0, 1)])
    shares, steps = 0.2 * normal(2, *rows.shape)
    before = (shares[:, :, None] * table[rows]).sum(1)
    model = sweeps.Model(
        table=table.to(device, copy=True),
        vectors=torch.zeros_like(changes, device=device),
        before=torch.zeros_like(changes, device=device),
        starts=torch.arange(3, device=device) * (1 + shared),
        rows=rows.flatten().to(device, torch.int32),
        shares=shares.flatten().to(device, copy=True),
        steps=steps.flatten().to(device, copy=True),
    )
    sweeps.compose(model)
    _compare(model.before, before)
    model.vectors.add_(changes.to(device))
    order, overlaps = torch.tensor([1, 0], device=device), table.new_tensor([[0.75, 0.25]] * 2)
    sweeps.spread(model, order, overlaps.to(device), direction.to(device), programs=1)
    for word in (1, 0):
        shift = shares[word] @ table[rows[word]] - before[word]
        change = 1.25 * changes[word] - 0.25 * shift - 0.5 * (shift @ direction) * direction
        table[rows[word]] += steps[word, :, None] * change
    _compare(model.table, table)


def _compare(actual: Tensor, expected: Tensor) -> None:
    if not (actual.cpu().double() - expected).norm() <= TOLERANCE * max(1, expected.norm()):
        raise ArithmeticError("a known problem got a wrong answer")
