"""Stock `cross_entropy`, for a call so small that the checks of any other route would show.

Such a call can take 30 microseconds in all, so this reads a head's attributes in the quickest way.
"""

import math

import torch
from torch import Tensor, nn

from fewmax._checks import can_read
from fewmax._compat import cross_entropy, own_modules, own_parameters
from fewmax._core.placement import LOCAL
from fewmax._heads.base import HeadBase, estimates_cross_entropy
from fewmax._heads.table import checked_tables
from fewmax.samplers.hard_negatives import is_exact_cheaper

_DEFAULTS = {
    "placement": LOCAL,
    "has_default_sampler": True,
    "num_retired": 0,
    "scale": 1.0,
    "softcap": None,
    "cosine": False,
    "margin": 0.0,
    "angular_margin": 0.0,
    "label_smoothing": 0.0,
    "sparse": False,
    "backend": "auto",
}.items()
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_FLOAT, _LONG, _linear = torch.float32, torch.long, nn.functional.linear


def tiny_loss(head: HeadBase, hidden: Tensor, target: Tensor) -> Tensor | None:
    """None leaves the call to the general route, which also names whatever is wrong with it."""
    if type(target) is not Tensor or not can_read(target) or torch.is_autocast_enabled("cpu"):
        return None
    settings, parameters = vars(head), own_parameters(head)
    if settings["ties"]:
        checked_tables(head)
    try:
        sampler, weight, bias = (
            own_modules(head)["sampler"],
            parameters["weight"],
            parameters["bias"],
        )
        size, count, shape = settings["num_classes"], target.numel(), target.shape
        if not (
            settings.items() >= _DEFAULTS
            and estimates_cross_entropy(head)
            and sampler.num_hard is None
            and is_exact_cheaper(count, size, hidden)
            and weight.dtype is _FLOAT
            and target.dtype is _LONG
            and weight.shape[0] == size
            and (bias is None or bias.shape == (size,))
        ):
            return None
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
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return None
    return losses if is_flat or reduction else losses.view(shape)
