"""The losses in plain PyTorch: the definition that the kernels are tested against.

Notation: s is the score, t the target, S the candidates, Q(w) the expected count of w among
them, and Δ(w) = s(w) − log Q(w).
"""

from fewmax.losses.base import ExhaustiveLoss, SampledLoss
from fewmax.losses.blackout import BlackOut
from fewmax.losses.gbce import GBCE
from fewmax.losses.importance_sampling import ImportanceSampling
from fewmax.losses.logistic import FullLogistic, SampledLogistic
from fewmax.losses.nce import NCE
from fewmax.losses.negative_sampling import NegativeSampling
from fewmax.losses.sampled_softmax import SampledSoftmax
from fewmax.losses.softmax import Softmax

__all__ = [
    "GBCE",
    "NCE",
    "BlackOut",
    "ExhaustiveLoss",
    "FullLogistic",
    "ImportanceSampling",
    "NegativeSampling",
    "SampledLogistic",
    "SampledLoss",
    "SampledSoftmax",
    "Softmax",
]
