"""One training step of an output layer, by fewmax and by its peers: draw, forward, backward, Adam.

Targets follow Zipf's law and change at every step. Noise is their distribution to the power 0.75.
Weights are float32. A GPU takes its products in bfloat16, under autocast.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fewmax
from fewmax import losses, samplers


@dataclass(frozen=True)
class Task:
    batch: int
    dim: int
    classes: int
    samples: int
    per_example: bool = False
    bias: bool = True
    device: str = "cpu"

    def __str__(self) -> str:
        sizes = f"N = {self.batch:,}, d = {self.dim}, V = {self.classes:,}, k = {self.samples:,}"
        return sizes + " for each example" * self.per_example


def zipf(num_classes: int) -> Tensor:
    return 1 / torch.arange(1, num_classes + 1, dtype=torch.float64)


class Step:
    """Call it to take a step. With `updates` off, it stops after the backward pass."""

    def __init__(
        self, task: Task, loss: Callable[[Tensor, Tensor], Tensor], optimizer: torch.optim.Optimizer
    ) -> None:
        self.task, self.loss, self.optimizer, self.updates = task, loss, optimizer, True
        self.hidden = torch.randn(task.batch, task.dim, device=task.device, requires_grad=True)
        draws = torch.multinomial(zipf(task.classes), max(2**19, 8 * task.batch), replacement=True)
        batches = draws[: len(draws) // task.batch * task.batch].view(-1, task.batch)
        self.targets: Iterator[Tensor] = itertools.cycle(batches.to(task.device))

    def __call__(self, target: Tensor | None = None) -> None:
        is_gpu = self.task.device != "cpu"
        with torch.autocast(self.task.device, torch.bfloat16, enabled=is_gpu, cache_enabled=False):
            value = self.loss(self.hidden, next(self.targets) if target is None else target)
        value.backward()
        if self.updates:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.hidden.grad = None

    def model_bytes(self) -> int:
        """Of the weights and the optimizer's state."""
        tensors = [*self.optimizer.param_groups[0]["params"]]
        tensors += (value for state in self.optimizer.state.values() for value in state.values())
        return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def fewmax_step(task: Task, loss: losses.SampledLoss | None = None) -> Step:
    sampler = samplers.Unigram(zipf(task.classes), task.samples, per_example=task.per_example)
    options = {"bias": task.bias, "sparse": True, "device": task.device}
    head = fewmax.Head(task.dim, task.classes, loss=loss, sampler=sampler, **options)
    return Step(task, head, fewmax.optim.AdamW(head.parameters()))


def default_head_step(task: Task, sparse: bool = True) -> Step:
    """Screening, with no counts. Dense gradients go to the full softmax's own optimizer."""
    head = fewmax.Head(task.dim, task.classes, bias=task.bias, sparse=sparse, device=task.device)
    if sparse:
        return Step(task, head, fewmax.optim.AdamW(head.parameters()))
    return Step(task, head, torch.optim.Adam(head.parameters(), fused=True))


def _sampled_softmax(
    hidden: Tensor, rows: Tensor, offsets: Tensor, target_rows: Tensor, target_offsets: Tensor
) -> Tensor:
    positive = (hidden * target_rows).sum(1) + target_offsets
    negatives = F.linear(hidden, rows, offsets)
    logits = torch.cat([positive[:, None].to(negatives.dtype), negatives], 1)
    return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))


def _per_example_softmax(hidden: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    logits = torch.bmm(rows, hidden[:, :, None])[..., 0] + offsets
    return F.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))


def hand_written_step(task: Task, sparse: bool = True, compiled: bool = False) -> Step:
    """Sampled softmax on embeddings, with SparseAdam or fused Adam. Its draw does not visit V."""
    frequencies, options = zipf(task.classes), {"sparse": sparse, "device": task.device}
    weight = nn.Embedding(task.classes, task.dim, **options)
    nn.init.uniform_(weight.weight, -(task.dim**-0.5), task.dim**-0.5)
    parameters, bias = [weight.weight], None
    if task.bias:
        bias = nn.Embedding(task.classes, 1, **options)
        bias.weight.data.copy_((frequencies / frequencies.sum()).log()[:, None])
        parameters.append(bias.weight)
    noise = (frequencies**0.75 / (frequencies**0.75).sum()).to(task.device)
    cumulative, log_q = noise.cumsum(0)[:-1], (task.samples * noise).log().float()
    shape = (task.batch, task.samples) if task.per_example else (task.samples,)
    formula = _per_example_softmax if task.per_example else _sampled_softmax
    formula = torch.compile(formula, dynamic=False) if compiled else formula

    def look_up(ids: Tensor) -> tuple[Tensor, Tensor]:
        return weight(ids), -log_q[ids] if bias is None else bias(ids)[..., 0] - log_q[ids]

    def loss(hidden: Tensor, target: Tensor) -> Tensor:
        uniform = torch.rand(shape, dtype=torch.float64, device=task.device)
        ids = torch.searchsorted(cumulative, uniform)
        if task.per_example:
            return formula(hidden, *look_up(torch.cat([target[:, None], ids], 1)))
        if sparse:
            return formula(hidden, *look_up(ids), *look_up(target))
        # Each lookup of a dense table costs V rows in the backward pass, so there is just one.
        rows, offsets = (
            part.split([len(ids), len(target)]) for part in look_up(torch.cat([ids, target]))
        )
        return formula(hidden, rows[0], offsets[0], rows[1], offsets[1])

    if sparse:
        return Step(task, loss, torch.optim.SparseAdam(parameters))
    return Step(task, loss, torch.optim.Adam(parameters, fused=True))


def exact_step(task: Task, loss: Callable[[nn.Linear, Tensor, Tensor], Tensor]) -> Step:
    layer = nn.Linear(task.dim, task.classes, task.bias, task.device)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    return Step(task, lambda hidden, target: loss(layer, hidden, target), optimizer)


def full_softmax_step(task: Task) -> Step:
    # Autocast would copy the logits to float32 for `cross_entropy`, and double their memory.
    def loss(layer: nn.Linear, hidden: Tensor, target: Tensor) -> Tensor:
        logits = layer(hidden)
        with torch.autocast(task.device, enabled=False):
            return F.cross_entropy(logits, target)

    return exact_step(task, loss)


def chunked_softmax_step(task: Task) -> Step:
    # On a CPU this is over twice as fast as the chunk size that torch picks.
    chunks = {"batch_chunk_size": 256, "chunking_method": None} if task.device == "cpu" else {}
    options = nn.LinearCrossEntropyOptions(**chunks)

    def loss(layer: nn.Linear, hidden: Tensor, target: Tensor) -> Tensor:
        return F.linear_cross_entropy(
            hidden, layer.weight, target, linear_bias=layer.bias, options=options
        )

    return exact_step(task, loss)


def fewmax_softmax_step(task: Task) -> Step:
    options = {"loss": losses.Softmax(), "bias": task.bias, "device": task.device}
    head = fewmax.Head(task.dim, task.classes, **options)
    return Step(task, head, torch.optim.Adam(head.parameters(), fused=True))


FULL_SOFTMAXES = {"`cross_entropy`": full_softmax_step, "`losses.Softmax`": fewmax_softmax_step}
if hasattr(nn, "LinearCrossEntropyOptions"):  # torch 2.13 and later
    FULL_SOFTMAXES["chunked `linear_cross_entropy`"] = chunked_softmax_step


def adaptive_softmax_step(task: Task) -> Step:
    cutoffs = [cutoff for cutoff in (2_000, 10_000, 100_000) if cutoff < task.classes]
    layer = nn.AdaptiveLogSoftmaxWithLoss(task.dim, task.classes, cutoffs, device=task.device)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    return Step(task, lambda hidden, target: layer(hidden, target).loss, optimizer)


def three_products(task: Task) -> Callable[[], None]:
    """The floor: the step's matrix products, into buffers that already exist."""
    dtype = torch.float32 if task.device == "cpu" else torch.bfloat16
    hidden, rows = (
        torch.randn(count, task.dim, device=task.device, dtype=dtype)
        for count in (task.batch, task.samples)
    )
    logits, hidden_grad, rows_grad = hidden @ rows.T, hidden.clone(), rows.clone()
    products = [
        (hidden, rows.T, logits),
        (logits, rows, hidden_grad),
        (logits.T, hidden, rows_grad),
    ]

    def step() -> None:
        for left, right, out in products:
            torch.mm(left, right, out=out)

    return step
