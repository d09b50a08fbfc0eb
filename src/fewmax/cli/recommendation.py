"""What a comparison's figures say to do, in a few plain sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

from fewmax import lm
from fewmax.cli.output import figure
from fewmax.lm.results import lowest_perplexity

CLOSE = 1.03  # perplexities within this ratio count as equal
FASTER = 1.25  # times within this ratio count as equal
OVERFITTED = (
    "Some runs were better earlier, so the table shows overfitting more than the losses. Lower "
    "--seconds or --epochs, or raise --dropout. What follows goes by each run's best point."
)


@dataclass(frozen=True, kw_only=True)
class _Run:
    """`cost` is the time to the full softmax's perplexity, or else the run's own `seconds`."""

    flags: str
    is_sampled: bool
    perplexity: float
    seconds: float
    cost: float


def recommend(outcomes: Sequence[lm.Outcome]) -> list[str]:
    """Paragraphs. The choice is the quickest of the runs that are close to the best perplexity."""
    usable = [outcome for outcome in outcomes if outcome.corrected and outcome.validation]
    if not usable:
        return ["Recommendation: lower --learning-rate, since every run diverged."]
    # With log Q added back, negative sampling is NCE, but for rounding.
    nce_sizes = {outcome.samples for outcome in usable if outcome.loss == "nce"}
    usable = [x for x in usable if not (x.loss == "negative-sampling" and x.samples in nce_sizes)]
    overfits = all(outcome.curve for outcome in usable) and any(
        outcome.curve[-1][1] > CLOSE * lowest_perplexity(outcome) for outcome in usable
    )
    runs = sorted((_measure(outcome, overfits) for outcome in usable), key=lambda x: x.perplexity)
    full = next((run for run in runs if not run.is_sampled), None)
    choice = _choose(runs, full)
    best_other = next((run for run in runs if run.is_sampled and run is not choice), None)
    others = [_compare(choice, run) for run in (full, best_other) if run and run is not choice]
    opening = f"Its perplexity is {figure(choice.perplexity, 1, 10)} against "
    reasons = [opening + ", and ".join(others) + "."] if others else []
    if choice is full and best_other:
        is_slower = choice.cost > FASTER * best_other.cost
        reasons.append(
            "If time matters, try a larger --samples, or more --epochs for the sampled loss."
            if is_slower
            else "Sampling does not pay here."
        )
    elif full is None:
        has_diverged = any(outcome.samples is None for outcome in outcomes)
        step = "Lower --learning-rate" if has_diverged else "Add softmax to --loss"
        reasons.append(f"{step} to see whether sampling beats the full softmax.")
    reason = " ".join(reasons) or "No sampled run finished, so there is nothing to compare it with."
    return [OVERFITTED] * overfits + [f"Recommendation: train with {choice.flags}", reason]


def _measure(outcome: lm.Outcome, at_its_best: bool) -> _Run:
    """Training keeps the best epoch, so a run that overfits is judged by its best point."""
    assert outcome.validation
    seconds, perplexity = outcome.seconds, outcome.validation.perplexity
    if at_its_best:
        seconds, perplexity = min(outcome.curve, key=lambda point: point[1])
    k = outcome.samples
    return _Run(
        flags=f"--loss {outcome.loss}" + (f" --samples {k}" if k else ""),
        is_sampled=outcome.loss != "softmax",
        perplexity=perplexity,
        seconds=seconds,
        cost=outcome.seconds_to_softmax or seconds,
    )


def _choose(runs: list[_Run], full: _Run | None) -> _Run:
    """`runs` has the lowest perplexity first. A tie goes to the full softmax, which is exact."""
    close = [run for run in runs if run.perplexity <= CLOSE * runs[0].perplexity]
    if not (sampled := [run for run in close if run.is_sampled]):
        return runs[0]
    least = min(run.seconds for run in sampled)
    best = next(run for run in sampled if run.seconds <= FASTER * least)
    return full if full and full in close and full.cost <= FASTER * best.cost else best


def _compare(choice: _Run, other: _Run) -> str:
    is_among_sampled = choice.is_sampled and other.is_sampled
    ratio = other.seconds / choice.seconds if is_among_sampled else other.cost / choice.cost
    time = f"{figure(ratio, 1 if ratio > 1 else 2, 7)} times as long"
    return (
        f"{figure(other.perplexity, 1, 10)} for {other.flags}, "
        f"which takes {'about as long' if 1 / FASTER <= ratio <= FASTER else time}"
    )
