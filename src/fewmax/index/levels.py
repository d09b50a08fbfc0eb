"""How hard faiss searches, for a number of classes and the filters on them."""

import math
from typing import NamedTuple

from torch import Tensor


class Level(NamedTuple):
    """To find the best `depth` classes, faiss takes a `shortlist` from `probes` of its lists."""

    depth: int
    probes: int
    shortlist: int


def depth_for(k: int, mask: Tensor | None, longest_list: int) -> int:
    """How many of the best classes will nearly always hold k that the filters leave."""
    wanted = k + min(k, longest_list)
    if mask is None:
        return wanted
    gone = int(mask.count_nonzero()) / len(mask)
    return math.ceil((wanted + 2 * math.sqrt(wanted * gone)) / max(1 - gone, 1 / len(mask)))


def level_for(tuned: list[Level], depth: int, deeper_than: int) -> Level | None:
    """None if there is none so deep. A first try is interpolated, in the logarithm of `depth`."""
    below = None
    for level in tuned:
        if level.depth >= depth and level.depth > deeper_than:
            if below is None or deeper_than or level.depth == depth:
                return level
            way = math.log(depth / below.depth) / math.log(level.depth / below.depth)
            probes = below.probes + way * (level.probes - below.probes)
            size = below.shortlist + way * (level.shortlist - below.shortlist)
            return Level(
                depth=depth, probes=math.ceil(probes), shortlist=max(depth, math.ceil(size))
            )
        below = level
    return None
