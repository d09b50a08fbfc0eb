"""The public index: it chooses how hard to search, applies the filters, and scores exactly."""

import functools
import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fewmax._app.arrays import Arrays
from fewmax._core.exact.blockwise import topk, with_padding
from fewmax._core.exact.filters import Filter, examples_of, make_filter
from fewmax._core.exact.methods import checked_k
from fewmax._core.scores import HasScores, Scores
from fewmax._core.tables import Table
from fewmax._errors import InputError
from fewmax._io.archive import Format
from fewmax._kernels.cpu.jit import Ints
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.reference.scores import PLAIN, without_autocast
from fewmax.index import lists, queries, rows, shortlist
from fewmax.index.levels import Level, depth_for, level_for
from fewmax.index.shortlist import NO_FLAGS, Values
from fewmax.index.watch import ROUNDING, Watch, describe

FILE = Format(
    name="fewmax-index", version=2, content="index", remedy="Build it again with head.index()"
)
MIN_CLASSES = 20_000  # fewer are searched exactly in about the same time
# A search is tuned to find the best so many classes, and interpolated for numbers in between.
DEPTHS = (10, 20, 64, 256, 1024)
CLASSES_PER_DEPTH = 100  # with fewer, the exact search is faster
MORE_PROBES = 1.15
NOISE_QUANTILE, NOISE_MARGIN = 0.98, 4  # a query noisier than this is unlike those tuned on
CAPPED_SLOPES = (0.3, 0.05)  # a softcap flattens high products, and the bias then counts more
MAX_GATHERED = 1 << 22
RETUNED_SHARE = 0.05  # updates that have placed this share of the classes tune the search again
MAX_OUTLIER_SHARE = 0.02  # an update that leaves more builds the index anew


class Index:
    """Approximate `topk`, from `head.index()`. It reads its head's rows, and keeps no copy.

    A search raises a `RuntimeError` once the head's scores have changed, until `update` is called.
    Classes that are retired later are left out, with no need for that.

    Attributes:
        recall: the share of the exact 10 best that it found, for queries that it was not tuned on.
            They are stand-ins unless `head.index` was given real ones.
    """

    def __init__(
        self,
        head: HasScores,
        settings: dict[str, Any],
        arrays: Arrays,
        tuning: Tensor | None = None,
    ) -> None:
        """`head.index()` and `load` build one. It is tuned on the queries `tuning`, if any."""
        self._head, self._settings, self._arrays = head, settings, arrays
        size, dim = settings["head"]["size"]
        self._offsets = arrays["offsets"]
        if self._offsets.shape != (size,) or self._offsets.dtype not in (np.float32, np.float64):
            raise ValueError("its offsets have the wrong shape or type")
        queries.check_stored(arrays, dim)
        self._watch = Watch(settings["head"], torch.from_numpy(self._offsets))
        self._lists = lists.Lists(arrays, dim + 1, size) if "codes" in arrays else None
        self._levels = [
            Level(depth=int(depth), probes=int(probes), shortlist=int(length))
            for depth, probes, length in settings["levels"]
        ]
        if any(
            not self._lists
            or not 1 <= level.probes <= self._lists.count
            or not 1 <= level.depth <= level.shortlist <= MAX_GATHERED
            for level in self._levels
        ):
            raise ValueError("its settings are out of range")
        self.recall = float(settings["recall"])
        # Version 1 has only `recall`, and its first update is a new build.
        self._wanted_recall = float(settings.get("wanted_recall", min(self.recall, 0.99)))
        self._masked_below = float(settings.get("masked_below", -math.inf))
        self._most_noise = float(settings.get("most_noise", math.inf))
        self._placed = int(settings.get("placed_since_tuning", 0))
        lists.keep_forks_to_one_thread()
        if tuning is not None:
            self._tune(tuning, head.scores_view())

    @classmethod
    @torch.no_grad()
    def load(cls, path: str | os.PathLike[str], head: HasScores) -> Self:
        """The index that `save` wrote, for a head with the same scores. Nothing is unpickled."""
        lists.load_faiss()
        scores, (settings, arrays) = _whole_scores(head), FILE.read(path := Path(path))
        try:
            index = cls(head, settings, arrays)
            change = index._watch.change(scores)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise FILE.damaged(path, error) from None
        if change:
            raise InputError(
                f"{path} was built from another head, or {change} since. Load the state that it "
                "was built from, or build it again with head.index()"
            )
        return index

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically. It holds the index's real queries, but not the head."""
        FILE.save(Path(path), self._settings, self._arrays)

    @torch.no_grad()
    def update(self, queries: Tensor | None = None) -> Self:
        """Follow a head that has grown, restored classes or trained a little. Returns the index.

        Only new classes, and those whose rows have moved, are placed in the lists. Once they
        are 5% of all, the search is tuned and `recall` is measured again, and it never gets
        shallower. If the rows have left the range of the old lists, the index is built anew.

        Args:
            queries: real `hidden` vectors, as for `head.index`, on which to tune now. They
                replace the earlier ones, which the index keeps.
        """
        vars(self).update(vars(self._updated(queries)))
        return self

    def topk(
        self,
        hidden: Tensor,
        k: int,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`(scores, indices)` of about the k best classes, each (..., k), best first.

        The scores are exactly `head.score`'s, so they are not normalised. The arguments are those
        of `Head.topk`. A query is answered exactly if it needs more than the 1,024 best, or if the
        index's codes are too coarse for it, as they can be for one unlike those it was tuned on.
        """
        scores = self._head.scores_view()
        k, flat = checked_k(k, scores.table.num_classes), scores.flat_queries(hidden)
        if change := self._watch.change(scores):
            raise RuntimeError(
                f"the head is no longer the one that was indexed: {change}. Call index.update()"
            )
        left_out = make_filter(hidden, exclude, allowed, len(self._offsets), scores.ignore_index)
        found, shape = self._search(flat, scores, k, left_out), (*hidden.shape[:-1], k)
        values, ids = (torch.from_numpy(part.reshape(shape)) for part in found)
        if not flat.is_cpu:
            values, ids = values.to(flat.device), ids.to(flat.device)
        values = scores.loss.link(values)
        if scores.loss.log_z is not None:
            values = values - scores.log_z(flat).detach().view(*shape[:-1], 1)
        return values, ids

    def measure_recall(
        self,
        hidden: Tensor,
        k: int = 10,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> float:
        """The share of the head's exact `topk` that this finds. Equal scores count alike."""
        ids = self.topk(hidden, k, exclude=exclude, allowed=allowed)[1].reshape(-1, k)
        scores = self._head.scores_view()
        flat = scores.flat_queries(hidden)
        left_out = make_filter(hidden, exclude, allowed, len(self._offsets), scores.ignore_index)
        best = self._best_values(flat, scores, k, left_out)
        hits = _hits(self._values_of(flat, scores.table, array(ids)), best)
        wanted = int((best > -np.inf).sum())
        return int(hits.sum()) / wanted if wanted else 1.0

    def __repr__(self) -> str:
        how = "exact"
        if self._lists is not None and self._levels:
            how = f"{self._levels[0].probes} of {self._lists.count} lists"
        return f"Index({len(self._offsets)} classes, {how}, recall@10={self.recall:.3f})"

    def _search(
        self, flat: Tensor, scores: Scores, k: int, left_out: Filter, deeper_than: int = 0
    ) -> tuple[Values, Ints]:
        """The best scores before the link, and their classes."""
        keys = left_out.sorted_keys()
        longest = len(keys) if len(flat) < 2 else int(np.bincount(examples_of(keys)).max(initial=0))
        level = level_for(self._levels, depth_for(k, left_out.mask, longest), deeper_than)
        if level is None or not flat.shape[0]:
            return _exact_search(flat, scores, k, left_out)
        values, ids, is_short = self._best(flat, scores.table, level, k, left_out.mask, keys)
        if len(unlike := (self._noise(flat, scores.table) > self._most_noise).nonzero()[0]):
            warnings.warn(
                "queries unlike those that the index was tuned on are answered exactly, which is "
                "slow. Build it with real ones: head.index(queries)",
                stacklevel=3,
            )
            rest = left_out.of_examples(unlike)
            values[unlike], ids[unlike] = _exact_search(flat[unlike], scores, k, rest)
        if is_short:
            short = np.flatnonzero(values[:, -1] == -np.inf)
            rest = left_out.of_examples(short)
            values[short], ids[short] = self._search(flat[short], scores, k, rest, level.depth)
        return values, ids

    def _best(
        self, flat: Tensor, table: Table, level: Level, k: int, mask: Tensor | None, keys: Ints
    ) -> tuple[Values, Ints, bool]:
        """`shortlist.best_of` for one search."""
        assert self._lists is not None
        (count, dim), outliers = flat.shape, self._lists.outliers
        if count > (step := max(1, MAX_GATHERED // ((level.shortlist + len(outliers)) * dim))):
            # Lower keys number the examples of a run from 0. Those before it match no example.
            parts = (
                self._best(flat[start : start + step], table, level, k, mask, keys - start)
                for start in range(0, count, step)
            )
            scores, classes, are_short = zip(*parts, strict=True)
            return np.concatenate(scores), np.concatenate(classes), any(are_short)
        augmented = queries.augmented(flat, table)
        ids = self._lists.search(augmented, level.probes, level.shortlist)
        if (table.transform or PLAIN).softcap is not None:
            for slope in CAPPED_SLOPES:
                flattened = queries.augmented(flat, table, slope)
                ids = np.hstack([ids, self._lists.search(flattened, level.probes, level.shortlist)])
        if len(outliers):
            ids = np.concatenate([ids, np.tile(outliers, (count, 1))], 1)
        dropped = NO_FLAGS
        for flags in (mask, table.retired):
            if flags is not None:
                taken = shortlist.take(flags, ids)
                dropped = taken if dropped is NO_FLAGS else dropped | taken
        found = shortlist.scored(flat, augmented, table, self._offsets, ids)
        return shortlist.best_of(found, ids, level.depth, k, dropped, keys)

    def _noise(self, flat: Tensor, table: Table) -> Values:
        assert self._lists is not None
        return self._lists.noise(queries.augmented(flat, table))

    def _values_of(self, flat: Tensor, table: Table, ids: Ints) -> Values:
        """As a search scores them, so that equal rows tie exactly."""
        ids = ids.clip(0, len(self._offsets) - 1)
        return shortlist.scored(flat, queries.augmented(flat, table), table, self._offsets, ids)

    def _best_values(self, flat: Tensor, scores: Scores, k: int, left_out: Filter) -> Values:
        """The exact k best of `_values_of`, and −∞ where there are fewer or the query has NaN."""
        best, ids, _ = map(array, _exact_topk(flat, scores, k, left_out))
        runs = (slice(start, start + 64) for start in range(0, len(ids), 64))
        values = np.concatenate(
            [best[:0], *(self._values_of(flat[r], scores.table, ids[r]) for r in runs)]
        )
        return np.where((best > -np.inf) & (values > -np.inf), values, -np.inf)

    def _tune(self, hidden: Tensor, scores: Scores) -> None:
        flat = scores.flat_queries(hidden)
        self._levels = list(self._tuned_levels(flat[queries.TUNED], scores))
        self._most_noise = math.inf
        self.recall, self._placed = self.measure_recall(hidden[queries.HELD_OUT]), 0
        noise = np.quantile(self._noise(flat, scores.table), NOISE_QUANTILE)
        self._settings["most_noise"] = self._most_noise = NOISE_MARGIN * float(noise)
        self._settings.update(levels=self._levels, recall=self.recall, placed_since_tuning=0)

    def _tuned_levels(self, flat: Tensor, scores: Scores) -> Iterator[Level]:
        """At each depth, the fewest lists to visit for the recall, with a margin for chance."""
        assert self._lists is not None
        deepest = (self._offsets > -np.inf).sum() / CLASSES_PER_DEPTH
        depths = [depth for depth in DEPTHS if depth <= deepest]
        best = self._best_values(flat, scores, max(depths, default=1), Filter())
        before = {level.depth: level.probes for level in self._levels}
        recall, probes, no_keys = self._wanted_recall, 4, np.empty(0, np.int64)
        for depth in depths:
            count = max(queries.MIN_QUERIES // 2, len(flat) * 2 * DEPTHS[0] // depth)
            probes = max(probes, before.get(depth, 0))
            while True:
                level = Level(
                    depth=depth,
                    probes=probes,
                    shortlist=round((4 * depth + 48) * max(1, probes / 192)),
                )
                found, _, _ = self._best(flat[:count], scores.table, level, depth, None, no_keys)
                shares = _hits(found, best[:count, :depth]) / depth
                if shares.mean() - 2 * shares.std() / math.sqrt(len(shares)) >= recall:
                    break
                if probes >= self._lists.count:
                    return
                factor = MORE_PROBES if 1 - shares.mean() < 2 * (1 - recall) else 1.5
                probes = min(math.ceil(probes * factor), self._lists.count)
            yield level

    def _updated(self, hidden: Tensor | None) -> "Index":
        head, scores, old = self._head, _whole_scores(self._head), self._settings["head"]
        table, offsets = scores.table, rows.offsets_of(scores)
        old_offsets = torch.from_numpy(self._offsets)
        classes = (offsets > self._masked_below).nonzero()[:, 0]
        is_as_wide = table.weight.shape[1] == old["size"][1]
        real = queries.from_arrays(self._arrays, table) if is_as_wide else None
        if hidden is not None:
            hidden = real = queries.sampled(scores, hidden)
        can_follow = is_as_wide and self._arrays.keys() >= lists.UPDATE_ARRAYS
        if not can_follow or len(classes) < MIN_CLASSES:
            return build_index(head, real, self._wanted_recall)
        now, shared = describe(table, old_offsets), min(len(offsets), len(old_offsets))
        may_have_moved = torch.ones_like(offsets, dtype=torch.bool)
        if now["weight"] == old["weight"]:
            both = offsets[:shared], old_offsets[:shared].to(offsets.dtype)
            may_have_moved[:shared] = ~torch.isclose(*both, ROUNDING, ROUNDING)
        has_new_options = now["score options"] != old["score options"]
        may_have_moved |= has_new_options
        vectors = functools.partial(rows.vectors_of, table, offsets)
        rows.check_finite(vectors, (may_have_moved & (offsets != -torch.inf)).nonzero()[:, 0])
        with without_autocast(table.weight.device), without_autocast(offsets.device):
            arrays, placed = lists.update(self._arrays, vectors, classes, may_have_moved)
            if len(arrays["outliers"]) > MAX_OUTLIER_SHARE * len(classes):
                return build_index(head, real, self._wanted_recall)
            placed += self._placed
            if has_new_options or placed > RETUNED_SHARE * len(classes):
                hidden = queries.stand_ins(scores, offsets, classes) if real is None else real
            settings = {"head": describe(table, offsets), "placed_since_tuning": placed}
            arrays |= {"offsets": offsets.numpy()} | queries.to_arrays(real)
            return Index(head, self._settings | settings, arrays, hidden)


@torch.no_grad()
def build_index(head: HasScores, hidden: Tensor | None, recall: float) -> Index:
    lists.load_faiss()
    if not 0 < recall < 1:
        raise ValueError(f"recall must lie between 0 and 1; got {recall!r}. topk() is exact")
    scores = _whole_scores(head)
    table, offsets = scores.table, rows.offsets_of(scores)
    classes = (offsets != -torch.inf).nonzero()[:, 0]
    rows.check_finite(vectors := functools.partial(rows.vectors_of, table, offsets), classes)
    hidden = None if hidden is None else queries.sampled(scores, hidden)
    settings = {"head": describe(table, offsets), "levels": [], "recall": 1.0}
    settings["wanted_recall"] = float(recall)
    arrays = {"offsets": offsets.numpy()} | queries.to_arrays(hidden)
    if len(classes) < MIN_CLASSES:
        return Index(head, settings, arrays)
    with without_autocast(table.weight.device), without_autocast(offsets.device):
        hidden = queries.stand_ins(scores, offsets, classes) if hidden is None else hidden
        augmented = torch.from_numpy(queries.augmented(scores.flat_queries(hidden), table))
        floor = rows.masked_below(vectors, classes, offsets, augmented, DEPTHS[-1])
        settings["masked_below"] = floor
        if len(classes := classes[offsets[classes] > floor]) < MIN_CLASSES:
            return Index(head, settings, arrays)
        arrays |= lists.build(vectors, classes, offsets, augmented[queries.FITTED])
        return Index(head, settings, arrays, hidden)


def _hits(found: Values, best: Values) -> Ints:
    """For each query, how many of the `best` scores were `found`. Equal scores count alike."""
    is_wanted = best > -np.inf
    last = np.where(is_wanted, best, np.finfo(best.dtype).max).min(1, keepdims=True)
    found = np.where(is_wanted, found, -np.inf)
    ties = np.minimum((found == last).sum(1), (best == last).sum(1))
    return np.asarray((found > last).sum(1) + ties)


def _whole_scores(head: HasScores) -> Scores:
    if not isinstance(head, HasScores):
        raise TypeError(f"head must be a Head; got {type(head).__name__}")
    if (scores := head.scores_view()).table.whole() is None:
        raise TypeError("an index needs the whole table; load this head's checkpoint into a Head")
    return scores


def _exact_search(flat: Tensor, scores: Scores, k: int, left_out: Filter) -> tuple[Values, Ints]:
    values, ids = with_padding(*_exact_topk(flat, scores, k, left_out), scores.ignore_index)
    return array(values), array(ids)


@torch.no_grad()
def _exact_topk(
    flat: Tensor, scores: Scores, k: int, left_out: Filter
) -> tuple[Tensor, Tensor, Tensor]:
    """The exact `topk` of the scores before the link."""
    with without_autocast(flat.device):
        block = replace(scores.whole_block(), link=lambda values: values)
        return topk(flat, block, k, left_out)
