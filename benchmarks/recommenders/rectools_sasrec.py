"""RecTools' SASRec under its own softmax, and under the manual's recipe. It needs RecTools.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.rectools_sasrec Beauty.txt

Each user's last item is the test. The two models differ only in their training loss.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.lightning import TransformerLightningModule

from benchmarks.common import ROOT, describe_machine, spare_peers_page_faults
from examples.sasrec import read_users

SETTINGS = {"n_factors": 64, "n_heads": 1, "session_max_len": 20, "lr": 0.005}


def recipe() -> type:
    guide, names = (ROOT / "docs/recommenders.md").read_text("utf-8"), {"__name__": __name__}
    exec(re.findall("```python\n(from rectools.*?)```", guide, re.S)[0], names)
    return names["ScreenedModule"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--epochs", type=int, default=2, help="fewmax takes twice as many")
    options = parser.parse_args()
    spare_peers_page_faults()
    print(describe_machine())
    users = [items.tolist() for items in read_users(options.file)]
    rows = [
        (user, item, 1.0, place)
        for user, items in enumerate(users)
        for place, item in enumerate(items[:-1])
    ]
    columns = ["user_id", "item_id", "weight", "datetime"]
    dataset = Dataset.construct(pd.DataFrame(rows, columns=columns))
    last = np.array([items[-1] for items in users])
    runs = {"fewmax": (recipe(), 2), "softmax": (TransformerLightningModule, 1)}
    for name, (module, factor) in runs.items():
        torch.manual_seed(0)
        model, seconds = SASRecModel(lightning_module_type=module, **SETTINGS), 0.0
        for epoch in range(1, factor * options.epochs + 1):
            start = time.process_time()
            model.fit_partial(dataset, 1, 1)
            seconds += time.process_time() - start
            best = model.recommend(np.arange(len(users)), dataset, k=10, filter_viewed=True)
            ranks = best["rank"][best["item_id"] == last[best["user_id"]]]
            ndcg = (1 / np.log2(ranks + 1)).sum() / len(users)
            print(f"{name}, epoch {epoch}: NDCG@10 {ndcg:.4f} in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
