"""Samplers: modules that draw candidates and know each class's expected count Q."""

from fewmax.samplers.base import Sampler
from fewmax.samplers.hard_negatives import HardNegatives
from fewmax.samplers.in_batch import InBatch
from fewmax.samplers.log_uniform import LogUniform
from fewmax.samplers.mixed import Mixed
from fewmax.samplers.online import Online
from fewmax.samplers.uniform import Uniform
from fewmax.samplers.unigram import Unigram

__all__ = [
    "HardNegatives",
    "InBatch",
    "LogUniform",
    "Mixed",
    "Online",
    "Sampler",
    "Uniform",
    "Unigram",
]
