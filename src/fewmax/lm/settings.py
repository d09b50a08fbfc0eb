"""The settings of a language model and its training."""

import os
from dataclasses import dataclass

from fewmax._app.settings import CheckedSettings
from fewmax._errors import option
from fewmax.text.tokenizers import TOKENIZERS

# The command line's names for the classes of `fewmax.losses`.
LOSSES = {
    "nce": "NCE",
    "negative-sampling": "NegativeSampling",
    "sampled-softmax": "SampledSoftmax",
    "sampled-logistic": "SampledLogistic",
    "softmax": "Softmax",
}
# A stored model names the kind of a tokenizer's file, and has a copy of the file.
STORED_TOKENIZERS = (*TOKENIZERS, "bpe", "huggingface", "sentencepiece")
MIN_BPE_TOKENS = 258  # every byte, the end token and <unk>
SCREENED_LOSSES = ("nce", "sampled-softmax", "sampled-logistic")
COMPARED_LOSSES = ("softmax", "nce", "negative-sampling", "sampled-softmax")
COMPARED_SAMPLES = (64, 256, 1024)
MODELS = ("lstm", "transformer", "log-bilinear")
DEFAULT_CONTEXTS = {"transformer": 64, "log-bilinear": 5}
MAX_CONTEXT, MAX_EPOCHS = 4096, 10**9


@dataclass(frozen=True, kw_only=True)
class Settings(CheckedSettings):
    """The settings of a language model and its training.

    Each field is the `fewmax lm train` flag of the same name.
    None is chosen from the text or the model, and for `max_vocab` sets no limit.
    """

    model: str = "lstm"
    loss: str = "nce"
    samples: int = 1024
    hard_negatives: bool = False
    dim: int = 256
    layers: int = 1
    context: int | None = None
    tied: bool = False
    dropout: float = 0.3
    epochs: int | None = None
    patience: int | None = None
    batch_size: int | None = None
    sequence_length: int = 35
    learning_rate: float = 3e-3
    bfloat16: bool = False
    min_count: int | None = None
    max_vocab: int | None = None
    tokenizer: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("model", MODELS)
        self._require_choice("loss", tuple(LOSSES))
        if isinstance(self.tokenizer, os.PathLike):
            vars(self)["tokenizer"] = os.fspath(self.tokenizer)
        self._require(
            "tokenizer",
            self.tokenizer in ("auto", *STORED_TOKENIZERS)
            or (isinstance(self.tokenizer, str) and os.path.isfile(self.tokenizer)),  # noqa: PTH113
            f"one of auto, {', '.join(TOKENIZERS)}, bpe, or the path of a tokenizer's file",
        )
        optional = ("epochs", "batch_size", "min_count")
        self._require_counts("samples", "layers", "sequence_length")
        self._require_counts(*(name for name in optional if getattr(self, name) is not None))
        ranges = {
            "context": (1, MAX_CONTEXT),
            "epochs": (1, MAX_EPOCHS),
            "patience": (0, MAX_EPOCHS),
            "max_vocab": (MIN_BPE_TOKENS if self.tokenizer == "bpe" else 3, 2**31 - 1),
        }
        for name, limits in ranges.items():
            if getattr(self, name) is not None:
                self._require_range(name, *limits)
        self._require_number("dropout", lambda share: 0 <= share < 1, "from 0 to below 1")
        for name in ("tied", "hard_negatives", "bfloat16"):
            self._require(name, type(getattr(self, name)) is bool, "True or False")
        if self.hard_negatives:
            expected = f"one of {', '.join(SCREENED_LOSSES)} with {option('hard_negatives', True)}"
            self._require("loss", self.loss in SCREENED_LOSSES, expected)
        if self.model == "lstm":
            self._require(
                "context", self.context is None, "left out for an LSTM, which has no limit"
            )
        if self.model == "log-bilinear":
            self._require("layers", self.layers == 1, "1 for the log-bilinear model")


def context_size(settings: Settings) -> int:
    """How many tokens a layer looks back on, or 0 for an LSTM."""
    return settings.context or DEFAULT_CONTEXTS.get(settings.model, 0)


def parameter_count(settings: Settings, words: int) -> int:
    """A lower bound on a model's size, which is known before any of it is allocated."""
    dim, layers = settings.dim, settings.layers
    rows = {"lstm": 8 * layers * dim, "transformer": 12 * layers * dim}
    tables = (1 if settings.tied else 2) * words
    return (tables + rows.get(settings.model, context_size(settings))) * dim
