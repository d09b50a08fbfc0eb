"""The exact methods of a head, as functions of its scores. `Head` documents their arguments."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from fewmax._checks import as_ids, as_size, can_read, check_choice, check_range
from fewmax._compat import constant_for_compiler
from fewmax._core.catalogue.retired import check_live
from fewmax._core.exact.blocks import score_type
from fewmax._core.exact.blockwise import Thresholds, with_padding
from fewmax._core.exact.filters import Filter, make_filter
from fewmax._core.scores import Scores
from fewmax._core.shapes import REDUCTIONS, without_padding
from fewmax._kernels.reference.scores import PLAIN, paired_scores, widen, without_autocast

TANH_ROUNDINGS = 16  # the largest error of the kernels' soft cap, in units of rounding


def score(scores: Scores, hidden: Tensor, target: Tensor) -> Tensor:
    table, (queries, ids, padding) = scores.table, _with_targets(scores, hidden, target)
    if torch.compiler.is_compiling():  # a compiled graph cannot hold a sparse gradient
        table.sparse = False
    with without_autocast(queries.device):
        values = paired_scores(queries, *table.gather(ids, ~padding), table.transform)
        values = scores.loss.link(scores.corrected(values, ids)) - scores.log_z(queries)[:, None]
    if table.retired is not None and torch.compiler.is_exporting():  # ONNX drops assertions
        values = values.masked_fill(table.retired[ids], -torch.inf)
    return values.masked_fill(padding, 0).view(target.shape)


def log_partition(scores: Scores, hidden: Tensor) -> Tensor:
    queries = scores.flat_queries(hidden)
    with without_autocast(queries.device):
        log_sums = scores.table.sums(queries, scores.whole_block(), Filter())[:, 0]
        return (log_sums - scores.log_z(queries)).view(hidden.shape[:-1])


def nll(scores: Scores, hidden: Tensor, target: Tensor, reduction: str = "none") -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    values = score(scores, hidden, target)
    log_z = log_partition(scores, without_padding(hidden, target, scores.ignore_index))
    if values.dim() > log_z.dim():
        log_z = log_z.unsqueeze(-1)
    padding = target.long() == scores.ignore_index
    losses = (log_z - values).masked_fill(padding, 0)
    if reduction == "mean":
        return losses.sum() / (~padding).sum().clamp(min=1)
    return losses.sum() if reduction == "sum" else losses


def topk(
    scores: Scores, hidden: Tensor, k: int, exclude: Tensor | None, allowed: Tensor | None
) -> tuple[Tensor, Tensor]:
    table = scores.table
    k, queries = checked_k(k, table.num_classes), scores.flat_queries(hidden)
    left_out = make_filter(hidden, exclude, allowed, table.num_classes, scores.ignore_index)
    with without_autocast(queries.device):
        best, indices, log_z = table.topk(queries, scores.whole_block(), k, left_out)
    if exclude is not None or allowed is not None or table.retired is not None:
        best, indices = with_padding(best, indices, log_z, scores.ignore_index)
    best = torch.where(best == -torch.inf, best, best - log_z[:, None])
    return best.view(*hidden.shape[:-1], k), indices.view(*hidden.shape[:-1], k)


def rank(
    scores: Scores, hidden: Tensor, target: Tensor, exclude: Tensor | None, allowed: Tensor | None
) -> Tensor:
    table, (queries, ids, padding) = scores.table, _with_targets(scores, hidden, target)
    left_out = make_filter(hidden, exclude, allowed, table.num_classes, scores.ignore_index)
    if _rounds_products(queries.device.type):  # that would hide ties
        queries = queries.double()
    with without_autocast(queries.device):
        thresholds = _thresholds(scores, queries, ids, padding)
        ahead = table.count_ahead(queries, scores.whole_block(), thresholds, left_out)
    return (ahead + 1).masked_fill(padding, 0).view(target.shape)


def export(scores: Scores) -> tuple[Tensor, Tensor]:
    table, transform = scores.table, scores.table.transform or PLAIN
    if transform.softcap is not None or (transform.cosine and scores.log_z_weight is not None):
        cause = "a softcap" if transform.softcap else "cosine=True and log_z='context'"
        raise ValueError(
            f"with {cause} the scores are no dot products, so no vectors give them; "
            "serve this head with index() or topk()"
        )
    if transform.cosine or transform.scale != 1:
        weight = widen(transform.rows(table.weight)) * transform.scale
    else:
        weight = table.weight.clone()
    if scores.log_z_weight is not None:
        weight -= table.replicated(scores.log_z_weight)
    if scores.learned_scale is not None:
        weight = widen(weight) * table.replicated(scores.learned_scale)
    offsets = scores.offsets() - scores.log_z(weight.new_zeros(1, weight.shape[1]))
    if (retired := table.retired_rows()) is not None:
        weight.masked_fill_(retired[:, None], 0)
        offsets.masked_fill_(retired, -torch.inf)
    return weight, offsets


def checked_k(k: int, num_classes: int) -> int:
    if (k := as_size("k", k)) > num_classes:
        raise ValueError(f"k is {k}, but there are only {num_classes} classes")
    return k


def _with_targets(scores: Scores, hidden: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The flat queries, and the targets' classes and padding, each (N, T)."""
    queries = scores.flat_queries(without_padding(hidden, target, scores.ignore_index))
    length = target.shape[-1] if target.dim() == hidden.dim() else 1
    ids = as_ids("target", target).reshape(queries.shape[0], length)
    padding = ids == scores.ignore_index
    ids = ids.masked_fill(padding, 0)
    if ids.numel():  # padding takes a real target, or row 0 would get an optimizer update
        ids = torch.where(padding, ids.max(), ids)
    check_range("target", ids, scores.table.num_classes)
    if scores.table.retired is not None:
        check_live(target, scores.table.retired, scores.ignore_index)
    return queries, ids, padding


def _thresholds(scores: Scores, queries: Tensor, ids: Tensor, padding: Tensor) -> Thresholds:
    """A score within rounding error of the target's counts as a tie.

    A matrix product rounds differently from a single score, so equal rows would otherwise not tie.
    """
    table, transform = scores.table, scores.table.transform
    dtype = score_type(queries, table.weight)
    precise = torch.float64 if can_read(queries) else dtype
    rows, bias = table.gather(ids, ~padding)
    offsets = torch.zeros_like(ids, dtype=dtype) if bias is None else widen(bias)
    offsets = scores.corrected(offsets, ids).to(dtype)
    values = paired_scores(queries.to(precise), rows.to(precise), offsets, transform)
    uncapped = None if transform is None else replace(transform, softcap=None)
    sizes = paired_scores(queries.abs(), rows.abs(), None, uncapped).abs() + offsets.abs()
    errors = sizes * (4 + math.sqrt(queries.shape[1]) + TANH_ROUNDINGS * (uncapped != transform))
    levels = values - torch.finfo(precise).eps * errors.to(precise)
    is_finite = levels.isfinite() & ~padding
    return Thresholds(
        rows=ids,
        levels=levels.where(is_finite, torch.finfo(dtype).min).masked_fill(padding, torch.inf),
        margins=(torch.finfo(dtype).eps * errors).where(is_finite, 0),
    )


@constant_for_compiler
def _rounds_products(device_type: str) -> bool:
    """Whether torch is set to multiply float32 matrices in TF32 or bfloat16."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device_type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")
