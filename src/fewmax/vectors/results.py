"""Results and training events of word vectors."""

from dataclasses import dataclass

from fewmax.vectors.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Start:
    """The event before training begins. A resumed run has finished `epoch` epochs.

    `train_tokens` counts the whole text. Of them, `rare_tokens` are left out: the uses of
    `rare_words` words that occur fewer than `settings.min_count` times. A run from `init` has its
    `old_words`, and adds `new_words`. A run that had already finished uses no `threads`.
    """

    settings: Settings
    vocabulary_size: int
    train_tokens: int
    rare_words: int
    rare_tokens: int
    epoch: int
    device: str
    threads: int
    old_words: int = 0
    new_words: int = 0


@dataclass(frozen=True, kw_only=True)
class Progress:
    """The event during an epoch.

    `done` runs from 0 to 1 over all epochs. Speeds count tokens before subsampling.
    """

    epoch: int
    done: float
    tokens_per_second: float
    seconds_left: float


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The event after each epoch. Unless it is the last, its checkpoint is saved.

    `loss` is the mean over its `examples`, each a target with its negatives. It is None if
    subsampling left a tiny text no example.
    """

    epoch: int
    loss: float | None
    examples: int
    tokens_per_second: float


@dataclass(frozen=True, kw_only=True)
class PairEvaluation:
    """Spearman's correlation of cosines with ratings, on the `covered` of `total` pairs.

    It is None where too few pairs are covered to rank.
    """

    spearman: float | None
    covered: int
    total: int


@dataclass(frozen=True, kw_only=True)
class AnalogyEvaluation:
    """Accuracy on the `covered` of `total` analogies. It is None if none is covered."""

    accuracy: float | None
    covered: int
    total: int
    sections: dict[str, "AnalogyEvaluation"]
