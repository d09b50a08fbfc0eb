"""Build the pool over this process's rows, scan it, and choose each example's candidates."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.problem import Factors
from fewmax._kernels.reference.scores import PLAIN, ScoreTransform, without_autocast
from fewmax._kernels.strata import NONE, Pool
from fewmax.samplers.cluster_tree import WIDTH, Level

TABLE_WIDTH = 256  # strata


class Request(NamedTuple):
    """Each has a row for every example. The lists are padded with NONE."""

    hidden: Tensor
    visits: Tensor  # its clusters, or the one block of the whole table. Padding has none
    skipped: Tensor  # the classes that it must not draw
    targets: Tensor  # the classes whose Q it needs


class Drawn(NamedTuple):
    ids: Tensor  # (N, m), with NONE where a group is empty
    log_q: Tensor
    groups: Tensor  # (N, T): the candidate that each target replaces, or NONE outside the pool
    target_log_q: Tensor


def from_table(table: Table, request: Request, count: int, seed: Tensor, backend: str) -> Drawn:
    """The pool is every row."""
    hidden, visits, skipped, targets = request
    tensors = (hidden, table.weight, table.bias, _retired_rows(table), visits)
    lists = (table.rows_of(skipped), table.rows_of(targets))
    transform = table.transform or PLAIN
    options = [
        transform.scale,
        transform.softcap or 0.0,
        *map(float, (transform.cosine, transform.inner_bias, transform.scaled_queries)),
    ]
    scan = _from_rows_operator if torch.compiler.is_compiling() else _from_rows
    return _with_classes(table, Drawn(*scan(*tensors, *lists, seed, count, options, backend)))


def _from_rows(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    retired: Tensor | None,
    visits: Tensor,
    skipped: Tensor,
    targets: Tensor,
    seed: Tensor,
    count: int,
    options: list[float],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scale, softcap, cosine, inner_bias, scaled_queries = options
    transform = ScoreTransform(
        scale=scale,
        softcap=softcap or None,
        cosine=bool(cosine),
        inner_bias=bool(inner_bias),
        scaled_queries=bool(scaled_queries),
    )
    pool = Pool(width=TABLE_WIDTH, visits=visits, skipped=skipped, probes=targets, retired=retired)
    strata = (targets % TABLE_WIDTH).where(targets != NONE, NONE) if targets.numel() else targets
    factors = Factors(hidden=hidden, weight=weight, bias=bias, transform=transform)
    return tuple(_screen(factors, pool, strata, count, seed, backend))  # type: ignore[return-value]


# As an operator, the kernels run inside a compiled graph.
_from_rows_operator = torch.library.custom_op("fewmax::screen", _from_rows, mutates_args=())


@_from_rows_operator.register_fake
def _(hidden: Tensor, *arguments: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    targets, count = arguments[5], arguments[7]
    shapes = ((hidden.shape[0], count), targets.shape)
    kinds = (torch.long, torch.float32)
    return tuple(hidden.new_empty(shape, dtype=kind) for shape in shapes for kind in kinds)  # type: ignore


def from_clusters(
    table: Table, request: Request, clusters: Level, count: int, seed: Tensor, backend: str
) -> Drawn:
    """The pool is the example's clusters."""
    hidden, visits, skipped, targets = request
    members, retired = clusters.members, _retired_rows(table)
    if table.num_shards > 1:  # only the visited clusters are read
        visited, members = visits.clamp(min=0).unique(), torch.empty_like(members)
        members[visited] = table.rows_of(clusters.members[visited].long()).int()
    probes = clusters.slots[targets].long().where(table.rows_of(targets) != NONE, NONE)
    pool = Pool(
        width=WIDTH,
        members=members,
        visits=visits,
        skipped=clusters.slots[skipped].long(),
        probes=probes,
        retired=retired,
    )
    is_there = ((probes // clusters.capacity)[..., None] == visits[:, None]).byte()
    strata = is_there.argmax(2) * WIDTH + probes % WIDTH
    strata = strata.where(is_there.amax(2).bool() & (probes != NONE), NONE)
    factors = Factors(
        hidden=hidden, weight=table.weight, bias=table.bias, transform=table.transform
    )
    return _with_classes(table, _screen(factors, pool, strata, count, seed, backend))


def _screen(
    factors: Factors, pool: Pool, strata: Tensor, count: int, seed: Tensor, name: str
) -> Drawn:
    """`strata` are those of the pool's probes."""
    backend = backends.select(factors.hidden, name)
    with without_autocast(seed.device):
        winners, probed = backend.scan(factors, pool, seed)
        chosen = backend.choose(winners, count, strata, seed)
    ids, log_q, groups, log_scales = chosen.ids, chosen.log_q, chosen.groups, chosen.log_scales
    if not strata.numel():
        return Drawn(ids, log_q.float(), groups, log_scales.float())
    # A masked target has û = 0. Any finite Q then leaves its loss as large as its score is low.
    target_log_q = (probed - log_scales).nan_to_num(torch.nan, 0, 0)
    is_outside = strata == NONE
    return Drawn(
        ids,
        log_q.float(),
        groups.masked_fill(is_outside, NONE),
        target_log_q.masked_fill(is_outside, 0).float(),
    )


def _retired_rows(table: Table) -> Tensor | None:
    if table.retired is None or (classes := table.shard_classes()) is None:
        return table.retired
    return table.retired[classes]


def _with_classes(table: Table, drawn: Drawn) -> Drawn:
    if (classes := table.shard_classes()) is None:
        return drawn
    return drawn._replace(ids=classes[drawn.ids].where(drawn.ids != NONE, NONE))
