"""What a comparison's figures say to do, in a few plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

from fewmax import lm
from fewmax.cli.output import figure

CLOSE = 1.03  # perplexities within this ratio count as equal
FASTER = 1.25  # and times do, within this one
OVERFITTED = (
    "Some runs were better earlier, so the table shows overfitting more than the losses. Lower "
    "--seconds or --epochs, or raise --dropout. What follows goes by each run's best point."
)


class _Run(NamedTuple):
    outcome: lm.Outcome
    perplexity: float
    seconds: float

    @property
    def flags(self) -> str:
        k = self.outcome.samples
        return f"--loss {self.outcome.loss}" + ("" if k is None else f" --samples {k}")

    @property
    def cost(self) -> float:
        """The time to the full softmax's perplexity, or else to its own."""
        return self.outcome.seconds_to_softmax or self.seconds


def recommend(outcomes: Sequence[lm.Outcome]) -> list[str]:
    """Paragraphs. The choice is the quickest of the runs that are close to the best perplexity."""
    usable = [each for each in outcomes if each.corrected and each.validation]
    if not usable:
        return ["Recommendation: lower --learning-rate, since every run diverged."]
    usable = [each for each in usable if not any(_repeats(each, other) for other in usable)]
    overfits = all(each.curve for each in usable) and any(
        each.curve[-1][1] > CLOSE * each._lowest for each in usable
    )
    runs = sorted((_measure(each, overfits) for each in usable), key=lambda run: run.perplexity)
    full = next((run for run in runs if run.outcome.samples is None), None)
    sampled = [run for run in runs if run is not full]
    choice = _choose(runs, full)

    if full is None:
        has_diverged = any(each.samples is None for each in outcomes)
        reason = _among_sampled(choice, runs) + (
            " The full softmax diverged, so lower --learning-rate to see whether sampling pays."
            if has_diverged
            else " Add softmax to --loss to see whether sampling pays."
        )
    elif choice is not full:
        reason = _for_sampling(choice, full)
        reason += "" if choice is sampled[0] else f" {_among_sampled(choice, sampled)}"
    elif sampled:
        reason = _for_the_full_softmax(full, sampled[0])
    else:
        reason = "No sampled run finished, so there is nothing to compare it with."
    return [OVERFITTED] * overfits + [f"Recommendation: train with {choice.flags}", reason]


def _repeats(outcome: lm.Outcome, nce: lm.Outcome) -> bool:
    """On the same steps, negative sampling with log Q added back is NCE, but for rounding."""
    assert outcome.validation
    assert nce.validation
    is_pair = (outcome.loss, nce.loss, outcome.samples) == ("negative-sampling", "nce", nce.samples)
    return is_pair and 1.001 * outcome.validation.perplexity > nce.validation.perplexity


def _choose(runs: list[_Run], full: _Run | None) -> _Run:
    """`runs` has the lowest perplexity first. A tie goes to the full softmax, which is exact."""
    close = [run for run in runs if run.perplexity <= CLOSE * runs[0].perplexity]
    if not (sampled := [run for run in close if run is not full]):
        return runs[0]
    least = min(run.seconds for run in sampled)
    best = next(run for run in sampled if run.seconds <= FASTER * least)
    return full if full and full in close and full.cost <= FASTER * best.cost else best


def _measure(outcome: lm.Outcome, at_its_best: bool) -> _Run:
    """Training keeps the best epoch, so the end of a run that overfits is beside the point."""
    if at_its_best:
        seconds, perplexity = min(outcome.curve, key=lambda point: point[1])
        return _Run(outcome, perplexity, seconds)
    assert outcome.validation
    return _Run(outcome, outcome.validation.perplexity, outcome.seconds)


def _beside(run: _Run, other: _Run) -> str:
    return f"{figure(run.perplexity, 1, 10)} against {figure(other.perplexity, 1, 10)}"


def _times(ratio: float) -> str:
    return f"{figure(ratio, 1, 3 if ratio < 1000 else 7)} times"


def _among_sampled(choice: _Run, runs: list[_Run]) -> str:
    if len(runs) == 1:
        return "It is the only run to choose from."
    if choice is runs[0]:
        return f"It has the lowest perplexity, {_beside(choice, runs[1])} for the next best."
    return (
        f"It is close to the best sampled run, {_beside(choice, runs[0])}, "
        f"and {_times(runs[0].seconds / choice.seconds)} as fast."
    )


def _for_sampling(choice: _Run, full: _Run) -> str:
    reason = f"Its perplexity is {_beside(choice, full)} for the full softmax"
    if (ratio := full.cost / choice.cost) < FASTER:
        return f"{reason}."
    if choice.outcome.seconds_to_softmax:
        return f"{reason}, whose best it matches {_times(ratio)} as fast."
    return f"{reason}, and it gets there {_times(ratio)} as fast."


def _for_the_full_softmax(full: _Run, rival: _Run) -> str:
    figures = f"The best sampled run has a perplexity of {_beside(rival, full)}"
    if (ratio := full.cost / rival.cost) <= FASTER:
        return f"Sampling does not pay here. {figures}, and saves little or no time."
    return (
        f"{figures}, though it is {_times(ratio)} as fast. If time matters, try a larger "
        "--samples, or more --epochs for the sampled loss."
    )
