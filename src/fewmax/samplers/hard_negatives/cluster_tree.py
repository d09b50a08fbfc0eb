"""Coarse spherical k-means clusters of a table's rows, refreshed a few rows at a time.

A search of all centroids finds the most, so only past a million classes are the centroids
clustered in turn. Nothing synchronises with a GPU. A refresh draws nothing, so ranks that give it
the same vectors keep the same tree.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import can_read
from fewmax._kernels.cpu import memory
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import unit_length
from fewmax._kernels.strata import NONE, Pool

# A saved state is read by the layout that the next two lines give.
CLUSTER_SIZE, BRANCHING, MOST_AT_TOP = 80, 16, 16_384
SPARE_ROOM, WIDTH = 1.5, 16  # a node has room for whole rows of a pool of this width
BEAM, CHOICES = 8, 4
TOP_WIDTH = 32
SHARPNESS = 2000.0  # cosines times this leave the scan's draws no choice but the best
ITEMS_A_RECENTRING = 3  # far fewer than a node has, since a cluster's rows move together
RECENT = 4096  # targets, of which those that a pool missed are refreshed early
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
# The keys of a tree's state, and the number of dimensions of each tensor.
STATE_KEYS = {
    "cluster_slots": 1,
    "parent_slots": 1,
    "cluster_centroids": 2,
    "cluster_progress": 0,
    "cluster_queue": 1,
}


class Vectors(NamedTuple):
    """What is clustered. NONE has a vector of zeros, as has whatever belongs in no cluster."""

    of: Callable[[Tensor], Tensor]  # (n,) items to (n, d)
    sums: Callable[[Tensor], Tensor]  # (n, capacity) items to (n, d)

    @classmethod
    def rows_of(cls, table: Tensor) -> "Vectors":
        return cls(of=lambda items: row_sums(table, items[:, None]), sums=partial(row_sums, table))


def row_sums(table: Tensor, rows: Tensor) -> Tensor:
    """The sum of each list of `rows`, which are padded with NONE."""
    factors = (rows != NONE).to(table.dtype)
    return F.embedding_bag(rows.clamp(min=0), table, mode="sum", per_sample_weights=factors).float()


class Level:
    """Nodes that each hold a few items: classes, or the nodes of the level below.

    Both tables end in an entry of NONE, which the index NONE finds.

    Attributes:
        members: (nodes + 1, capacity), the item in each slot.
        slots: (items + 1,), each item's place in the flat `members`.
        centroids: (nodes, d), of length 1.
    """

    def __init__(self, slots: Tensor, centroids: Tensor, size: int) -> None:
        """Any `slots` will do: one that is out of range or taken twice becomes NONE."""
        self.centroids, self.size = memory.empty_like(centroids).copy_(centroids), size
        self.capacity = WIDTH * math.ceil(SPARE_ROOM * size / WIDTH)
        limit = len(centroids) * self.capacity
        slots = F.pad(slots.int(), (0, 1), value=NONE)
        slots = slots.where((slots >= 0) & (slots < limit), limit)
        items = torch.arange(len(slots), dtype=torch.int32, device=slots.device)
        members = slots.new_full((limit + self.capacity,), NONE)
        members.scatter_reduce_(0, slots.long(), items, "amax")[limit:] = NONE
        self.slots = slots.where(members[slots] == items, NONE)
        self.members = members.view(-1, self.capacity)

    def node_of(self, items: Tensor) -> Tensor:
        return self.slots[items].long() // self.capacity

    def move(self, items: Tensor, choices: Tensor) -> None:
        """Each of the distinct `items` goes to its first choice with room, or else stays."""
        if can_read(items):  # most items stay, and a CPU can drop those for free
            is_away = choices[:, 0] != self.node_of(items)
            items, choices = items[is_away], choices[is_away]
        old = self.slots[items].long()
        has_room = (self.members[choices].amin(2) == NONE) & (choices != NONE)
        is_open = has_room | (choices == (old // self.capacity)[:, None])
        wanted = choices.gather(1, is_open.byte().argmax(1, keepdim=True))[:, 0]
        wanted, order = wanted.where(wanted != old // self.capacity, NONE).sort(stable=True)
        items, old = items[order], old[order]
        # The n-th to want a node gets its n-th free slot.
        turn = torch.arange(len(items), device=items.device) - torch.searchsorted(wanted, wanted)
        column = ((self.members[wanted] == NONE).cumsum(1) <= turn[:, None]).sum(1)
        moves = (wanted != NONE) & (column < self.capacity)
        self.remove(items.where(moves, NONE))
        new = (wanted * self.capacity + column).where(moves, NONE)
        self.members.view(-1)[new] = items.where(moves, NONE).int()
        self.slots[items.where(moves, NONE)] = new.int()

    def remove(self, items: Tensor) -> None:
        none = self.slots.new_full((), NONE)
        self.members.view(-1)[self.slots[items]] = none
        self.slots[items] = none

    def recentre(self, nodes: Tensor, vectors: Vectors, seeds: Tensor) -> None:
        """A node that is almost empty starts again from one of the `seeds`."""
        members = self.members[nodes].long()
        is_small = (members != NONE).sum(1, keepdim=True) <= self.size // 8
        sums = torch.where(is_small, seeds[: len(nodes)], vectors.sums(members))
        self.centroids[nodes] = unit_length(sums)


def layout(num_classes: int) -> list[tuple[int, int]]:
    """From the leaves up, each level's number of nodes and their mean size."""
    levels = [(math.ceil(num_classes / CLUSTER_SIZE), CLUSTER_SIZE)]
    while levels[-1][0] > MOST_AT_TOP:
        levels.append((math.ceil(levels[-1][0] / BRANCHING), BRANCHING))
    return levels


def in_turn(start: Tensor, count: int, size: int) -> Tensor:
    """`count` distinct numbers of an endless sequence that sweeps those below `size` evenly."""
    stride = max(1, int(GOLDEN_RATIO * size))
    while math.gcd(stride, size) > 1:
        stride += 1
    turns = start + torch.arange(min(count, size), device=start.device)
    return turns % size * stride % size


class ClusterTree:
    """`levels[0]` holds the classes, and its nodes are the clusters.

    Attributes:
        progress: the number of classes whose turn for a refresh has come.
        recent: the last RECENT targets, with NONE for padding and for those that a pool held.
    """

    def __init__(self, levels: list[Level], progress: Tensor, recent: Tensor) -> None:
        self.levels, self.progress, self.recent, self._is_used = levels, progress, recent, False

    def is_new(self) -> bool:
        """Whether no class has had a turn. A GPU synchronises until one has."""
        self._is_used = self._is_used or bool(self.progress)
        return not self._is_used

    @classmethod
    def empty(cls, num_classes: int, dim: int, device: torch.device) -> "ClusterTree":
        levels, items = [], num_classes
        for nodes, size in layout(num_classes):
            slots = torch.full((items,), NONE, dtype=torch.int32, device=device)
            levels.append(Level(slots, torch.zeros(nodes, dim, device=device).float(), size))
            items = nodes
        progress = torch.zeros((), dtype=torch.long, device=device)
        return cls(levels, progress, progress.new_full((RECENT,), NONE))

    @classmethod
    def from_state(cls, state: dict[str, Tensor], num_classes: int) -> "ClusterTree":
        """The state may be of any number of classes: clusters and levels are cut or added."""
        classes, centroids = state["cluster_slots"], state["cluster_centroids"]
        sizes = [count for count, _ in layout(len(classes))]
        all_slots = torch.cat([classes, state["parent_slots"]]).split([len(classes), *sizes[:-1]])
        saved = zip(all_slots, centroids.split(sizes), strict=True)
        levels, items = [], num_classes
        for count, size in layout(num_classes):
            slots, means = next(saved, (classes[:0], centroids[:0]))
            slots = F.pad(slots, (0, items - len(slots)), value=NONE)
            levels.append(Level(slots, F.pad(means.float(), (0, 0, 0, count - len(means))), size))
            items = count
        recent = state["cluster_queue"].long()
        recent = recent.where((recent >= 0) & (recent < num_classes), NONE)
        return cls(levels, state["cluster_progress"].long().clamp(min=0), recent)

    def state(self) -> dict[str, Tensor]:
        classes, *upper = (level.slots[:-1] for level in self.levels)
        return {
            "cluster_slots": classes.clone(),
            "parent_slots": torch.cat([classes[:0], *upper]),
            "cluster_centroids": torch.cat([level.centroids for level in self.levels]),
            "cluster_progress": self.progress.clone(),
            "cluster_queue": self.recent.clone(),
        }

    def search(
        self, backend: Backend, queries: Tensor, wanted: Tensor, count: int, level: int = 0
    ) -> Tensor:
        """A beam search for up to `count` nodes of `level` with the largest products, best first.

        The result is padded with NONE, which is all that a query gets unless it is `wanted`.
        """
        queries, visits = unit_length(queries) * SHARPNESS, wanted[:, None].long() - 1
        pool = Pool(width=TOP_WIDTH, visits=visits, skipped=visits[:, :0], probes=visits[:, :0])
        for index in range(len(self.levels) - 1, level - 1, -1):
            factors = Factors(hidden=queries, weight=self.levels[index].centroids)
            strata, _ = backend.scan(factors, pool, visits.new_zeros(()))
            places = backend.best_places(strata.levels, count if index == level else BEAM)
            nodes = strata.winners.gather(1, places).long()
            nodes = nodes.where(strata.masses.gather(1, places) > 0, NONE)
            pool = replace(pool, width=WIDTH, members=self.levels[index].members, visits=nodes)
        return nodes

    def refresh(self, backend: Backend, rows: Vectors, count: int, urgent: Tensor) -> None:
        """One step of Lloyd's algorithm, for the next `count` classes and their share of the nodes.

        The `urgent` classes, which may repeat or be NONE, move too.
        """
        start, self._is_used = self.progress.clone(), True
        self.progress += count
        for index, level in enumerate(self.levels):
            vectors = Vectors.rows_of(self.levels[index - 1].centroids) if index else rows
            items = in_turn(start, count, len(level.slots) - 1)
            share = math.ceil(len(items) / ITEMS_A_RECENTRING)
            nodes = in_turn(start // ITEMS_A_RECENTRING, share, len(level.centroids))
            items = items if index else _without_repeats(torch.cat([items, urgent]))
            queries = vectors.of(items)
            level.recentre(nodes, vectors, queries)
            belongs = queries.any(1)
            level.remove(items.where(~belongs, NONE))
            level.move(items, self.search(backend, queries, belongs, CHOICES, index))
            # Refresh upper levels more often: a misplaced node makes its classes unreachable.
            start, count = start // 4, math.ceil(count / 4)


def is_whole_state(state: dict[str, Tensor]) -> bool:
    if {key: value.dim() for key, value in state.items()} != STATE_KEYS:
        return False
    sizes = [count for count, _ in layout(len(state["cluster_slots"]))]
    lengths = {"parent_slots": sum(sizes[:-1]), "cluster_centroids": sum(sizes)}
    lengths["cluster_queue"] = RECENT
    return sizes[0] > 0 and all(len(state[key]) == length for key, length in lengths.items())


def _without_repeats(items: Tensor) -> Tensor:
    """In the same order. A GPU cannot drop them without synchronising, so they become NONE."""
    items = items[items != NONE] if can_read(items) else items
    ordered, order = items.sort(stable=True)
    is_repeat = F.pad(ordered[1:] == ordered[:-1], (1, 0))
    return items.scatter(0, order, ordered.masked_fill(is_repeat, NONE))
