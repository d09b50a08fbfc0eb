"""The exact loss in bounded memory, which a head with a sampled loss gives in eval mode."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fewmax._core.class_lists import as_lists, extended, without_targets
from fewmax._core.exact.blockwise import Terms, joined, sums_of
from fewmax._core.exact.filters import Filter
from fewmax._core.exact.methods import nll
from fewmax._core.loss.call import Call, check_smoothing
from fewmax._core.loss.target_lists import TargetLists
from fewmax._core.scores import Scores
from fewmax._kernels.reference.scores import PLAIN, paired_scores, without_autocast
from fewmax.losses import FullLogistic, Softmax


def evaluation_loss(scores: Scores, call: Call) -> Tensor:
    """The cross-entropy of the corrected scores, or their logistic loss for several labels."""
    table = scores.table.whole() or scores.table
    scores, target = replace(scores, table=table), as_lists(call.target)
    lists = TargetLists(target, table.num_classes, call.ignore_index, call.target_weights)
    has_margin, is_multi_label = (table.transform or PLAIN).has_margin, scores.loss.multi_label
    if has_margin or call.label_smoothing or call.excluded is not None or is_multi_label:
        check_smoothing(call.label_smoothing, FullLogistic() if is_multi_label else Softmax())
        table.sparse = False  # every row has a gradient
        with without_autocast(call.hidden.device):
            losses = (_logistic if is_multi_label else _cross_entropy)(scores, call, lists)
    else:
        losses = lists.mean(lists.select(nll(scores, call.hidden, target)))
    return call.finish(lists.reduce(losses, call.unweighted_reduction))


def _cross_entropy(scores: Scores, call: Call, lists: TargetLists) -> Tensor:
    """An excluded class gets no share of the smoothing."""
    table, smoothing, ids = scores.table, call.label_smoothing, lists.ids
    has_margin, terms = (table.transform or PLAIN).has_margin, _count_and_sum if smoothing else None
    plain, marked = map(scores.loss.link, _target_scores(scores, call, lists))
    sums = _sums(scores, call, lists, terms, with_targets=not has_margin)[:, None]
    if has_margin:  # each target in turn has it, beside the list's other distinct classes
        is_same = ids[:, :, None] == ids[:, None]
        listed = torch.where(is_same, marked[:, None], plain[:, None])
        listed = listed.masked_fill(is_same.tril(-1).any(2)[:, None], -torch.inf)
        own = sums_of(listed.flatten(0, 1), terms)
        rest = sums.expand(-1, ids.shape[1], -1).flatten(0, 1)
        sums = joined(torch.stack([rest, own])).unflatten(0, ids.shape)
    losses = sums[..., 0] - marked
    if smoothing:
        log_z, count, total = sums.unbind(2)
        spread = (count * log_z - total) / (table.num_classes - table.num_retired)
        losses = (1 - smoothing) * losses + smoothing * spread
    return lists.mean(losses)


def _logistic(scores: Scores, call: Call, lists: TargetLists) -> Tensor:
    log_odds = replace(scores, loss=Softmax(), noise=None)  # with no link
    if scores.noise is not None:
        scores.table.bias = scores.offsets()
    marked = _target_scores(log_odds, call, lists)[1]
    negatives = _sums(log_odds, call, lists, _as_negatives, with_targets=False)[:, 1]
    return negatives - lists.sum(F.logsigmoid(marked))


def _target_scores(scores: Scores, call: Call, lists: TargetLists) -> tuple[Tensor, Tensor]:
    """Before the link, without the margin and with it. Each is (N, T)."""
    ids, transform = lists.ids, scores.table.transform or PLAIN
    rows, bias = scores.table.gather(ids, torch.ones_like(ids, dtype=torch.bool))
    products = paired_scores(
        transform.queries(lists.select(call.hidden)), transform.rows(rows), None
    )
    marked = transform.with_margin(products) if transform.has_margin else products
    plain, marked = (
        scores.corrected(transform.finish(values, bias), ids) for values in (products, marked)
    )
    return plain, marked


def _sums(
    scores: Scores, call: Call, lists: TargetLists, terms: Terms | None, with_targets: bool
) -> Tensor:
    """Over the classes that an example does not exclude."""
    excluded = None if call.excluded is None else lists.select(call.excluded)
    if not with_targets:
        excluded = lists.ids if excluded is None else extended(excluded, lists.ids)
    elif excluded is not None:
        excluded = without_targets(excluded, lists.ids)
    hidden = lists.select(call.hidden)
    return scores.table.sums(hidden, scores.whole_block(), Filter(lists=excluded), terms)


def _count_and_sum(scores: Tensor) -> Tensor:
    """Of the scores above −∞. They are counted in floats, which a CPU sums far sooner."""
    count = (scores.detach() - torch.finfo(scores.dtype).min).clamp_(0, 1).sum(1)
    return torch.stack([count, scores.nan_to_num(neginf=0).sum(1)], 1)


def _as_negatives(scores: Tensor) -> Tensor:
    return -F.logsigmoid(-scores).sum(1, keepdim=True)
