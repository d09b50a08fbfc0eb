"""What a user can set about a language model and its training."""

from dataclasses import dataclass

from fewmax._settings import MAX_SEED, CheckedSettings
from fewmax.text.tokenizers import TOKENIZERS

# The command line's names for the classes of `fewmax.losses`.
LOSSES = {
    "nce": "NCE",
    "negative-sampling": "NegativeSampling",
    "sampled-softmax": "SampledSoftmax",
    "sampled-logistic": "SampledLogistic",
    "softmax": "Softmax",
}


@dataclass(frozen=True, kw_only=True)
class Settings(CheckedSettings):
    """Each field is the `fewmax lm train` flag of the same name. None is chosen from the text."""

    loss: str = "nce"
    samples: int = 1024
    dim: int = 256
    layers: int = 1
    dropout: float = 0.3
    epochs: int | None = None
    batch_size: int | None = None
    window: int = 35
    learning_rate: float = 3e-3
    min_count: int | None = None
    tokenizer: str = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        self._use_plain_numbers()
        self._require_choice("loss", tuple(LOSSES))
        self._require_choice("tokenizer", ("auto", *TOKENIZERS))
        optional = ("epochs", "batch_size", "min_count")
        for name in ("samples", "dim", "layers", "window", *optional):
            if getattr(self, name) is not None or name not in optional:
                self._require_count(name)
        self._require_range("seed", 0, MAX_SEED)
        self._require_share("dropout")
        self._require_positive("learning_rate")
