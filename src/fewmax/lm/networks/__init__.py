"""The models, one a file."""

from fewmax.lm.networks.base import Network, State
from fewmax.lm.networks.log_bilinear import LogBilinear
from fewmax.lm.networks.lstm import Lstm
from fewmax.lm.networks.transformer import Transformer

__all__ = ["NETWORKS", "Network", "State"]

NETWORKS: dict[str, type[Network]] = {
    "lstm": Lstm,
    "transformer": Transformer,
    "log-bilinear": LogBilinear,
}
