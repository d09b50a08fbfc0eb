"""What the two steps of screening take and give. docs/mathematics.md has the method.

`Backend.scan` scores a pool of classes roughly, splits it into strata, and draws one winner from
each in proportion to û, the rough value of exp(score). `Backend.choose` keeps a few winners.
"""

from dataclasses import dataclass

from torch import Tensor

from fewmax._kernels.ragged import Lists

NONE = -1  # no row, block or position


@dataclass(kw_only=True, eq=False)
class Pool:
    """The classes that each example scores: a few blocks, each a list of S rows of the table.

    A class's position is block · S + slot. Its stratum is visit · width + slot % width.
    """

    width: int  # a power of two, and at least 16. With `members` it is 16, and divides S
    members: Tensor | None = None  # (B, S) int32, padded with NONE. None is one block of all rows
    visits: Tensor  # (N, P): each example's distinct blocks, followed by NONE
    skipped: Lists  # positions that an example leaves out
    probes: Tensor  # (N, T): positions whose log û is wanted, or NONE
    retired: Tensor | None = None  # booleans for the table's rows


@dataclass(kw_only=True, eq=False)
class Strata:
    """Each is (N, L). A stratum's Σ û is mass · exp(level), and NaN if the input holds NaN."""

    levels: Tensor
    masses: Tensor
    winners: Tensor  # int32 rows, which mean nothing where the mass is 0
    chances: Tensor  # each winner's share of its stratum's mass


@dataclass(kw_only=True, eq=False)
class Chosen:
    """A stratified draw for each example: the strata form m groups, and each gives one class."""

    ids: Tensor  # (N, m), with NONE for an empty group
    log_q: Tensor  # (N, m), with 0 for an empty group
    groups: Tensor  # (N, T): the group of each stratum that was asked for
    log_scales: Tensor  # (N, T): in that stratum, log Q = log û − log_scale
