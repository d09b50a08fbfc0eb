"""Sums and searches over all V classes, a block of scores at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fewmax._checks import can_read, check_same_shapes, is_plain_array, refuse_second_derivatives
from fewmax._core.exact.blocks import Block, score_type
from fewmax._core.exact.filters import Filter
from fewmax._kernels.reference.scores import PLAIN, paired_scores, without_autocast

# Examples and classes in a block. A CPU's block fits its cache; a GPU's keeps it busy.
CPU_BLOCK = (512, 2048)
DEVICE_BLOCK = (4096, 8192)
# A compiler unrolls the loop over classes, and cannot loop over a batch of dynamic size.
TRACED_BLOCKS, MIN_TRACED_WIDTH = 16, 1 << 14
# A mask that leaves this share of the rows, and this many numbers, has them gathered.
MAX_GATHERED_SHARE, MAX_GATHERED = 1 / 4, 1 << 24
MAX_COMPARISONS = 1 << 20  # of near ties with their thresholds, at once

# From scores, (n, width), to sums over their classes, (n, C), to which a score of −∞ adds nothing.
Terms = Callable[[Tensor], Tensor]


def _layout(hidden: Tensor, table: Block, k: int = 0) -> tuple[list[slice], int]:
    """The runs of examples, and the number of classes in a block, which is several times `k`."""
    weight, transform = table.weight, table.transform or PLAIN
    if torch.compiler.is_compiling():
        return [slice(None)], max(MIN_TRACED_WIDTH, -(-len(weight) // TRACED_BLOCKS), 4 * k)
    height, width = CPU_BLOCK if hidden.is_cpu else DEVICE_BLOCK
    size = height * width
    # Few examples leave room for more classes, and so for fewer calls, unless rows are copied.
    copies_rows = weight.dtype != score_type(hidden, weight) or transform.cosine
    width = max(4 * k, width * min(8 if copies_rows else 64, max(1, height // max(1, len(hidden)))))
    height = max(size // width, min(height, 128))
    return [slice(start, start + height) for start in range(0, len(hidden), height)], width


def _lowest(hidden: Tensor, table: Block) -> Tensor:
    return hidden.new_full(hidden.shape[:1], -torch.inf, dtype=score_type(hidden, table.weight))


class _Sums(torch.autograd.Function):
    """The backward pass computes each block again, so that memory stays bounded there too."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        table: Block,
        left_out: Filter,
        terms: Terms | None,
    ) -> Tensor:
        log_z, (runs, width) = _lowest(hidden, table), _layout(hidden, table)
        totals = log_z[:, None][:, :0] if terms is None else terms(log_z[:, None])
        for _, _, run, scores in _filtered(hidden, table, left_out, runs, width):
            table.backend.add_to_log_sums(log_z[runs[run]], scores)
            if terms is not None:
                totals[runs[run]] += terms(scores)
        inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
        ctx.arguments, ctx.shapes = (table, left_out, terms), [tensor.shape for tensor in inputs]
        ctx.save_for_backward(*inputs, _above_minus_infinity(log_z))
        return torch.cat([log_z[:, None], totals], 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("use head.log_prob")
        *inputs, log_z = ctx.saved_tensors
        check_same_shapes(inputs, ctx.shapes)
        (hidden, weight, *bias), (table, left_out, terms) = inputs, ctx.arguments
        table = replace(table, weight=weight, bias=bias[0] if bias else None)
        wanted = [index for index in range(3) if ctx.needs_input_grad[index]]
        totals = {i: torch.zeros_like(inputs[i], dtype=log_z.dtype) for i in wanted}
        runs, width = _layout(hidden, table)
        drops = [left_out.dropper(examples) for examples in runs]
        for first, block in table.split(width):
            for examples, drop in zip(runs, drops, strict=True):
                parts: list[Any] = [hidden[examples], block.weight, block.bias]
                parts = [None if part is None else part.detach() for part in parts]
                leaves = [parts[index].requires_grad_() for index in wanted]
                with torch.enable_grad(), without_autocast(log_z.device):
                    scores = replace(block, weight=parts[1], bias=parts[2]).scores(parts[0])
                # d log Z / d score is the class's probability.
                shares = drop(scores - log_z[examples, None], first).exp_()
                shares *= upstream[examples, :1]
                if terms is not None:
                    kept = drop(scores.clone(), first).requires_grad_()
                    with torch.enable_grad():
                        shares += torch.autograd.grad(terms(kept), kept, upstream[examples, 1:])[0]
                grads = torch.autograd.grad(scores, leaves, shares)
                for index, grad in zip(wanted, grads, strict=True):
                    totals[index][slice(first, first + width) if index else examples] += grad
        return totals.get(0), totals.get(1), totals.get(2), None, None, None


def sums(hidden: Tensor, table: Block, left_out: Filter, terms: Terms | None) -> Tensor:
    """log Σ_w exp(score(w)) for each row of `hidden`, and then its `terms`: (N, 1 + C).

    `left_out` has lists alone, and no mask.
    """
    if not torch.compiler.is_compiling():
        return _Sums.apply(hidden, table.weight, table.bias, table, left_out, terms)

    def block_sums(hidden: Tensor, block: Block, first: int) -> Tensor:
        return sums_of(left_out.dropper(slice(None))(block.scores(hidden), first), terms)

    recomputes = torch.is_grad_enabled() and not torch.compiler.is_exporting()
    parts = [
        checkpoint(block_sums, hidden, block, first, use_reentrant=False)
        if recomputes
        else block_sums(hidden, block, first)
        for first, block in table.split(_layout(hidden, table)[1])
    ]
    return joined(torch.stack(parts))


def sums_of(scores: Tensor, terms: Terms | None) -> Tensor:
    """`sums`, for scores that are at hand."""
    log_z = _traced_log_sums(scores)[:, None]
    return log_z if terms is None else torch.cat([log_z, terms(scores)], 1)


def joined(parts: Tensor) -> Tensor:
    """The `sums` over all classes, from those over parts of them, (parts, N, 1 + C)."""
    log_z = _above_minus_infinity(parts[..., :1]).logsumexp(0)
    return log_z if parts.shape[2] == 1 else torch.cat([log_z, parts[..., 1:].sum(0)], 1)


def _traced_log_sums(scores: Tensor) -> Tensor:
    return _above_minus_infinity(scores).logsumexp(1)


def _above_minus_infinity(scores: Tensor) -> Tensor:
    """A sum over −∞ alone would give NaN in the gradient, and in ONNX Runtime."""
    return scores.clamp(min=torch.finfo(scores.dtype).min)


@torch.no_grad()
def topk(hidden: Tensor, table: Block, k: int, left_out: Filter) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `hidden`: the k largest scores, their rows, and log Z."""
    if (rows := _few_rows(table.weight, left_out.mask, k)) is not None:
        best, places, log_z = topk(hidden, table.part(rows), k, left_out.of(rows))
        return best, rows[places], log_z
    (runs, width), log_z = _layout(hidden, table, k), _lowest(hidden, table)
    kept: list[Any] = [None] * len(runs)
    for first, _, run, scores in _filtered(hidden, table, left_out, runs, width):
        if torch.compiler.is_compiling():
            log_z = torch.stack([log_z, _traced_log_sums(scores)], 1).logsumexp(1)
        else:
            table.backend.add_to_log_sums(log_z[runs[run]], scores)
        kept[run] = table.backend.keep_largest(kept[run], scores, first, k)
    if not runs:
        return log_z.new_empty(0, k), log_z.new_empty(0, k, dtype=torch.long), log_z
    best, ids = (torch.cat(parts) for parts in zip(*kept, strict=True))
    best, order = best.topk(k)
    return best, ids.gather(1, order), log_z


def with_padding(best: Tensor, ids: Tensor, log_z: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """`topk`'s result with `padding` where no class is left, and NaN for a query that has NaN."""
    ids = ids.masked_fill(best == -torch.inf, padding)
    return best.masked_fill(log_z[:, None].isnan(), torch.nan), ids


def _filtered(
    hidden: Tensor, table: Block, left_out: Filter, runs: list[slice], width: int
) -> Iterator[tuple[int, Block, int, Tensor]]:
    """Each block's first row, and its scores for each run, with −∞ for what is left out."""
    if (mask := left_out.mask) is not None:
        table = replace(table, dropped=mask if table.dropped is None else mask | table.dropped)
    drops = [left_out.dropper(examples) for examples in runs]
    for first, block in table.split(width):
        for run, examples in enumerate(runs):
            yield first, block, run, drops[run](block.scores(hidden[examples]), first)


def _few_rows(weight: Tensor, mask: Tensor | None, k: int) -> Tensor | None:
    """The rows that `mask` leaves, and others to make up k, if it is quicker to gather them."""
    if mask is None or not is_plain_array(mask):
        return None
    most = min(MAX_GATHERED_SHARE * len(weight), MAX_GATHERED / weight.shape[1])
    if len(mask) - int(mask.count_nonzero()) + k > most:
        return None
    is_kept = ~mask
    is_kept[:k] = True
    return is_kept.nonzero()[:, 0]


@dataclass(kw_only=True, eq=False)
class Thresholds:
    """For each target, (N, T): the score before the link that a class must reach to be ahead."""

    rows: Tensor  # the target's own row, which is not counted
    levels: Tensor  # in float64 where near ties are scored again in float64
    margins: Tensor  # how far rounding may move a score


@torch.no_grad()
def count_ahead(hidden: Tensor, table: Block, thresholds: Thresholds, left_out: Filter) -> Tensor:
    """How many other rows reach each threshold, (N, T). A NaN reaches every one."""
    rows, levels = thresholds.rows, thresholds.levels
    # Each example's targets are set up once for each block, so many of them want wide blocks.
    quarter = CPU_BLOCK[1] * min(4, rows.shape[1] // 12) if can_read(hidden) else 0
    (runs, width), counts = _layout(hidden, table, quarter), torch.zeros_like(rows)
    blocks = _filtered(hidden, replace(table, link=_finite), left_out, runs, width)
    if levels.dtype == (dtype := score_type(hidden, table.weight)):
        for first, _, run, scores in blocks:
            for place in range(counts.shape[1]):
                row, level = rows[runs[run], place, None], levels[runs[run], place, None]
                counts[runs[run], place] += _reaching(scores, level, row - first).sum(1).long()
        return counts

    # Sort each example's thresholds. A score from a low to below its high is too near to tell.
    highs, order = (levels + thresholds.margins).to(dtype).sort()
    rows, levels, margins = (part.gather(1, order) for part in (rows, levels, thresholds.margins))
    lows = (levels - margins).to(dtype).flip(1).cummin(1).values.flip(1)
    for first, block, run, scores in blocks:
        part = runs[run]
        count, low, high, columns = counts[part], lows[part], highs[part], rows[part] - first
        near = table.backend.count_reaching(count, scores, columns, low, high)
        for examples, places in near.split(MAX_COMPARISONS // max(1, counts.shape[1]) + 1, 1):
            if len(places):  # these are scored again, in float64
                precise = _in_float64(hidden[part], block, examples, places)[:, None]
                rough = scores[examples, places, None]
                is_ahead = (rough >= low[examples]) & (rough < high[examples])
                is_ahead &= precise >= levels[part][examples]
                is_ahead &= columns[examples] != places[:, None]
                count.index_add_(0, examples, is_ahead.long())
    return torch.empty_like(counts).scatter_(1, order, counts)


def _in_float64(hidden: Tensor, block: Block, examples: Tensor, columns: Tensor) -> Tensor:
    """The scores of some pairs. Where many rows tie, one product of matrices is quicker."""
    if len(columns) > len(block.weight):
        distinct, places = columns.unique(return_inverse=True)
        block = block.part(distinct)
        return replace(block, weight=block.weight.double()).scores(hidden.double())[
            examples, places
        ]
    rows, bias = block.weight[columns, None].double(), block.bias
    bias = None if bias is None else bias[columns, None]
    return _finite(paired_scores(hidden[examples].double(), rows, bias, block.transform))[:, 0]


def _finite(scores: Tensor) -> Tensor:
    """With NaN as the largest number, and −∞ kept for the classes that are left out."""
    return scores.nan_to_num_(torch.finfo(scores.dtype).max)


def _reaching(scores: Tensor, level: Tensor, column: Tensor) -> Tensor:
    """Which scores reach their example's `level`, but for that at its `column`, if it has one."""
    inside = column.clamp(0, scores.shape[1] - 1)
    if torch.compiler.is_compiling():
        return (scores >= level) & (torch.arange(scores.shape[1], device=scores.device) != column)
    # Floats are summed several times as fast as booleans.
    reached = torch.ge(scores, level.to(scores.dtype), out=torch.empty_like(scores))
    return reached.scatter_(1, inside, reached.gather(1, inside) * (inside != column))
