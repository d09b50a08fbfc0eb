"""Each kind of language model, with random weights and a vocabulary of ten tokens."""

import pytest
from torch import nn

from fewmax import lm
from fewmax.lm.networks import NETWORKS
from fewmax.text.vocabulary import Vocabulary

WORDS = Vocabulary(["a", "b", "\n", "<unk>", *"cdefgh"], [5] * 10)
SETTINGS = [
    lm.Settings(model="lstm", dim=8, layers=2, tied=True),
    lm.Settings(model="transformer", dim=6, layers=2, context=4),
    lm.Settings(model="transformer", dim=8, context=1),
    lm.Settings(model="log-bilinear", dim=8, context=3),
    lm.Settings(model="log-bilinear", dim=8, context=1, tied=True),
]


each_network = pytest.mark.parametrize("settings", SETTINGS, ids=lambda s: f"{s.model}-{s.context}")


def random_network(settings):
    network = NETWORKS[settings.model](WORDS, settings).eval()
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.5)
    return network
