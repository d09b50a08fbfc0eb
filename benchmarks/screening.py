"""The default head beside the full softmax: quality against time, and the time of a step.

    python -m benchmarks.screening quality related.txt.xz full scan clusters 1024 [--picture PNG]
    python -m benchmarks.screening lstm wiki.train.tokens wiki.valid.tokens
    python -m benchmarks.screening sizes
    python -m benchmarks.screening classes

A run of `quality` is one of DRAWS, or k for a plain draw. `bare-` in front takes no counts, and
`nce-` that loss. Name a run again for another seed. The runs take turns, so that drift slows them
all alike. `--full PERPLEXITY NDCG` gives the results of an earlier whole run of `full`, which then
takes only three steps in each turn. The fastest of them gives its time.
"""

import argparse
import itertools
import lzma
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib import ticker
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import fewmax
from benchmarks import related
from benchmarks.common import describe_machine, print_table, spare_peers_page_faults
from fewmax import losses, samplers
from fewmax._kernels import backends
from fewmax.samplers.hard_negatives import NUM_SAMPLES, clustered, default_sampler, upkeep
from fewmax.samplers.hard_negatives.sampler import MEMORY

DRAWS = {
    "full": "the full softmax",
    "scan": "screening every class",
    "clusters": "screening with clusters",
}
TURN = 30  # steps
Results = list[tuple[str, float, float, float]]  # the run, seconds, perplexity and NDCG


def new_model(data: related.Data, run: str) -> related.Model:
    (*words, kind), size = run.split("-"), data.num_classes
    counts = torch.ones(size) if "bare" in words else data.counts()
    if kind == "clusters":
        base = samplers.Unigram(counts, NUM_SAMPLES)
        sampler = samplers.HardNegatives(
            samplers.Online(size, NUM_SAMPLES, memory=MEMORY) if "bare" in words else base
        )
    else:  # a stratified draw of every class is the fastest exact loss that takes `exclude`
        sampler = samplers.Unigram(counts, size if kind in DRAWS else int(kind))
    model = related.Model(size, sampler=sampler, loss=losses.NCE() if "nce" in words else None)
    if kind == "scan":  # the counts have set the first bias
        model.head.sampler = default_sampler(size, None)
    return model


def quality(arguments: argparse.Namespace) -> None:
    data, names = related.load(arguments.file, arguments.min_count), arguments.runs
    print(f"V = {data.num_classes:,}, {len(data.train):,} examples\n", flush=True)
    for name in set(names):  # compiles the kernels
        related.train(new_model(data, name), data.train, steps=2)
    models, randoms, seconds = [], [], [0.0] * len(names)
    for index, name in enumerate(names):
        torch.manual_seed(arguments.seed + names[:index].count(name))
        models.append(new_model(data, name))
        randoms.append(torch.get_rng_state())
    steps = related.EPOCHS * (len(data.train) // related.BATCH)
    runs = [related.timed_steps(model, data.train, steps=steps) for model in models]
    for start, (index, run) in itertools.product(range(0, steps, TURN), enumerate(runs)):
        torch.set_rng_state(randoms[index])
        if names[index] == "full" and arguments.full:
            seconds[index] += min(itertools.islice(run, 3)) * min(TURN, steps - start)
        else:
            seconds[index] += sum(itertools.islice(run, TURN))
        randoms[index] = torch.get_rng_state()
    results, rows = [], []
    for name, model, spent in zip(names, models, seconds, strict=True):
        known = arguments.full if name == "full" else None
        perplexity, ndcg = known or related.evaluate(model, data.held_out)
        results.append((name, spent, perplexity, ndcg))
        figures = [f"{perplexity:.1f}", f"{ndcg:.4f}", f"{spent:.0f}"]
        context = data.held_out[:200]
        rows.append([name, *figures, pool_share(model.head, model(context[:, :-1]), context)])
    print_table(["run", "perplexity", "NDCG@10", "seconds of CPU", "in the clusters"], rows)
    if arguments.picture:
        draw_picture(results, data.num_classes, arguments.picture)


@torch.no_grad()
def pool_share(head: fewmax.Head, hidden: Tensor, left_out: Tensor) -> str:
    """The share of the negatives' probability that an example's clusters hold."""
    if (tree := getattr(head.sampler, "_tree", None)) is None:
        return ""
    wanted, level = torch.ones(len(hidden), dtype=torch.bool), tree.levels[0]
    members = level.members[tree.search(backends.select(hidden), hidden, wanted, clustered.PROBES)]
    shares = []
    for query, own, gone in zip(hidden, members.flatten(1).long(), left_out, strict=True):
        scores = F.linear(query, head.weight, head.bias).index_fill_(0, gone, -torch.inf)
        shares.append(float(scores.softmax(0)[own[own >= 0]].sum()))
    return f"{statistics.mean(shares):.0%}"


def draw_picture(results: Results, num_classes: int, path: Path) -> None:
    figure = Figure((8, 3.4), layout="constrained")
    colours = {"full": "#000000", "scan": "#009e73", "clusters": "#0072b2"}
    plain = sorted((run for run in results if run[0].isdigit()), key=lambda run: run[1])
    measures = {"perplexity (lower is better)": 2, "NDCG@10 (higher is better)": 3}
    for axes, (measure, column) in zip(figure.subplots(1, 2), measures.items(), strict=True):
        line = ([run[1] for run in plain], [run[column] for run in plain])
        axes.semilogx(*line, "o-", color="#888888", label="sampled softmax, k negatives")
        for run, point in zip(plain, zip(*line, strict=True), strict=True):
            style = {"textcoords": "offset points", "fontsize": "small", "color": "#666666"}
            axes.annotate(f"k = {int(run[0]):,}", point, (7, 3 if column == 2 else -10), **style)
        for name, colour in colours.items():
            own = [(run[1], run[column]) for run in results if run[0] == name]
            mean = [statistics.mean(each) for each in zip(*own, strict=True)]
            axes.plot(*mean, "s" if name == "full" else "o", color=colour, label=DRAWS[name])
        axes.set(xlabel="seconds of CPU to train", ylabel=measure)
        axes.margins(0.12)
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axes.xaxis.set(major_formatter="{x:,.0f}", minor_formatter=ticker.NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(frameon=False, loc="upper right", fontsize="small")
    figure.suptitle(f"Two epochs of a recommender with {num_classes:,} items")
    figure.savefig(path, dpi=130, metadata={"Software": None})


def lstm(arguments: argparse.Namespace) -> None:
    """One epoch of an LSTM of 64, in 64 streams of 35 words, from a uniform start."""
    texts = []
    for path in (arguments.train, arguments.valid):
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as file:
            texts.append([word for line in file for word in [*line.split(), "</s>"]])
    index = {word: i for i, word in enumerate(dict.fromkeys(texts[0]))}
    train, valid = (
        torch.tensor([index[word] for word in words[: len(words) // 64 * 64]]).view(64, -1).T
        for words in (texts[0], texts[1][: 64 * 700])
    )
    rows = []
    for optimizer, name in itertools.product(arguments.optimizers, arguments.losses):
        runs = [_train_lstm(train, valid, name, optimizer, seed) for seed in range(arguments.seeds)]
        perplexities, seconds = zip(*runs, strict=True)
        each = ", ".join(f"{value:.1f}" for value in perplexities)
        means = [f"{statistics.mean(perplexities):.1f}", each, f"{statistics.mean(seconds):.0f}"]
        rows.append([optimizer, name, *means])
        print(*rows[-1], flush=True)
    print_table(["AdamW of", "loss", "perplexity", "by seed", "seconds of CPU"], rows)


def _train_lstm(
    train: Tensor, valid: Tensor, name: str, optimizer_name: str, seed: int
) -> tuple[float, float]:
    torch.manual_seed(seed)
    size, sparse = int(train.max()) + 1, optimizer_name == "fewmax"
    embedding, network = nn.Embedding(size, 64, sparse=sparse), nn.LSTM(64, 64)
    nn.init.normal_(embedding.weight, std=0.1)
    head = fewmax.Head(64, size, loss=losses.Softmax() if name == "full" else None, sparse=sparse)
    parameters = [*embedding.parameters(), *network.parameters(), *head.parameters()]
    optimizer = (fewmax.optim if sparse else torch.optim).AdamW(parameters, 0.01, weight_decay=0)
    state, starts, began = None, range(0, len(train) - 36, 35), time.process_time()
    for step, start in enumerate(starts):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, 2 * (1 - step / len(starts)))
        optimizer.zero_grad()
        hidden, state = network(embedding(train[start : start + 35]), state)
        state = [each.detach() for each in state]
        head(hidden, train[start + 1 : start + 36]).backward()
        fewmax.optim.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
    seconds = time.process_time() - began
    with torch.no_grad():
        return float(head.eval()(network(embedding(valid[:-1]))[0], valid[1:]).exp()), seconds


def _best_times(calls: list[Callable[[], object]], budget: float = 1.0) -> list[float]:
    """The calls take turns until the budget of seconds is spent, and at least four times."""
    best, began = [float("inf")] * len(calls), time.perf_counter()
    for turn in itertools.count():
        if turn >= 4 and time.perf_counter() - began > budget:
            return best
        for i, call in enumerate(calls):
            for _ in range(20 if best[i] < 1e-3 else 1):  # or each would find the caches cold
                start = time.thread_time()
                call()
                best[i] = min(best[i], time.thread_time() - start)
    raise AssertionError


def sizes(arguments: argparse.Namespace) -> None:
    """The loss and its dense gradients, with no option given."""
    spare_peers_page_faults()
    rows = []
    for count, size, dim in (map(int, each.split(",")) for each in arguments.shapes):
        linear, hidden = nn.Linear(dim, size), torch.randn(count, dim, requires_grad=True)
        target, leaves = torch.randint(size, (count,)), (hidden, linear.weight, linear.bias)
        head, full = fewmax.Head(dim, size), fewmax.Head.from_linear(linear, loss=losses.Softmax())
        head.weight, head.bias = linear.weight, linear.bias
        calls = [
            lambda: torch.autograd.grad(F.cross_entropy(linear(hidden), target), leaves),  # noqa: B023
            lambda: torch.autograd.grad(full(hidden, target), leaves),  # noqa: B023
            lambda: torch.autograd.grad(head(hidden, target), leaves),  # noqa: B023
        ]
        calls[2]()  # the first call fits the clusters
        plain, fused, own = _best_times(calls)
        times = [f"{1000 * each:,.{3 if plain < 0.01 else 0}f}" for each in (plain, fused, own)]
        rows.append(
            [f"{count:,}", f"{size:,}", f"{dim:,}", *times, f"{min(plain, fused) / own:.2f}×"]
        )
    print_table(["N", "V", "d", "cross_entropy, ms", "Softmax()", "default", "speed-up"], rows)


def classes(arguments: argparse.Namespace) -> None:
    """A step with AdamW, on a table whose rows form communities of 20, as a trained one's do."""
    runs = {size: _community_steps(size) for size in arguments.sizes}
    times: dict[int, list[float]] = {size: [] for size in runs}
    for turn, (size, (step, _)), _ in itertools.product(range(-2, 8), runs.items(), range(8)):
        times[size] += [1000 * step()] * (turn >= 0)
    means, rows = {size: statistics.mean(each) for size, each in times.items()}, []
    for size, mean in means.items():
        ratio = f"{mean / means[arguments.sizes[0]]:.2f}×"
        rows.append([f"{size:,}", f"{mean:.1f}", ratio, f"{max(times[size]):.1f}", runs[size][1]()])
    print_table(["V", "mean ms of CPU", "against the first", "longest", "in the clusters"], rows)


def _community_steps(size: int) -> tuple[Callable[[], float], Callable[[], str]]:
    head, dim = fewmax.Head(related.DIM, size, sparse=True), related.DIM
    # Communities of 20 lie within families of 400.
    centres = torch.randn(size // 400, dim).repeat_interleave(20, 0)
    centres = F.normalize(centres.add_(torch.randn_like(centres), alpha=0.7))
    with torch.no_grad():
        head.weight.normal_(std=0.06).view(-1, 20, dim).add_(centres[:, None])
    table = head.scores_view().table
    upkeep.fit_clusters(head.sampler._tree_for(head.weight), table, backends.select(centres), size)
    optimizer = fewmax.optim.AdamW(head.parameters(), 1e-4)

    def examples(count: int) -> tuple[Tensor, Tensor]:
        target = torch.randint(size, (count,))
        return (16 * centres[target // 20] + 0.3 * torch.randn(count, dim)).requires_grad_(), target

    def step() -> float:
        batch, began = examples(related.BATCH), time.process_time()
        head(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - began

    def share() -> str:
        hidden, target = examples(30)
        return pool_share(head, hidden.detach(), target[:, None])

    step()
    for state in optimizer.state.values():  # a long run has faulted in its pages
        for each in state.values():
            each.add_(0)
    return step, share


SHAPES = (
    "1,10,64 32,1000,64 1,50000,64 8,50000,512 64,10000,64 256,5000,64 "
    "1024,50000,64 1024,50000,576 1024,130000,256 1024,260000,64"
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("quality")
    part.set_defaults(run=quality)
    part.add_argument("file", type=Path)
    part.add_argument("runs", nargs="+")
    part.add_argument("--min-count", type=int, default=5)
    part.add_argument("--seed", type=int, default=0)
    part.add_argument("--full", type=float, nargs=2, metavar=("PERPLEXITY", "NDCG"))
    part.add_argument("--picture", type=Path)
    part = parts.add_parser("lstm")
    part.set_defaults(run=lstm)
    part.add_argument("train", type=Path)
    part.add_argument("valid", type=Path)
    part.add_argument("--seeds", type=int, default=3)
    part.add_argument("--optimizers", nargs="+", default=["torch", "fewmax"])
    part.add_argument("--losses", nargs="+", default=["full", "default"])
    part = parts.add_parser("sizes")
    part.set_defaults(run=sizes)
    part.add_argument("shapes", nargs="*", default=SHAPES.split(), metavar="N,V,d")
    part = parts.add_parser("classes")
    part.set_defaults(run=classes)
    part.add_argument("sizes", nargs="*", type=int, default=[1_000_000, 10_000_000])
    given = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    print(describe_machine(), end="\n\n")
    given.run(given)
