"""The output layer: trained on a few sampled classes, evaluated exactly on all."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fewmax import _torch_hooks
from fewmax._core.catalogue.growth import load_fewer_rows
from fewmax._core.exact import methods
from fewmax._core.fsdp import under_fsdp
from fewmax._core.scores import Scores
from fewmax._core.shapes import without_padding
from fewmax._core.tables import Table
from fewmax._core.transform import COSINE_SCALE, as_positive
from fewmax._heads import head_file, resizing, retiring, table, tiny, tying
from fewmax._heads.base import HeadBase, create_log_z, new_default_sampler, start_log_z
from fewmax._heads.state import add_to_state, loading
from fewmax._kernels.cpu import memory
from fewmax._peers import is_dtensor
from fewmax._torch_hooks.model_tables import HeadTables, head_tables
from fewmax.candidates import Candidates
from fewmax.index.index import Index, build_index
from fewmax.losses import ExhaustiveLoss, SampledLoss
from fewmax.optim.retired import watch
from fewmax.samplers import Sampler

AnyHead = TypeVar("AnyHead", bound="Head")


class Head(HeadBase):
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
        sparse: give `weight` and `bias` row-sparse gradients. They need an optimizer that takes
            them, as those of `fewmax.optim` do. An exhaustive loss touches every row, so its
            gradients are dense either way.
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
        super().__init__(
            in_features,
            num_classes,
            has_table=True,
            loss=loss,
            sampler=sampler,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            reduction=reduction,
            backend=backend,
        )
        self.scale = (COSINE_SCALE if cosine else 1.0) if scale is None else scale
        self.softcap, self.cosine, self.sparse, self.is_encoded = softcap, cosine, sparse, False
        self.margin, self.angular_margin = margin, angular_margin
        table.transform_of(self)  # checks the options
        is_given = scale is not None and not getattr(scale, "is_meta", False)
        first_scale = scale.item() if is_given and isinstance(scale, Tensor) else scale
        self.given_scale = as_positive("scale", first_scale) if is_given else None

        def new_parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        rows = self.placement.num_rows(self.num_classes)
        self.weight = nn.Parameter(memory.empty_like(new_parameter(rows, in_features)))
        self.register_parameter("bias", new_parameter(rows) if bias else None)
        create_log_z(self, self.weight)
        self.reset_parameters()

    @classmethod
    def from_linear(cls, linear: nn.Linear, **options: Any) -> Self:
        """A head that shares the weight and bias of `linear`, and leaves their values alone.

        `options` are those of the constructor, but for `bias`, `device` and `dtype`. A layer that
        computes anything else, as under LoRA or a parametrization, is refused. It may be another
        head, whose options and retired classes are not taken over.
        """
        tying.check_linear(linear)
        head = head_on(cls, linear.weight, options)
        head.bias = linear.bias
        start_log_z(head, head.bias)
        head.ties = tying.ties_to(linear, ("weight", "bias"), Head._load_tied_layer)
        return head

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, *, bias: bool = False, **options: Any) -> Self:
        """A head tied to `embedding`: it shares the weight, and leaves its values alone.

        `sparse` defaults to the embedding's, and the gradient is sparse if both uses are.
        `ignore_index` defaults to its `padding_idx`. Screening never draws that row, but it learns
        under a plain sampler or an exact loss.
        An embedding whose rows are not its weight's, as under LoRA or `max_norm`, is refused.
        """
        tying.check_embedding(embedding)
        defaults: dict[str, Any] = {"sparse": embedding.sparse}
        if embedding.padding_idx is not None:
            defaults["ignore_index"] = embedding.padding_idx
        head = head_on(cls, embedding.weight, defaults | options)
        head.ties = tying.ties_to(embedding, ("weight",), Head._load_tied_layer)
        if not bias:
            head.bias = None
            start_log_z(head, None)
        return head

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Head":
        """The head that `save` wrote, on the CPU and in eval mode. Nothing is unpickled.

        Raises:
            InputError: the file is missing, damaged or of another kind.
        """
        return head_file.load(Path(path), lambda weight, options: head_on(Head, weight, options))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically, with all that the head's scores depend on.

        It holds no sampler: where the loss corrects scores by log Q, the saved bias includes that.
        To resume training, save the `state_dict` instead.
        """
        head_file.save(self, Path(path))

    def reset_parameters(self) -> None:
        """Start the weight as `nn.Linear` does, and the bias at the sampler's class frequencies."""
        table.initialize(self)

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
        is_plain = weights is include is exclude is target_weights is None and candidates is None
        if is_plain and (loss := tiny.loss(self, hidden, target)) is not None:
            return loss
        scores, sampler = self.scores_view(), self.sampler
        # The loss skips padding by itself, but whatever reads `hidden` before it does not.
        is_read = scores.unit_queries or (sampler is not None and sampler.reads_hidden)
        if is_read or scores.log_z_weight is not None or scores.learned_scale is not None:
            hidden = without_padding(hidden, target, self.ignore_index)
        return self._loss(
            scores,
            hidden,
            target,
            candidates,
            weights=weights,
            include=include,
            exclude=exclude,
            target_weights=target_weights,
        )

    def score(self, hidden: Tensor, target: Tensor) -> Tensor:
        """The corrected score of each target, at the cost of one row.

        It is about log p where `self_normalized`. `target` is (...) or, to score a list for each
        example, (..., T). The result has its shape, with zero for padding.
        """
        if (scores := tiny.score(self, hidden, target)) is not None:
            return scores
        return methods.score(self.scores_view(), hidden, target)

    def log_partition(self, hidden: Tensor) -> Tensor:
        """log Σ_w exp(score(w)), (...): zero when self-normalised. Memory is bounded."""
        return methods.log_partition(self.scores_view(), hidden)

    def nll(self, hidden: Tensor, target: Tensor, *, reduction: str = "none") -> Tensor:
        """The exact −log p(target), in `target`'s shape and zero for padding. Memory is bounded.

        Args:
            reduction: "sum", or "mean" over the targets that are no padding, as in
                `cross_entropy`. The exponential of that mean is the perplexity.
        """
        return methods.nll(self.scores_view(), hidden, target, reduction)

    def log_prob(self, hidden: Tensor) -> Tensor:
        """The exact log p of every class, (..., V)."""
        return self.scores_view().log_prob(hidden)

    @torch.no_grad()
    def topk(
        self,
        hidden: Tensor,
        k: int,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The exact `(log_probs, indices)` of the k likeliest classes, each (..., k), best first.

        Memory is bounded, and the result carries no gradient. The distribution is that over the
        classes that are left. If they are fewer than k, the rest are −∞ and `ignore_index`.

        Args:
            exclude: (..., E), the classes that each example leaves out, padded with
                `ignore_index`, which is then left out too. A size of 1 is broadcast, and one list
                for the whole batch may be of any length. Or a sparse CSR tensor, (N, V), whose
                entries other than zero are left out, and which needs no padding.
            allowed: (V,) booleans, the classes that the whole batch may get.
        """
        found = tiny.topk(self, hidden, k, exclude) if allowed is None else None
        return found or methods.topk(self.scores_view(), hidden, k, exclude, allowed)

    @torch.no_grad()
    def rank(
        self,
        hidden: Tensor,
        target: Tensor,
        *,
        exclude: Tensor | None = None,
        allowed: Tensor | None = None,
    ) -> Tensor:
        """Each target's exact rank, 1 for the best, in `target`'s shape and 0 for padding.

        It is 1 plus the number of other classes that score as high or higher. So ties count
        against the target, and a constant model ranks it last, as does a score that is not
        finite. Memory is bounded.

        Args:
            target: (...), or (..., T) for lists, whose targets are ranked against each other too.
            exclude, allowed: as for `topk`. A target is ranked even where they leave it out, and
                then is not ahead of the other targets of its list.
        """
        return methods.rank(self.scores_view(), hidden, target, exclude, allowed)

    @torch.no_grad()
    def export(self) -> tuple[Tensor, Tensor]:
        """A copy of the weight, (V, d), and the effective bias, (V,), for a search index.

        `hidden @ weight.T + bias` is `score`, where a `cosine` head's `hidden` is first scaled to
        length 1. After a `multi_label` loss it is the log-odds, whose `logsigmoid` is `score`, and
        which ranks the classes alike. A retired class has a row of zeros and a bias of −∞.

        A head with a `softcap` is refused, since its scores are no dot products.
        """
        return methods.export(self.scores_view())

    def index(self, queries: Tensor | None = None, *, recall: float = 0.95) -> Index:
        """An `Index` of the live classes, for approximate `topk`. It needs the `index` extra.

        Args:
            queries: 100 or more real `hidden` vectors, (..., d), on which the index is tuned and
                its recall measured. The default is stand-ins, made from the table's rows.
            recall: the share of the exact best classes that a search should find.
        """
        return build_index(self, queries, recall)

    def scores_view(self) -> Scores:
        """The current scores, in the form that an adaptive sampler gets. Nothing is copied."""
        weight, bias = table.checked_tables(self)
        rows = Table(weight, bias, sparse=self.sparse, transform=table.transform_of(self))
        scores = self._scores(self.placement.table(self, rows, self.num_classes))
        scores.learned_scale = scale = table.learned_scale(self)
        scores.unit_queries = self.cosine and (self.is_encoded or scale is not None)
        return scores

    @property
    def retired(self) -> Tensor:
        """Whether each class is retired: a copy, (V,)."""
        return retiring.retired_copy(self)

    def retire_(self, ids: Tensor | Iterable[int]) -> Self:
        """Take these classes out of training and of the exact methods. Their rows and ids stay.

        A retired target raises. The `state_dict` records them, and `restore_` brings them back.
        Each call builds the sampler's tables anew, so give it all the ids together.
        """
        retiring.mark(self, ids, is_retired=True)
        return self

    def restore_(self, ids: Tensor | Iterable[int]) -> Self:
        """Bring retired classes back, with the rows that they had."""
        retiring.mark(self, ids, is_retired=False)
        return self

    def resize_(
        self,
        num_classes: int,
        *,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        sampler: Sampler | None = None,
    ) -> Self:
        """Add classes at the end, or drop retired ones there. It happens whole or not at all.

        Old classes keep their scores, gradients and optimizer state, and new ones start near the
        mean row. The parameters stay the same objects, so a tied layer grows too.

        Args:
            optimizer: the one that holds the weight and the bias, or several. Any of
                `fewmax.optim` or `torch.optim`, but for `LBFGS`.
            sampler: one for the new size, such as a `Unigram` of today's counts. The default is
                the head's own, `with_num_classes`. A new `HardNegatives` takes over the clusters.

        Raises:
            MemoryError: there is no room for the new tables and state beside the old.
        """
        resizing.resize(self, num_classes, optimizer, sampler)
        return self

    def extra_repr(self) -> str:
        shown = [f"{self.in_features}, {self.num_classes}, loss={self.loss!r}"]
        shown += [f"bias={self.bias is not None}, sparse={self.sparse}"]
        if table.learned_scale(self) is not None:
            shown.append("scale=learned")
        elif self.scale != 1:
            shown.append(f"scale={float(self.scale)}")
        for name in ("softcap", "cosine", "margin", "angular_margin", "label_smoothing"):
            if value := getattr(self, name):
                shown.append(f"{name}={value if name == 'cosine' else float(value)}")
        return ", ".join(shown)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        table.follow_ties(self)
        super()._save_to_state_dict(state, prefix, keep_vars)
        add_to_state(self, state, prefix)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        with loading(self, state, prefix, metadata):
            super()._load_from_state_dict(state, prefix, metadata, *args)

    @staticmethod
    def _load_tied_layer(
        layer: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
    ) -> None:
        """The hook on a tied layer. Pickles of that layer name it, so it must keep this name."""
        load_fewer_rows(layer, state, prefix, metadata)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and is_dtensor(value):
            self.placement = under_fsdp(self.placement, value)
        elif name == "sparse":
            _torch_hooks.install(has_sparse=value)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"ties": [vars(tie) for tie in self.ties]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.ties = [tying.Tie(**fields) for fields in self.ties]
        if self.retired_flags is not None:
            watch(self, retiring.retired_rows)
        _torch_hooks.install(has_sparse=self.sparse)


def head_on(kind: type[AnyHead], weight: Tensor, options: dict[str, Any]) -> AnyHead:
    """A head that holds `weight`. It is first built with one column, so no second table is made."""
    head = kind(1, len(weight), bias=True, device=weight.device, dtype=weight.dtype, **options)
    head.in_features, head.weight = weight.shape[1], cast(nn.Parameter, weight)
    if head.has_default_sampler:  # it depends on the width
        head.sampler, head.has_default_sampler = new_default_sampler(head), True
    create_log_z(head, weight)
    return head


@head_tables.register
def _tables_for_ddp(head: Head) -> HeadTables:
    tables = list(table.tables_of(head).values())
    if head.placement.is_sharded:
        return HeadTables(shards=tables)
    is_sparse = head.sparse and isinstance(head.loss, SampledLoss)
    return HeadTables(sparse=tables) if is_sparse else HeadTables(dense=tables)
