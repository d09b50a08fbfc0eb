"""What tying, a small initial scale, cosine scores and screening are worth to the guide's model.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.modelling Beauty.txt

The file has no times, so each user's last item is the test.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import torch

import fewmax
from benchmarks.common import describe_machine, print_table
from examples import recommend
from examples.sasrec import read_users

VARIANTS = {
    "the example": {},
    "two tables": {"tied": False},
    "initial scale 1": {"std": 1.0},
    "cosine scores": {"cosine": True},
    "1,024 uniform negatives": {"screened": False},
}


def new_model(
    size: int, tied: bool = True, std: float = 0.02, cosine: bool = False, screened: bool = True
) -> recommend.Recommender:
    model = recommend.Recommender(size)
    torch.nn.init.normal_(model.items.weight, std=std)
    outputs = model.items if tied else recommend.Recommender(size).items
    sampler = None if screened else fewmax.samplers.Uniform(size, 1024)
    model.head = fewmax.Head.from_embedding(outputs, bias=True, cosine=cosine, sampler=sampler)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    rows = [
        (user, item, place - len(items))
        for user, items in enumerate(read_users(options.file))
        for place, item in enumerate(items.tolist())
    ]
    events, _, _ = recommend.number(pd.DataFrame(rows, columns=recommend.COLUMNS))
    past, future = events[events["time"] < -1], events[events["time"] == -1]

    def measure(name: str) -> list[str]:
        torch.manual_seed(0)
        model = new_model(int(past["item"].max()) + 1, **VARIANTS[name])
        optimizer, start = fewmax.optim.AdamW(model.parameters()), time.process_time()
        recommend.train(model, optimizer, recommend.windows(past), options.epochs)
        seconds = time.process_time() - start
        ndcg, recall = recommend.evaluate(recommend.recommend(model, past, 10), future, 10)
        return [name, f"{ndcg:.4f}", f"{recall:.4f}", f"{seconds:.0f}"]

    print(describe_machine(), end="\n\n")
    print_table(["model", "NDCG@10", "recall@10", "seconds"], map(measure, options.variants))


if __name__ == "__main__":
    main()
