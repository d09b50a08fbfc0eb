"""From the trials to a recommendation."""

import math

from fewmax.diagnosis.results import Trial
from fewmax.head import EncodedHead, Head
from fewmax.losses.base import fused_formula
from fewmax.samplers import HardNegatives, InBatch

# Rules of thumb: an acceptable error, a ratio of errors that is a plateau, and a useful speed-up.
ENOUGH, LEVELLED_OFF, WORTHWHILE = 0.3, 0.9, 1.5
ROUNDING = 1e-5


def advise(
    trials: tuple[Trial, ...], own: Trial, exact_seconds: float, head: Head
) -> tuple[int | None, tuple[str, ...]]:
    if isinstance(head.sampler, HardNegatives):
        return _for_screening(trials, own, exact_seconds)
    chosen = next((trial for trial in trials if trial.error <= ENOUGH), None)
    why = None
    if chosen is None:
        chosen, why = _short_of_enough(trials, head)
    k, gain = chosen.num_samples, exact_seconds / chosen.seconds
    speed = f"a step is {gain:.1f} times as fast as the exact one"
    if isinstance(head, EncodedHead):
        gain, speed = math.inf, "the times leave out the encoder, which the exact loss runs V times"
    if gain < WORTHWHILE or 2 * k > head.num_classes:
        exact = "FullLogistic" if head.loss.multi_label else "Softmax"
        return None, (
            f"Don't sample at V = {head.num_classes:,}: it takes k = {k:,}, and {speed}. "
            f"Use losses.{exact}(), or no sampler.",
        )
    size = "the batch's own targets" if isinstance(head.sampler, InBatch) else f"k = {k:,}"
    if why:
        return k, (f"With {size} the gradient is still {chosen.error:.0%} off, and {speed}.", why)
    if chosen is own:
        return k, (f"Keep {size}: {speed}.",)
    return k, (f"{'Raise' if k > own.num_samples else 'You can lower'} k to {k:,}: {speed}.",)


def _for_screening(
    trials: tuple[Trial, ...], own: Trial, exact_seconds: float
) -> tuple[int, tuple[str, ...]]:
    """k matters only with clusters, where it is the size of the draw that is screened."""
    k, gain = own.num_samples, exact_seconds / own.seconds
    if own.noise < ROUNDING:
        return k, ("Keep screening: at this size it takes the exact loss, which is cheaper.",)
    speed = f"a step is {gain:.1f} times as fast as the exact one"
    result = f"the gradient is {own.error:.0%} off, and {speed}."
    if own.error <= ENOUGH:
        return k, (f"Keep screening: {result}",)
    if own.noise > own.bias:
        return k, (f"Raise num_hard in samplers.HardNegatives: {result}",)
    if (better := next((each for each in trials if each.error <= ENOUGH), None)) is not None:
        return better.num_samples, (f"Raise k to {better.num_samples:,}: {result}",)
    return k, (f"Neither a larger k nor a larger num_hard would do much: {result}",)


def for_hard_negatives(
    trials: tuple[Trial, ...], hard: Trial, exact_seconds: float
) -> tuple[str, ...]:
    """The advice to take them, unless a larger k or the exact loss is as good for less."""
    as_good = [each.seconds for each in trials if each.error <= max(ENOUGH, hard.error)]
    if min([*as_good, exact_seconds / WORTHWHILE]) <= hard.seconds:
        return ()
    return (
        f"Screen it, as samplers.HardNegatives(sampler): the gradient is {hard.error:.0%} off, "
        f"and a step is {exact_seconds / hard.seconds:.1f} times as fast as the exact one.",
    )


def _short_of_enough(trials: tuple[Trial, ...], head: Head) -> tuple[Trial, str]:
    """The k to use when none is enough, and what might help."""
    last, formula = trials[-1], fused_formula(head.loss)
    level = next(trial for trial in trials if LEVELLED_OFF * trial.error <= last.error)
    is_logistic = formula is not None and not formula.softmax
    if is_logistic and level.noise < ENOUGH and 4 * level.num_samples <= last.num_samples:
        return level, "A larger k does little: a logistic loss weighs the classes in its own way."
    if isinstance(head.sampler, InBatch):
        return last, "Take a larger batch, or add other candidates through samplers.Mixed."
    return last, "Try larger sizes with num_samples=, or noise that is closer to the targets."
