"""The exact loss in bounded memory, which a head with a sampled loss gives in eval mode."""

from dataclasses import replace

import torch
from torch import Tensor

from fewmax._core.class_lists import as_lists
from fewmax._core.exact.methods import nll
from fewmax._core.loss.call import Call
from fewmax._core.loss.full import full_loss
from fewmax._core.loss.target_lists import TargetLists
from fewmax._core.scores import Scores
from fewmax._core.tables import Table
from fewmax.losses import FullLogistic, Softmax

SCORES_AT_ONCE, FEWEST_AT_ONCE = 1 << 24, 16


def evaluation_loss(scores: Scores, call: Call) -> Tensor:
    """The cross-entropy of the corrected scores, or their logistic loss for several labels."""
    table = scores.table.whole() or scores.table
    scores, target = replace(scores, table=table), as_lists(call.target)
    lists = TargetLists(target, table.num_classes, call.ignore_index, call.target_weights)
    has_margin = table.transform is not None and table.transform.has_margin
    if has_margin or call.label_smoothing or call.excluded is not None or scores.loss.multi_label:
        if scores.noise is not None:
            table.bias = scores.offsets()
        loss = FullLogistic() if scores.loss.multi_label else Softmax()
        parts = [full_loss(scores, call.part(run), loss) for run in runs(len(target), table)]
        losses = lists.select(torch.cat(parts))
    else:
        losses = lists.mean(lists.select(nll(scores, call.hidden, target)))
    return call.finish(lists.reduce(losses, call.unweighted_reduction))


def runs(count: int, table: Table) -> list[slice]:
    """Slices of a batch whose scores of every class fit in memory. All ranks get as many."""
    if torch.compiler.is_compiling():
        return [slice(None)]
    step = max(FEWEST_AT_ONCE, SCORES_AT_ONCE // table.num_classes)
    return [slice(at, at + step) for at in range(0, max(1, table.most_examples(count)), step)]
