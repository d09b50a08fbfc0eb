"""Results and training events of language models."""

import math
from dataclasses import dataclass

from fewmax.lm.settings import Settings

END_OF_LINE_LABEL = "</s>"


def perplexity(mean_nll: float) -> float:
    return math.inf if mean_nll > 700 else math.exp(mean_nll)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Exact perplexity and log Z on a text. `tokens` counts an end token for each line."""

    perplexity: float
    tokens: int
    unknown: int
    log_z_mean: float
    log_z_std: float


@dataclass(frozen=True, kw_only=True)
class TextEvaluation(Evaluation):
    """An `Evaluation` with figures that can be compared across tokenizers and vocabularies.

    In those, an unknown word also pays for its spelling, as in `score`.

    Attributes:
        words: what stands between spaces, and one more for each line.
        bytes: in UTF-8, with one space between words and one byte for each line end.
    """

    word_perplexity: float
    bits_per_byte: float
    words: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class LineScore:
    """A line's natural-log probability: the sum of `token_scores`. The last token is "</s>"."""

    score: float
    tokens: list[str]
    token_scores: list[float]
    unknown: int

    @property
    def perplexity(self) -> float:
        """The line's perplexity for each token, end token included."""
        return perplexity(-self.score / len(self.tokens))


@dataclass(frozen=True, kw_only=True)
class Start:
    """The event before training begins. `settings` has every choice filled in.

    A resumed run has already taken `step` of its `steps`, and may have a `best` epoch.
    """

    settings: Settings
    vocabulary_size: int
    train_tokens: int
    valid_tokens: int
    valid_unknown: int
    unigram_perplexity: float
    steps: int
    device: str
    step: int = 0
    best: "Epoch | None" = None
    ranks: int = 1


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The event after each step.

    `loss` is the training loss, which is not a log-likelihood when sampled.
    `done` runs from 0 to 1 over the whole run.
    """

    epoch: int
    step: int
    done: float
    loss: float
    tokens_per_second: float
    seconds_left: float


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The event after each epoch. Training returns the model of the last with `is_best`."""

    epoch: int
    validation: Evaluation
    tokens_per_second: float
    is_best: bool
    is_last: bool = False


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One row of a comparison. Seconds are those of training steps alone.

    Attributes:
        samples: k, or None for the full softmax.
        corrected: false for negative sampling's raw scores, without log Q added back.
        validation: of the final model, or None if training diverged.
        log_z_percentiles: the 5th, 25th, 50th, 75th and 95th.
        curve: pairs of seconds and exact perplexity, on a sample of the validation text.
        seconds_to_softmax: the first point of `curve` that is as low as the full softmax's lowest.
    """

    loss: str
    samples: int | None
    corrected: bool
    seconds: float
    tokens_per_second: float
    validation: Evaluation | None
    log_z_percentiles: tuple[float, ...]
    curve: tuple[tuple[float, float], ...]
    seconds_to_softmax: float | None = None


def lowest_perplexity(outcome: Outcome) -> float:
    return min(perplexity for _, perplexity in outcome.curve)


def label(outcome: Outcome) -> str:
    """The loss as tables and plots name it."""
    loss = outcome.loss
    if loss == "negative-sampling":
        return "negative sampling " + ("+ log Q" if outcome.corrected else "without log Q")
    return {"softmax": "full softmax", "nce": "NCE"}.get(loss, loss.replace("-", " "))
