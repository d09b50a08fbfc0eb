"""Run the code of the lesson step by step, and draw what each model converged to.

    python docs/lesson/run.py build/lesson

Name docs/lesson as the folder to redraw the page's own pictures. It needs the `plots` extra.
"""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from fewmax.cli import status

PAGE = Path(__file__).parent.with_suffix(".md")
RIGHT, WRONG, TRUTH = "#0072B2", "#D55E00", "#CCCCCC"
SHOPPERS = 200


def _panels(count: int, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(9, 2.9), dpi=110, layout="constrained")
    panels = figure.subplots(1, count, **options)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _beside_truth(
    axes: Any, p: Tensor, title: str, model: Tensor, label: str, theory: Tensor | None = None
) -> None:
    """The colour follows the result: blue if the model is near the truth."""
    words, colour = range(len(p)), RIGHT if (model - p).abs().sum() < 0.1 else WRONG
    axes.bar(words, p, width=0.85, color=TRUTH, label="truth p")
    axes.plot(words, model, "o-", color=colour, markersize=3, linewidth=0.7, label=label)
    if theory is not None:
        axes.plot(words, theory, "k--", linewidth=1, label="theory")
    axes.set(title=title, xlabel="word", ylim=(0, 1.3 * max(p.max(), model.max())))
    axes.legend(frameon=False, loc="upper right", handlelength=1.2, borderaxespad=0)


def softmax(run: SimpleNamespace) -> Figure:
    figure, (left, right) = _panels(2)
    left.bar(run.words, -run.gradient, color=[RIGHT if g < 0 else WRONG for g in run.gradient])
    left.set(title="one example moves all V scores", xlabel="word", ylabel="− gradient")
    left.annotate("the target", (21, 0.85), color=RIGHT)
    left.annotate("every other word", (28, 0.05), color=WRONG)
    _beside_truth(right, run.p, "full softmax", run.full, "softmax(s)")
    return figure


def nce(run: SimpleNamespace) -> Figure:
    figure, (left, middle, right) = _panels(3)
    z = run.x[2].exp()
    estimated = run.bell(run.x).exp() / z
    _beside_truth(left, run.p, f"rigid bell, Z estimated: {z:.1f}", estimated, "exp s / Z")
    _beside_truth(middle, run.p, "rigid bell, Z = 1", run.rigid, "exp s")
    _beside_truth(right, run.p, "free scores, Z = 1", run.free, "exp s")
    return figure


def negative_sampling(run: SimpleNamespace) -> Figure:
    figure, (left, middle, right) = _panels(3)
    expected = run.k * run.q
    _beside_truth(left, run.p, "k·q = 1: the same as NCE", run.as_nce, "exp s")
    _beside_truth(middle, run.p, "k·q ≠ 1: learns p / (k·q)", run.ratio, "exp s", run.p / expected)
    _beside_truth(right, run.p, "multiplied back", run.ratio * expected, "k·q · exp s")
    return figure


def sampled_softmax(run: SimpleNamespace) -> Figure:
    figure, (left, right) = _panels(2)
    tilted = run.p / run.q / (run.p / run.q).sum()
    _beside_truth(left, run.p, "sampled softmax, with log Q", run.corrected, "softmax(s)")
    _beside_truth(right, run.p, "without log Q", run.uncorrected, "softmax(s)", tilted)
    return figure


@torch.no_grad()
def on_own_shelf(run: SimpleNamespace, head: Any) -> Tensor:
    """Exact probabilities at the first shelves, (shoppers, 8), in the order of the first taste."""
    shelves = torch.arange(SHOPPERS)
    log_probs = head.log_prob(run.shelves[shelves] + run.tastes[0])
    return log_probs.view(SHOPPERS, -1, 8)[shelves, shelves].exp()


def hard_negatives(run: SimpleNamespace) -> Figure:
    figure, panels = _panels(2, sharey=True)
    figure.set_figheight(3.6)
    looks = (("static draw", run.static, WRONG), ("with hard negatives", run.hard, RIGHT))
    for axes, (name, head, colour), perplexity in zip(panels, looks, run.perplexity, strict=True):
        places = range(1, 9)
        axes.plot(places, on_own_shelf(run, head).T, color=colour, alpha=0.13, linewidth=1)
        axes.plot(places, run.liking, "ko--", markersize=5, linewidth=1.5, label="truth")
        axes.plot([], color=colour, linewidth=1, label="the model, for one shopper")
        axes.set(title=f"{name}: perplexity {perplexity:.1f}", ylim=(0, 1))
        axes.set(xlabel="the shelf's items, the favourite first", xticks=places)
        axes.legend(frameon=False, loc="upper right")
    panels[0].set_ylabel("exact probability")
    return figure


PICTURES: dict[str, Callable[[SimpleNamespace], Figure]] = {
    "1-softmax.png": softmax,
    "2-nce.png": nce,
    "3-negative-sampling.png": negative_sampling,
    "4-sampled-softmax.png": sampled_softmax,
    "5-hard-negatives.png": hard_negatives,
}


def main(folder: Path) -> SimpleNamespace:
    """Returns the names that the lesson has defined."""
    folder.mkdir(parents=True, exist_ok=True)
    steps = re.findall(r"^## (\d.*?)$.*?```python\n(.*?)```", PAGE.read_text("utf-8"), re.M | re.S)
    run = SimpleNamespace()
    for (title, code), (name, picture) in zip(steps, PICTURES.items(), strict=True):
        print(f"\n{title}", flush=True)
        exec(compile(code, f"<{title}>", "exec"), vars(run))
        picture(run).savefig(folder / name, metadata={"Software": None})
        print(f"drew {folder / name}", flush=True)
    return run


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with status.showing():
        main(Path(sys.argv[1]))
