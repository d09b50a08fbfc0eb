"""A head that keeps a weight and a bias: what training and the exact methods both read."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from fewmax._checks import check_bias, check_device
from fewmax._core.options import COSINE_SCALE, checked_transform, with_learned_scale
from fewmax._core.shapes import without_padding
from fewmax._core.tables import Table
from fewmax._core.tying import Tie
from fewmax._heads.base import HeadBase
from fewmax._heads.saved_options import UNKNOWN, Options, is_near, refuse
from fewmax._kernels.reference.scores import PLAIN, ScoreTransform, unit_length, widen
from fewmax.samplers import HardNegatives


class TableHead(HeadBase):
    weight: nn.Parameter
    sparse: bool
    bias: nn.Parameter | None
    _ties: tuple[Tie, ...] = ()
    scale: nn.Parameter | float  # no default here, or a parameter could not take the name
    # Defaults of the class, since a pickle may have none of these.
    softcap: float | None = None
    cosine: bool = False
    margin: float = 0.0
    angular_margin: float = 0.0
    _given_scale: float | None = None
    _inner_bias = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "scale"):
            self.scale = 1.0

    @property
    def _learned_scale(self) -> Tensor | None:
        """A plain tensor that was assigned is no part of the state, and is refused as no number."""
        scale = self.scale
        return scale if isinstance(scale, Tensor) and "scale" not in self.__dict__ else None

    @property
    def _transform(self) -> ScoreTransform | None:
        """Checked at every call: a schedule may change the scale or a margin."""
        options = (self.softcap, self.cosine, self.margin, self.angular_margin, self._inner_bias)
        if (learned := self._learned_scale) is None:
            return checked_transform(cast(float, self.scale), *options)
        return with_learned_scale(checked_transform(1.0, *options), learned)

    def _options(self) -> Options:
        transform = self._transform or PLAIN
        scale, softcap, cosine = transform.scale, transform.softcap, transform.cosine
        first = self._given_scale if self._learned_scale is None else None
        scores = (scale, first or scale, softcap or 0.0, cosine)
        return Options._make((*super()._options()[:2], *scores))

    def _take_options(self, saved: Options, prefix: str, state: dict[str, Any]) -> None:
        """A scale that a schedule has changed, here or before saving, follows the state."""
        own = self._options()
        learned, key = self._learned_scale, prefix + "scale"
        is_given = learned is None and own.scale == self._given_scale
        if saved == Options(UNKNOWN):  # it recorded nothing, so what was given stands
            scale = 1.0 if self._given_scale is None and own.scale == COSINE_SCALE else own.scale
            saved = own._replace(reading=UNKNOWN, scale=scale if own.cosine else own.scale)
        if learned is None and key in state:  # a learned scale becomes a fixed one
            scale = float(state.pop(key))
            saved = saved._replace(scale=scale, first_scale=scale)
        is_other_scale = not any(is_near(own.scale, s) for s in (saved.scale, saved.first_scale))
        for name, differs in (
            ("cosine", own.cosine and not saved.cosine),
            ("softcap", own.softcap and not is_near(own.softcap, saved.softcap)),
            ("scale", is_given and is_other_scale),
        ):
            if differs:
                theirs = getattr(saved, name) or getattr(PLAIN, name)
                refuse(prefix, f"{name}={theirs}", f"{name}={getattr(own, name)}")
        super()._take_options(saved, prefix, state)
        if learned is not None:
            state.setdefault(key, torch.full(learned.shape, saved.scale, device="cpu"))
        elif not (is_given and is_near(own.scale, saved.scale)):
            self.scale = saved.scale
        self.softcap, self.cosine = (
            self.softcap or saved.softcap or None,
            self.cosine or saved.cosine,
        )

    def _changed_options(self) -> list[str]:
        changed = _changed(
            self._transform or PLAIN, "scale", "softcap", "cosine", "margin", "angular_margin"
        )
        changed = ["scale=learned"] * (self._learned_scale is not None) + changed
        return changed + [f"label_smoothing={self.label_smoothing}"] * (self.label_smoothing > 0)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for tie in self._ties:
            tie.follow(self)
        if (
            isinstance(sampler := self.sampler, HardNegatives)
            and sampler._has_clusters
            and not self.weight.is_meta
        ):
            sampler._tree_for(self.weight)  # in-place loaders restore only the keys that exist
        super()._save_to_state_dict(state, prefix, keep_vars)

    def _num_rows(self) -> int:
        return self.num_classes

    def _table(self) -> Table:
        """Checked at every call: others can resize or replace the weight, bias or sampler."""
        for tie in self._ties:
            tie.follow(self)
        weight, bias, rows = self.weight, self.bias, self._num_rows()
        if weight.dim() != 2 or weight.shape[0] != rows:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}, but the head was built for {rows} rows; "
                "after resizing a table, call head.resize_ too, or build a new head on it"
            )
        check_bias(bias, weight)
        self._check_sampler()
        return Table(weight, bias, self.sparse, self._transform)

    def _training_inputs(self, hidden: Tensor, target: Tensor) -> tuple[Tensor, Table]:
        """The loss skips padding by itself, but what reads `hidden` before it does not."""
        sampler = self.sampler
        is_read = self.loss.log_z == "context" or (sampler is not None and sampler.reads_hidden)
        if is_read or self._learned_scale is not None:
            hidden = without_padding(hidden, target, self.ignore_index)
        table = self._table()
        return self._queries(hidden, table), table

    def _queries(self, hidden: Tensor, table: Table) -> Tensor:
        """What the weight's rows are multiplied with. A learned scale gets its gradient here."""
        if (scale := self._learned_scale) is None or not hidden.is_floating_point():
            return hidden
        check_device("hidden", hidden, table.weight)
        check_device("scale", scale, table.weight)
        return (unit_length(hidden) if self.cosine else widen(hidden)) * table.replicated(scale)


def _changed(transform: ScoreTransform, *names: str) -> list[str]:
    values = {name: getattr(transform, name) for name in names}
    return [f"{name}={value}" for name, value in values.items() if value != getattr(PLAIN, name)]
