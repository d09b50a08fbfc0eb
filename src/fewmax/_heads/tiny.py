"""Stock operators, for calls so small that the checks of the general route would show.

Such a call can take 10 microseconds in all, so this reads a head's attributes in the quickest way.
A result of None leaves the call to the general route, which also names whatever is wrong with it.
"""

import math

import torch
from torch import Tensor, nn

from fewmax._checks import can_read
from fewmax._compat import cross_entropy, is_recording, own_modules, own_parameters
from fewmax._core.placement import LOCAL
from fewmax._heads.base import HeadBase, estimates_cross_entropy
from fewmax._heads.table import follow_ties
from fewmax._kernels.cpu.block_scores import few_products
from fewmax.losses.base import Loss
from fewmax.samplers.hard_negatives import is_exact_cheaper

MAX_TOPK_CLASSES = 1 << 15
_LINEAR = {
    "placement": LOCAL,
    "num_retired": 0,
    "scale": 1.0,
    "softcap": None,
    "cosine": False,
    "margin": 0.0,
    "angular_margin": 0.0,
    "label_smoothing": 0.0,
    "backend": "auto",
}.items()
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_REFUSALS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_FLOAT, _LONG, _linear = torch.float32, torch.long, nn.functional.linear


def _linear_layer(head: HeadBase, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias. It raises unless they are a plain float32 layer on the CPU."""
    settings, parameters = vars(head), own_parameters(head)
    if settings["ties"]:
        follow_ties(head)
    weight, bias, size = parameters["weight"], parameters["bias"], settings["num_classes"]
    sampler = own_modules(head).get("sampler")
    if not (
        settings.items() >= _LINEAR
        and (sampler is None or sampler.num_classes == size)
        and weight.is_cpu
        and weight.dtype is hidden.dtype is _FLOAT
        and weight.shape == (size, hidden.shape[-1])
        and (bias is None or bias.shape == (size,))
        and not torch.is_autocast_enabled("cpu")
    ):
        raise ValueError
    return weight, bias


def _is_uncorrected(loss: Loss) -> bool:
    return type(loss).link is Loss.link and not loss.omits_log_q and not loss.log_z


def loss(head: HeadBase, hidden: Tensor, target: Tensor) -> Tensor | None:
    if type(target) is not Tensor or not can_read(target):
        return None
    settings, count, shape = vars(head), target.numel(), target.shape
    try:
        if not (
            settings["has_default_sampler"]
            and not settings["sparse"]
            and estimates_cross_entropy(head)
            and own_modules(head)["sampler"].num_hard is None
            and is_exact_cheaper(count, settings["num_classes"], hidden)
            and target.dtype is _LONG
        ):
            return None
        weight, bias = _linear_layer(head, hidden)
        if not (is_flat := len(shape) == 1 and hidden.dim() == 2):
            if hidden.shape[:-1] != shape:
                return None
            hidden, target = hidden.reshape(count, -1), target.reshape(count)
        ignore_index, reduction = settings["ignore_index"], _REDUCTIONS[settings["reduction"]]
        if not count or ignore_index in (target.tolist() if count < 64 else target.numpy()):
            # The mean of no example is 0 here, and NaN in padding must reach no gradient.
            is_usual = math.isfinite(hidden.detach().sum()) and (target != ignore_index).any()
            if not is_usual:
                return None
        losses = cross_entropy(_linear(hidden, weight, bias), target, None, reduction, ignore_index)
    except _REFUSALS:
        return None
    return losses if is_flat or reduction else losses.view(shape)


def score(head: HeadBase, hidden: Tensor, target: Tensor) -> Tensor | None:
    """For one target an example, and no padding, for which `index_select` raises if negative."""
    if type(target) is not Tensor or not can_read(target) or not _is_uncorrected(head.loss):
        return None
    try:
        weight, bias = _linear_layer(head, hidden)
        has_padding = head.ignore_index >= 0 and head.ignore_index in target.tolist()
        if has_padding or (head.sparse and torch.is_grad_enabled()) or target.dim() != 1:
            return None
        if (rows := weight.index_select(0, target)).shape != hidden.shape:
            return None
        products = torch.linalg.vecdot(rows, hidden)
        return products if bias is None else products.add_(bias.index_select(0, target))
    except _REFUSALS:
        return None


def topk(
    head: HeadBase, hidden: Tensor, k: int, exclude: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """For one query, under `no_grad`."""
    try:
        if not can_read(hidden) or is_recording() or not _is_uncorrected(head.loss):
            return None
        weight, bias = _linear_layer(head, hidden)
        if head.num_classes > MAX_TOPK_CLASSES or hidden.numel() != hidden.shape[-1]:
            return None
        scores = few_products(hidden.view(1, -1), weight)
        if bias is not None:
            scores += bias
        if exclude is not None:
            ids = (listed := exclude.numpy())[listed != head.ignore_index]
            fits = exclude.dtype is _LONG and exclude.shape[:-1] == hidden.shape[:-1]
            if not (fits and exclude.dim() and ids.min(initial=0) >= 0):
                return None
            scores.numpy()[0, ids] = -math.inf
            if 0 <= head.ignore_index < head.num_classes:
                scores[0, head.ignore_index] = -math.inf
        best, classes = scores.log_softmax(1).view(*hidden.shape[:-1], -1).topk(k)
        return (best, classes) if math.isfinite(best.numpy().flat[-1]) else None
    except _REFUSALS:
        return None
