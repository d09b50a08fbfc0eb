"""From the trials to a recommendation."""

import math

from fewmax._core.scores import Scores
from fewmax.diagnosis.results import Trial
from fewmax.losses.base import fused_formula
from fewmax.samplers import InBatch, Sampler

# Rules of thumb: an acceptable error, a ratio of errors that is a plateau, and a useful speed-up.
ENOUGH, LEVELLED_OFF, WORTHWHILE = 0.3, 0.9, 1.5
ROUNDING = 1e-5


def advise(
    trials: tuple[Trial, ...],
    current: Trial,
    exact_seconds: float,
    scores: Scores,
    sampler: Sampler,
    is_encoded: bool,
) -> tuple[int | None, tuple[str, ...]]:
    """The k to use, or None for no sampling, and why. `current` is the trial of `sampler`."""
    if sampler.is_adaptive:
        return _for_screening(trials, current, exact_seconds)
    chosen = next((trial for trial in trials if trial.error <= ENOUGH), None)
    why = None
    if chosen is None:
        chosen, why = _short_of_enough(trials, scores, sampler)
    k, gain = chosen.num_samples, exact_seconds / chosen.seconds
    speed = f"a step is {gain:.1f} times as fast as the exact one"
    if is_encoded:
        gain, speed = math.inf, "the times leave out the encoder, which the exact loss runs V times"
    if gain < WORTHWHILE or 2 * k > sampler.num_classes:
        exact = "FullLogistic" if scores.loss.multi_label else "Softmax"
        return None, (
            f"Don't sample at V = {sampler.num_classes:,}: it takes k = {k:,}, and {speed}. "
            f"Use losses.{exact}(), or no sampler.",
        )
    size = "the batch's own targets" if isinstance(sampler, InBatch) else f"k = {k:,}"
    if why:
        return k, (f"With {size} the gradient is still {chosen.error:.0%} off, and {speed}.", why)
    if chosen is current:
        return k, (f"Keep {size}: {speed}.",)
    return k, (f"{'Raise' if k > current.num_samples else 'You can lower'} k to {k:,}: {speed}.",)


def _for_screening(
    trials: tuple[Trial, ...], current: Trial, exact_seconds: float
) -> tuple[int, tuple[str, ...]]:
    """k matters only with clusters, where it is the size of the draw that is screened."""
    k, gain = current.num_samples, exact_seconds / current.seconds
    if current.noise < ROUNDING:
        return k, ("Keep screening: at this size it takes the exact loss, which is cheaper.",)
    speed = f"a step is {gain:.1f} times as fast as the exact one"
    result = f"the gradient is {current.error:.0%} off, and {speed}."
    if current.error <= ENOUGH:
        return k, (f"Keep screening: {result}",)
    if current.noise > current.bias:
        return k, (f"Raise num_hard in samplers.HardNegatives: {result}",)
    if (better := next((trial for trial in trials if trial.error <= ENOUGH), None)) is not None:
        return better.num_samples, (f"Raise k to {better.num_samples:,}: {result}",)
    return k, (f"Neither a larger k nor a larger num_hard would do much: {result}",)


def for_hard_negatives(
    trials: tuple[Trial, ...], hard: Trial, exact_seconds: float
) -> tuple[str, ...]:
    """The advice to take them, unless a larger k or the exact loss is as good for less."""
    as_good = [trial.seconds for trial in trials if trial.error <= max(ENOUGH, hard.error)]
    if min([*as_good, exact_seconds / WORTHWHILE]) <= hard.seconds:
        return ()
    return (
        f"Screen it, as samplers.HardNegatives(sampler): the gradient is {hard.error:.0%} off, "
        f"and a step is {exact_seconds / hard.seconds:.1f} times as fast as the exact one.",
    )


def _short_of_enough(
    trials: tuple[Trial, ...], scores: Scores, sampler: Sampler
) -> tuple[Trial, str]:
    """The k to use when none is enough, and what might help."""
    last, formula = trials[-1], fused_formula(scores.loss)
    level = next(trial for trial in trials if LEVELLED_OFF * trial.error <= last.error)
    is_logistic = formula is not None and not formula.softmax
    if is_logistic and level.noise < ENOUGH and 4 * level.num_samples <= last.num_samples:
        return level, "A larger k does little: a logistic loss weighs the classes in its own way."
    if isinstance(sampler, InBatch):
        return last, "Take a larger batch, or add other candidates through samplers.Mixed."
    return last, "Try larger sizes with num_samples=, or noise that is closer to the targets."
