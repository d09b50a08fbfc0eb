"""An LSTM."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from fewmax._checks import is_plain_array
from fewmax.lm.networks.base import Network, State
from fewmax.lm.networks.lstm_kernels import LstmLayer
from fewmax.lm.settings import Settings


class Lstm(Network):
    """`lm/scoring/numpy_scorer.py` has the same steps in NumPy."""

    def _build(self, settings: Settings) -> None:
        between_layers = settings.dropout if settings.layers > 1 else 0.0
        self.lstm = nn.LSTM(settings.dim, settings.dim, settings.layers, dropout=between_layers)

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        vectors = self._drop(self.embedding(ids))
        # Without gradients, PyTorch's own LSTM is as fast.
        is_float32 = vectors.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if vectors.requires_grad and is_float32 and is_plain_array(vectors):
            return self._through_kernels(vectors, state)
        if vectors.is_cpu and torch.is_autocast_enabled("cpu"):
            # Given float32, torch picks oneDNN's LSTM even on a CPU where that lacks bfloat16.
            vectors = vectors.to(torch.get_autocast_dtype("cpu"))
            state = state and tuple(part.to(vectors.dtype) for part in state)
        # CUDA's autocast would run cuDNN's LSTM in float16, where small gradients underflow.
        with torch.autocast("cuda", enabled=False) if vectors.is_cuda else nullcontext():
            hidden, (output, cell) = self.lstm(vectors, state)
        return self._drop(hidden), (output.detach(), cell.detach())

    def _through_kernels(self, vectors: Tensor, state: State | None) -> tuple[Tensor, State]:
        state = state or (vectors.new_zeros(self.lstm.num_layers, *vectors.shape[1:]),) * 2
        outputs, cells = [], []
        for output, cell, parameters in zip(*state, self.lstm.all_weights, strict=True):
            *weights, input_bias, output_bias = parameters
            bias = input_bias + output_bias
            vectors, cell = LstmLayer.apply(vectors, output, cell, *weights, bias)
            outputs.append(vectors[-1].detach())
            cells.append(cell)
            vectors = self._drop(vectors)
        return vectors, (torch.stack(outputs), torch.stack(cells))
