"""Build the pool over this process's rows, scan it, and choose each example's candidates."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fewmax._core.class_lists import mapped
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.problem import Factors
from fewmax._kernels.ragged import Lists
from fewmax._kernels.reference.scores import PLAIN, ScoreTransform, without_autocast
from fewmax._kernels.strata import NONE, Chosen, Pool, Strata
from fewmax.samplers.hard_negatives.cluster_tree import WIDTH, Level
from fewmax.samplers.hard_negatives.wide_draw import WideDraw

TABLE_WIDTH = 256  # strata


@dataclass(kw_only=True, eq=False)
class Request:
    """What each example asks of a scan. The lists are padded with NONE."""

    hidden: Tensor
    visits: Tensor  # its clusters, or the one block of the whole table. Padding has none
    skipped: Lists  # the classes that it must not draw
    targets: Tensor  # the classes whose Q it needs


@dataclass(kw_only=True, eq=False)
class Drawn:
    ids: Tensor  # (N, m), with NONE where a group is empty
    log_q: Tensor
    groups: Tensor  # (N, T): the candidate that each target replaces, or NONE outside the pool
    target_log_q: Tensor


def from_table(scores: Scores, request: Request, count: int, seed: Tensor) -> Drawn:
    """The pool is every row."""
    table, transform = scores.table, scores.table.transform or PLAIN
    scan: Any = _from_rows_operator if torch.compiler.is_compiling() else _from_rows
    ids, log_q, groups, target_log_q = scan(
        hidden=request.hidden,
        weight=table.weight,
        bias=table.bias,
        retired=table.retired_rows(),
        visits=request.visits,
        skipped=mapped(request.skipped, table.rows_of),
        targets=table.rows_of(request.targets),
        seed=seed,
        count=count,
        scale=transform.scale,
        softcap=transform.softcap,
        cosine=transform.cosine,
        inner_bias=transform.inner_bias,
        scaled_queries=transform.scaled_queries,
        backend=scores.backend,
    )
    drawn = Drawn(ids=ids, log_q=log_q, groups=groups, target_log_q=target_log_q)
    return _with_classes(table, drawn)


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
    scale: float,
    softcap: float | None,
    cosine: bool,
    inner_bias: bool,
    scaled_queries: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """An operator takes only tensors and numbers."""
    transform = ScoreTransform(
        scale=scale,
        softcap=softcap,
        cosine=cosine,
        inner_bias=inner_bias,
        scaled_queries=scaled_queries,
    )
    pool = Pool(width=TABLE_WIDTH, visits=visits, skipped=skipped, probes=targets, retired=retired)
    strata = (targets % TABLE_WIDTH).where(targets != NONE, NONE) if targets.numel() else targets
    factors = Factors(hidden=hidden, weight=weight, bias=bias, transform=transform)
    kernels = backends.select(hidden, backend)
    with without_autocast(seed.device):
        found, probed = kernels.scan(factors, pool, seed)
        drawn = _drawn(kernels.choose(found, count, strata, seed), strata, probed)
    return drawn.ids, drawn.log_q, drawn.groups, drawn.target_log_q


# As an operator, the kernels run inside a compiled graph.
_from_rows_operator = torch.library.custom_op("fewmax::screen", _from_rows, mutates_args=())


@_from_rows_operator.register_fake
def _(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    retired: Tensor | None,
    visits: Tensor,
    skipped: Tensor,
    targets: Tensor,
    seed: Tensor,
    count: int,
    *options: object,
) -> tuple[Tensor, ...]:
    shapes = ((hidden.shape[0], count), targets.shape)
    kinds = (torch.long, torch.float32)
    return tuple(hidden.new_empty(shape, dtype=kind) for shape in shapes for kind in kinds)


def from_clusters(
    scores: Scores,
    request: Request,
    clusters: Level,
    wide: WideDraw | None,
    count: int,
    seed: Tensor,
) -> Drawn:
    """The pool is the example's clusters, and the classes of `wide` that lie outside them."""
    table, visits, targets = scores.table, request.visits, request.targets
    members, backend = clusters.members, backends.select(request.hidden, scores.backend)
    if table.num_shards > 1:  # only the visited clusters are read
        visited, members = visits.clamp(min=0).unique(), torch.empty_like(members)
        members[visited] = table.rows_of(clusters.members[visited].long()).int()
    probes = clusters.slots[targets].long().where(table.rows_of(targets) != NONE, NONE)
    pool = Pool(
        width=WIDTH,
        members=members,
        visits=visits,
        skipped=mapped(request.skipped, lambda ids: clusters.slots[ids].long()),
        probes=probes,
        retired=table.retired_rows(),
    )
    is_there = ((probes // clusters.capacity)[..., None] == visits[:, None]).byte()
    strata = is_there.argmax(2) * WIDTH + probes % WIDTH
    strata = strata.where(is_there.amax(2).bool() & (probes != NONE), NONE)
    factors = Factors(
        hidden=request.hidden, weight=table.weight, bias=table.bias, transform=table.transform
    )
    found, probed = backend.scan(factors, pool, seed)
    if wide is not None:
        rest = wide.scan(
            backend, table, request.hidden, request.skipped, clusters, visits, seed ^ 1
        )
        found = Strata(
            **{key: torch.cat([own, vars(rest)[key]], 1) for key, own in vars(found).items()}
        )
    chosen = backend.choose(found, count, strata, seed)
    chosen = chosen if wide is None else wide.as_rows(table, chosen)
    return _with_classes(table, _drawn(chosen, strata, probed))


def _drawn(chosen: Chosen, strata: Tensor, probed: Tensor) -> Drawn:
    """`strata` are those of the pool's probes, and `probed` their log û."""
    groups, target_log_q = chosen.groups, chosen.log_scales
    if strata.numel():
        # A masked target has û = 0. Any finite Q then leaves its loss as large as its score is low.
        target_log_q = (probed - chosen.log_scales).nan_to_num(torch.nan, 0, 0)
        is_outside = strata == NONE
        groups, target_log_q = (
            groups.masked_fill(is_outside, NONE),
            target_log_q.masked_fill(is_outside, 0),
        )
    return Drawn(
        ids=chosen.ids, log_q=chosen.log_q.float(), groups=groups, target_log_q=target_log_q.float()
    )


def _with_classes(table: Table, drawn: Drawn) -> Drawn:
    if (classes := table.shard_classes()) is None:
        return drawn
    return replace(drawn, ids=classes[drawn.ids].where(drawn.ids != NONE, NONE))
