"""A tree of spherical k-means clusters over a table's rows, refreshed a few rows at a time.

Every shape is fixed and nothing synchronises with a GPU. A refresh draws nothing, so ranks that
give it the same vectors keep the same tree.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._checks import can_read
from fewmax._kernels.cpu import memory
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.backend import Backend
from fewmax._kernels.reference.scores import unit_length

NONE = -1  # no item, node or slot
# A saved state is read by the layout that the next three lines give.
CLUSTER_SIZE, BRANCHING, MOST_AT_TOP = 16, 16, 1024
CENTROID_FLOATS = 5  # for each class, at most: wide rows get larger clusters
SPARE_ROOM, SLOT_MULTIPLE = 1.5, 8  # the kernels score eight slots at a time
BEAM, CHOICES, SHALLOW = 8, 4, 3
RECENTRINGS = 2  # of each node in a sweep, which then does the work of two
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

# Vectors for ids, with zeros for NONE and for what belongs in no cluster. A vector's length is its
# weight in the centroid.
Vectors = Callable[[Tensor], Tensor]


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
        self.capacity = SLOT_MULTIPLE * math.ceil(SPARE_ROOM * size / SLOT_MULTIPLE)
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

    def member_at(self, nodes: Tensor, places: Tensor) -> Tensor:
        """`members[nodes]`, flat for each row of `nodes`, at that row's `places`."""
        return self.members[nodes.gather(1, places // self.capacity), places % self.capacity].long()

    def move(self, items: Tensor, choices: Tensor) -> None:
        """Each of the distinct `items` goes to its first choice with room, or else stays."""
        if can_read(items):  # most are at home, and here it costs nothing to pick the rest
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
        sums = torch.where(is_small, seeds[: len(nodes)], vectors(members).sum(1))
        self.centroids[nodes] = unit_length(sums)


def layout(num_classes: int, dim: int) -> list[tuple[int, int]]:
    """From the leaves up, each level's number of nodes and their mean size."""
    size = max(CLUSTER_SIZE, math.ceil(dim / CENTROID_FLOATS))
    levels = [(math.ceil(num_classes / size), size)]
    while levels[-1][0] > MOST_AT_TOP:
        levels.append((math.ceil(levels[-1][0] / BRANCHING), BRANCHING))
    return levels


def in_turn(step: Tensor, count: int, size: int) -> Tensor:
    """`count` distinct numbers below `size`, spread evenly. Steps go through all of them."""
    stride = max(1, int(GOLDEN_RATIO * size))
    while math.gcd(stride, size) > 1:
        stride += 1
    turns = step * min(count, size) + torch.arange(min(count, size), device=step.device)
    return turns % size * stride % size


class ClusterTree:
    """`levels[0]` holds the classes, and its nodes are the clusters.

    `progress` counts the classes whose turn for a refresh has come.
    """

    def __init__(self, levels: list[Level], progress: Tensor) -> None:
        self.levels, self.progress = levels, progress

    @property
    def thrift(self) -> int:
        """A deep tree outgrows the cache, so it is searched and refreshed with half the effort."""
        return 1 if len(self.levels) <= SHALLOW else 2

    @classmethod
    def empty(cls, num_classes: int, dim: int, device: torch.device) -> "ClusterTree":
        levels, items = [], num_classes
        for nodes, size in layout(num_classes, dim):
            slots = torch.full((items,), NONE, dtype=torch.int32, device=device)
            levels.append(Level(slots, torch.zeros(nodes, dim, device=device).float(), size))
            items = nodes
        return cls(levels, torch.zeros((), dtype=torch.long, device=device))

    def search(
        self, backend: Backend, queries: Tensor, wanted: Tensor, count: int, level: int = 0
    ) -> Tensor:
        """A beam search for up to `count` nodes of `level` with the largest products, best first.

        The result is padded with NONE, which is all that a query gets unless it is `wanted`.
        """
        top, centroids, beam = len(self.levels) - 1, self.levels[-1].centroids, BEAM // self.thrift
        nodes = backend.best_rows(
            queries, centroids, min(count if top == level else beam, len(centroids))
        )
        nodes = nodes.where(wanted[:, None], NONE)
        for index in range(top - 1, level - 1, -1):
            above, factors = self.levels[index + 1], Factors(queries, self.levels[index].centroids)
            scores = backend.member_scores(factors, above.members, nodes)
            places = backend.best_places(scores, count if index == level else beam)
            nodes = above.member_at(nodes, places)
        return nodes

    def refresh(self, backend: Backend, rows: Vectors, turn: Tensor, count: int) -> None:
        """One step of Lloyd's algorithm for `count` classes, and for their share of the nodes."""
        for index, level in enumerate(self.levels):
            vectors = self._centroids(index - 1) if index else rows
            items = in_turn(turn, count, len(level.slots) - 1)
            queries = vectors(items)
            share = math.ceil(RECENTRINGS * len(items) / level.size)
            nodes = in_turn(turn, share, len(level.centroids))
            level.recentre(nodes, vectors, queries)
            belongs = queries.any(1)
            level.remove(items.where(~belongs, NONE))
            level.move(items, self.search(backend, queries, belongs, CHOICES, index))
            count = math.ceil(count / 4)  # few nodes, and a lost one hides all its classes

    def _centroids(self, index: int) -> Vectors:
        centroids = self.levels[index].centroids
        return lambda nodes: centroids[nodes] * (nodes != NONE)[..., None]
