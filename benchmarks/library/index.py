"""`head.index()` on a trained table of every item, beside the exact `topk`, one query at a time.

    OMP_NUM_THREADS=1 python -m benchmarks.library.index related.txt.xz FOLDER

The folder keeps the table and the indexes, which a second run uses again.
Times are of the CPU, so use one thread. No measured query is one that the index was tuned on.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import torch
from torch import Tensor
from torch.nn import functional as F

import fewmax
from benchmarks import related
from benchmarks.common import describe_machine, print_table, spare_peers_page_faults
from benchmarks.library.serving import least_milliseconds
from fewmax import samplers

TUNING, QUERIES, ROUNDS, EXACT_A_ROUND = 1000, 1000, 10, 3


def trained(path: Path) -> dict[str, Any]:
    data = related.load(path, min_count=0)
    model = related.Model(data.num_classes, sampler=samplers.Unigram(data.counts(), 1024))
    related.train(model, data.train)
    contexts = data.held_out[: TUNING + QUERIES, :-1]
    tables = {"weight": model.head.weight.detach(), "bias": model.head.bias.detach()}
    return {"head": tables, "hidden": model.eval()(contexts).detach(), "contexts": contexts}


def milliseconds(search: Any, hidden: Tensor, contexts: Tensor | None) -> float:
    """The mean over distinct queries, so that their rows are in no cache."""
    began = time.process_time()
    for place, query in enumerate(hidden):
        search.topk(query, 10, exclude=None if contexts is None else contexts[place])
    return 1e3 * (time.process_time() - began) / len(hidden)


def measure(head: fewmax.Head, index: fewmax.Index, hidden: Tensor, contexts: Any) -> list[str]:
    times = []
    for part in torch.arange(len(hidden)).chunk(ROUNDS):
        given = hidden[part], None if contexts is None else contexts[part]
        exact = milliseconds(head, given[0][:EXACT_A_ROUND], given[1])
        times.append((exact, milliseconds(index, *given)))
    exact, own = (statistics.median(each) for each in zip(*times, strict=True))
    recall = index.measure_recall(hidden, exclude=contexts)
    return [f"{recall:.3f}", f"{exact:.1f}", f"{own:.3f}", f"{exact / own:.0f}×"]


def beside_faiss(head: fewmax.Head, file: Path, hidden: Tensor) -> None:
    """faiss takes the bias as a column, and its fastest settings that reach the index's recall."""
    index, best = fewmax.Index.load(file, head), head.topk(hidden, 10)[1].numpy()
    vectors = F.pad(torch.cat([head.weight, head.bias[:, None]], 1), (0, 1)).detach().numpy()
    queries, wanted = F.pad(hidden, (0, 2), value=1).numpy(), index.measure_recall(hidden)
    (size, dim), root = vectors.shape, len(vectors) ** 0.5
    searches = {"fewmax": lambda: [index.topk(query, 10) for query in hidden]}
    loads, rows = (
        {"fewmax": lambda: fewmax.Index.load(file, head)},
        {"fewmax": ["", f"{wanted:.3f}"]},
    )
    for name, factors in {
        f"IVF{root:.0f},Flat": [1],
        f"IVF{6 * root:.0f},PQ{dim // 2}x4fsr,RFlat": [4, 8, 16, 32],
    }.items():
        began = time.process_time()
        peer = faiss.index_factory(dim, name, faiss.METRIC_INNER_PRODUCT)
        peer.train(vectors)
        peer.add(vectors)
        seconds, path = time.process_time() - began, str(file.with_name(f"{name}.faiss"))
        faiss.write_index(peer, path)
        for factor in factors:
            copy, label = faiss.read_index(path), f"{name}, shortlist {10 * factor}"
            if factor > 1:
                copy.k_factor = factor
            rows[label] = [f"{seconds:.1f}", f"{probe_until(copy, queries, best, wanted):.3f}"]
            searches[label] = functools.partial(search_one_by_one, copy, queries)
            loads[label] = functools.partial(faiss.read_index, path)
    search, load = least_milliseconds(searches, 5), least_milliseconds(loads, 3)
    print_table(
        [f"V = {size:,}", "seconds to build", "recall@10", "ms a query", "ms to load"],
        ([n, *row, f"{search[n] / len(hidden):.3f}", f"{load[n]:.0f}"] for n, row in rows.items()),
    )


def probe_until(peer: Any, queries: Any, best: Any, wanted: float) -> float:
    """Visit more lists until the recall is reached, or all are visited. Returns the recall."""
    lists = faiss.extract_index_ivf(peer)
    while True:
        recall = (peer.search(queries, 10)[1][..., None] == best[:, None]).sum() / best.size
        if recall >= wanted or lists.nprobe >= lists.nlist:
            return recall
        factor = 1.05 if recall > wanted - 0.02 else 1.5
        lists.nprobe = min(math.ceil(factor * lists.nprobe), lists.nlist)


def search_one_by_one(peer: Any, queries: Any) -> None:
    for query in queries:
        peer.search(query[None], 10)


def updates(tables: dict[str, Tensor], tuning: Tensor, hidden: Tensor) -> None:
    """A random 1% of the classes come after the build. Then every row moves a little."""
    size = len(tables["weight"])
    order, old = torch.randperm(size), round(size / 1.01)
    head = fewmax.Head(related.DIM, old, loss=fewmax.losses.Softmax())
    head.load_state_dict({name: table[order[:old]] for name, table in tables.items()})
    index, rows = head.index(tuning), []

    def record(name: str, make: Callable[[], fewmax.Index]) -> None:
        began, made = time.process_time(), make()
        rows.append(
            [name, f"{time.process_time() - began:.1f}", f"{made.measure_recall(hidden):.3f}"]
        )

    head.resize_(size).load_state_dict({name: table[order] for name, table in tables.items()})
    record("update, with 1% more classes", index.update)
    record("a new index", lambda: head.index(tuning))
    head.weight.data *= 1 + 0.05 * torch.randn_like(head.weight)
    record("update, with every weight moved by 5%", index.update)
    print_table(["", "seconds", "recall@10"], rows)


if __name__ == "__main__":
    spare_peers_page_faults()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    given.folder.mkdir(exist_ok=True)
    if not (file := given.folder / "trained.pt").exists():
        torch.save(trained(given.data), file)
    saved = torch.load(file)
    size = len(saved["head"]["weight"])
    head = fewmax.Head(related.DIM, size, loss=fewmax.losses.Softmax(), ignore_index=0)
    head.load_state_dict(saved["head"])
    tuning, hidden = saved["hidden"].split([TUNING, QUERIES])
    print(f"{describe_machine()}\nV = {size:,}\n")

    rows = []
    for name, queries in (("stand-ins", None), ("queries", tuning)):
        if not (file := given.folder / f"{name}.index").exists():
            began = time.process_time()
            head.index(queries).save(file)
            print(f"built in {time.process_time() - began:.0f} s")
        print(f"{(index := fewmax.Index.load(file, head))}, {file.stat().st_size / 1e6:.0f} MB\n")
        for excluded, contexts in (("none", None), ("the context", saved["contexts"][TUNING:])):
            rows.append([name, excluded, *measure(head, index, hidden, contexts)])
    print_table(["tuned on", "excluded", "recall@10", "exact, ms", "index, ms", "speed-up"], rows)
    beside_faiss(head, file, hidden)
    updates(saved["head"], tuning, hidden)
