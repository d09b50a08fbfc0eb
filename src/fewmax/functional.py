"""The sampled loss as a function, for tables that are tied, computed or absent."""

import dataclasses

from torch import Tensor

from fewmax import _torch_hooks
from fewmax._checks import as_ids, check_bias, check_device
from fewmax._core.loss import sampled
from fewmax._core.loss.adaptive import NEEDS_TABLE, PendingDraw
from fewmax._core.loss.call import make_call
from fewmax._core.loss.towers import RowFinder, as_queries, as_table
from fewmax._core.scores import Scores
from fewmax._core.shapes import without_padding
from fewmax._core.tables import Table
from fewmax._core.transform import checked_transform
from fewmax._kernels.ragged import NO_CLASS
from fewmax.candidates import Candidates
from fewmax.losses.base import SampledLoss

__all__ = ["sampled_loss", "two_tower_loss"]


def sampled_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    candidates: Candidates,
    *,
    loss: SampledLoss,
    bias: Tensor | None = None,
    log_z: Tensor | float | None = None,
    weights: Tensor | None = None,
    include: Tensor | None = None,
    exclude: Tensor | None = None,
    target_weights: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    cosine: bool = False,
    margin: float = 0.0,
    angular_margin: float = 0.0,
    label_smoothing: float = 0.0,
    sparse: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """A sampled loss on the scores `hidden @ weight.T + bias` of the targets and candidates.

    Args:
        hidden: (..., d).
        weight: (V, d).
        target: (...), class ids or `ignore_index`, or (..., T) for several.
        candidates: usually `sampler(target, hidden=hidden)`.
        loss: a sampled loss from `fewmax.losses`.
        bias: (V,).
        log_z: NCE's log Z, one number or one for each example. None takes the loss's fixed value.
        weights, include, exclude, target_weights: as for `Head.forward`.
        scale, softcap, cosine, margin, angular_margin, label_smoothing: as for `Head`.
        sparse: give `weight` and `bias` row-sparse gradients, as `nn.Embedding` does.
        ignore_index: targets with this value add no loss and no gradient.
        reduction: "mean" over the examples that have a target, "sum" or "none".
        backend: "auto", "torch", "numba" or "triton". A named one raises if it cannot run.

    Returns:
        The loss in float32, or in float64 for float64 input. It is not a log-likelihood.

    Example:
        >>> sampler = samplers.LogUniform(len(weight), num_samples=64)
        >>> sampled_loss(hidden, weight, target, sampler(target), loss=losses.NCE())
    """
    if not isinstance(loss, SampledLoss):
        raise TypeError(f"loss must be a sampled loss, such as losses.NCE(); got {loss!r}")
    if weight.dim() != 2 or 0 in weight.shape:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; expected (V, d), both above 0")
    check_bias(bias, weight)
    if sparse:
        _torch_hooks.install()
    transform = checked_transform(
        scale=scale, softcap=softcap, cosine=cosine, margin=margin, angular_margin=angular_margin
    )
    table = Table(weight, bias, sparse=sparse, transform=transform)
    scores = Scores(table=table, loss=loss, backend=backend, ignore_index=ignore_index)
    call = make_call(
        scores,
        hidden,
        target,
        weights=weights,
        include=include,
        exclude=exclude,
        target_weights=target_weights,
        label_smoothing=label_smoothing,
        reduction=reduction,
    )
    return sampled.sampled_loss(scores, call, candidates, loss, log_z)


def two_tower_loss(
    hidden: Tensor,
    vectors: Tensor,
    target: Tensor,
    candidates: Candidates,
    *,
    loss: SampledLoss,
    ids: Tensor | None = None,
    cosine: bool = True,
    temperature: Tensor | float = 0.1,
    log_z: Tensor | float | None = None,
    weights: Tensor | None = None,
    include: Tensor | None = None,
    exclude: Tensor | None = None,
    target_weights: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """`sampled_loss` without a table: an encoder has made `vectors` for the classes in play.

    Args:
        vectors: one for each of `ids`, (*ids.shape, d). Of a class's copies, the first is used.
        ids: classes that cover every target and candidate. The default is `target`, which is
            all that `samplers.InBatch` needs.
        cosine: score by the cosine, and not by the dot product.
        temperature: what scores are divided by. A tensor of one number gets a gradient, and
            counts as at least 0.01, so that learning cannot take it through zero.

    The other arguments are those of `sampled_loss`.

    Example:
        >>> sampler = samplers.InBatch(num_items)
        >>> users, items = user_tower(batch.user), item_tower(batch.item_features)
        >>> two_tower_loss(users, items, batch.item, sampler(batch.item), loss=SampledSoftmax())
    """
    if isinstance(candidates, PendingDraw):
        raise TypeError(NEEDS_TABLE)
    target = as_ids("target", target)
    ids = target if ids is None else as_ids("ids", ids)
    if vectors.dim() == 0 or vectors.shape[:-1] != ids.shape:
        raise ValueError(
            f"vectors has shape {tuple(vectors.shape)}; expected {tuple(ids.shape)} with one more "
            "dimension: a vector for each of ids, or of the targets"
        )
    check_device("ids", ids, vectors)
    if ids is target:  # padding's vector is unused, unless `ignore_index` is a candidate too
        is_unused = (ids == ignore_index) & (candidates.ids != ignore_index).all()
        vectors = vectors.masked_fill(is_unused[..., None], 0)
    table, finder = as_table(vectors, cosine, temperature), RowFinder(ids)
    is_real = target != ignore_index
    drawn = finder.require("candidate", candidates.ids, is_real.any())
    if include is not None:
        is_class = as_ids("include", include) != ignore_index
        include = finder.require("included class", include, is_class).where(is_class, NO_CLASS)
    if exclude is not None:
        exclude = finder.find(as_ids("exclude", exclude)).masked_fill(
            exclude == ignore_index, NO_CLASS
        )
    return sampled_loss(
        as_queries(without_padding(hidden, target, ignore_index) if cosine else hidden, cosine),
        table,
        finder.require("target", target, is_real).masked_fill(~is_real, NO_CLASS),
        dataclasses.replace(candidates, ids=drawn),
        loss=loss,
        log_z=log_z,
        weights=weights,
        include=include,
        exclude=exclude,
        target_weights=target_weights,
        ignore_index=NO_CLASS,
        reduction=reduction,
        backend=backend,
    )
