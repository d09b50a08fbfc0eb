"""What the heads share: their options, their sampler's draw, and a learned log Z."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from fewmax._checks import as_ids, as_size, check_choice
from fewmax._compat import own_parameters, state_metadata
from fewmax._core.catalogue.retired import check_live
from fewmax._core.options import check_smoothing
from fewmax._core.screening.plan import Route, check_loss, choose_route, obstacle
from fewmax._core.shapes import REDUCTIONS, flatten_hidden
from fewmax._core.tables import Table
from fewmax._heads.saved_options import CUSTOM, FIXED_LOG_Z, UNKNOWN, Options, refuse
from fewmax._kernels import backends
from fewmax._kernels.reference.scores import widen
from fewmax.candidates import Candidates
from fewmax.losses import ExhaustiveLoss, ImportanceSampling, SampledLoss, SampledSoftmax
from fewmax.losses.base import fused_formula
from fewmax.samplers import HardNegatives, Sampler, Uniform
from fewmax.samplers.base import device_of, moved_flags
from fewmax.samplers.default import NUM_SAMPLES, DefaultSampler
from fewmax.samplers.hard_negatives import BaseDraw
from fewmax.samplers.table import saved_num_samples

ESTIMATE = ImportanceSampling()
PIECE = 1 << 20  # classes to start at a time, so that no temporary is as long as a large table
MAX_FIRST_LOG_Z_ERROR = math.log(1000)


class HeadBase(nn.Module):
    log_z_weight: nn.Parameter | None
    log_z_bias: nn.Parameter | None
    label_smoothing: float = 0.0  # for a pickle that has none
    _default_loss: SampledSoftmax | None = None  # if it was given none
    _score_options = None  # a state's key, which torch's distributed tools look up on the module
    _has_table = True  # which screening needs
    _retired: Tensor | None = None  # (V,) booleans by class, or None while every class is live
    _num_retired = 0

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        loss: SampledLoss | ExhaustiveLoss | None,
        sampler: Sampler | None,
        ignore_index: int,
        reduction: str,
        backend: str,
        label_smoothing: float,
    ) -> None:
        super().__init__()
        self.in_features = as_size("in_features", in_features)
        self.num_classes = as_size("num_classes", num_classes)
        if loss is None:
            loss = self._default_loss = SampledSoftmax()
        self.loss = loss
        if not isinstance(self.loss, SampledLoss | ExhaustiveLoss):
            raise TypeError(f"loss must be a loss object, such as losses.NCE(); got {loss!r}")
        check_choice("reduction", reduction, REDUCTIONS)
        is_screened = self._has_table if sampler is None else isinstance(sampler, HardNegatives)
        check_smoothing(label_smoothing, self.loss, is_screened)
        self.label_smoothing = float(label_smoothing)
        backends.select(torch.empty(0), backend).check_formula(fused_formula(self.loss))
        self._has_default_sampler = sampler is None
        sampler = self._default_sampler() if sampler is None else sampler
        if not isinstance(sampler, Sampler | None):
            raise TypeError(
                f"sampler must be a sampler object, such as samplers.Uniform({num_classes}, 1024); "
                f"got {sampler!r:.80}"
            )
        self.sampler = sampler
        self._check_sampler()
        if isinstance(sampler, HardNegatives) and isinstance(self.loss, SampledLoss):
            check_loss(self.loss)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.backend = backend

    @property
    def self_normalized(self) -> bool:
        """Whether training drives `score` towards log p, with no sum over the classes."""
        return self.loss.self_normalized

    def _default_sampler(self) -> Sampler | None:
        loss = self.loss
        if not isinstance(loss, SampledLoss):
            return None
        # A user's own loss may need a shared Q without saying so.
        if not self._has_table or obstacle(loss) or fused_formula(loss) is None:
            return Uniform(self.num_classes, NUM_SAMPLES)
        return DefaultSampler(self.num_classes, self.in_features)

    @property
    def _estimates(self) -> bool:
        """Whether the loss is the default, which on a screened draw estimates the cross-entropy."""
        loss = self._default_loss
        return loss is self.loss and not loss.z_penalty and loss.remove_hits is None

    def _loss_on(self, drawn: Candidates) -> SampledLoss:
        assert isinstance(self.loss, SampledLoss)
        return ESTIMATE if isinstance(drawn, BaseDraw) and self._estimates else self.loss

    def _check_sampler(self) -> None:
        if (sampler := self.sampler) is not None and sampler.num_classes != self.num_classes:
            raise ValueError(
                f"the sampler has {sampler.num_classes} classes, but the head has "
                f"{self.num_classes}"
            )

    def _set_retired(self, retired: Tensor | None, is_observed: bool = False) -> None:
        if self.sampler is not None and retired is not self._retired and not is_observed:
            try:
                self.sampler.observe_retired(retired)
            except BaseException:
                self.sampler.observe_retired(self._retired)  # a part may have followed already
                raise
        self._retired = retired
        self._num_retired = 0 if retired is None else int(retired.count_nonzero())
        if self.sampler is not None:
            self.sampler.num_retired = self._num_retired

    def _with_retired(self, table: Table, target: Tensor) -> Table:
        """The table for a loss, which leaves the retired classes out."""
        sampler = self.sampler
        if sampler is not None and sampler.num_retired not in (0, self._num_retired):
            raise ValueError(
                "another head has retired classes from this head's sampler, which then never "
                "draws them; give each head a sampler of its own"
            )
        if (retired := self._retired) is not None and not table.weight.is_meta:
            check_live(target, retired, self.ignore_index)
            table.retired, table.num_retired = retired, self._num_retired
        return table

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._retired = moved_flags(self._retired, fn)  # no buffer, which an EMA would average
        return super()._apply(fn, recurse)

    def _options(self) -> Options:
        return Options.of(self.loss)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The metadata also shows that a state without a record is that of a plain head."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        self._options().write(state, prefix)
        if (metadata := state_metadata(state, prefix)) is not None:
            metadata.update(loss=repr(self.loss), scoring=repr(self.loss))

    def _load_options(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
        """Take the saved options where none were given, or raise before anything changes."""
        keys = {
            key.removeprefix(prefix).partition(".")[0] for key in state if key.startswith(prefix)
        }
        if not keys - {"sampler"}:  # a partial state, without weights
            return
        saved = Options.pop(state, prefix, metadata)
        if saved is None and ("sampler" in keys or (self.sampler is None and not metadata)):
            saved = Options(UNKNOWN)  # a head's, of an earlier release or with no option set
        if saved is not None:
            self._take_options(saved, prefix, state)

    def _take_options(self, saved: Options, prefix: str, state: dict[str, Any]) -> None:
        if self.loss.fits_log_z and saved.reading in (FIXED_LOG_Z, UNKNOWN):
            self._set_fixed_log_z(saved.setting if saved.reading == FIXED_LOG_Z else 0.0)
        if saved.fits(self.loss):
            return
        if saved.reading == CUSTOM:
            refuse(prefix, "a loss of your own", repr(self.loss))
        loss, lacks_q = saved.loss(), isinstance(self.sampler, HardNegatives)
        if self._has_default_sampler:  # which can take only a saved draw of its own size
            k = saved_num_samples(state, prefix + "sampler.")
            lacks_q = k is None or abs(k - min(NUM_SAMPLES, self.num_classes)) > 0.5
        if self.loss is not self._default_loss or (loss.omits_log_q and lacks_q):
            refuse(prefix, repr(loss) + " and its sampler" * loss.omits_log_q, repr(self.loss))
        self.loss = loss
        if self._has_default_sampler:
            sampler = self._default_sampler()
            assert sampler is not None
            self.sampler = sampler.to(next(self.parameters()).device).train(self.training)

    def _set_fixed_log_z(self, log_z: float) -> None:
        self.loss = copy.copy(self.loss)  # which other heads may share
        self.loss.log_z = log_z

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *args)
        weight = own_parameters(self).get("weight")
        is_on_meta = self.sampler is not None and device_of(self.sampler) == torch.device("meta")
        if self.sampler is not None and is_on_meta and weight is not None and not weight.is_meta:
            self.sampler.to_empty(device=weight.device)  # after assign=True; it keeps its values

    def _create_log_z(self, like: Tensor) -> None:
        """Create the parameters of log Z on the device of `like`, and move the sampler there."""
        by_context, learned = self.loss.log_z == "context", isinstance(self.loss.log_z, str)
        weight = nn.Parameter(like.new_zeros(self.in_features)) if by_context else None
        self.register_parameter("log_z_weight", weight)
        self.register_parameter("log_z_bias", nn.Parameter(like.new_zeros(())) if learned else None)
        if self.sampler is not None:
            self.sampler.to(like.device)

    @torch.no_grad()
    def _start_log_z(self, bias: Tensor | None) -> None:
        """For scores that do not start near log p, as they do with a bias that the head has set.

        NCE spends its first steps on a wrong level, and can end far worse for it.
        """
        if self.loss.log_z is None or (bias is not None and bias.is_meta):
            return
        level = math.log(self.num_classes)
        if bias is not None:
            sums = [widen(piece).logsumexp(0) for piece in bias.split(PIECE)]
            level = float(torch.stack(sums).logsumexp(0))
        if self.log_z_bias is not None:
            self.log_z_bias.fill_(level)
        elif abs(level - self._fixed_log_z()) > MAX_FIRST_LOG_Z_ERROR:
            if self.loss.fits_log_z:
                return self._set_fixed_log_z(round(level, 1))
            _warn(
                f"NCE takes log Z to be {self._fixed_log_z():g}, but these scores start with log Z "
                f"near {level:.1f}, and it then learns badly; leave log_z out, unless the weights "
                "are already trained for this loss"
            )

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        raise NotImplementedError

    def _draw(
        self, hidden: Tensor, target: Tensor, given: Candidates | None, table: Table
    ) -> Candidates:
        if given is None:
            sampler = self.sampler
            assert sampler is not None
            if isinstance(sampler, HardNegatives):
                route = choose_route(sampler, table, hidden, math.prod(hidden.shape[:-1]))
                if route is not Route.CLUSTERS:
                    return sampler._without_draw(target)
            table.show_to(sampler)
            return sampler(self._targets_for_sampler(target, sampler), hidden=hidden)
        if self.loss.omits_log_q and self._has_default_sampler:
            _warn(
                f"after {self.loss!r}, scores are corrected by the Q of the head's own sampler; "
                f"pass the sampler of these candidates as {type(self).__name__}(sampler=...)"
            )
        return given

    def _targets_for_sampler(self, target: Tensor, sampler: Sampler) -> Tensor:
        """The targets for a sampler, with padding out of range if it reads them."""
        if sampler.reads_targets and 0 <= self.ignore_index < self.num_classes:
            target = as_ids("target", target)
            return target.masked_fill(target == self.ignore_index, -1)
        return target

    def _missing_log_q(self, table: Table, ids: Tensor | None = None) -> Tensor | float:
        """The log Q that the loss left out of the scores of `ids`, or of every row."""
        if self.sampler is None or not self.loss.omits_log_q:
            return 0.0
        return self.loss.correction(self.sampler.log_q(table.row_classes() if ids is None else ids))

    def _fixed_log_z(self) -> float:
        return 0.0 if isinstance(self.loss.log_z, str | None) else self.loss.log_z

    def _log_z(self, hidden: Tensor, table: Table) -> Tensor:
        """What the loss takes log Z to be, for each row of `hidden`."""
        hidden = widen(hidden)
        if self.log_z_bias is None:
            return hidden.new_full(hidden.shape[:1], self._fixed_log_z())
        if self.log_z_weight is None:
            return table.replicated(self.log_z_bias).expand(hidden.shape[0])
        weight, bias = table.replicated(self.log_z_weight), table.replicated(self.log_z_bias)
        return (hidden * weight).sum(1) + bias

    def _learned_log_z(self, hidden: Tensor, table: Table) -> Tensor | None:
        if not isinstance(self.loss.log_z, str):
            return None
        return self._log_z(flatten_hidden(hidden, table.weight), table)


def _warn(message: str) -> None:
    """At the first caller outside fewmax and torch."""
    frame, level = None if torch.compiler.is_compiling() else inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("fewmax", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
