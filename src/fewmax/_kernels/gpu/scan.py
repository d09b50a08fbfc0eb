"""Screening's scan of a whole table. `reference/screening.py` has the definition.

It is shaped like the forward pass of flash attention. A program holds a tile of examples by strata,
and walks down the table, one row of each stratum at a step. Every element keeps its highest score,
its mass, and a winner, which the new row replaces with a chance of its share of the mass so far.

A small batch has too few tiles to fill a card, so its walk is cut into parts and then merged.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from fewmax._kernels.gpu.blocks import exp, load_each, load_rows, program_range, within
from fewmax._kernels.gpu.launch import ceil_div, contiguous, launch, launch_rows, next_power_of_two
from fewmax._kernels.gpu.rounding import Rounded, Side, find_centre, round_side
from fewmax._kernels.gpu.transform import capped
from fewmax._kernels.problem import Factors
from fewmax._kernels.ragged import padded
from fewmax._kernels.reference import screening
from fewmax._kernels.reference.scores import PLAIN
from fewmax._kernels.strata import Pool, Strata

EXAMPLES, STRATA, WARPS, REGISTERS = 128, 64, 8, 255  # a program's tile takes a whole SM
# Queries up to the first width stay in shared memory. Wider ones are read in steps of the second.
RESIDENT_COLUMNS, COLUMNS, FEWEST_COLUMNS = 128, 64, 16
PROGRAMS = 4 * 132  # four rounds on an H100
FEWEST_STEPS = 8  # of a part
MERGE_BLOCK = 512
LOWEST = tl.constexpr(screening.LOWEST)
NEVER = tl.constexpr(2**31 - 1)
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # the interpreter would multiply bfloat16's bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums)


@triton.jit
def _listed(lists: tl.tensor, places: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    return tl.load(lists + places, places < lengths, other=NEVER).to(tl.int32)


@triton.jit
def _count_below(lists: tl.tensor, lengths: tl.tensor, bar: tl.tensor) -> tl.tensor:
    """A binary search in each sorted list."""
    places, stride = tl.zeros(lengths.shape, tl.int32), tl.max(lengths)
    while stride > 0:
        half = (stride + 1) // 2
        places += tl.where(_listed(lists, places + half - 1, lengths) < bar, half, 0)
        stride -= half
    return places


@triton.jit(do_not_specialize=["count", "num_skipped", "depth", "part_depth"])
def _scan(
    queries: tl.tensor,
    query_inner: tl.tensor,
    query_keys: tl.tensor,
    rows: tl.tensor,
    row_inner: tl.tensor,
    row_outer: tl.tensor,
    row_keys: tl.tensor,
    skipped: tl.tensor,
    levels: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    winner_scores: tl.tensor,
    softcap: tl.tensor,
    count: tl.tensor,
    num_skipped: tl.tensor,
    depth: tl.tensor,
    part_depth: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    EXAMPLES: tl.constexpr,
    STRATA: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    examples, part = program_range(EXAMPLES), tl.program_id(1) // (WIDTH // STRATA)
    strata = tl.program_id(1) % (WIDTH // STRATA) * STRATA + tl.arange(0, STRATA)
    first, columns = part * part_depth, tl.arange(0, COLUMNS)
    query_tile = queries + examples[:, None] * DIM + columns[None, :]
    row_tile = rows + strata[None, :] * DIM + columns[:, None]
    if DIM == COLUMNS:
        resident = tl.load(query_tile)
    if softcap is not None:
        offsets = tl.load(query_inner + examples)[:, None]
    # An odd factor permutes the rows' keys, so each example's numbers are uniform and independent.
    factors = (tl.load(query_keys + examples) | 1)[:, None]
    if skipped is not None:
        lists = skipped + examples * num_skipped
        lengths = tl.where(examples < count, num_skipped, 0)
        cursors = _count_below(lists, lengths, first * WIDTH)
        upcoming = _listed(lists, cursors, lengths)
        soonest = tl.min(upcoming)

    level = tl.full([EXAMPLES, STRATA], LOWEST, tl.float32)
    mass, best = tl.zeros_like(level), tl.zeros_like(level)
    winner = tl.zeros([EXAMPLES, STRATA], tl.int32)
    for step in tl.range(first, tl.minimum(first + part_depth, depth), num_stages=3):
        positions, origin = step * WIDTH + strata, tl.cast(step, tl.int64) * (WIDTH * DIM)
        x = tl.zeros([EXAMPLES, STRATA], tl.float32)
        if DIM == COLUMNS:
            x = _add_product(x, resident, tl.load(row_tile + origin))
        else:
            for start in tl.range(0, DIM, COLUMNS, num_stages=3):
                x = _add_product(x, tl.load(query_tile + start), tl.load(row_tile + origin + start))
        if softcap is not None:
            x, _ = capped(x + offsets + tl.load(row_inner + positions)[None, :], softcap)
        x += tl.load(row_outer + positions)[None, :]
        if skipped is not None:
            end = (step + 1) * WIDTH
            if soonest < end:  # a bare inner loop would stop the loads from being pipelined
                while soonest < end:
                    x = tl.where(upcoming[:, None] == positions[None, :], float("-inf"), x)
                    cursors += (upcoming < end).to(tl.int32)
                    upcoming = _listed(lists, cursors, lengths)
                    soonest = tl.min(upcoming)

        # One exponential serves as the new row's weight, or as the factor of the old mass.
        rises, ratio = x > level, exp(-tl.abs(x - level))
        weight = tl.where(rises, 1.0, ratio)
        mass = mass * tl.where(rises, ratio, 1.0) + weight
        level = tl.maximum(level, x)
        random = (factors * tl.load(row_keys + positions)[None, :]).to(tl.uint32, bitcast=True)
        wins = random.to(tl.float32) * mass < weight * (2.0**32 + 2.0**9)
        best, winner = tl.where(wins, x, best), tl.where(wins, step, winner)

    places = (part.to(tl.int64) * count + examples)[:, None] * WIDTH + strata[None, :]
    present = (examples < count)[:, None]
    tl.store(levels + places, level, present)
    tl.store(masses + places, mass, present)
    tl.store(winners + places, winner, present)
    tl.store(winner_scores + places, best, present)


@triton.jit(do_not_specialize=["num_rows", "count", "parts"])
def _merge_parts(
    levels: tl.tensor,
    masses: tl.tensor,
    winners: tl.tensor,
    winner_scores: tl.tensor,
    query_outer: tl.tensor,
    visits: tl.tensor,
    seed: tl.tensor,
    num_rows: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge the parts of a walk into the first, which then holds the fields of `Strata`."""
    places, size = program_range(BLOCK), count.to(tl.int64) * WIDTH
    present = places < size
    used = tl.load(visits + places // WIDTH, present, other=-1) >= 0
    level, mass = tl.full([BLOCK], LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32)
    source, key = places, tl.load(seed) ^ (3 << 32)
    for part in range(parts):
        entries = part * size + places
        part_level = tl.load(levels + entries, used, other=LOWEST)
        peak = tl.maximum(level, part_level)
        weight = load_each(masses, entries, used) * exp(part_level - peak)
        level, mass = peak, mass * exp(level - peak) + weight
        source = tl.where(tl.rand(key, entries.to(tl.int32)) * mass < weight, entries, source)
    winner = tl.load(winners + source, used, other=0) * WIDTH + places % WIDTH
    chance = exp(load_each(winner_scores, source, used) - level) / mass
    level = tl.maximum(level + load_each(query_outer, places // WIDTH, used), LOWEST)
    tl.debug_barrier()  # the results overwrite what other warps may read
    tl.store(levels + places, level, present)
    tl.store(masses + places, mass, present)
    tl.store(winners + places, tl.minimum(winner, num_rows - 1), present)
    tl.store(winner_scores + places, tl.where(mass > 0, chance, 0.0), present)


@triton.jit(do_not_specialize=["num_rows", "length", "count"])
def _score_probes(
    probes: tl.tensor,
    queries: tl.tensor,
    query_inner: tl.tensor,
    query_outer: tl.tensor,
    rows: tl.tensor,
    row_inner: tl.tensor,
    row_outer: tl.tensor,
    scores: tl.tensor,
    softcap: tl.tensor,
    num_rows: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From the same rounded numbers as the scan, so that a target's Q is that of the draw."""
    places = program_range(ROWS)
    ids, examples = tl.load(probes + places, places < count, other=-1), places // length
    known, x = within(ids, num_rows), tl.zeros([ROWS], tl.float32)
    for start in range(0, DIM, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        vectors = load_rows(queries, examples, known, columns, DIM)
        x += tl.sum(vectors * load_rows(rows, ids, known, columns, DIM), 1)
    if softcap is not None:
        x += load_each(query_inner, examples, known)
        x, _ = capped(x + load_each(row_inner, ids, known), softcap)
    x = x + load_each(row_outer, ids, known) + load_each(query_outer, examples, known)
    tl.store(scores + places, tl.where(known, x, float("-inf")), places < count)


def scan(factors: Factors, pool: Pool, seed: Tensor) -> tuple[Strata, Tensor]:
    """For a pool of every row, and at least one example."""
    (count, _), num_rows, width = factors.hidden.shape, len(factors.weight), pool.width
    cap, visits = (factors.transform or PLAIN).softcap, pool.visits.contiguous()
    softcap = None if cap is None else float(cap)
    queries, rows = _rounded(factors, replace(pool, visits=visits), seed)

    dim, depth, strata = rows.vectors.shape[1], ceil_div(num_rows, width), min(STRATA, width)
    tiles = (ceil_div(count, EXAMPLES), width // strata)
    part_depth = max(FEWEST_STEPS, ceil_div(depth, max(1, PROGRAMS // (tiles[0] * tiles[1]))))
    parts = ceil_div(depth, part_depth)
    kinds = (torch.float32, torch.float32, torch.int32, torch.float32)
    results = [seed.new_empty(parts, count, width, dtype=kind) for kind in kinds]
    row_terms = (rows.vectors, rows.inner, rows.outer)
    launch(
        _scan,
        (tiles[0], tiles[1] * parts),
        (
            queries.vectors,
            queries.inner,
            queries.keys,
            *row_terms,
            rows.keys,
            _sorted_positions(skipped := padded(pool.skipped, seed.device)),
            *results,
        ),
        (softcap, count, skipped.shape[1], depth, part_depth),
        (dim, width, EXAMPLES, strata, dim if dim <= RESIDENT_COLUMNS else COLUMNS),
        REGISTERS,
        WARPS,
    )
    grid, tensors = (ceil_div(count * width, MERGE_BLOCK),), (*results, queries.outer, visits, seed)
    launch(_merge_parts, grid, tensors, (num_rows, count, parts), (width, MERGE_BLOCK))

    probed = rows.outer.new_empty(pool.probes.shape)
    if probed.numel():
        query_terms = (queries.vectors, queries.inner, queries.outer)
        inputs = (pool.probes.contiguous(), *query_terms, *row_terms, probed)
        launch_rows(_score_probes, probed.numel(), dim, inputs, softcap, num_rows, probed.shape[1])
    levels, masses, winners, chances = (result[0] for result in results)
    return Strata(levels=levels, masses=masses, winners=winners, chances=chances), probed


def _rounded(factors: Factors, pool: Pool, seed: Tensor) -> tuple[Rounded, Rounded]:
    """The queries in whole tiles, and the rows in whole steps."""
    transform, (count, dim) = factors.transform or PLAIN, factors.hidden.shape
    hidden, weight = factors.hidden.contiguous(), factors.weight.contiguous()
    queries = Side(vectors=hidden, left_out=pool.visits, scale=float(transform.scale))
    rows = Side(vectors=weight, left_out=contiguous(pool.retired), bias=contiguous(factors.bias))
    for_queries = replace(transform, cosine=transform.normalizes_queries)
    centres = [find_centre(queries, for_queries.cosine), find_centre(rows, transform.cosine)]
    is_resident = dim <= RESIDENT_COLUMNS
    dim = max(FEWEST_COLUMNS, next_power_of_two(dim)) if is_resident else _multiple(dim, COLUMNS)
    shapes = (_multiple(count, EXAMPLES), dim), (_multiple(len(rows.vectors), pool.width), dim)
    return (
        round_side(queries, centres, for_queries, shapes[0], seed, stream=1),
        round_side(rows, centres[::-1], transform, shapes[1], seed, stream=2),
    )


def _multiple(size: int, block: int) -> int:
    return ceil_div(size, block) * block


def _sorted_positions(positions: Tensor) -> Tensor | None:
    if not positions.shape[1]:
        return None
    return (positions.sort().values if positions.shape[1] > 1 else positions).contiguous()
