"""Quality against time at a large V, with static draws and with hard negatives, and the step in V.

    python benchmarks/hard_negatives.py quality related.txt.xz 1024 16384 hard-1024 [--picture PNG]
    python benchmarks/hard_negatives.py step

A draw is k, or hard-k for `HardNegatives` around it, with nce- or nce-learned- in front for that
loss. Name a draw again for another seed. The runs take turns, so that drift slows them all alike.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import related
import torch
from common import describe_machine, print_table
from matplotlib import ticker
from matplotlib.figure import Figure
from steps import Step, Task, zipf

import fewmax
from fewmax import losses, samplers
from fewmax.samplers.cluster_tree import Level

TURN, CLASSES, ROUNDS = 20, (100_000, 1_000_000, 10_000_000), 10
Results = list[tuple[str, float, float, float]]  # the draw, seconds, perplexity and NDCG


def new_model(data: related.Data, draw: str) -> related.Model:
    *words, k = draw.split("-")
    sampler = samplers.Unigram(data.counts(), int(k))
    return related.Model(
        data.num_classes,
        sampler=samplers.HardNegatives(sampler) if "hard" in words else sampler,
        loss=losses.NCE("learned" if "learned" in words else 0.0) if "nce" in words else None,
    )


def quality(arguments: argparse.Namespace) -> None:
    data, draws = related.load(arguments.file, arguments.min_count), arguments.draws
    print(f"V = {data.num_classes:,}, {len(data.train):,} examples\n", flush=True)
    for draw in set(draws):  # compiles the kernels
        related.train(new_model(data, draw), data.train, steps=2)
    models, randoms, seconds = [], [], [0.0] * len(draws)
    for index, draw in enumerate(draws):
        torch.manual_seed(draws[:index].count(draw))
        models.append(new_model(data, draw))
        randoms.append(torch.get_rng_state())
    steps = arguments.epochs * (len(data.train) // related.BATCH)
    runs = [related.timed_steps(model, data.train, steps=steps) for model in models]
    for _, (index, run) in itertools.product(range(0, steps, TURN), enumerate(runs)):
        torch.set_rng_state(randoms[index])
        seconds[index] += sum(itertools.islice(run, TURN))
        randoms[index] = torch.get_rng_state()
    results, rows = [], []
    for draw, model, spent in zip(draws, models, seconds, strict=True):
        perplexity, ndcg = related.evaluate(model, data.held_out)
        results.append((draw, spent, perplexity, ndcg))
        rows.append([draw, f"{perplexity:.1f}", f"{ndcg:.4f}", f"{spent:.0f}", log_z(model, data)])
    print_table(["draw", "perplexity", "NDCG@10", "seconds of CPU", "log Z"], rows)
    if arguments.picture:
        draw_picture(results, data.num_classes, arguments.picture)


@torch.no_grad()
def log_z(model: related.Model, data: related.Data) -> str:
    """Over the classes that training did not exclude."""
    if not model.head.self_normalized:
        return ""
    context = data.held_out[:1000, :-1]
    log_probs, best = model.head.topk(model(context), 1, exclude=context)
    sums = model.head.score(model(context), best) - log_probs
    return f"{sums.mean():+.2f} ± {sums.std():.2f}"


def draw_picture(results: Results, num_classes: int, path: Path) -> None:
    figure = Figure((8, 3.4), layout="constrained")
    kinds = {"sampled softmax": (False, "#555555"), "with HardNegatives": (True, "#0072b2")}
    measures = {"perplexity (lower is better)": 2, "NDCG@10 (higher is better)": 3}
    for axes, (measure, column) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        for name, (is_hard, colour) in kinds.items():
            runs = sorted(
                (run for run in results if ("hard" in run[0]) == is_hard), key=lambda run: run[1]
            )
            points = [(run[1], run[column]) for run in runs]
            axes.semilogx(*zip(*points, strict=True), "o-", color=colour, label=name)
            for index, (run, point) in enumerate(zip(runs, points, strict=True)):
                if is_hard and 0 < index < len(runs) - 1:  # these lie close together
                    continue
                is_left = is_hard and index == 0
                place = (-7, -3) if is_left else (7, 3 if column == 2 else -10)
                style = {"color": colour, "fontsize": "small", "ha": "right" if is_left else "left"}
                label = f"k = {int(run[0].rpartition('-')[2]):,}"
                axes.annotate(label, point, place, textcoords="offset points", **style)
        axes.set(xlabel="seconds of CPU to train", ylabel=measure)
        axes.margins(0.25, 0.12)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter="{x:,.0f}", minor_formatter=ticker.NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False, loc="upper right")
    figure.suptitle(f"A recommender of V = {num_classes:,} items, which samples k for each batch")
    figure.savefig(path, dpi=130, metadata={"Software": None})


def step_with_full_clusters(task: Task) -> Step:
    """As after a sweep, which would take long. Random clusters share no rows in the cache."""
    sampler = samplers.HardNegatives(samplers.Unigram(zipf(task.classes), task.samples))
    head = fewmax.Head(task.dim, task.classes, sampler=sampler, sparse=True)
    levels = sampler._tree_for(head.weight).levels
    for index, level in enumerate(levels):
        order = torch.randperm(len(level.slots) - 1)
        slots = order // level.size * level.capacity + order % level.size
        directions = torch.nn.functional.normalize(torch.randn_like(level.centroids))
        levels[index] = Level(slots, directions, level.size)
    optimizer = fewmax.optim.AdamW(head.parameters())
    head(torch.randn(1, task.dim), torch.tensor([0])).backward()
    optimizer.step()
    for state in optimizer.state.values():  # a long run has faulted in its pages
        for each in state.values():
            each.add_(0)
    return Step(task, head, optimizer)


def step(_: argparse.Namespace) -> None:
    steps = {
        size: step_with_full_clusters(Task(related.BATCH, related.DIM, size, 1024))
        for size in CLASSES
    }
    times: dict[int, list[float]] = {size: [] for size in CLASSES}
    for turn, (size, take), _ in itertools.product(range(-1, ROUNDS), steps.items(), range(8)):
        take.hidden.data.normal_()
        began = time.process_time()
        take()
        times[size] += [1000 * (time.process_time() - began)] * (turn >= 0)
    means = {size: statistics.mean(each) for size, each in times.items()}
    rows = [
        [f"{size:,}", f"{mean:.1f}", f"{mean / means[CLASSES[0]]:.2f}×", f"{max(times[size]):.1f}"]
        for size, mean in means.items()
    ]
    print_table(["V", "mean ms of CPU a step", "against the first", "the longest step"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("step").set_defaults(run=step)
    part = parts.add_parser("quality")
    part.set_defaults(run=quality)
    part.add_argument("file", type=Path)
    part.add_argument("draws", nargs="+")
    part.add_argument("--min-count", type=int, default=5)
    part.add_argument("--epochs", type=int, default=related.EPOCHS)
    part.add_argument("--picture", type=Path)
    given = parser.parse_args()
    torch.set_flush_denormal(True)
    print(describe_machine(), end="\n\n")
    given.run(given)
