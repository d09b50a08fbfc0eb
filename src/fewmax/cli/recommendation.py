"""What a comparison's figures say to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewmax import lm
from fewmax.lm.results import lowest_perplexity

CLOSE = 1.03  # perplexities within this ratio count as equal
FASTER = 1.25  # times within this ratio count as equal
OVERFITTED = (
    "Some runs were better earlier, so the table shows overfitting more than the losses.\n"
    "Lower --seconds or --epochs, or raise --dropout. What follows goes by each run's best point.\n"
)


@dataclass(frozen=True, kw_only=True)
class _Run:
    """`cost` is the time to the full softmax's perplexity, or else the run's own `seconds`."""

    flags: str
    perplexity: float
    seconds: float
    cost: float


def recommend(outcomes: Sequence[lm.Outcome]) -> str:
    """The quickest run near the best perplexity. A tie goes to the full softmax, which is exact."""
    usable = [outcome for outcome in outcomes if outcome.corrected and outcome.validation]
    if not usable:
        return "Recommendation: lower --learning-rate, since every run diverged."
    # With log Q added back, negative sampling is NCE, but for rounding.
    nce_sizes = {outcome.samples for outcome in usable if outcome.loss == "nce"}
    usable = [x for x in usable if not (x.loss == "negative-sampling" and x.samples in nce_sizes)]
    overfits = all(outcome.curve for outcome in usable) and any(
        outcome.curve[-1][1] > CLOSE * lowest_perplexity(outcome) for outcome in usable
    )
    runs = sorted((_measure(outcome, overfits) for outcome in usable), key=lambda x: x.perplexity)
    close = [run for run in runs if run.perplexity <= CLOSE * runs[0].perplexity]
    least = min(run.seconds for run in close)
    choice = next(run for run in close if run.seconds <= FASTER * least)
    for run in close:
        if run.flags == "--loss softmax" and run.cost <= FASTER * choice.cost:
            choice = run
    return (
        f"{OVERFITTED * overfits}Recommendation: train with {choice.flags}\n"
        f"It is the quickest run within {CLOSE - 1:.0%} of the best perplexity."
    )


def _measure(outcome: lm.Outcome, at_its_best: bool) -> _Run:
    """Training keeps the best epoch, so a run that overfits is judged by its best point."""
    assert outcome.validation
    seconds, perplexity = outcome.seconds, outcome.validation.perplexity
    if at_its_best:
        seconds, perplexity = min(outcome.curve, key=lambda point: point[1])
    k = outcome.samples
    return _Run(
        flags=f"--loss {outcome.loss}" + (f" --samples {k}" if k else ""),
        perplexity=perplexity,
        seconds=seconds,
        cost=outcome.seconds_to_softmax or seconds,
    )
