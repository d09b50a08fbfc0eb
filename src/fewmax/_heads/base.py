"""What `Head` and `TwoTowerHead` share: their loss, their sampler, and the path of a call."""

import copy
import math
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from fewmax._checks import as_ids, as_size, check_choice, check_holds
from fewmax._core.catalogue.retired import check_live
from fewmax._core.loss.adaptive import NEEDS_TABLE, PendingDraw, check_adaptive, why_not_adaptive
from fewmax._core.loss.call import check_smoothing, make_call
from fewmax._core.loss.evaluation import evaluation_loss
from fewmax._core.loss.full import full_loss
from fewmax._core.loss.sampled import sampled_loss
from fewmax._core.placement import LOCAL, Placement
from fewmax._core.scores import Scores, fixed_log_z
from fewmax._core.shapes import REDUCTIONS
from fewmax._core.tables import Table
from fewmax._kernels import backends
from fewmax._kernels.reference.scores import widen
from fewmax._legacy.pickles import upgraded_head
from fewmax.candidates import Candidates
from fewmax.losses import ExhaustiveLoss, ImportanceSampling, SampledLoss, SampledSoftmax
from fewmax.losses.base import fused_formula
from fewmax.samplers import Sampler, Uniform
from fewmax.samplers.base import device_of, moved_flags
from fewmax.samplers.hard_negatives import NUM_SAMPLES, default_sampler

CROSS_ENTROPY_ESTIMATE = ImportanceSampling()
PIECE = 1 << 20  # classes to initialise at a time, so that no temporary is as long as a large table
MAX_FIRST_LOG_Z_ERROR = math.log(1000)


class HeadBase(nn.Module):
    """The other modules of this package are functions on these attributes."""

    placement: Placement
    retired_flags: Tensor | None  # (V,) booleans by class. They are replaced, and never written to
    log_z_weight: nn.Parameter | None
    log_z_bias: nn.Parameter | None
    cosine: bool
    # Only a head that `has_table` has these.
    weight: nn.Parameter
    bias: nn.Parameter | None
    scale: nn.Parameter | float
    given_scale: float | None  # the constructor's, which a schedule may have changed since
    softcap: float | None
    margin: float
    angular_margin: float
    is_encoded: bool  # `TwoTowerHead.to_head` made its rows, which are scaled already

    _score_options = None  # a state's key, which torch's distributed tools look up on the module

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        has_table: bool,
        loss: SampledLoss | ExhaustiveLoss | None,
        sampler: Sampler | None,
        label_smoothing: float,
        ignore_index: int,
        reduction: str,
        backend: str,
    ) -> None:
        super().__init__()
        if not isinstance(loss, SampledLoss | ExhaustiveLoss | None):
            raise TypeError(f"loss must be a loss object, such as losses.NCE(); got {loss!r}")
        check_choice("reduction", reduction, REDUCTIONS)
        self.in_features = as_size("in_features", in_features)
        self.num_classes = as_size("num_classes", num_classes)
        self.has_table, self.retired_flags, self.num_retired = has_table, None, 0
        self.ties: list[Any] = []
        vars(self).setdefault("placement", LOCAL)
        self.loss = SampledSoftmax() if loss is None else loss
        check_sampler(self, sampler, self.num_classes)
        self.sampler = new_default_sampler(self) if sampler is None else sampler
        self.default_loss = self.loss if loss is None else None
        self.has_default_sampler = sampler is None
        if is_adaptive := self.sampler is not None and self.sampler.is_adaptive:
            check_adaptive(self.loss)
        check_smoothing(label_smoothing, self.loss, is_adaptive)
        backends.select(torch.empty(0), backend).check_formula(fused_formula(self.loss))
        self.label_smoothing, self.ignore_index = float(label_smoothing), ignore_index
        self.reduction, self.backend = reduction, backend

    @property
    def self_normalized(self) -> bool:
        """Whether training drives the score towards log p, with no sum over the classes."""
        return self.loss.self_normalized

    def _loss(
        self,
        scores: Scores,
        hidden: Tensor,
        target: Tensor,
        candidates: Candidates | None,
        **options: Tensor | None,
    ) -> Tensor:
        """The result of `forward`. `options` are its other keyword arguments."""
        hidden, scores, loss = scores.queries(hidden), scores.for_queries(), self.loss
        smoothing, reduction = self.label_smoothing, self.reduction
        call = make_call(
            scores, hidden, target, label_smoothing=smoothing, reduction=reduction, **options
        )
        if scores.table.retired is not None:
            check_live(target, scores.table.retired, self.ignore_index)
        if isinstance(loss, ExhaustiveLoss):
            if candidates is not None:
                raise ValueError(f"{loss!r} visits every class, and takes no candidates")
            result = full_loss(scores, call, loss)
        elif candidates is None and not self.training:
            result = evaluation_loss(scores, call)
        else:
            if candidates is None:
                candidates = self._draw(scores, hidden, target)
            elif loss.omits_log_q and self.has_default_sampler:
                self._check_same_q(candidates)
            if isinstance(candidates, PendingDraw) and estimates_cross_entropy(self):
                loss = CROSS_ENTROPY_ESTIMATE
            result = sampled_loss(scores, call, candidates, loss)
        self.placement.observe_loss(self, call, result)
        return result

    def _draw(self, scores: Scores, hidden: Tensor, target: Tensor) -> Candidates:
        sampler = self.sampler
        assert sampler is not None
        if sampler.num_retired not in (0, self.num_retired):
            raise ValueError(
                "another head has retired classes from this head's sampler, which then never "
                "draws them; give each head a sampler of its own"
            )
        return sampler.draw_from_scores(scores, hidden, targets_for(sampler, scores, target))

    def _check_same_q(self, candidates: Candidates) -> None:
        """Scores are corrected by the Q of the default sampler, so candidates must have that Q."""
        ids, log_q = getattr(candidates, "ids", None), getattr(candidates, "log_q", None)
        if not (isinstance(ids, Tensor) and isinstance(log_q, Tensor) and ids.shape == log_q.shape):
            return  # the loss names that mistake
        assert self.sampler is not None
        expected = self.sampler.log_q(ids.to(device_of(self.sampler)))
        agrees = log_q.to(expected).isclose(expected, rtol=2**-7, atol=1e-3).all()  # in 16 bits too
        check_holds(
            agrees,
            f"after {self.loss!r}, scores are corrected by the Q of the head's own sampler, and "
            f"these candidates have another; pass their sampler as {type(self).__name__}(sampler=)",
        )

    def _scores(self, table: Table) -> Scores:
        """The view of `table`, under this head's loss and without its retired classes."""
        sampler, flags = self.sampler, self.retired_flags
        check_sampler(self, sampler, self.num_classes)  # it may have been replaced
        if flags is not None and not table.weight.is_meta:
            if flags.device != table.weight.device:
                flags = self.retired_flags = moved_flags(flags, lambda t: t.to(table.weight.device))
            table.retired, table.num_retired = flags, self.num_retired
        paddings = [getattr(tie.layer, "padding_idx", None) for tie in self.ties]
        return Scores(
            table=table,
            loss=self.loss,
            backend=self.backend,
            ignore_index=self.ignore_index,
            ignores_padding=self.ignore_index in paddings,
            noise=sampler if self.loss.omits_log_q else None,
            log_z_weight=self.log_z_weight,
            log_z_bias=self.log_z_bias,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "sampler" and value is not getattr(self, name, None):
            self.has_default_sampler = False
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The flags are no buffer, because an EMA would average that.
        self.retired_flags = moved_flags(self.retired_flags, fn)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"placement": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_head(state) | {"placement": LOCAL})


def new_default_sampler(head: HeadBase) -> Sampler | None:
    loss = head.loss
    if not isinstance(loss, SampledLoss):
        return None
    # A user's own loss may need a shared Q without saying so.
    if not head.has_table or why_not_adaptive(loss) or fused_formula(loss) is None:
        return Uniform(head.num_classes, NUM_SAMPLES)
    return default_sampler(head.num_classes, head.in_features)


def check_sampler(head: HeadBase, sampler: Sampler | None, size: int) -> None:
    if sampler is None:
        return
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be a sampler object, such as samplers.Uniform({size}, 1024); "
            f"got {sampler!r:.80}"
        )
    if sampler.num_classes != size:
        raise ValueError(
            f"the sampler has {sampler.num_classes} classes, but the head needs {size}"
        )
    if not head.has_table and sampler.is_adaptive:
        raise TypeError(NEEDS_TABLE)


def estimates_cross_entropy(head: HeadBase) -> bool:
    """Whether the loss is the unchanged default, which does that on a screened draw."""
    loss: Any = head.loss
    return head.loss is head.default_loss and not loss.z_penalty and loss.remove_hits is None


def targets_for(sampler: Sampler, scores: Scores, target: Tensor) -> Tensor:
    """The targets, with padding out of range if the sampler reads them."""
    if sampler.reads_targets and 0 <= scores.ignore_index < sampler.num_classes:
        target = as_ids("target", target)
        return target.masked_fill(target == scores.ignore_index, -1)
    return target


def device_of_head(head: nn.Module) -> torch.device:
    tables = (tensor for tensor in chain(head.parameters(), head.buffers()) if tensor.dim())
    return next((tensor.device for tensor in tables), torch.get_default_device())


def create_log_z(head: HeadBase, like: Tensor) -> None:
    """Create the parameters of log Z on the device of `like`, and move the sampler there."""
    by_context, is_learned = head.loss.log_z == "context", isinstance(head.loss.log_z, str)
    weight = nn.Parameter(like.new_zeros(head.in_features)) if by_context else None
    head.register_parameter("log_z_weight", weight)
    head.register_parameter("log_z_bias", nn.Parameter(like.new_zeros(())) if is_learned else None)
    if head.sampler is not None:
        head.sampler.to(like.device)


def start_log_z(head: HeadBase, bias: Tensor | None, stacklevel: int = 3) -> None:
    """Fit log Z to scores that do not start near log p, as they do with a bias that the head set.

    NCE would spend its first steps on the wrong level, and can end far worse for it.
    """
    if head.loss.log_z is None or (bias is not None and bias.is_meta):
        return
    level = math.log(head.num_classes)
    if bias is not None:
        sums = [widen(piece).logsumexp(0) for piece in bias.detach().split(PIECE)]
        level = float(torch.stack(sums).logsumexp(0))
    if head.log_z_bias is not None:
        nn.init.constant_(head.log_z_bias, level)
    elif abs(level - fixed_log_z(head.loss)) > MAX_FIRST_LOG_Z_ERROR:
        if head.loss.fits_log_z:
            return set_fixed_log_z(head, round(level, 1))
        warnings.warn(
            f"NCE takes log Z to be {fixed_log_z(head.loss):g}, but these scores start with log Z "
            f"near {level:.1f}, and it then learns badly; leave log_z out, unless the weights "
            "are already trained for this loss",
            stacklevel=stacklevel,
        )


def set_fixed_log_z(head: HeadBase, log_z: float) -> None:
    head.loss = copy.copy(head.loss)  # other heads may share the original
    head.loss.log_z = log_z
