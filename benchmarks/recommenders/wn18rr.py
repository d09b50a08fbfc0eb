"""ComplEx of rank 100 with the N3 penalty (Lacroix et al. 2018), on the knowledge graph WN18RR.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.wn18rr FOLDER [--time-full-softmax]

The folder has train.txt, valid.txt and test.txt, with `head relation tail` on each line. Each
triple is also asked backwards, under a relation of its own.
"""

import collections
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fewmax
from benchmarks.common import spare_peers_page_faults
from benchmarks.recommenders.protocol import Figures, new_parser, read_split, report, set_rate, show

RANK, PENALTY, RATE, RELATION_RATE, BATCH, PAPERS_BATCH = 100, 0.08, 0.02, 0.08, 1024, 100


class ComplEx(nn.Module):
    def __init__(self, num_entities: int, num_relations: int, is_full: bool = False) -> None:
        super().__init__()
        self.entities = nn.Embedding(num_entities, 2 * RANK, sparse=not is_full)
        self.relations = nn.Embedding(num_relations, 2 * RANK)
        for table in (self.entities, self.relations):
            nn.init.normal_(table.weight, std=1e-3)
        loss = fewmax.losses.Softmax() if is_full else None
        self.head = fewmax.Head.from_embedding(self.entities, loss=loss)

    def forward(self, triples: Tensor) -> Tensor:
        entities, relations = self.entities(triples[:, ::2]), self.relations(triples[:, 1])
        factors = torch.cat([entities, relations[:, None]], 1)
        squares = factors.unflatten(-1, (2, RANK)).square().sum(-2)
        penalty = (squares * (squares + 1e-20).sqrt()).sum() / len(triples)
        return self.head(product(entities[:, 0], relations), triples[:, 2]) + PENALTY * penalty


def product(left: Tensor, right: Tensor) -> Tensor:
    """Of complex vectors, whose real parts come first."""
    (a, b), (c, d) = left.chunk(2, 1), right.chunk(2, 1)
    return torch.cat([a * c - b * d, a * d + b * c], 1)


def read_triples(folder: Path) -> list[Tensor]:
    entities: dict[str, int] = collections.defaultdict(lambda: len(entities))
    relations: dict[str, int] = collections.defaultdict(lambda: len(relations))
    splits = [
        torch.tensor([(entities[h], relations[r], entities[t]) for h, r, t in lines])
        for lines in (read_split(folder, name) for name in ("train", "valid", "test"))
    ]
    return [torch.cat([x, x.flip(1) + torch.tensor([0, len(relations), 0])]) for x in splits]


def train(model: ComplEx, triples: Tensor, epochs: int, size: int = BATCH) -> float:
    """Returns the seconds of CPU that it took."""
    relations = {"params": [model.relations.weight], "lr": RELATION_RATE}
    groups = [{"params": [model.entities.weight]}, relations]
    optimizer, start = fewmax.optim.AdamW(groups, RATE, weight_decay=0), time.process_time()
    batches = [part for _ in range(epochs) for part in torch.randperm(len(triples)).split(size)]
    for step, batch in enumerate(batches):
        set_rate(optimizer, step / len(batches))
        optimizer.zero_grad()
        model(triples[batch]).backward()
        optimizer.step()
    return time.process_time() - start


@torch.no_grad()
def evaluate(model: ComplEx, triples: Tensor, known: Tensor) -> Figures:
    """Filtered ranks: a query's other true answers are left out."""
    answers = collections.defaultdict(list)
    for entity, relation, answer in known.tolist():
        answers[entity, relation].append(answer)
    lists = [torch.tensor(answers[entity, relation]) for entity, relation, _ in triples.tolist()]
    others = pad_sequence(lists, True, model.head.ignore_index)
    queries = product(model.entities(triples[:, 0]), model.relations(triples[:, 1]))
    ranks = model.head.rank(queries, triples[:, 2], exclude=others).float()
    return {"MRR": float((1 / ranks).mean()), "hits@10": float((ranks <= 10).float().mean())}


def main() -> None:
    parser = new_parser(__doc__, epochs=40)
    parser.add_argument("--time-full-softmax", action="store_true", help="from part of an epoch")
    options = parser.parse_args()
    spare_peers_page_faults()
    training, validation, test = read_triples(options.data)
    known = torch.cat([training, validation, test])
    sizes = (known.amax(0)[:2] + 1).tolist()

    def run() -> Figures:
        model = ComplEx(*sizes)
        seconds = {"seconds": train(model, training, options.epochs)}
        return evaluate(model, validation if options.validate else test, known) | seconds

    if not options.time_full_softmax:
        report(run, options.seeds)
        return
    for size, steps in ((BATCH, 8), (PAPERS_BATCH, 30)):
        model, part = ComplEx(*sizes, is_full=True), training[: steps * size]
        train(model, part[:size], 1, size)  # loads the kernels
        seconds = train(model, part, 1, size) * len(training) / len(part)
        show(f"the full softmax, in batches of {size}", {"seconds an epoch": seconds})


if __name__ == "__main__":
    main()
