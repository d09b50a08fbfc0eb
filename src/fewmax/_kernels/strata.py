"""What the two steps of screening take and give. docs/mathematics.md has the method.

`Backend.scan` scores a pool of classes roughly, splits it into strata, and draws one winner from
each in proportion to û, the rough value of exp(score) / Q. `Backend.choose` keeps a few winners.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NONE = -1  # no row, block or position


class Pool(NamedTuple):
    """The classes that each example scores: a few blocks, each a list of S rows of the table.

    A class's position is block · S + slot. Its stratum is visit · width + slot % width.
    """

    width: int  # a power of two, and at least 16
    members: Tensor | None  # (B, S) int32, padded with NONE. None is one block of every row
    visits: Tensor  # (N, P): each example's distinct blocks, followed by NONE
    # (N, E, 2): the start and end of each range of positions that an example leaves out.
    # Where `members` is None, a range holds one position at most.
    skipped: Tensor
    probes: Tensor  # (N, T): positions whose log û is wanted, or NONE
    log_q: Tensor | None = None  # (B, S), if the members are a sample
    retired: Tensor | None = None  # booleans for the table's rows


class Strata(NamedTuple):
    """Each is (N, L). A stratum's Σ û is mass · exp(level), and NaN if the input holds NaN."""

    levels: Tensor
    masses: Tensor
    winners: Tensor  # int32 rows, which mean nothing where the mass is 0
    chances: Tensor  # each winner's expected count: its share of the mass, times its Q in the pool

    @classmethod
    def joined(cls, parts: Sequence["Strata"]) -> "Strata":
        return cls(*(torch.cat(columns, 1) for columns in zip(*parts, strict=True)))


class Chosen(NamedTuple):
    """A stratified draw for each example: the strata form m groups, and each gives one class."""

    ids: Tensor  # (N, m), with NONE for an empty group
    log_q: Tensor  # (N, m), with 0 for an empty group
    groups: Tensor  # (N, T): the group of each stratum that was asked for
    log_scales: Tensor  # (N, T): in that stratum, log Q = log û − log_scale
