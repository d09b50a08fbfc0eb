"""Screening's kernels, on torch's tensors and threads."""

import numpy as np
import torch
from torch import Tensor

from fewmax._kernels.cpu.aligned import aligned_empty, padded, recycled
from fewmax._kernels.cpu.ids import group_rows
from fewmax._kernels.cpu.jit import Floats, Ints
from fewmax._kernels.cpu.screening.choice import Choice, choose_one
from fewmax._kernels.cpu.screening.products import STRIP
from fewmax._kernels.cpu.screening.rounding import fit_frame, round_queries, sample_of
from fewmax._kernels.cpu.screening.scan import Blocks, Results, Table, new_scratch, scan_tasks
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.problem import Factors
from fewmax._kernels.ragged import Ragged
from fewmax._kernels.reference.scores import PLAIN
from fewmax._kernels.strata import Chosen, Pool, Strata

_NO_MEMBERS = np.empty((0, 0), np.int32)
_NO_BIAS, _NONE_RETIRED = np.empty(0, np.float32), np.empty(0, bool)


@parallel
def _scan(thread: int, threads: int, arguments: tuple[object, ...]) -> None:
    scan_tasks(thread, threads, *arguments)  # type: ignore[arg-type]


def scan(factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
    transform, weight, threads = factors.transform or PLAIN, factors.weight, thread_count()
    queries, visits = array(transform.queries(factors.hidden)), array(pool.visits)
    table = Table(
        weight=array(weight),
        bias=_NO_BIAS if factors.bias is None else array(factors.bias),
        retired=_NONE_RETIRED if pool.retired is None else array(pool.retired),
        cosine=transform.cosine,
        softcap=transform.softcap or 0.0,
        inner_scale=transform.scale * transform.inner_bias,
    )
    members = _NO_MEMBERS if pool.members is None else array(pool.members)
    count = max(1, len(members))
    by_block = group_rows(np.where(visits < 0, count, visits).ravel(), count + 1)
    skipped = _by_strip(Ragged.of(pool.skipped), pool.width)
    blocks = Blocks(
        width=pool.width,
        size=len(weight) if pool.members is None else members.shape[1],
        members=members,
        visited=by_block.rows,
        visits=by_block.positions,
        bounds=by_block.bounds,
        skipped=skipped.ids,
        skipped_bounds=skipped.bounds,
        probes=array(pool.probes),
    )
    wanted, rows = np.flatnonzero(visits[:, 0] >= 0), weight[sample_of(len(weight))]
    frame = fit_frame(queries[wanted[sample_of(len(wanted))]], array(transform.rows(rows).float()))
    levels, masses, winners, chances = recycled(4, *visits.shape, pool.width)
    probed = np.full(pool.probes.shape, -np.inf, np.float32)
    out = Results(
        levels=levels, masses=masses, winners=winners.view(np.int32), chances=chances, probed=probed
    )
    scratch = new_scratch(threads, weight.shape[1], int(np.diff(blocks.bounds).max(initial=0)))
    _scan(threads, (table, frame, round_queries(queries, frame), blocks, int(seed), out, scratch))
    strata = Strata(
        levels=torch.from_numpy(out.levels).flatten(1),
        masses=torch.from_numpy(out.masses).flatten(1),
        winners=torch.from_numpy(out.winners).flatten(1),
        chances=torch.from_numpy(out.chances).flatten(1),
    )
    return strata, torch.from_numpy(probed)


def _by_strip(skipped: Ragged, width: int) -> Ragged:
    """A list for each example and strip of strata, so that a task reads only its own part."""
    if width == STRIP:
        return skipped
    firsts = np.arange(len(skipped) * (width // STRIP) + 1) * STRIP
    strata = skipped.spread(np.arange(len(skipped)) * width) + (skipped.ids & width - 1)
    keys = np.sort(strata << 32 | skipped.ids)
    return Ragged(ids=keys & 0xFFFFFFFF, bounds=keys.searchsorted(firsts << 32))


@parallel
def _choose(
    thread: int, threads: int, choice: Choice, seed: int, scratch: Floats, bounds: Ints
) -> None:
    count = len(choice.ids)
    for n in range(thread * count // threads, (thread + 1) * count // threads):
        choose_one(choice, n, seed, scratch[thread], bounds[thread])


def choose(strata: Strata, count: int, asked: Tensor, seed: Tensor) -> Chosen:
    threads, (examples, size) = thread_count(), strata.levels.shape
    choice = Choice(
        levels=array(strata.levels),
        masses=array(strata.masses),
        winners=array(strata.winners),
        chances=array(strata.chances),
        asked=array(asked),
        ids=np.empty((examples, count), np.int64),
        log_q=np.empty((examples, count), np.float32),
        groups=np.empty(asked.shape, np.int64),
        log_scales=np.empty(asked.shape, np.float32),
    )
    scratch = aligned_empty(threads, 3, padded(size + 1))
    bounds = np.empty((threads, padded(count + 1)), np.int64)
    _choose(threads, choice, int(seed), scratch, bounds)
    return Chosen(
        ids=torch.from_numpy(choice.ids),
        log_q=torch.from_numpy(choice.log_q),
        groups=torch.from_numpy(choice.groups),
        log_scales=torch.from_numpy(choice.log_scales),
    )
