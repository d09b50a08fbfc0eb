"""Train PyTorch models with many classes sooner, on a few well-chosen negatives.

Start at `Head`, which takes the place of the last `nn.Linear` and the cross-entropy. Evaluation
stays exact. What is public is the `__all__` of this package and of the modules that it names.
"""

from typing import TYPE_CHECKING

from fewmax._errors import InputError
from fewmax._lazy import lazy_exports
from fewmax._legacy.pickles import register_moved_modules

register_moved_modules()

__version__ = "0.2.0"
__all__ = [
    "Candidates",
    "Diagnosis",
    "Head",
    "Index",
    "InputError",
    "Trial",
    "TwoTowerHead",
    "diagnose",
    "distributed",
    "functional",
    "hf",
    "lm",
    "losses",
    "optim",
    "resize_embedding_",
    "samplers",
    "tf_compat",
    "vectors",
]

if TYPE_CHECKING:
    from fewmax import distributed, functional, hf, lm, losses, optim, samplers, tf_compat, vectors
    from fewmax.candidates import Candidates
    from fewmax.diagnosis import Diagnosis, Trial, diagnose
    from fewmax.embeddings import resize_embedding_
    from fewmax.head import Head
    from fewmax.index import Index
    from fewmax.two_tower import TwoTowerHead
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {name: name.lower() for name in __all__ if name not in globals()}
        | dict.fromkeys(["Diagnosis", "Trial", "diagnose"], "diagnosis")
        | {"Index": "index", "TwoTowerHead": "two_tower", "resize_embedding_": "embeddings"},
    )
