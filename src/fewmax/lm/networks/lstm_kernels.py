"""One layer of an LSTM in training, as in `nn.LSTM`.

Measured: with `nn.LSTM`, a whole training step on WikiText-2 takes 17% longer on a CPU.

The gates i, f, g, o of all times are one product with the inputs. Each time then adds its product
with the last output, and one kernel does the rest:

    c ← σ(f)·c + σ(i)·tanh(g)        h ← σ(o)·tanh(c)
"""

from typing import Any

import torch
from torch import Tensor

from fewmax._checks import refuse_second_derivatives
from fewmax._kernels.cpu import memory
from fewmax._kernels.cpu.jit import Floats
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.cpu.vector import f32, sigmoid, tanh, use_widest_vectors


@parallel
def _step(
    thread: int,
    threads: int,
    time: int,
    gates: Floats,
    bias: Floats,
    cells: Floats,
    outputs: Floats,
) -> None:
    """Turn that time's `gates` into their activations, and write the next cells and outputs."""
    use_widest_vectors()
    _, streams, d = cells.shape
    for n in range(thread * streams // threads, (thread + 1) * streams // threads):
        row = gates[time, n]
        for gate in range(4):
            values, offsets, scale = row[gate * d :], bias[gate * d :], f32(1 + (gate == 2))
            for j in range(d):  # with a scale of 2 this is tanh
                values[j] = scale * sigmoid(scale * (values[j] + offsets[j])) + f32(1) - scale
        i, f, g, o = row, row[d:], row[2 * d :], row[3 * d :]
        old, new, output = cells[time, n], cells[time + 1, n], outputs[time + 1, n]
        for j in range(d):
            new[j] = f[j] * old[j] + i[j] * g[j]
        for j in range(d):
            output[j] = o[j] * tanh(new[j])


@parallel
def _step_back(
    thread: int,
    threads: int,
    time: int,
    gates: Floats,
    cells: Floats,
    output_grads: Floats,
    cell_grads: Floats,
) -> None:
    """Turn that time's activations into the gates' gradients, and take `cell_grads` a step back."""
    use_widest_vectors()
    _, streams, d = cells.shape
    for n in range(thread * streams // threads, (thread + 1) * streams // threads):
        row, old, new = gates[time, n], cells[time, n], cells[time + 1, n]
        i, f, g, o = row, row[d:], row[2 * d :], row[3 * d :]
        output_grad, cell_grad = output_grads[time, n], cell_grads[n]
        for j in range(d):
            squashed, gate, grad = tanh(new[j]), o[j], output_grad[j]
            cell_grad[j] += grad * gate * (f32(1) - squashed * squashed)
            o[j] = grad * squashed * gate * (f32(1) - gate)
        for j in range(d):
            gate, value, grad = i[j], g[j], cell_grad[j]
            i[j] = grad * value * gate * (f32(1) - gate)
            g[j] = grad * gate * (f32(1) - value * value)
        for j in range(d):
            gate, grad = f[j], cell_grad[j]
            f[j], cell_grad[j] = grad * old[j] * gate * (f32(1) - gate), grad * gate


class LstmLayer(torch.autograd.Function):
    """Maps inputs (time, streams, d) and the initial output and cell to all outputs and the last
    cell. `bias` is the sum of `nn.LSTM`'s two. No gradient flows through the state."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        output: Tensor,
        cell: Tensor,
        input_weight: Tensor,
        output_weight: Tensor,
        bias: Tensor,
    ) -> tuple[Tensor, Tensor]:
        (times, streams, d), threads = inputs.shape, thread_count()
        gates = memory.empty(times, streams, 4 * d)
        torch.mm(inputs.flatten(0, 1), input_weight.T, out=gates.flatten(0, 1))
        cells, outputs = memory.empty(2, times + 1, streams, d)
        cells[0], outputs[0] = cell, output
        arrays, weight = list(map(array, (gates, bias, cells, outputs))), output_weight.T
        for time, (sums, last) in enumerate(zip(gates, outputs, strict=False)):
            sums.addmm_(last, weight)
            _step(threads, time, *arrays)
        ctx.save_for_backward(inputs, input_weight, output_weight, gates, cells, outputs)
        ctx.mark_non_differentiable(cell := cells[-1].clone())
        return outputs[1:], cell

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use nn.LSTM")
        inputs, input_weight, output_weight, gates, cells, outputs = ctx.saved_tensors
        torch.autograd.graph.increment_version(gates)  # so that a second backward pass raises
        output_grads = upstream.clone(memory_format=torch.contiguous_format)
        threads = thread_count()
        arrays = list(map(array, (gates, cells, output_grads, torch.zeros_like(cells[0]))))
        step_gates, step_grads = gates.unbind(), output_grads.unbind()
        for time in reversed(range(len(gates))):
            _step_back(threads, time, *arrays)
            if time:
                step_grads[time - 1].addmm_(step_gates[time], output_weight)
        flat = gates.flatten(0, 1)
        weight_grads = (flat.T @ rows.flatten(0, 1) for rows in (inputs, outputs[:-1]))
        return gates @ input_weight, None, None, *weight_grads, flat.sum(0)
