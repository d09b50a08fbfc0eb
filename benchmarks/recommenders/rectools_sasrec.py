"""RecTools' SASRec under its own softmax, and under the manual's recipe. It needs RecTools.

OMP_NUM_THREADS=1 python -m benchmarks.recommenders.rectools_sasrec Beauty.txt

Each user's last item is the test. The two models differ only in their training loss. A time is
that of one call of `fit`, since `fit_partial` prepares the data anew at each call.
"""

import re
import time

import numpy as np
import pandas as pd
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.lightning import TransformerLightningModule

from benchmarks.common import ROOT, spare_peers_page_faults
from benchmarks.recommenders.protocol import Figures, new_parser, report
from examples.sasrec import read_users

SETTINGS = {"n_factors": 128, "n_blocks": 1, "n_heads": 1, "session_max_len": 20, "lr": 0.002}


def recipe() -> type:
    guide, names = (ROOT / "docs/recommenders.md").read_text("utf-8"), {"__name__": __name__}
    exec(re.findall("```python\n(from rectools.*?)```", guide, re.S)[0], names)
    return names["ScreenedModule"]


def main() -> None:
    parser = new_parser(__doc__, epochs=3)
    parser.add_argument("--softmax", action="store_true", help="RecTools' own loss")
    options = parser.parse_args()
    spare_peers_page_faults()
    users = [
        items.tolist()[: -1 if options.validate else None] for items in read_users(options.data)
    ]
    rows = [
        (user, item, 1.0, place)
        for user, items in enumerate(users)
        for place, item in enumerate(items[:-1])
    ]
    columns = ["user_id", "item_id", "weight", "datetime"]
    dataset = Dataset.construct(pd.DataFrame(rows, columns=columns))
    last = np.array([items[-1] for items in users])
    module = TransformerLightningModule if options.softmax else recipe()

    def run() -> Figures:
        model = SASRecModel(lightning_module_type=module, epochs=options.epochs, **SETTINGS)
        start = time.process_time()
        model.fit(dataset)
        seconds = time.process_time() - start
        best = model.recommend(np.arange(len(users)), dataset, k=10, filter_viewed=True)
        ranks = best["rank"][best["item_id"] == last[best["user_id"]]]
        return {"NDCG@10": (1 / np.log2(ranks + 1)).sum() / len(users), "seconds": seconds}

    report(run, options.seeds)


if __name__ == "__main__":
    main()
