"""The settings of word vectors and their training."""

import re
from dataclasses import dataclass

from fewmax._app.settings import CheckedSettings
from fewmax.text.tokenizers import TOKENIZERS

MODELS = ("skipgram", "cbow")
LOSSES = ("negative-sampling", "nce")
FORMATS = ("word2vec", "fasttext")
MAX_WINDOW, MAX_SAMPLES, MAX_NGRAM, MAX_BUCKETS = 10**9, 10**6, 64, 2**30


@dataclass(frozen=True, kw_only=True)
class Settings(CheckedSettings):
    """The settings of word vectors and their training.

    Each field is the `fewmax vectors train` flag of the same name.
    The defaults are gensim's, but for `model` and for `subsample`, which is its 0.001 for ordinary
    text and more for a small vocabulary. `ngrams` is off, or the lengths of subwords in
    characters, such as fastText's "3-6".
    """

    model: str = "skipgram"
    loss: str = "negative-sampling"
    dim: int = 100
    window: int = 5
    samples: int = 5
    power: float = 0.75
    subsample: float | None = None
    min_count: int = 5
    max_vocab: int | None = None
    epochs: int = 5
    learning_rate: float = 0.025
    tokenizer: str = "auto"
    seed: int = 1
    ngrams: str | None = None
    buckets: int = 2_000_000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("model", MODELS)
        self._require_choice("loss", LOSSES)
        self._require_choice("tokenizer", ("auto", *TOKENIZERS))
        self._require_counts("min_count", "epochs")
        if self.max_vocab is not None:
            self._require_range("max_vocab", 2, 2**31 - 1)
        self._require_range("window", 1, MAX_WINDOW)
        self._require_range("samples", 1, MAX_SAMPLES)
        if self.subsample is not None:
            self._require_number("subsample", lambda share: 0 <= share < 1, "from 0 to below 1")
        self._require_number("power", lambda power: abs(power) <= 2, "from -2 to 2")
        self._require_range("buckets", 1, MAX_BUCKETS)
        if self.ngrams is not None:
            given: object = self.ngrams
            spelt = "-".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
            found = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", spelt)
            lengths = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
            expected = f"the least and the most characters, as in 3-6, from 1 to {MAX_NGRAM}"
            self._require("ngrams", 1 <= lengths[0] <= lengths[1] <= MAX_NGRAM, expected)
            vars(self)["ngrams"] = "{}-{}".format(*lengths)
