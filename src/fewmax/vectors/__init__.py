"""Word vectors from text: what `fewmax vectors` does, from Python. A CPU needs no torch.

>>> model = vectors.train("corpus.txt", "words.vec", settings=vectors.Settings(dim=300))
>>> vectors.load("words.vec").near("cat")
"""

from typing import TYPE_CHECKING

from fewmax._lazy import lazy_exports
from fewmax.vectors.results import AnalogyEvaluation, Epoch, PairEvaluation, Progress, Start
from fewmax.vectors.settings import Settings

__all__ = [
    "AnalogyEvaluation",
    "Epoch",
    "PairEvaluation",
    "Progress",
    "Settings",
    "Start",
    "Vectors",
    "load",
    "save",
    "train",
]

if TYPE_CHECKING:
    from fewmax.vectors.formats.loading import load
    from fewmax.vectors.formats.saving import save
    from fewmax.vectors.model import Vectors
    from fewmax.vectors.training.run import train
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "Vectors": "model",
            "load": "formats.loading",
            "save": "formats.saving",
            "train": "training.run",
        },
    )
