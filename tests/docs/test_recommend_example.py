"""The example that goes from a table of events to a file of recommendations."""

import random
import re
import runpy
import sys
from math import log2
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "recommend.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
ITEMS = ["007", "7", "NA", "1e5", "100000", "null", "é,1", *(f"i{number}" for number in range(93))]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def main(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["recommend.py", *arguments])
        example.main()

    return main


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_recommends_the_next_item_under_its_own_id(run, tmp_path, capsys, kind):
    """Each item is followed by the next, and the last ten arrive in the test period."""
    if kind == "parquet":
        pytest.importorskip("pyarrow")
    chance, rows, following = random.Random(0), [], {}
    for user in range(500):
        first, day = (chance.randrange(86), user // 5) if user < 470 else (90 + user % 6, 110)
        following[f"{user:04}"] = ITEMS[first + 4]
        for step in range(4):
            time = pd.Timestamp("2026-01-01") + pd.Timedelta(days=day + 3 * step)
            rows.append((f"{user:04}", ITEMS[first + step], time))
    chance.shuffle(rows)
    events = pd.DataFrame(rows, columns=["user", "item", "time"])
    getattr(events, f"to_{kind}")(tmp_path / f"events.{kind}", index=False)

    run(f"events.{kind}", f"best.{kind}", "-k", "3")
    [recall] = re.findall(r"recall@3 ([\d.]+)", capsys.readouterr().out)
    assert float(recall) > 0.7
    as_text = {"dtype": str, "na_filter": False} if kind == "csv" else {}
    best = getattr(pd, f"read_{kind}")(tmp_path / f"best.{kind}", **as_text)
    assert best["user"].value_counts().to_dict() == dict.fromkeys(following, 3)
    assert best.merge(events).empty
    hits = best[best["item"] == best["user"].map(following)]
    assert len(hits) > 450
    assert (hits["user"] >= "0470").sum() > 20
    assert {"100000", "null", "é,1"} < set(hits["item"])


def test_ndcg_and_recall_of_a_worked_case():
    best = pd.DataFrame({"user": [0, 0, 1, 1, 2, 2], "rank": [1, 2] * 3, "item": [5, 6] * 3})
    future = pd.DataFrame({"user": [0, 0, 0, 1], "item": [6, 8, 9, 7]})
    second = 1 / log2(3)
    assert example.evaluate(best, future, 2) == pytest.approx((second / (1 + second) / 2, 1 / 6))


@pytest.mark.parametrize(
    ("text", "separator", "time_format"),
    [
        ("user,item,time\n007,NA,10\n7,1e5,9\n", ",", None),
        (
            "\ufeffTime ; Item;note;USER\r\n2026-02-01;NA;;007\r\n;;;\r\n2026-01-02; 1e5;x;7",
            ";",
            None,
        ),
        ("user,item,time\n007,NA,2026-01-01T09:00Z\n7,1e5,2026-01-01 10:00+02:00\n", ",", None),
        ('user,item,time\n"007","NA",01/02/2026\n7,1e5,02/01/2026\n', ",", "%d/%m/%Y"),
    ],
)
def test_ids_stay_text_and_times_give_the_order(tmp_path, text, separator, time_format):
    (path := tmp_path / "events.csv").write_bytes(text.encode())
    _, users, items = example.number(example.read_events(path, separator, time_format))
    assert (list(users), list(items)) == (["7", "007"], ["1e5", "NA"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"user;item;time\na;b;1\n", "--separator"),
        (b"user,item,time,Item\na,b,1,c\n", "must name the columns"),
        (b"user,item,time\na,b,1,5\n", "Expected 3 fields in line 2"),
        (b"user,item,time\na,b,1\n\na,,2\n", "row 4 has an empty cell"),
        (b"user,item,time\na,9.78031E+12,1\n", "row 2 has a number that a spreadsheet rounded"),
        (b"user,item,time\na,b,01/02/2026\n", "row 2 .* --time-format"),
        (b"user,item,time\na,b,1\na,c,2\n", "too few events"),
        (b"user,item,time\ncaf\xe9,b,1\n", "not UTF-8"),
        (b"user,item,time\n", "no events"),
        (b"", "No columns"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(run, tmp_path, content, message):
    (tmp_path / "events.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("events.csv", "best.csv")
    assert not (tmp_path / "best.csv").exists()
