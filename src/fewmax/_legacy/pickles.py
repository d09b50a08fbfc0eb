"""Pickles of release 0.1 name private modules that have moved, and attributes that have changed."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

_MOVED = {
    "fewmax._core.growth": {"load_fewer_rows": "fewmax.head:Head._load_tied_layer"},
    "fewmax._core.tying": {"Tie": f"{__name__}:Record"},
    "fewmax.samplers.cluster_tree": dict.fromkeys(["ClusterTree", "Level"], f"{__name__}:Record"),
    "fewmax.distributed.means": {"weigh_if_linked": f"{__name__}:unused_hook"},
    "fewmax.distributed.ranks": {"Ranks": "fewmax._ranks:Ranks"},
    "fewmax.vectors.history": {"History": "fewmax.vectors.store:History"},
    "fewmax.vectors.rows": {"ScatteredRows": "fewmax.vectors.formats.binary_file:ScatteredRows"},
    "fewmax.vectors.fasttext": {"_Mapped": f"{__name__}:Record"},
    "fewmax.vectors.ngrams": {
        "Ngrams": "fewmax.vectors.subwords.ngrams:Ngrams",
        "Subwords": f"{__name__}:Record",
    },
}
# Release 0.1 kept finer clusters. They are derived from the table, so they are made anew.
OLD_CLUSTER_KEYS = ("class_slots", "node_slots", "centroids", "progress")
_OLD_NUM_HARD = 6


class Record:
    """Takes the attributes of an object whose class is gone."""


def unused_hook(*_: object) -> None:
    """A forward hook whose work the head's placement now does."""


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED[self.__name__][name])


def register_moved_modules() -> None:
    """Nothing is imported until a pickle asks for one of their names."""
    for name in _MOVED:
        sys.modules.setdefault(name, _MovedModule(name))


def upgraded_head(state: dict[str, Any]) -> dict[str, Any]:
    if "has_table" in state:
        return state
    has_table = "encoder" not in state["_modules"]
    upgraded = {
        "has_table": has_table,
        "default_loss": None,
        "has_default_sampler": state.pop("_has_default_sampler"),
        "retired_flags": state.pop("_retired", None),
        "num_retired": state.pop("_num_retired", 0),
        "ties": [vars(tie) for tie in state.pop("_ties", ())],
        "label_smoothing": 0.0,
    }
    if has_table:
        upgraded |= {"scale": 1.0, "given_scale": None, "softcap": None, "cosine": False}
        upgraded |= {"margin": 0.0, "angular_margin": 0.0, "is_encoded": False}
    state.pop("_placement", None)
    return upgraded | state


def upgraded_hard_negatives(state: dict[str, Any], min_clustered: int) -> dict[str, Any]:
    if "min_clustered" in state:
        return state
    num_hard = None if state["num_hard"] == _OLD_NUM_HARD else state["num_hard"]
    settings = {"num_hard": num_hard, "min_clustered": min_clustered, "is_default": False}
    return state | settings | {"_tree": {}}
