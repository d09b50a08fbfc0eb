"""The public index: it chooses how hard to search, applies the filters, and scores exactly."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from fewmax._app.arrays import Arrays
from fewmax._core.blocks import Filter, Scorer
from fewmax._core.class_lists import find_excluded
from fewmax._core.index import lists, queries, shortlist, storage
from fewmax._core.index.levels import Level, depth_for, level_for
from fewmax._core.index.shortlist import NO_FLAGS, NO_LISTS, Scores
from fewmax._core.index.watch import Watch, describe
from fewmax._core.tables import Table
from fewmax._errors import InputError
from fewmax._kernels.cpu.jit import Ints
from fewmax._kernels.cpu.threads import array
from fewmax._kernels.reference.scores import PLAIN, without_autocast

if TYPE_CHECKING:
    from fewmax._core.exact import ExactMethods

MIN_CLASSES = 20_000  # fewer are searched exactly in about the same time
# A search is tuned to find the best so many classes, and interpolated for numbers in between.
DEPTHS = (10, 20, 64, 256, 1024)
MORE_PROBES = 1.15
CAPPED_SLOPES = (0.3, 0.05)  # a softcap flattens high products, and the bias then counts more
MAX_GATHERED, MAX_PYTHON_LIST = 1 << 22, 256


class Index:
    """Approximate `topk`, from `head.index()`. It reads its head's rows, and keeps no copy.

    A search raises a `RuntimeError` once the head's scores have changed. Classes that are retired
    later are left out, with no need for a new index.

    Attributes:
        recall: the share of the exact 10 best that it found, for queries that it was not tuned on.
            They are stand-ins unless `head.index` was given real ones.
    """

    def __init__(self, head: "ExactMethods", settings: dict[str, Any], arrays: Arrays) -> None:
        self._head, self._settings, self._arrays = head, settings, arrays
        size, dim = settings["head"]["size"]
        self._offsets = arrays["offsets"]
        if self._offsets.shape != (size,) or self._offsets.dtype not in (np.float32, np.float64):
            raise ValueError("its offsets have the wrong shape or type")
        self._watch = Watch(head, settings["head"], torch.from_numpy(self._offsets))
        self._lists = lists.Lists(arrays, dim + 1, size) if "codes" in arrays else None
        self._levels = [Level(*map(int, each)) for each in settings["levels"]]
        if any(not self._lists or min(each) < 1 or each[0] > each[2] for each in self._levels):
            raise ValueError("its settings are out of range")
        self.recall = float(settings["recall"])

    @classmethod
    @torch.no_grad()
    def load(cls, path: str | os.PathLike[str], head: "ExactMethods") -> Self:
        """The index that `save` wrote, for a head with the same scores. Nothing is unpickled."""
        lists.load_faiss()
        table, (settings, arrays) = _whole_table(head), storage.read(path := Path(path))
        try:
            index = cls(head, settings, arrays)
            change = index._watch.change(table)
        except (KeyError, TypeError, ValueError) as error:
            raise storage.damaged(path, error) from None
        if change:
            raise InputError(
                f"{path} was built from another head, or {change} since. Load the state that it "
                "was built from, or build it again with head.index()"
            )
        return index

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically. It does not hold the head, which `load` needs too."""
        storage.write(Path(path), self._settings, self._arrays)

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
        of `Head.topk`. A query that needs more than the 1,024 best is answered exactly.
        """
        head = self._head
        k, (flat, table) = head._checked_k(k), head._exact_inputs(hidden)
        if change := self._watch.change(table):
            raise RuntimeError(
                f"the head is no longer the one that was indexed: {change}. Call head.index() again"
            )
        left_out = None if allowed is not None else _one_list(head, hidden, exclude)
        left_out = head._filter(hidden, exclude, allowed) if left_out is None else left_out
        found, shape = self._search(flat, table, k, left_out), (*hidden.shape[:-1], k)
        scores, ids = (torch.from_numpy(each.reshape(shape)) for each in found)
        if not flat.is_cpu:
            scores, ids = scores.to(flat.device), ids.to(flat.device)
        scores = head.loss.link(scores)
        if head.loss.log_z is not None:
            scores = scores - head._log_z(flat, table).detach().view(*shape[:-1], 1)
        return scores, ids

    def measure_recall(
        self,
        hidden: Tensor,
        k: int = 10,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> float:
        """The share of the classes of the head's exact `topk` that this one finds."""
        options = {"exclude": exclude, "allowed": allowed}
        scores, ids = (each.reshape(-1, k) for each in self.topk(hidden, k, **options))
        best = self._head.topk(hidden, k, **options)[1].reshape(-1, k)
        is_hit = find_excluded(ids, best) & (scores > -torch.inf)
        wanted = int((scores > -torch.inf).sum())
        return int(is_hit.sum()) / wanted if wanted else 1.0

    def __repr__(self) -> str:
        how = "exact"
        if self._lists is not None and self._levels:
            how = f"{self._levels[0].probes} of {self._lists.count} lists"
        return f"Index({len(self._offsets)} classes, {how}, recall@10={self.recall:.3f})"

    def _search(
        self, flat: Tensor, table: Table, k: int, left_out: Filter, deeper_than: int = 0
    ) -> tuple[Scores, Ints]:
        """The scores are those before the link."""
        head, (mask, listed) = self._head, left_out
        level = level_for(self._levels, depth_for(k, left_out), deeper_than)
        if level is None or not flat.shape[0]:
            with torch.no_grad(), without_autocast(flat.device):
                exact, best, _ = table.topk(flat, _unlinked(head, table), k, left_out)
            return array(exact), array(best.masked_fill(exact == -torch.inf, head.ignore_index))
        scores, ids, is_short = self._best(flat, table, level, k, left_out)
        if is_short:
            short = np.flatnonzero(scores[:, -1] == -np.inf)
            rest = Filter(mask, None if listed is None else listed[short])
            scores[short], ids[short] = self._search(flat[short], table, k, rest, level.depth)
        return scores, ids

    def _best(
        self, flat: Tensor, table: Table, level: Level, k: int, left_out: Filter
    ) -> tuple[Scores, Ints, bool]:
        """`shortlist.best_of` for one search."""
        assert self._lists is not None
        (count, dim), (mask, listed) = flat.shape, left_out
        if count > (step := max(1, MAX_GATHERED // (level.shortlist * dim))):
            runs = [slice(start, start + step) for start in range(0, count, step)]
            filters = (Filter(mask, None if listed is None else listed[run]) for run in runs)
            parts = (
                self._best(flat[run], table, level, k, own)
                for run, own in zip(runs, filters, strict=True)
            )
            scores, classes, are_short = zip(*parts, strict=True)
            return np.concatenate(scores), np.concatenate(classes), any(are_short)
        transform, lifted = table.transform or PLAIN, queries.lifted(flat, table)
        ids = self._lists.search(lifted, level.probes, level.shortlist)
        if transform.softcap is not None and not transform.inner_bias:
            more = (queries.lifted(flat, table, slope) for slope in CAPPED_SLOPES)
            ids = np.concatenate([ids, *(self._lists.search(each, *level[1:]) for each in more)], 1)
        dropped = NO_FLAGS
        for flags in (mask, self._head._retired):
            if flags is not None:
                own = shortlist.take(flags, ids)
                dropped = own if dropped is NO_FLAGS else dropped | own
        found = shortlist.scored(flat, lifted, table, self._offsets, ids)
        own_lists = NO_LISTS if listed is None else array(listed)
        return shortlist.best_of(found, ids, level.depth, k, dropped, own_lists)

    def _tune(self, flat: Tensor, table: Table, recall: float) -> None:
        """At each depth, the fewest lists to visit for `recall`, with a margin for chance."""
        assert self._lists is not None
        depths = [each for each in DEPTHS if 4 * each <= (self._offsets > -np.inf).sum()]
        scorer, probes = _unlinked(self._head, table), 4
        best = array(table.topk(flat, scorer, max(depths, default=1), Filter())[0])
        for depth in depths:
            count = max(queries.MIN_QUERIES // 2, len(flat) * 2 * DEPTHS[0] // depth)
            last = best[:count, depth - 1, None]
            while True:  # by score, so that classes that tie are as good as each other
                level = Level(depth, probes, round((4 * depth + 48) * max(1, probes / 192)))
                scores = self._best(flat[:count], table, level, depth, Filter())[0]
                shares = (scores >= last - 1e-6 * (1 + abs(last))).mean(1)
                if shares.mean() - 2 * shares.std() / math.sqrt(len(shares)) >= recall:
                    break
                if probes == self._lists.count:
                    return
                factor = MORE_PROBES if 1 - shares.mean() < 2 * (1 - recall) else 1.5
                probes = min(math.ceil(probes * factor), self._lists.count)
            self._levels.append(level)


@torch.no_grad()
def build(head: "ExactMethods", hidden: Tensor | None, recall: float) -> Index:
    lists.load_faiss()
    if not 0 < recall < 1:
        raise ValueError(f"recall must lie between 0 and 1; got {recall!r}. topk() is exact")
    table = _whole_table(head)
    offsets = head._class_offsets(table).to("cpu", copy=True)
    if head._retired is not None:
        offsets.masked_fill_(head._retired.cpu(), -torch.inf)
    classes = (offsets != -torch.inf).nonzero()[:, 0]

    def vectors(ids: Tensor) -> Tensor:
        rows = (table.transform or PLAIN).rows(table.weight[ids.to(table.weight.device)])
        return torch.cat([rows.to("cpu", torch.float32), offsets[ids, None].float()], 1)

    for part in classes.split(lists.SPAN):
        if len(broken := part[~vectors(part).isfinite().all(1)]):
            raise ValueError(f"class {int(broken[0])} has NaN or infinity in its weight or bias")
    hidden = None if hidden is None else queries.sampled(hidden, len(head._exact_inputs(hidden)[0]))
    settings = {"head": describe(table, offsets), "levels": [], "recall": 1.0}
    arrays = {"offsets": offsets.numpy()}
    if len(classes) < MIN_CLASSES:
        return Index(head, settings, arrays)
    with without_autocast(table.weight.device), without_autocast(offsets.device):
        hidden = queries.stand_ins(table, offsets, classes) if hidden is None else hidden
        flat = head._exact_inputs(hidden)[0]
        arrays |= lists.build(vectors, classes, torch.from_numpy(queries.lifted(flat, table)))
        index = Index(head, settings, arrays)
        index._tune(flat[::2], table, recall)
    index.recall = index.measure_recall(hidden[1::2])
    settings.update(levels=index._levels, recall=index.recall)
    return index


def _whole_table(head: "ExactMethods") -> Table:
    if not hasattr(head, "_exact_inputs"):
        raise TypeError(f"head must be a Head; got {type(head).__name__}")
    if (table := head._table()).whole() is None:
        raise TypeError(
            "an index needs the whole table in one process; load this head's checkpoint into a "
            "Head, or give each rank's export() to a store of your own"
        )
    return table


def _one_list(head: "ExactMethods", hidden: Tensor, exclude: Tensor | None) -> Filter | None:
    """`head._filter` for one query's short and valid list, in a tenth of the time. Else None."""
    if not (isinstance(exclude, Tensor) and exclude.dtype == torch.long and exclude.is_cpu):
        return None
    shape, size, padding = exclude.shape, head.num_classes, head.ignore_index
    is_one = bool(shape) and shape[:-1] == hidden.shape[:-1] and shape[:-1].numel() == 1
    if not (is_one and hidden.is_cpu and shape[-1] <= MAX_PYTHON_LIST):
        return None
    ids = [each for each in exclude.numpy().ravel().tolist() if each != padding]
    if ids and not 0 <= min(ids) <= max(ids) < size:
        return None
    ids += [padding] * (0 <= padding < size)
    return Filter(None, torch.from_numpy(np.array([ids], np.int64)))


def _unlinked(head: "ExactMethods", table: Table) -> Scorer:
    return head._scorer(table)._replace(link=lambda scores: scores)
