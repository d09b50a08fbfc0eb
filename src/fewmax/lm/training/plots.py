"""The three plots of a comparison. They need the `plots` extra."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fewmax.lm.results import Outcome, label, lowest_perplexity

PICTURES = ("perplexity-against-time.png", "perplexity-against-k.png", "log-z.png")
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = {
    "softmax": "black",
    "nce": "#0072B2",
    "negative-sampling": "#D55E00",
    "sampled-softmax": "#009E73",
    "sampled-logistic": "#CC79A7",
}
MARKERS = dict(zip(COLOURS, "*os^v", strict=True))


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def draw(outcomes: Sequence[Outcome], folder: Path) -> None:
    from matplotlib.figure import Figure

    converged = [outcome for outcome in outcomes if outcome.validation]
    for name, picture in zip(PICTURES, (_against_time, _against_k, _log_z), strict=True):
        figure = Figure(figsize=(8, 4.5), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        if converged:
            picture(axes, converged)
        figure.savefig(folder / name)


def _style(outcome: Outcome) -> dict[str, Any]:
    line = "-" if outcome.corrected else ":"
    style = {"color": COLOURS[outcome.loss], "linestyle": line, "marker": MARKERS[outcome.loss]}
    if outcome.loss == "negative-sampling" and outcome.corrected:  # it would hide NCE's line
        return style | {"linestyle": (0, (3, 3)), "markerfacecolor": "none"}
    return style


def _by_label(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    return {
        name: [outcome for outcome in outcomes if label(outcome) == name]
        for name in dict.fromkeys(label(outcome) for outcome in outcomes)
    }


def _log_scale(axis: Any) -> None:
    """Label a log axis with plain numbers, and enough of them however narrow the range is."""
    from matplotlib import ticker

    low, high = axis.get_data_interval()
    steps = (1,) if high > 1000 * low else (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 4, 5, 7)
    is_narrow = high < 2 * low
    axis.set_major_locator(ticker.MaxNLocator(6) if is_narrow else ticker.LogLocator(subs=steps))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())
    axis.grid(alpha=0.25)


def _with_k(outcome: Outcome) -> str:
    return label(outcome) + ("" if outcome.samples is None else f", k = {outcome.samples:,}")


def _against_time(axes: Any, outcomes: Sequence[Outcome]) -> None:
    """Each loss at its best k, with its other sizes faint."""
    for runs in _by_label(outcomes).values():
        best = min(runs, key=lambda run: run.validation.perplexity if run.validation else 0)
        for run in (run for run in runs if run.curve):
            look = {"label": _with_k(run), "markersize": 4}
            look = look if run is best else {"alpha": 0.25, "linewidth": 1, "marker": ""}
            axes.plot(*zip(*run.curve, strict=True), **_style(run) | look)
            if run.samples is None:
                axes.axhline(
                    lowest_perplexity(run), color="grey", linestyle="--", linewidth=1, zorder=0
                )
    axes.set(xscale="log", yscale="log", xlabel="seconds of training", ylabel="exact perplexity")
    axes.set_title("Perplexity against time: each loss at its best k, and faintly at the others")
    _log_scale(axes.xaxis)
    _log_scale(axes.yaxis)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _against_k(axes: Any, outcomes: Sequence[Outcome]) -> None:
    for name, runs in _by_label(outcomes).items():
        points = [(run.samples, run.validation.perplexity) for run in runs if run.validation]
        if runs[0].samples is None:
            axes.axhline(points[0][1], color=COLOURS[runs[0].loss], linestyle="--", label=name)
        else:
            axes.plot(*zip(*points, strict=True), label=name, **_style(runs[0]))
    sizes = sorted({outcome.samples for outcome in outcomes if outcome.samples})
    axes.set(xscale="log", yscale="log", xlabel="candidates, k", ylabel="exact perplexity")
    axes.set_title("Final perplexity against k")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    _log_scale(axes.yaxis)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _log_z(axes: Any, outcomes: Sequence[Outcome]) -> None:
    rows = [outcome for runs in _by_label(outcomes).values() for outcome in runs]
    axes.figure.set_figheight(max(3, 1.2 + 0.3 * len(rows)))
    for row, outcome in enumerate(rows):
        lowest, low, median, high, highest = outcome.log_z_percentiles
        colour = COLOURS[outcome.loss]
        axes.hlines([row, row], [lowest, low], [highest, high], colour, linewidths=[1.5, 7])
        axes.plot(median, row, "|", color=colour, markersize=13)
    axes.axvline(0, color="grey", linestyle="--", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rows)), [_with_k(outcome) for outcome in rows])
    axes.invert_yaxis()
    axes.set_xlabel("log Z over the validation text: the middle 50% and 90%")
    axes.figure.suptitle("Scores are log-probabilities only where log Z is 0")
