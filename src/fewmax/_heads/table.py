"""A `Head`'s weight and bias: their first values, their checks, and the options that score them."""

import math

import torch
from torch import Tensor, nn

from fewmax._checks import check_bias
from fewmax._core.fsdp import under_fsdp
from fewmax._core.scores import fixed_log_z
from fewmax._core.transform import checked_transform
from fewmax._heads.base import PIECE, HeadBase, start_log_z
from fewmax._kernels.reference.scores import ScoreTransform, widen
from fewmax._peers import is_dtensor


def tables_of(head: HeadBase) -> dict[str, Tensor]:
    """The weight and the bias by name, as far as the head has them."""
    if not head.has_table:
        return {}
    return {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})


def follow_ties(head: HeadBase) -> None:
    """Take up any parameter that a tied layer has replaced, as `fully_shard` does too."""
    for tie in head.ties:
        tie.follow(head)
    if is_dtensor(head.weight):
        head.placement = under_fsdp(head.placement, head.weight)


def checked_tables(head: HeadBase) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias. Other code can resize or replace them between any two calls."""
    follow_ties(head)
    weight, bias, rows = head.weight, head.bias, head.placement.num_rows(head.num_classes)
    if weight.dim() != 2 or weight.shape[0] != rows:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but the head was built for {rows} rows; "
            "after resizing a table, call head.resize_ too, or build a new head on it"
        )
    check_bias(bias, weight)
    return weight, bias


def learned_scale(head: HeadBase) -> Tensor | None:
    """A plain tensor that was assigned is no part of the state, and is refused as no number."""
    return None if "scale" in head.__dict__ else head.scale  # type: ignore[return-value]


def transform_of(head: HeadBase) -> ScoreTransform | None:
    """It is checked at every call, since a schedule may change the scale or a margin."""
    if head.is_encoded:
        return None
    return checked_transform(
        scale=head.scale,
        softcap=head.softcap,
        cosine=head.cosine,
        margin=head.margin,
        angular_margin=head.angular_margin,
        is_learned=learned_scale(head) is not None,
    )


@torch.no_grad()
def initialize(head: HeadBase) -> None:
    follow_ties(head)
    with head.placement.initializing(head) as generator:
        (weight, bias), bound = checked_tables(head), 1 / math.sqrt(head.in_features)
        weight.uniform_(-bound, bound, generator=generator)
        for parameter in (head.log_z_weight, head.log_z_bias):
            if parameter is not None:
                parameter.zero_()
        if isinstance(head.scale, nn.Parameter) and head.given_scale is not None:
            head.scale.fill_(head.given_scale)
        if bias is None:
            start_log_z(head, None, stacklevel=6)  # the line that builds the head
        else:
            _start_at_frequencies(head, bias)


def _start_at_frequencies(head: HeadBase, bias: Tensor) -> None:
    """Set the bias so that each class's corrected score is the log of its frequency."""
    sampler, loss, size = head.sampler, head.loss, head.num_classes
    if sampler is None:
        log_prior = widen(bias[:0]).new_full((), -math.log(size)).expand(size)
    else:
        log_prior = sampler.log_prior().to(bias.device)
    classes = head.placement.row_classes(size, bias.device) if head.placement.is_sharded else None
    for start in range(0, len(bias), PIECE):
        rows = torch.arange(start, min(start + PIECE, len(bias)), device=bias.device)
        ids = rows if classes is None else classes[rows]
        scores = loss.inverse_link(log_prior[ids]) + fixed_log_z(loss)
        if sampler is not None and loss.omits_log_q:
            correction = loss.correction(sampler.log_q(ids))
            if head.retired_flags is not None:  # `restore_` takes it off
                correction = correction.masked_fill(head.retired_flags[ids], 0)
            scores = scores - correction
        bias[start : start + PIECE] = scores
