"""A `Vectors` of release 0.1 held its parts itself, and had no store."""

from typing import Any

from fewmax._legacy.pickles import Record
from fewmax.vectors.store import Splitting, Store
from fewmax.vectors.subwords.ngrams import SubwordTable


def store_of_old_pickle(state: dict[str, Any]) -> Store:
    table = state.get("_table") or state["matrix"]
    if isinstance(table, Record) and "_rows" in (fields := vars(table)):
        table = fields["_rows"]
    elif isinstance(table, Record):
        table = SubwordTable(
            word_rows=fields["own"],
            **{name: fields[name] for name in ("ngrams", "words", "shared", "places")},
        )
    user_dict = state.get("_user_dict", ())
    splitting = Splitting(tokenizer="jieba", user_dict=user_dict) if user_dict else Splitting()
    return Store(
        words=state["words"], table=table, history=state.get("_history"), splitting=splitting
    )
