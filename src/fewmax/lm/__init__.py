"""Language models from text files: what `fewmax lm` does, from Python.

>>> model = lm.train("corpus.txt", "model", settings=lm.Settings(dim=128))
>>> lm.load("model").score(["the cat sat"])[0].score
"""

from typing import TYPE_CHECKING

from fewmax._lazy import lazy_exports
from fewmax.lm.results import Epoch, Evaluation, LineScore, Outcome, Progress, Start, TextEvaluation
from fewmax.lm.settings import Settings

__all__ = [
    "DecoderState",
    "Epoch",
    "Evaluation",
    "LanguageModel",
    "LineScore",
    "Outcome",
    "Progress",
    "Settings",
    "Start",
    "TextEvaluation",
    "compare",
    "load",
    "save",
    "train",
]

if TYPE_CHECKING:
    from fewmax.lm.model import LanguageModel, load, save
    from fewmax.lm.scoring.network_scorer import DecoderState
    from fewmax.lm.training.comparison import compare
    from fewmax.lm.training.start import train
else:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "DecoderState": "scoring.network_scorer",
            "LanguageModel": "model",
            "compare": "training.comparison",
            "load": "model",
            "save": "model",
            "train": "training.start",
        },
    )
