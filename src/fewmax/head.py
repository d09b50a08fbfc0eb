"""The output layer: trained on a few sampled classes, evaluated exactly on all."""

import math
import os
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fewmax import _torch_hooks, functional
from fewmax._core.exact.methods import ExactMethods
from fewmax._core.exact_loss import exact_loss
from fewmax._core.fully_sharded import FullySharded, on_whole_parameters
from fewmax._core.loss.full import full_loss
from fewmax._core.options import checked_transform, first_scale
from fewmax._core.shapes import without_padding
from fewmax._core.tables import Table
from fewmax._core.towers import as_queries
from fewmax._core.tying import Tie, check_embedding, check_linear
from fewmax._heads import head_file
from fewmax._heads.base import PIECE, HeadBase
from fewmax._heads.resizing import Catalogue
from fewmax._heads.tiny_loss import plain_loss
from fewmax._kernels.cpu import memory
from fewmax._kernels.reference.scores import PLAIN, widen
from fewmax._peers import is_running
from fewmax._torch_hooks.model_tables import HeadTables, head_tables
from fewmax.candidates import Candidates
from fewmax.losses import ExhaustiveLoss, FullLogistic, SampledLoss, Softmax
from fewmax.samplers import Sampler


class Head(FullySharded, Catalogue, ExactMethods):
    """A linear layer over `num_classes` classes, together with the loss that trains it.

    Calling it gives the training loss. Every other method works on the corrected score, which
    undoes what the loss leaves in the raw one, so `log_prob` is a true distribution after any
    loss. Those methods ignore autocast: they are there to be exact.

    Args:
        in_features: d, the size of a hidden vector.
        num_classes: V.
        loss: one of `fewmax.losses`. The default is `SampledSoftmax()`. On a screened draw the
            default takes the formula of `ImportanceSampling`, whose value is the cross-entropy.
        sampler: one of `fewmax.samplers`. The default is screening, as in `HardNegatives`, with
            no counts. A loss that needs a shared Q gets 1,024 uniform classes. The sampler also
            sets the first bias, which is all that an exhaustive loss uses it for.
        bias: whether to learn a bias for each class.
        scale, softcap: a score is softcap·tanh(scale·h·w / softcap) + bias, in training and in
            every exact method. Without `softcap` it is scale·h·w + bias. The default scale is 1,
            or 10 with `cosine`. An `nn.Parameter` of one number is learned, and allows no margin.
        cosine: h·w is the cosine, so a score spans only 2·`scale`. A zero vector has a cosine of 0.
        margin, angular_margin: the training loss takes cos(θ + angular_margin) − margin for the
            target's h·w, as in CosFace and ArcFace. The angle is in radians, and needs `cosine`.
        label_smoothing: the share of each target that the training loss spreads evenly over all
            classes, as in `cross_entropy`. For the softmax losses, NCE and negative sampling.
        sparse: give `weight` and `bias` row-sparse gradients. This is the fast way, and needs the
            optimizers and the `clip_grad_norm_` of `fewmax.optim`. An exhaustive loss touches
            every row, so its gradients are dense either way.
        ignore_index: targets with this value are padding.
        reduction: "mean", "sum" or "none", for the training loss.
        backend: "auto", "torch", "numba" or "triton", for the loss and the exact methods. One
            that does not support the loss raises.

    Attributes:
        weight, bias: (V, d) and (V,), as in `nn.Linear`.
        log_z_weight, log_z_bias: what NCE learns of log Z, (d,) and (), or None.
        loss, sampler: as given, or the defaults.
        scale, softcap, cosine, margin, angular_margin, label_smoothing: may be set between steps.

    Example:
        >>> head = Head(256, len(counts))
        >>> head(hidden, target).backward()
        >>> perplexity = head.nll(hidden, target, reduction="mean").exp()
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        loss: SampledLoss | ExhaustiveLoss | None = None,
        sampler: Sampler | None = None,
        bias: bool = True,
        scale: nn.Parameter | float | None = None,
        softcap: float | None = None,
        cosine: bool = False,
        margin: float = 0.0,
        angular_margin: float = 0.0,
        label_smoothing: float = 0.0,
        sparse: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        first = first_scale(scale) if isinstance(scale, nn.Parameter) else scale
        transform = checked_transform(first, softcap, cosine, margin, angular_margin) or PLAIN
        options = (ignore_index, reduction, backend, label_smoothing)
        super().__init__(in_features, num_classes, loss, sampler, *options)
        self.scale, self.softcap, self.cosine = transform.scale, transform.softcap, transform.cosine
        self.margin, self.angular_margin = transform.margin, transform.angular_margin
        self.sparse, self._given_scale = sparse, None if first is None else transform.scale
        if isinstance(scale, nn.Parameter):
            self.scale = scale

        def new_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        rows = self._num_rows()
        self.weight = nn.Parameter(memory.empty_like(new_parameter(rows, in_features)))
        self.register_parameter("bias", new_parameter(rows) if bias else None)
        self._create_log_z(self.weight)
        self.reset_parameters()
        self._install_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._install_hooks()

    def _install_hooks(self) -> None:
        """A dense head needs them only so that DDP notices a resize."""
        if self.sparse or is_running():
            _torch_hooks.install()

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """A head that shares the weight and bias of `linear`, and leaves their values alone.

        `options` are those of the constructor, but for `bias`, `device` and `dtype`. A layer that
        computes anything else, as under LoRA or a parametrization, is refused. It may be another
        head, whose options and retired classes are not taken over.
        """
        check_linear(linear)
        head = cls._sharing(linear.weight, options)
        head.bias = linear.bias
        head._start_log_z(head.bias)
        head._ties = Tie.to(linear, "weight", "bias")
        return head

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, *, bias: bool = False, **options: Any) -> Self:
        """A head tied to `embedding`: it shares the weight, and leaves its values alone.

        `sparse` defaults to the embedding's, and the gradient is sparse if both uses are.
        `ignore_index` defaults to its `padding_idx`, whose row still learns when it is drawn.
        An embedding whose rows are not its weight's, as under LoRA or `max_norm`, is refused.
        """
        check_embedding(embedding)
        defaults: dict[str, Any] = {"sparse": embedding.sparse}
        if embedding.padding_idx is not None:
            defaults["ignore_index"] = embedding.padding_idx
        head = cls._sharing(embedding.weight, defaults | options)
        head._ties = Tie.to(embedding, "weight")
        if not bias:
            head.bias = None
            head._start_log_z(None)
        return head

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Head":
        """The head that `save` wrote, on the CPU and in eval mode. Nothing is unpickled.

        Raises:
            InputError: the file is missing, damaged or of another kind.
        """
        return head_file.load(
            Path(path),
            lambda is_encoded, *rest: (EncodedHead if is_encoded else Head)._sharing(*rest),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically, with all that the head's scores depend on.

        It holds no sampler: where the loss corrects scores by log Q, the saved bias includes that.
        To resume training, save the `state_dict` instead.
        """
        head_file.save(self, Path(path), isinstance(self, EncodedHead))

    @classmethod
    def _sharing(cls, weight: Tensor, options: dict[str, Any]) -> Self:
        # A head of one column starts all else as usual, without a second table.
        head = cls(1, len(weight), bias=True, device=weight.device, dtype=weight.dtype, **options)
        head.in_features, head.weight = weight.shape[1], cast(nn.Parameter, weight)
        if head._has_default_sampler:  # which depends on the width
            head.sampler = head._default_sampler()
        head._create_log_z(weight)
        return head

    @torch.no_grad()
    @on_whole_parameters
    def reset_parameters(self) -> None:
        """Start the weight as `nn.Linear` does, and the bias at the sampler's class frequencies."""
        table, bound = self._table(), 1 / math.sqrt(self.in_features)
        self.weight.uniform_(-bound, bound, generator=table.generator())
        for parameter in (self.log_z_weight, self.log_z_bias):
            if parameter is not None:
                parameter.zero_()
        if isinstance(self.scale, nn.Parameter) and self._given_scale is not None:
            self.scale.fill_(self._given_scale)
        if self.bias is None:
            self._start_log_z(None)
            return
        if self.sampler is None:
            uniform = widen(self.bias[:0]).new_full((), -math.log(self.num_classes))
            log_prior = uniform.expand(self.num_classes)
        else:
            log_prior = self.sampler.log_prior().to(self.bias.device)
        classes, rows = table.shard_classes(), len(self.bias)
        for start in range(0, rows, PIECE):
            ids = torch.arange(start, min(start + PIECE, rows), device=self.bias.device)
            ids = ids if classes is None else classes[ids]
            scores = self.loss.inverse_link(log_prior[ids]) + self._fixed_log_z()
            missing = self._missing_log_q(table, ids)
            if isinstance(missing, Tensor) and self._retired is not None:
                missing = missing.masked_fill(self._retired[ids], 0)  # `restore_` takes it off
            self.bias[start : start + PIECE] = scores - missing

    def forward(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        candidates: Candidates | None = None,
        weights: Tensor | None = None,
        include: Tensor | None = None,
        exclude: Tensor | None = None,
        target_weights: Tensor | None = None,
    ) -> Tensor:
        """The loss for `hidden` (..., d) and `target` (...).

        In train mode it is the sampled loss, whose default estimates the cross-entropy. In eval
        mode it is the exact cross-entropy, or the full logistic loss for a `multi_label` one.

        Args:
            target: may be (..., T), padded with `ignore_index`, for several. An example's loss is
                then the mean over its targets. A `multi_label` loss takes them all as true.
            candidates: takes the place of the sampler's draw, in eval mode too.
            weights: (...), a factor for each example's loss. "mean" divides by their sum.
            include: (..., M), classes that are candidates of an example for certain, such as hard
                negatives, padded with `ignore_index`. An exhaustive loss has them anyway.
            exclude: (..., E), classes that are never an example's negatives, such as a user's
                history, padded with `ignore_index`. The targets themselves are never excluded.
            target_weights: (..., T), soft targets, such as a teacher's probabilities for its top
                classes. The mean over an example's targets takes these weights, whatever their sum.
        """
        has_no_lists = weights is include is exclude is target_weights is None
        if has_no_lists and candidates is None and type(self) is Head:
            found = plain_loss(self, hidden, target)
            if found is not None:
                return found
        lists = {"include": include, "exclude": exclude, "target_weights": target_weights}
        return head_loss(self, hidden, target, candidates, weights=weights, **lists)

    def extra_repr(self) -> str:
        always = (
            f"{self.in_features}, {self.num_classes}, loss={self.loss!r}, "
            f"bias={self.bias is not None}, sparse={self.sparse}"
        )
        return ", ".join([always, *self._changed_options()])


@head_tables.register
def _tables_for_ddp(head: Head) -> HeadTables:
    tables = [head.weight] if head.bias is None else [head.weight, head.bias]
    is_sparse = head.sparse and isinstance(head.loss, SampledLoss)
    return HeadTables(sparse=tables) if is_sparse else HeadTables(dense=tables)


class EncodedHead(Head):
    """A `Head` whose table an encoder has made. With `cosine` it scales `hidden` to length 1."""

    @property
    def _transform(self) -> None:
        """The rows are scaled already, and their lengths hold the temperature."""

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        return super()._training_inputs(without_padding(hidden, target, self.ignore_index), target)

    def _queries(self, hidden: Tensor, table: Table) -> Tensor:
        return as_queries(hidden, self.cosine)


def head_loss(
    head: HeadBase,
    hidden: Tensor,
    target: Tensor,
    candidates: Candidates | None,
    *,
    include: Tensor | None,
    **options: Any,
) -> Tensor:
    """The call of any head. `options` are its `weights`, `exclude` and `target_weights`."""
    queries, table = head._training_inputs(hidden, target)
    options.update(ignore_index=head.ignore_index, reduction=head.reduction)
    options.update(label_smoothing=head.label_smoothing, backend=head.backend)
    if isinstance(head.loss, ExhaustiveLoss):
        if candidates is not None:
            raise ValueError(f"{head.loss!r} visits every class, and takes no candidates")
        return full_loss(queries, table, target, loss=head.loss, **options)
    if candidates is None and not head.training:
        has_margin = table.transform is not None and table.transform.has_margin
        has_options = has_margin or head.label_smoothing or options["exclude"] is not None
        if isinstance(head, ExactMethods) and not (has_options or head.loss.multi_label):
            return exact_loss(hidden, table, target, loss=Softmax(), nll=head.nll, **options)
        table = table.whole() or table
        if isinstance(missing := head._missing_log_q(table), Tensor):
            table.bias = missing if table.bias is None else widen(table.bias) + missing
        exact = FullLogistic() if head.loss.multi_label else Softmax()
        return exact_loss(queries, table, target, loss=exact, nll=None, **options)
    drawn = head._draw(queries, target, candidates, table)
    options.update(log_z=head._learned_log_z(queries, table), include=include)
    loss = head._loss_on(drawn)
    return functional.sampled_loss(queries, table, target, drawn, loss=loss, **options)
