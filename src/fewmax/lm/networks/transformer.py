"""A small Transformer, with a sliding window and linear biases for distance (Press et al. 2022)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fewmax.lm.networks.base import Network, State
from fewmax.lm.settings import Settings, context_size

MAX_HEADS = 4
LAYERS_RATE_FACTOR = 1 / 3  # the rate that suits the tables is too high for attention
STEPS_AT_ONCE = 128  # attention is quadratic in this
# Scores must start near the bias, as NCE needs. A tied table has larger rows, and the hidden
# vector starts as one of them.
INITIAL_GAIN, TIED_INITIAL_GAIN = 0.6, 0.2


class Transformer(Network):
    """Each layer attends to the last `context` tokens, the present one included.

    The state is a mask of the cached positions, and each layer's key-value cache. Dropout applies
    to the embeddings and the output, as in the LSTM: inside the layers it only slowed learning.
    """

    warms_up = True

    def rate_factors(self) -> list[tuple[float, list[nn.Parameter]]]:
        others = [value for name, value in self.named_parameters() if not name.startswith("layers")]
        return [(1, others), (LAYERS_RATE_FACTOR, list(self.layers.parameters()))]

    def _build(self, settings: Settings) -> None:
        self.reach, self.heads = context_size(settings), math.gcd(settings.dim, MAX_HEADS)
        self.layers = nn.ModuleList(_Layer(settings.dim) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.dim)
        nn.init.constant_(self.norm.weight, TIED_INITIAL_GAIN if settings.tied else INITIAL_GAIN)

    def forward(self, ids: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        vectors, outputs = self._drop(self.embedding(ids)), []
        if state is None:
            empty = vectors.new_zeros(0, ids.shape[1], 2 * vectors.shape[2])
            state = (empty[..., :1], *[empty] * len(self.layers))
        for part in vectors.split(STEPS_AT_ONCE):
            caches = [torch.cat([state[0], torch.ones_like(part[..., :1])])]
            bias = self._bias(len(part), caches[0])
            for layer, memory in zip(self.layers, state[1:], strict=True):
                part, memory = layer(part, memory, bias)
                caches.append(memory.detach())
            state = tuple(cache[max(0, len(cache) + 1 - self.reach) :] for cache in caches)
            outputs.append(part)
        return self._drop(self.norm(torch.cat(outputs))), state

    def _bias(self, times: int, filled: Tensor) -> Tensor:
        """The ALiBi attention bias (streams, heads, times, keys), for the last `times` queries."""
        positions = torch.arange(len(filled), device=filled.device)
        distances = positions[-times:, None] - positions
        slopes = 0.25 ** torch.arange(self.heads, dtype=filled.dtype, device=filled.device)
        masked = (distances < 0) | (distances >= self.reach) | (filled.permute(1, 2, 0) == 0)
        return torch.where(masked[:, None], -torch.inf, -slopes[:, None, None] * distances)


class _Layer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.merge, shrink = nn.Linear(dim, dim), nn.Linear(4 * dim, dim)
        self.feed = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), shrink)
        for last in (self.merge, shrink):  # a new layer is the identity
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)

    def forward(self, inputs: Tensor, memory: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys_and_values = self.project(inputs).tensor_split([inputs.shape[2]], 2)
        memory = torch.cat([memory, keys_and_values])
        queries, keys, values = (
            part.unflatten(2, (bias.shape[1], -1)).permute(1, 2, 0, 3)
            for part in (queries, *memory.chunk(2, 2))
        )
        attended = _attend(queries, keys, values, bias)
        inputs = inputs + self.merge(attended.permute(2, 0, 1, 3).flatten(2))
        return inputs + self.feed(inputs), memory


def _attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    if not (bias.is_cpu and torch.is_autocast_enabled("cpu")):
        return F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias)
    with torch.autocast("cpu", enabled=False):  # its backward pass takes 4× as long in bfloat16
        return _attend(queries.float(), keys.float(), values.float(), bias)
