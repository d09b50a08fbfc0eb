"""Candidate sampling for PyTorch: a training step costs the rows it touches, not all V."""

from typing import TYPE_CHECKING

from fewmax._errors import InputError
from fewmax._lazy import lazy_exports

__version__ = "0.1.0"
__all__ = [
    "Candidates",
    "Diagnosis",
    "Head",
    "InputError",
    "TwoTowerHead",
    "diagnose",
    "distributed",
    "functional",
    "lm",
    "losses",
    "optim",
    "samplers",
    "tf_compat",
    "vectors",
]

if TYPE_CHECKING:
    from fewmax import distributed, functional, lm, losses, optim, samplers, tf_compat, vectors
    from fewmax.candidates import Candidates
    from fewmax.diagnosis import Diagnosis, diagnose
    from fewmax.head import Head
    from fewmax.two_tower import TwoTowerHead
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {name: name.lower() for name in __all__ if name not in globals()}
        | {"Diagnosis": "diagnosis", "diagnose": "diagnosis", "TwoTowerHead": "two_tower"},
    )
