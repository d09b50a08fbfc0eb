"""From a table of events to a file of recommendations, under the table's own ids.

    python examples/recommend.py events.csv recommendations.csv

The table is CSV or Parquet, with the columns user, item and time. A model learns from the earlier
events and is tested on the latest. It then adds their new items, learns from them too, and
recommends to each user the items that they have not had.
"""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import fewmax

COLUMNS = ["user", "item", "time"]
DIM, CONTEXT, PADDING, RATE, BATCH = 64, 10, 0, 0.01, 1024


class Recommender(nn.Module):
    """A user is a weighted sum of their latest items."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.items = nn.Embedding(num_classes, DIM, PADDING, sparse=True)
        nn.init.normal_(self.items.weight, std=0.02)
        self.recency = nn.Parameter(torch.ones(CONTEXT, DIM))
        self.dropout, self.out = nn.Dropout(0.3), nn.Linear(DIM, DIM, bias=False)
        self.head = fewmax.Head.from_embedding(self.items, bias=True)

    def forward(self, context: Tensor) -> Tensor:
        weights = self.recency * (context != PADDING)[..., None]
        hidden = self.dropout((self.items(context) * weights).sum(1))
        return hidden + self.out(hidden)


def refuse(is_bad: pd.Series, table: pd.DataFrame, problem: str) -> None:
    if is_bad.any():
        row = is_bad.idxmax()
        raise ValueError(f"row {row + 1} {problem}: {table.loc[row].to_dict()}")


def read_events(path: Path, separator: str, time_format: str | None) -> pd.DataFrame:
    """Ids are read as text, or pandas would take 007 for 7 and NA for a missing value."""
    if path.suffix.lower() == ".parquet":
        table = pd.read_parquet(path).reset_index(drop=True).astype("string")
    else:  # with header=None, a row that is longer than the first is an error
        as_text = {"dtype": "string", "na_filter": False, "skip_blank_lines": False}
        table = pd.read_csv(path, sep=separator, header=None, **as_text)
        table = table.set_axis(table.iloc[0], axis=1).iloc[1:]
    names = table.columns.str.strip().str.lower()
    if sorted(names[names.isin(COLUMNS)]) != sorted(COLUMNS):
        raise ValueError(
            f"the first row must name the columns user, item and time, but has {list(names)}; "
            "pass --separator if no commas divide them"
        )
    table = table.set_axis(names, axis=1)[COLUMNS].fillna("").apply(lambda cells: cells.str.strip())
    table = table[table.ne("").any(axis=1)]
    if table.empty:
        raise ValueError("there are no events below the first row")
    refuse(table.eq("").any(axis=1), table, "has an empty cell")
    is_rounded = table.apply(lambda cells: cells.str.fullmatch(r"\d[.,]\d+E\+\d\d")).any(axis=1)
    refuse(is_rounded, table, "has a number that a spreadsheet rounded; export it as text")

    if not time_format and table["time"].str.fullmatch(r"-?\d+(\.\d+)?").all():
        return table.assign(time=pd.to_numeric(table["time"]))
    times = pd.to_datetime(
        table["time"], format=time_format or "ISO8601", errors="coerce", utc=True
    )
    refuse(times.isna(), table, "has a time in another form; pass --time-format, as '%d/%m/%Y'")
    return table.assign(time=times)


def number(events: pd.DataFrame) -> tuple[pd.DataFrame, pd.Index, pd.Index]:
    """Each user's first event with each item, in time order, and the ids behind the numbers.

    Items count from 1 in the order of their first events, so a later catalogue extends an earlier.
    """
    events = events.sort_values(["time", "user", "item"]).drop_duplicates(["user", "item"])
    (users, user_ids), (items, item_ids) = events["user"].factorize(), events["item"].factorize()
    return events.assign(user=users, item=items + 1).reset_index(drop=True), user_ids, item_ids


def windows(events: pd.DataFrame) -> Tensor:
    """For each event, its item and then the user's `CONTEXT` items before it, latest first."""
    items = events.groupby("user")["item"]
    shifted = [items.shift(back, fill_value=PADDING) for back in range(CONTEXT + 1)]
    return torch.tensor(np.stack(shifted, 1))


def train(model: Recommender, optimizer: torch.optim.Optimizer, rows: Tensor, epochs: int) -> None:
    rows = rows[rows[:, 1] != PADDING]
    size = min(BATCH, len(rows) // 10 + 1)
    steps = epochs * math.ceil(len(rows) / size)
    batches = (batch for _ in range(epochs) for batch in torch.randperm(len(rows)).split(size))
    model.train()
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / steps))
        target, context = rows[batch, 0], rows[batch, 1:]
        optimizer.zero_grad()
        model.head(model(context), target, exclude=context).backward()
        optimizer.step()


@torch.no_grad()
def recommend(model: Recommender, events: pd.DataFrame, k: int) -> pd.DataFrame:
    """Each user's `k` best items among those that they have not had."""
    model.eval()
    latest = events.drop_duplicates("user", keep="last").sort_values("user")
    contexts = windows(events)[latest.index.tolist(), :CONTEXT]
    hidden = torch.cat([model(part) for part in contexts.split(BATCH)])
    pairs = torch.tensor(events[["user", "item"]].to_numpy().T)
    shape = (len(latest), model.head.num_classes)
    seen = torch.sparse_coo_tensor(pairs, torch.ones(len(events)), shape, check_invariants=True)
    _, best = model.head.topk(hidden, min(k, shape[1]), exclude=seen.to_sparse_csr())
    users, places = np.nonzero(best.numpy() != PADDING)  # a user may have had nearly every item
    return pd.DataFrame({"user": users, "rank": places + 1, "item": best.numpy()[users, places]})


def evaluate(recommended: pd.DataFrame, future: pd.DataFrame, k: int) -> tuple[float, float]:
    """NDCG and recall at `k`, over the users of `future`. An item that is new there is a miss."""
    hits = future.merge(recommended, how="left", on=["user", "item"])
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"])
    ideal = np.cumsum(1 / np.log2(np.arange(2, k + 2)))[gains.size().clip(upper=k) - 1]
    return (gains.sum() / ideal).mean(), (gains.count() / gains.size()).mean()


def split(events: pd.DataFrame, test_share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The events before one moment, and the later ones of the same users."""
    is_past = events["time"] < events["time"].quantile(1 - test_share, interpolation="higher")
    past = events[is_past]
    future = events[~is_past & events["user"].isin(past["user"])]
    if future.empty or not past["user"].duplicated().any():
        raise ValueError(
            "too few events: some user needs two items before the test period, and some user "
            "needs items both before and in it; add events, or change --test-share"
        )
    return past, future


def write(table: pd.DataFrame, path: Path) -> None:
    partial = path.with_name(f".{path.name}.partial")
    (table.to_parquet if path.suffix.lower() == ".parquet" else table.to_csv)(partial, index=False)
    partial.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("events", type=Path, help="a .csv or .parquet file")
    parser.add_argument("out", type=Path, help="a .csv or .parquet file to write")
    parser.add_argument("--separator", default=",", help="of the CSV file that is read")
    parser.add_argument("--time-format", help="as in strptime; by default numbers or ISO 8601")
    parser.add_argument("--test-share", type=float, default=0.1, help="of the events")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("-k", type=int, default=10, help="recommendations for each user")
    options = parser.parse_args()
    if not (0 < options.test_share < 1 and options.epochs > 0 and options.k > 0):
        parser.error("--test-share must lie between 0 and 1, and --epochs and -k above 0")
    if options.out.suffix.lower() not in (".csv", ".parquet") or not options.out.parent.is_dir():
        parser.error(f"{options.out} must be a .csv or .parquet file in a folder that exists")
    if options.out.resolve() == options.events.resolve():
        parser.error("the recommendations would replace the events; name another file")
    try:
        table = read_events(options.events, options.separator, options.time_format)
        events, user_ids, item_ids = number(table)
        past, future = split(events, options.test_share)
    except UnicodeDecodeError:
        raise SystemExit(f"{options.events} is not UTF-8; save it as CSV UTF-8") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"{options.events}: {error}") from None
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.manual_seed(0)

    rows, model = windows(events), Recommender(int(past["item"].max()) + 1)
    optimizer = fewmax.optim.AdamW(model.parameters(), RATE)
    train(model, optimizer, rows[: len(past)], options.epochs)
    ndcg, recall = evaluate(recommend(model, past, options.k), future, options.k)
    tested = f"for {future['user'].nunique():,} users from {future['time'].min()} on"
    print(f"NDCG@{options.k} {ndcg:.4f}, recall@{options.k} {recall:.4f}, {tested}", flush=True)

    # A daily job does the same. A sample of the earlier events keeps the old items in training.
    model.head.resize_(len(item_ids) + 1, optimizer=optimizer)
    latest = rows[len(past) :]
    earlier = rows[torch.randperm(len(past))[: len(latest)]]
    train(model, optimizer, torch.cat([latest, earlier]), options.epochs)
    best = recommend(model, events, options.k)
    write(best.assign(user=user_ids[best["user"]], item=item_ids[best["item"] - 1]), options.out)
    print(f"wrote {options.out}, for {len(user_ids):,} users and {len(item_ids):,} items")


if __name__ == "__main__":
    main()
