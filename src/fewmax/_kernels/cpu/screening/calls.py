"""Screening's kernels, on torch's tensors and threads."""

import numpy as np
import torch
from torch import Tensor

from fewmax._kernels.cpu.aligned import aligned_empty, padded, recycled
from fewmax._kernels.cpu.ids import group_rows
from fewmax._kernels.cpu.jit import Floats, Ints
from fewmax._kernels.cpu.screening import blocks
from fewmax._kernels.cpu.screening.choice import Choice, choose_one
from fewmax._kernels.cpu.screening.common import Positions, Results, Table
from fewmax._kernels.cpu.screening.products import STRIP
from fewmax._kernels.cpu.screening.rounding import fit_frame, round_queries, sample_of
from fewmax._kernels.cpu.screening.scan import new_scratch, scan_table
from fewmax._kernels.cpu.threads import array, parallel, thread_count
from fewmax._kernels.problem import Factors
from fewmax._kernels.ragged import Ragged
from fewmax._kernels.reference.scores import PLAIN
from fewmax._kernels.reference.screening import LOWEST
from fewmax._kernels.strata import Chosen, Pool, Strata

_NO_BIAS, _NONE_RETIRED = np.empty(0, np.float32), np.empty(0, bool)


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
    skipped = _by_strip(Ragged.of(pool.skipped), pool.width)
    positions = Positions(skipped=skipped.ids, bounds=skipped.bounds, probes=array(pool.probes))
    levels, masses, winners, chances = fields = recycled(4, visits.size, pool.width)
    fields[:, visits.ravel() < 0] = np.array([LOWEST, 0, 0, 0])[:, None, None]
    probed = np.full(pool.probes.shape, -np.inf, np.float32)
    out = Results(
        levels=levels, masses=masses, winners=winners.view(np.int32), chances=chances, probed=probed
    )
    wanted = np.flatnonzero(visits >= 0)
    if pool.members is None:
        rows = transform.rows(weight[sample_of(len(weight))]).float()
        frame = fit_frame(queries[wanted[sample_of(len(wanted))]], array(rows))
        rounded, scratch = (
            round_queries(queries, frame),
            new_scratch(threads, weight.shape[1], len(wanted)),
        )
        scan_table(threads, table, frame, rounded, wanted, positions, int(seed), out, scratch)
    else:
        members, groups = array(pool.members), group_rows(visits.take(wanted), len(pool.members))
        groups = groups._replace(positions=wanted[groups.positions])
        room = blocks.new_scratch(threads, members.shape[1])
        blocks.scan_blocks(
            threads, table, queries, members, groups, positions, int(seed), out, room
        )
    shape = len(visits), visits.shape[1] * pool.width
    strata = Strata(
        levels=torch.from_numpy(out.levels).view(shape),
        masses=torch.from_numpy(out.masses).view(shape),
        winners=torch.from_numpy(out.winners).view(shape),
        chances=torch.from_numpy(out.chances).view(shape),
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
